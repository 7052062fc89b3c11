"""From any solver's spectrum to a `Model`: the choice of k, null directions and signs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.backends import Array, get_array_backend
from gpupca.backends.dtypes import EPS, is_low_precision
from gpupca.errors import InputError, SolverError
from gpupca.model.core import Model
from gpupca.model.mle import choose_likeliest_count
from gpupca.model.plan import Plan
from gpupca.options import Options
from gpupca.solvers.problem import Request
from gpupca.solvers.spectrum import Spectrum
from gpupca.validation import check_component_count

_MIN_ERROR = 4096 * EPS  # what a long float64 sum of a few repeating values can be off by


def build_model(
    spectrum: Spectrum, request: Request, options: Options, plan: Plan, description: dict[str, Any]
) -> Model:
    """Reuses the memory of the spectrum's vectors. `description` has the fields of an `InputDescription`."""
    standardization, values = spectrum.standardization, spectrum.values
    stats, d = standardization.stats, len(standardization.active)
    if not np.isfinite(values).all():
        raise SolverError(
            f'The solver on {plan.device} returned values that are not finite; try device="cpu".'
        )
    if stats.absent_features is not None and stats.absent_features.all():
        raise InputError("Every value of the input is missing, so there is nothing to fit; check the data.")
    k = check_component_count(options.n_components, max(stats.rows, int(stats.count + 1e-9)), d)
    if options.n_components == "mle":
        absent_count = 0 if stats.absent_features is None else int(stats.absent_features.sum())
        real_values = values[: spectrum.count_real(values)]
        k = choose_likeliest_count(
            np.r_[real_values, np.zeros(d - absent_count - len(real_values))], stats.count
        )
    elif request.fraction is not None:
        k = max(1, spectrum.count_real(values[: request.count_kept(values, standardization)]))
    real_count = spectrum.count_real(values[:k])
    components = _download_components(spectrum.vectors, real_count, standardization.active, stats.dtype)
    if real_count < k:
        null_directions = _make_null_directions(components, k - real_count, standardization.active)
        components = np.vstack([components, orient_rows(null_directions, stats.dtype) + 0.0])
    variance, errors = np.zeros(k), np.zeros(k)
    variance[:real_count] = values[:real_count]
    errors[:real_count] = np.maximum(spectrum.errors[:real_count] / values[:real_count], _MIN_ERROR)
    if len(values) >= standardization.rank:  # the rest of the spectrum is more accurate than a difference
        residual = values[k : spectrum.count_real(values)].sum()
    else:
        residual = max(standardization.total - values[:k].sum(), 0.0)
    return Model(
        components=components,
        stretch=np.sqrt(variance / (stats.count - 1)) * standardization.magnitude,
        explained_variance_ratio=variance / (standardization.total or 1),
        error_estimate=errors,
        residual_stretch=float(np.sqrt(residual / (stats.count - 1)) * standardization.magnitude),
        shift=stats.shift,
        offset=stats.mean,
        scale=standardization.scale,
        deviation=standardization.deviation,
        n_samples=stats.n_samples,
        n_dropped=stats.dropped,
        feature_names=stats.feature_names,
        missing=stats.missing if options.missing == "error" else options.missing,
        plan=replace(plan, n_samples=stats.rows, precision=spectrum.precision),
        feature_weight=request.feature_weight,
        absent_features=stats.absent_features,
        **options.get_model_fields(),
        **description,
    )


def _download_components(vectors: Array, count: int, active: np.ndarray, dtype: np.dtype) -> np.ndarray:
    backend = get_array_backend(vectors)
    rows = backend.xp.ascontiguousarray(vectors) if count == len(vectors) else vectors[:count].copy()
    components = backend.to_host(orient_rows(rows, dtype))
    if not active.all():
        components[:, ~active] = 0.0
    return components


def orient_rows(rows: Array, dtype: np.dtype) -> Array:
    """Flip rows in place, on their backend, so that each one's largest entry is positive.

    Near-ties go to the lowest index, so that rounding, which differs between devices and row orders, does not decide.
    """
    if not len(rows):
        return rows
    backend, closeness = get_array_backend(rows), 1 - (1e-5 if is_low_precision(dtype) else 1e-7)
    highest, lowest = backend.to_host(backend.xp.concatenate([rows.max(axis=1), -rows.min(axis=1)])).reshape(
        2, -1
    )
    if not np.isfinite(largest := np.maximum(highest, lowest)).all():
        raise SolverError(
            f'The solver on {backend.name} returned values that are not finite; try device="cpu".'
        )
    signs = np.where(lowest > highest, -1.0, 1.0)
    if len(tied := np.flatnonzero(np.minimum(highest, lowest) >= closeness * largest)):
        tied_rows = backend.to_host(rows[backend.asarray(tied)])
        first = (np.abs(tied_rows) >= closeness * largest[tied, None]).argmax(axis=1)
        signs[tied] = np.where(tied_rows[np.arange(len(tied)), first] < 0, -1.0, 1.0)
    rows *= backend.asarray(signs)[:, None]
    return rows


def _make_null_directions(real: np.ndarray, count: int, active: np.ndarray) -> np.ndarray:
    """Orthonormal rows that depend only on the span of the `real` components, not on the solver."""
    out = np.zeros((count, len(active)))
    constant = np.flatnonzero(~active)[:count]
    varying_count = count - len(constant)
    out[varying_count + np.arange(len(constant)), constant] = 1
    if varying_count:
        known = real[:, active]
        extra = np.random.default_rng(0).standard_normal((varying_count, known.shape[1]))
        for _ in range(2):
            extra = np.linalg.qr((extra - (extra @ known.T) @ known).T)[0].T
        out[:varying_count, active] = extra
    return out
