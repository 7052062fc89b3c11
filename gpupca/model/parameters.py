"""What a fit found, and the quantities that follow from it. `Model` adds the methods that take data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import Centring
from gpupca.model.plan import Plan
from gpupca.sources.description import InputDescription
from gpupca.stats.numerics import make_centring


@dataclass(frozen=True, eq=False, repr=False)
class ModelParameters(InputDescription):
    """Pickles of format version 1 give the first 16 fields by position, so new ones go last, with defaults."""

    components: np.ndarray  # (k, d) orthonormal rows, largest variance first
    stretch: np.ndarray  # (k,) standard deviation along each; 0 for a null direction
    explained_variance_ratio: np.ndarray  # (k,)
    error_estimate: np.ndarray  # (k,) estimated relative error of each variance
    residual_stretch: float  # root of the variance that the components leave unexplained
    shift: np.ndarray  # (d,) shift + offset is the data's mean; the sum itself would lose digits
    offset: np.ndarray  # (d,)
    scale: np.ndarray  # (d,) what each centred feature is divided by; ones unless fitted with scale=True
    deviation: np.ndarray  # (d,) each feature's standard deviation, before scaling
    n_samples: int | float  # the sum of the weights, if there were any
    n_dropped: int  # rows left out under missing="drop"
    feature_names: tuple[str, ...] | None
    center: bool
    missing: str
    features: str
    plan: Plan
    whiten_scores: bool = False
    normalize_scores: bool = False
    feature_weight: np.ndarray | None = None  # (d,)
    absent_features: np.ndarray | None = None  # (d,) bool: missing in every fitted row

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def n_components(self) -> int:
        return self.components.shape[0]

    @property
    def n_features(self) -> int:
        return self.components.shape[1]

    @property
    def mean(self) -> np.ndarray:
        """(d,) what is subtracted from each row: zeros if fitted with `center=False`."""
        return self.shift + self.offset if self.center else np.zeros(self.n_features)

    @property
    def feature_gain(self) -> np.ndarray:
        """(d,) what each centred feature is multiplied by: the root of its weight over its scale."""
        return (1 if self.feature_weight is None else np.sqrt(self.feature_weight)) / self.scale

    @property
    def inverse_feature_gain(self) -> np.ndarray:
        """(d,) the reciprocal of `feature_gain`, and 0 for a feature of weight 0."""
        if self.feature_weight is None:
            return self.scale
        roots = np.sqrt(self.feature_weight)
        return np.divide(self.scale, roots, out=np.zeros(self.n_features), where=roots > 0)

    @property
    def rotation(self) -> np.ndarray:
        """(d, k) the components in columns."""
        return self.components.T

    @property
    def explained_variance(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.stretch**2

    @property
    def singular_values(self) -> np.ndarray:
        return self.stretch * np.sqrt(self.n_samples - 1)

    def covariance(self) -> np.ndarray:
        """(d, d) `R L Rᵀ`: the covariance of the scaled data, as far as the kept components explain it."""
        stretched = self.rotation * self.stretch
        return stretched @ stretched.T

    def make_centring(
        self,
        dtype: np.dtype,
        *,
        gain: np.ndarray | None = None,
        far: np.ndarray | bool = True,
        missing: str | None = None,
    ) -> tuple[Centring, np.ndarray | None]:
        """The centring on the data's mean, and the (d,) bias that undoes it under `center=False`.

        Rows are centred even then, so that `missing="mean"` fills in the mean.
        """
        missing, absent = missing or self.missing, self.absent_features
        centring = make_centring(
            self.shift, self.offset, dtype, far=far, gain=gain, missing=missing, absent=absent
        )
        return centring, None if self.center else (self.shift + self.offset) * (1 if gain is None else gain)
