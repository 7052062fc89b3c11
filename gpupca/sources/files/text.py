"""Delimited text. pyarrow parses each batch of lines; one that it rejects is converted record by record."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import csv

from gpupca.errors import InputError
from gpupca.sources.files.batches import Batch
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, ReadContext, Shard, check_memory_budget, reject_key
from gpupca.sources.files.tables.cells import is_quantity
from gpupca.sources.files.tables.known_layouts import IGNORED_LINE, match_preamble
from gpupca.sources.files.tables.lines import (
    Record,
    Text,
    collapse_spaces,
    count_lines,
    parse_records,
    read_line_batches,
)
from gpupca.sources.files.tables.shard import TableShard
from gpupca.util.limits import count_usable_cores

_SAMPLE_BYTES, _SAMPLE_LINES, _MAX_SAMPLE_BYTES = 1 << 16, 30, 1 << 20
_COLUMN_BYTES = 16_000  # that pyarrow allocates for each column of each block
_MIN_BLOCK_ROWS = 128  # with fewer, pyarrow's 15 microseconds per column make it slower than convert_records
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "\\s+": " "}
# Such as "Alabama 13,2 236", where commas are decimal marks. The last cell may be truncated.
_SPACED_COMMAS = re.compile(rb" *([^\s,]+ +)?(-?\d+(,\d+)?([eE][+-]?\d+)? +)+-?\d*(,\d*)?([eE][+-]?\d*)? *")
_IGNORED_START = re.compile(rb"(?:\xef\xbb\xbf|[ \t]*[\r\n]|(?:%b)[^\r\n]*)++" % IGNORED_LINE.encode())


def open_shard(file: File, options: OpenOptions) -> Shard:
    reject_key(file, options)
    return TextShard(file, options)


class TextShard(TableShard):
    def __init__(self, file: File, options: OpenOptions) -> None:
        super().__init__(file, options)
        self._encoding = options.encoding or "utf-8"
        try:
            "".encode(self._encoding)
        except LookupError:
            raise InputError(f"--encoding {self._encoding!r} is unknown; try cp1252 or utf-16.") from None
        first_line, text, file_fraction = self._read_sample()
        known, end = match_preamble(text)
        first_line, text = first_line + count_lines(text[:end]), text[end:]
        self._quoted = not (known and known.is_unquoted)
        separator = options.sep or (_detect_separator(text, options.decimal) if self._quoted else " ")
        self._separator = _SEPARATOR_NAMES.get(separator, separator)
        if not re.fullmatch(r'(?!["\r\n])[\x01-\x7f]', self._separator):
            raise InputError(f"--sep must be one ASCII character, tab or space, got {separator!r}.")
        if len(text) > 2 * _MAX_SAMPLE_BYTES:
            required_bytes = 100 * text.count(self._separator.encode())
            check_memory_budget(
                f"Parsing the long lines of {file}", required_bytes, options.budget, "save it as .npy"
            )
        sample = list(self._parse_records(first_line, text))
        default_decimal = "," if self._separator == ";" else "."
        row_count = self.detect_table(sample, file_fraction == 1, default_decimal, known)
        self._line_bytes = len(text) / len(sample)
        self.estimated_row_count = round(len(sample) / file_fraction) - len(sample) + row_count

    @contextlib.contextmanager
    def _open_text(self) -> Iterator[tuple[Any, Any]]:
        """The decompressed file, and its text as a stream of UTF-8."""
        try:
            with self.file.open_decompressed() as stream:
                text = stream
                if self.options.encoding is not None:
                    text = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), self._encoding, "utf-8")
                yield stream, text
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not {self._encoding.upper()} text ({error}). Pass its encoding, such as --encoding "
                "cp1252 or --encoding utf-16."
            ) from error

    def _read_sample(self) -> tuple[int, bytes, float]:
        """The number of the first line, the first lines, and their fraction of the file: 1 only if complete."""
        first_line, sample = 1 + (self.options.skip_rows or 0), b""
        with self._open_text() as (stored, stream):
            for line, text in read_line_batches(self.file, stream, _SAMPLE_BYTES, first_line, quoted=True):
                required_count = 4 if len(sample) > _MAX_SAMPLE_BYTES else _SAMPLE_LINES
                line_count = count_lines(sample) - sample.count(b"\n#")
                if line_count >= required_count and 2 * len(sample) > _SAMPLE_BYTES:
                    ratio = stored.fileobj.tell() / stored.tell() if self.file.compressed else 1
                    stored_bytes = ratio * len(sample.decode().encode(self._encoding))
                    return first_line, sample, min(stored_bytes / self.file.get_size(), 0.99)
                if "\0" in text.decode():
                    raise UnicodeError(f"line {line + count_lines(text[: text.index(0)])} has a NUL byte")
                if not sample and (ignored := _IGNORED_START.match(text)):
                    first_line, text = line + count_lines(ignored[0]), text[ignored.end() :]
                sample += text
        return first_line, sample, 1

    def _parse_records(self, line: int, text: Text) -> Iterator[Record]:
        return parse_records(text, line, self._separator, self._quoted, self.describe_line)

    def iter_records(self, first_line: int) -> Iterator[Record]:
        with self._open_text() as (_, stream):
            for line, text in read_line_batches(self.file, stream, _SAMPLE_BYTES, first_line, self._quoted):
                yield from self._parse_records(line, text)

    def iter_batches(self, context: ReadContext) -> Iterator[Batch]:
        # The parser holds the text, a copy of it, an index of its cells and the values, twice.
        growth = 2 + 20 * self.width / self._line_bytes
        size = min(context.max_bytes / 2 / growth, max(count_usable_cores() << 21, 512 * self._line_bytes))
        has_few_rows = size < _MIN_BLOCK_ROWS * self._line_bytes
        if self.width > 100 and (has_few_rows or self.width * _COLUMN_BYTES > context.buffer_bytes):
            yield from super().iter_batches(context)
            return
        # pyarrow's own allocator retains tens of megabytes, too much for a small budget.
        pool = pa.system_memory_pool() if context.buffer_bytes < 64 << 20 else pa.default_memory_pool()
        with self._open_text() as (_, stream):
            for line, text in read_line_batches(
                self.file, stream, int(size) + 1, self.first_line, self._quoted
            ):
                context.raise_if_cancelled()
                if self._has_non_samples(text) or (table := self._parse_table(text, pool)) is None:
                    yield from self.convert_records(self._parse_records(line, text), context)
                    continue
                row, d = 0, len(self.features)
                for batch in filter(len, table.to_batches()):
                    values = batch.select(range(d)).to_tensor(
                        null_to_nan=True, row_major=False, memory_pool=pool
                    )
                    labels = {name: batch.column(d + index) for index, name in enumerate(self.label_columns)}
                    locate = functools.partial(self.locate_row, line, row)
                    yield Batch(len(batch), values.to_numpy(), labels, locate)
                    row += len(batch)

    def _has_non_samples(self, text: Text) -> bool:
        """Whether `text` may have an ignored line or a repeated header that pyarrow would parse as a sample."""
        starts = [IGNORED_LINE] if b"_" in text else []  # each has an underscore, which is quick to rule out
        if self.header_cells and not re.match("[A-Za-z]", self.header_cells[self.features[0]]):
            starts.append(f'"?{re.escape(self._separator)}"?'.join(map(re.escape, self.header_cells[:16])))
        if not starts:
            return False
        pattern = re.compile(f'\n"?+(?:{"|".join(starts)})'.encode())
        return bool(b"\n" not in text or pattern.search(text) or pattern.match(b"\n" + text[:1000]))

    def _parse_table(self, text: Text, pool: pa.MemoryPool) -> pa.Table | None:
        """The features, then the labels; or None if `text` must be converted record by record."""
        has_quotes = self._quoted and b'"' in text
        if self._separator == " ":
            length, text = len(text), collapse_spaces(text)
            if has_quotes and len(text) != length:
                return None
        types = {str(column): pa.float64() for column in self.features}
        types |= {str(column): pa.string() for column in self.label_columns.values()}
        block_size = (
            max(len(text) // count_usable_cores(), int(_MIN_BLOCK_ROWS * self._line_bytes), 1 << 16) + 1
        )
        try:
            table = csv.read_csv(
                pa.BufferReader(text),
                csv.ReadOptions(column_names=list(map(str, range(self.width))), block_size=block_size),
                csv.ParseOptions(
                    delimiter=self._separator, quote_char=has_quotes and '"', newlines_in_values=has_quotes
                ),
                self.make_convert_options(types),
                pool,
            )
        except pa.ArrowInvalid:
            return None
        if has_quotes and len(table) != count_lines(text.rstrip()) + 1:
            return None  # an unclosed quote may have consumed rows
        empty_row = rb'[\r\n](?:[ \t%b]|"")+(?![^\r\n])' % re.escape(self._separator).encode()
        is_nullable = all(table[index].null_count for index in range(len(self.features)))
        return None if is_nullable and re.search(empty_row, b"\n" + text) else table


def _detect_separator(text: bytes, decimal: str | None) -> str:
    """The first separator that splits most of the last lines, and into numbers if any does."""
    lines = [line[:2000] for line in text.splitlines() if line.strip(b" \t,;|")][-20:]
    tail = b"\n".join(lines).decode(errors="ignore").encode()  # a line may be cut within a character
    candidates = {}
    for separator in "\t;|, ":
        rows = [record.cells for record in parse_records(tail, 1, separator, quoted=True)]
        split_rows = [cells for cells in rows if len(cells) > 1]
        if 2 * len(split_rows) >= len(rows) > 0:
            candidates[separator] = [cell for cells in split_rows[-5:] for cell in cells]
    if (lines and _SPACED_COMMAS.fullmatch(lines[-1])) or (decimal == "," and b'"' not in text):
        candidates.pop(",", None)
    numeric = (separator for separator, cells in candidates.items() if any(map(is_quantity, cells)))
    return next(itertools.chain(numeric, candidates, ";" if decimal == "," else ","))
