"""Detection of a table's first row, header and column types from a sample of its rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.files.columns import BLANK, CODES, EMPTY, PACKED, TEXT, classify_id_column, is_id_name
from gpupca.sources.files.tables.cells import get_decimal_marks, is_missing, is_quantity, parse_leniently
from gpupca.sources.files.tables.lines import Record

_PLAIN_COLUMN = re.compile(r"(?: *-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?\n)++")
_WORD_COLUMN = re.compile(r"(?:(?![Ii][Nn][Ff])[A-Za-z].*\n)++")
_DATE = re.compile(r"(.*[_ .-])?date", re.IGNORECASE)  # spreadsheets often convert dates to day numbers
_DAY = re.compile(r"(.*[_ .-])?(date|day)([_ .-].*)?", re.IGNORECASE)
_DAY_NUMBER = re.compile(r"[2-5]\d{4}(\.\d+)?")  # 1954 to 2064
_INTEGER = re.compile(r" *-?\d+")
_ZERO_PADDED = re.compile(r"0\d{2,}")
_VECTOR = re.compile(r"\[\s*(-?\d[\d.e+-]*[,\s]+){8}")
_UNDERLINE = re.compile(r"[-=–— ]*")
_COMMENT = re.compile(r"#(?!$|N/?A$|DIV/0|VALUE!|REF!|NUM!|NAME\?|NULL!)")  # not a spreadsheet's error value
_MAX_COLUMNS = 1000  # examined to find the header


class Layout(NamedTuple):
    title_count: int  # of records above the table
    has_header: bool
    first_row: list[str]  # the column names if there is a header
    body: Sequence[Record]


def find_layout(
    records: Sequence[Record], header: bool | None, is_explicit: bool, describe_line: Callable[[int], str]
) -> Layout:
    """`is_explicit` means that the table starts at the first record, and that `header` is given."""
    rows = [record for record in records[:200] if any(map(get_decimal_marks, record.cells[:_MAX_COLUMNS]))]
    width = Counter(len(record.cells) for record in rows or records).most_common(1)[0][0]
    start = 0 if is_explicit else _find_first_row(records, width, header)
    names, location = parse_names(records[start:], width), describe_line(records[start].line)
    if header is None and not (header := _is_header(names, records[start + 1 :], location)):
        header = start > 0 and _is_commented_header(records[start - 1], width, describe_line)
        start -= header
        names = parse_names(records[start:], width)
    if not header:
        return Layout(start, False, (records[start].cells + [""] * width)[:width], records[start:])
    body = records[start + 1 :]
    body = body[1:] if body and all(map(_UNDERLINE.fullmatch, body[0].cells)) else body
    if len(body) > 2 and not is_explicit and _is_second_header(names, body):
        raise InputError(
            f"{describe_line(body[0].line)} is ordered like an axis. Pass --header with --skip-rows "
            f"{body[0].line - 1} if it is a second header, or with --skip-rows {records[start].line - 1} if it is data."
        )
    return Layout(start, True, names, body)


def is_counter(cells: Sequence[str], starts: Sequence[int] = (0, 1)) -> bool:
    return any(all(cell == str(number) for number, cell in enumerate(cells, start)) for start in starts)


def is_comment(record: Record) -> bool:
    return _COMMENT.match(record.cells[0]) is not None


def _drop_missing(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if not is_missing(cell)]


def is_data(record: Record, width: int) -> bool:
    flags = [is_missing(cell) or is_quantity(cell) for cell in record.cells[:50] if cell.strip()]
    return any(flags) or not flags if len(record.cells) == width else all(flags) and not is_comment(record)


def _find_first_row(records: Sequence[Record], width: int, header: bool | None) -> int:
    """The index of the row above the first data that is most likely the header, or else of that data."""
    data_index = next((index for index, record in enumerate(records) if is_data(record, width)), 0)
    usual_count = max(len(_drop_missing(record.cells[:50])) for record in records[-20:])
    scores: dict[int, tuple[bool, int]] = {}
    for index in reversed(range(data_index)):
        line, cells = records[index]
        if scores and records[index + 1].line > line + 1:
            break  # an empty line separates the titles
        count = len(_drop_missing(cells[:50]))
        has_width = len(cells) >= width - (header is not False) and not _drop_missing(cells[width:])
        is_title = count == 1 < width and cells[0].strip() and usual_count > 1
        if has_width and 2 * count >= usual_count and not is_title and not is_comment(records[index]):
            scores[index] = len(cells) == width, min(count, usual_count - 1)
    # The first of equal rows wins, so that the others are reported as text in a numeric column.
    return max(sorted(scores), key=scores.__getitem__, default=data_index)


def _is_commented_header(above: Record, width: int, describe_line: Callable[[int], str]) -> bool:
    """Whether the line above a table without a header names its columns after a #, as NumPy writes them."""
    count = len(_drop_missing(above.cells))
    if count > 1 and not is_comment(above):
        raise InputError(
            f"{describe_line(above.line)} has {count} fields and the rows below have {width}. If it is a title, "
            f"pass --skip-rows {above.line}; if it is the header, name each column or pass --sep or --decimal."
        )
    return is_comment(above) and count == len(above.cells) == width


