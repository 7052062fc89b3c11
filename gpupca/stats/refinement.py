"""A second pass that recovers what a float64 scatter has rounded away, using only matrix products.

With V the computed eigenvectors, the columns of Y = Xc V are nearly orthogonal, so each entry of YᵀY is
accurate relative to its own two columns. A square root of YᵀY, rotated back, is then as good as the R of a
QR decomposition of the data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpupca.backends import Array, Backend, Centring
from gpupca.backends.dtypes import FLOAT64
from gpupca.execution.local import Step
from gpupca.sources import Chunk
from gpupca.stats.numerics import (
    add_outer_product,
    compute_square_root,
    expand_columns,
    rescale_matrix,
    select_submatrix,
)
from gpupca.stats.statistics import Statistics


def refine_statistics(stats: Statistics, run_pass: Callable[[Step[Array]], Array]) -> Statistics:
    """`stats` as an accurate factor. `run_pass` adds a step's results over the rows that `stats` describe."""
    backend, d = stats.backend, len(stats.shift)
    size = np.sqrt(np.maximum(stats.squares, stats.noise))
    active = np.flatnonzero(size)
    if not len(active):
        return stats.to_factor()
    active_count, active_size = len(active), backend.asarray(size[active])
    vectors = backend.eigh(rescale_matrix(select_submatrix(stats.scatter, active), 1 / size[active]))[1]
    basis = backend.xp.zeros((d, d))
    basis[backend.asarray(active), :active_count] = vectors / active_size[:, None]
    centring = stats.make_centring(FLOAT64, 1 / stats.unit)
    totals = run_pass(functools.partial(compute_rotated_totals, centring=centring, basis=basis))
    totals = backend.asarray(totals)[:, :active_count]
    rotated = add_outer_product(totals[:active_count], totals[-1] / float(np.sqrt(stats.count)), -1)
    factor = expand_columns(compute_square_root(rotated) @ vectors.T * active_size, active, d)
    squares = backend.to_host(backend.sum_column_squares(factor))
    return replace(stats, scatter=None, factor=factor, squares=squares, noise=np.zeros(d))


def compute_rotated_totals(chunk: Chunk, backend: Backend, *, centring: Centring, basis: Array) -> Array:
    """(d + 1, d): YᵀY above the sums of Y, which hold what rounding left of the mean."""
    totals = backend.compute_scatter(chunk.data, centring, chunk.weights, FLOAT64, basis=basis)
    return backend.xp.concatenate([totals.products, totals.sums[None]])
