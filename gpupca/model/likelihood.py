"""A model read as a Gaussian: Tipping and Bishop, "Probabilistic principal component analysis" (1999).

The scaled data has the kept variances along the components, and one noise variance in every other direction.
The covariance, precision and likelihood here are those of the input, before scaling and feature weights.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupca.backends import Array, Backend
from gpupca.backends.centring import Centrer
from gpupca.backends.dtypes import FLOAT64, get_result_dtype
from gpupca.execution import Executor
from gpupca.model.core import Model
from gpupca.sources import Chunk, Source
from gpupca.stats.inspection import check_finite


def _find_modelled_features(model: Model) -> np.ndarray:
    """(d,) bool: all but those that have no weight or no observed value."""
    has_weight = model.feature_gain > 0
    return has_weight if model.absent_features is None else has_weight & ~model.absent_features


def _compute_noise_stretch(model: Model) -> float:
    """The root of the mean variance over the min(n, d) - k directions that were left out; 0 if there are none."""
    row_count = max(model.plan.n_samples or 0, int(model.n_samples))
    omitted_count = min(row_count, int(_find_modelled_features(model).sum())) - model.n_components
    return model.residual_stretch / math.sqrt(omitted_count) if omitted_count > 0 else 0.0


def compute_noise_variance(model: Model) -> float:
    noise = _compute_noise_stretch(model)
    return noise * noise


def _compute_stretches(model: Model) -> tuple[np.ndarray, float]:
    """The Gaussian's standard deviations: (k,) along the components, and across them."""
    noise = _compute_noise_stretch(model)
    return np.maximum(model.stretch, noise), noise


def _compute_reciprocals(model: Model) -> tuple[np.ndarray, float]:
    component_values, noise_value = _compute_stretches(model)
    return np.divide(
        1, component_values, out=np.zeros_like(component_values), where=component_values > 0
    ), 1 / noise_value if noise_value else 0.0


def _build_matrix(
    model: Model, component_values: np.ndarray, noise_value: float, factors: np.ndarray
) -> np.ndarray:
    """(d, d) with the squares of the given values as eigenvalues, times `factors` on both sides."""
    matrix = (
        model.rotation * (component_values * component_values - noise_value * noise_value)
    ) @ model.components
    matrix[np.diag_indices(model.n_features)] += noise_value * noise_value
    factors = factors * _find_modelled_features(model)
    return matrix * factors[:, None] * factors


def compute_covariance(model: Model) -> np.ndarray:
    return _build_matrix(model, *_compute_stretches(model), model.inverse_feature_gain)


def compute_precision(model: Model) -> np.ndarray:
    """The inverse of the covariance, or a generalised inverse where that is singular."""
    return _build_matrix(model, *_compute_reciprocals(model), model.feature_gain)


def _compute_max_log_density(model: Model) -> float:
    """The log-density at the mean. A singular Gaussian has no density, and must never win a comparison."""
    (component_values, noise_value), gain = (
        _compute_stretches(model),
        model.feature_gain[_find_modelled_features(model)],
    )
    stretches = np.r_[component_values, np.full(model.n_features, noise_value)][: len(gain)]
    if not stretches.all():
        return -math.inf
    return float(np.log(gain).sum() - np.log(stretches).sum() - len(gain) / 2 * math.log(2 * math.pi))


def _compute_log_densities(chunk: Chunk, backend: Backend, *, model: Model, dtype: np.dtype) -> Array:
    """(rows, 1), and NaN for dropped rows. Residuals are formed explicitly, since |x|² - |scores|² cancels."""
    xp, peak = backend.xp, _compute_max_log_density(model)
    centring, bias = model.make_centring(FLOAT64, gain=model.feature_gain * _find_modelled_features(model))
    bias = None if bias is None else backend.asarray(bias)
    component_values, noise_value = _compute_reciprocals(model)
    components, component_values = (
        backend.asarray(np.ascontiguousarray(model.components)),
        backend.asarray(component_values),
    )

    def score_blocks(pairs: Iterator[tuple[Array, Array]]) -> Array:
        centrer, checksum = Centrer(backend, centring, FLOAT64), 0.0
        for block, out in pairs:
            rows, weights = centrer.centre_block(block)
            rows = rows if bias is None else rows + bias
            scores = rows @ components.T
            residual = (rows - scores @ components) * noise_value
            distance = backend.sum_row_squares(scores * component_values) + backend.sum_row_squares(residual)
            checksum += distance.sum()
            values = peak - distance / 2
            out[:, 0] = values if weights is None else xp.where(weights > 0, values, np.nan)
        return checksum

    block_rows = backend.choose_block_rows(chunk.data, FLOAT64)
    out, checksums = backend.map_rows(chunk.data, block_rows, 1, dtype, score_blocks)
    if not math.isfinite(float(sum(checksums))):
        check_finite(chunk, model.missing)
    return out


def compute_log_likelihoods(model: Model, source: Source, executor: Executor) -> Any:
    """The log-density of each sample, in the source's array library."""
    dtype = get_result_dtype(source.dtype)
    step = functools.partial(_compute_log_densities, model=model, dtype=dtype)
    values = executor.map_blocks(model.preprocess_input(source), step, 1, dtype, "scoring")[:, 0]
    return source.restore_result(values.reshape(source.sample_shape) if source.sample_shape else values)


def _sum_log_densities(chunk: Chunk, backend: Backend, *, model: Model) -> np.ndarray:
    values = backend.to_host(_compute_log_densities(chunk, backend, model=model, dtype=FLOAT64))
    kept = values[~np.isnan(values)]
    return np.array([kept.sum(), len(kept)])


def compute_mean_log_likelihood(model: Model, source: Source, executor: Executor) -> float:
    """Over the rows that `missing` keeps."""
    step = functools.partial(_sum_log_densities, model=model)
    total, count = executor.reduce_blocks(model.preprocess_input(source), step, operator.add)
    return float(total / count)
