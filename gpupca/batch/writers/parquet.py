"""Parquet: the labels with their own types and metadata, then a column for each value or one list column."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpupca.batch.content import OutputContent, OutputLayout
from gpupca.batch.writers import WriteRows, tables
from gpupca.batch.writers.disk import start_flush
from gpupca.sources.files.shard import check_memory_budget

_FOOTER_ENTRY_BYTES = 1500  # the writer holds this for each column of each row group until the file is closed
# Schema metadata that lists the input's columns. Readers would trust it over the output's own schema.
_STALE_METADATA = (b"pandas", b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema")


def check_layout(layout: OutputLayout, name: str) -> list[str]:
    subject = f"A Parquet file of {layout.width:,} values a row"
    hint = "write a directory/ or use --vector-column"
    notices = tables.check_layout(layout, name)
    check_memory_budget(subject, 2 * _get_optimal_group_bytes(layout), layout.budget, hint)
    return notices


def open_writer(path: Path, suffix: str, content: OutputContent) -> AbstractContextManager[WriteRows]:
    group_bytes = max(content.block_bytes // 2, _get_optimal_group_bytes(content))
    open_file = functools.partial(
        open_table,
        path,
        suffix,
        buffer_bytes=group_bytes,
        metadata=_filter_metadata(content),
        release_memory=group_bytes > content.budget / 16,
    )
    if (vector_column := _get_vector_column(content)) is None:
        return tables.open_column_writer(open_file, content)
    labels, vector_type = content.label_fields, pa.list_(pa.from_numpy_dtype(content.dtype), content.width)
    return open_file(tables.make_schema(labels, [vector_column], vector_type), len(labels))


@contextmanager
def open_table(
    path: Path,
    suffix: str,
    schema: pa.Schema,
    label_count: int,
    *,
    buffer_bytes: float,
    metadata: dict[bytes, bytes] | None = None,
    release_memory: bool = False,
) -> Iterator[WriteRows]:
    """`buffer_bytes` is the size of a row group. `release_memory` returns freed buffers to the system after each."""
    schema = schema.with_metadata(metadata) if metadata else schema
    label_fields, value_type = list(schema)[:label_count], schema.field(-1).type
    pending: list[pa.Table] = []
    pending_bytes = 0

    def write_row_group() -> None:
        nonlocal pending_bytes
        table = pa.concat_tables(pending)
        writer.write_table(table, row_group_size=len(table))
        start_flush(file)
        pending.clear()
        pending_bytes = 0
        if release_memory:  # the footer's entries would pin the freed buffers around them
            pa.default_memory_pool().release_unused()

    def write_rows(values: np.ndarray, labels: Any) -> None:
        nonlocal pending_bytes
        is_vector = pa.types.is_fixed_size_list(value_type)
        columns = [_wrap_vectors(values, value_type)] if is_vector else tables.split_columns(values)
        pending.append(pa.Table.from_arrays((labels.columns if labels else []) + columns, schema=schema))
        pending_bytes += values.nbytes + (labels.nbytes if labels else 0)
        if pending_bytes >= buffer_bytes:
            write_row_group()

    # Computed floats neither repeat nor compress, so only labels are encoded.
    label_names = [field.name for field in label_fields]
    options = {
        "use_dictionary": [field.name for field in label_fields if pa.types.is_dictionary(field.type)],
        "compression": dict.fromkeys(label_names, "snappy") or "none",
        "write_statistics": label_names,
    }
    with path.open("wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
        yield write_rows
        if pending:
            write_row_group()


def _wrap_vectors(values: np.ndarray, vector_type: pa.DataType) -> pa.Array:
    """A row that is all NaN, as a dropped one is, becomes null."""
    is_null = np.isnan(values[:, 0])
    is_null[is_null] = np.isnan(values[is_null]).all(axis=1)
    validity = pa.py_buffer(np.packbits(~is_null, bitorder="little")) if is_null.any() else None
    elements = tables.wrap_array(np.ascontiguousarray(values))
    return pa.Array.from_buffers(vector_type, len(values), [validity], children=[elements])


def _get_vector_column(layout: OutputLayout) -> str | None:
    """Denoised vectors keep the column that they came in."""
    if layout.holds_scores:
        return layout.options.vector_column
    return None if layout.is_transposed else layout.options.vector_column or layout.first_shard.key


def _get_optimal_group_bytes(layout: OutputLayout) -> float:
    """The size of a row group that minimises the memory of one group plus that of the footer."""
    column_count = (1 if _get_vector_column(layout) else layout.width) + len(layout.source.label_names)
    return math.sqrt(layout.nbytes * column_count * _FOOTER_ENTRY_BYTES)


def _filter_metadata(layout: OutputLayout) -> dict[bytes, bytes]:
    """The input's schema metadata, without what describes columns that the output lacks."""
    schema = layout.source.label_schema
    metadata = {
        key: value
        for key, value in ((schema and schema.metadata) or {}).items()
        if key not in _STALE_METADATA
    }
    with suppress(KeyError, TypeError, ValueError):  # absent, or not as the `datasets` library writes it
        description = json.loads(metadata.pop(b"huggingface"))
        features = description["info"]["features"]
        kept = {name: features[name] for name in layout.source.label_names if name in features}
        metadata[b"huggingface"] = json.dumps({"info": {"features": kept}}).encode()
    return metadata
