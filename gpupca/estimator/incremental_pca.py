"""`gpupca.IncrementalPCA`."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from sklearn.utils import metadata_routing
from sklearn.utils.validation import check_is_fitted

from gpupca import fitting
from gpupca.errors import BudgetError
from gpupca.estimator.base import CentredDecomposition, make_empty_state
from gpupca.estimator.descriptors import FittedAttribute, ResumableMethod
from gpupca.estimator.parameters import VALIDATORS, make_minimum_validator
from gpupca.options import Options
from gpupca.planning import plan_fit


class IncrementalPCA(CentredDecomposition):
    """A drop-in for `sklearn.decomposition.IncrementalPCA` whose result is exactly the PCA of all the rows.

    Parameters
    ----------
    n_components : int or None, default=None
        None means min(n, d), for the n rows so far.
    whiten : bool, default=False
        Scale the scores to variance 1.
    copy, batch_size
        Accepted as in scikit-learn, and without effect: `X` is never changed, and `memory` sizes the batches.
    preprocess, normalize_scores, device, memory, progress
        As in `gpupca.fit`.

    Attributes
    ----------
    model_, components_, explained_variance_, explained_variance_ratio_, singular_values_
    mean_, noise_variance_, n_components_, n_features_in_, feature_names_in_
        As in `gpupca.PCA`.
    var_ : ndarray of shape (d,)
        Each feature's variance, over n.
    n_samples_seen_ : int
    batch_size_ : int
        After `fit`: `batch_size`, or 5 d.

    Examples
    --------
    >>> IncrementalPCA(1).partial_fit([[0, 0], [3, 4]]).partial_fit([[6, 8]]).components_
    array([[0.6, 0.8]])
    """

    var_ = FittedAttribute(
        lambda model, _: model.expand_features(model.deviation**2 * (1 - 1 / model.n_samples))
    )

    _validators: ClassVar = VALIDATORS | {"n_components": make_minimum_validator(1, None)}
    __metadata_request__partial_fit: ClassVar = {"check_input": metadata_routing.UNUSED}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
        preprocess: str | None = None,
        normalize_scores: bool = False,
        device: str | None = None,
        memory: int | str | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.batch_size = batch_size
        self.preprocess = preprocess
        self.normalize_scores = normalize_scores
        self.device = device
        self.memory = memory
        self.progress = progress

    @property
    def n_samples_seen_(self) -> int:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._state.row_count

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit `X`, and forget any earlier data. `partial_fit` can add rows if a d x d matrix fits in `memory`."""
        options = Options(**self._get_keywords())
        source = fitting.open_input(X, options)
        state = make_empty_state(X, source.raw, options.features)
        try:
            state = state.add_rows(source, options, allow_wide=True)
        except BudgetError:
            if not source.rereadable:
                raise
            state.set_model(fitting.execute_plan(source, plan_fit(source, options)))
        state.get_model()
        self.batch_size_ = self.batch_size or 5 * state.n_features
        return self._set_state(state)

    @ResumableMethod
    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True) -> Self:
        """Add rows. Any split and order gives the fit of all rows, which is solved when it is first used."""
        return self._add_rows(X, allow_wide=True)
