"""Conversion between pyarrow and NumPy through buffers: `pyarrow.array` and `to_numpy` would import pandas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_DTYPES = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
}  # by pyarrow type id


def from_strings(texts: Sequence[str | bytes], valid: np.ndarray | None = None) -> pa.Array:
    encoded = [text if isinstance(text, bytes) else text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)]).astype(np.int32)
    buffers = [_pack_bits(valid), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    array = pa.Array.from_buffers(pa.string(), len(encoded), buffers)
    array.validate(full=True)
    return array


def from_numpy(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """A copy of a 1-D array of numbers or text, null where `valid` is false."""
    if values.dtype.kind in "OSUT":
        return from_strings(values.tolist(), valid)
    values = values.astype(np.float32 if values.dtype.name == "bfloat16" else values.dtype.newbyteorder("="))
    data = _pack_bits(values) if values.dtype == bool else pa.py_buffer(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_pack_bits(valid), data])


def _pack_bits(flags: np.ndarray | None) -> Any:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _unpack_bits(buffer: pa.Buffer, array: pa.Array) -> np.ndarray:
    first_byte, first_bit = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[first_byte:]
    return np.unpackbits(packed, count=first_bit + len(array), bitorder="little")[first_bit:].view(bool)


def get_numpy_dtype(kind: pa.DataType) -> np.dtype | None:
    """The NumPy dtype for the values of a pyarrow type, or None if they are not numbers."""
    return np.dtype(np.float64) if pa.types.is_decimal(kind) else _DTYPES.get(kind.id)


def get_validity_mask(array: pa.Array) -> np.ndarray:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _unpack_bits(array.buffers()[0], array)


def view_values(array: pa.Array) -> np.ndarray:
    """The stored numbers, which are arbitrary where `array` is null."""
    if (dtype := _DTYPES.get(array.type.id)) is None:  # a decimal
        return view_values(array.cast(pa.float64()))
    data = array.buffers()[1]
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _unpack_bits(data, array)
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def to_numpy(array: pa.Array) -> np.ndarray:
    """The numbers, as a view unless some are null: those become NaN."""
    values = view_values(array)
    return np.where(get_validity_mask(array), values, np.nan) if array.null_count else values
