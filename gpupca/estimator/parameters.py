"""Validation of the parameters that `Options` does not check. scikit-learn's own costs as much as a small fit."""

from __future__ import annotations

import numbers
from typing import Any

from gpupca.errors import InputError
from gpupca.options import Validator, format_value, make_choice_validator


def make_minimum_validator(minimum: int, *choices: Any, kind: Any = numbers.Integral) -> Validator:
    """For a number of `kind` from `minimum` up, or one of `choices`."""

    def validate_minimum(name: str, value: Any) -> Any:
        is_number = isinstance(value, kind) and value >= minimum
        if not is_number and not (isinstance(value, str | None) and value in choices):
            expected = [f"{'an integer' if kind is numbers.Integral else 'a number'} from {minimum} up"]
            listed = " or ".join([*expected, *map(repr, choices)])
            raise InputError(f"{name}={format_value(value)} is not valid; use {listed}.")
        return value

    return validate_minimum


VALIDATORS: dict[str, Validator] = {
    "algorithm": make_choice_validator("arpack", "randomized"),
    "batch_size": make_minimum_validator(1, None),
    "copy": make_choice_validator(True, False),
    "iterated_power": make_minimum_validator(0, "auto"),
    "n_iter": make_minimum_validator(0),
    "n_oversamples": make_minimum_validator(1),
    "power_iteration_normalizer": make_choice_validator("auto", "QR", "LU", "none"),
    "svd_solver": make_choice_validator("auto", "full", "covariance_eigh", "arpack", "randomized"),
    "tol": make_minimum_validator(0, kind=numbers.Real),
}
