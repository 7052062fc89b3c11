"""Data that must be read, gathered or converted to become a matrix. This is done one chunk at a time."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupca.backends import CPU, Array
from gpupca.sources.axes import iter_sample_slices, split_axes
from gpupca.sources.base import Chunk, Source, match_names
from gpupca.sources.interop import export_result

type Index = tuple[slice, ...]


class SlicedSource(Source):
    """An array of `shape`, whose part at an `Index` of its leading axes is returned by `read_slice`.

    A part has `dtype`, and is either dense or canonical CSR. It may already be flattened to two axes.
    """

    original: Any = None  # the caller's object, in whose library results are returned

    def __init__(
        self,
        read_slice: Callable[[Index], Array],
        shape: Sequence[int],
        dtype: np.dtype,
        *,
        transposed: bool = False,
        n_feature_axes: int | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self._read_slice, self.dtype, self.transposed = read_slice, dtype, transposed
        self._sample_shape, feature_shape = split_axes(shape, n_feature_axes, transposed)
        self.set_axes(self._sample_shape, feature_shape)
        self.feature_names = None if names is None else tuple(names)
        self._stored_width = self.n_features
        self._columns: list[int] | None = None

    def iter_chunks(self, max_bytes: int) -> Iterator[Chunk]:
        start = 0
        for index in self._iter_slices(max_bytes):
            data = self._read_slice((slice(None), *index)).T if self.transposed else self._read_slice(index)
            if data.ndim != 2:
                data = data.reshape(-1, self._stored_width)
            if self._columns is not None:
                data = data[:, self._columns]
            if self.density is not None:
                data = to_canonical_csr(data)
            yield Chunk(data, start, names=self.feature_names, transposed=self.transposed)
            start += data.shape[0]

    def _iter_slices(self, max_bytes: int) -> Iterator[Index]:
        row_bytes = self._stored_width * self.dtype.itemsize
        if self.density is not None:  # a value and an index for each entry, twice while changing format
            row_bytes = 8 + math.ceil(2 * self.density * self._stored_width * (self.dtype.itemsize + 8))
        return iter_sample_slices(
            self._sample_shape, max(1, limit_copy_bytes(self, max_bytes) // max(row_bytes, 1))
        )

    def select_features(self, names: Sequence[str]) -> Source:
        assert self.feature_names is not None
        source = copy.copy(self)
        positions = match_names(self.feature_names, names, "The input")
        source._columns = positions if self._columns is None else [self._columns[i] for i in positions]
        source.feature_names, source.n_features = tuple(names), len(names)
        return source

    def restore_result(self, result: Array) -> Any:
        return export_result(result, self.original, self.data_backend)


def limit_copy_bytes(source: Source, max_bytes: int) -> int:
    """The size of the chunks that are copied from `source`.

    The host's allocator reuses buffers below 32 MB, and maps larger ones afresh, at a page fault every page.
    """
    if source.reads_storage or source.data_backend is not CPU:
        return max_bytes
    return min(max_bytes, max(16 << 20, 32 * source.n_features**2))


def to_canonical_csr(matrix: Array) -> Array:
    """CSR with sorted indices and no duplicate entries. The caller's arrays are shared or copied, never changed."""
    if matrix.format != "csr":
        matrix = matrix.tocsr(copy=True)
    elif not matrix.has_canonical_format:
        matrix = matrix.copy()
    else:
        return matrix
    matrix.sum_duplicates()
    return matrix
