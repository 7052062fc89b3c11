"""Arrow IPC through pyarrow: the file format, also called Feather, and the stream format."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from gpupca.backends.threads import get_thread_count
from gpupca.sources.files.arrow import get_numpy_dtype
from gpupca.sources.files.columnar import open_columnar
from gpupca.sources.files.columnar_file import ColumnarFile
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, ReadContext, Shard
from gpupca.sources.files.vectors import get_value_type, get_vector_lengths, is_vector_type

_FILE_MAGIC = b"ARROW1"


def open_shard(file: File, options: OpenOptions) -> Shard:
    return open_columnar(IpcFile(file), options)


class IpcFile(ColumnarFile):
    """Each record batch of the file format is a row group. A stream can only be read in order, so it is one."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with file.open() as handle:
            self._is_stream = handle.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        with self._open_reader([]) as reader:
            stored = reader.schema
        self.schema = pa.schema(
            [field.with_type(_replace_views(field.type)) for field in stored], stored.metadata
        )
        self._indices = {name: index for index, name in enumerate(stored.names)}
        # Only the record batches tell their lengths and null counts.
        integers = [field.name for field in stored if _holds_integers(field.type)]
        smallest = min(
            stored, key=lambda field: (pa.types.is_nested(field.type), get_numpy_dtype(field.type) is None)
        )
        row_counts, self.nullable_columns = [], set()
        for batch in self._iter_stored_batches(None, integers or [smallest.name], mapped=True):
            row_counts.append(len(batch))
            self.nullable_columns.update(name for name in integers if _has_nulls(batch.column(name)))
        self.max_batch_rows = max(row_counts, default=0)
        self.row_counts = [sum(row_counts)] if self._is_stream else row_counts
        row_bytes = file.get_size() / max(sum(row_counts), 1)
        self.stored_bytes = [int(count * row_bytes) for count in self.row_counts]

    @contextmanager
    def _open_reader(self, fields: list[int], mapping: mmap.mmap | None = None) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=get_thread_count() > 1)
        if self.file.remote:
            handle = self.file.open()
        else:
            handle = pa.OSFile(self.file.address) if mapping is None else pa.BufferReader(mapping)
        with handle as stream:
            try:
                yield (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(stream, options=options)
            except pa.ArrowMemoryError as error:
                raise ValueError(f"it declares a buffer that cannot be allocated: {error}") from error

    def _iter_stored_batches(
        self, groups: Sequence[int] | None, names: list[str], mapped: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """A `mapped` file reads only the bytes that are used."""
        fields, mapping = sorted(self._indices[name] for name in names), None
        if mapped and not self.file.remote:
            with open(self.file.address, "rb") as handle:
                mapping = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        # pyarrow copies the fields that are listed, and an empty list means all.
        with self._open_reader(fields if len(fields) < len(self.schema) else [], mapping) as reader:
            if self._is_stream:
                batches = reader
            else:
                indices = range(reader.num_record_batches) if groups is None else groups
                batches = map(reader.get_batch, indices)
            for batch in batches:
                batch.validate(full=not mapped)  # pyarrow trusts the offsets in a file
                yield batch
                if mapping is not None and hasattr(mapping, "madvise"):
                    mapping.madvise(mmap.MADV_DONTNEED)  # else the whole file becomes resident

    def iter_batches(
        self, groups: Sequence[int], values: list[str], labels: list[str], step: int, context: ReadContext
    ) -> Iterator[pa.RecordBatch]:
        for stored in self._iter_stored_batches(groups, values + labels):
            stored = stored.select(values + labels)
            max_rows = len(stored) * context.max_bytes // (2 * stored.get_total_buffer_size() + 1)
            row_count = max(1, min(step, max_rows))
            for start in range(0, len(stored), row_count):
                columns = stored.slice(start, row_count).columns
                # Labels are copied, since a slice would keep the whole batch allocated.
                for index, name in enumerate(labels, len(values)):
                    column, kind = columns[index], self.schema.field(name).type
                    columns[index] = pa.concat_arrays([column]) if column.type == kind else column.cast(kind)
                yield pa.RecordBatch.from_arrays(columns, values + labels)


def _replace_views(kind: pa.DataType) -> pa.DataType:
    """Polars writes text as views, which most of pyarrow's functions do not accept."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _replace_views(kind.value_type), kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _holds_integers(kind: pa.DataType) -> bool:
    dtype = get_numpy_dtype(get_value_type(kind) or kind)
    return dtype is not None and dtype.kind != "f"


def _has_nulls(column: pa.Array) -> bool:
    if not is_vector_type(column.type):
        return column.null_count > 0
    return not get_vector_lengths(column).all() or getattr(column, "storage", column).values.null_count > 0
