"""Chunks of CSR rows from a sparse matrix, in whatever order its entries are stored."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from gpupca.sources.files.matrix import LABEL_BYTES, MatrixShard, RowReader
from gpupca.sources.files.shard import ReadContext, wrap_spill_errors

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # samples, features, values


def get_entries_per_run(context: ReadContext) -> int:
    """Sorting holds each entry several times over."""
    return max(1, min(context.max_bytes // 96, 1 << 22))


def _find_boundaries(
    shard: MatrixShard, indptr: np.ndarray, entry_bytes: int, context: ReadContext
) -> list[int]:
    """Chunks of as many samples as fit, and at least one."""
    row_bytes = 8 + LABEL_BYTES * len(shard.extra_label_types)
    cost = indptr.astype(np.int64) * entry_bytes + np.arange(len(indptr)) * row_bytes
    boundaries = [0]
    while boundaries[-1] < shard.n_rows:
        stop = int(np.searchsorted(cost, cost[boundaries[-1]] + context.max_bytes, "right")) - 1
        boundaries.append(max(stop, boundaries[-1] + 1))
    return boundaries[:-1]


def _check_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """SciPy trusts indices, and would write outside its arrays."""
    if len(indices) and not 0 <= indices.min() <= indices.max() < size:
        raise ValueError(f"it has an index outside 0 to {size - 1}")
    return indices


def _read_indptr(group: Any, size: int) -> np.ndarray:
    indptr = group["indptr"][:].astype(np.int64)
    stored = min(group["data"].shape[0], group["indices"].shape[0])
    if len(indptr) != size + 1 or indptr[0] or indptr[-1] > stored or (np.diff(indptr) < 0).any():
        raise ValueError("its indptr does not fit its shape and entries")
    return indptr


def open_compressed_rows(shard: MatrixShard, group: Any, context: ReadContext) -> RowReader:
    """From the arrays data, indices and indptr, compressed along the samples."""
    indptr, values, indices = _read_indptr(group, shard.n_rows), group["data"], group["indices"]

    def read_rows(start: int, stop: int) -> Any:
        span = slice(int(indptr[start]), int(indptr[stop]))
        parts = values[span].astype(shard.dtype, copy=False), _check_indices(indices[span], shard.width)
        return csr_matrix((*parts, indptr[start : stop + 1] - span.start), shape=(stop - start, shard.width))

    copy_count = 1 + (shard.features != range(shard.width))
    return RowReader(
        _find_boundaries(shard, indptr, copy_count * (shard.dtype.itemsize + 8), context), read_rows
    )


def iter_compressed_columns(shard: MatrixShard, group: Any, context: ReadContext) -> Iterator[Entries]:
    """From the same arrays, compressed along the features."""
    indptr, step = _read_indptr(group, shard.width), get_entries_per_run(context)
    for first in range(0, indptr[-1], step):
        span = slice(first, min(first + step, int(indptr[-1])))
        features = np.repeat(np.arange(shard.width), np.diff(indptr.clip(span.start, span.stop)))
        yield _check_indices(group["indices"][span], shard.n_rows), features, group["data"][span]


@contextmanager
def sort_by_sample(shard: MatrixShard, runs: Iterable[Entries], context: ReadContext) -> Iterator[RowReader]:
    """An external sort: each run is sorted into a temporary file, and a chunk takes its range from every run.

    The source is read once, where picking each chunk's entries from it would read it once per chunk.
    """
    index = np.int32 if max(shard.n_rows, shard.width) < 2**31 else np.int64
    entry = np.dtype([("sample", index), ("feature", index), ("value", shard.dtype)])
    counts, bounds = np.zeros(shard.n_rows + 1, np.int64), [0]
    with tempfile.SpooledTemporaryFile(max(context.buffer_bytes // 2, 1)) as spill:

        def read_entries(first: int, stop: int) -> np.ndarray:
            spill.seek(first * entry.itemsize)
            return np.frombuffer(spill.read((stop - first) * entry.itemsize), entry)

        for samples, features, values in runs:
            context.raise_if_cancelled()
            order = np.argsort(samples, kind="stable")  # keeps the features of a sample in their stored order
            run = np.empty(len(order), entry)
            run["sample"], run["feature"], run["value"] = samples[order], features[order], values[order]
            np.add.at(counts, run["sample"] + 1, 1)
            with wrap_spill_errors():
                spill.write(run.data)
            bounds.append(bounds[-1] + len(run))
        boundaries = _find_boundaries(shard, counts.cumsum(), 3 * entry.itemsize, context)
        limits = [*boundaries, shard.n_rows]
        run_offsets = [
            a + np.searchsorted(read_entries(a, b)["sample"], limits) for a, b in itertools.pairwise(bounds)
        ]

        def read_rows(start: int, stop: int) -> Any:
            chunk = int(np.searchsorted(limits, stop)) - 1
            first = limits[chunk]  # before `start` only where a pass resumes within a chunk
            entries = np.concatenate(
                [read_entries(0, 0), *(read_entries(*offsets[chunk : chunk + 2]) for offsets in run_offsets)]
            )
            coordinates = entries["sample"] - first, entries["feature"]
            matrix = csr_matrix((entries["value"], coordinates), shape=(stop - first, shard.width))
            return matrix if start == first else matrix[start - first :]

        yield RowReader(boundaries, read_rows)
