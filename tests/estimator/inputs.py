"""Data and comparisons that the estimator's tests share."""

import numpy as np

from tests.hard_inputs import make_sparse
from tests.reference import to_numpy

S = make_sparse()
ATTRIBUTES = (
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
    "n_components_",
    "n_samples_",
    "n_features_in_",
)


def take_snapshot(pca, X):
    """The bytes of every attribute, and of the scores of `X`."""
    values = [*(getattr(pca, name) for name in ATTRIBUTES), to_numpy(pca.transform(X))]
    return [np.asarray(value).tobytes() for value in values]
