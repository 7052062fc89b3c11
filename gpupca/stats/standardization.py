"""What `center`, `scale` and `feature_weight` make of the columns: the matrix whose SVD is computed."""

from __future__ import annotations

import numpy as np

from gpupca.backends import Centring
from gpupca.backends.dtypes import EPS, get_stored_eps
from gpupca.errors import InputError
from gpupca.stats.numerics import choose_units
from gpupca.stats.statistics import Statistics


class Standardization:
    """The analysed matrix is `diag(√w) ((X - mean) * gain + bias)`, which is the user's divided by `magnitude`."""

    def __init__(
        self, stats: Statistics, *, center: bool, scale: bool, feature_weight: np.ndarray | None = None
    ) -> None:
        check_sample_count(stats.count, len(stats.shift), stats.dropped)
        self.stats, ones = stats, np.ones(len(stats.shift))
        self.deviation = size = stats.unit * np.sqrt(stats.squares / (stats.count - 1))
        mean = stats.shift + stats.mean if scale or not center else 0.0
        self.scale = divisor = ones
        if scale:  # a float column that varies by rounding alone is constant, or scaling would amplify that
            size = np.where(size > (4 * EPS * np.abs(mean) if stats.dtype.kind == "f" else 0), size, 0.0)
            self.scale = divisor = np.where(size > 0, size, 1.0)
        if feature_weight is not None:
            divisor = divisor / np.sqrt(feature_weight)
        size = size if center else np.hypot(size, mean)
        size = size if divisor is ones else size / divisor
        self.active = size > 0
        """(d,) the other columns get a loading of exactly 0."""
        largest = size.max()  # within a factor of 1e8, squares are safe in float32 too
        self.magnitude = 1.0 if 1e-8 < largest < 1e8 else float(choose_units(largest, safe=1))
        self.gain = ones
        if divisor is not ones or self.magnitude != 1:
            is_zero = (self.deviation == 0) & (center | (mean == 0))  # needs no gain of 0 to be left out
            self.gain = np.where(self.active, 1 / divisor / self.magnitude, is_zero)
        self.bias = None if center else mean * self.gain
        self.stats_gain = stats.unit * self.gain
        """(d,) the gain of values that are measured in the statistics' units."""
        self.total = float((stats.squares * self.stats_gain) @ self.stats_gain)
        if self.bias is not None:
            self.total += stats.count * float(self.bias @ self.bias)
        self.rank = min(int(np.count_nonzero(self.active)), stats.rows - center)
        """No more directions than this can have variance."""

    def compute_quantization_floor(self) -> np.ndarray:
        """(d,) rounding to the stored dtype can give a direction v a squared singular value of `v² @ floor`."""
        stats = self.stats
        mean = np.where(self.active, (stats.shift + stats.mean) * self.gain, 0.0)
        raw = stats.squares * self.stats_gain * self.stats_gain + stats.count * mean**2
        return (get_stored_eps(stats.dtype) / 2) ** 2 * raw * (1 - 1 / stats.count)

    def scale_rounding_error(self) -> np.ndarray:
        """(d,) `stats.noise` in the units of the analysed matrix."""
        return self.stats.noise * self.stats_gain * self.stats_gain

    def is_float32_safe(self) -> bool:
        """Whether products of the analysed matrix stay far from the ends of float32's range."""
        smallest = self.gain.min(where=self.gain > 0, initial=1)
        return bool(smallest > 1e-8 and self.gain.max() < 1e8 and self.stats.count < 1e15)

    def make_implicit_centring(self, dtype: np.dtype, *, sparse: bool) -> Centring:
        """Correcting a product for the mean loses eps * mean / std, so only far-off columns need a shift."""
        far = np.abs(self.stats.shift + self.stats.mean) > 4 * self.deviation
        return self.stats.make_centring(dtype, self.gain, far=far if sparse else bool(far.any()))


def check_sample_count(
    count: float, feature_count: int, dropped_count: int = 0, *, is_weighted: bool = False
) -> None:
    if count >= 2 - 1e-9:
        return
    if count not in (0, 1) or is_weighted:
        raise InputError(
            f"sample_weight counts rows, so it must add up to at least 2, and it adds up to {count:.15g}; "
            "rescale the weights to add up to the number of rows."
        )
    after = f" after dropping {dropped_count} with missing values" if dropped_count else ""
    raise InputError(
        f"PCA needs at least two rows to have a variance, and got {count:g} sample(s){after}: "
        f"the shape is ({count:g}, {feature_count})."
    )
