"""Detection of one feature or row that has most of the variance, for the terminal and the report."""

from __future__ import annotations

import numpy as np

from gpupca.diagnostics.components import compute_feature_deviations, get_rank, is_scaled
from gpupca.model import Model

_DOMINANT_FRACTION = 0.8  # of the total variance


def find_dominant_feature(model: Model) -> tuple[int, float] | None:
    """The index and variance fraction of a feature with over 80% of the variance, in an unscaled model.

    With a mask, the index counts only the fitted features, as `model.feature_names` does.
    """
    deviations = compute_feature_deviations(model)
    if model.n_features < 2 or is_scaled(model) or not deviations.any():
        return None
    variances = (deviations / deviations.max()) ** 2
    return _find_dominant(variances / variances.sum())


def find_dominant_row(model: Model, first_scores: np.ndarray, *, whitened: bool) -> tuple[int, float] | None:
    """The index in `first_scores` and the variance fraction of a row with over 80% of the variance.

    `first_scores` holds the PC1 scores of any of the fitted rows, with NaN for dropped rows. PC1 is nearly
    parallel to a dominant row, so that one score gives a close lower bound on its fraction.
    """
    if not get_rank(model):
        return None
    white = np.asarray(first_scores, np.float64) / (1 if whitened else model.stretch[0])
    return _find_dominant(white * white * (model.explained_variance_ratio[0] / (model.n_samples - 1)))


def _find_dominant(fractions: np.ndarray) -> tuple[int, float] | None:
    # The margin keeps rounding from deciding a tie: one of five centred rows can have exactly 80%.
    indices = np.flatnonzero(fractions > _DOMINANT_FRACTION + 1e-4)
    return (int(indices[0]), min(float(fractions[indices[0]]), 1.0)) if len(indices) else None
