"""Products of the centred matrix A = diag(√w) (X - mean) * gain with a few vectors. A is never formed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

import numpy as np

from gpupca.backends import Array, Backend, Blocks, Centring
from gpupca.backends.centring import Centrer
from gpupca.backends.dtypes import FLOAT64
from gpupca.sources import Chunk


def _sum_over_scores(
    chunk: Chunk,
    backend: Backend,
    centring: Centring,
    columns: Array,
    compute_terms: Callable[[Array, Array, Array], Iterable[Array]],
) -> list[Array]:
    """Float64 totals of `compute_terms(block, scores, weighted scores)`. Blocks still have the centring's offset."""
    dtype, columns = columns.dtype, backend.xp.ascontiguousarray(columns)
    score_offset = (backend.asarray(centring.offset) @ columns.astype(FLOAT64, copy=False)).astype(dtype)
    weights = None if chunk.weights is None else backend.asarray(chunk.weights)

    def sum_blocks(blocks: Blocks) -> list[Array]:
        totals: list[Array] = []
        for block, w in Centrer(backend, centring, dtype).iter_centred(blocks, weights, implicit=True):
            scores = block @ columns
            scores -= score_offset
            terms = compute_terms(block, scores, scores if w is None else scores * w.astype(dtype)[:, None])
            if totals:
                totals = list(map(operator.iadd, totals, terms))
            else:
                totals = [term.astype(FLOAT64, copy=False) for term in terms]
        return totals

    rows = backend.choose_block_rows(chunk.data, dtype, square=max(columns.shape[1], 16), dense=False)
    by_worker = backend.run_workers(chunk.data, rows, sum_blocks, held=16 * columns.size)
    return [functools.reduce(operator.iadd, parts) for parts in zip(*by_worker, strict=True)]


def compute_normal_product(
    chunk: Chunk, backend: Backend, *, centring: Centring, vectors: Array, dtype: np.dtype
) -> Array:
    """(b, d) float64: the chunk's part of `vectors @ AᵀA`, reading each block once for both products."""
    total, sums = _sum_over_scores(
        chunk,
        backend,
        centring,
        backend.asarray(vectors).T.astype(dtype),
        lambda block, _, weighted: (block.T @ weighted, backend.sum_columns(weighted)),
    )
    total -= backend.asarray(centring.offset)[:, None] * sums
    return total.T


def compute_score_scatter(
    chunk: Chunk, backend: Backend, *, centring: Centring, vectors: Array
) -> np.ndarray:
    """(k + 1, k) on the host: the chunk's part of `V AᵀA Vᵀ` above the sums of its scores, in float64."""
    scatter, sums = _sum_over_scores(
        chunk,
        backend,
        centring,
        backend.asarray(vectors).T,
        lambda _, scores, weighted: (scores.T @ weighted, backend.sum_columns(weighted)),
    )
    return backend.to_host(backend.xp.concatenate([scatter, sums[None]]))
