"""`gpupca.PCA`."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from gpupca.estimator.base import CentredDecomposition
from gpupca.estimator.descriptors import FittedAttribute, ResumableMethod
from gpupca.model import Model, likelihood


def _expand_scale(model: Model) -> Any:
    scale = model.expand_features(model.scale)
    return scale + (scale == 0)


class PCA(CentredDecomposition):
    """Principal component analysis: a drop-in for `sklearn.decomposition.PCA`, on the CPU or a GPU.

    `X` is anything that `gpupca.fit` takes, and is never changed.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        A count, a fraction of the variance in (0, 1) to exceed, Minka's choice, or None for all.
    whiten : bool, default=False
        Scale the scores to variance 1.
    copy, svd_solver, tol, iterated_power, n_oversamples, power_iteration_normalizer, random_state
        Accepted as in scikit-learn, and without effect: every fit is exact and repeatable.
    center, scale, missing, features, device, solver, memory, progress
    preprocess, normalize_scores, feature_weight, n_feature_axes, mask
        As in `gpupca.fit`.

    Attributes
    ----------
    model_ : gpupca.Model
        The fit in float64. The other attributes are derived from it, and are read-only.
    components_ : ndarray of shape (k, d)
        With loadings of 0 for the features that a mask leaves out.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray of shape (k,)
    mean_, scale_ : ndarray of shape (d,)
        What is subtracted from each row, and what the difference is divided by.
    noise_variance_ : float
        The mean of the min(n, d) - k variances that were left out.
    n_components_, n_samples_, n_features_in_ : int
        `n_samples_` is the sum of the weights, if there were any.
    feature_names_in_ : ndarray of shape (d,)
        Only if the features had text labels.

    Examples
    --------
    >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).components_
    array([[0.6, 0.8]])
    """

    scale_ = FittedAttribute(lambda model, _: _expand_scale(model))
    n_samples_ = FittedAttribute(lambda model, _: model.n_samples, cast=False)

    # scikit-learn's PCA takes no weights, so weights that are routed to another step are not for this one.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"sample_weight": False}

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        center: bool = True,
        scale: bool = False,
        missing: str = "error",
        features: str = "columns",
        device: str | None = None,
        solver: str = "auto",
        memory: int | str | None = None,
        progress: bool = False,
        preprocess: str | None = None,
        normalize_scores: bool = False,
        feature_weight: Any = None,
        n_feature_axes: int | None = None,
        mask: Any = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.center = center
        self.scale = scale
        self.missing = missing
        self.features = features
        self.device = device
        self.solver = solver
        self.memory = memory
        self.progress = progress
        self.preprocess = preprocess
        self.normalize_scores = normalize_scores
        self.feature_weight = feature_weight
        self.n_feature_axes = n_feature_axes
        self.mask = mask

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit `X`, and forget any earlier data. A `sample_weight` of 2 means the row twice."""
        return self._set_state(self._fit_state(X, sample_weight)[0])

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, and the (n, k) scores of `X`."""
        state, _, scores = self._fit_transform_state(X, sample_weight)
        self._set_state(state)
        return scores

    @ResumableMethod
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows. Any split and order gives the fit of all rows, which is solved when it is first used."""
        return self._add_rows(X, sample_weight)

    def score_samples(self, X: Any) -> Any:
        """(n,) each sample's log-likelihood under probabilistic PCA; -inf if the covariance is singular."""
        return self._apply_model(likelihood.compute_log_likelihoods, X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`, over the rows that `missing` keeps."""
        return self._apply_model(likelihood.compute_mean_log_likelihood, X)
