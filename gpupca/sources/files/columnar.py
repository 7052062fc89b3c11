"""Parquet and Arrow IPC tables: vectors in one column, or one numeric column for each feature."""

from __future__ import annotations

import copy
import itertools
import json
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpupca.errors import InputError
from gpupca.sources.base import format_names
from gpupca.sources.conversion import ColumnRanges, get_common_dtype, get_nullable_dtype, may_round
from gpupca.sources.files.arrow import from_numpy, get_numpy_dtype, to_numpy
from gpupca.sources.files.batches import Batch, merge_batches
from gpupca.sources.files.columnar_file import ColumnarFile, Columns
from gpupca.sources.files.columns import ID, PACKED, TEXT, classify_id_column, is_id_name
from gpupca.sources.files.prefetch import chain_parallel
from gpupca.sources.files.shard import (
    Block,
    OpenOptions,
    ReadContext,
    Shard,
    check_memory_budget,
    select_member,
)
from gpupca.sources.files.tables.known_layouts import find_label_columns
from gpupca.sources.files.vectors import (
    decode_sparse_vectors,
    decode_vectors,
    get_value_type,
    get_vector_lengths,
    is_spark_vector,
    is_vector_type,
)

_MAX_SPARSE_DENSITY = 0.1  # Spark vectors with more stored values than this are read as dense
_SAMPLE_BYTES = 1 << 20
_FLOAT64_DIGITS = 15


def open_columnar(table: ColumnarFile, options: OpenOptions) -> Shard:
    schema, requested = table.schema, options.columns or options.names or ()
    if len(set(schema.names)) < len(schema):
        raise InputError(f"{table.file} has columns of the same name; give each its own.")
    types = dict(zip(schema.names, schema.types, strict=True))
    vectors = [name for name, kind in types.items() if is_vector_type(kind)]
    null_columns = [name for name, kind in types.items() if pa.types.is_null(get_value_type(kind) or kind)]
    if options.key is None and not (len(requested) == 1 and requested[0] in vectors):
        if not vectors and (options.fitted_feature_count or 0) > len(schema):
            vectors = null_columns
        vectors = [name for name in vectors if name not in options.exclude]
        if not vectors or types.keys() & set(requested):
            return ScalarColumnShard(table, null_columns, options)
        shard = VectorShard(
            table, null_columns, select_member(table.file, "list column", vectors, None), options
        )
        _check_vector_column(shard)
        return shard
    key = select_member(table.file, "list column", vectors + null_columns, options.key or requested[0])
    return VectorShard(table, null_columns, key, options)


def _check_vector_column(shard: VectorShard) -> None:
    """Short lists, such as tags or coordinates, beside more numeric columns may not be the data."""
    numeric = [
        name for name, kind in shard.extra_label_types.items() if _is_number(kind) and not is_id_name(name)
    ]
    if len(numeric) > shard.width > 0:
        raise InputError(
            f"{shard.path} has the list column {shard.key!r} and the numeric columns {format_names(numeric)}; "
            f"pass --key {shard.key} to analyse the lists, or --exclude {shard.key} to analyse the columns."
        )


def _is_number(kind: pa.DataType) -> bool:
    return get_numpy_dtype(kind) is not None and not pa.types.is_boolean(kind)


def _contains_float_list(kind: pa.DataType, in_list: bool = False) -> bool:
    in_list = in_list or pa.types.is_map(kind) or hasattr(kind, "value_field")
    children = [kind.field(i).type for i in range(kind.num_fields)] or [getattr(kind, "storage_type", None)]
    is_float = in_list and pa.types.is_floating(kind)
    return is_float or any(child is not None and _contains_float_list(child, in_list) for child in children)


