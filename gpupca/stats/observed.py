"""The count and mean of each column's observed (not missing) cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpupca.backends import Array, Backend, Blocks, Centring, is_sparse
from gpupca.backends.centring import Centrer
from gpupca.backends.dtypes import FLOAT64
from gpupca.sources import Chunk
from gpupca.stats.inspection import check_finite, get_medians, sample_sorted_columns


class Fill(NamedTuple):
    """The values, `shift + mean`, that replace missing cells."""

    shift: np.ndarray
    mean: np.ndarray


def compute_observed_means(chunk: Chunk, backend: Backend) -> np.ndarray:
    """(3, d) host array: for each column, the weight of the observed cells, a shift, and their mean minus it."""
    xp, d = backend.xp, chunk.data.shape[1]
    shift = get_medians(sample_sorted_columns(chunk, 15, "mean"))
    weights = None if chunk.weights is None else backend.asarray(chunk.weights)

    def sum_blocks(blocks: Blocks) -> Array:
        centrer, totals = Centrer(backend, Centring(shift), FLOAT64), xp.zeros((3, d))
        for span, block in blocks:
            w = xp.ones(block.shape[0]) if weights is None else weights[span]
            block, _ = centrer.shift_block(block)
            values = block.data if is_sparse(block) else block
            is_missing = xp.isnan(values)
            values, indicators = xp.where(is_missing, 0.0, values), is_missing.astype(FLOAT64)
            if is_sparse(block):
                values, indicators = (backend.replace_values(block, part) for part in (values, indicators))
            totals[0] += w.sum() - backend.sum_columns(indicators, w)
            totals[1] += backend.sum_columns(values, w)
            if weights is not None:
                totals[2] += (w > 0).sum() - backend.sum_columns(indicators, (w > 0).astype(FLOAT64))
        return totals

    rows = backend.choose_block_rows(chunk.data, FLOAT64, dense=False)
    count, sums, cell_count = backend.to_host(sum(backend.run_workers(chunk.data, rows, sum_blocks)))
    if not np.isfinite(sums).all():
        check_finite(chunk, "mean")
    is_observed = (
        count if weights is None else cell_count
    ) > 0  # a difference of weights need not be exactly 0
    return np.stack([np.where(is_observed, count, 0.0), shift, sums / np.where(is_observed, count, 1.0)])


def merge_observed_means(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = np.where(a[0] >= b[0], a, b), np.where(a[0] >= b[0], b, a)
    count = a[0] + b[0]
    delta = (b[1] - a[1]) + (b[2] - a[2])
    return np.stack([count, a[1], a[2] + delta * (b[0] / np.where(count > 0, count, 1))])
