"""CSV and TSV, plain or gzip. Numbers have the fewest digits that read back exactly."""

from __future__ import annotations

import csv
import functools
import gzip
import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.csv import WriteOptions, write_csv

from gpupca.backends.threads import get_thread_count
from gpupca.batch.content import OutputContent
from gpupca.batch.writers import WriteRows
from gpupca.batch.writers.disk import start_flush
from gpupca.batch.writers.tables import check_layout, convert_to_text, open_column_writer, split_columns
from gpupca.sources.files.arrow import from_strings

__all__ = ["check_layout", "open_table", "open_writer"]

_FORMULA_PREFIXES = "=+-@"  # a spreadsheet evaluates text that starts with one
_SIGNED_NUMBER = r"^[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)? *$"
_TASK_BYTES = 1 << 20  # of values; their text is up to three times that


def open_writer(path: Path, suffix: str, content: OutputContent) -> AbstractContextManager[WriteRows]:
    return open_column_writer(
        functools.partial(open_table, path, suffix, buffer_bytes=content.block_bytes), content
    )


@contextmanager
def open_table(
    path: Path, suffix: str, schema: pa.Schema, label_count: int, *, buffer_bytes: int
) -> Iterator[WriteRows]:
    separator, thread_count = "\t" if suffix.startswith(".tsv") else ",", get_thread_count()
    names = schema.names
    # A gzip file may consist of several members, so each thread compresses its own text.
    compress = (
        functools.partial(gzip.compress, compresslevel=1, mtime=0) if suffix.endswith(".gz") else memoryview
    )

    def encode_rows(values: np.ndarray, labels: Any, step: int, start: int) -> Any:
        columns = labels.slice(start, step).columns if labels else []
        texts = [_escape_formulas(convert_to_text(column)) for column in columns]
        table = pa.Table.from_arrays(texts + split_columns(values[start : start + step]), names)
        return compress(_format_lines(table, separator))

    def write_rows(values: np.ndarray, labels: Any) -> None:
        task_bytes = min(_TASK_BYTES, buffer_bytes // (2 * thread_count))
        step = max(task_bytes // (values[0].nbytes + 32 * label_count or 1), 16)
        starts = range(0, len(values), step)
        for first in range(0, len(starts), 2 * thread_count):
            tasks = starts[first : first + 2 * thread_count]
            file.writelines(pool.map(functools.partial(encode_rows, values, labels, step), tasks))
        start_flush(file)

    header = io.StringIO()
    cells = _escape_formulas(pa.chunked_array([from_strings(names)])).to_pylist()
    csv.writer(header, delimiter=separator).writerow(cells)
    with path.open("wb") as file, ThreadPoolExecutor(thread_count) as pool:
        file.write(compress(f"{header.getvalue()[:-2]}\n".encode()))
        yield write_rows


def _format_lines(table: pa.Table, separator: str) -> pa.Buffer:
    """pyarrow quotes all text or none, and raises under "none" if a cell needs quotes."""

    def format_table(quoting: str) -> pa.Buffer:
        sink = pa.BufferOutputStream()
        write_csv(table, sink, WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting))
        return sink.getvalue()

    try:
        return format_table("none")
    except pa.ArrowInvalid:
        return format_table("needed")


def _escape_formulas(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before each cell that a spreadsheet would evaluate."""
    if not any(map(_has_formula_prefix, texts.chunks)):
        return texts
    import pyarrow.compute as pc

    pattern = f"^[{re.escape(_FORMULA_PREFIXES)}]"
    escaped = pc.replace_substring_regex(texts, pattern, r"'\0", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(texts, _SIGNED_NUMBER), texts, escaped)


def _has_formula_prefix(texts: pa.Array) -> bool:
    """May be true for an empty cell too."""
    _, offsets, data = texts.buffers()
    if not data:
        return False
    starts = np.frombuffer(offsets, np.int32, len(texts), 4 * texts.offset)
    first_bytes = np.frombuffer(data, np.uint8).take(starts, mode="clip")
    return bool(np.isin(first_bytes, list(_FORMULA_PREFIXES.encode())).any())
