"""`Statistics`: all that PCA needs to know of some rows, and the one law that merges them."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import CPU, Array, Backend, Centring, get_array_backend
from gpupca.backends.dtypes import EPS, get_tolerance
from gpupca.errors import InputError
from gpupca.sources.base import match_names
from gpupca.sources.conversion import get_common_dtype
from gpupca.sources.description import InputDescription, check_same_input
from gpupca.sources.labels import matches_by_name
from gpupca.stats import imputation
from gpupca.stats.numerics import (
    add_outer_product,
    choose_units,
    compute_square_root,
    make_centring,
    rescale_matrix,
    select_submatrix,
)
from gpupca.stats.storage import VECTOR_FIELDS, get_members, read_fields, save_statistics


@dataclass(frozen=True, eq=False, repr=False)
class Statistics(InputDescription):
    """A count, a mean and the scatter about it. `merge` gives the statistics of the union of the rows.

    Second moments are measured in `unit`, so that data of any magnitude can be squared. They are held as
    `scatter`, or as `factor` where a float64 scatter would not meet the accuracy contract. That matrix stays on
    the device that computed it, and the vectors are on the host.
    """

    count: float  # sum of the weights
    rows: int  # rows with a positive weight
    shift: np.ndarray  # (w,) a value near the data
    mean: np.ndarray  # (w,) the mean minus the shift
    unit: np.ndarray  # (w,) powers of two: 1 unless the values are extreme
    squares: np.ndarray  # (w,) the scatter's diagonal; exactly 0 for a constant column
    noise: (
        np.ndarray
    )  # (w,) the rounding error of the scatter's entry (i, j) is about sqrt(noise[i] * noise[j])
    dtype: np.dtype  # of the stored data, which sets the contract
    scatter: Array = None  # (w, w) sum of the centred rows' outer products
    factor: Array = None  # (m, w) with m <= w and factorᵀ factor = scatter
    indicators: bool = False  # w = 2d rather than d: the second half marks filled cells, see imputation.py
    feature_names: tuple[str, ...] | None = None
    missing: str = "error"
    dropped: int = 0  # rows left out for a missing value
    source_key: str | None = None  # the layer, sheet or dataset that was requested of the files
    absent_features: np.ndarray | None = None  # (d,) bool: missing in every row, so they dropped none
    precision: str = "float64"  # of the products

    @property
    def n_samples(self) -> int | float:
        return int(self.count) if float(self.count).is_integer() else self.count

    @property
    def n_features(self) -> int:
        return len(self.shift) // (1 + self.indicators)

    @property
    def backend(self) -> Backend:
        """Where the scatter or the factor is."""
        return get_array_backend(self.factor if self.scatter is None else self.scatter)

    def __repr__(self) -> str:
        return (
            f"Statistics(n_samples={self.n_samples}, n_features={self.n_features}, dtype={self.dtype.name})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.move_to(CPU))

    def merge(self, other: Statistics) -> Statistics:
        """The statistics of both sets of rows, within the accuracy contract. Features are matched by name."""
        a, b = _drop_rows_with_missing_features(self, self._match_features(other))
        if not a.rows or not b.rows:
            return add_statistics(a, b)
        backend = b.backend if a.backend is CPU else a.backend
        with backend.open_scope(), backend.limit_blas_threads(a.n_features**3):
            a, b = a.move_to(backend), b.move_to(backend)
            if a.indicators or b.indicators:
                a, b = (imputation.add_indicator_columns(part.to_factor()) for part in (a, b))
                delta, unit = _compare_means(a, b)
                return add_statistics(*imputation.refill_missing(a.to_unit(unit), b.to_unit(unit), delta))
            if a.factor is None or b.factor is None or len(a.factor) + len(b.factor) >= len(a.shift):
                union = add_statistics(a.to_scatter(), b.to_scatter())
                if _inherits_accuracy(union, a, b) or union.is_sufficient():
                    return union
            return add_statistics(a.to_factor(), b.to_factor())

    def _match_features(self, other: Statistics) -> Statistics:
        if not isinstance(other, Statistics):
            raise InputError(f"Cannot merge a {type(other).__name__}; pass it to gpupca.accumulate first.")
        check_same_input(self, other)
        if (
            self.feature_names
            and other.feature_names
            and matches_by_name(other.feature_names, self.feature_names)
        ):
            order = match_names(other.feature_names, self.feature_names, "The second set of statistics")
            if other.n_features == self.n_features and other.feature_names != self.feature_names:
                other = other.select_columns(
                    np.array(order + [j + len(order) for j in order] * other.indicators)
                )
        elif not np.array_equal(self.feature_mask, other.feature_mask):
            raise InputError(
                "Cannot merge statistics with different masks; accumulate both with the same mask."
            )
        if other.n_features != self.n_features:
            raise InputError(
                f"Cannot merge statistics of {self.n_features} and {other.n_features} features; "
                "accumulate both from the same columns."
            )
        if {self.missing, other.missing} == {"mean", "drop"}:
            raise InputError('Cannot merge missing="mean" with missing="drop"; accumulate both the same way.')
        return other

    def is_sufficient(self) -> bool:
        """Whether rounding in the scatter is within the contract in every direction, whatever the scaling."""
        active_count = np.count_nonzero(self.squares)
        if np.count_nonzero(self.noise) > active_count or self.rows <= active_count:
            return False
        backend, margin = self.backend, self.scatter.copy()
        diagonal = np.where(self.squares > 0, self.squares - 2 * self.noise / get_tolerance(self.dtype), 1)
        backend.xp.fill_diagonal(margin, backend.asarray(diagonal))
        try:
            backend.xp.linalg.cholesky(margin)
        except np.linalg.LinAlgError:
            return False
        return True

    def make_centring(self, dtype: np.dtype, gain: np.ndarray, *, far: np.ndarray | bool = True) -> Centring:
        """For a further pass over the same rows."""
        return make_centring(
            self.shift,
            self.mean,
            dtype,
            far=far,
            gain=gain,
            missing=self.missing,
            absent=self.absent_features,
        )

    def to_scatter(self) -> Statistics:
        if self.factor is None:
            return self
        error = self.noise + CPU.get_sum_rounding(len(self.shift)) * self.squares
        return replace(self, scatter=self.factor.T @ self.factor, factor=None, noise=error)

    def to_factor(self) -> Statistics:
        if self.scatter is None:
            return self
        return replace(self, scatter=None, factor=compute_square_root(self.scatter))

    def move_to(self, backend: Backend) -> Statistics:
        if self.scatter is not None:
            scatter = backend.asarray(self.scatter)
            return self if scatter is self.scatter else replace(self, scatter=scatter)
        return self if self.factor is None else replace(self, factor=backend.asarray(self.factor))

    def select_columns(self, indices: np.ndarray) -> Statistics:
        absent = self.absent_features
        return replace(
            self,
            scatter=None if self.scatter is None else select_submatrix(self.scatter, indices),
            factor=None if self.factor is None else self.factor[:, self.backend.asarray(indices)],
            absent_features=None if absent is None else absent[indices],
            **{name: getattr(self, name)[indices] for name in VECTOR_FIELDS},
        )

    def to_unit(self, unit: np.ndarray) -> Statistics:
        if (unit == self.unit).all():
            return self
        ratio = np.where((self.squares > 0) | (self.noise > 0), self.unit / unit, 1.0)
        return replace(
            self,
            unit=unit,
            squares=self.squares * ratio * ratio,
            noise=self.noise * ratio * ratio,
            scatter=None if self.scatter is None else rescale_matrix(self.scatter, ratio),
            factor=None if self.factor is None else self.factor * self.backend.asarray(ratio),
        )

    def remove_indicators(self) -> Statistics:
        """The statistics of the filled data alone."""
        if not self.indicators:
            return self
        absent = imputation.count_observed(self) == 0
        filled = self.select_columns(np.arange(self.n_features))
        return replace(filled, indicators=False, absent_features=absent if absent.any() else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned `.npz`, which `gpupca.load` reads."""
        save_statistics(vars(self.move_to(CPU)), path)

    def to_members(self) -> dict[str, Any]:
        """The fields as values that `np.savez` stores without pickle."""
        return get_members(vars(self.move_to(CPU)))

    @staticmethod
    def from_members(members: dict[str, np.ndarray]) -> Statistics:
        return Statistics(**read_fields(members))


