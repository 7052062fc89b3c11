"""Tall data: `eigh` of the d x d scatter matrix, or the SVD of its factor where that would round too much."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

import numpy as np

from gpupca.backends import Backend
from gpupca.backends.dtypes import FLOAT32, FLOAT64, get_tolerance
from gpupca.errors import SolverError
from gpupca.execution import Executor
from gpupca.solvers.eigen import compute_leading_eigenpairs
from gpupca.solvers.precision import REFINED, Attempt
from gpupca.solvers.problem import Problem, Request
from gpupca.solvers.spectrum import (
    Spectrum,
    compute_weighted_squares,
    estimate_svd_errors,
    get_allowed_errors,
)
from gpupca.stats.numerics import add_outer_product, expand_columns, rescale_matrix, select_submatrix
from gpupca.stats.operator import compute_score_scatter
from gpupca.stats.statistics import Statistics

_MAX_OVERESTIMATE = 100  # on images and counts, the float32 estimate is up to this many times the error


def solve_covariance(
    problem: Problem, stats: Statistics, executor: Executor, attempt: Attempt
) -> Spectrum | Attempt:
    if stats.factor is not None:
        return _decompose_factor(stats, problem.request)
    spectrum = _decompose_scatter(stats, problem.request, executor.backend)
    inaccurate = spectrum.find_inaccurate()
    if not len(inaccurate):
        return spectrum
    if stats.precision == "float32" and (
        verified := _verify_spectrum(problem, executor, spectrum, inaccurate)
    ):
        return verified
    return attempt.escalate(stats, stats.precision)


def solve_statistics(stats: Statistics, request: Request, backend: Backend) -> Spectrum:
    """For statistics that were made accurate as they were accumulated."""
    if stats.factor is None or len(stats.factor) >= len(stats.shift):
        spectrum = _decompose_scatter(stats.to_scatter(), request, backend)
        if not len(spectrum.find_inaccurate()):
            return spectrum
    return _decompose_factor(
        stats.to_factor() if stats.factor is None else replace(stats, precision=REFINED), request
    )


def _decompose_scatter(stats: Statistics, request: Request, backend: Backend) -> Spectrum:
    standardization, d = request.standardize(stats), len(stats.shift)
    backend = backend.choose_algebra_backend(d)
    matrix = rescale_matrix(backend.asarray(stats.scatter), standardization.stats_gain)
    if standardization.bias is not None:
        matrix = add_outer_product(matrix, np.sqrt(stats.count) * standardization.bias)
    active = np.flatnonzero(standardization.active)
    values, vectors, errors = compute_leading_eigenpairs(
        select_submatrix(matrix, active),
        request.count_computed(standardization),
        get_tolerance(stats.dtype),
        backend,
    )
    values = np.maximum(values, 0)
    k = request.count_kept(values, standardization)
    values, vectors = values[:k], expand_columns(vectors[:k], active, d)
    rounding = compute_weighted_squares(vectors, standardization.scale_rounding_error())
    if stats.precision == "float32":  # columns that are alike round alike, so errors need not be independent
        relative = _get_relative_errors(stats) + 8 * np.finfo(FLOAT32).eps
        rounding = np.maximum(rounding, values * compute_weighted_squares(vectors, relative))
    return Spectrum(standardization, values, vectors, errors[:k] + rounding, stats.precision)


def _decompose_factor(stats: Statistics, request: Request) -> Spectrum:
    """On the host, since cuSOLVER's SVD is no faster than LAPACK's."""
    standardization = request.standardize(stats)
    factor = stats.backend.to_host(stats.factor) * standardization.stats_gain
    if standardization.bias is not None:
        factor = np.vstack([factor, np.sqrt(stats.count) * standardization.bias])
    active = np.flatnonzero(standardization.active)
    try:
        _, singular, right = np.linalg.svd(factor[:, active], full_matrices=False)
    except np.linalg.LinAlgError as error:
        raise SolverError(f"The SVD of a {factor.shape} factor failed ({error}); try scale=True.") from error
    values = singular[: standardization.rank] ** 2
    vectors = expand_columns(right[: len(values)], active, len(stats.shift))
    errors = estimate_svd_errors(values) + compute_weighted_squares(
        vectors, standardization.scale_rounding_error()
    )
    return Spectrum(standardization, values, vectors, errors, stats.precision)


def _verify_spectrum(
    problem: Problem, executor: Executor, spectrum: Spectrum, indices: np.ndarray
) -> Spectrum | None:
    """The float32 estimate is cautious. For a few `indices`, measuring the error is cheaper than starting over."""
    source, standardization = problem.source, spectrum.standardization
    stats, checked = standardization.stats, slice(indices[0], indices[-1] + 1)
    values, vectors = spectrum.values[checked], spectrum.vectors[checked]
    allowed = get_allowed_errors(spectrum.values, stats.dtype)[checked]
    is_cheap = 4 * len(values) <= source.n_features and not source.reads_storage
    if not (is_cheap and (spectrum.errors[checked] <= _MAX_OVERESTIMATE * allowed).all()):
        return None
    errors = np.finfo(FLOAT32).eps * values
    if problem.request.scale:  # the measurement shares the scales, so it cannot show their errors
        errors += values * compute_weighted_squares(vectors, _get_relative_errors(stats))
        if (errors > allowed).any():
            return None
    centring = standardization.make_implicit_centring(FLOAT64, sparse=source.density is not None)
    step = functools.partial(compute_score_scatter, centring=centring, vectors=vectors)
    totals, root = executor.reduce_blocks(source, step, operator.add), np.sqrt(stats.count)
    measured, residual_mean = totals[:-1], totals[-1] / root
    if standardization.bias is not None:
        mean = root * (executor.backend.to_host(vectors) @ standardization.bias) + residual_mean
        measured = add_outer_product(add_outer_product(measured, residual_mean, -1), mean)
    # The entries off the diagonal rotate the components, and show how far the others might.
    difference = np.abs(measured - np.diag(values)) / np.sqrt(values * values[:, None])
    errors += 2 * difference.max(axis=0) * values
    all_errors = spectrum.errors.copy()
    all_errors[checked] = errors
    return replace(spectrum, errors=all_errors) if (errors <= allowed).all() else None


def _get_relative_errors(stats: Statistics) -> np.ndarray:
    return np.divide(stats.noise, stats.squares, out=np.zeros(len(stats.noise)), where=stats.squares > 0)
