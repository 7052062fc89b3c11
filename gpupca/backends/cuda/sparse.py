"""CSR blocks on the device.

CuPy's own matrices wait for the GPU whenever one is built or made dense, refuse integers, and multiply by
their transpose with atomics, so that a rerun gives other bits. These do none of that.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.backends.centring import Array
from gpupca.backends.cuda.device import open_device
from gpupca.backends.cuda.launch import launch_kernel


class CsrBlock:
    """As much of a CSR matrix as passes use. It has sorted indices and no duplicate entries."""

    def __init__(self, parts: Sequence[Array], shape: tuple[int, int]) -> None:
        self.data, self.indices, starts = parts
        self.indptr = starts.astype(self.indices.dtype, copy=False)
        self.shape, self._device, self._transposed = shape, open_device(self.data.device.id), False
        self._by_column: list[Array] = []  # filled on first use, and shared by blocks of one pattern

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def T(self) -> CsrBlock:
        other = copy.copy(self)
        other.shape, other._transposed = self.shape[::-1], not self._transposed
        return other

    def replace_values(self, values: Array) -> CsrBlock:
        other = copy.copy(self)
        other.data = values
        return other

    def tocsr(self) -> CsrBlock:
        if not self._transposed:
            return self
        if not self._by_column:
            xp, index = self._device.xp, self.indices.dtype
            order = xp.argsort(self.indices)  # CuPy's sort is stable
            rows = xp.searchsorted(self.indptr, order.astype(index), side="right") - 1
            starts = xp.searchsorted(self.indices[order], xp.arange(self.shape[0] + 1, dtype=index))
            self._by_column += [order.astype(index), rows.astype(index), starts.astype(index)]
        order, rows, starts = self._by_column
        return CsrBlock((self.data[order], rows, starts), self.shape)

    def toarray(self) -> Array:
        if self._transposed:
            return self.T.toarray().T
        out = self._device.xp.zeros(self.shape, self.dtype)
        launch_kernel(
            self._device, "densify", 32 * len(out), self.data, self.indices, self.indptr, *self.shape, out
        )
        return out

    def __matmul__(self, dense: Array) -> Array:
        """Summed in float64 whatever the operands' types."""
        device, matrix, (rows, d) = self._device, self.tocsr(), self.shape
        if len(dense) != d:
            raise ValueError(f"Cannot multiply shapes {self.shape} and {dense.shape}.")
        width = dense.size // d
        splits = max(1, min(device.threads // max(rows * width, 1), matrix.data.size // (8 * rows)))
        out = device.xp.empty((splits, rows, *dense.shape[1:]))
        parts = (matrix.data, matrix.indices, matrix.indptr)
        launch_kernel(
            device,
            "sparse_product",
            out.size,
            *parts,
            rows,
            device.xp.ascontiguousarray(dense),
            width,
            splits,
            out,
        )
        total = out[0] if splits == 1 else out.sum(axis=0)
        return total.astype(np.promote_types(self.dtype, dense.dtype), copy=False)

    def __sub__(self, other: CsrBlock) -> CsrBlock:
        difference = self._to_cupy_matrix() - other._to_cupy_matrix()
        return CsrBlock((difference.data, difference.indices, difference.indptr), self.shape)

    def _to_cupy_matrix(self) -> Any:
        from cupyx.scipy.sparse import csr_matrix

        matrix = self.tocsr()
        return csr_matrix((matrix.data, matrix.indices, matrix.indptr), shape=self.shape)
