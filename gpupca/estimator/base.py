"""What the estimators share: scikit-learn's names and conventions over a `Model`."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted, validate_data

from gpupca import fitting
from gpupca.errors import InputError
from gpupca.estimator.descriptors import FittedAttribute, cast_to_fitted_dtype
from gpupca.estimator.parameters import VALIDATORS
from gpupca.estimator.state import State, get_usable_device
from gpupca.execution import Executor
from gpupca.model import Model, likelihood
from gpupca.options import Options, Validator
from gpupca.planning import plan_fit
from gpupca.sources import ArraySource, Source, open_source
from gpupca.sources.description import preprocess_source
from gpupca.sources.labels import is_default_labels
from gpupca.stats.statistics import Statistics
from gpupca.validation import check_sample_weight

# Kept outside the estimators, which must be copied and pickled.
_LOCKS: WeakKeyDictionary[Decomposition, threading.RLock] = WeakKeyDictionary()


class Decomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A parameter that has the name of an option of `gpupca.fit` is that option."""

    components_ = FittedAttribute(lambda model, _: model.expand_features(model.components))
    singular_values_ = FittedAttribute(lambda model, _: model.singular_values)
    _n_features_out = FittedAttribute(lambda model, _: model.n_components, cast=False)

    _validators: ClassVar[dict[str, Validator]] = VALIDATORS
    _fixed_options: ClassVar[dict[str, Any]] = {}
    _state: State
    device: str | None
    memory: int | str | None
    progress: bool

    @property
    def model_(self) -> Model:
        return self._get_solved_state().get_model()

    def transform(self, X: Any) -> Any:
        """(n, k) scores, in the array library of `X`."""
        whiten = getattr(self, "whiten", False)
        return self._apply_model(
            lambda model, *rest: model.apply_method("transform", *rest, whiten=whiten), X
        )

    def inverse_transform(self, X: Any) -> Any:
        """(n, d) rows from their scores."""
        keywords = {
            "device": get_usable_device(self.device),
            "memory": self.memory,
            "progress": self.progress,
        }
        return self.model_.inverse_transform(X, getattr(self, "whiten", False), **keywords)

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = getattr(self, "missing", "error") != "error"
        tags.input_tags.positive_only = getattr(self, "preprocess", None) in ("log1p", "lognorm")
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A parameter that is newer than the pickle gets its default."""
        super().__setstate__(_get_defaults(cast(type, type(self))) | state)

    def _get_keywords(self) -> dict[str, Any]:
        """The keywords of `gpupca.fit`, once the other parameters are checked."""
        keywords = dict(self._fixed_options)
        for name, default in _get_defaults(cast(type, type(self))).items():
            value = getattr(self, name)
            if value is not default and name in self._validators:
                self._validators[name](name, value)
            if name in Options.__dataclass_fields__:
                keywords[name] = value
        return keywords

    def _fit_state(self, X: Any, sample_weight: Any = None) -> tuple[State, Source | None]:
        """The fit of `X`, and `X` as it was opened."""
        keywords = self._get_keywords()
        if isinstance(X, Statistics):
            model, mask = fitting.fit(X, sample_weight=sample_weight, **keywords), X.feature_mask
            state = State(model.n_features, model.feature_names) if mask is None else State(len(mask), None)
            state.set_model(model)
            return state, None
        options = Options(**keywords)
        source = fitting.open_input(X, options, sample_weight)
        state = make_empty_state(X, source.raw, options.features)
        state.set_model(fitting.execute_plan(source, plan_fit(source, options)))
        return state, source.raw

    def _fit_transform_state(self, X: Any, sample_weight: Any = None) -> tuple[State, Source, Any]:
        """`_fit_state`, and the scores."""
        keywords = self._get_keywords()
        fitting.check_rereadable("fit_transform reads the data twice", X)
        options = Options(**keywords)
        source = fitting.open_input(X, options).raw
        state = make_empty_state(X, source, options.features)
        model, scores = fitting.fit_transform(source, sample_weight=sample_weight, **keywords)
        state.set_model(model)
        return state, source, scores

    def _set_state(self, state: State) -> Self:
        with _get_lock(self):
            previous = vars(self).get("_state")
            self._state, self.n_features_in_ = state, state.n_features
            if state.feature_names is None or not state.has_text_names:
                self.__dict__.pop("feature_names_in_", None)
            elif previous is None or previous.feature_names is not state.feature_names:
                self.feature_names_in_ = np.array(state.feature_names, dtype=object)
        return self

    def _get_solved_state(self) -> State:
        if (state := vars(self).get("_state")) is None:
            check_is_fitted(self)
        assert state is not None
        try:
            state.get_model()
        except InputError as error:
            raise NotFittedError(f"The chunks given to partial_fit so far are not enough. {error}") from error
        return state

    def _open_fitted(self, X: Any, features: str, open_data: Callable[[Any], Source]) -> Source:
        """Data that must have the fitted features. A frame with text labels must also have their order."""
        state, labels = self._state, _get_labels(X) if features == "columns" else None
        has_names = "feature_names_in_" in vars(self)
        # scikit-learn's validation gives the errors and warnings about names that its users expect.
        if has_names and labels is not None and labels != state.feature_names:
            validate_data(self, X, reset=False, skip_check_array=True)
        source = open_data(X)
        if has_names:
            lacks_names = labels is None and source.feature_names is None and isinstance(source, ArraySource)
            if lacks_names and features == "columns":  # `X` may be a list of blocks, which has no shape
                validate_data(self, np.empty((0, state.n_features)), reset=False, skip_check_array=True)
        elif labels is not None and source.feature_names is not None and _are_text(labels):
            validate_data(self, X, reset=False, skip_check_array=True)
        if source.n_features != state.n_features and not (source.feature_names and state.feature_names):
            raise InputError(
                f"X has {source.n_features} features, but {type(self).__name__} is expecting {state.n_features} "
                "features as input; pass the features that were fitted."
            )
        return source

    def _apply_model(self, function: Callable[[Model, Source, Executor], Any], X: Any) -> Any:
        model = self.model_
        source = self._open_fitted(X, model.features, functools.partial(model.open_input, memory=self.memory))
        device = self.device if source.distributed else get_usable_device(self.device)
        executor = model.create_executor(source, device, self.memory, self.progress)
        with executor.backend.open_scope():
            return function(model, source, executor)


class CentredDecomposition(Decomposition):
    """What `PCA` and `IncrementalPCA` share."""

    explained_variance_ = FittedAttribute(lambda model, _: model.explained_variance)
    explained_variance_ratio_ = FittedAttribute(lambda model, _: model.explained_variance_ratio)
    mean_ = FittedAttribute(lambda model, _: model.expand_features(model.mean))
    noise_variance_ = FittedAttribute(lambda model, _: likelihood.compute_noise_variance(model))
    n_components_ = FittedAttribute(lambda model, _: model.n_components, cast=False)

    def get_covariance(self) -> np.ndarray:
        """(d, d) the covariance under probabilistic PCA: the components' plus the noise's."""
        return self._compute_matrix(likelihood.compute_covariance)

    def get_precision(self) -> np.ndarray:
        """(d, d) the inverse of `get_covariance()`, or a generalised inverse if it is singular."""
        return self._compute_matrix(likelihood.compute_precision)

    def _compute_matrix(self, compute: Callable[[Model], np.ndarray]) -> np.ndarray:
        model = self.model_
        return cast_to_fitted_dtype(model, model.expand_features(model.expand_features(compute(model)).T).T)

    def _add_rows(self, X: Any, sample_weight: Any = None, *, allow_wide: bool = False) -> Self:
        options = Options(**self._get_keywords())
        with _get_lock(self):
            if (state := vars(self).get("_state")) is None:
                source = _open_batch(X, options, None)
                state = make_empty_state(X, source, options.features)
            else:
                open_data = functools.partial(_open_batch, options=options, state=state)
                source = self._open_fitted(X, options.features, open_data)
            if sample_weight is not None:
                source = source.attach_weights(check_sample_weight(sample_weight, allow_all_zero=True))
            columns = None if source.feature_mask is None else np.flatnonzero(source.feature_mask)
            source = preprocess_source(source, options.preprocess, columns)
            return self._set_state(state.add_rows(source, options, allow_wide=allow_wide))


def make_empty_state(X: Any, source: Source, features: str) -> State:
    """A state for the features of `source`, which was opened from `X`."""
    names, has_text_names = source.feature_names, False
    if names is not None:
        labels = _get_labels(X) if features == "columns" else None
        has_text_names = not is_default_labels(names) if labels is None else _are_text(labels)
    return State(source.n_features, names, has_text_names, source.column_ranges)


def _open_batch(X: Any, options: Options, state: State | None) -> Source:
    fitted = state and (state.stream or state.model)
    return open_source(
        X,
        features=options.features,
        names=state.feature_names if state else None,
        n_feature_axes=options.n_feature_axes,
        mask=options.mask,
        memory=options.memory,
        fitted_key=state.model.plan.key if state and state.model else None,
        fitted_options=fitted.input_options if fitted else None,
        fitted_feature_count=state.n_features if state else None,
    )


def _get_lock(estimator: Decomposition) -> threading.RLock:
    """Serialises changes of the estimator's state."""
    return _LOCKS.setdefault(estimator, threading.RLock())


def _get_labels(X: Any) -> tuple[Any, ...] | None:
    """A frame's column labels. scikit-learn does not see those of a Dask frame, so it is matched as files are."""
    if not hasattr(type(X), "columns") or hasattr(X, "__dask_graph__"):
        return None
    labels = X.column_names if hasattr(type(X), "column_names") else X.columns
    return tuple(labels.tolist() if hasattr(labels, "tolist") else labels)


def _are_text(labels: tuple[Any, ...]) -> bool:
    return all(issubclass(kind, str) for kind in set(map(type, labels)))


@functools.cache
def _get_defaults(cls: type) -> dict[str, Any]:
    """The default of each parameter of gpupca's own class among the bases of `cls`."""
    own = next(base for base in cls.__mro__ if base.__module__.startswith(f"{__package__}."))
    return {name: parameter.default for name, parameter in inspect.signature(own).parameters.items()}
