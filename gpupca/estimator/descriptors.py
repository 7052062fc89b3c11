"""Attributes that follow the estimator's state. `hasattr` tells truthfully whether each can be used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gpupca.errors import InputError
from gpupca.estimator.state import State
from gpupca.model import Model
from gpupca.model.resume import describe_discarded_data


class UnavailableError(InputError, AttributeError):
    """The estimator's state does not allow this use of an attribute."""


def cast_to_fitted_dtype(model: Model, values: Any) -> Any:
    """float32 after a fit of float32 or narrower floats, as in scikit-learn, unless that would overflow."""
    values = np.asarray(values)
    is_low_precision = model.plan.dtype in ("float32", "float16", "bfloat16")
    if is_low_precision and np.abs(values).max(initial=0) <= np.finfo(np.float32).max:
        values = values.astype(np.float32)
    return values[()]


class FittedAttribute:
    """Derived from the model and the state on first use. It is read-only, since `transform` would ignore a change."""

    def __init__(self, derive: Callable[[Model, State], Any], *, cast: bool = True) -> None:
        self._derive, self._cast = derive, cast

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        state = estimator._get_solved_state()
        if self._name not in state.attributes:
            value = self._derive(state.model, state)
            value = cast_to_fitted_dtype(state.model, value) if self._cast else value
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
            state.attributes[self._name] = value
        return state.attributes[self._name]

    def __set__(self, estimator: Any, value: Any) -> NoReturn:
        raise UnavailableError(
            f"{self._name} is read-only, since the estimator computes through model_; change a copy, or fit again."
        )


class ResumableMethod:
    """A method that adds rows, which is absent once `fit` has discarded something that it would need."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        state = getattr(estimator, "_state", None)
        if state is not None and state.stream is None and (discarded := describe_discarded_data(state.model)):
            raise UnavailableError(
                f"partial_fit cannot add to this fit, which has discarded {discarded}; "
                "pass every chunk, the first too, to partial_fit of a new or cloned estimator."
            )
        return self._method.__get__(estimator, owner)
