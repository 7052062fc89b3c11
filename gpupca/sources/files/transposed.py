"""A table with features in rows: its first label column names them, and its header names the samples."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpupca.errors import InputError
from gpupca.sources.base import format_names
from gpupca.sources.conversion import ColumnRanges
from gpupca.sources.files.arrow import from_strings
from gpupca.sources.files.columns import (
    AMBIGUOUS_ID,
    ID,
    Selection,
    deduplicate_names,
    get_column_title,
    resolve_columns,
)
from gpupca.sources.files.matrix import MatrixShard, RowReader
from gpupca.sources.files.shard import OpenOptions, ReadContext, Shard, check_memory_budget
from gpupca.sources.files.tables.cells import get_decimal_marks, parse_leniently
from gpupca.sources.files.tables.known_layouts import AXIS, COORDINATES, IGNORED_LINE, find_label_columns
from gpupca.sources.files.tables.layout import is_converted_axis
from gpupca.sources.files.tables.shard import TableShard
from gpupca.sources.labels import is_default_labels

_SAMPLE = "sample"
_MIN_AXIS_LENGTH = 8  # a random column of this length is monotonic with probability 5e-5


class TransposedTable(MatrixShard):
    """Every line holds a part of each sample, so the table is loaded whole. Opening reads it to count lines."""

    expensive_to_parse = True

    def __init__(self, table: Shard, options: OpenOptions) -> None:
        self._table, self._budget, fitted_names = table, options.budget, options.names
        titles = {get_column_title(table, column): column for column in range(table.width)}
        self.omitted_columns = tuple(name for name in options.exclude if name in titles)
        excluded = (
            self.omitted_columns if table.names else [str(titles[name]) for name in self.omitted_columns]
        )
        options = replace(options, names=None, columns=None, exclude=tuple(excluded))
        reasons = table.non_feature_reasons
        reasons |= {column: ID for column, reason in reasons.items() if reason == AMBIGUOUS_ID}
        reasons |= find_label_columns(table.names or (), transposed=True)
        selection, labels = self._select_samples(options)
        names, leading, monotonic_count = self._scan_table(labels)
        while _is_axis(table, leading, monotonic_count, names) or (
            not labels and _is_fitted_axis(leading, fitted_names)
        ):
            reasons[table.features[0]] = AXIS
            selection, labels = self._select_samples(options)
            names, leading, monotonic_count = self._scan_table(labels)
        super().__init__(table.file, (len(leading), len(table.features)), table.dtype, transposed=True)
        self.notes, self.array_name = list(table.notes), table.array_name
        self.sample_names = selection.feature_names
        self.extra_label_types = {_SAMPLE: pa.string()} if self.sample_names else {}
        if labels:
            _check_axis_names(table, labels[0], names)
            self.set_feature_names(deduplicate_names(names))
            totals = (row for row, name in enumerate(names) if re.match(IGNORED_LINE, name))
            self.non_feature_reasons = dict.fromkeys(totals, "totals")
            self.notes.append(f"The features of {self.path} are named by {format_names(labels)}.")
        if unused := [name for name in selection.label_types if name not in labels]:
            self.notes.append(f"Not samples, so left out: {format_names(unused)}.")

    def _select_samples(self, options: OpenOptions) -> tuple[Selection, list[str]]:
        """The table's columns, and the labels that name the features: the first, or else a locus's coordinates."""
        table = self._table
        selection = resolve_columns([table], options)
        labels = [name for name in selection.label_types if name not in self.omitted_columns]
        reasons = [table.non_feature_reasons.get(table.label_columns.get(name, -1)) for name in labels]
        is_locus = reasons[:2] == [COORDINATES] * 2
        return selection, labels[: reasons[:3].count(COORDINATES) if is_locus else 1]

    def _scan_table(self, labels: list[str]) -> tuple[list[str], np.ndarray, int]:
        """Each row's joined `labels`, the first two numeric columns, and the number of monotonic columns."""
        table, budget = self._table, self._budget
        names, parts, row_count = [], [np.empty((0, min(len(table.features), 2)))], 0
        is_increasing = is_decreasing = np.ones(len(table.features), bool)
        self._large_rows = set[int]()
        for block in table.iter_blocks(ReadContext.create_for_scan(budget), 0):
            data, row_count = block.data, row_count + len(block.data)
            # Besides its values, a feature holds its name, as a string in a list, a tuple and a set.
            required_bytes = max(row_count, table.n_rows or 0) * (data[0].nbytes + (160 if labels else 16))
            check_memory_budget(
                f"Transposing {table.path}", required_bytes, budget, "save it with samples in rows"
            )
            rows = zip(*(block.labels[label].to_pylist() for label in labels), strict=True)
            names += [":".join(str(cell).strip() for cell in row) for row in rows]
            magnitudes = np.fmax(
                np.fmax.reduce(data, axis=1), -np.fmin.reduce(data, axis=1).astype(np.float64)
            )
            self._large_rows.update((row_count - len(data) + np.flatnonzero(magnitudes >= 2.0**53)).tolist())
            parts.append(data[:, :2].astype(np.float64))
            is_increasing = is_increasing & (data[1:] > data[:-1]).all(axis=0)
            is_decreasing = is_decreasing & (data[1:] < data[:-1]).all(axis=0)
        return names, np.concatenate(parts), int((is_increasing | is_decreasing).sum())

    def add_ranges(self, ranges: ColumnRanges, names: Sequence[Any], target: np.dtype, budget: int) -> None:
        table = self._table
        if not isinstance(table, TableShard):
            return super().add_ranges(ranges, names, target, budget)
        large = {row: name for row, name in zip(self.features, names, strict=True) if row in self._large_rows}
        for row, (_, cells) in enumerate(table.iter_samples(table.first_line) if large else ()):
            if row in large:
                for column in table.features:
                    table.add_integer(ranges, large[row], cells[column])

    def make_locator(self, first: int) -> Callable[[int], str]:
        if names := self.sample_names:
            return lambda row: f"{self.path}, column {names[first + row]!r}"
        return super().make_locator(first)

    @contextmanager
    def open_rows(self, context: ReadContext) -> Iterator[RowReader]:
        values, row_count = np.empty((self.width, self.n_rows), self.dtype), 0
        for block in self._table.iter_blocks(replace(context, max_bytes=context.max_bytes // 2), 0):
            context.raise_if_cancelled()
            values[row_count : row_count + len(block.data)] = block.data
            row_count += len(block.data)
        names = self.sample_names
        yield RowReader(
            self.get_dense_boundaries(context),
            lambda start, stop: values.T[start:stop],
            lambda start, stop: {_SAMPLE: from_strings(names[start:stop])} if names else {},
        )


def _is_axis(table: Shard, leading: np.ndarray, monotonic_count: int, names: list[str]) -> bool:
    """Whether the first of the two `leading` columns is an axis, such as wavelengths, and not a sample."""
    is_matrix = math.isfinite(table.max_label_columns)  # vectors, which have no axis column
    if (
        is_matrix
        or len(leading) < _MIN_AXIS_LENGTH
        or len(table.features) < 3
        or not np.isfinite(leading[:, 0]).all()
    ):
        return False
    with np.errstate(all="ignore"):
        steps = np.diff(leading, axis=0).T
        if not ((steps[0] > 0).all() or (steps[0] < 0).all()):
            return False
        if names or monotonic_count > len(table.features) / 2:  # it may be a sample's smooth curve
            is_even = [np.allclose(each, each[0], rtol=1e-3, atol=0) for each in steps]
            return is_even == [True, False] or (not is_even[1] and is_converted_axis(names, leading[:, 0]))
        is_regular = np.allclose(steps[0, 1:], steps[0, :-1], rtol=0.2, atol=0)
    if not is_regular:
        title = get_column_title(table, table.features[0])
        raise InputError(
            f"{table.path}: the column {title!r} is sorted, so it could be an axis. If it is, pass --exclude "
            f"{title!r}; if it is a sample, add a column of feature names."
        )
    return True


def _is_fitted_axis(leading: np.ndarray, fitted_names: Sequence[str] | None) -> bool:
    """Whether the first of the two `leading` columns holds the numbers that name a model's features."""
    if leading.shape[1] < 2 or not fitted_names or is_default_labels(fitted_names):
        return False
    return set(map(parse_leniently, fitted_names)) <= set(leading[:, 0].tolist())


def _check_axis_names(table: Shard, label: str, names: list[str]) -> None:
    """Reject text above the numbers of an axis: that row is a second header, such as concentrations."""
    is_axis = table.non_feature_reasons.get(table.label_columns.get(label, -1)) == AXIS
    if is_axis and len(names) > 2 and not get_decimal_marks(names[0]) and get_decimal_marks(names[2]):
        raise InputError(
            f"{table.path}: the column {label!r} starts with {names[0][:40]!r}, above numbers, so that row is "
            "a second header; remove it, or pass --skip-rows and --header to use it as the header."
        )
