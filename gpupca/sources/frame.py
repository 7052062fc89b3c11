"""Data frames and series of pandas, Polars and pyarrow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.backends import Array
from gpupca.errors import InputError
from gpupca.sources.axes import split_axes
from gpupca.sources.base import Source, format_names, match_names
from gpupca.sources.conversion import ColumnRanges, get_common_dtype, get_nullable_dtype, may_round
from gpupca.sources.labels import matches_by_name
from gpupca.sources.sliced import Index, SlicedSource


class Frame(ABC):
    """One library's data frame. Columns are identified by position, since labels may repeat."""

    labels: list[Any]
    row_count: int
    row_labels: Any = None
    is_series: bool  # one column, which is data only if it holds vectors

    @abstractmethod
    def get_dtypes(self, columns: Sequence[int]) -> list[np.dtype | None]:
        """The dtype of each column's values, or None if they are not numbers."""

    @abstractmethod
    def has_nulls(self, columns: Sequence[int]) -> bool:
        """Whether any of these integer or boolean columns has a missing value."""

    @abstractmethod
    def find_ranges(self, columns: Sequence[int]) -> dict[Any, tuple[Any, Any]]:
        """The exact ranges, by position, of these columns and of any that `get_dtypes` reported as float64
        although they are more precise."""

    @abstractmethod
    def holds_vectors(self, column: int) -> bool:
        """Whether the column's cells are lists or arrays of numbers."""

    @abstractmethod
    def open_vectors(self, column: int, transposed: bool, n_feature_axes: int | None) -> Source:
        """The cells of a column that `holds_vectors`, one a row."""

    @abstractmethod
    def read_values(self, rows: slice, columns: Sequence[int], dtype: np.dtype) -> Array:
        """A matrix of `dtype`, with NaN for missing values."""

    def make_source(self, columns: Sequence[int], dtype: np.dtype, transposed: bool) -> Source:
        """The columns' values as `dtype`."""

        def read_slice(index: Index) -> Array:
            return self.read_values(index[0], columns[index[1]] if transposed else columns, dtype)

        return SlicedSource(read_slice, (self.row_count, len(columns)), dtype, transposed=transposed)


def open_columns(
    frame: Frame,
    transposed: bool,
    names: Sequence[str] | None,
    n_feature_axes: int | None,
    key: str | None,
    fitted_feature_count: int | None,
) -> Source:
    """The columns `names` of a frame, or all of them, or its column of vectors: `key`, if there are several."""
    labels = tuple(map(str, frame.labels))
    columns: Sequence[int] = range(len(labels))
    if names is not None and not transposed and labels != tuple(names) and matches_by_name(labels, names):
        columns = match_names(labels, names, "The data frame")
    dtypes = frame.get_dtypes(columns)
    other_columns = [column for column, dtype in zip(columns, dtypes, strict=True) if dtype is None]
    if other_columns:
        column = _choose_vector_column(frame, labels, other_columns, None if frame.is_series else key)
        source = frame.open_vectors(column, transposed, n_feature_axes)
        if not source.n_features:
            source = _open_null_vectors(labels[column], frame.row_count, fitted_feature_count)
        if len(columns) - len(other_columns) > source.n_features and labels[column] != key:
            raise InputError(
                f"The data frame has the vector column {labels[column]!r} and more numeric columns than a vector "
                "has values; pass that column alone, or drop it."
            )
        return source
    split_axes((frame.row_count,) if frame.is_series else (frame.row_count, len(columns)), n_feature_axes)
    distinct_dtypes = {dtype for dtype in set(dtypes) if dtype is not None}
    dtype = get_common_dtype(*distinct_dtypes or [np.dtype(bool)])
    if dtype.itemsize > 8:
        dtype = np.dtype(np.float64)
    elif dtype.kind != "f" and frame.has_nulls(columns):
        dtype = get_nullable_dtype(dtype)
    rounded = {stored for stored in distinct_dtypes if may_round(stored, dtype)}
    ranges = frame.find_ranges(
        [c for c, t in zip(columns, dtypes, strict=True) if t in rounded] if rounded else []
    )
    source = frame.make_source(columns, dtype, transposed)
    if not transposed:
        source.feature_names = labels if isinstance(columns, range) else tuple(labels[c] for c in columns)
    elif frame.row_labels is not None:
        source.feature_names = tuple(map(str, frame.row_labels))
    source.column_ranges = ColumnRanges({labels[column]: span for column, span in ranges.items()})
    if transposed:  # the ranges are those of samples, and say nothing about any feature's span
        for label, (low, high) in source.column_ranges.bounds.items():
            if isinstance(low, int) and max(-low, high) > 2**53:
                raise InputError(
                    f"Column {label!r} holds integers beyond 2^53, which float64 would round; "
                    "subtract an offset from each feature first."
                )
        source.column_ranges = None
    return source


def _open_null_vectors(label: str, row_count: int, feature_count: int | None) -> Source:
    if not feature_count:
        raise InputError(
            f"The column {label!r} has only null or empty vectors, so their length is unknown; start with rows "
            "that have values."
        )
    missing_rows = np.broadcast_to(np.float32(np.nan), (row_count, feature_count))
    return SlicedSource(lambda index: missing_rows[index].copy(), missing_rows.shape, missing_rows.dtype)


def _choose_vector_column(frame: Frame, labels: Sequence[str], columns: list[int], key: str | None) -> int:
    """The one of the non-numeric `columns` to analyse."""
    vector_columns = list(filter(frame.holds_vectors, columns))
    if not vector_columns:
        raise InputError(
            f"The data frame's column(s) {format_names([labels[c] for c in columns])} are not numeric; "
            "drop or encode them."
        )
    candidates = [column for column in vector_columns if key in (None, labels[column])]
    if not candidates:
        raise InputError(
            f"The model was fitted with key={key!r}, and the data frame has no such vector column; pass the column "
            f"{labels[vector_columns[0]]!r} alone to use it instead."
        )
    if len(candidates) > 1:
        raise InputError(
            f"The data frame has the vector columns {format_names([labels[c] for c in candidates])}; "
            "pass one of them."
        )
    return candidates[0]
