"""Centring one block of rows: the step that every pass over the data begins with."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

type Array = Any
"""A NumPy or CuPy array and, where stated, a CSR matrix of SciPy or CuPy."""

type Blocks = Iterator[tuple[slice, Array]]
"""Consecutive blocks on the backend, each with the rows it covers. A block is valid until the next is drawn."""

ALL = slice(None)


def is_sparse(data: Array) -> bool:
    """True for SciPy's and CuPy's sparse matrices, without importing either."""
    return hasattr(data, "tocsr")


class BlockOperations(Protocol):
    """The part of `Backend` that centring uses."""

    name: str
    xp: Any

    def asarray(self, array: Array) -> Array: ...
    def densify_block(self, block: Array) -> Array: ...
    def replace_values(self, block: Array, values: Array) -> Array: ...
    def subtract_shift(self, block: Array, shift: Array | None, out: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class _DeviceCached:
    """Host arrays whose copies, one for each device and dtype, are made once and never pickled."""

    _operands: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_operands": {}}


@dataclass(frozen=True, eq=False)
class Centring(_DeviceCached):
    """The map `x -> (x - shift) * gain - offset`. Each part is a (d,) float64 host array, or None to skip it.

    `shift` must be exact in the working precision: then subtracting it from nearby values rounds nothing.
    With `missing="mean"` a NaN maps to 0, with "error" it stays, and with "drop" its row gets weight 0, unless
    its column is marked in `absent`.
    """

    shift: np.ndarray | None = None
    gain: np.ndarray | None = None
    offset: np.ndarray | None = None
    missing: str = "error"
    absent: np.ndarray | None = None

    def get_operands(self, backend: BlockOperations, dtype: np.dtype) -> list[Array]:
        """`shift`, `gain` and `offset` on `backend`. A shift of zeros is None."""
        key = (backend.xp, backend.name, dtype)
        if key not in self._operands:
            shift = self.shift if self.shift is not None and self.shift.any() else None
            self._operands[key] = [
                None if part is None else backend.asarray(np.ascontiguousarray(part, dtype))
                for part in (shift, self.gain, self.offset)
            ]
        return self._operands[key]


@dataclass(frozen=True, eq=False)
class AffineMap(_DeviceCached):
    """The map `x -> centring(x) @ matrix + bias`, in host arrays. A `matrix` of None is the identity."""

    centring: Centring
    matrix: np.ndarray | None = None
    bias: np.ndarray | None = None

    def get_operands(self, backend: BlockOperations, dtype: np.dtype) -> list[Array]:
        """The matrix, and the constant to subtract from `(x - shift) * gain @ matrix`, on `backend`."""
        key = (backend.xp, backend.name, dtype)
        if key not in self._operands:
            constant = self.centring.offset
            if constant is not None and self.matrix is not None:
                constant = constant @ self.matrix
            if self.bias is not None:
                constant = -self.bias if constant is None else constant - self.bias
            self._operands[key] = [
                None if part is None else backend.asarray(np.ascontiguousarray(part, dtype))
                for part in (self.matrix, constant)
            ]
        return self._operands[key]


class Centrer:
    """Applies a `Centring` to block after block, through one reused buffer. Use one for each thread.

    A result is valid until the next call and must not be written to: it may be the caller's own block.
    `weights` is a (rows,) float64 array on the backend, or None. `columns` says which features a block holds.
    """

    def __init__(self, backend: BlockOperations, centring: Centring, dtype: np.dtype) -> None:
        self.backend, self.dtype, self.centring = backend, dtype, centring
        self.shift, self.gain, self.offset = centring.get_operands(backend, dtype)
        self._present = None if centring.absent is None else backend.asarray(~centring.absent)
        self._buffer: Array = None
        self._view: Array = None

    def iter_centred(
        self, blocks: Blocks, weights: Array = None, *, implicit: bool = False
    ) -> Iterator[tuple[Array, Array]]:
        """`centre_block` of each block, or `shift_block` if `implicit`. `weights` covers all the rows."""
        for span, block in blocks:
            if is_sparse(block) and not implicit:
                block = self.backend.densify_block(block)
            block, block_weights = self.shift_block(block, None if weights is None else weights[span])
            yield (block if implicit else self._finish_block(block, block_weights, ALL)), block_weights

    def centre_block(self, block: Array, weights: Array = None, columns: slice = ALL) -> tuple[Array, Array]:
        """The dense centred block, each row times the root of its weight; and the rows' weights, or None."""
        if is_sparse(block):
            block = self.backend.densify_block(block)
        block, weights = self.shift_block(block, weights, columns)
        return self._finish_block(block, weights, columns), weights

    def _finish_block(self, block: Array, weights: Array, columns: slice) -> Array:
        xp = self.backend.xp
        if self.offset is not None:
            block = self.backend.subtract_shift(block, self.offset[columns], self._get_buffer(block))
        if weights is not None:
            roots = xp.sqrt(weights).astype(self.dtype)[:, None]
            block = xp.multiply(block, roots, out=self._get_buffer(block))
        return block

    def shift_block(self, block: Array, weights: Array = None, columns: slice = ALL) -> tuple[Array, Array]:
        """`(block - shift) * gain` and the rows' weights. The offset and the weights are left for the caller
        to apply to its (much smaller) product, so a sparse block stays sparse."""
        backend, xp, kind = self.backend, self.backend.xp, block.dtype.kind
        beyond_float64 = kind in "iu" and block.dtype.itemsize == 8 and self._has_huge_shift()
        if is_sparse(block):
            if not beyond_float64:
                return self._shift_sparse_block(block, weights)
            block = backend.densify_block(block)
        may_have_nan = self.centring.missing != "error" and kind not in "biu"
        if beyond_float64:
            # 64-bit integers round on the way to float64, but their upper 53 bits and the rest do not.
            low_bits = block & block.dtype.type(0x7FF)
            block = backend.subtract_shift(block - low_bits, self.shift[columns], self._get_buffer(block))
            block += low_bits
        elif self.shift is not None or may_have_nan or block.dtype != self.dtype:
            shift = None if self.shift is None else self.shift[columns]
            block = backend.subtract_shift(block, shift, self._get_buffer(block))
        if self.gain is not None:
            block = xp.multiply(block, self.gain[columns], out=self._get_buffer(block))
        if may_have_nan:
            is_missing = xp.isnan(block)
            xp.copyto(block, 0 if self.offset is None else self.offset[columns], where=is_missing)
            if self.centring.missing == "drop":
                if self._present is not None:
                    is_missing &= self._present[columns]
                weights = xp.where(is_missing.any(axis=1), 0.0, 1.0 if weights is None else weights)
        return block, weights

    def _shift_sparse_block(self, block: Array, weights: Array) -> tuple[Array, Array]:
        """Only mostly filled columns have a shift, so subtracting it at most doubles the entries."""
        backend, xp = self.backend, self.backend.xp
        block = backend.replace_values(block, block.data.astype(self.dtype, copy=False))
        row_count, feature_count = block.shape
        if self.shift is not None:
            shifted = backend.asarray(np.flatnonzero(self.centring.shift).astype(np.int32))
            starts = xp.arange(row_count + 1, dtype=np.int32) * len(shifted)
            parts = (xp.tile(self.shift[shifted], row_count), xp.tile(shifted, row_count), starts)
            block = block - type(block)(parts, shape=block.shape)
        values = block.data if self.gain is None else block.data * self.gain[block.indices]
        if self.centring.missing != "error":
            is_missing = xp.isnan(values)
            values = xp.where(is_missing, 0 if self.offset is None else self.offset[block.indices], values)
            if self.centring.missing == "drop":
                present = xp.ones(feature_count, bool) if self._present is None else self._present
                indicators = backend.replace_values(block, is_missing.astype(self.dtype))
                is_dropped = indicators @ present.astype(self.dtype) > 0
                weights = xp.where(is_dropped, 0.0, 1.0 if weights is None else weights)
        return backend.replace_values(block, values), weights

    def _has_huge_shift(self) -> bool:
        return self.centring.shift is not None and bool(np.abs(self.centring.shift).max() > 2.0**52)

    def _get_buffer(self, block: Array) -> Array:
        """The buffer, in the block's shape and memory order so that filling it transposes nothing."""
        if block is self._view:  # CuPy copies an operand that overlaps `out`, unless it is that very object
            return block
        if self._buffer is None or self._buffer.size < block.size:
            self._buffer = self.backend.xp.empty(block.size, self.dtype)
        row_count, column_count = block.shape
        flat = self._buffer[: block.size]
        by_column = abs(block.strides[0]) < abs(block.strides[1])
        self._view = flat.reshape(column_count, row_count).T if by_column else flat.reshape(block.shape)
        return self._view
