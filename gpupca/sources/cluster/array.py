"""Dask arrays of NumPy, CuPy or sparse blocks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import Array, get_array_backend, is_sparse
from gpupca.errors import InputError
from gpupca.sources.array import ArraySource, as_array
from gpupca.sources.base import Chunk, Source, match_names, stack_rows
from gpupca.sources.chunk import choose_chunk_bytes
from gpupca.sources.cluster.scheduling import compute_keys
from gpupca.sources.cluster.source import ClusterSource, Part, Parts
from gpupca.sources.conversion import ColumnRanges, get_nullable_dtype, may_round
from gpupca.sources.frame import open_columns
from gpupca.sources.frame_types import wrap_frame

# Estimates for the plan, which affect only speed. The true values would require computing the blocks.
_DEFAULT_BLOCK_BYTES = 128 << 20  # bytes, Dask's default
_DEFAULT_DENSITY = 0.05


def open_dask(data: Any, *, transposed: bool = False, names: Sequence[str] | None = None) -> Source:
    """A Dask array, or the columns `names` of a Dask frame. At most its width and ranges are computed now."""
    import dask.array as da

    if not isinstance(getattr(data, "shape", None), tuple):
        raise InputError(f"A Dask {type(data).__name__} is not a matrix; make a Dask array of it.")
    if not hasattr(data, "columns"):
        return DaskSource(da.asanyarray(data), transposed, None)
    labels = tuple(map(str, data.columns))
    schema = wrap_frame(data._meta)
    assert schema is not None
    empty = open_columns(schema, False, None if transposed else names, None, None, None)  # refuses text
    if not empty.n_features:
        raise InputError("The Dask frame has no columns; select at least one numeric column.")
    names = empty.feature_names or labels
    data = data if names == labels else data.iloc[:, match_names(labels, names, "The data frame")]
    # A partition with pandas' NA in an integer or boolean column needs floats.
    is_nullable = any(not isinstance(each, np.dtype) for each in data.dtypes)
    dtype = get_nullable_dtype(empty.dtype) if is_nullable and empty.dtype.kind != "f" else empty.dtype
    array = data.map_partitions(_convert_partition, dtype, meta=np.empty((0, len(names)), dtype))
    source = DaskSource(array, transposed, None if transposed else names)
    source.column_ranges = _compute_integer_ranges(data, dtype)
    return source


def _convert_partition(frame: Any, dtype: np.dtype) -> np.ndarray:
    """As for any other frame. Dask's own conversion would make float16 of uint8 beside float16."""
    wrapped = wrap_frame(frame)
    assert wrapped is not None
    return wrapped.read_values(slice(0, len(frame)), range(frame.shape[1]), dtype)


def _compute_integer_ranges(frame: Any, dtype: np.dtype) -> ColumnRanges:
    """Of the integer columns that conversion to `dtype` may round.

    A column with one small value loses nothing of its span, so the first row usually avoids a full pass.
    """
    import dask

    stored = [getattr(each, "numpy_dtype", each) for each in frame.dtypes]
    indices = [index for index, each in enumerate(stored) if each.kind in "iu" and may_round(each, dtype)]
    ranges = ColumnRanges()
    if not indices:
        return ranges
    first_rows = frame.iloc[:, indices].partitions[0].compute().head(1)
    for position, index in enumerate(indices):
        if not any(abs(int(value)) < 2**52 for value in first_rows.iloc[:, position].dropna()):
            column = frame[frame.columns[index]].dropna()
            low, high = dask.compute(column.nsmallest(1), column.nlargest(1))  # `min` may return a float
            if len(low):
                ranges.add_range(frame.columns[index], int(low.iloc[0]), int(high.iloc[0]))
    return ranges


