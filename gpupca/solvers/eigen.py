"""The leading eigenpairs of a dense matrix, by the cheapest of four methods.

They are `eigh`, subspace iteration, a float32 `eigh` corrected by subspace iteration, and Lanczos.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

import numpy as np

from gpupca.backends import CPU, Array, Backend
from gpupca.backends.dtypes import FLOAT32
from gpupca.errors import SolverError
from gpupca.solvers import lanczos
from gpupca.solvers.spectrum import estimate_eigh_errors
from gpupca.solvers.subspace import WarmStart, choose_block_width, iterate_subspace

type Eigenpairs = tuple[np.ndarray, Array, np.ndarray]
"""Values (on the host, largest first), their vectors in rows (on the backend), and bounds on the values' errors."""


class _Method(NamedTuple):
    seconds: float
    name: str
    block: int = 0  # for Lanczos


def compute_leading_eigenpairs(matrix: Array, k: int, tolerance: float, backend: Backend) -> Eigenpairs:
    """The k largest of a semidefinite float64 matrix. An iteration leaves most of `tolerance` for other errors."""
    d = len(matrix)
    if not k:
        return np.zeros(0), backend.xp.zeros((0, d)), np.zeros(0)
    if d > 2 * k + 100 and (result := _run_iteration(matrix, k, tolerance, backend)):
        return result[0], result[1], result[2] + estimate_eigh_errors(result[0])
    values, vectors = backend.eigh(matrix, k)
    if not np.isfinite(values).all() or values[0] <= 0 or values[-1] < -1e-3 * values[0]:
        raise SolverError(
            f"eigh on {backend.name} returned values that a covariance cannot have ({values[0]:g} to "
            f'{values[-1]:g}); try device="cpu".'
        )
    return values[:k], backend.xp.ascontiguousarray(vectors[:, :k].T), estimate_eigh_errors(values[:k])


def estimate_eigenpair_seconds(d: int, k: int, tolerance: float, backend: Backend) -> float:
    return _choose_method(d, k, tolerance, backend).seconds


def _choose_method(d: int, k: int, tolerance: float, backend: Backend) -> _Method:
    methods = [_Method(backend.estimate_eigh_seconds(d, k), "eigh")]
    if d > 2 * k + 100:
        product_count = 1.2 * (3 - math.log(tolerance))  # as measured on variances that fall as 1/i
        methods.append(_Method(_estimate_subspace_seconds(d, k, product_count, backend), "subspace"))
        if tolerance > 1e-7:
            width = _add_guard_vectors(k)
            seconds = (
                backend.estimate_float32_eigh_seconds(d, width + 1)
                + 2 * d * width * (d + 6 * width) / backend.flops
            )
            methods.append(_Method(seconds + width**3 / CPU.eigh_flops + backend.latency, "float32"))
        for block in (8, 16, 32):
            step_count = lanczos.estimate_step_count(k, block, tolerance)
            methods.append(
                _Method(step_count * _estimate_lanczos_step(d, k, block, backend), "lanczos", block)
            )
    return min(methods)


def _add_guard_vectors(k: int) -> int:
    """Vectors beyond the k-th put a gap between the requested values and those that were not computed."""
    return k + max(6, k // 6)


def _decompose_in_float32(matrix: Array, k: int, backend: Backend) -> WarmStart:
    width, size = _add_guard_vectors(k), float(matrix.diagonal().max())
    values, vectors = backend.eigh((matrix / size).astype(FLOAT32), width + 1)
    next_value = size * (float(values[width]) + 16 * float(np.finfo(FLOAT32).eps * values[0]))
    return WarmStart(vectors[:, :width].T.astype(np.float64, order="C"), next_value)


def _estimate_subspace_seconds(d: int, k: int, product_count: float, backend: Backend) -> float:
    """A round has about four products, and small factorisations on the host."""
    width = choose_block_width(d, k)
    round_seconds = (
        (8 * d * width**2 + 100 * d * d) / backend.flops + backend.latency + width**3 / CPU.eigh_flops / 4
    )
    return (
        product_count * (2.7 * d * d * width / backend.flops + round_seconds / 4)
        + 2 * width**3 / CPU.eigh_flops
    )


def _estimate_lanczos_step(d: int, k: int, block: int, backend: Backend) -> float:
    """Each step reads the matrix, which costs as much as multiplying it by 16 more vectors."""
    return 2 * d * d * (block + 16) / backend.flops + lanczos.estimate_step_seconds(d, k, block, backend)


def _run_iteration(matrix: Array, k: int, tolerance: float, backend: Backend) -> Eigenpairs | None:
    """None if `eigh` is cheaper, or once the iteration has cost as much, which at most doubles the best time."""
    d = len(matrix)
    method, tolerance = _choose_method(d, k, tolerance, backend), tolerance / 8
    if method.name == "eigh":
        return None
    max_seconds = 1.2 * backend.estimate_eigh_seconds(d, k)
    if method.name != "lanczos":
        start = _decompose_in_float32(matrix, k, backend) if method.name == "float32" else None
        product_seconds = _estimate_subspace_seconds(d, k, 20, backend) / 20
        return iterate_subspace(matrix, k, tolerance, backend, max_seconds / product_seconds, start)
    remaining_rows = method.block * max_seconds / _estimate_lanczos_step(d, k, method.block, backend)

    def multiply_rows(rows: Array) -> Array:
        nonlocal remaining_rows
        remaining_rows -= len(rows)
        if remaining_rows < 0:
            raise lanczos.IterationLimitError
        return backend.multiply_matrices(rows, matrix)

    with contextlib.suppress(lanczos.IterationLimitError):
        ritz = lanczos.run_lanczos(
            multiply_rows, d, k, backend, block=method.block, get_allowed=lambda values: tolerance * values
        )
        if ritz.converged == k:
            return ritz.values, ritz.vectors, ritz.errors
    return None