def parse_names(records: Sequence[Record], width: int) -> list[str]:
    """The first of `records` as names for `width` columns."""
    names = [" ".join(cell.split()).strip('"') for cell in records[0].cells]
    names[0] = names[0].lstrip("# ") or names[0]
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) == width - 1:  # rows end with a separator, or start with R's row names
        if not any(record.cells[-1].strip() for record in records if len(record.cells) == width):
            return [*names, ""]
        firsts = [record.cells[0] for record in records[1:]]
        has_fractions = any(
            get_decimal_marks(cell) and (width == 2 or not cell.isdecimal()) for cell in firsts
        )
        if len(set(firsts)) == len(firsts) and not has_fractions:
            return ["", *names]
    return names


def get_columns(body: Sequence[Record], width: int) -> list[Sequence[str]]:
    rows = [record.cells[:width] for record in body if len(record.cells) >= width]
    return list(zip(*rows, strict=True)) if rows else [()] * width


def _is_numeric(cells: Sequence[str]) -> bool:
    """Whether enough `cells` are numbers that the others are errors to report."""
    text = "\n".join(cells) + "\n"
    if (is_plain := _PLAIN_COLUMN.fullmatch(text)) or _WORD_COLUMN.fullmatch(text):  # the usual columns
        return bool(is_plain)
    present = _drop_missing(cells)
    numbers = [cell for cell in present if is_quantity(cell)]
    words = set(present).difference(numbers)
    # A few recurring words, such as "below limit", stand for values however frequent they are.
    return bool(numbers) and (2 * len(numbers) >= len(present) or len(set(numbers)) > 2 * len(words))


def classify_column(name: str | None, cells: Sequence[str], is_complete: bool) -> str | None:
    """The reason why a column is not a feature, or None if it is one."""
    if not name and not any(map(str.strip, cells)):
        return BLANK
    if name is not None and is_id_name(name):
        is_code = not _is_numeric(cells) or any(re.match(r"0\d", cell) for cell in cells)
        return classify_id_column(name, np.array([] if is_code else list(map(parse_leniently, cells))))
    if name and (
        _DATE.fullmatch(name) or (_DAY.fullmatch(name) and all(map(_DAY_NUMBER.fullmatch, cells or "x")))
    ):
        return "dates"
    if all(map(is_missing, cells)):
        return EMPTY if is_complete and cells else None
    if not _is_numeric(cells):
        return PACKED if _VECTOR.match(_drop_missing(cells)[0]) else TEXT
    is_integer = all(cell.isdecimal() or is_missing(cell) for cell in cells)
    return CODES if is_integer and any(map(_ZERO_PADDED.fullmatch, cells)) else None


def _pair_numeric_columns(row: list[str], body: Sequence[Record]) -> list[tuple[str, Sequence[str]]]:
    """The cells of `row` that are above numeric columns, or else all, each with its column in `body`."""
    columns = get_columns(body[:100], min(len(row), _MAX_COLUMNS))
    pairs = [(cell, column) for cell, column in zip(row, columns, strict=False) if not is_missing(cell)]
    return [pair for pair in pairs if _is_numeric(pair[1])] or pairs