class DaskSource(ClusterSource):
    """A part is a row of blocks."""

    def __init__(self, array: Any, transposed: bool, names: tuple[str, ...] | None) -> None:
        self._transposed, self.feature_names = transposed, names
        self.dtype = as_array(np.empty((0, 0), array.dtype)).dtype
        self._is_sparse = is_sparse(array._meta) or hasattr(array._meta, "to_scipy_sparse")
        self.density = _DEFAULT_DENSITY if self._is_sparse else None
        samples, features = (1, 0) if transposed else (0, 1)
        width = array.shape[features]
        if math.isnan(width):
            first = array.blocks[:, :1] if transposed else array.blocks[:1]
            width = first.compute_chunk_sizes().shape[features]
        self.n_features = int(width)
        self.n_rows = None if math.isnan(array.shape[samples]) else int(array.shape[samples])
        self._default_block_rows = max(
            1, _DEFAULT_BLOCK_BYTES // (max(self.n_features, 1) * self.dtype.itemsize)
        )
        has_known_size = not math.isnan(array.size)
        if (
            has_known_size and array.numblocks[features] > 1 and not self._is_sparse
        ):  # a part must fit in memory
            heights = (
                height
                for rows in array.chunks[samples]
                for height in _split_evenly(rows, 2 * self._default_block_rows)
            )
            array = array.rechunk({samples: tuple(heights)})
        self._array = array
        self._heights = [None if math.isnan(rows) else int(rows) for rows in array.chunks[samples]]

    @property
    def expected_rows(self) -> int:
        return sum(self._default_block_rows if rows is None else rows for rows in self._heights)

    @functools.cached_property
    def _blocks(self) -> np.ndarray:
        """Delayed blocks that share one optimised graph, with samples along the first axis."""
        blocks = self._array.to_delayed()
        return blocks.T if self._transposed else blocks

    @functools.cached_property
    def graph(self) -> Mapping[Hashable, Any]:
        return dict(self._blocks[0, 0].__dask_graph__())

    def make_empty_result(self, dtype: np.dtype) -> Array:
        return get_array_backend(self._array._meta).xp.empty((0, 0), dtype)

    def get_parts(self, budget: int) -> Parts:
        starts = itertools.accumulate([0, *self._heights], _add_known_counts)
        return [
            (
                BlockRow(rows, index, start, self.n_features, self.feature_names, self._transposed),
                [block.key for block in blocks],
            )
            for index, (rows, start, blocks) in enumerate(
                zip(self._heights, starts, self._blocks, strict=False)
            )
        ]

    def iter_chunks(self, max_bytes: int) -> Iterator[Chunk]:
        """Fetched to this machine, a row of blocks at a time."""
        budget, start = 8 * max_bytes, 0
        for part, keys in self.get_parts(budget):
            for chunk in part.iter_chunks(budget, *compute_keys(self.graph, keys, None)):
                yield replace(chunk, start=start, locate=None)
                start += chunk.data.shape[0]


def _split_evenly(row_count: int, max_rows: int) -> list[int]:
    """As few near-equal heights as add up to `row_count`, none above `max_rows`."""
    count = -(-row_count // max_rows) or 1
    return [(row_count + index) // count for index in range(count)]


def _add_known_counts(start: int | None, rows: int | None) -> int | None:
    return None if start is None or rows is None else start + rows


@dataclass(frozen=True, eq=False)
class BlockRow(Part):
    index: int
    start: int | None  # None after a block of unknown size
    width: int
    names: tuple[str, ...] | None
    transposed: bool

    def iter_chunks(self, budget: int, *blocks: Array) -> Generator[Chunk]:
        # The arrays of the `sparse` package lack most of what SciPy's can do.
        blocks = tuple(b.to_scipy_sparse() if hasattr(b, "to_scipy_sparse") else b for b in blocks)
        subchunks = [ArraySource(block, transposed=self.transposed) for block in blocks]
        heights, width = (
            {subchunk.n_rows for subchunk in subchunks},
            sum(subchunk.n_features for subchunk in subchunks),
        )
        if len(heights) > 1 or self.rows not in (None, *heights) or width != self.width:
            actual, declared = " or ".join(map(str, heights)), "some" if self.rows is None else self.rows
            raise InputError(
                f"Block {self.index} of the Dask array has {actual} samples of {width} features, "
                f"where the array declares {declared} of {self.width}; "
                "correct the shape or chunks that it was made with."
            )
        source = subchunks[0] if len(subchunks) == 1 else _stack_columns(subchunks)
        for chunk in source.iter_chunks(choose_chunk_bytes(budget, width)):
            locate = None if self.start is not None else functools.partial(self._describe_row, chunk.start)
            start = (self.start or 0) + chunk.start
            yield replace(chunk, start=start, names=self.names, transposed=self.transposed, locate=locate)

    def _describe_row(self, first: int, row: int) -> str:
        return f"block {self.index}, {'column' if self.transposed else 'row'} {first + row}"


def _stack_columns(subchunks: Sequence[ArraySource]) -> ArraySource:
    return ArraySource(stack_rows([subchunk.data.T for subchunk in subchunks]).T)
