"""Frames and series of pandas. Sparse columns stay sparse."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from gpupca.backends import Array
from gpupca.sources.array import ArraySource, open_samples
from gpupca.sources.axes import iter_sample_slices
from gpupca.sources.base import Source
from gpupca.sources.conversion import ColumnRanges, is_real_dtype
from gpupca.sources.frame import Frame
from gpupca.sources.interop import convert_objects, is_missing_sample, is_missing_type, is_missing_value
from gpupca.sources.sliced import Index, SlicedSource

_SCAN_VALUES = 1 << 19
_MIN_COLUMN_LENGTH = 5000  # from here, copying by column beats `to_numpy`, which converts through a temporary
_MAX_DENSITY = 0.5  # above it, a sparse matrix is larger than a dense one


class PandasFrame(Frame):
    def __init__(self, data: Any) -> None:
        self.is_series = data.ndim == 1
        self._frame = data.to_frame() if self.is_series else data
        self.labels, self.row_count, self.row_labels = self._frame.columns.tolist(), len(data), data.index
        self._types = self._frame.dtypes.tolist()
        self._distinct_types = set(self._types)
        self._ranges, self._decimal_columns = ColumnRanges(), list[int]()

    def get_dtypes(self, columns: Sequence[int]) -> list[np.dtype | None]:
        if any(isinstance(t, np.dtype) and (t.hasobject or not t.isnative) for t in self._distinct_types):
            self._convert_columns(columns)
        if decimal_types := {kind for kind in self._distinct_types if kind.type is Decimal}:
            self._decimal_columns = [column for column in columns if self._types[column] in decimal_types]
        dtypes = {kind: _get_numpy_dtype(kind) for kind in self._distinct_types}
        return [dtypes[self._types[column]] for column in columns]

    def _convert_columns(self, columns: Sequence[int]) -> None:
        """Replace columns of Python numbers, and byte-swapped ones, which pandas cannot index."""
        arrays = [series.array for _, series in self._frame.items()]
        for column in columns:
            kind = self._types[column]
            if isinstance(kind, np.dtype) and not kind.isnative:
                arrays[column] = np.asarray(arrays[column]).astype(kind.newbyteorder("="))
            elif kind == np.dtype(object) and all(map(_is_number_type, set(map(type, arrays[column])))):
                objects = np.asarray(arrays[column])[:, None]
                arrays[column] = convert_objects(objects, self._ranges, [column])[:, 0]
        self._frame = type(self._frame)(dict(enumerate(arrays)), copy=False)
        self._types = self._frame.dtypes.tolist()
        self._distinct_types = set(self._types)

    def _select_part(self, rows: slice, columns: Sequence[int]) -> Any:
        part = self._frame.iloc[rows]
        return part if columns == range(len(self._types)) else part.iloc[:, columns]

    def _find_extension_columns(self, columns: Sequence[int]) -> list[int]:
        if all(isinstance(kind, np.dtype) for kind in self._distinct_types):
            return []
        return [column for column in columns if not isinstance(self._types[column], np.dtype)]

    def has_nulls(self, columns: Sequence[int]) -> bool:
        return any(self._frame.iloc[:, column].hasnans for column in self._find_extension_columns(columns))

    def find_ranges(self, columns: Sequence[int]) -> dict[Any, tuple[Any, Any]]:
        for column in [*self._find_extension_columns(columns), *self._decimal_columns]:
            array = self._frame.iloc[:, column].array
            if not is_missing_value(low := array.min()):
                self._ranges.add_range(column, low, array.max())
        if self._long_columns is not None:
            for column in columns:
                self._ranges.add_block(self._long_columns[column][:, None], [column])
            return self._ranges.bounds
        for kind in {self._types[column] for column in columns if isinstance(self._types[column], np.dtype)}:
            group = [column for column in columns if self._types[column] == kind]
            for (rows,) in iter_sample_slices((self.row_count,), max(1, _SCAN_VALUES // len(group))):
                self._ranges.add_block(self._select_part(rows, group).to_numpy(), group)
        return self._ranges.bounds

    def make_source(self, columns: Sequence[int], dtype: np.dtype, transposed: bool) -> Source:
        if self._distinct_types == {dtype} and columns == range(len(self._types)):
            first_row = self._frame.iloc[:1]
            if np.may_share_memory(first_row.to_numpy(), first_row.to_numpy()):  # so `to_numpy` makes no copy
                return ArraySource(self._frame.to_numpy(), transposed=transposed)
        if any(map(_has_implicit_zeros, self._distinct_types)):
            arrays = [series.array for _, series in self._frame.items()]
            source = _open_sparse([arrays[column] for column in columns], dtype, transposed)
            if source is not None:
                return source
        return super().make_source(columns, dtype, transposed)

    @functools.cached_property
    def _long_columns(self) -> list[np.ndarray] | None:
        """Views of the columns, if they are long enough to be copied one by one, and all have NumPy dtypes."""
        if self.row_count < _MIN_COLUMN_LENGTH or self._find_extension_columns(range(len(self._types))):
            return None
        return [series.to_numpy() for _, series in self._frame.items()]

    def read_values(self, rows: slice, columns: Sequence[int], dtype: np.dtype) -> np.ndarray:
        if self._long_columns is not None:
            return np.array([self._long_columns[column][rows] for column in columns], dtype).T
        has_missing_marker = dtype.kind == "f" and self._find_extension_columns(columns)
        return self._select_part(rows, columns).to_numpy(
            dtype, **{"na_value": np.nan} if has_missing_marker else {}
        )

    def holds_vectors(self, column: int) -> bool:
        if hasattr(kind := self._types[column], "pyarrow_dtype"):
            from gpupca.sources.files.vectors import is_vector_type

            return is_vector_type(kind.pyarrow_dtype)
        first = next((cell for cell in self._frame.iloc[:, column] if not is_missing_sample(cell)), None)
        if isinstance(first, np.ndarray):
            return is_real_dtype(first.dtype)
        return isinstance(first, list | tuple) and _is_number_type(type(first[0]))

    def open_vectors(self, column: int, transposed: bool, n_feature_axes: int | None) -> Source:
        array = self._frame.iloc[:, column].array
        if hasattr(array.dtype, "pyarrow_dtype"):
            from gpupca.sources.arrow_frame import open_arrow_vectors

            return open_arrow_vectors(array.__arrow_array__(), transposed, n_feature_axes)
        return open_samples(array.tolist(), transposed, n_feature_axes)


def _is_number_type(kind: type) -> bool:
    is_number = issubclass(kind, numbers.Number | np.bool_) and not issubclass(kind, complex | np.timedelta64)
    return is_number or is_missing_type(kind)


def _get_numpy_dtype(kind: Any) -> np.dtype | None:
    if hasattr(kind, "pyarrow_dtype"):
        from gpupca.sources.files.arrow import get_numpy_dtype

        return get_numpy_dtype(kind.pyarrow_dtype)
    dtype = kind if isinstance(kind, np.dtype) else getattr(kind, "numpy_dtype", None)
    if hasattr(kind, "fill_value"):
        dtype = kind.subtype
    return dtype if dtype is not None and is_real_dtype(dtype) else None


def _has_implicit_zeros(kind: Any) -> bool:
    fill_value = getattr(kind, "fill_value", None)
    return not is_missing_value(fill_value) and fill_value == 0


def _open_sparse(arrays: Sequence[Any], dtype: np.dtype, transposed: bool) -> Source | None:
    """Columns as a sparse source, or None if most of their values are stored."""
    from scipy.sparse import csc_array

    row_count, all_rows = len(arrays[0]), None
    indices, values = list[np.ndarray](), list[Any]()
    for array in arrays:
        if _has_implicit_zeros(array.dtype):
            indices.append(array.sp_index.to_int_index().indices)
            values.append(array.sp_values)
        else:
            all_rows = np.arange(row_count, dtype=np.int32) if all_rows is None else all_rows
            indices.append(all_rows)
            values.append(array)
    density = sum(map(len, indices)) / max(row_count * len(arrays), 1)
    if density > _MAX_DENSITY or dtype == np.float16:  # SciPy has no sparse float16
        return None
    dense_options = {"na_value": np.nan} if dtype.kind == "f" else {}

    @functools.cache
    def count_entries(stop: int) -> np.ndarray:
        """(d,) each column's entries before row `stop`. Every pass asks for the same rows."""
        bound = np.int32(stop)  # another integer type would convert each array of indices
        return np.array([rows.searchsorted(bound) for rows in indices], np.int32)

    def read_slice(index: Index) -> Array:
        start, stop, _ = index[0].indices(row_count)
        columns = index[1] if transposed else slice(None)
        firsts, lasts = count_entries(start)[columns], count_entries(stop)[columns]
        spans = list(map(slice, firsts.tolist(), lasts.tolist()))
        rows = np.concatenate(list(map(operator.getitem, indices[columns], spans))) - start
        parts: list[Any] = list(map(operator.getitem, values[columns], spans))
        parts = [
            part if type(part) is np.ndarray else part.to_numpy(dtype, **dense_options) for part in parts
        ]
        offsets = np.r_[0, np.cumsum(lasts - firsts)].astype(np.int32 if len(rows) < 2**31 else np.int64)
        return csc_array(
            (np.concatenate(parts, dtype=dtype), rows, offsets), shape=(stop - start, len(spans))
        )

    source = SlicedSource(read_slice, (row_count, len(arrays)), dtype, transposed=transposed)
    source.density = density
    return source