def _inherits_accuracy(union: Statistics, a: Statistics, b: Statistics) -> bool:
    """Merged statistics are scatters only where that is enough, and so is a sum that adds little rounding error."""
    alike = a.factor is None and b.factor is None and a.dtype == b.dtype
    alike = alike and bool((a.unit == union.unit).all() and (b.unit == union.unit).all())
    return alike and bool((union.noise <= 1.0001 * (a.noise + b.noise)).all())


def _get_union_dtype(a: np.dtype, b: np.dtype) -> np.dtype:
    """No value is converted in a merge, so integers stay exact even where no integer type holds them all."""
    dtype = get_common_dtype(a, b)
    return np.dtype(np.int64) if a.kind in "iu" and b.kind in "iu" and dtype.kind == "f" else dtype


def _compare_means(a: Statistics, b: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """The mean of `b` minus that of `a`, and a unit that suits their union."""
    delta = (b.shift - a.shift) + (b.mean - a.mean)
    if not np.isfinite(delta).all():
        raise InputError(
            f"Feature {np.argmin(np.isfinite(delta))} spans more than float64 holds; scale it down."
        )
    spread = np.maximum(*(part.unit * np.sqrt(part.squares / part.count) for part in (a, b)))
    return delta, choose_units(np.maximum(spread, np.abs(delta)))


def _drop_rows_with_missing_features(a: Statistics, b: Statistics) -> tuple[Statistics, Statistics]:
    """A feature that is missing in every row of one part drops those rows if the other part observes it."""
    parts = [part for part in (a, b) if part.rows or part.dropped]
    if all(part.absent_features is None for part in parts):
        return a, b
    masks = [np.zeros(a.n_features, bool) if p.absent_features is None else p.absent_features for p in parts]
    absent = np.logical_and.reduce(masks)

    def restrict_part(part: Statistics) -> Statistics:
        if part.absent_features is not None and (part.absent_features != absent).any():
            part = replace(part, count=0.0, rows=0, dropped=part.dropped + part.rows)
        return replace(part, absent_features=absent if absent.any() else None)

    return restrict_part(a), restrict_part(b)


def add_statistics(a: Statistics, b: Statistics) -> Statistics:
    """The merge law of Chan, Golub and LeVeque, for two scatters, two factors or two diagonals.

    Unlike `Statistics.merge` it never checks that a scatter is enough, so it is for data that can be read again.
    """
    a, b = _drop_rows_with_missing_features(a, b)
    metadata: dict[str, Any] = {
        "dropped": a.dropped + b.dropped,
        "feature_names": a.feature_names or b.feature_names,
        "source_key": a.source_key or b.source_key,
        "missing": b.missing if a.missing == "error" else a.missing,
        "input_options": a.input_options if a.input_options == b.input_options else None,
    }
    if not a.rows or not b.rows:
        return replace(a if a.rows else b, **metadata)
    backend = b.backend
    a = a.move_to(backend)  # a total that was read from a checkpoint is on the host
    if b.count > a.count:  # keep the shift that is near most of the data
        a, b = b, a
    delta, unit = _compare_means(a, b)
    a, b, count = a.to_unit(unit), b.to_unit(unit), a.count + b.count
    between = delta / unit * np.sqrt(a.count * (b.count / count))
    squares, error = a.squares + b.squares + between**2, a.noise + b.noise
    scatter = factor = None
    if a.factor is not None and b.factor is not None:
        factor = backend.xp.concatenate([a.factor, b.factor, backend.asarray(between[None])])
        factor = backend.xp.linalg.qr(factor, mode="r") if len(factor) > len(delta) else factor
    elif a.scatter is not None:
        scatter = add_outer_product(a.scatter, between)
        scatter += b.scatter
        error = np.hypot(error + 4 * EPS * between**2, EPS * squares)
    return replace(
        a,
        count=count,
        rows=a.rows + b.rows,
        mean=a.mean + delta * (b.count / count),
        squares=squares,
        noise=error,
        dtype=_get_union_dtype(a.dtype, b.dtype),
        scatter=scatter,
        factor=factor,
        precision="float32" if a.precision == "float32" else b.precision,
        **metadata,
    )
