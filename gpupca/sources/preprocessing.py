"""The `preprocess` option and the feature mask, applied to a few megabytes of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends import CPU, Array, Backend, Blocks, get_array_backend, is_sparse
from gpupca.backends.dtypes import get_result_dtype
from gpupca.errors import InputError
from gpupca.sources.chunk import Chunk

_ROW_TOTAL = 1e4  # what "lognorm" scales each row's sum to
_SUBCHUNK_BYTES = 16 << 20  # stays in the last-level cache until the product reads it
_SAFE_TOTAL = 1e30  # a row's sum, or sum of squares, within this factor of 1 neither overflows nor underflows


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """`method` on whole rows, and then the selection of `columns`."""

    method: str | None
    columns: np.ndarray | None = None  # indices into the input's features

    def get_dtype(self, stored: np.dtype) -> np.dtype:
        is_copied = self.method is None and stored.kind != "V" and stored.itemsize <= 8
        return stored.newbyteorder("=") if is_copied else get_result_dtype(stored)

    def iter_subchunks(self, chunk: Chunk, backend: Backend) -> Iterator[Chunk]:
        """The preprocessed rows. Dense subchunks are on `backend`, and sparse ones stay where the data is."""
        data, dtype = chunk.data, self.get_dtype(chunk.data.dtype)
        (n, d), names = data.shape, chunk.names
        subchunk_bytes = min(_SUBCHUNK_BYTES, backend.budget // 16)
        if is_sparse(data):
            max_rows = 4 * n * subchunk_bytes // max(data.nnz * (dtype.itemsize + 4), 1)
        else:
            block_rows = backend.choose_block_rows(data, dtype, square=min(d, 1024))
            max_rows = max(subchunk_bytes // (d * dtype.itemsize), 4 * block_rows)
        if names is not None and self.columns is not None:
            names = [names[index] for index in self.columns]
        for subchunk in chunk.split_rows(max_rows):
            if is_sparse(data):
                values = self._process_sparse(subchunk, dtype)
            else:
                values = self._process_dense(subchunk, backend, dtype)
            yield replace(subchunk, data=values, names=names, feature_indices=self.columns)

    def reduce_subchunks[T](
        self, step: Callable[[Chunk, Backend], T], merge: Callable[[T, T], T], chunk: Chunk, backend: Backend
    ) -> T:
        """`step` of the preprocessed chunk."""
        return functools.reduce(
            merge, (step(subchunk, backend) for subchunk in self.iter_subchunks(chunk, backend))
        )

    def map_subchunks(self, step: Callable[[Chunk, Backend], Array], chunk: Chunk, backend: Backend) -> Array:
        """`step` of the preprocessed chunk, with one row for each sample, where the chunk's data is."""
        data_backend, out = get_array_backend(chunk.data), None
        for subchunk in self.iter_subchunks(chunk, backend):
            part, first = data_backend.asarray(step(subchunk, backend)), subchunk.start - chunk.start
            if len(part) == chunk.data.shape[0]:
                return part
            if out is None:
                out = data_backend.xp.empty((chunk.data.shape[0], part.shape[1]), part.dtype)
            out[first : first + len(part)] = part
        return out

    def _process_dense(self, chunk: Chunk, backend: Backend, dtype: np.dtype) -> Array:
        xp, method, (n, d) = backend.xp, self.method, chunk.data.shape
        columns = None if self.columns is None else backend.asarray(self.columns)
        result = xp.empty((n, d if columns is None else len(columns)), dtype)

        def process_blocks(blocks: Blocks) -> None:
            for span, block in blocks:
                out = result[span]
                if method is None:
                    out[...] = block[:, columns]
                    continue
                if block.dtype != dtype:
                    block = backend.subtract_shift(block, None, xp.empty(block.shape, dtype))
                if method != "l2" and not float(block.min()) >= 0:
                    _reject_negative_values(chunk, method)
                selected = block if columns is None else block[:, columns]
                if method != "log1p":
                    totals = backend.sum_row_squares(block) if method == "l2" else block @ xp.ones(d, dtype)
                    selected = self._scale_rows(totals, selected, block, backend, out)
                if method != "l2":
                    backend.apply_log1p(selected, out)

        backend.run_workers(chunk.data, backend.choose_block_rows(chunk.data, dtype), process_blocks)
        return result

    def _scale_rows(
        self, totals: Array, selected: Array, block: Array, backend: Backend, out: Array
    ) -> Array:
        xp = backend.xp
        factors = 1 / xp.sqrt(totals) if self.method == "l2" else _ROW_TOTAL / totals
        xp.multiply(selected, factors[:, None], out=out)
        unsafe = ~((totals > 1 / _SAFE_TOTAL) & (totals < _SAFE_TOTAL))
        if unsafe.any():
            rows = xp.flatnonzero(unsafe)
            scaled = self._scale_extreme_rows(backend.to_host(block[rows]))
            scaled = scaled if self.columns is None else scaled[:, self.columns]
            out[rows] = backend.asarray(scaled.astype(out.dtype))
        return out

    def _scale_extreme_rows(self, rows: np.ndarray) -> np.ndarray:
        """For host rows that are zero, huge or tiny, or that hold NaN or infinity, which stay in their cells."""
        rows = rows.astype(np.float64)
        finite = np.where(np.isfinite(rows), rows, 0)
        largest = np.abs(finite).max(axis=1, keepdims=True, initial=0)
        largest[largest == 0] = 1
        finite /= largest
        totals = np.linalg.norm(finite, axis=1) if self.method == "l2" else finite.sum(axis=1) / _ROW_TOTAL
        return rows / largest / np.where(totals > 0, totals, 1)[:, None]

    def _process_sparse(self, chunk: Chunk, dtype: np.dtype) -> Array:
        """With SciPy, since the work is small beside a product. Device data makes a round trip."""
        data_backend = get_array_backend(chunk.data)
        whole = data_backend.to_host(chunk.data)
        matrix = whole if self.columns is None else whole[:, self.columns].sorted_indices()
        if self.method is not None:
            if self.method != "l2" and not whole.data.min(initial=0) >= 0:
                _reject_negative_values(replace(chunk, data=whole), self.method)
            values = matrix.data.astype(dtype)
            if self.method != "log1p":
                self._scale_sparse_rows(values, matrix, whole)
            if self.method != "l2":
                CPU.apply_log1p(values, values)
            matrix = CPU.replace_values(matrix, values)
        if data_backend is CPU:
            return matrix
        parts = map(data_backend.asarray, (matrix.data, matrix.indices, matrix.indptr))
        return type(chunk.data)(tuple(parts), shape=matrix.shape)

    def _scale_sparse_rows(self, values: np.ndarray, selected: Array, whole: Array) -> None:
        """Scale `values`, those of the matrix `selected`, in place by the totals of the rows of `whole`."""
        terms = np.square(whole.data, dtype=np.float64) if self.method == "l2" else whole.data
        filled = np.diff(whole.indptr) > 0
        totals = np.ones(len(filled))
        totals[filled] = np.add.reduceat(terms, whole.indptr[:-1][filled], dtype=np.float64)
        factors = 1 / np.sqrt(totals) if self.method == "l2" else _ROW_TOTAL / totals
        values *= factors.astype(values.dtype).repeat(np.diff(selected.indptr))
        for row in np.flatnonzero(~((totals > 1 / _SAFE_TOTAL) & (totals < _SAFE_TOTAL))):
            entries = slice(*selected.indptr[row : row + 2])
            columns = selected.indices[entries]
            scaled = self._scale_extreme_rows(whole[[row]].toarray())[0]
            values[entries] = scaled[columns if self.columns is None else self.columns[columns]]


def _reject_negative_values(chunk: Chunk, method: str) -> None:
    """Raise an error that names the first negative value. Return if there is none, as when a minimum is NaN."""
    data = get_array_backend(chunk.data).to_host(chunk.data)
    rows, columns = (data < 0).nonzero()
    if len(rows):
        row, column = int(rows[0]), int(columns[0])
        raise InputError(
            f'preprocess="{method}" needs counts, and the input has the negative value {data[row, column]} at '
            f"{chunk.describe_cell(row, column)}; give the raw counts, or leave preprocess out."
        )
