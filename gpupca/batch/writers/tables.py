"""What the table formats share: schemas, conversion to pyarrow columns, and transposed tables."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpupca.batch.content import OutputContent, OutputLayout, get_component_names
from gpupca.batch.writers import WriteRows, import_writer
from gpupca.sources.files.arrow import from_strings
from gpupca.sources.files.columns import deduplicate_names
from gpupca.sources.files.shard import check_memory_budget

_TILE_BYTES = 1 << 18  # transposed at once, within the CPU's cache
_COLUMN_BYTES = 2000  # pyarrow's overhead per column
_FEATURE_FIELD = pa.field("feature", pa.string())

type OpenTable = Callable[[pa.Schema, int], AbstractContextManager[WriteRows]]
"""Takes the schema and the number of label columns, which come first."""


def make_schema(labels: Sequence[pa.Field], value_names: Sequence[str], value_type: pa.DataType) -> pa.Schema:
    """A label that has the name of a value column is numbered."""
    names = deduplicate_names([*value_names, *(field.name for field in labels)])
    renamed = [field.with_name(name) for field, name in zip(labels, names[len(value_names) :], strict=True)]
    return pa.schema([*renamed, *((name, value_type) for name in names[: len(value_names)])])


def wrap_array(values: np.ndarray) -> pa.Array:
    """The elements of a contiguous array, without a copy."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(values)])


def split_columns(values: np.ndarray) -> list[pa.Array]:
    row_count, width = values.shape
    transposed = np.empty((width, row_count), values.dtype)
    step = max(_TILE_BYTES // (values[0].nbytes or 1), 64)
    for start in range(0, row_count, step):
        transposed[:, start : start + step] = values[start : start + step].T
    flat = wrap_array(transposed)
    return [flat.slice(column * row_count, row_count) for column in range(width)]


def convert_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Bytes that are not UTF-8 become hexadecimal, and lists and structs become JSON."""
    if column.type == pa.string():
        return column
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        cells = column.to_pylist()
        is_valid = np.array([cell is not None for cell in cells])
        return pa.chunked_array([from_strings(list(map(_format_cell, cells)), is_valid)])


def _format_cell(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=_format_cell, ensure_ascii=False)
    return cell.hex() if isinstance(cell, bytes) else str(cell)


def write_loadings(path: Path, suffix: str, feature_names: Sequence[str], loadings: np.ndarray) -> None:
    """A row for each feature. `loadings` is (d, k)."""
    schema = make_schema([_FEATURE_FIELD], get_component_names(loadings.shape[1]), pa.float64())
    with import_writer(suffix).open_table(path, suffix, schema, 1, buffer_bytes=1 << 22) as write_rows:
        write_rows(loadings, pa.table([from_strings(feature_names)], [_FEATURE_FIELD.name]))


def needs_transpose(layout: OutputLayout) -> bool:
    """A table has one row per sample, except for denoised data that came with features in rows."""
    return layout.is_transposed and not layout.holds_scores


def check_layout(layout: OutputLayout, name: str) -> list[str]:
    if needs_transpose(layout):
        required = layout.nbytes + layout.source.expected_rows * _COLUMN_BYTES
        check_memory_budget("A table with features in rows", required, layout.budget, "write a .npy file")
    return []


def open_column_writer(open_table: OpenTable, content: OutputContent) -> AbstractContextManager[WriteRows]:
    """A table with a column for each value."""
    if needs_transpose(content):
        return _open_transposed_writer(open_table, content)
    labels = content.label_fields
    return open_table(
        make_schema(labels, content.value_names, pa.from_numpy_dtype(content.dtype)), len(labels)
    )


@contextmanager
def _open_transposed_writer(open_table: OpenTable, content: OutputContent) -> Iterator[WriteRows]:
    blocks, sample_names = list[np.ndarray](), list[Any]()

    def buffer_rows(values: np.ndarray, labels: Any) -> None:
        blocks.append(values)
        indices = range(len(sample_names), len(sample_names) + len(values))
        sample_names.extend(convert_to_text(labels.column(0)).to_pylist() if labels else indices)

    yield buffer_rows
    names = content.source.feature_names and content.feature_names
    labels = names and pa.table([from_strings(names)], [_FEATURE_FIELD.name])
    fields = [_FEATURE_FIELD] if names else []
    schema = make_schema(fields, list(map(str, sample_names)), pa.from_numpy_dtype(content.dtype))
    step = max(content.block_bytes // (content.dtype.itemsize * len(sample_names) or 1), 1)
    with open_table(schema, len(fields)) as write_rows:
        for start in range(0, content.width if blocks else 0, step):
            rows = np.concatenate([block[:, start : start + step] for block in blocks]).T
            write_rows(rows, labels and labels.slice(start, step))
