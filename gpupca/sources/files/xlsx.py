"""Excel workbooks, through python-calamine. A sheet is loaded whole."""

from __future__ import annotations

import itertools
import re
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, Shard, check_memory_budget, select_member
from gpupca.sources.files.tables.cells import is_quantity
from gpupca.sources.files.tables.lines import Record
from gpupca.sources.files.tables.shard import TableShard
from gpupca.util.extras import import_extra

_SAMPLE_CELLS, _SAMPLE_ROWS = 20_000, 30
_CELL_BYTES = 32
_BYTES_PER_XML_BYTE = 3  # a cell takes 30 bytes or more of XML, and up to 90 while it is loaded

# The sheet that was loaded last on opening, until its first pass. It is not an attribute, so it is not pickled.
_SHEET_CACHE: weakref.WeakKeyDictionary[SheetShard, Any] = weakref.WeakKeyDictionary()


def open_shard(file: File, options: OpenOptions) -> Shard:
    return SheetShard(file, options)


class SheetShard(TableShard):
    array_name: str

    def __init__(self, file: File, options: OpenOptions) -> None:
        super().__init__(file, options)
        with file.open() as handle, zipfile.ZipFile(handle) as archive:
            subject = f"{file}, which has to be loaded whole,"
            members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
            required_bytes = _BYTES_PER_XML_BYTE * sum(member.file_size for member in members)
            check_memory_budget(subject, required_bytes, options.budget, "save it as CSV")
            required_bytes = max(
                (_measure_used_range(archive, member, options.budget) for member in members), default=0
            )
            check_memory_budget(
                subject, required_bytes, options.budget, "delete the cells far from the table"
            )
        workbook = _load_workbook(file)
        for name in _list_candidate_sheets(file, workbook, options.key):
            self.array_name, sheet = name, workbook.get_sheet_by_name(name, load_merged_cells=False)
            first_rows = itertools.islice(_iter_sheet_records(sheet, 1, "."), _SAMPLE_ROWS)
            if sum(any(map(is_quantity, record.cells)) for record in first_rows) > 1:  # not a cover sheet
                break
        if options.key is None and (sheet_count := len(workbook.sheet_names)) > 1:
            self.notes.append(f"Read the sheet {name!r} of {file}; --key chooses among its {sheet_count}.")
        records = _iter_sheet_records(sheet, 1 + (options.skip_rows or 0), options.decimal or ".")
        sample = list(itertools.islice(records, max(_SAMPLE_ROWS, _SAMPLE_CELLS // max(sheet.width, 1))))
        self.estimated_row_count = sheet.height
        self.detect_table(sample, is_complete=next(records, None) is None)
        _SHEET_CACHE.clear()
        _SHEET_CACHE[self] = sheet

    def describe_line(self, line: int) -> str:
        return f"{self.path}, sheet {self.array_name!r}, row {line}"

    def iter_records(self, first_line: int) -> Iterator[Record]:
        sheet = _SHEET_CACHE.pop(self, None)
        sheet = sheet or _load_workbook(self.file).get_sheet_by_name(self.array_name, load_merged_cells=False)
        return _iter_sheet_records(sheet, first_line, self.number_format.decimal)


def _measure_used_range(archive: zipfile.ZipFile, member: zipfile.ZipInfo, budget: int) -> int:
    """The bytes that calamine allocates for a sheet: a full rectangle up to its last cell, however sparse."""
    with archive.open(member) as stream:
        declared = re.findall(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', stream.read(4096))
    if _CELL_BYTES * _count_cells(declared) <= budget / 2:
        return 0
    # The declared range includes empty cells that are only formatted, so those with content decide.
    cells = re.finditer(rb'<c r="([A-Z]+)(\d+)"[^>/]*>', archive.read(member))
    return _CELL_BYTES * _count_cells(cell.groups() for cell in cells)


def _count_cells(references: Iterable[tuple[bytes, ...]]) -> int:
    """The area from A1 to the last row and column of `references`, which are like (b"AB", b"12")."""
    last_row, last_letters = 0, (0, b"")
    for letters, row in references:
        last_row, last_letters = max(last_row, int(row)), max(last_letters, (len(letters), letters))
    return last_row * sum((code - 64) * 26**power for power, code in enumerate(reversed(last_letters[1])))


def _load_workbook(file: File) -> Any:
    with file.open() as handle:
        return import_extra("python_calamine", "files", "Reading .xlsx").load_workbook(handle)


def _list_candidate_sheets(file: File, workbook: Any, key: str | None) -> list[str]:
    """The sheet `key`, or else the visible worksheets. A hidden sheet is read only by name."""
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == type(sheet.typ).WorkSheet]
    visible = [sheet.name for sheet in worksheets if sheet.visible == type(sheet.visible).Visible]
    if key is None and visible:
        return visible
    return [select_member(file, "sheet", [sheet.name for sheet in worksheets], key)]


def _iter_sheet_records(sheet: Any, first_line: int, decimal: str) -> Iterator[Record]:
    for line, values in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if line >= first_line:
            cells = [_format_cell(value, decimal) for value in values]
            if any(map(str.strip, cells)):
                yield Record(line, cells)


def _format_cell(value: Any, decimal: str) -> str:
    """`value` as a CSV export would hold it, with every digit and the `decimal` mark of the sheet's text cells."""
    if isinstance(value, float):
        return (
            str(int(value))
            if value.is_integer() and abs(value) < 2**64
            else repr(value).replace(".", decimal)
        )
    return str(value).upper() if isinstance(value, bool) else str(value)