class ColumnarShard(Shard):
    n_rows: int
    expensive_to_parse = True
    _selected_labels: frozenset[str] | None = None

    def __init__(self, table: ColumnarFile, null_columns: Sequence[str], options: OpenOptions) -> None:
        super().__init__(table.file)
        self._table, self.null_columns, self.n_rows = table, null_columns, sum(table.row_counts)
        self._types = dict(zip(table.schema.names, table.schema.types, strict=True))
        self._budget = options.budget
        self.schema_metadata = table.schema.metadata
        self.field_metadata = {field.name: field.metadata for field in table.schema if field.metadata}
        self._pandas_metadata = table.schema.pandas_metadata or {}
        # pandas stores a RangeIndex in the metadata alone. It is stale if the table was filtered since.
        self._range_indexes = {
            str(index["name"]): values
            for index in self._pandas_metadata.get("index_columns", [])
            if isinstance(index, dict) and index["name"] is not None and str(index["name"]) not in self._types
            if len(values := range(index["start"], index["stop"], index["step"])) == self.n_rows
        }
        self.extra_label_types = dict.fromkeys(self._range_indexes, pa.int64())

    def select_labels(self, names: Sequence[str]) -> Self:
        shard = copy.copy(self)
        shard._selected_labels = frozenset(names)
        return shard

    def _get_dtype(self, name: str, kind: pa.DataType) -> np.dtype:
        dtype = get_numpy_dtype(kind)
        if dtype is None:
            raise InputError(f"{self.path}: the column {name!r} holds {kind}, not numbers; leave it out.")
        return get_nullable_dtype(dtype) if name in self._table.nullable_columns else dtype

    def _get_row_bytes(self) -> int:
        """Of the decoded values."""
        return max(1, int(self.width * self.dtype.itemsize * min(3 * (self.density or 1), 1)))

    def _estimate_batch_bytes(self) -> float:
        """Of the most rows that must be loaded together."""
        stored_row_bytes = sum(self._table.stored_bytes) / max(self.n_rows, 1)
        return self._table.max_batch_rows * max(self._get_row_bytes(), stored_row_bytes)

    def _check_batch_size(self) -> None:
        required_bytes = self._estimate_batch_bytes()
        check_memory_budget(
            f"A record batch of {self.path}", required_bytes, self._budget, "save it in smaller batches"
        )

    def _get_label_fields(self) -> dict[str, str]:
        """The column that holds each label to decode."""
        fields = {name: name for name in self.extra_label_types if name in self._types}
        fields |= {name: self.names[column] for name, column in self.label_columns.items() if self.names}
        selected = fields if self._selected_labels is None else self._selected_labels
        return {name: field for name, field in fields.items() if name in selected}

    def _iter_scan_batches(self, names: list[str], row_bytes: int) -> Iterator[pa.RecordBatch]:
        """For a pass over a few columns, on opening."""
        groups = [group for group, count in enumerate(self._table.row_counts) if count]
        step, context = max(1, _SAMPLE_BYTES // row_bytes), ReadContext.create_for_scan(self._budget)
        return self._table.iter_batches(groups, names, [], step, context)

    def estimate_parallel_bytes(self, context: ReadContext) -> float:
        return sum(2 * self._estimate_part_bytes(groups, context) for groups in self._plan_parts(context))

    def _estimate_group_bytes(self, group: int) -> int:
        return max(self._table.row_counts[group] * self._get_row_bytes(), self._table.stored_bytes[group])

    def _estimate_part_bytes(self, groups: Sequence[int], context: ReadContext) -> float:
        column_count = len(self.features) if self.names else 1
        reader_bytes = max(self._table.estimate_reader_bytes(group, column_count) for group in groups)
        # Repeated text takes more space than it is stored in. `chain_parallel` stops a block past the estimate.
        has_text = any(
            get_numpy_dtype(self._types[field]) is None for field in self._get_label_fields().values()
        )
        return sum(map(self._estimate_group_bytes, groups)) + reader_bytes + has_text * context.max_bytes

    def _plan_parts(self, context: ReadContext) -> list[list[int]]:
        """Runs of row groups that fill about a chunk, so that threads decode straight into their own chunks."""
        parts, available_bytes = list[list[int]](), 0
        for group, count in enumerate(self._table.row_counts):
            if count:
                if (size := self._estimate_group_bytes(group)) > available_bytes:
                    parts.append([])
                    available_bytes = context.max_bytes
                parts[-1].append(group)
                available_bytes -= size
        return parts

    def iter_blocks(self, context: ReadContext, row: int) -> Iterator[Block]:
        table, starts = self._table.start_pass(), [0, *itertools.accumulate(self._table.row_counts)]

        def read_part(groups: list[int]) -> Generator[Block]:
            groups = [group for group in groups if starts[group + 1] > row]
            start, stop = starts[groups[0]], starts[groups[-1] + 1]
            batches = self._iter_batches(table, groups, start, context)
            for block in merge_batches(self, batches, context, max(row - start, 0), stop - start):
                yield replace(block, last=block.last and stop == self.n_rows)

        parts = [groups for groups in self._plan_parts(context) if starts[groups[-1] + 1] > row]
        sizes = (self._estimate_part_bytes(groups, context) for groups in parts)
        if len(parts) == 1:
            return read_part(parts[0])
        return chain_parallel(zip(sizes, map(read_part, parts), strict=True), context.buffer_bytes)

    def _iter_batches(
        self, table: ColumnarFile, groups: list[int], start: int, context: ReadContext
    ) -> Iterator[Batch]:
        fields = self._get_label_fields()
        for values, label_arrays in self._iter_columns(table, groups, list(fields.values()), start, context):
            context.raise_if_cancelled()
            stop = start + (len(values[0]) if isinstance(values, list) else values.shape[0])
            labels = dict(zip(fields, label_arrays, strict=True))
            for name, index in self._range_indexes.items():
                labels[name] = from_numpy(index.start + index.step * np.arange(start, stop))
            yield Batch(stop - start, values, labels, self.make_locator(start))
            start = stop

    @abstractmethod
    def _iter_columns(
        self, table: ColumnarFile, groups: list[int], labels: list[str], start: int, context: ReadContext
    ) -> Iterator[Columns]:
        """The features and the columns `labels` of row groups that begin at sample `start`, in batches."""


class VectorShard(ColumnarShard):
    key: str
    max_label_columns = 0

    def __init__(
        self, table: ColumnarFile, null_columns: Sequence[str], key: str, options: OpenOptions
    ) -> None:
        super().__init__(table, null_columns, options)
        self.key = self.array_name = key
        self.extra_label_types |= {name: kind for name, kind in self._types.items() if name != key}
        self.dtype, self.width = np.dtype(np.float32), 0
        if key not in null_columns:
            self.dtype = self._get_dtype(key, get_value_type(self._types[key]))
            self._check_batch_size()
            self._inspect_first_vectors()
        if not self.width:
            self.null_columns, self.width = [key, *null_columns], options.fitted_feature_count or 0
        self._check_batch_size()

    def _inspect_first_vectors(self) -> None:
        row_bytes = 1024 + 16 * sum(self._table.stored_bytes) // max(self.n_rows, 1)
        for batch in self._iter_scan_batches([self.key], row_bytes):
            vectors = batch.column(0)
            if len(present := np.flatnonzero(lengths := get_vector_lengths(vectors))):
                self.width = int(lengths[present[0]])
                if is_spark_vector(vectors.type):
                    density = (1 + get_vector_lengths(vectors.field("values"))[present].mean()) / self.width
                    self.density = density if density < _MAX_SPARSE_DENSITY else None
                return

    def _get_checked_lengths(self, vectors: pa.Array, start: int) -> np.ndarray:
        lengths = get_vector_lengths(vectors)
        self.check_lengths(np.where(lengths == 0, self.width, lengths), start)
        return lengths

    def add_ranges(self, ranges: ColumnRanges, names: Sequence[Any], target: np.dtype, budget: int) -> None:
        kind, start = self._types[self.key], 0
        if is_vector_type(kind) and may_round(get_numpy_dtype(get_value_type(kind)), target):
            for batch in self._iter_scan_batches([self.key], self._get_row_bytes()):
                lengths = self._get_checked_lengths(batch.column(0), start)
                values, missing = decode_vectors(batch.column(0), lengths, self.width)
                ranges.add_block(
                    values[:, self.features], names, None if missing is None else missing[:, self.features]
                )
                start += len(batch)

    def _iter_columns(
        self, table: ColumnarFile, groups: list[int], labels: list[str], start: int, context: ReadContext
    ) -> Iterator[Columns]:
        # Decoding takes several times the size of a batch, and is fastest within the CPU cache.
        step = max(1, min(context.max_bytes // 16, 1 << 20) // self._get_row_bytes())
        if 0 < 8 * self._estimate_batch_bytes() <= context.budget:  # a few loaded batches fit, so use views
            step = max(1, context.max_bytes // 2 // self._get_row_bytes())
        for batch in table.iter_batches(groups, [self.key], labels, step, context):
            vectors, *label_arrays = batch.columns
            values = self._decode_vectors(vectors, self._get_checked_lengths(vectors, start))
            yield values if self.features == range(self.width) else values[:, self.features], label_arrays
            start += len(batch)

    def _decode_vectors(self, vectors: pa.Array, lengths: np.ndarray) -> Any:
        if self.density is not None:
            return decode_sparse_vectors(vectors, lengths, self.width)
        values, missing = decode_vectors(vectors, lengths, self.width)
        if missing is not None and self.dtype.kind != "f":
            raise ValueError(f"{self.key!r} has missing values, although its statistics count none")
        return values if missing is None else np.where(missing, np.nan, values)


class ScalarColumnShard(ColumnarShard):
    names: tuple[str, ...]

    def __init__(self, table: ColumnarFile, null_columns: Sequence[str], options: OpenOptions) -> None:
        super().__init__(table, null_columns, options)
        self.names, self.width, self.dtype = tuple(self._types), len(self._types), np.dtype(np.float64)
        categorical, known_labels = self._find_categorical_columns(), find_label_columns(self.names)
        for column, (name, kind) in enumerate(self._types.items()):
            if name in self._pandas_metadata.get("index_columns", []):
                reason: str | None = ID
            elif column in known_labels:
                reason = known_labels[column]
            elif is_id_name(name):
                reason = self._classify_id_column(name) if pa.types.is_floating(kind) else ID
            elif name in categorical:
                reason = "categories"
            else:
                reason = None if _is_number(kind) else PACKED if _contains_float_list(kind) else TEXT
            if reason:
                self.non_feature_reasons[column] = reason

    def _find_categorical_columns(self) -> set[str]:
        """Those that pandas or Hugging Face record as classes, even if they are stored as integers."""
        columns = self._pandas_metadata.get("columns", [])
        dataset = json.loads((self.schema_metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = (dataset.get("features") or {}).items()
        names = {
            name
            for name, feature in features
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        return names | {column["name"] for column in columns if column["pandas_type"] == "categorical"}

    def _classify_id_column(self, name: str) -> str | None:
        batch = next(self._iter_scan_batches([name], 1024), None)
        return ID if batch is None else classify_id_column(name, to_numpy(batch.column(0)))

    def select_columns(self, features: Sequence[int], label_columns: dict[str, int]) -> None:
        super().select_columns(features, label_columns)
        self._feature_fields = [self.names[column] for column in features]
        self.dtype = get_common_dtype(
            *{self._get_dtype(name, self._types[name]) for name in self._feature_fields}
        )
        self._check_batch_size()

    def _get_row_bytes(self) -> int:
        return len(self.features) * self.dtype.itemsize

    def get_column_type(self, column: int) -> Any:
        return self._types[self.names[column]]

    def add_ranges(self, ranges: ColumnRanges, names: Sequence[Any], target: np.dtype, budget: int) -> None:
        for name, field in zip(names, self._feature_fields, strict=True):
            kind = self._types[field]
            if getattr(kind, "precision", 0) > _FLOAT64_DIGITS or may_round(get_numpy_dtype(kind), target):
                for low, high in self._iter_bounds(field):
                    ranges.add_range(name, low, high)

    def _iter_bounds(self, field: str) -> Iterator[tuple[Any, Any]]:
        if field in self._table.known_ranges:
            yield self._table.known_ranges[field]
            return
        from pyarrow.compute import min_max

        for batch in self._iter_scan_batches([field], 16):
            low, high = min_max(batch.column(0)).as_py().values()
            if low is not None:
                yield low, high

    def _iter_columns(
        self, table: ColumnarFile, groups: list[int], labels: list[str], start: int, context: ReadContext
    ) -> Iterator[Columns]:
        # Each column has a fixed cost for each batch, so batches are larger than those of vectors.
        step = max(
            1,
            min(context.max_bytes // 4, max(4 << 20, 8192 * self._get_row_bytes())) // self._get_row_bytes(),
        )
        return table.iter_columns(groups, self._feature_fields, labels, step, self.dtype, context)
