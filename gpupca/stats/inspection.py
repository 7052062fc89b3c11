"""Samples of a chunk, and a closer look for when its totals are not finite or have underflowed."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from gpupca.backends import get_array_backend, is_sparse
from gpupca.backends.dtypes import FLOAT32, FLOAT64
from gpupca.errors import InputError
from gpupca.sources import Chunk

_SUBCHUNK_CELLS = 1 << 20
_SORTING_NETWORK = ((0, 1), (3, 4), (2, 4), (2, 3), (0, 3), (0, 2), (1, 4), (1, 3), (1, 2))  # of five values


def _iter_subchunks(chunk: Chunk) -> Iterator[Chunk]:
    n, stored = chunk.data.shape[0], chunk.data.nnz if is_sparse(chunk.data) else chunk.data.size
    return chunk.split_rows(max(1, n * _SUBCHUNK_CELLS // max(stored, 1)))


def check_finite(chunk: Chunk, missing: str) -> None:
    """Raise an error that names the first infinity, or the first NaN if `missing` is "error"."""
    if chunk.data.dtype.kind in "biu":
        return
    backend = get_array_backend(chunk.data)
    for subchunk in _iter_subchunks(chunk):
        data = backend.to_host(subchunk.data)
        values = data.data if is_sparse(data) else data
        invalid = ~np.isfinite(values) if missing == "error" else np.isinf(values)
        if not invalid.any():
            continue
        index = int(invalid.argmax())
        row, column = divmod(index, data.shape[1])
        if is_sparse(data):
            row, column = int(np.searchsorted(data.indptr, index, side="right")) - 1, int(data.indices[index])
        if np.isnan(values.flat[index]):
            raise InputError(
                f"The input has a missing value (NaN) at {subchunk.describe_cell(row, column)}; fill it in, or set "
                'the option missing to "drop" or "mean".'
            )
        raise InputError(
            f"The input has an infinity at {subchunk.describe_cell(row, column)}; correct or remove it."
        )


def is_all_finite(chunk: Chunk) -> bool:
    """A test on the chunk's own device, which moves no rows."""
    values = chunk.data.data if is_sparse(chunk.data) else chunk.data
    if values.dtype.kind in "biu" or not values.size:
        return True
    xp = get_array_backend(values).xp
    if xp is np and values.size > _SUBCHUNK_CELLS:  # without a temporary array
        return bool(np.isfinite(values.max()) and np.isfinite(values.min()))
    return bool(xp.isfinite(values).all())


def find_largest_deviations(chunk: Chunk, shift: np.ndarray) -> np.ndarray:
    """(d,) the largest distance from `shift` in each column, over the rows that have weight."""
    peak, backend = np.zeros(len(shift)), get_array_backend(chunk.data)
    for subchunk in _iter_subchunks(chunk):
        block = backend.to_host(subchunk.data)
        if subchunk.weights is not None:
            block = block[subchunk.weights > 0]
        if is_sparse(block):
            np.fmax.at(peak, block.indices, np.abs(block.data - shift[block.indices]))
            has_zeros = np.bincount(block.indices, minlength=len(shift)) < block.shape[0]
            largest = np.where(has_zeros, np.abs(shift), 0)
        else:
            largest = np.fmax.reduce(np.abs(block.astype(np.float64) - shift), axis=0, initial=0)
        np.fmax(peak, largest, out=peak)
    if np.isinf(peak).any():
        raise InputError(f"Feature {peak.argmax()} spans more than float64 holds; scale it down.")
    return peak


@functools.lru_cache(8)
def _get_sample_positions(size: int) -> np.ndarray:
    """In [0, 1): one in each stratum, at golden-ratio phases that no period in the data can match."""
    strata = np.arange(size)
    return (strata + (strata * 0.618034 + 0.5) % 1) / size


def sample_rows(chunk: Chunk, size: int) -> np.ndarray:
    """(s, d) float32 or float64 on the host: at most `size` spread-out rows, drawn by weight."""
    n = chunk.data.shape[0]
    if chunk.weights is None:
        rows = (_get_sample_positions(min(size, n)) * n).astype(np.intp)
    else:
        ends = np.cumsum(chunk.weights)
        rows = np.searchsorted(ends, _get_sample_positions(min(size, n)) * ends[-1], side="right").clip(
            max=n - 1
        )
    sample = get_array_backend(chunk.data).take_rows(chunk.data, rows)
    return sample.astype(FLOAT32 if sample.dtype == FLOAT32 else FLOAT64, copy=False)


def sample_sorted_columns(chunk: Chunk, size: int, missing: str) -> np.ndarray:
    """`sample_rows`, with each column sorted and NaN last."""
    sample = sample_rows(chunk, size)
    if missing == "drop":
        is_missing = np.isnan(sample)
        sample[(is_missing & ~is_missing.all(axis=0)).any(axis=1)] = np.nan
    if len(sample) == 5:  # very wide data, where `sort` pays for each column
        for i, j in _SORTING_NETWORK:
            smaller = np.fmin(sample[i], sample[j])
            np.maximum(sample[i], sample[j], out=sample[j])
            sample[i] = smaller
    else:
        sample.sort(axis=0)
    return sample


def get_medians(sample: np.ndarray) -> np.ndarray:
    """(d,) a stored value from the middle of each column, so that a constant column shifts to exactly 0."""
    if math.isfinite(sample[-1] @ sample[0]):  # NaN and infinity sort to the ends
        return sample[len(sample) // 2].astype(FLOAT64)
    middle = sample[(~np.isnan(sample)).sum(axis=0) // 2, np.arange(sample.shape[1])]
    return np.where(np.isfinite(middle), middle.astype(FLOAT64), 0.0)
