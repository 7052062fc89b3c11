"""Splitting of UTF-8 text into batches of whole lines, and of lines into cells."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.files.paths import File

type Text = bytes | bytearray

_MAX_LINE_BYTES = 64_000_000  # over two million numbers at full precision
_MAX_LINES_PER_CELL = 1000

# A private instance of the csv module's parser: the field size limit is module state, shared with the caller.
_SPEC: importlib.machinery.ModuleSpec = importlib.import_module("_csv").__spec__  # type: ignore[assignment]
_csv = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(_csv)  # type: ignore[union-attr]
_csv.field_size_limit(_MAX_LINE_BYTES)


class Record(NamedTuple):
    """A row that is not empty."""

    line: int  # its first line, from 1
    cells: list[str]


def read_line_batches(
    file: File, stream: io.BufferedIOBase, size: int, first_line: int = 1, quoted: bool = False
) -> Iterator[tuple[int, Text]]:
    """(line number, about `size` bytes of whole lines) from `first_line` on. `quoted` cells are not split."""
    line, remainder, count = 1, bytearray(), 1
    while count:
        text = bytearray(len(remainder) + max(size, len(remainder)))  # filled and trimmed in place
        text[: len(remainder)] = remainder
        count = stream.readinto(memoryview(text)[len(remainder) :])
        del text[len(remainder) + count :]
        end = _find_last_row_end(text, quoted) if count else len(text)
        if not end and len(text) > _MAX_LINE_BYTES:
            raise InputError(
                f"{file}, line {line} is over 64 MB; check that it is a table, or save it as .npy."
            )
        remainder = text[end:]
        del text[end:]
        skipped_count, line = max(first_line - line, 0), line + count_lines(text)
        if text and line >= first_line:
            skipped = re.match(rb"(?:[^\r\n]*+(?:\r\n?|\n)){%d}+" % skipped_count, text)
            del text[: skipped.end() if skipped else 0]
            yield first_line, text
            first_line = line


def _find_last_row_end(text: Text, quoted: bool) -> int:
    """The offset after the last line break outside quotes."""
    newline = b"\n" if b"\n" in text else b"\r"
    last = end = text.rfind(newline, 0, len(text) - (newline == b"\r")) + 1
    quote_count = text.count(b'"', 0, end) if quoted and b'"' in text else 0
    for _ in range(_MAX_LINES_PER_CELL):
        if quote_count % 2 == 0:
            return end
        end, previous_end = text.rfind(newline, 0, end - 1) + 1, end
        quote_count -= text.count(b'"', end, previous_end)
    return last  # an unpaired quote, as in 5" pipe


def count_lines(text: Text) -> int:
    """The number of line breaks: LF, CR LF or CR."""
    codes = np.frombuffer(text, np.uint8)
    is_break = codes == 10
    if b"\r" in text:
        is_break |= (codes == 13) & ~np.append(is_break[1:], False)
    return int(np.count_nonzero(is_break))


def collapse_spaces(text: Text) -> bytes:
    """`text` with one space between cells, and none at the ends of lines."""
    codes = np.frombuffer(text.replace(b"\t", b" "), np.uint8)
    is_kept = (codes != 32) | np.append(codes[1:] > 32, False)
    return codes[is_kept].tobytes().replace(b"\n ", b"\n").replace(b"\r ", b"\r").lstrip(b" ")


def parse_records(
    text: Text,
    first_line: int,
    separator: str,
    quoted: bool,
    describe_line: Callable[[int], str] | None = None,
) -> Iterator[Record]:
    """The separator " " means any run of blanks. With `describe_line`, an unclosed quote is an error."""
    lines = [line.decode().removeprefix("\ufeff") for line in text.splitlines(keepends=True)]
    if separator == " ":
        lines = [line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines]
        lines = [re.sub("^# +", "#", line) for line in lines] if quoted else lines
    dialect = {"delimiter": separator, "skipinitialspace": True, "quotechar": '"' if quoted else None}
    reader, start = _csv.reader(lines, **dialect), 0
    for cells in reader:
        if describe_line and (reader.line_num > start + 1 or (cells and cells[-1].endswith(("\n", "\r")))):
            try:
                list(_csv.reader(lines[start : reader.line_num], strict=True, **dialect))
            except _csv.Error:
                location = describe_line(first_line + start)
                raise InputError(f"{location} has a quote that is not closed; close or remove it.") from None
        if any(map(str.strip, cells)):
            yield Record(first_line + start, cells)
        start = reader.line_num
