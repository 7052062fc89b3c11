"""Arrays: NumPy, CuPy, DLPack and sparse ones, masked arrays, lists of samples, and variables of open files."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupca.backends import CPU, Array, Backend, get_array_backend, is_sparse
from gpupca.errors import InputError
from gpupca.sources.axes import iter_sample_slices, split_axes
from gpupca.sources.base import Chunk, Source
from gpupca.sources.conversion import (
    ColumnRanges,
    Packing,
    get_common_dtype,
    get_nullable_dtype,
    get_packing,
    may_round,
)
from gpupca.sources.interop import (
    check_real_dtype,
    export_result,
    is_missing_sample,
    requires_gradient,
    view_as_array,
)
from gpupca.sources.sliced import Index, SlicedSource, limit_copy_bytes, to_canonical_csr

PLAIN_TYPE_CODES = "?bBhHiIlLqQefd"  # the NumPy dtypes that backends take as they are
_FLOAT64 = np.dtype(np.float64)
_SCAN_BYTES = 1 << 20


class ArraySource(Source):
    """A matrix in memory, which is its own single chunk. Data that needs converting is converted whole."""

    in_memory = True

    def __init__(self, data: Any, *, transposed: bool = False, names: Sequence[str] | None = None) -> None:
        self.original, self.transposed = data, transposed
        if type(data) is not np.ndarray or data.dtype.char not in PLAIN_TYPE_CODES:
            data = as_array(data)
            self.data_backend = get_array_backend(data)
        if data.ndim != 2:
            split_axes(data.shape, None, transposed)  # raises
        data = data.T if transposed else data
        if type(data) is not np.ndarray and is_sparse(data):
            with self.data_backend.open_scope():
                data = to_canonical_csr(data)
            self.density = data.nnz / max(data.shape[0] * data.shape[1], 1)
        self.n_rows, self.n_features = data.shape
        self.data, self.dtype = data, data.dtype
        self.feature_names = None if names is None else tuple(names)

    def iter_chunks(self, max_bytes: int) -> Iterator[Chunk]:
        if self.n_rows:
            yield Chunk(self.data, names=self.feature_names, transposed=self.transposed)

    def select_features(self, names: Sequence[str]) -> Source:
        data = self.data.T if self.transposed else self.data
        source = SlicedSource(
            data.__getitem__, data.shape, self.dtype, transposed=self.transposed, names=self.feature_names
        )
        source.density, source.data_backend, source.original = self.density, self.data_backend, self.original
        return source.select_features(names)

    def cache_on_device(self, backend: Backend) -> ArraySource:
        """The source with its data where `backend` reads it fastest. Results still return to the caller's side."""
        source = copy.copy(self)
        source.data = backend.cache_on_device(self.data)
        return source

    def restore_result(self, result: Array) -> Any:
        if type(self.original) is np.ndarray is type(result) and self.data_backend is CPU:
            return result
        return export_result(result, self.original, self.data_backend)


def convert_if_small(source: Any, max_bytes: int) -> Source:
    """A sliced source or list of blocks as an `ArraySource` if it is one chunk, so that it is converted once."""
    max_bytes = limit_copy_bytes(source, max_bytes)
    value_bytes = source.dtype.itemsize if source.density is None else 32 * source.density
    if (
        source.reads_storage
        or not source.n_rows
        or source.n_rows * source.n_features * value_bytes > max_bytes
    ):
        return source
    chunk = next(source.iter_chunks(max_bytes))
    if chunk.data.shape[0] < source.n_rows:
        return source
    converted = ArraySource(chunk.data)
    converted.copy_metadata(source)
    converted.original, converted.transposed = source.original, chunk.transposed
    converted.column_ranges = source.column_ranges
    return converted


def as_array(data: Any) -> Array:
    """`data` as a real-valued NumPy, CuPy or sparse array, with NaN where it is masked."""
    ranges = ColumnRanges()
    array = view_as_array(data, ranges)
    if packing := _choose_packing(array):
        array = packing.unpack_block(array, ranges) if array.ndim == 2 else packing.convert_values(array)
    ranges.check_spans()
    return array


def _choose_packing(array: Any, may_be_masked: bool = False) -> Packing | None:
    """The conversion that masked or extended-precision values need, or None."""
    if array.dtype.itemsize > 8:
        return Packing(_FLOAT64)
    if may_be_masked or isinstance(array, np.ma.MaskedArray):
        return Packing(get_nullable_dtype(array.dtype))
    return None


def open_array(data: Any, transposed: bool, n_feature_axes: int | None) -> Source:
    """Anything array-like. Only nested lists, object arrays and sparse formats other than CSR are copied whole."""
    if _is_file_variable(data):
        return _open_variable(data, transposed, n_feature_axes)
    ranges = ColumnRanges()
    array = view_as_array(data, ranges, transposed)
    sample_shape, feature_shape = split_axes(array.shape, n_feature_axes, transposed)
    packing = get_packing(data) or _choose_packing(array)
    matrix = None if packing else _view_as_matrix(array, math.prod(sample_shape), math.prod(feature_shape))
    source: ArraySource | SlicedSource
    if matrix is None:
        source = open_slices(array.__getitem__, array.shape, array.dtype, packing, transposed, n_feature_axes)
        source.data_backend = get_array_backend(array)
    else:
        source = ArraySource(matrix, transposed=transposed)
        source.set_axes(sample_shape, feature_shape)
    source.original, source.requires_grad = data, requires_gradient(data)
    source.column_ranges = source.column_ranges or ranges
    return source


