"""Statistics that need only a model: component counts, and the relation of components to features."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpupca.model import Model

VARIANCE_TARGETS = (0.8, 0.9, 0.95, 0.99)
_DISTANCE_VARIANCE_TARGET = 0.9
_MIN_ROWS_PER_COMPONENT = 5  # with fewer, a component fits single rows, and their T² is not informative
_MIN_ARROW_LENGTH = 0.35  # relative to the longest arrow


class VarianceProfile(NamedTuple):
    """The leading components that have variance, largest first."""

    stretch: np.ndarray  # standard deviations
    fractions: np.ndarray  # of the total variance

    def count_components(self, fraction: float) -> int | None:
        """The k that `n_components=fraction` would keep, or None if these components do not reach it."""
        reached = np.flatnonzero(self.fractions.cumsum() > fraction)
        return int(reached[0]) + 1 if len(reached) else None


def get_rank(model: Model) -> int:
    """The number of kept components that have variance. Null directions come after them."""
    return int(np.count_nonzero(model.stretch))


def get_variance_profile(model: Model) -> VarianceProfile:
    rank = get_rank(model)
    return VarianceProfile(model.stretch[:rank], model.explained_variance_ratio[:rank])


def is_complete(model: Model) -> bool:
    """Whether the unexplained variance is within the estimated error of the explained variance."""
    residual = model.residual_stretch / (model.stretch.max(initial=0) or 1)
    ratios = model.explained_variance_ratio
    return not residual or (
        get_rank(model) > 0 and residual * residual * ratios[0] <= ratios @ model.error_estimate
    )


def has_residual(model: Model, k: int) -> bool:
    """Whether the fitted rows have a reconstruction error with `k` components."""
    return k < get_rank(model) or not is_complete(model)


def choose_distance_components(model: Model) -> int:
    """The default k for T² and the reconstruction error: the rank, or fewer if that leaves no error."""
    rank = get_rank(model)
    if rank < 2 or has_residual(model, rank):
        return rank
    target_count = get_variance_profile(model).count_components(_DISTANCE_VARIANCE_TARGET) or rank
    return min(target_count, max(2, int(model.n_samples) // _MIN_ROWS_PER_COMPONENT), rank - 1)


def compute_feature_deviations(model: Model) -> np.ndarray:
    """(d,) each analysed feature's standard deviation, or its root mean square under `center=False`."""
    uncentred_mean = (model.shift + model.offset) - model.mean  # 0 unless center=False
    mean_term = uncentred_mean * np.sqrt(model.n_samples / (model.n_samples - 1))
    return np.hypot(model.deviation, mean_term) * model.feature_gain


def is_scaled(model: Model) -> bool:
    return bool((model.scale != 1).any())


def has_input_units(model: Model) -> bool:
    """Whether the analysed features are neither scaled nor weighted."""
    return bool((model.feature_gain == 1).all())


def contributions(model: Model, k: int | None = None) -> np.ndarray:
    """(k, d) each feature's fraction of each component: the squared loadings. 0 for a null direction."""
    return model.components[:k] ** 2 * (model.stretch[:k, None] > 0)


def correlations(model: Model, k: int | None = None) -> np.ndarray:
    """(k, d) each score's correlation with each feature (a cosine, if not centred). 0 for a constant."""
    deviations = compute_feature_deviations(model)
    stretched = model.components[:k] * model.stretch[:k, None]
    return np.divide(stretched, deviations, out=np.zeros_like(stretched), where=deviations > 0).clip(-1, 1)


def quality(model: Model, k: int | None = None) -> np.ndarray:
    """(d,) the fraction of each feature's variance that `k` components reproduce."""
    return (correlations(model, k) ** 2).sum(axis=0).clip(max=1)


def find_largest_magnitudes(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest magnitudes, largest first; ties go to the lowest index."""
    return np.argsort(-np.abs(values), kind="stable")[:count]


def select_arrow_features(model: Model, max_count: int = 12) -> np.ndarray:
    """The features to draw as arrows on PC1 and PC2: all up to `max_count`, else the longest per octant."""
    x, y = correlations(model, 2)
    lengths = np.hypot(x, y)
    order = find_largest_magnitudes(lengths, int(np.count_nonzero(lengths)))
    if len(order) <= max_count:
        return order
    order = order[lengths[order] >= _MIN_ARROW_LENGTH * lengths.max()]
    octants = np.rint(np.arctan2(y, x)[order] / (np.pi / 4)) % 8
    return order[np.sort(np.unique(octants, return_index=True)[1])]
