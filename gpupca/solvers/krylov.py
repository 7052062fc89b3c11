"""Both sides large, or sparse: block Lanczos on the centred operator, run until the residuals meet the contract.

A stall in float32 moves to float64. A stall there means that the rounding error of the leading values hides the
rest, so they are locked and projected out, which leaves errors of eps * σ₁ * σᵢ rather than eps * σ₁².
"""

from __future__ import annotations

import bisect
import functools
import operator

import numpy as np

from gpupca.backends import Array, Backend
from gpupca.backends.dtypes import FLOAT32
from gpupca.errors import SolverError
from gpupca.execution import Executor
from gpupca.solvers.lanczos import IterationLimitError, RitzPairs, get_basis_size, run_lanczos
from gpupca.solvers.precision import Attempt
from gpupca.solvers.problem import Problem, estimate_result_bytes
from gpupca.solvers.spectrum import Spectrum, estimate_svd_errors, get_allowed_errors
from gpupca.sources import Source
from gpupca.stats.numerics import NULL
from gpupca.stats.operator import compute_normal_product
from gpupca.stats.standardization import Standardization
from gpupca.stats.statistics import Statistics

_MAX_PASSES = 5000
_MIN_FLOAT32_FEATURES = 64  # with fewer, BLAS sums sequentially, so the float32 error is too large
_FAST_ARITHMETIC = 1e12  # flops a second
_FIRST_GUESS = 32  # components, when a fraction of the variance is requested


def choose_block_size(k: int, source: Source, backend: Backend) -> int:
    """Narrow blocks need the fewest products in all, and wide ones the fewest passes.

    Passes cost more than their products over files, and over dense data where arithmetic is faster than memory.
    """
    sparse = source.density is not None
    if source.in_memory and backend.flops < _FAST_ARITHMETIC:
        if sparse and k <= 8:
            return 4
        return 8 if k <= (48 if sparse else 16) else 16 if k <= 128 else 32
    if source.in_memory and sparse:
        return 16
    return max(16, min(128, (k + 8 + 7) // 8 * 8))


def estimate_working_bytes(k: int, source: Source, backend: Backend) -> int:
    d, block = source.n_features, choose_block_size(k, source, backend)
    basis = min(get_basis_size(k, block), d)
    return 8 * d * (2 * basis + 8 * block) + 24 * basis**2


def solve_krylov(
    problem: Problem, stats: Statistics, executor: Executor, attempt: Attempt
) -> Spectrum | Attempt:
    request, standardization = problem.request, problem.request.standardize(stats)
    is_safe = stats.n_features >= _MIN_FLOAT32_FEATURES and standardization.is_float32_safe()
    if attempt.dtype == FLOAT32 and not is_safe:
        return attempt.escalate(stats, "float32")
    max_count, start = request.count_computed(standardization), attempt.warm_start
    k = max_count if request.fraction is None else min(_FIRST_GUESS, max_count)
    while True:
        try:
            spectrum = _compute_leading(problem, standardization, executor, k, attempt.dtype, start)
        except IterationLimitError:
            if problem.fallback_solver is None:
                raise
            return Attempt(problem.fallback_solver, attempt.precision)
        if isinstance(spectrum, RitzPairs):
            return attempt.escalate(stats, "float32", spectrum.vectors)
        shortfall = (request.fraction or 0) * standardization.total - spectrum.values.sum()
        if k == max_count or len(spectrum.values) < k or shortfall < 0:
            return spectrum
        k, start = _choose_next_count(problem, executor, spectrum.values, shortfall, max_count), None


def _choose_next_count(
    problem: Problem, executor: Executor, values: np.ndarray, shortfall: float, max_count: int
) -> int:
    """How many components to try for, within memory, when `values` miss the fraction by `shortfall`."""
    source, backend = problem.source, executor.backend

    def estimate_bytes(k: int) -> int:
        return estimate_working_bytes(k, source, backend) + estimate_result_bytes(k, source.n_features)

    # No later value exceeds the last.
    min_count = int(min(len(values) + 1 + shortfall / max(values[-1], 1e-300), max_count))
    problem.request.check_memory(min_count, estimate_bytes(min_count), executor)
    larger = range(min_count + 1, min(max(3 * len(values), 3 * min_count // 2), max_count) + 1)
    return min_count + bisect.bisect(larger, backend.get_capacity(executor.budget), key=estimate_bytes)


def _compute_leading(
    problem: Problem,
    standardization: Standardization,
    executor: Executor,
    k: int,
    dtype: np.dtype,
    start: Array,
) -> Spectrum | RitzPairs:
    """The k leading pairs; or, if float32 stalls, the pairs that it reached."""
    source, backend, stats = problem.source, executor.backend, standardization.stats
    xp, d, block = backend.xp, source.n_features, choose_block_size(k, source, backend)
    centring = standardization.make_implicit_centring(dtype, sparse=source.density is not None)
    bias = (
        None if standardization.bias is None else backend.asarray(np.sqrt(stats.count) * standardization.bias)
    )

    def multiply_rows(rows: Array) -> Array:
        if executor.pass_count >= (problem.pass_limit or _MAX_PASSES):
            raise IterationLimitError(
                f"The Krylov solver did not converge in {executor.pass_count} passes over the data; raise memory "
                "so that a direct solver fits, or ask for fewer components."
            )
        step = functools.partial(compute_normal_product, centring=centring, vectors=rows, dtype=dtype)
        image = backend.asarray(executor.reduce_blocks(source, step, operator.add))
        return image if bias is None else image + (rows @ bias)[:, None] * bias

    values, errors, locked = np.zeros(0), np.zeros(0), xp.zeros((0, d))
    while len(values) < k:
        largest = values.max(initial=0)

        def get_allowed(found: np.ndarray, largest: float = largest) -> np.ndarray:
            return 0.4 * get_allowed_errors(found, stats.dtype, largest)

        ritz = run_lanczos(
            multiply_rows,
            d,
            k - len(values),
            backend,
            block=block,
            get_allowed=get_allowed,
            locked=locked,
            start=start,
        )
        is_stalled = ritz.converged < len(ritz.values)
        if is_stalled and dtype == FLOAT32:
            return ritz
        if ritz.values[0] <= NULL**2 * largest:
            break
        if not ritz.converged:
            raise SolverError('The Krylov solver stalled; try solver="covariance" or solver="gram".')
        converged, start = slice(ritz.converged), None
        found = ritz.vectors[converged]
        if is_stalled:  # one more product shrinks what the vectors hold of much smaller directions
            found = multiply_rows(found) / backend.asarray(ritz.values[converged])[:, None]
        locked = xp.concatenate([locked, found])
        locked = xp.linalg.qr(locked.T)[0].T if is_stalled else locked
        # The asymmetry that Lanczos measures does not show rounding that is symmetric, as centring's is.
        values = np.r_[values, ritz.values[converged].clip(0)]
        errors = np.r_[errors, ritz.errors[converged] + 48 * np.finfo(dtype).eps * ritz.values[converged]]
    errors, order = errors + estimate_svd_errors(values), np.argsort(-values, kind="stable")
    return Spectrum(standardization, values[order], locked[backend.asarray(order)], errors[order], dtype.name)
