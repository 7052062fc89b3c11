"""Parquet through pyarrow."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupca.backends.threads import get_thread_count
from gpupca.sources.files.arrow import to_numpy
from gpupca.sources.files.columnar import open_columnar
from gpupca.sources.files.columnar_file import ColumnarFile, Columns
from gpupca.sources.files.parquet_pages import PageRun, PageRunView, find_page_runs
from gpupca.sources.files.paths import File
from gpupca.sources.files.prefetch import chain_parallel
from gpupca.sources.files.shard import OpenOptions, ReadContext, Shard, check_memory_budget, wrap_spill_errors

_READ_BUFFER_BYTES = 1 << 16  # without a buffer, pyarrow loads a row group's columns whole
_COLUMN_READER_BYTES = 3 << 20  # for each open column: a dictionary, and a page compressed and uncompressed
_MIN_PAGE_RUN_BUFFER_BYTES = 64 << 20  # for a few runs and their readers
_MIN_CHECKED_FOOTER_BYTES = 1 << 20
_FOOTER_EXPANSION = 20  # memory over stored size, measured with 20,000 columns
_INTEGER_TYPES = ("BOOLEAN", "INT32", "INT64")
_REPEATING_ENCODINGS = frozenset({"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"})


def open_shard(file: File, options: OpenOptions) -> Shard:
    table = ParquetFile(file)
    if table.footer_bytes > _MIN_CHECKED_FOOTER_BYTES:
        hint = "save it with fewer row groups, or with its features in one list column"
        check_memory_budget(
            f"The metadata of {file}", _FOOTER_EXPANSION * table.footer_bytes, options.budget, hint
        )
    return open_columnar(table, options)


class ParquetFile(ColumnarFile):
    _metadata: pq.FileMetaData | None = None

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with self._open_handle() as handle:
            reader = self._open_reader(handle)
        groups = [reader.metadata.row_group(index) for index in range(reader.num_row_groups)]
        self.schema, self.nullable_columns, self.known_ranges = reader.schema_arrow, set(), {}
        self.footer_bytes = reader.metadata.serialized_size
        self.row_counts = [group.num_rows for group in groups]
        self.stored_bytes = [group.total_byte_size for group in groups]
        self._leaves: dict[str, list[int]] = {}  # a nested column has several
        for leaf, path in enumerate(reader.reader.column_paths):
            self._leaves.setdefault(path[0], []).append(leaf)
            if (column := reader.schema.column(leaf)).physical_type in _INTEGER_TYPES:
                statistics = [group.column(leaf).statistics for group in groups if group.num_rows]
                if column.max_definition_level and any(
                    each is None or each.null_count != 0 for each in statistics
                ):
                    self.nullable_columns.add(path[0])
                is_int64 = column.physical_type == "INT64" and column.logical_type.type in ("NONE", "INT")
                if (
                    is_int64
                    and statistics
                    and all(each is not None and each.has_min_max for each in statistics)
                ):
                    self.known_ranges[path[0]] = (
                        min(s.min for s in statistics),
                        max(s.max for s in statistics),
                    )

    @contextmanager
    def _open_handle(self) -> Iterator[Any]:
        with self.file.open() if self.file.remote else pa.OSFile(self.file.address) as handle:
            yield handle

    def _open_reader(self, handle: Any, pre_buffer: bool = False, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(
            handle,
            metadata=self._metadata,
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=pre_buffer,
            page_checksum_verification=True,
            **options,
        )

    def start_pass(self) -> Self:
        table = copy.copy(self)
        with self._open_handle() as handle:
            table._metadata = self._open_reader(handle).metadata
        return table

    def estimate_reader_bytes(self, group: int, column_count: int) -> int:
        return min(3 * self.stored_bytes[group], _COLUMN_READER_BYTES * column_count)

    def iter_batches(
        self, groups: Sequence[int], values: list[str], labels: list[str], step: int, context: ReadContext
    ) -> Iterator[pa.RecordBatch]:
        # Interleaved reads of many columns would download the same blocks of a remote file repeatedly.
        largest_bytes = max((self.stored_bytes[group] for group in groups), default=0)
        pre_buffer = (
            self.file.remote and len(values + labels) > 1 and 2 * largest_bytes <= context.buffer_bytes
        )
        use_threads = len(values) > 1 and get_thread_count() > 1
        with self._open_handle() as handle:
            reader = self._open_reader(handle, pre_buffer)
            for group in groups:
                row_count = self._limit_batch_rows(
                    handle, reader.metadata, group, labels, step, context.max_bytes // 8
                )
                runs = self._find_page_runs(group, values, context)
                names = labels if runs else values + labels
                leaves = [leaf for name in names for leaf in self._leaves[name]]
                batches = reader.reader.iter_batches(row_count, [group], leaves, use_threads)
                if runs:
                    parts = self._iter_page_runs(group, values[0], runs, row_count, context)
                    batches = _prepend_column(values[0], parts, batches)
                yield from batches

    def _find_page_runs(self, group: int, values: list[str], context: ReadContext) -> list[PageRun]:
        """For a large vector column without nulls, if threads cannot take a row group each."""
        thread_count, size = get_thread_count(), self.stored_bytes[group]
        if self._metadata is None or self.file.remote or thread_count == 1 or size < context.max_bytes:
            return []
        has_parallel_groups = (
            len(self.row_counts) >= thread_count and size * thread_count <= context.buffer_bytes
        )
        if has_parallel_groups or context.buffer_bytes < _MIN_PAGE_RUN_BUFFER_BYTES:
            return []
        if len(values) != 1 or len(self._leaves[values[0]]) != 1:
            return []
        chunk = self._metadata.row_group(group).column(self._leaves[values[0]][0])
        width, remainder = divmod(chunk.num_values, self.row_counts[group])
        if width < 2 or remainder or chunk.statistics is None or chunk.statistics.null_count != 0:
            return []
        return find_page_runs(self.file.address, chunk, width, context.max_bytes // (32 * width))

    def _iter_page_runs(
        self, group: int, name: str, runs: list[PageRun], step: int, context: ReadContext
    ) -> Iterator[pa.Array]:
        def decode_run(run: PageRun) -> Generator[pa.Array]:
            with open(self.file.address, "rb", buffering=0) as handle:
                reader, remaining = self._open_reader(PageRunView(handle, run)).reader, run.row_count
                for batch in reader.iter_batches(step, [group], self._leaves[name], False):
                    yield batch.column(0)
                    if (remaining := remaining - len(batch)) <= 0:
                        break
            if remaining:
                raise ValueError(f"the vectors in {name!r} differ in length")

        assert self._metadata is not None
        chunk = self._metadata.row_group(group).column(self._leaves[name][0])
        row_bytes = 8 * chunk.num_values / self.row_counts[group]  # an upper bound
        parts = ((run.row_count * row_bytes + _COLUMN_READER_BYTES, decode_run(run)) for run in runs)
        return chain_parallel(parts, context.buffer_bytes // 2, lambda array: array.nbytes)

    def _limit_batch_rows(
        self, handle: Any, metadata: pq.FileMetaData, group: int, labels: list[str], step: int, max_bytes: int
    ) -> int:
        """`step`, or fewer rows if their decoded `labels` could exceed `max_bytes`."""
        row_bytes, row_count = 1.0, self.row_counts[group]
        for leaf in (leaf for name in labels for leaf in self._leaves[name]):
            chunk = metadata.row_group(group).column(leaf)
            value_bytes = max(8, chunk.total_uncompressed_size / max(chunk.num_values, 1))
            if chunk.physical_type == "BYTE_ARRAY" and _REPEATING_ENCODINGS.intersection(chunk.encodings):
                value_bytes = chunk.total_uncompressed_size  # an upper bound
                if value_bytes * chunk.num_values / row_count * step * len(labels) > max_bytes:
                    value_bytes = self._measure_longest_value(handle, group, leaf, chunk) or value_bytes
            row_bytes += value_bytes * chunk.num_values / row_count
        return max(1, min(step, int(max_bytes / row_bytes)))

    def _measure_longest_value(
        self, handle: Any, group: int, leaf: int, chunk: pq.ColumnChunkMetaData
    ) -> int:
        """In the dictionary of a text column, or without one, in its first rows."""
        from pyarrow.compute import binary_length

        has_dictionary = any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings)
        reader = self._open_reader(handle, read_dictionary=[chunk.path_in_schema] if has_dictionary else None)
        values = next(reader.reader.iter_batches(16, [group], [leaf], False)).column(0)
        while values.type.num_fields or hasattr(values, "storage"):
            values = (
                values.field(0)
                if hasattr(values, "field")
                else getattr(values, "storage", None) or values.values
            )
        lengths = to_numpy(binary_length(getattr(values, "dictionary", values).drop_null()))
        return int(lengths.max()) + 8 if len(lengths) else 0

    def iter_columns(
        self,
        groups: Sequence[int],
        values: list[str],
        labels: list[str],
        step: int,
        dtype: np.dtype,
        context: ReadContext,
    ) -> Iterator[Columns]:
        if all(self.estimate_reader_bytes(group, len(values)) <= context.buffer_bytes for group in groups):
            yield from super().iter_columns(groups, values, labels, step, dtype, context)
            return
        # Readers of all the columns at once would exceed the budget, so each column is decoded into a file in turn.
        row_count, start = sum(self.row_counts[group] for group in groups), 0
        with tempfile.TemporaryFile() as spill:
            with self._open_handle() as handle:
                reader = self._open_reader(handle).reader
                for name in values:
                    context.raise_if_cancelled()
                    for batch in reader.iter_batches(1 << 16, groups, self._leaves[name], False):
                        with wrap_spill_errors():
                            spill.write(to_numpy(batch.column(0)).astype(dtype, copy=False).data)
                del reader  # it holds about 1 kB for each column
            for batch in self.iter_batches(groups, [], labels or values[:1], step, context):
                block = np.empty((len(values), len(batch)), dtype)
                for index, column in enumerate(block):
                    spill.seek((index * row_count + start) * dtype.itemsize)
                    spill.readinto(column.data)
                start += len(batch)
                yield block.T, batch.columns[: len(labels)]


def _prepend_column(
    name: str, parts: Iterator[pa.Array], batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """The rows of `batches`, with a first column that is taken from consecutive `parts` of any length."""
    batch: Any = ()
    for part in parts:
        while len(part):
            batch = batch if len(batch) else next(batches)
            row_count = min(len(part), len(batch))
            columns = [part[:row_count], *batch[:row_count].columns]
            yield pa.RecordBatch.from_arrays(columns, [name, *batch.schema.names])
            part, batch = part[row_count:], batch[row_count:]
