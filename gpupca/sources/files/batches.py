"""Formats that are parsed in small batches, which bounds the parser's own memory, and merged into blocks."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpupca.backends import is_sparse
from gpupca.sources.base import stack_rows
from gpupca.sources.files.shard import Block, ReadContext, Shard, count_bytes

# For each batch in a block: its first row in the block, the rows skipped at its start, and its `locate`.
type _Locations = list[tuple[int, int, Callable[[int], str]]]


@dataclass(frozen=True)
class Batch:
    row_count: int
    values: np.ndarray | Sequence[np.ndarray]  # (rows, d), CSR if the shard is sparse, or a list of d columns
    labels: dict[str, Any]  # pyarrow arrays
    locate: Callable[[int], str]


def merge_batches(
    shard: Shard, batches: Iterable[Batch], context: ReadContext, skip: int, row_count: int | None = None
) -> Iterator[Block]:
    """Blocks of whole batches, without the first `skip` rows. `row_count` is that of all batches, if known."""
    remaining, builder = row_count or shard.n_rows, None
    for batch in batches:
        first, skip = min(skip, batch.row_count), max(skip - batch.row_count, 0)
        if first < batch.row_count:
            if builder is not None and not builder.can_append(batch):
                yield builder.build_block(last=False)
                builder = None
            expected_rows = remaining or shard.expected_rows * 9 // 8
            builder = builder or _BlockBuilder(shard, context.max_bytes, batch, expected_rows)
            builder.append_batch(batch, first)
        remaining = remaining and remaining - batch.row_count
    if builder is not None:
        yield builder.build_block(last=True)


class _BlockBuilder:
    def __init__(self, shard: Shard, max_bytes: int, first: Batch, expected_rows: int) -> None:
        self._row_bytes = len(shard.features) * shard.dtype.itemsize
        self._sparse_parts: list[Any] | None = [] if is_sparse(first.values) else None
        values: Any = first.values
        is_row_major = isinstance(values, np.ndarray) and values.flags.c_contiguous
        # A large batch in its final form is a block by itself, which saves a copy.
        self._is_view = is_row_major and values.dtype == shard.dtype and 4 * values.nbytes > max_bytes
        if self._sparse_parts is None and not self._is_view:
            capacity = max(
                first.row_count, min(max_bytes * first.row_count // self._count_bytes(first), expected_rows)
            )
            self._data = np.empty((capacity, len(shard.features)), shard.dtype, "C" if is_row_major else "F")
        self._labels: dict[str, list[Any]] = {name: [] for name in first.labels}
        self._locations: _Locations = []
        self._row_count, self._available_bytes = 0, max_bytes

    def _count_bytes(self, batch: Batch) -> int:
        value_bytes = (
            batch.row_count * self._row_bytes if self._sparse_parts is None else 2 * count_bytes(batch.values)
        )
        return value_bytes + sum(array.nbytes for array in batch.labels.values())

    def can_append(self, batch: Batch) -> bool:
        has_capacity = self._sparse_parts is not None or self._row_count + batch.row_count <= len(self._data)
        return has_capacity and self._count_bytes(batch) <= self._available_bytes

    def append_batch(self, batch: Batch, first: int) -> None:
        stop = self._row_count + batch.row_count - first
        if self._sparse_parts is not None:
            self._sparse_parts.append(batch.values[first:])
        elif self._is_view:
            self._data = np.asarray(batch.values)[first:]
        elif isinstance(batch.values, np.ndarray):
            self._data[self._row_count : stop] = batch.values[first:]
        else:
            for target, column in zip(self._data[self._row_count : stop].T, batch.values, strict=True):
                target[:] = column[first:]
        for name, array in batch.labels.items():
            self._labels[name].append(array.slice(first))
        self._locations.append((self._row_count, first, batch.locate))
        self._row_count, self._available_bytes = stop, self._available_bytes - self._count_bytes(batch)

    def build_block(self, last: bool) -> Block:
        if self._sparse_parts is not None:
            data = stack_rows(self._sparse_parts)
        elif 4 * self._row_count < 3 * len(self._data):  # a view would keep the unused part allocated
            data = self._data[: self._row_count].copy("K")
        else:
            data = self._data[: self._row_count]
        labels = {name: pa.chunked_array(arrays) for name, arrays in self._labels.items()}
        return Block(data, labels, functools.partial(_locate_row, self._locations), last)


def _locate_row(locations: _Locations, row: int) -> str:
    start, skipped, locate = locations[bisect.bisect_right(locations, row, key=lambda each: each[0]) - 1]
    return locate(row - start + skipped)
