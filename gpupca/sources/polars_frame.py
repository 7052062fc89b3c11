"""Frames and series of Polars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.sources.base import Source
from gpupca.sources.conversion import ColumnRanges
from gpupca.sources.frame import Frame

_FLOAT64 = np.dtype(np.float64)
_PRECISE_TYPES = ("Decimal", "Int128", "UInt128")  # numbers that NumPy has no dtype for


class PolarsFrame(Frame):
    def __init__(self, data: Any) -> None:
        self.is_series = hasattr(data, "to_frame")
        self._frame = data.to_frame() if self.is_series else data
        self.labels, self.row_count, self._types = self._frame.columns, len(data), self._frame.dtypes
        self._precise_columns: list[int] = []

    def get_dtypes(self, columns: Sequence[int]) -> list[np.dtype | None]:
        classes = [type(self._types[column]) for column in columns]  # hashing an instance is far slower
        precise = {cls for cls in set(classes) if cls.__name__ in _PRECISE_TYPES}
        if precise:
            self._precise_columns = [column for column in columns if type(self._types[column]) in precise]
        dtypes = {cls: _FLOAT64 if cls in precise else _get_numpy_dtype(cls) for cls in set(classes)}
        return [dtypes[cls] for cls in classes]

    def has_nulls(self, columns: Sequence[int]) -> bool:
        counts = self._frame.null_count().row(0)
        return any(counts[column] for column in columns)

    def find_ranges(self, columns: Sequence[int]) -> dict[Any, tuple[Any, Any]]:
        ranges = ColumnRanges()
        for column in [*columns, *self._precise_columns]:
            series = self._frame.to_series(column)
            if (low := series.min()) is not None:
                ranges.add_range(column, low, series.max())
        return ranges.bounds

    def read_values(self, rows: slice, columns: Sequence[int], dtype: np.dtype) -> np.ndarray:
        import polars as pl

        part = self._frame if columns == range(len(self._types)) else self._frame[:, columns]
        part = part if rows == slice(0, self.row_count) else part[rows]
        classes = {type(self._types[column]) for column in columns}
        target = getattr(pl, "Boolean" if dtype.kind == "b" else dtype.name.title().replace("Ui", "UI"))
        if self._precise_columns or target not in classes:  # else `to_numpy` promotes to `target` by itself
            part = part.cast(target)
        return part.to_numpy().astype(dtype, copy=False)

    def holds_vectors(self, column: int) -> bool:
        from gpupca.sources.files.vectors import is_vector_type

        return self._types[column].is_nested() and is_vector_type(
            self._frame.to_series(column)[:0].to_arrow().type
        )

    def open_vectors(self, column: int, transposed: bool, n_feature_axes: int | None) -> Source:
        import pyarrow as pa

        from gpupca.sources.arrow_frame import open_arrow_vectors

        return open_arrow_vectors(pa.chunked_array(self._frame.to_series(column)), transposed, n_feature_axes)


def _get_numpy_dtype(cls: Any) -> np.dtype | None:
    if cls.__name__ == "Boolean":
        return np.dtype(bool)
    return np.dtype(cls.__name__.lower()) if cls.is_numeric() and cls.__name__ not in _PRECISE_TYPES else None
