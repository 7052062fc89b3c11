"""The base class of text tables and sheets: rows of cells, converted to numbers and labels."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from gpupca.errors import InputError
from gpupca.sources.conversion import ColumnRanges
from gpupca.sources.files.arrow import from_strings, to_numpy
from gpupca.sources.files.batches import Batch, merge_batches
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import Block, OpenOptions, ReadContext, Shard
from gpupca.sources.files.tables.cells import (
    MISSING_WORDS,
    NumberFormat,
    get_decimal_marks,
    infer_number_format,
    is_missing,
)
from gpupca.sources.files.tables.known_layouts import IGNORED_LINE, KnownLayout, find_label_columns
from gpupca.sources.files.tables.layout import (
    classify_column,
    find_layout,
    get_columns,
    is_comment,
    is_counter,
    is_data,
    parse_names,
)
from gpupca.sources.files.tables.lines import Record
from gpupca.sources.files.tables.row_validation import (
    apply_na_values,
    reject_missing_codes,
    reject_summary_row,
)

_NULL_WORDS = {spell(word) for word in MISSING_WORDS for spell in (str.lower, str.upper, str.title)} | {"NaN"}
_MAX_BATCH_CELLS = 1 << 16
_NUMBER = re.compile(r"[-+]?\d+\.?\d*([eE][-+]?\d+)?")
_INTEGER = re.compile(r" *([-+]?\d{1,300})(\.0*)? *")
_LARGE_INTEGER = re.compile(r"\n *+[-+]?+(9\d{15}|\d{17,}+)(\.0*)? *\n")


class TableShard(Shard):
    expensive_to_parse = True
    dtype = np.dtype(np.float64)

    def __init__(self, file: File, options: OpenOptions) -> None:
        super().__init__(file)
        if options.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', got {options.decimal!r}.")
        if not isinstance(options.skip_rows or 0, int) or (options.skip_rows or 0) < 0:
            raise InputError(f"--skip-rows must be an integer of at least 0, got {options.skip_rows!r}.")
        self.options, self.header_cells = options, list[str]()
        self._na_words = {word for word in options.na_values or () if "." not in get_decimal_marks(word)}
        self._na_numbers = [float(word) for word in options.na_values or () if _NUMBER.fullmatch(word)]

    @abstractmethod
    def iter_records(self, first_line: int) -> Iterator[Record]:
        """The rows from `first_line` on."""

    def iter_batches(self, context: ReadContext) -> Iterator[Batch]:
        return self.convert_records(self.iter_records(self.first_line), context)

    def iter_blocks(self, context: ReadContext, row: int) -> Iterator[Block]:
        batches = self.iter_batches(context)
        if self.options.na_values is None:
            batches = reject_missing_codes(batches, self.path)
        else:
            batches = apply_na_values(batches, self._na_numbers)
        return merge_batches(self, reject_summary_row(batches), context, row)

    def add_ranges(self, ranges: ColumnRanges, names: Sequence[Any], target: np.dtype, budget: int) -> None:
        """Integers beyond 2^53 are rounded when parsed, so the columns that start with one are read as text."""
        large = self._large_columns | self._find_late_large_columns(budget)
        pending = {i: name for i, name in zip(self.features, names, strict=True) if i in large}
        for _, cells in self.iter_samples(self.first_line) if pending else ():
            pending = {i: name for i, name in pending.items() if not self.add_integer(ranges, name, cells[i])}
            if not pending:
                break

    def _find_late_large_columns(self, budget: int) -> set[int]:
        """Those with no value in the sample, and whose first values are 2^53 or more in magnitude."""
        pending = [index for index, column in enumerate(self.features) if column in self._unseen_columns]
        large = set[int]()
        batches = self.iter_batches(ReadContext.create_for_scan(budget)) if pending else ()
        for batch in apply_na_values(batches, self._na_numbers):
            magnitudes = np.fmax.reduce(abs(np.asarray(batch.values)[:, pending]))
            large.update(self.features[index] for index in itertools.compress(pending, magnitudes >= 2.0**53))
            if not (pending := list(itertools.compress(pending, np.isnan(magnitudes)))):
                break
        return large

    def add_integer(self, ranges: ColumnRanges, name: Any, cell: str) -> bool:
        """Add `cell` to the range of `name` if it is an integer, and return whether float64 resolves that range."""
        if (match := _INTEGER.fullmatch(cell)) and float(match[1]) not in self._na_numbers:
            ranges.add_range(name, int(match[1]), int(match[1]))
        low, high = ranges.bounds.get(name, (0, 0))
        return high - low > max(-low, high) >> 20

    def iter_samples(self, first_line: int) -> Iterator[Record]:
        return self.filter_records(self.iter_records(first_line))

    def get_column_type(self, column: int) -> Any:
        return pa.string()

    def describe_line(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def locate_row(self, first_line: int, skipped_count: int, row: int) -> str:
        """The location of sample `skipped_count + row` from `first_line` on. It reads the file again."""
        record = next(itertools.islice(self.iter_samples(first_line), skipped_count + row, None))
        return self.describe_line(record.line)

    def detect_table(
        self, sample: list[Record], is_complete: bool, decimal: str = ".", known: KnownLayout | None = None
    ) -> int:
        """Set the columns from the first rows, and count the samples among them. `decimal` is the default mark."""
        if not sample:
            raise InputError(f"{self.path} is empty; check that it is the right file, and --skip-rows.")
        header = known.header if known and self.options.header is None else self.options.header
        is_explicit = header is not None and (self.options.skip_rows is not None or known is not None)
        records = list(map(self._replace_na_words, sample)) if self._na_words else sample
        title_count, has_header, first_row, body = find_layout(
            records, header, is_explicit, self.describe_line
        )
        if not body and not is_complete:
            raise InputError(f"{self.path} has no data up to line {sample[-1].line}; pass --skip-rows.")
        self.width, self.first_line = len(first_row), body[0].line if body else 0
        if has_header:  # from `sample`, since a name may equal one of `na_values`
            self.header_cells = sample[title_count].cells
            self.names = tuple(parse_names(sample[title_count:], self.width))
        if title_count:
            title = " ".join(filter(None, sample[0].cells))[:60]
            self.notes.append(f"Skipped {title_count} line(s) above the table in {self.path}: {title!r}.")
        self._allows_header_as_data = is_explicit or bool(header and is_counter(first_row, [0]))
        # With labels such as #ff0000, a short line that starts with # is a truncated row.
        self._has_comments = not any(is_comment(record) and is_data(record, self.width) for record in body)
        body = list(self.filter_records(body))
        self.n_rows = len(body) if is_complete else None
        self._classify_columns(get_columns(body, self.width), find_label_columns(first_row, known), decimal)
        return len(body)

    def _classify_columns(
        self, columns: list[Sequence[str]], known_labels: dict[int, str], decimal: str
    ) -> None:
        self.counter_columns, numeric = [], []
        self._large_columns, self._unseen_columns = set[int](), set[int]()
        for index, cells in enumerate(columns):
            name = self.names[index] if self.names else None
            if reason := known_labels.get(index) or classify_column(name, cells, self.n_rows is not None):
                self.non_feature_reasons[index] = reason
            else:
                numeric.append(cells)
            if len(cells) >= 10 and is_counter(cells):
                self.counter_columns.append(index)
            if _LARGE_INTEGER.search("\n".join(["", *cells, ""])):
                self._large_columns.add(index)
            elif self.n_rows is None and all(
                is_missing(cell) or cell in (self.options.na_values or ()) for cell in cells
            ):
                self._unseen_columns.add(index)
        if self.options.decimal:
            self.number_format = NumberFormat(self.options.decimal, is_grouped=True)
        else:
            fractions = itertools.filterfalse(str.isdecimal, itertools.chain(*numeric))
            count = 20 if decimal == "." and not any("," in "".join(cells) for cells in numeric) else 20_000
            self.number_format = infer_number_format(itertools.islice(fractions, count), decimal)

    def _replace_na_words(self, record: Record) -> Record:
        return Record(
            record.line, ["NA" if cell.strip() in self._na_words else cell for cell in record.cells]
        )

    def filter_records(self, records: Iterable[Record]) -> Iterator[Record]:
        """The records that are samples: not comments, repeated headers or a known layout's ignored lines."""
        is_ignored_line = re.compile(IGNORED_LINE).match
        for record in records:
            line, cells = record
            if cells == self.header_cells and all(map(get_decimal_marks, cells)):
                if not self._allows_header_as_data:
                    raise InputError(
                        f"{self.describe_line(line)} equals the header. Remove it if files were concatenated; "
                        f"if it is a sample, pass --header --skip-rows {self.options.skip_rows or 0}."
                    )
            elif (
                cells == self.header_cells
                or is_ignored_line(cells[0])
                or (self._has_comments and is_comment(record) and not is_data(record, self.width))
            ):
                continue
            if len(cells) < self.width or any(map(str.strip, cells[self.width :])):
                raise InputError(
                    f"{self.describe_line(line)} has {len(cells)} field(s) where the table has {self.width}: the "
                    "file is truncated or the line is malformed. Correct or remove it, or pass --sep if the "
                    "separator is wrong, or --skip-rows if the line is above the table."
                )
            yield record

    def make_convert_options(self, types: dict[str, Any]) -> csv.ConvertOptions:
        nulls, decimal = sorted(_NULL_WORDS | self._na_words), self.number_format.decimal
        return csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=nulls, decimal_point=decimal
        )

    def convert_records(self, records: Iterable[Record], context: ReadContext) -> Iterator[Batch]:
        """Slower than pyarrow's parser, but it has no cost per column, and it reports the invalid cell."""
        row_count = max(1, min(context.max_bytes // 256, _MAX_BATCH_CELLS) // self.width)
        for rows in itertools.batched(self.filter_records(records), row_count):
            context.raise_if_cancelled()
            labels = {
                name: from_strings([cells[i] for _, cells in rows]) for name, i in self.label_columns.items()
            }
            values = self._parse_values(rows).reshape(len(rows), -1)
            yield Batch(len(rows), values, labels, functools.partial(self.locate_row, rows[0].line, 0))

    def _parse_values(self, rows: Sequence[Record]) -> np.ndarray:
        """The features of `rows`, flattened. pyarrow converts them as one column, if all are plain numbers."""
        text = "\n".join([cells[column] for _, cells in rows for column in self.features]).encode() + b"\n"
        with contextlib.suppress(pa.ArrowInvalid):
            table = csv.read_csv(
                pa.BufferReader(text),
                csv.ReadOptions(column_names=["cell"], use_threads=False, block_size=len(text) + 1),
                csv.ParseOptions(delimiter=";", quote_char=False, ignore_empty_lines=False),
                self.make_convert_options({"cell": pa.float64()}),
                pa.system_memory_pool(),
            )
            if len(table) == len(rows) * len(self.features):
                return np.concatenate([to_numpy(chunk) for chunk in table[0].chunks])
        values = []
        for line, cells in map(self._replace_na_words, rows):
            for column in self.features:
                try:
                    values.append(self.number_format.parse_number(cells[column]))
                except ValueError as error:
                    name = repr(self.names[column]) if self.names else column
                    is_text_row = line == self.first_line and not any(map(get_decimal_marks, cells))
                    hint = (
                        f", or pass --skip-rows {line - 1} if this row is the header" if is_text_row else ""
                    )
                    raise InputError(
                        f"{self.describe_line(line)}, column {name}: {cells[column][:60]!r} {error}{hint}; "
                        "--exclude leaves the column out."
                    ) from None
        return np.array(values)
