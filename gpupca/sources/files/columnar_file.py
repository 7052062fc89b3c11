"""The interface of Parquet and Arrow IPC files: row groups that are read in batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpupca.sources.files.arrow import to_numpy
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import (
    ReadContext,
)

type Columns = tuple[Any, list[pa.Array]]  # feature values as in `Batch`, and label columns


class ColumnarFile(ABC):
    """A file of row groups. It holds no open handle, so it can be pickled."""

    schema: pa.Schema
    row_counts: list[int]  # of each row group
    stored_bytes: list[int]  # of each row group, uncompressed but still encoded
    nullable_columns: set[str]  # those with integers or booleans of which some may be null
    known_ranges: Mapping[str, tuple[Any, Any]] = {}  # the minimum and maximum of some columns
    max_batch_rows = 0  # the most rows that must be loaded together

    def __init__(self, file: File) -> None:
        self.file = file

    def start_pass(self) -> Self:
        """An object for reading several row groups, which may hold metadata that is not worth pickling."""
        return self

    def estimate_reader_bytes(self, group: int, column_count: int) -> int:
        """The memory that reading a row group takes, besides the batches that it returns."""
        return self.stored_bytes[group]

    @abstractmethod
    def iter_batches(
        self, groups: Sequence[int], values: list[str], labels: list[str], step: int, context: ReadContext
    ) -> Iterator[pa.RecordBatch]:
        """The columns `values` and then `labels` of these row groups, at most `step` rows at a time."""

    def iter_columns(
        self,
        groups: Sequence[int],
        values: list[str],
        labels: list[str],
        step: int,
        dtype: np.dtype,
        context: ReadContext,
    ) -> Iterator[Columns]:
        """As `iter_batches`, with the numeric columns `values` in NumPy arrays that `dtype` can hold."""
        for batch in self.iter_batches(groups, values, labels, step, context):
            columns = batch.columns
            yield [to_numpy(column) for column in columns[: len(values)]], columns[len(values) :]
