"""Other libraries' arrays and Python objects as NumPy, CuPy or sparse arrays, and results back again."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Hashable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from gpupca.backends import Array, Backend, get_array_backend, is_sparse
from gpupca.errors import InputError, InputTypeError
from gpupca.sources.conversion import ColumnRanges, is_real_dtype

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__", "__dlpack__", "__buffer__")
_MISSING_TYPES = ("NoneType", "NAType", "MaskedConstant")  # None, pandas.NA and numpy.ma.masked
_NONE = np.array(None)
_MAX_AXES = 64  # NumPy's limit


def is_array_like(data: Any) -> bool:
    return is_sparse(data) or any(hasattr(data, name) for name in _ARRAY_PROTOCOLS)


def is_tensor(data: Any) -> bool:
    """Whether `data` is a DLPack array whose library, such as torch, has its own dtypes."""
    return hasattr(data, "__dlpack__") and not isinstance(getattr(data, "dtype", None), np.dtype)


def requires_gradient(data: Any) -> bool:
    """Whether torch would record operations on `data` for differentiation."""
    torch = sys.modules.get("torch")
    return torch is not None and getattr(data, "requires_grad", False) is True and torch.is_grad_enabled()


def is_missing_type(kind: type) -> bool:
    return kind.__name__ in _MISSING_TYPES


def is_missing_value(value: Any) -> bool:
    return is_missing_type(type(value)) or (isinstance(value, float) and value != value)


def is_missing_sample(value: Any) -> bool:
    """Whether a cell of a column of vectors is null or empty."""
    return (
        is_missing_value(value)
        or (isinstance(value, list | tuple) and not value)
        or getattr(value, "shape", None) == (0,)
    )


def check_real_dtype(dtype: np.dtype) -> None:
    if not is_real_dtype(dtype):
        prefix = "Complex data not supported: " if dtype.kind == "c" else ""  # scikit-learn's tests expect it
        raise InputError(f"{prefix}PCA needs real numbers, and the data has dtype {dtype}; convert it first.")


def view_as_array(data: Any, ranges: ColumnRanges, transposed: bool = False) -> Array:
    """`data` as a real-valued NumPy, masked, CuPy or sparse array, without a copy where its library allows.

    Features whose Python numbers float64 rounds are added to `ranges`. They are rows if `transposed`.
    """
    if isinstance(data, np.ndarray) and hasattr(data, "mask") and np.ma.is_masked(data):
        data = np.where(data.mask, _NONE, data.data) if data.dtype == object else np.ma.asarray(data)
    elif is_sparse(data):
        if data.dtype == np.longdouble and data.dtype.itemsize > 8:
            data = _convert_extended_sparse(data.tocsr())
    elif is_tensor(data):
        data = _import_tensor(data)
    elif (xp := get_array_backend(data).xp) is np:
        data = _convert_array_like(data)
    elif not isinstance(data, xp.ndarray):
        data = _import_tensor(data)
    if data.dtype == object:
        data = convert_objects(data.T, ranges).T if transposed else convert_objects(data, ranges)
    check_real_dtype(data.dtype)
    return data


def _convert_extended_sparse(matrix: Array) -> Array:
    if not np.array_equal(matrix.data.astype(np.float64), matrix.data, equal_nan=True):
        raise InputError(f"float64 would round the sparse matrix of dtype {matrix.dtype}; convert it first.")
    return matrix.astype(np.float64)


def _convert_array_like(data: Any) -> np.ndarray:
    # NumPy takes anything with __len__ and __getitem__ for a nested sequence, and may index it for hours.
    leaf, depth = data, 0
    while isinstance(leaf, list | tuple) and leaf and depth < _MAX_AXES:
        leaf, depth = leaf[0], depth + 1
    is_container = hasattr(leaf, "__getitem__") and not isinstance(leaf, list | tuple | range | str)
    if not is_array_like(leaf) and (
        is_container or not isinstance(data, list | tuple | range | numbers.Number)
    ):
        raise InputTypeError(
            f"The input ({type(leaf).__name__}) is not a table of numbers; pass an array, a sparse matrix, "
            "a data frame, AnnData, a path, or a list or iterator of row blocks."
        )
    try:
        if depth and isinstance(leaf, np.ndarray) and leaf.ndim:
            data = _expand_masked_arrays(data)
        array = np.asarray(data)
        is_parsed = isinstance(data, list | tuple) and array.dtype == np.float64 and array.size
        if is_parsed and np.fmax.reduce(np.abs(array), axis=None) >= 2.0**53:
            return np.asarray(data, dtype=object)  # integers may have been rounded
    except (RuntimeError, TypeError, ValueError) as error:
        raise _make_conversion_error(f"The input ({type(data).__name__})", error) from error
    return array


def _expand_masked_arrays(item: Any) -> Any:
    """Nested lists with None for the masked cells of their arrays. `np.asarray` would use the hidden values."""
    if isinstance(item, list | tuple):
        return list(map(_expand_masked_arrays, item))
    return np.where(item.mask, _NONE, item.data) if np.ma.is_masked(item) else item


def _make_conversion_error(subject: str, error: Exception) -> InputError:
    kind = InputTypeError if isinstance(error, TypeError) else InputError
    return kind(f"{subject} is not a table of numbers: {error}")


def convert_objects(
    objects: np.ndarray, ranges: ColumnRanges, names: Sequence[Hashable] | None = None
) -> np.ndarray:
    """An object array as int64 if it holds only such integers, and else as float64 with NaN where missing."""
    types = set(map(type, objects.flat))
    for kind in types:
        if (
            issubclass(kind, np.datetime64 | np.timedelta64 | np.complexfloating)
            or kind.__name__ == "NaTType"
        ):
            cell = next(index for index, value in np.ndenumerate(objects) if type(value) is kind)
            raise InputTypeError(
                f"PCA needs real numbers, and the input holds {objects[cell]!r} at index {cell}; convert it first."
            )
    missing_types = set(filter(is_missing_type, types))
    if missing_types - {type(None)}:
        is_missing = np.fromiter((type(value) in missing_types for value in objects.flat), bool, objects.size)
        objects = np.where(is_missing.reshape(objects.shape), _NONE, objects)
    try:
        values = objects.astype(np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise _make_conversion_error("The input (an array of objects)", error) from error
    if objects.ndim < 2 or not objects.size or types <= {float, np.float64, np.float32, bool, *missing_types}:
        return values
    columns, rounded = objects.reshape(len(objects), -1), values.reshape(len(objects), -1)
    magnitudes = np.fmax.reduce(np.abs(rounded), axis=0)
    if all(issubclass(kind, numbers.Integral) for kind in types) and magnitudes.max() < 2.0**63:
        return objects.astype(np.int64)
    is_precise = not types.isdisjoint((Decimal, Fraction, np.longdouble))
    for index in np.flatnonzero((magnitudes >= 2.0**53) | is_precise).tolist():
        cells = columns[np.isfinite(rounded[:, index]), index]
        exact: list[Any] = [
            Decimal(c) if isinstance(c, str) else c for c in cells if isinstance(c, numbers.Number | str)
        ]
        exact = list(map(int, exact)) if all(cell == int(cell) for cell in exact) else exact
        if any(cell != float(cell) for cell in exact):
            low, high = min(exact), max(exact)
            bounds = (low, high) if type(low) is type(high) else map(_to_fraction, (low, high))
            ranges.add_range(index if names is None else names[index], *bounds)
    return values


def _to_fraction(number: Any) -> Fraction:
    return (
        Fraction(int(number))
        if isinstance(number, numbers.Integral)
        else Fraction(*number.as_integer_ratio())
    )


def _import_tensor(tensor: Any) -> Array:
    try:
        dtype = None
        if hasattr(tensor, "resolve_neg"):  # torch exports neither gradients nor a deferred negation
            torch, tensor = sys.modules["torch"], tensor.detach().resolve_neg()
            if tensor.dtype == torch.bfloat16:  # NumPy cannot import it, and knows it only through ml_dtypes
                import ml_dtypes

                dtype, tensor = ml_dtypes.bfloat16, tensor.view(torch.int16)
        array = get_array_backend(tensor).xp.from_dlpack(tensor)
        return array if dtype is None else array.view(dtype)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the tensor ({error}); pass a dense CPU or CUDA tensor.") from error


def export_result(result: Array, original: Any, backend: Backend) -> Any:
    """`result` on `backend`, and in the library of `original` if that is a tensor."""
    result_backend = get_array_backend(result)
    if result_backend is not backend and result_backend.name != backend.name:
        result = backend.asarray(result_backend.to_host(result))
    if type(original) is np.ndarray or not is_tensor(original):
        return result
    if hasattr(original, "__array_namespace__"):
        return original.__array_namespace__().from_dlpack(result)
    # The base class decides, so that a user's subclass counts as its library's.
    base = next(cls for cls in reversed(type(original).__mro__) if hasattr(cls, "__dlpack__"))
    return sys.modules[base.__module__.partition(".")[0]].from_dlpack(result)
