"""The immutable inputs of a solver."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpupca.errors import BudgetError
from gpupca.execution import Executor
from gpupca.solvers.spectrum import count_for_fraction
from gpupca.sources import Source
from gpupca.stats.observed import Fill
from gpupca.stats.standardization import Standardization
from gpupca.stats.statistics import Statistics
from gpupca.util.sizes import format_bytes


@dataclass(frozen=True, eq=False)
class Request:
    """Which eigenpairs to compute: `count` leading ones, or enough for a `fraction` of the variance, or all."""

    center: bool
    scale: bool
    count: int | None = None
    fraction: float | None = None
    feature_weight: np.ndarray | None = None

    def standardize(self, stats: Statistics) -> Standardization:
        return Standardization(
            stats, center=self.center, scale=self.scale, feature_weight=self.feature_weight
        )

    def count_computed(self, standardization: Standardization) -> int:
        """How many values to compute at most."""
        return standardization.rank if self.count is None else min(max(self.count, 1), standardization.rank)

    def count_kept(self, values: np.ndarray, standardization: Standardization) -> int:
        """How many of the leading `values` the model keeps."""
        return (
            len(values)
            if self.fraction is None
            else count_for_fraction(values, standardization.total, self.fraction)
        )

    def check_memory(self, k: int, required_bytes: int, executor: Executor) -> None:
        """The plan cannot tell how many components a fraction takes, so a solver checks when it knows."""
        if self.fraction is None or required_bytes <= (
            capacity := executor.backend.get_capacity(executor.budget)
        ):
            return
        raise BudgetError(
            f"A variance fraction of {self.fraction:g} takes at least {k} components, which need about "
            f"{format_bytes(required_bytes)}, and {format_bytes(capacity)} is free to use on "
            f"{executor.backend.name}; ask for a smaller fraction or raise memory."
        )


@dataclass(frozen=True, eq=False)
class Problem:
    source: Source
    request: Request
    missing: str = "error"
    fill: Fill | None = None  # under missing="mean"
    absent_features: np.ndarray | None = None  # under missing="mean": those that have no observed value
    pass_limit: int | None = None  # where an iterative solver becomes more expensive than ...
    fallback_solver: str | None = None  # ... this direct one


def estimate_result_bytes(k: int, d: int) -> int:
    """The components, and the copy made in building them."""
    return 16 * k * d
