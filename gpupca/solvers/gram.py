"""Wide data: `eigh` of the n x n Gram matrix, then one product to map its vectors to components."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpupca.backends import AffineMap, Array, Centring, is_sparse
from gpupca.backends.dtypes import FLOAT32, FLOAT64, get_tolerance
from gpupca.execution import Executor
from gpupca.solvers.eigen import compute_leading_eigenpairs
from gpupca.solvers.precision import REFINED, Attempt
from gpupca.solvers.problem import Problem, estimate_result_bytes
from gpupca.solvers.spectrum import (
    Spectrum,
    compute_weighted_squares,
    estimate_svd_errors,
    get_allowed_errors,
)
from gpupca.stats.numerics import NULL, compute_square_root
from gpupca.stats.standardization import Standardization
from gpupca.stats.statistics import Statistics

# Eps of bias allowed for in each product. It is below the worst case since the values come from the second
# product, in which errors of the Gram matrix are of second order.
_BIAS = 8


class _CentredMatrix:
    """The analysed matrix A of data in memory, read in blocks of whole columns."""

    def __init__(
        self, problem: Problem, standardization: Standardization, executor: Executor, dtype: np.dtype
    ) -> None:
        self.problem, self.standardization, self.executor, self.dtype = (
            problem,
            standardization,
            executor,
            dtype,
        )
        backend, stats, weights = executor.backend, standardization.stats, problem.source.weights
        (chunk,) = problem.source.iter_chunks(0)
        self.data = chunk.data.T.tocsr().T if is_sparse(chunk.data) else chunk.data
        self.bias = None if standardization.bias is None else backend.asarray(standardization.bias)
        self.weights = None if weights is None else backend.asarray(np.asarray(weights, FLOAT64))
        if stats.dropped:
            marker = AffineMap(
                Centring(missing="drop", absent=stats.absent_features), np.zeros((len(stats.shift), 1))
            )
            is_kept = ~backend.xp.isnan(
                backend.asarray(backend.project_rows(chunk.data, marker, FLOAT64, FLOAT64)[0])
            )
            self.weights = is_kept[:, 0] * (1.0 if self.weights is None else self.weights)
        centring = stats.make_centring(dtype, standardization.gain)
        offset = centring.offset
        if dtype == FLOAT32 and self.bias is None:  # an offset is orthogonal to the centred data
            negligible = 8 * np.finfo(dtype).eps * standardization.deviation * standardization.gain
            offset = None if (np.abs(offset) <= negligible).all() else offset
        missing = "error" if stats.missing == "error" else "mean"  # dropped rows already have weight 0
        self.centring = Centring(centring.shift, centring.gain, offset, missing)

    def compute_gram(self, basis: Array = None) -> tuple[Array, Array]:
        """A Aᵀ, in the (n, n) `basis` if one is given, and the (n,) size of its rounding errors."""
        self.executor.pass_count += 1
        gram = self.executor.backend.compute_gram(
            self.data, self.centring, self.weights, self.dtype, bias=self.bias, basis=basis
        )
        return gram.products, gram.noise + _BIAS * gram.eps * gram.products.diagonal()

    def compute_spectrum(self, left: Array, errors: np.ndarray, precision: str) -> Spectrum:
        """The SVD of `left @ A`, whose rows are orthogonal but for rounding."""
        backend, d = self.executor.backend, self.data.shape[1]
        if not len(errors):
            return Spectrum(self.standardization, errors, np.zeros((0, d)), errors, precision)
        self.problem.request.check_memory(len(errors), estimate_result_bytes(len(errors), d), self.executor)
        self.executor.pass_count += 1
        mapped = backend.multiply_centred_transposed(
            self.data, self.centring, self.weights, backend.asarray(left).T, self.dtype, bias=self.bias
        )
        root = compute_square_root(backend.to_host(mapped.T @ mapped))
        rotation, singular, _ = np.linalg.svd(root)
        size = np.linalg.norm(root, axis=0)
        combination = np.linalg.solve(root / size, rotation) / size[:, None]
        vectors = backend.asarray(np.ascontiguousarray(combination.T)) @ mapped.T
        return Spectrum(self.standardization, singular**2, vectors, errors, precision)


def solve_gram(
    problem: Problem, stats: Statistics, executor: Executor, attempt: Attempt
) -> Spectrum | Attempt:
    request, standardization = problem.request, problem.request.standardize(stats)
    if attempt.dtype == FLOAT32 and not standardization.is_float32_safe():
        return attempt.escalate(stats, "float32")
    matrix = _CentredMatrix(problem, standardization, executor, attempt.dtype)
    if attempt.precision == REFINED:
        return _solve_refined(matrix, attempt.warm_start)
    gram, rounding = matrix.compute_gram()
    backend = executor.backend.choose_algebra_backend(len(gram))
    values, left, errors = compute_leading_eigenpairs(
        backend.asarray(gram), request.count_computed(standardization), get_tolerance(stats.dtype), backend
    )
    k = request.count_kept(values, standardization)
    values, left, allowed = values[:k], left[:k], get_allowed_errors(values, stats.dtype)[:k]
    errors = (
        errors[:k] + compute_weighted_squares(left, rounding) + _BIAS * np.finfo(attempt.dtype).eps * values
    )
    if (errors <= allowed).all():
        spectrum = matrix.compute_spectrum(left, errors, attempt.precision)
        # The two products round differently, so a gap between their values shows an error in the second.
        errors = errors + np.abs(spectrum.values - values)
        if (errors <= allowed).all():
            return replace(spectrum, errors=errors)
    return attempt.escalate(stats, attempt.precision, gram if attempt.dtype == FLOAT64 else None)


def _solve_refined(matrix: _CentredMatrix, gram: Array) -> Spectrum:
    """As in stats/refinement.py: the product is redone in its own eigenbasis, where small entries are accurate."""
    backend, request, standardization = (
        matrix.executor.backend,
        matrix.problem.request,
        matrix.standardization,
    )
    basis = backend.xp.ascontiguousarray(backend.eigh(gram)[1])
    root = compute_square_root(backend.to_host(matrix.compute_gram(basis)[0]))
    _, singular, right = np.linalg.svd(root, full_matrices=False)
    values = singular[singular > NULL * singular[0]][: request.count_computed(standardization)] ** 2
    k = request.count_kept(values, standardization)
    left = backend.asarray(np.ascontiguousarray(right[:k])) @ basis.T
    return matrix.compute_spectrum(left, estimate_svd_errors(values[:k]), REFINED)
