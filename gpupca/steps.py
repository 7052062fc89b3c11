"""The three steps of PCA, each on its own. Results are in the input's array library and on its device."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpupca.backends import AffineMap, Array, get_array_backend
from gpupca.backends.dtypes import FLOAT64, get_result_dtype
from gpupca.errors import BudgetError, InputError, SolverError
from gpupca.execution import Executor, create_executor
from gpupca.fitting import check_rereadable, open_input
from gpupca.model.builder import orient_rows
from gpupca.model.projection import Projection
from gpupca.options import Options
from gpupca.solvers.precision import Attempt, compute_statistics
from gpupca.solvers.problem import Problem, Request
from gpupca.sources import ArraySource, Source
from gpupca.stats.inspection import check_finite, is_all_finite
from gpupca.stats.numerics import make_centring, rescale_matrix
from gpupca.stats.standardization import check_sample_count
from gpupca.stats.statistics import Statistics
from gpupca.util.sizes import format_bytes


def _compute_moments(source: Source, executor: Executor, solver: str) -> Statistics:
    """What `fit` computes for `solver`, in float64."""
    problem = Problem(source, Request(center=True, scale=False))
    return compute_statistics(problem, executor, Attempt(solver, "float64"))


def _cast_result(values: Array, dtype: np.dtype) -> Array:
    result = values.astype(dtype, order="C", copy=False)
    if not get_array_backend(result).xp.isfinite(result).all():
        raise InputError(f"The result overflows {dtype}; scale the data down.")
    return result


def center(X: Any, *, features: str = "columns", device: str | None = None) -> Any:
    """`X` minus each feature's mean, as a new dense array."""
    check_rereadable("center reads the data twice", X)
    source = open_input(X, Options(features=features, mask="none"))
    d, dtype = source.n_features, get_result_dtype(source.dtype)
    executor = create_executor(source, device, None, False, flops_per_row=4 * d)
    with executor.backend.open_scope():
        stats = _compute_moments(source, executor, "gram")
        step = Projection(AffineMap(make_centring(stats.shift, stats.mean, dtype)), dtype, dtype, d)
        centred = executor.map_blocks(source, step, d, dtype, "center")
        return source.restore_result(centred.T if features == "rows" else centred)


def covariance(X: Any, *, features: str = "columns", device: str | None = None) -> Any:
    """(d, d) the centred covariance over n - 1, summed in float64."""
    source = open_input(X, Options(features=features, mask="none"))
    d = source.n_features
    executor = create_executor(source, device, None, False, flops_per_row=d * d)
    with executor.backend.open_scope():
        if (memory := 24 * d * d) > executor.budget:
            raise BudgetError(
                f"The covariance of {d} features needs about {format_bytes(memory)}, and "
                f"the budget is {format_bytes(executor.budget)}; call fit, which can do without it."
            )
        stats = _compute_moments(source, executor, "covariance")
        check_sample_count(stats.count, d)
        matrix = rescale_matrix(stats.scatter / (stats.count - 1), stats.unit)
        return source.restore_result(_cast_result(matrix, get_result_dtype(stats.dtype)))


def eigh(C: Any, *, device: str | None = None) -> tuple[Any, Any]:
    """The eigenvalues of a symmetric matrix, largest first, and the eigenvectors in columns, computed in float64.

    Each vector's largest entry is positive.
    """
    source = ArraySource(C)
    d, dtype = source.n_features, get_result_dtype(source.dtype)
    if source.n_rows != d or not d or source.density is not None:
        raise InputError(f"eigh needs a dense square matrix, and got shape ({source.n_rows}, {d}).")
    backend = create_executor(source, device, None, False, flops_per_row=10 * d * d).backend
    with backend.open_scope():
        (chunk,) = source.iter_chunks(16 * d * d)
        if not is_all_finite(chunk):
            check_finite(chunk, "error")
        matrix = backend.asarray(chunk.data).astype(FLOAT64, copy=False)
        asymmetry = abs(matrix - matrix.T)
        if asymmetry.max() > 1e3 * float(np.finfo(dtype).eps) * abs(matrix).max():
            i, j = divmod(int(asymmetry.argmax()), d)
            raise InputError(f"eigh needs a symmetric matrix, and entries ({i}, {j}) and ({j}, {i}) differ.")
        values, vectors = backend.eigh(matrix)
        if not np.isfinite(values).all():
            raise SolverError(
                f'eigh on {backend.name} returned values that are not finite; try device="cpu".'
            )
        vectors = orient_rows(backend.xp.ascontiguousarray(vectors.T), source.dtype).T.astype(
            dtype, order="C"
        )
        return source.restore_result(_cast_result(values, dtype)), source.restore_result(vectors)