def _view_as_matrix(array: Array, row_count: int, column_count: int) -> Array | None:
    """`array` with two axes, or None if that would copy it."""
    if array.ndim == 2:
        return array
    if is_sparse(array) or array.flags.c_contiguous:
        return array.reshape(row_count, column_count)
    try:
        return array.reshape(row_count, column_count, copy=False) if isinstance(array, np.ndarray) else None
    except ValueError:
        return None


def open_slices(
    read_stored: Callable[[Index], Array],
    shape: Sequence[int],
    stored_dtype: np.dtype,
    packing: Packing | None,
    transposed: bool,
    n_feature_axes: int | None,
) -> SlicedSource:
    """A source of the values that `read_stored` returns, unpacked by `packing`."""
    if packing is None:
        return SlicedSource(
            read_stored, shape, stored_dtype, transposed=transposed, n_feature_axes=n_feature_axes
        )
    source = SlicedSource(
        lambda index: packing.convert_values(read_stored(index)),
        shape,
        packing.dtype,
        transposed=transposed,
        n_feature_axes=n_feature_axes,
    )
    if may_round(stored_dtype, packing.dtype):
        source.column_ranges = ColumnRanges()
        stored = SlicedSource(
            read_stored, shape, stored_dtype, transposed=transposed, n_feature_axes=n_feature_axes
        )
        for chunk in stored.iter_chunks(_SCAN_BYTES):
            packing.add_ranges(chunk.data, source.column_ranges)
    return source


def _is_file_variable(data: Any) -> bool:
    """Whether `data` is an array of h5py, Zarr or netCDF4, or one that xarray has yet to load."""
    if hasattr(data, "dims"):
        return not getattr(getattr(data, "variable", data), "_in_memory", True)
    has_attributes = hasattr(data, "attrs") or hasattr(data, "ncattrs")
    return has_attributes and len(getattr(data, "shape", None) or ()) > 1 and hasattr(data, "dtype")


def _open_variable(variable: Any, transposed: bool, n_feature_axes: int | None) -> Source:
    dtype, is_netcdf = np.dtype(variable.dtype), hasattr(variable, "set_auto_scale")
    check_real_dtype(dtype)

    def read_stored(index: Index) -> np.ndarray:
        if not is_netcdf:
            return np.asarray(variable[index])
        # netCDF4 would unpack in float32, and would scale the fill values too if its masking is off.
        was_scaling = variable.scale
        variable.set_auto_scale(False)
        try:
            return variable[index]
        finally:
            variable.set_auto_scale(was_scaling)

    packing = get_packing(variable) or _choose_packing(variable, may_be_masked=is_netcdf)
    source = open_slices(read_stored, variable.shape, dtype, packing, transposed, n_feature_axes)
    source.reads_storage = True
    return source


def open_samples(samples: Sequence[Any], transposed: bool, n_feature_axes: int | None) -> Source:
    """A sequence of host arrays or lists of one shape. None, NaN or an empty one is a missing sample."""
    ranges, arrays = ColumnRanges(), list[Any]()
    for sample in samples:
        if type(sample) is np.ndarray and sample.dtype.char in PLAIN_TYPE_CODES and sample.size:
            arrays.append(sample)
        elif is_missing_sample(sample):
            arrays.append(None)
        elif isinstance(sample, list | tuple):
            arrays.append(view_as_array([sample], ranges)[0])
        else:
            arrays.append(view_as_array(sample, ranges))
    present = [array for array in arrays if array is not None]
    if not present:
        raise InputError("Every item of the input is null or empty; pass vectors of one length.")
    shape, stored_dtypes = present[0].shape, {array.dtype for array in present}
    for position, array in enumerate(arrays):
        if array is not None and array.shape != shape:
            raise InputError(
                f"The input is not a table of numbers: item {position} has shape {array.shape}, and the first "
                f"has {shape}; give all items one shape."
            )
    is_masked = len(present) < len(arrays) or any(isinstance(array, np.ma.MaskedArray) for array in present)
    dtype = get_common_dtype(*stored_dtypes)
    dtype = _FLOAT64 if dtype.itemsize > 8 else get_nullable_dtype(dtype) if is_masked else dtype

    def read_slice(index: Index) -> np.ndarray:
        rows, inner = arrays[index[0]], index[1:]
        if not is_masked:
            return np.array([row[inner] for row in rows] if inner else rows, dtype)
        missing_row = np.ma.masked_all(shape, dtype)
        return np.array(
            [Packing(dtype).convert_values((missing_row if row is None else row)[inner]) for row in rows]
        )

    source = SlicedSource(
        read_slice, (len(arrays), *shape), dtype, transposed=transposed, n_feature_axes=n_feature_axes
    )
    source.column_ranges = ranges
    for stored in [stored for stored in stored_dtypes if may_round(stored, dtype)]:
        group = [array for array in present if array.dtype == stored]
        for (rows,) in iter_sample_slices((len(group),), max(1, _SCAN_BYTES // max(group[0].nbytes, 1))):
            block = np.ma.stack(group[rows])
            Packing(dtype).add_ranges(block.T if transposed else block.reshape(-1, source.n_features), ranges)
    return source
