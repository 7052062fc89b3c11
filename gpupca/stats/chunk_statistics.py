"""Centre and multiply: one chunk's `Statistics`, with an estimate of their rounding error."""

from __future__ import annotations

import numpy as np

from gpupca.backends import Backend, Centring, is_sparse
from gpupca.backends.base import WORST_ROUNDING
from gpupca.backends.dtypes import FLOAT32, FLOAT64, is_low_precision
from gpupca.errors import InputError
from gpupca.sources import Chunk
from gpupca.stats.inspection import check_finite, find_largest_deviations, get_medians, sample_sorted_columns
from gpupca.stats.numerics import add_outer_product, choose_units, make_centring
from gpupca.stats.observed import Fill, compute_observed_means
from gpupca.stats.statistics import Statistics

# Mean squares outside these ranges have lost terms to underflow, or may overflow when merged.
_SAFE_SQUARES = {FLOAT32: (1e-28, 1e36), FLOAT64: (1e-220, 1e220)}
_SAFE_FLOAT32_RANGE = 1e12
_MAX_RESHIFTS = 3
_MAX_UNSHIFTED_FEATURES = 256  # with more, shifting takes under a tenth of the product's time


def compute_chunk_statistics(
    chunk: Chunk,
    backend: Backend,
    *,
    precision: np.dtype = FLOAT64,
    missing: str = "error",
    diagonal: bool = False,
    fill: Fill | None = None,
) -> Statistics:
    """The chunk's scatter (left on the backend), or only its `diagonal`. `missing="mean"` needs `fill`.

    Raw moments lose a relative eps * (mean / std)², so rows are first shifted by a sample's median. The pass is
    repeated only if that was far from the mean, or if squares overflowed or underflowed.
    """
    data, d = chunk.data, chunk.data.shape[1]
    if not is_low_precision(data.dtype) or (diagonal and is_sparse(data)):  # a sparse sum is sequential
        precision = FLOAT64
    sample_size = 127 if precision == FLOAT32 and not diagonal else 15
    sample = sample_sorted_columns(chunk, max(5, min(sample_size, (1 << 18) // d)), missing)
    shift, offset, unit, absent = get_medians(sample), None, np.ones(d), None
    if data.dtype == precision and d <= _MAX_UNSHIFTED_FEATURES and _is_near_zero(shift, sample):
        shift = np.zeros(d)
    if precision == FLOAT32:  # embeddings can have inactive features, whose squares would underflow
        unit = choose_units(np.fmax(sample[-1] - shift, shift - sample[0]), _SAFE_FLOAT32_RANGE)
    weighted_rows = data.shape[0] if chunk.weights is None else int(np.count_nonzero(chunk.weights))
    if (
        missing == "drop" and weighted_rows and np.isnan(sample[0]).any()
    ):  # a feature may be missing in every row
        absent = compute_observed_means(chunk, backend)[0] == 0
        absent = absent if absent.any() else None
    is_inspected, reshift_count = False, 0
    while True:
        gain = 1 / unit if (is_inspected or precision == FLOAT32) and (unit != 1).any() else None
        if fill is not None:
            centring = make_centring(*fill, precision, gain=gain, missing=missing)
        else:
            centring = Centring(shift, gain, None if offset is None else offset / unit, missing, absent)
        totals = backend.compute_scatter(data, centring, chunk.weights, precision, diagonal=diagonal)
        vectors = [totals.sums, totals.products if diagonal else totals.products.diagonal(), totals.noise]
        sums, raw, error = vectors if backend.xp is np else backend.to_host(backend.xp.stack(vectors))
        count = float(totals.count)
        assert centring.shift is not None
        shift, offset = centring.shift, None if centring.offset is None else centring.offset * unit
        if not is_inspected and not _is_in_range(raw, count or 1, sums, sample, precision):
            if not np.isfinite(raw).all():
                check_finite(chunk, missing)
            if precision == FLOAT32:
                precision, unit = FLOAT64, np.ones(d)
                continue
            is_inspected = True
            if not is_low_precision(data.dtype):  # smaller types cannot leave float64's range
                unit = choose_units(find_largest_deviations(chunk, shift))
                if (unit != 1).any():
                    continue
        if not np.isfinite(raw).all():
            raise InputError("The weighted sums of squares overflow float64; scale sample_weight down.")
        correction = sums / np.sqrt(count or 1)
        squares = np.maximum(raw - correction**2, 0)
        mean = sums / (count or 1) * unit
        if offset is not None:
            mean += offset
        is_far = raw > 64 * squares
        if fill is not None or reshift_count == _MAX_RESHIFTS or not is_far.any():
            break
        reshift_count += 1
        moved = np.where(is_far, (shift + mean).astype(precision), shift)
        # Floats lie on the grid of possible shifts. Integers beyond 2^53 do not, and need the remainder too.
        is_off_grid = data.dtype.kind in "iu" and np.abs(moved).max() > 2.0**52
        shift, offset = moved, (shift - moved) + mean if is_off_grid else None
    is_float32 = totals.eps > 1e-10  # a backend may do better than it was asked to
    if is_float32 and not diagonal:
        is_plain = chunk.weights is None and fill is None
        error = error + totals.eps * raw * _estimate_bias(
            (sample - shift) / unit, raw / (count or 1), is_plain
        )
    row_count = int(totals.rows)
    return Statistics(
        count=count,
        rows=row_count,
        shift=shift,
        mean=mean,
        unit=unit,
        squares=squares,
        noise=np.maximum(error, backend.get_sum_rounding(d) * raw),
        dtype=data.dtype,
        scatter=None if diagonal else add_outer_product(totals.products, correction, -1),
        feature_names=None if chunk.names is None else tuple(chunk.names),
        missing=missing,
        dropped=weighted_rows - row_count,
        absent_features=absent,
        precision="float32" if is_float32 else "float64",
    )


def _is_near_zero(median: np.ndarray, sample: np.ndarray) -> bool:
    """Whether BLAS may read the data in place: left unshifted, its rounding error grows by a half at most."""
    sixth = len(sample) // 6
    ratio = median / (sample[-1 - sixth] - sample[sixth] + np.float64(1e-300))  # about 2 standard deviations
    ratio *= ratio
    return bool(ratio.max() <= 1 and ratio.sum() <= len(ratio) / 8)


def _is_in_range(
    squares: np.ndarray, count: float, sums: np.ndarray, sample: np.ndarray, dtype: np.dtype
) -> bool:
    """Whether each mean square is safe, or is 0 in a column with no sign of variation while others vary."""
    low, high = _SAFE_SQUARES[dtype]
    if squares.min() / count > low and squares.max() / count < high:
        return True
    is_safe = (squares / count > low) & (squares / count < high)
    varies = (squares != 0) | (sums != 0) | (sample[0] < sample[-1])
    return bool(squares.any() and (is_safe | ~varies).all())


def _estimate_bias(deviations: np.ndarray, mean_squares: np.ndarray, is_plain: bool) -> np.ndarray:
    """(d,) how many eps a column's float32 sums may be biased by, judged from its sorted sample.

    Roundings cancel for smooth data. They add up where the same few values repeat, unless those are unweighted
    (`is_plain`) small integers, whose sums are exact; and where rare spikes absorb the terms after them.
    """
    if not np.isfinite(deviations[[0, -1]]).all():
        deviations = np.nan_to_num(deviations)
    nonzero = deviations != 0
    repeats = ((deviations[1:] == deviations[:-1]) & nonzero[1:]).sum(axis=0) / nonzero.sum(axis=0).clip(1)
    if is_plain and repeats.any():
        repeated = deviations[:, repeats > 0]
        repeats[repeats > 0] *= ~((repeated == np.rint(repeated)) & (np.abs(repeated) <= 200)).all(axis=0)
    typical = np.einsum("ij,ij->j", deviations, deviations) / len(deviations)
    return 2 * WORST_ROUNDING * np.where((typical > 0) & (mean_squares > 100 * typical), 1, repeats**2)
