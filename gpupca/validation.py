"""Checks of options and weights against the data that they apply to."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpupca.errors import InputError
from gpupca.options import INTEGER_TYPES, validate_weights
from gpupca.sources import Source
from gpupca.sources.labels import align_to_features
from gpupca.stats.statistics import Statistics


def check_component_count(n_components: Any, n: int | None, d: int) -> int:
    """The most components that the request can give for n rows (None if unknown) and d features."""
    max_count = d if n is None else min(n, d)
    shape = f"data with {d} features" if n is None else f"data of shape ({n}, {d})"
    if n_components == "mle" and max_count < d:
        raise InputError(
            f"n_components='mle' is only supported if n_samples >= n_features, not for {shape}; "
            "give a count or a fraction instead."
        )
    if not isinstance(n_components, INTEGER_TYPES):
        return max_count
    if int(n_components) > max_count:
        raise InputError(
            f"n_components={n_components} must be between 0 and min(n_samples, n_features)={max_count} for "
            f"{shape}; ask for {max_count} or fewer."
        )
    return int(n_components)


def check_sample_weight(sample_weight: Any, *, allow_all_zero: bool = False) -> np.ndarray:
    """(n,) on the host, in the caller's dtype. Those of one chunk may all be zero."""
    weights = validate_weights("sample_weight", sample_weight, "row")
    if weights.ndim != 1:
        raise InputError(
            f"sample_weight has shape {weights.shape}; give a 1-D array with one weight per row."
        )
    if len(weights) and not (allow_all_zero or weights.max()):
        raise InputError("Every sample_weight is zero; at least two rows need a weight above zero.")
    return weights


def resolve_feature_weight(weights: Any, origin: Statistics | Source, d: int) -> np.ndarray:
    """(d,) float64: the weights of the d fitted features."""
    mask, weights = (
        origin.feature_mask,
        np.asarray(align_to_features(weights, origin.feature_names, "feature_weight")),
    )
    shapes = list(dict.fromkeys([origin.feature_shape or (d,), (d if mask is None else len(mask),), (d,)]))
    if weights.shape not in shapes:
        raise InputError(
            f"feature_weight has shape {weights.shape}; give one weight for each feature, in the shape "
            f"{' or '.join(map(str, shapes))}."
        )
    flat = weights.astype(np.float64).ravel()
    flat = flat if len(flat) == d else flat[mask]
    if not flat.any():
        raise InputError("Every feature_weight is zero; at least one feature needs a weight above zero.")
    return flat
