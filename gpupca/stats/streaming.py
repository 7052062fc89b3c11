"""Statistics of data that is read once: each chunk is made accurate while it is still in memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import CPU, Backend, get_array_backend, is_sparse
from gpupca.backends.centring import Centrer
from gpupca.backends.dtypes import FLOAT64
from gpupca.execution import Executor
from gpupca.sources import Chunk, Source
from gpupca.sources.chunk import stack_rows
from gpupca.sources.description import InputDescription, check_same_input, describe_input
from gpupca.stats.chunk_statistics import compute_chunk_statistics
from gpupca.stats.inspection import check_finite, is_all_finite
from gpupca.stats.observed import Fill, compute_observed_means
from gpupca.stats.refinement import refine_statistics
from gpupca.stats.statistics import Statistics

_SHORT_STREAM_BYTES = 64 << 20
_GROUP_SIZE = 64  # buffered chunks in one tuple, so that adding a chunk copies few references


def summarize_chunk(chunk: Chunk, backend: Backend, *, missing: str) -> Statistics:
    """Statistics of one chunk that meet the contract for any k and scaling."""
    with backend.limit_blas_threads(chunk.data.shape[1] ** 3):
        if missing != "mean":
            return _compute_accurately(chunk, backend, missing)
        if is_all_finite(chunk):
            return replace(_compute_accurately(chunk, backend, "error"), missing=missing)
        names = None if chunk.names is None else tuple(chunk.names)
        parts = (
            replace(
                _compute_accurately(subchunk, backend, missing, fill), indicators=True, feature_names=names
            )
            for subchunk, fill in _iter_with_indicators(chunk, backend)
        )
        return functools.reduce(Statistics.merge, parts)


def _iter_with_indicators(chunk: Chunk, backend: Backend) -> Iterator[tuple[Chunk, Fill]]:
    """The chunk in dense subchunks of 2d columns, each with the fill for its missing cells."""
    xp, d = backend.xp, chunk.data.shape[1]
    for subchunk in chunk.split_rows(
        min(max(8 * d, (1 << 21) // d), max(2 * d, backend.budget // (256 * d)))
    ):
        block = backend.asarray(
            backend.densify_block(subchunk.data) if is_sparse(subchunk.data) else subchunk.data
        )
        if xp.isinf(block).any():
            check_finite(subchunk, "mean")
        wide = Chunk(
            xp.concatenate([block, xp.isnan(block).astype(block.dtype)], axis=1), weights=subchunk.weights
        )
        yield wide, Fill(*compute_observed_means(wide, backend)[1:])


def _compute_accurately(chunk: Chunk, backend: Backend, missing: str, fill: Fill | None = None) -> Statistics:
    n, d = chunk.data.shape
    stats = compute_chunk_statistics(chunk, backend, missing=missing, diagonal=n <= d, fill=fill)
    if n > d:
        return stats if stats.is_sufficient() else refine_statistics(stats, lambda step: step(chunk, backend))
    # So few rows are their own factor.
    weights = None if chunk.weights is None else backend.asarray(chunk.weights)
    centrer = Centrer(backend, stats.make_centring(FLOAT64, 1 / stats.unit), FLOAT64)
    varies = backend.asarray(stats.squares > 0)
    blocks = centrer.iter_centred(backend.iter_blocks(chunk.data, n), weights)
    (factor,) = (backend.xp.where(varies, block, 0.0) for block, _ in blocks)
    return replace(stats, factor=factor, noise=np.zeros(d))


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator(InputDescription):
    """A stream so far. Adding rows returns a new one, so a refused chunk leaves the old one as it was.

    Small chunks are buffered, on their own device, until they are worth the O(d³) that a merge costs.
    """

    missing: str
    merged: Statistics | None = None
    waiting: tuple[tuple[Chunk, ...], ...] = ()  # the buffered chunks, in groups
    waiting_rows: int = 0
    inherited_error: float = 0.0  # relative error of the variances in a model that the stream continues

    def __getstate__(self) -> dict[str, Any]:
        groups = [[replace(chunk, data=CPU.to_host(chunk.data)) for chunk in group] for group in self.waiting]
        return vars(self) | {"waiting": tuple(map(tuple, groups))}

    def add_source(
        self, source: Source, executor: Executor, first_row: int = 0, *, is_whole_stream: bool = False
    ) -> tuple[Accumulator, int]:
        """The stream with the rows of `source`, and their count. Errors number them from `first_row`.

        If no more rows will follow (`is_whole_stream`), a short stream stays buffered, to be fitted as one array.
        """
        accumulator, row_count = self, 0
        if self.merged is None and not self.waiting:
            accumulator = replace(self, **describe_input(source))
        check_same_input(accumulator, source)
        if source.n_rows == 0:
            return accumulator, 0
        if source.distributed:
            stats = accumulate_source(source, executor, self.missing)
            return replace(accumulator, merged=accumulator._merge(stats)), stats.rows + stats.dropped
        for chunk in executor.iter_chunks(source, "accumulating"):
            buffer_bytes = get_array_backend(chunk.data).stream_buffer_bytes
            if is_whole_stream and accumulator.merged is None:
                buffer_bytes = max(buffer_bytes, _SHORT_STREAM_BYTES)
            chunk = replace(chunk, start=first_row + row_count)
            accumulator = accumulator._add_chunk(
                chunk, executor.backend, min(buffer_bytes, executor.budget // 16)
            )
            row_count += chunk.data.shape[0]
        return accumulator, row_count

    def _add_chunk(self, chunk: Chunk, backend: Backend, buffer_bytes: int) -> Accumulator:
        n, d = chunk.data.shape
        max_rows = max(16 * d * d, buffer_bytes) // (d * max(chunk.data.dtype.itemsize, 4))
        if 2 * n >= max_rows:
            return replace(self, merged=self._merge(summarize_chunk(chunk, backend, missing=self.missing)))
        if not is_all_finite(chunk):
            check_finite(chunk, self.missing)
        weights = None if chunk.weights is None else chunk.weights.copy()
        copy = Chunk(chunk.data.copy(), weights=weights, names=chunk.names)
        *full, last = self.waiting or ((),)
        groups = (*full, (*last, copy)) if len(last) < _GROUP_SIZE else (*full, last, (copy,))
        grown = replace(self, waiting=groups, waiting_rows=self.waiting_rows + n)
        if grown.waiting_rows < max_rows and len(groups) < _GROUP_SIZE:
            return grown
        return replace(self, merged=grown.compute_statistics(backend), waiting=(), waiting_rows=0)

    def join_buffered_chunks(self) -> Chunk:
        chunks = [chunk for group in self.waiting for chunk in group]
        weights = None
        if any(chunk.weights is not None for chunk in chunks):
            parts = [
                np.ones(chunk.data.shape[0]) if chunk.weights is None else chunk.weights for chunk in chunks
            ]
            weights = np.concatenate(parts)
        return Chunk(stack_rows([chunk.data for chunk in chunks]), weights=weights, names=chunks[0].names)

    def compute_statistics(self, backend: Backend) -> Statistics:
        if not self.waiting:
            assert self.merged is not None
            return self.merged
        return self._merge(summarize_chunk(self.join_buffered_chunks(), backend, missing=self.missing))

    def _merge(self, stats: Statistics) -> Statistics:
        stats = replace(stats, **describe_input(self))
        return stats if self.merged is None else self.merged.merge(stats)


def accumulate_source(source: Source, executor: Executor, missing: str) -> Statistics:
    """Statistics of all the rows, in one pass."""
    if source.rereadable:
        step = functools.partial(summarize_chunk, missing=missing)
        stats = executor.reduce_blocks(source, step, Statistics.merge)
    else:
        stats = Accumulator(missing).add_source(source, executor)[0].compute_statistics(executor.backend)
    return replace(stats, source_key=source.key, **describe_input(source))
