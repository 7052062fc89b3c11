"""Shards that hold one numeric array, whose samples can be read by index."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import Array
from gpupca.errors import InputError
from gpupca.sources.axes import split_axes
from gpupca.sources.base import format_names
from gpupca.sources.conversion import get_common_dtype, is_real_dtype
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import (
    Block,
    OpenOptions,
    ReadContext,
    Shard,
    check_memory_budget,
    select_member,
)

LABEL_BYTES = 64  # the assumed size of one label value


@dataclass(frozen=True)
class RowReader:
    """An open matrix. Both functions take the samples' `start` and `stop`."""

    boundaries: Sequence[int]  # the samples at which chunks start
    read: Callable[[int, int], Array]  # all columns
    read_labels: Callable[[int, int], dict[str, Any]] = lambda start, stop: {}


class MatrixShard(Shard):
    n_rows: int
    max_label_columns = 100  # enough for ids and classes, but not for thousands of unselected genes

    def __init__(
        self,
        file: File,
        shape: Sequence[int],
        dtype: np.dtype,
        transposed: bool,
        n_feature_axes: int | None = None,
    ) -> None:
        super().__init__(file)
        shape = tuple(map(int, shape))
        if len(shape) < 2 or min(shape) < 0:
            raise InputError(f"{file} holds an array of shape {shape}; save one with 2 or more axes.")
        if not is_real_dtype(dtype):
            raise InputError(f"PCA needs real numbers, and {file} holds dtype {dtype}; convert it first.")
        origin = f"The array {self.array_name!r} of {file}" if self.array_name else file.path
        sample_shape, feature_shape = split_axes(shape, n_feature_axes, transposed, origin)
        self.n_rows, self.width = math.prod(sample_shape), math.prod(feature_shape)
        self.sample_shape = sample_shape if len(sample_shape) > 1 else None
        self.feature_shape = feature_shape if len(feature_shape) > 1 else None
        self.dtype, self.transposed = get_common_dtype(dtype), transposed

    def set_feature_names(self, names: tuple[str, ...]) -> None:
        if len(names) != self.width:
            raise ValueError(f"it has {len(names):,} names for {self.width:,} features")
        self.names = names

    def mark_sparse(self, entry_count: int, budget: int) -> None:
        self.density, self.max_label_columns = min(entry_count / max(self.n_rows * self.width, 1), 1), 0
        if self.dtype == np.float16:  # which SciPy's sparse matrices cannot hold
            self.dtype = np.dtype(np.float32)
        subject = f"The index of {self.path}, which claims {self.n_rows:,} x {self.width:,} values,"
        check_memory_budget(
            subject, 24 * self.n_rows + 8 * self.width, budget, "check that the file is intact"
        )

    @abstractmethod
    def open_rows(self, context: ReadContext) -> AbstractContextManager[RowReader]:
        """Open the matrix for one pass."""

    def get_dense_boundaries(self, context: ReadContext, alignment: int = 1) -> range:
        """Equal chunks, of a multiple of `alignment` indices of the first sample axis if that many fit."""
        copy_count = 1 + (self.features != range(self.width))
        row_bytes = copy_count * self.width * self.dtype.itemsize + LABEL_BYTES * len(self.extra_label_types)
        step = max(1, context.max_bytes // row_bytes)
        multiple = alignment * math.prod((self.sample_shape or ())[1:])
        return range(0, self.n_rows, step - step % multiple or step)

    def iter_blocks(self, context: ReadContext, row: int) -> Iterator[Block]:
        with self.open_rows(context) as reader:
            boundaries = itertools.chain(
                [row], (each for each in reader.boundaries if each > row), [self.n_rows]
            )
            for start, stop in itertools.pairwise(boundaries):
                data, labels = reader.read(start, stop), reader.read_labels(start, stop)
                if self.label_columns:
                    from gpupca.sources.files.arrow import from_numpy

                    labels |= {
                        name: from_numpy(data[:, column]) for name, column in self.label_columns.items()
                    }
                if self.features != range(self.width):
                    data = data[:, self.features]
                if self.density is not None:
                    data.sum_duplicates()
                yield Block(data, labels, self.make_locator(start), stop == self.n_rows)


def select_array(
    file: File,
    kind: str,
    shapes: Mapping[str, Sequence[int]],
    others: Mapping[str, Sequence[int]],
    options: OpenOptions,
) -> str:
    """The name in `shapes` of the array to read: `options.key`, or the only one that can be the data.

    `others` are the shapes of arrays that cannot be read as a matrix. If one is larger, it may be the data.
    """
    if options.key:
        return select_member(file, kind, shapes, options.key.strip("/"))
    matching = [name for name, shape in shapes.items() if len(shape) > (options.n_feature_axes or 1)]
    name = select_member(file, kind, matching or shapes, None)
    size = math.prod(shapes[name])
    if size and (larger := [other for other, shape in others.items() if math.prod(shape) > size]):
        raise InputError(
            f"The only {kind} of {file} is {name!r}, of shape {tuple(shapes[name])}, but {format_names(larger)} "
            f"holds more values. Pass --key {name} to analyse it, or save the data as an array of 2 or more axes."
        )
    return name
