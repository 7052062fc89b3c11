"""Conversions of stored values. Each keeps the values, to within the accuracy contract, or raises `InputError`."""

from __future__ import annotations

import base64
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from gpupca.backends import Array, get_array_backend, is_sparse
from gpupca.errors import InputError

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_MAX_EXACT_INTEGER = 1 << 53
# float64 rounds a value by 2^-53 of its magnitude. In a column that spans 2^-24 of that magnitude, the variance
# of n rows changes by about 5e-9 / sqrt(n), and the contract allows 1e-9.
_MIN_RELATIVE_SPAN = 2.0**-24
_CF_ATTRIBUTES = (
    *("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"),
    *("valid_range", "valid_min", "valid_max"),
)
# What netCDF stores in the unwritten cells of a variable that has no _FillValue attribute, by dtype.
NETCDF_DEFAULT_FILLS = {
    **{"i2": -32767, "i4": -2147483647, "i8": -9223372036854775806},
    **{"u2": 65535, "u4": 4294967295, "u8": 18446744073709551614},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}


def is_real_dtype(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


def get_common_dtype(*dtypes: np.dtype) -> np.dtype:
    """The native-endian dtype for values of all `dtypes`. Only 64-bit integers can round: see `ColumnRanges`.

    A mixture is never a 16-bit float: its precision would classify differences between exact integers as
    rounding error.
    """
    native_dtypes = {dtype if dtype.isnative else dtype.newbyteorder("=") for dtype in dtypes}
    if len(native_dtypes) == 1:
        return native_dtypes.pop()
    return np.result_type(*(_FLOAT32 if t.kind in "fV" and t.itemsize == 2 else t for t in native_dtypes))


def get_nullable_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype for values of `dtype` and NaN."""
    return get_common_dtype(dtype, _FLOAT32) if dtype.kind in "biu" else get_common_dtype(dtype)


def may_round(stored: np.dtype, target: np.dtype) -> bool:
    """Whether converting `stored` to `target`, a common or nullable dtype or float64, can change a value."""
    return target.kind == "f" and (stored.itemsize == 8 if stored.kind in "iu" else stored.itemsize > 8)


def check_span(name: object, low: Any, high: Any) -> None:
    """Refuse column `name` if float64 cannot resolve its values, which range from `low` to `high`.

    The bounds are Python integers for an integer column, and else of an extended-precision type.
    """
    magnitude, is_integer = max(abs(low), abs(high)), isinstance(low, int)
    if is_integer and magnitude <= _MAX_EXACT_INTEGER:
        return
    if magnitude and not sys.float_info.min < float(magnitude) <= sys.float_info.max:
        raise InputError(
            f"Column {name!r} holds {magnitude!s:.40}, which is outside float64's range; rescale it."
        )
    if 0 < float(high - low) < float(magnitude) * _MIN_RELATIVE_SPAN:
        raise InputError(
            f"Column {name!r} holds {'integers' if is_integer else 'values'} near {float(magnitude):.3g} that "
            f"differ by only {high - low!s}. Converting them to float64"
            f"{', beside floats or missing values,' if is_integer else ''} would round that difference; "
            f"subtract {low!s} from it first."
        )


@dataclass
class ColumnRanges:
    """The minimum and maximum of each column that float64 may round, over all the blocks of one input.

    No single block decides: each may be constant, or span little of a column that spans much.
    """

    bounds: dict[Hashable, tuple[Any, Any]] = field(default_factory=dict)

    def add_range(self, name: Hashable, low: Any, high: Any) -> None:
        if isinstance(low, np.integer) or (
            isinstance(low, Decimal) and low.same_quantum(Decimal(1)) and low.same_quantum(high)
        ):
            low, high = int(low), int(high)
        known_low, known_high = self.bounds.get(name, (low, high))
        self.bounds[name] = min(low, known_low), max(high, known_high)

    def add_ranges(self, other: ColumnRanges) -> None:
        for name, (low, high) in other.bounds.items():
            self.add_range(name, low, high)

    def add_block(
        self, values: np.ndarray, names: Sequence[Hashable] | None = None, missing: np.ndarray | None = None
    ) -> None:
        """Add (n, d) host `values` whose dtype `may_round`, except the cells where `missing` is true."""
        is_float = values.dtype.kind == "f"
        limits: Any = np.finfo(values.dtype) if is_float else np.iinfo(values.dtype)
        present: Any = True if missing is None else ~missing
        if is_float:
            present = present & np.isfinite(values)
        lows = values.min(axis=0, initial=limits.max, where=present)
        highs = values.max(axis=0, initial=limits.min, where=present)
        relevant = lows <= highs
        if is_float:
            with np.errstate(over="ignore"):
                relevant &= (values != values.astype(_FLOAT64)).any(axis=0, where=present)
        else:
            relevant &= np.maximum(abs(lows.astype(_FLOAT64)), highs) >= _MAX_EXACT_INTEGER / 2
        for index in np.flatnonzero(relevant).tolist():
            self.add_range(index if names is None else names[index], lows[index].item(), highs[index].item())

    def add_matrix(self, matrix: Array, names: Sequence[Hashable] | None = None) -> None:
        """`add_block` for a dense or sparse matrix on any device."""
        matrix = get_array_backend(matrix).to_host(matrix)
        if is_sparse(matrix):
            matrix = np.vstack([matrix.min(axis=0).toarray(), matrix.max(axis=0).toarray()])
        self.add_block(matrix, names)

    def check_spans(self) -> None:
        for name, (low, high) in self.bounds.items():
            check_span(name, low, high)


@dataclass(frozen=True)
class Packing:
    """How a variable is stored under the CF conventions: `value = stored * scale + offset`, or missing."""

    dtype: np.dtype  # of the unpacked values
    scale: float = 1.0
    offset: float = 0.0
    fill_values: tuple[Any, ...] = ()  # stored values that mean "missing", as does a mask
    unsigned: bool = False  # netCDF-3 has no unsigned types, and marks a signed variable with `_Unsigned`
    valid_range: tuple[Any, Any] | None = None  # stored values outside it are missing too

    def unpack_block(self, stored: np.ndarray, ranges: ColumnRanges | None = None) -> np.ndarray:
        """`convert_values` of an (n, d) block. The caller checks `ranges` after the last block; without
        `ranges`, this block is checked alone."""
        block_ranges = ranges or ColumnRanges()
        self.add_ranges(stored, block_ranges)
        if ranges is None:
            block_ranges.check_spans()
        return self.convert_values(stored)

    def add_ranges(self, stored: np.ndarray, ranges: ColumnRanges) -> None:
        if may_round(stored.dtype, self.dtype):
            values, missing = self._split_missing(stored)
            ranges.add_block(values, missing=missing)

    def convert_values(self, stored: np.ndarray) -> np.ndarray:
        """A new array of `dtype`, with NaN for missing values."""
        values, missing = self._split_missing(stored)
        values = values.astype(self.dtype)
        np.copyto(values, np.nan, where=missing)
        if (self.scale, self.offset) != (1, 0):
            values *= self.scale
            values += self.offset
        return values

    def _split_missing(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, missing = np.asarray(stored), np.ma.getmaskarray(stored)
        for fill_value in self.fill_values:
            missing = missing | (values == fill_value)
        if self.valid_range is not None:
            missing = missing | (values < self.valid_range[0]) | (values > self.valid_range[1])
        return values.view(values.dtype.str.replace("i", "u")) if self.unsigned else values, missing


def get_packing(variable: Any) -> Packing | None:
    """The packing in the attributes of an h5py, Zarr, netCDF4 or xarray `variable`, or None if it has none."""
    attributes = dict(_read_cf_attributes(variable))
    if not attributes or (stored := np.dtype(variable.dtype)).kind not in "iuf":
        return None
    fill_values = np.array([], stored)
    for name in ("_FillValue", "missing_value"):
        values = _parse_numbers(name, attributes.get(name, ()))
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(stored)  # a float32 variable may declare its fill of 1e20 as a float64
        valid = ~np.isnan(cast) if stored.kind == "f" else (cast == values) | (values.dtype.kind == "u")
        fill_values = np.union1d(fill_values, cast[valid])
    scale, offset = (
        _parse_numbers(name, attributes.get(name, default))
        for name, default in (("scale_factor", 1), ("add_offset", 0))
    )
    if scale.size != 1 or offset.size != 1 or not np.isfinite(np.r_[scale, offset]).all():
        raise InputError(
            f"The attributes scale_factor={scale} and add_offset={offset} must each be one finite number."
        )
    unsigned = stored.kind == "i" and attributes.get("_Unsigned") in ("true", b"true")
    is_scaled = scale[0] != 1 or offset[0] != 0
    is_decoded = hasattr(variable, "encoding")  # xarray keeps the stored range after it has changed the units
    valid_range = None if unsigned or is_decoded else _get_valid_range(attributes, stored)
    if not (is_scaled or unsigned or fill_values.size or valid_range):
        return None
    dtype = _FLOAT64 if is_scaled else get_nullable_dtype(stored)
    return Packing(dtype, float(scale[0]), float(offset[0]), tuple(fill_values), unsigned, valid_range)


def _get_valid_range(attributes: dict[str, Any], stored: np.dtype) -> tuple[Any, Any] | None:
    """The valid stored values. A float bound on integers, or the reverse, is in other units, and is ignored."""
    declared = np.ravel(attributes.get("valid_range", ()))
    if len(declared) != 2:
        declared = [attributes.get("valid_min"), attributes.get("valid_max")]
    bounds = [-np.inf, np.inf]
    for index, values in enumerate(map(np.ravel, declared)):
        if values.size == 1 and values.dtype.kind in ("f" if stored.kind == "f" else "iu"):
            bounds[index] = values.item()
    return (bounds[0], bounds[1]) if bounds[0] < bounds[1] and np.isfinite(bounds).any() else None


def _read_cf_attributes(variable: Any) -> list[tuple[str, Any]]:
    attributes = variable.__dict__ if hasattr(variable, "ncattrs") else getattr(variable, "attrs", {})
    found = [(name, attributes[name]) for name in _CF_ATTRIBUTES if name in attributes]
    if "_ARRAY_DIMENSIONS" in attributes:  # where xarray stores _FillValue in Zarr format 2
        found.insert(0, ("_FillValue", getattr(variable, "fill_value", None)))
    if hasattr(variable, "fillvalue"):  # netCDF marks unwritten cells with its default fill, in no attribute
        default_fill = NETCDF_DEFAULT_FILLS.get(variable.dtype.str[1:])
        if default_fill is not None and variable.fillvalue == default_fill:
            found.insert(0, ("_FillValue", variable.fillvalue))
    return [(name, value) for name, value in found if value is not None]


def _parse_numbers(name: str, value: Any) -> np.ndarray:
    try:
        numbers = np.ravel(value)
        if numbers.dtype.kind in "iuf":
            return numbers
        if isinstance(value, str) and len(value) == 12 and value.endswith("="):  # xarray, in Zarr format 3
            return np.frombuffer(base64.b64decode(value), "<f8")
        return numbers.astype(_FLOAT64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The attribute {name}={value!r:.60} is not a number; correct or remove it."
        ) from error
