"""The variance of an uncentred model's scores about their mean, which scikit-learn and scanpy report for an SVD."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

import numpy as np

from gpupca.backends import Backend, get_array_backend
from gpupca.backends.dtypes import FLOAT64, get_tolerance
from gpupca.model.core import Model
from gpupca.model.projection import Projection
from gpupca.sources import Chunk, Source


def compute_score_variance(
    model: Model, source: Source, device: str | None, memory: int | str | None
) -> np.ndarray:
    """(2, k) the variance over n, and its fraction of the features' total, for an uncentred model of `source`.

    It is the mean square less the squared mean. Where those cancel beyond the accuracy contract, a pass over
    `source` sums the squares of centred scores instead.
    """
    unit = float(model.stretch.max(initial=0)) or 1.0  # squares may overflow
    correction = 1 - 1 / model.n_samples
    mean_square = (model.stretch / unit) ** 2 * correction
    mean = model.components @ ((model.shift + model.offset) * model.feature_gain / unit)
    variance, error = (mean_square - mean**2).clip(0), model.error_estimate * mean_square
    inaccurate = np.flatnonzero(error > get_tolerance(source.dtype) * variance)
    if len(inaccurate):
        min_stretch = unit * np.sqrt((variance - error).clip(0))  # it decides the projection's precision
        centred = replace(
            model,
            components=model.components[inaccurate],
            stretch=min_stretch[inaccurate],
            center=True,
            normalize_scores=False,
        )
        projection = centred.get_projection("transform", source, whiten=False)
        step = functools.partial(_sum_score_squares, projection=projection, unit=unit)
        executor = centred.create_executor(source, device, memory)
        with executor.backend.open_scope():
            variance[inaccurate] = executor.reduce_blocks(source, step, operator.add) / model.n_samples
    total = ((model.deviation * model.feature_gain / unit) ** 2).sum() * correction
    with np.errstate(over="ignore"):
        return np.array([variance * unit * unit, variance / (total or 1)])


def _sum_score_squares(chunk: Chunk, backend: Backend, *, projection: Projection, unit: float) -> np.ndarray:
    scores = projection(chunk, backend).astype(FLOAT64) / unit
    scores_backend = get_array_backend(scores)
    squares = scores * scores
    if chunk.weights is not None:
        squares *= scores_backend.asarray(chunk.weights)[:, None]
    return scores_backend.to_host(scores_backend.xp.nansum(squares, axis=0))  # dropped rows are NaN