def _is_header(names: list[str], body: Sequence[Record], location: str) -> bool:
    if names[0] and is_id_name(names[0]):
        return True
    pairs = _pair_numeric_columns(names, body)
    words = [name for name, _ in pairs if not is_quantity(name)]
    numbers = [(name, cells) for name, cells in pairs if get_decimal_marks(name)]
    # pandas numbers its columns 0, 1, 2, ..., which a row of a narrow table of integers can equal by chance.
    is_numbered = len(numbers) > 1 or len(numbers) == len(names) - (not names[0]) == 1
    is_numbered &= is_counter([name for name, _ in numbers], [0]) and not any(map(is_missing, names[1:]))
    # "0,1" can also start a curve, so two columns must hold no integer at all, as when pandas writes floats.
    has_fractions = any if len(numbers) > 2 else all
    flags = [[not _INTEGER.fullmatch(cell) for cell in _drop_missing(cells)] for _, cells in numbers[:5]]
    fraction_count = sum(map(has_fractions, flags))
    continues_count = bool(body) and is_counter(body[0].cells, [len(names)])  # as in a reshaped range
    is_unlike_data = (len(numbers) > 5 and not continues_count) or fraction_count > 1 or not names[0]
    is_axis = _is_axis(numbers)
    if len(words) > len(numbers) or (is_numbered and is_unlike_data) or (is_axis and (words or not names[0])):
        return True
    if words:
        raise InputError(
            f"{location} holds numbers and also the text {words[0]!r}. Pass --header if that row names the "
            "columns; if it is data, correct the cell or pass it to --na-values."
        )
    firsts = [record.cells[0] for record in body]
    has_row_names = is_counter(firsts) or (len(set(firsts)) == len(firsts) and not _is_numeric(firsts))
    if is_axis or is_numbered or (not names[0] and numbers and len(firsts) > 3 and has_row_names):
        raise InputError(
            f"{location} ({', '.join(names[:4])}, ...) could name the columns or be data; "
            "pass --header or --no-header."
        )
    return False


def is_converted_axis(axis_cells: Sequence[str], values: Iterable[float]) -> bool:
    """Whether `values` are proportional to an axis or to its reciprocal, as micrometres or cm-1 are to nm."""
    pairs = np.array(list(zip(map(parse_leniently, axis_cells[:200]), values, strict=False))).reshape(-1, 2)
    axis, other = pairs[np.isfinite(pairs).all(axis=1)].T
    with np.errstate(all="ignore"):
        is_varying = len(axis) > 2 and axis[0] > 1 and np.ptp(other) > 0
        return is_varying and any(np.ptp(each) < 2e-3 * abs(each[0]) for each in (other / axis, other * axis))


def _is_second_header(names: list[str], body: Sequence[Record]) -> bool:
    if is_converted_axis(names, map(parse_leniently, body[0].cells)):
        return True
    numbers = [pair for pair in _pair_numeric_columns(body[0].cells, body[1:]) if get_decimal_marks(pair[0])]
    return len(numbers) > 4 and _is_axis(numbers, is_below_header=True)


def _is_axis(numbers: list[tuple[str, Sequence[str]]], is_below_header: bool = False) -> bool:
    """Whether a row is like years or wavelengths: monotonic, and unlike the rows below it."""
    if len(numbers) < 2 or len(numbers[0][1]) < 2:
        return False
    first = np.array([parse_leniently(name) for name, _ in numbers[:200]])
    with np.errstate(all="ignore"):
        steps = np.diff(first)
        if not np.isfinite(first).all() or not ((steps > 0).all() or (steps < 0).all()):
            return False
        columns = [list(map(parse_leniently, cells[:50])) for _, cells in numbers[:200]]
        below = np.ma.masked_invalid(columns).T
        is_outlier = (abs(first - below.mean(axis=0)) > 2 * below.ptp(axis=0)).all()
        are_ordered = (np.diff(below, axis=1) * steps > 0).all(axis=1).mean() > 0.5
        if is_below_header and are_ordered:
            return False
        if np.allclose(steps, steps[0]) and (first % 1 == 0).all() and (len(first) > 2 or first[0] > 1800):
            has_even_row = (np.diff(below, 2, axis=1) == 0).all(axis=1).any()
            is_unique = len(first) > (11 if is_below_header else 4) and not has_even_row
            return bool(is_outlier or is_unique or (not is_below_header and (below % 1 != 0).mean() > 0.5))
        return bool(len(first) > 4 and (is_outlier or (len(first) > 11 and not are_ordered)))
