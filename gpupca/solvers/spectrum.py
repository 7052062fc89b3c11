"""What every solver returns, the null rule, and the error bounds of the accuracy contract."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends import Array, get_array_backend
from gpupca.backends.dtypes import EPS, get_tolerance
from gpupca.stats.numerics import NULL
from gpupca.stats.standardization import Standardization

_MAX_QUANTIZED_FRACTION = (
    1e-6  # of the largest variance: a larger one is real, however coarse the stored values
)


@dataclass(frozen=True)
class Spectrum:
    """Leading eigenpairs of AᵀA, for the matrix A of `standardization`."""

    standardization: Standardization
    values: np.ndarray  # (m,) squared singular values, largest first
    vectors: Array  # (m, d) orthonormal rows, on the backend that computed them
    errors: np.ndarray  # (m,) estimated absolute errors of the values
    precision: str

    def truncate(self, k: int) -> Spectrum:
        return replace(self, values=self.values[:k], vectors=self.vectors[:k], errors=self.errors[:k])

    def count_real(self, values: np.ndarray) -> int:
        """How many leading `values` are not null. Only trailing directions can be null, so none is reordered."""
        first = int(np.count_nonzero(values > _MAX_QUANTIZED_FRACTION * self.values[:1]))
        if first == len(values):
            return first
        floor = compute_weighted_squares(
            self.vectors[first : len(values)], self.standardization.compute_quantization_floor()
        )
        is_real = (values[first:] >= floor) & (values[first:] > NULL**2 * self.values[0])
        return first + int(np.flatnonzero(is_real).max(initial=-1)) + 1

    def find_inaccurate(self) -> np.ndarray:
        """The indices of the values that may miss the contract and are not null for certain."""
        is_accurate = self.errors <= get_allowed_errors(self.values, self.standardization.stats.dtype)
        if is_accurate.all():
            return np.zeros(0, np.intp)
        upper_bounds = np.where(is_accurate, self.values, self.values + self.errors)
        return np.flatnonzero(
            ~is_accurate[: self.count_real(np.maximum.accumulate(upper_bounds[::-1])[::-1])]
        )


def get_allowed_errors(values: np.ndarray, dtype: np.dtype, largest: float = 0.0) -> np.ndarray:
    """The contract's bound on the absolute error of each value. `largest` is given if not among the values."""
    values = np.maximum(values, 0)
    largest = max(largest, values.max(initial=0))
    floor = NULL * np.sqrt(largest * np.maximum(values, NULL**2 * largest))
    return np.maximum(get_tolerance(dtype) * values, floor)


def estimate_eigh_errors(values: np.ndarray) -> np.ndarray:
    """`eigh` is accurate relative to the largest value only."""
    return EPS * (4 * values[:1] + 64 * np.abs(values))


def estimate_svd_errors(values: np.ndarray) -> np.ndarray:
    """An SVD is accurate relative to the largest singular value, which is much better."""
    return 32 * EPS * np.sqrt(values[:1] * values)


def compute_weighted_squares(vectors: Array, weights: Array) -> np.ndarray:
    """(m,) on the host: `vectors² @ weights`.

    That is the first-order effect on each eigenvalue of independent errors of size sqrt(weights[i] * weights[j]).
    """
    backend = get_array_backend(vectors)
    return backend.to_host(backend.sum_column_squares(vectors.T, backend.asarray(weights)))


def count_for_fraction(values: np.ndarray, total: float, fraction: float) -> int:
    """How many leading values it takes to strictly exceed `fraction` of `total`; all of them if that fails."""
    return min(int(np.searchsorted(np.cumsum(values), fraction * total, side="right")) + 1, len(values))
