"""`gpupca.TruncatedSVD`."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np

from gpupca import fitting
from gpupca.errors import InputError
from gpupca.estimator.base import Decomposition
from gpupca.estimator.descriptors import FittedAttribute
from gpupca.estimator.parameters import VALIDATORS, make_minimum_validator
from gpupca.estimator.state import State
from gpupca.model.score_variance import compute_score_variance
from gpupca.sources import Source


class TruncatedSVD(Decomposition):
    """The SVD of uncentred data, as in latent semantic analysis: an exact drop-in for scikit-learn's class.

    Parameters
    ----------
    n_components : int, default=2
    algorithm, n_iter, n_oversamples, power_iteration_normalizer, random_state, tol
        Accepted as in scikit-learn, and without effect: every fit is exact and repeatable.
    preprocess, normalize_scores, device, solver, memory, progress
        As in `gpupca.fit`.

    Attributes
    ----------
    model_, components_, singular_values_, n_features_in_, feature_names_in_
        As in `gpupca.PCA` with `center=False`.
    explained_variance_ : ndarray of shape (k,)
        The variance, over n, of each component's scores about their mean. It need not be decreasing.
    explained_variance_ratio_ : ndarray of shape (k,)
        That variance as a fraction of the features' total.

    Examples
    --------
    >>> TruncatedSVD(1).fit([[3, 4], [6, 8]]).components_
    array([[0.6, 0.8]])
    """

    explained_variance_ = FittedAttribute(lambda _, state: np.asarray(state.score_variance)[0])
    explained_variance_ratio_ = FittedAttribute(lambda _, state: np.asarray(state.score_variance)[1])

    _validators: ClassVar = VALIDATORS | {"n_components": make_minimum_validator(1)}
    _fixed_options: ClassVar = {"center": False}

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        tol: float = 0.0,
        preprocess: str | None = None,
        normalize_scores: bool = False,
        device: str | None = None,
        solver: str = "auto",
        memory: int | str | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol
        self.preprocess = preprocess
        self.normalize_scores = normalize_scores
        self.device = device
        self.solver = solver
        self.memory = memory
        self.progress = progress

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit `X`, which must be data that can be read twice."""
        fitting.check_rereadable("TruncatedSVD may read the data twice", X)
        return self._complete_state(*self._fit_state(X))

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """`fit`, and the (n, k) scores of `X`."""
        state, source, scores = self._fit_transform_state(X)
        self._complete_state(state, source)
        return scores

    def _complete_state(self, state: State, source: Source | None) -> Self:
        if source is None:
            raise InputError("TruncatedSVD needs rows; fit statistics with gpupca.PCA(center=False).")
        state.score_variance = compute_score_variance(state.get_model(), source, self.device, self.memory)
        return self._set_state(state)
