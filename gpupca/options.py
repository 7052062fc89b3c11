"""The options of a fit. One declaration gives each its default, validation, storage and checkpoint key."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from gpupca.backends import get_array_backend
from gpupca.errors import InputError, InputTypeError
from gpupca.sources.array import as_array
from gpupca.stats.storage import PREPROCESS_METHODS

INTEGER_TYPES, _FLOAT_TYPES = (int, np.integer), (float, np.floating)
_MAX_WEIGHT = 1e100  # solvers square sums of weighted squares

type Validator = Callable[[str, Any], Any]
"""Takes an option's name and value, and returns the value to use."""


def format_value(value: Any) -> str:
    """For error messages, which must stay short whatever was passed."""
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"<{type(value).__name__}>"


def make_choice_validator(*choices: Any) -> Validator:
    def validate_choice(name: str, value: Any) -> Any:
        if not (value is None or isinstance(value, str | int | np.generic)) or value not in choices:
            listed = ", ".join(map(repr, choices))
            raise InputError(f"{name}={format_value(value)} is not known; use one of {listed}.")
        return choices[choices.index(value)]

    return validate_choice


def _validate_component_count(name: str, value: Any) -> Any:
    if isinstance(value, INTEGER_TYPES) and not isinstance(value, bool) and value >= 0:
        return value
    if (isinstance(value, _FLOAT_TYPES) and 0 < value < 1) or (isinstance(value, str) and value == "mle"):
        return value
    raise InputError(
        f"{name}={format_value(value)} is not valid; give an integer, a fraction of the variance between 0 and "
        '1, "mle", or None for all.'
    )


def _validate_axis_count(name: str, value: Any) -> int:
    if isinstance(value, INTEGER_TYPES) and not isinstance(value, bool) and value >= 1:
        return int(value)
    raise InputError(f"{name}={format_value(value)} is not valid; give the number of trailing feature axes.")


def validate_weights(name: str, value: Any, position: str = "index") -> np.ndarray:
    """On the host, without a copy."""
    weights = as_array(value)
    weights = get_array_backend(weights).to_host(weights)
    if hasattr(weights, "mask"):
        weights = weights.astype(np.float64).filled(np.nan)
    if weights.size and not 0 <= float(weights.min()) <= float(weights.max()) <= _MAX_WEIGHT:
        flat = weights.astype(np.float64).ravel()
        index = int(((flat >= 0) & (flat <= _MAX_WEIGHT)).argmin())
        raise InputError(
            f"{name} is {flat[index]} at {position} {index}; weights must be finite and not negative, and at most "
            f"{_MAX_WEIGHT:g}."
        )
    return weights


def _validate_feature_weight(name: str, value: Any) -> Any:
    """A pandas series stays one, so that its labels can be matched to the features."""
    weights = validate_weights(name, value)
    return value if hasattr(value, "iloc") and weights.ndim == 1 else weights


def _declare(
    default: Any,
    validate: Validator | None = None,
    *,
    key: bool = False,
    stored_as: str | None = None,
    reads: bool = False,
) -> Any:
    """`key`: it decides the fitted components, so a checkpoint's key holds it. `stored_as`: the field of `Model`
    that repeats it. `reads`: it concerns reading the rows, so `accumulate` takes it too."""
    return field(
        default=default, metadata={"validate": validate, "key": key, "stored_as": stored_as, "reads": reads}
    )


_validate_flag = make_choice_validator(True, False)


@dataclass(frozen=True, eq=False)
class Options:
    """The keywords of `gpupca.fit`, apart from the data and its weights."""

    n_components: int | float | str | None = _declare(None, _validate_component_count, key=True)
    center: bool = _declare(True, _validate_flag, key=True, stored_as="center")
    scale: bool = _declare(False, _validate_flag, key=True)
    missing: str = _declare("error", make_choice_validator("error", "mean", "drop"), key=True, reads=True)
    features: str = _declare(
        "columns", make_choice_validator("columns", "rows"), stored_as="features", reads=True
    )
    device: str | None = _declare(None, reads=True)
    solver: str = _declare("auto", make_choice_validator("auto", "covariance", "gram", "krylov"))
    memory: int | str | None = _declare(None, reads=True)
    progress: bool = _declare(False, reads=True)
    whiten: bool = _declare(False, _validate_flag, stored_as="whiten_scores")
    normalize_scores: bool = _declare(False, _validate_flag, stored_as="normalize_scores")
    preprocess: str | None = _declare(
        None, make_choice_validator(None, *PREPROCESS_METHODS), key=True, reads=True
    )
    feature_weight: Any = _declare(None, _validate_feature_weight, key=True)
    n_feature_axes: int | None = _declare(None, _validate_axis_count, key=True, reads=True)
    mask: Any = _declare(None, reads=True)  # a key holds the mask that the source resolves this to

    if TYPE_CHECKING:  # `n_components`, where it is a count or a fraction of the variance

        @property
        def count(self) -> int | None: ...
        @property
        def fraction(self) -> float | None: ...

    def __post_init__(self) -> None:
        for name, default, validate in _VALIDATED:
            if (value := getattr(self, name)) is not default:
                object.__setattr__(self, name, validate(name, value))
        k = self.n_components
        vars(self).update(
            count=int(k) if isinstance(k, INTEGER_TYPES) else None,
            fraction=float(k) if isinstance(k, _FLOAT_TYPES) else None,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @staticmethod
    def from_keywords(function: str, keywords: Mapping[str, Any], *, reads_only: bool = False) -> Options:
        for name in keywords:
            if name not in _DECLARED or (reads_only and not _DECLARED[name].metadata["reads"]):
                hint = "give it to fit, with the statistics" if name in _DECLARED else "see help(gpupca.fit)"
                raise InputTypeError(f"{function}() has no option {name!r}; {hint}.")
        return Options(**keywords)

    def get_model_fields(self) -> dict[str, Any]:
        return {stored_name: getattr(self, name) for name, stored_name in _STORED}

    def get_key_values(self) -> list[Any]:
        """For a checkpoint. The first four are always there; others are named, and only if they are set."""
        declared = [option for option in _DECLARED.values() if option.metadata["key"]]
        later = [
            (o.name, getattr(self, o.name)) for o in declared[4:] if getattr(self, o.name) is not o.default
        ]
        return [*(getattr(self, option.name) for option in declared[:4]), *later]


_DECLARED = {option.name: option for option in fields(Options)}
_VALIDATED = [(o.name, o.default, o.metadata["validate"]) for o in fields(Options) if o.metadata["validate"]]
_STORED = [(o.name, o.metadata["stored_as"]) for o in fields(Options) if o.metadata["stored_as"]]


def show_options[F: Callable[..., Any]](*, reads_only: bool = False) -> Callable[[F], F]:
    """Lists the options in the signature of a function that takes them as `**keywords`, for `help` and editors."""

    def set_signature(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.type
            )
            for name, option in _DECLARED.items()
            if name not in signature.parameters and (option.metadata["reads"] or not reads_only)
        ]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return set_signature
