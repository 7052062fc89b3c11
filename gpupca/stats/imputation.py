"""`missing="mean"` on rows that are read once.

The statistics cover 2d columns: the data, filled with the means seen so far, and indicators of the filled cells.
A change of the fill is then a linear map of those columns, which a merge applies.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

type FactorStatistics = Any
"""`Statistics` that hold a factor. That class calls this module, so it cannot be named here."""


def count_observed(stats: FactorStatistics) -> np.ndarray:
    """(d,) the weight of each column's observed cells."""
    d = stats.n_features
    fraction = (1 - stats.shift[d:]) - stats.mean[d:]
    return stats.count * np.where((stats.squares[d:] == 0) & (fraction < 0.5), 0.0, fraction)


def add_indicator_columns(stats: FactorStatistics) -> FactorStatistics:
    if stats.indicators:
        return stats
    xp, zeros = stats.backend.xp, np.zeros(stats.n_features)
    vectors = {name: np.r_[getattr(stats, name), zeros] for name in ("shift", "mean", "squares", "noise")}
    factor = xp.concatenate([stats.factor, xp.zeros(stats.factor.shape)], axis=1)
    return replace(stats, unit=np.r_[stats.unit, zeros + 1], factor=factor, indicators=True, **vectors)


def refill_missing(a: FactorStatistics, b: FactorStatistics, delta: np.ndarray) -> list[FactorStatistics]:
    """Both, as if filled with the observed means of the union. They share a unit, and their means differ by `delta`."""
    d = a.n_features
    observed_a, observed_b = count_observed(a), count_observed(b)
    delta = np.where((observed_a > 0) & (observed_b > 0), delta[:d], 0.0)
    observed = np.where(observed_a + observed_b > 0, observed_a + observed_b, 1.0)
    change_a, change_b = delta * (observed_b / observed), -delta * (observed_a / observed)
    shift = np.where(observed_a >= observed_b, a.shift[:d], b.shift[:d])
    mean = np.where(observed_a >= observed_b, a.mean[:d] + change_a, b.mean[:d] + change_b)

    def change_fill(stats: FactorStatistics, change: np.ndarray, observed: np.ndarray) -> FactorStatistics:
        own_mean = mean - change * (observed / stats.count)  # the observed cells keep their values
        backend, change = stats.backend, change / stats.unit[:d]
        factor, error = stats.factor.copy(), stats.noise.copy()
        factor[:, :d] += factor[:, d:] * backend.asarray(change)
        error[:d] = (np.sqrt(error[:d]) + np.abs(change) * np.sqrt(error[d:])) ** 2
        return replace(
            stats,
            shift=np.r_[shift, stats.shift[d:]],
            mean=np.r_[own_mean, stats.mean[d:]],
            factor=factor,
            squares=backend.to_host(backend.sum_column_squares(factor)),
            noise=error,
        )

    return [change_fill(a, change_a, observed_a), change_fill(b, change_b, observed_b)]
