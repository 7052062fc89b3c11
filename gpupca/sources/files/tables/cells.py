"""Classification and parsing of one cell: a number, a missing value or text."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

MISSING_WORDS = frozenset(
    ["", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "\\n", "none", "nil", "missing"]
) | frozenset(["?", ".", "-", "--", "–", "—"])

_GROUP_SEPARATORS = " '’\u00a0\u2009\u202f"  # between thousands, with either decimal mark
_PLAIN = r"[+-]?(?:\d+(?:{0}\d*)?|{0}\d+)(?:e[+-]?\d+|d[+-]\d+)?|[+-]?inf(?:inity)?"  # Fortran writes 2.5D+02
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{1}]\d{{3}})+(?:{0}\d*)?"
_NUMBERS = {
    mark: re.compile(f"{_PLAIN}|{_GROUPED}".format(re.escape(mark), other + _GROUP_SEPARATORS), re.IGNORECASE)
    for mark, other in (".,", ",.")
}
_TO_PYTHON = {
    mark: str.maketrans(f"{mark}dD", ".ee", other + _GROUP_SEPARATORS) for mark, other in (".,", ",.")
}
_TO_ASCII = str.maketrans("−－＋．", "--+.")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # three decimals, or a thousands separator
# Not a label, but with no certain value: 12%, $5, <0.1, (3.2).
_DECORATED = re.compile(r"[-−+(<>≤≥~'$€£¥ ]*\d+(?:[.,]\d{3})*(?:[.,]\d+)?[-%‰)*$€£¥ \u00a0]*")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_WORDS


def get_decimal_marks(cell: str) -> str:
    """The decimal marks under which `cell` is a number: none, one or both."""
    cell = cell.strip() if cell.isascii() else cell.strip().translate(_TO_ASCII)
    return "." * bool(_NUMBERS["."].fullmatch(cell)) + "," * bool(_NUMBERS[","].fullmatch(cell))


def is_quantity(cell: str) -> bool:
    return bool(get_decimal_marks(cell) or _DECORATED.fullmatch(cell.strip()))


@dataclass(frozen=True)
class NumberFormat:
    decimal: str = "."
    is_grouped: bool = False  # the other mark is known to separate thousands
    is_assumed: bool = False  # the sampled rows hold only integers

    def parse_number(self, cell: str) -> float:
        """The value of `cell`, or NaN if it is missing. A ValueError gives the cause and the fix."""
        cell = cell.strip().translate(_TO_ASCII)
        if cell.lower() in MISSING_WORDS:
            return math.nan
        if not (marks := get_decimal_marks(cell)):
            raise ValueError("is not a number. Correct it, or pass it to --na-values if it means missing")
        mark = marks[0] if self.is_assumed and self.decimal not in marks else self.decimal
        if mark not in marks:
            raise ValueError(f"has another decimal mark than {mark!r}. Correct it, or pass --decimal")
        if not self.is_grouped and _AMBIGUOUS.fullmatch(cell) and cell[-4] != mark:
            raise ValueError(
                f"is ambiguous. Pass --decimal {cell[-4]!r} if it means {cell}0, "
                f"or --decimal {mark!r} if it means {cell[:-4]}{cell[-3:]}"
            )
        return float(cell.translate(_TO_PYTHON[mark]))


def infer_number_format(cells: Iterable[str], default_decimal: str) -> NumberFormat:
    """The format of most of the unambiguous `cells`, or `default_decimal` if there are none."""
    stripped = (cell.strip().translate(_TO_ASCII) for cell in cells)
    counts = Counter(
        "?" + cell[-4] if _AMBIGUOUS.fullmatch(cell) else get_decimal_marks(cell) for cell in stripped
    )
    if not counts["."] + counts[","]:
        return NumberFormat(default_decimal, is_assumed=not counts["?."] + counts["?,"])
    mark, other = ",." if counts[","] > counts["."] else ".,"
    # One ambiguous cell may be a typing error, and so may several in a table that mixes the marks.
    return NumberFormat(mark, is_grouped=counts["?" + other] > 1 and not counts[other])


def parse_leniently(cell: str) -> float:
    marks = get_decimal_marks(cell)
    return NumberFormat(marks[0], is_grouped=True).parse_number(cell) if marks else math.nan
