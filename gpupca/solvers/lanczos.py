"""Block Lanczos with full reorthogonalisation and thick restarts, for any semidefinite operator.

Vectors are rows here. The projected matrix is kept as computed, not symmetrised: its asymmetry measures the
operator's rounding, which tells a run that has stalled from one that needs more steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpupca.backends import CPU, Array, Backend
from gpupca.backends.dtypes import EPS
from gpupca.errors import SolverError


class RitzPairs(NamedTuple):
    values: np.ndarray  # (k,) largest first
    vectors: Array  # (k, d) on the backend
    errors: np.ndarray  # (k,) residual norms, which bound the values' errors
    converged: int  # how many leading pairs are within their allowed error


class IterationLimitError(SolverError):
    """The iteration was still converging when it reached its limit."""


def get_basis_size(k: int, block: int) -> int:
    return max(k + max(8 * block, 64), 3 * k + 2 * block)


def estimate_step_count(k: int, block: int, tolerance: float, *, sparse: bool = False) -> float:
    """As measured on real data, and on variances that fall as 1/i. Sparse data tends to have a flatter spectrum."""
    return (6 + 2.8 * k / block) * (1.3 if tolerance < 1e-7 else 1) * (1.8 if sparse else 1)


def estimate_step_seconds(d: int, k: int, block: int, backend: Backend) -> float:
    """What a step costs beside the product: reorthogonalisation, and the checks on the host."""
    basis = min(get_basis_size(k, block), d)
    checks = (0.4 * basis) ** 3 / CPU.eigh_flops
    return (12 * basis + 2000) * block * d / backend.flops + checks + 3 * backend.latency


def run_lanczos(
    multiply_rows: Callable[[Array], Array],
    d: int,
    k: int,
    backend: Backend,
    *,
    block: int,
    get_allowed: Callable[[np.ndarray], np.ndarray],
    locked: Array = None,
    start: Array = None,
) -> RitzPairs:
    """The k leading eigenpairs of `multiply_rows`, which maps (b, d) rows to theirs, orthogonal to the `locked` rows.

    Runs until each pair is within `get_allowed(values)` or cannot improve. `start` holds guesses at the vectors.
    """
    while True:
        ritz = _run_iteration(multiply_rows, d, k, backend, block, get_allowed, locked, start)
        # A block of b vectors finds at most b copies of a value, so b copies may mean that more are hiding.
        values, width = ritz.values, 100 * get_allowed(ritz.values)
        tied = values[: max(k - block, 0)] - values[block - 1 : k - 1] <= width[: max(k - block, 0)]
        above_last = values[: len(tied)] - values[-1] > width[: len(tied)] / 100
        if not (tied & above_last)[: ritz.converged].any():
            return ritz
        block, start = min(4 * block, k), None


class _ConvergenceCheckSchedule:
    """A check can cost more than a step, so none is made until twice the latest rate would have converged."""

    def __init__(self) -> None:
        self._steps, self._wait, self._left = 0, 0.0, 0.0

    def is_due(self) -> bool:
        self._steps += 1
        return self._steps >= self._wait

    def record_excess(self, excess: float) -> None:
        """`excess` is the factor by which the worst residual has yet to fall."""
        left = math.log(min(max(excess, 1), 1e300))
        if self._left:
            self._wait = left / max(2 * (self._left - left) / max(self._steps, 1), math.log(30))
        self._steps, self._left = 0, left


def _run_iteration(
    multiply_rows: Callable[[Array], Array],
    d: int,
    k: int,
    backend: Backend,
    block: int,
    get_allowed: Callable[[np.ndarray], np.ndarray],
    locked: Array,
    start: Array,
) -> RitzPairs:
    xp, rng = backend.xp, np.random.default_rng(0)
    locked_count = 0 if locked is None else len(locked)
    limit = get_basis_size(k, block)
    is_single_step = limit + block > d - locked_count  # so small a space is taken in one step
    if is_single_step:
        limit = block = d - locked_count
    storage = xp.empty((locked_count + limit + (0 if is_single_step else block), d))
    basis = storage[locked_count:]
    if locked_count:
        storage[:locked_count] = locked
    first = backend.asarray(rng.standard_normal((block, d)))
    if start is not None and not is_single_step:
        first = backend.asarray(rng.standard_normal((block, len(start)))) @ start + 1e-4 * first / np.sqrt(d)
    basis[:block] = _orthonormalize_rows(first, storage[:locked_count], backend, rng)
    projected = np.zeros((limit + block, limit))  # column j: the operator on row j, in the basis
    size, recent, schedule = block, 0, _ConvergenceCheckSchedule()
    while True:
        new = slice(size - block, size)
        image = multiply_rows(basis[new])
        known = storage[: locked_count + size]
        # But for rounding, only the recent rows contribute to the image. Taking those out first avoids a
        # second round over all of them.
        near = image @ basis[recent:size].T
        image = image - near @ basis[recent:size]
        coefficients = backend.multiply_matrices(image, known.T)
        image -= backend.multiply_matrices(coefficients, known)
        removed = backend.to_host(coefficients)
        projected[:size, new] = removed[:, locked_count:].T
        projected[recent:size, new] += backend.to_host(near).T
        if not np.isfinite(projected[:size, new]).all():
            raise SolverError("The Krylov iteration met a value that is not finite; try another solver.")
        if not is_single_step:
            basis[size : size + block] = _orthonormalize_rows(
                image, known, backend, rng, (removed**2).sum(axis=1)
            )
            projected[size : size + block, new] = backend.to_host(basis[size : size + block] @ image.T)
        is_full, recent = size + block > limit, size - block
        if (size > k and schedule.is_due()) or is_full:
            square = projected[:size, :size]
            values, rotation = CPU.eigh((square + square.T) / 2)
            coupling = projected[size : size + block, :size]
            residuals = np.linalg.norm(coupling @ rotation[:, :k], axis=0)
            rounding = np.linalg.norm((square - square.T) @ rotation[:, :k], axis=0) + 4 * EPS * abs(
                values[0]
            )
            margin = get_allowed(values[:k]) - rounding
            done = residuals <= margin
            if (done | (residuals <= rounding / 4)).all():
                vectors = backend.multiply_matrices(backend.asarray(rotation[:, :k].T.copy()), basis[:size])
                return RitzPairs(
                    values[:k], vectors, residuals + rounding, int(np.argmin(np.r_[done, False]))
                )
            schedule.record_excess(float((residuals / np.maximum(margin, rounding / 4).clip(1e-300)).max()))
        if is_full:
            keep = (k + size) // 2 - block
            rotation = np.ascontiguousarray(rotation[:, :keep])
            upcoming = basis[size : size + block].copy()
            basis[:keep] = backend.multiply_matrices(backend.asarray(rotation).T, basis[:size])
            basis[keep : keep + block] = upcoming
            restarted = np.vstack([rotation.T @ square @ rotation, coupling @ rotation])
            projected[:] = 0
            projected[: keep + block, :keep] = restarted
            size, recent = keep, 0
        size += block


def _orthonormalize_rows(
    rows: Array, known: Array, backend: Backend, rng: np.random.Generator, removed: np.ndarray | None = None
) -> Array:
    """Orthonormal rows, orthogonal to `known`, that span `rows`; random ones make up for a lack of rank.

    Each round whitens the rows with their small Gram matrix (SVQB, Stathopoulos and Wu 2002). If `known` has
    just been taken out of the rows, `removed` holds the squared lengths of what went.
    """
    for attempt in range(12):
        if attempt and len(known):
            rows = rows - (rows @ known.T) @ known
        gram = backend.to_host(rows @ rows.T)
        lengths = (
            np.ones(len(gram)) if attempt else np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        )
        values, vectors = CPU.eigh(gram / lengths / lengths[:, None])
        rows = (
            backend.asarray(
                np.ascontiguousarray((vectors / np.sqrt(values.clip(1e-14)) / lengths[:, None]).T)
            )
            @ rows
        )
        if attempt and values[-1] > 0.25:
            return rows
        if not attempt and removed is not None and values[-1] > 0.01 and (removed < gram.diagonal()).all():
            return rows  # little cancelled, so little rounding has been magnified
        if attempt >= 2 and (lost := int(np.count_nonzero(values < 1e-8))):
            rows[-lost:] = backend.asarray(
                rng.standard_normal((lost, rows.shape[1])) / np.sqrt(rows.shape[1])
            )
    raise SolverError("The Krylov basis could not be kept orthogonal; try another solver.")
