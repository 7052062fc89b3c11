"""Splits one Parquet column chunk into runs of pages, so that several threads can decode it.

pyarrow decodes a column chunk on one thread and cannot seek in it, and its writer puts up to a million rows in
one. Only the page headers are parsed here. pyarrow decodes each run, through a view of the file that hides the
other pages.
"""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from typing import Any

_MAX_HEADER_BYTES = 1024  # a page of numbers has a header of under 100
# Field ids in the Thrift structure PageHeader, and in the headers of both versions of data page.
_COMPRESSED_SIZE, _DATA_PAGE, _DATA_PAGE_V2, _VALUE_COUNT = 3, 5, 8, 1
# Types in Thrift's compact protocol.
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12


@dataclass(frozen=True)
class PageRun:
    row_count: int
    data_offset: int  # of the chunk's first data page, which follows its dictionary
    start: int  # the offsets of this run's pages
    stop: int


def find_page_runs(path: str, chunk: Any, width: int, min_rows: int) -> list[PageRun]:
    """Runs of at least `min_rows` rows but for the last, in a column `chunk` whose rows all have `width` values.

    The list is empty if the page headers cannot be parsed; pyarrow then reads the chunk or reports the error.
    """
    offset = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    end, runs = offset + chunk.total_compressed_size, list[PageRun]()
    data_offset = start = value_count = 0
    with open(path, "rb", buffering=0) as handle:
        while offset < end:
            handle.seek(offset)
            stream = io.BytesIO(handle.read(_MAX_HEADER_BYTES))
            try:
                header = _parse_struct(stream)
                if data_page := header.get(_DATA_PAGE) or header.get(_DATA_PAGE_V2):
                    data_offset, start = data_offset or offset, start or offset
                    value_count += data_page[_VALUE_COUNT]
                offset += stream.tell() + max(header[_COMPRESSED_SIZE], 0)
            except (LookupError, TypeError, RecursionError):
                return []
            # A page may end within a row.
            if (
                value_count
                and value_count % width == 0
                and (value_count >= min_rows * width or offset == end)
            ):
                runs.append(PageRun(value_count // width, data_offset, start, offset))
                start, value_count = offset, 0
    return runs if sum(run.row_count for run in runs) * width == chunk.num_values else []


class PageRunView(io.RawIOBase):
    """The file, as if the pages of `run` were the only data pages of their column chunk."""

    def __init__(self, handle: io.FileIO, run: PageRun) -> None:
        self._handle, self._run, self._position = handle, run, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = self._handle.seek(offset, whence)
        return self._position

    def read(self, size: int = -1) -> bytes:
        run, parts = self._run, []
        if (dictionary_bytes := min(size, run.data_offset - self._position)) > 0:
            parts.append(self._read_at(self._position, dictionary_bytes))
            size -= dictionary_bytes
        offset = self._position - run.data_offset + run.start
        if (data_bytes := min(size, run.stop - offset)) > 0:
            parts.append(self._read_at(offset, data_bytes))
        return b"".join(parts)

    def _read_at(self, offset: int, size: int) -> bytes:
        self._handle.seek(offset)
        self._position += size
        return self._handle.read(size)


def _parse_struct(stream: io.BytesIO) -> dict[int, Any]:
    """The integer and structure fields of a Thrift structure, by id."""
    fields: dict[int, Any] = {}
    field_id = 0
    while tag := stream.read(1)[0]:
        field_id, field_type = field_id + (tag >> 4) if tag >> 4 else _parse_integer(stream), tag & 15
        if field_type in _INTEGERS:
            fields[field_id] = _parse_integer(stream)
        elif field_type == _STRUCT:
            fields[field_id] = _parse_struct(stream)
        elif field_type == _BINARY:
            stream.read(min(_parse_varint(stream), _MAX_HEADER_BYTES))
        elif field_type not in _BOOLEANS:
            raise TypeError(f"Thrift type {field_type} does not occur in a page header")
    return fields


def _parse_varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _parse_integer(stream: io.BytesIO) -> int:
    zigzag = _parse_varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)
