"""Blocks of rows on the device, from wherever the data is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupca.backends.base import FLOAT32, Blocks
from gpupca.backends.centring import Array, is_sparse
from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.device import CudaDevice
from gpupca.backends.cuda.launch import is_column_major
from gpupca.backends.cuda.sparse import CsrBlock
from gpupca.backends.cuda.transfer import get_transfer_dtype, upload_groups


def get_values(data: Array) -> Array:
    return data.data if is_sparse(data) else data


def is_on_host(data: Array) -> bool:
    return not hasattr(get_values(data), "get")


def to_host(data: Array) -> Any:
    if is_on_host(data):
        return data
    with get_values(data).device:
        return data.get()


def count_stored_bytes(data: Array) -> int:
    if is_sparse(data):
        return data.data.nbytes + data.indices.nbytes + data.indptr.nbytes
    return data.size * get_transfer_dtype(data.dtype).itemsize


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def split_rows(n: int, rows: int) -> list[slice]:
    return [slice(start, min(start + rows, n)) for start in range(0, n, rows)]


class BlockLoader:
    """Serves one call's passes, and keeps one matrix on the device between them if asked to."""

    def __init__(self, device: CudaDevice, budget: int) -> None:
        self.device, self.budget = device, budget
        self._cached: Array = None
        self._copy: Any = None
        self._sparse_blocks: tuple[int, list[tuple[slice, CsrBlock]]] = (0, [])

    def request_cache(self, data: Array) -> None:
        """Keep `data` from its next pass on, which so overlaps the upload. Results still go to the host."""
        if not self.is_cached(data):
            self.release()
            self._cached = data

    def is_cached(self, data: Array) -> bool:
        cached = self._cached
        if isinstance(data, np.ndarray) and isinstance(cached, np.ndarray):
            return _get_identity(data) in (_get_identity(cached), _get_identity(cached.T))
        return data is cached

    def release(self) -> None:
        self._cached, self._copy, self._sparse_blocks = None, None, (0, [])

    def is_resident(self, data: Array) -> bool:
        return not is_on_host(data) and get_values(data).device.id == self.device.index

    def upload_arrays(self, *arrays: np.ndarray) -> list[Array]:
        """Host arrays on the device, in memory of their own."""
        if sum(array.nbytes for array in arrays) < tuning.DIRECT_BYTES or max(a.ndim for a in arrays) > 2:
            return [
                self.device.xp.asarray(array.astype(get_transfer_dtype(array.dtype), copy=False))
                for array in arrays
            ]
        (uploaded,) = upload_groups(self.device, self.budget, [arrays])
        return uploaded

    def iter_blocks(self, data: Array, rows: int) -> Blocks:
        blocks = self.iter_stored_blocks(data, rows)
        if not is_bfloat16(data.dtype):
            return blocks
        return ((span, (block.astype(np.uint32) << 16).view(FLOAT32)) for span, block in blocks)

    def iter_stored_blocks(self, data: Array, rows: int) -> Blocks:
        """Like `iter_blocks`, but bfloat16 values stay as their bits, in uint16."""
        if is_sparse(data):
            return self._iter_sparse_blocks(data.tocsr(), rows)
        return self._iter_dense_blocks(data.view(np.uint16) if is_bfloat16(data.dtype) else data, rows)

    def get_resident(self, data: Array) -> Array:
        """Dense `data` on this device, as itself or as its cached copy; None if it has to be uploaded."""
        if is_sparse(data):
            return None
        if self.is_resident(data):
            return data
        if self._copy is None or not self.is_cached(data):
            return None
        return self._copy if _get_identity(data) == _get_identity(self._cached) else self._copy.T

    def _iter_dense_blocks(self, data: Array, rows: int) -> Blocks:
        spans, resident, copy = split_rows(data.shape[0], rows), self.get_resident(data), None
        if resident is not None:
            yield from ((span, resident[span]) for span in spans)
            return
        if self.is_cached(data):
            # The size of another allocator's pool is only an estimate. Without a copy, each pass streams the data.
            with contextlib.suppress(MemoryError):
                order = "F" if is_column_major(data) else "C"
                copy = self.device.xp.empty(data.shape, get_transfer_dtype(data.dtype), order)
        for span, (block,) in self._upload_blocks(data, spans):
            if copy is not None:
                copy[span] = block
            yield span, block
        if copy is not None and self.is_cached(data):
            self._copy = copy if _get_identity(data) == _get_identity(self._cached) else copy.T

    def _iter_sparse_blocks(self, data: Array, rows: int) -> Blocks:
        spans, d, is_cached = split_rows(data.shape[0], rows), data.shape[1], self.is_cached(data)
        if is_cached and self._sparse_blocks[0] == rows:  # each block remembers how to transpose itself
            yield from self._sparse_blocks[1]
        elif self.is_resident(data) or (is_cached and is_on_host(data)):
            parts = [data.data, data.indices, data.indptr]
            if is_on_host(data):
                parts = self._copy = self._copy or self.upload_arrays(*parts)
            edges = [*to_host(data.indptr[:-1:rows]).tolist(), int(data.nnz)]
            blocks = [
                (span, CsrBlock(_slice_csr_rows(parts, span, first, last), (span.stop - span.start, d)))
                for span, first, last in zip(spans, edges, edges[1:], strict=False)
            ]
            if is_cached:
                self._sparse_blocks = rows, blocks
            blocks = blocks[::-1]
            while blocks:  # so that a block which is not cached is freed with its transpose
                yield blocks.pop()
        else:
            for span, arrays in self._upload_blocks(to_host(data), spans):
                yield span, CsrBlock(arrays, (span.stop - span.start, d))

    def _upload_blocks(self, data: Array, spans: list[slice]) -> Iterator[tuple[slice, list[Array]]]:
        """Data on another device goes by way of the host, which needs no peer access."""
        if is_sparse(data):
            parts, starts = (data.data, data.indices, data.indptr), data.indptr
            groups = (_slice_csr_rows(parts, span, starts[span.start], starts[span.stop]) for span in spans)
        else:
            groups = ((to_host(data[span]),) for span in spans)
        uploaded = (
            [self.upload_arrays(*next(groups))]
            if len(spans) == 1
            else upload_groups(self.device, self.budget, groups)
        )
        return zip(spans, uploaded, strict=True)  # strict also runs `upload_groups` to its end


def _slice_csr_rows(parts: Any, span: slice, first: int, last: int) -> tuple[Array, ...]:
    """The parts of a CSR matrix for the rows `span`, whose entries are `first` to `last`."""
    values, indices, starts = parts
    return values[first:last], indices[first:last], starts[span.start : span.stop + 1] - first


def _get_identity(array: np.ndarray) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.itemsize
