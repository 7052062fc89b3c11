"""Tables, record batches and arrays of pyarrow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpupca.errors import InputError
from gpupca.sources.array import open_slices
from gpupca.sources.axes import iter_sample_slices
from gpupca.sources.base import Source
from gpupca.sources.conversion import ColumnRanges, Packing, get_nullable_dtype
from gpupca.sources.files.arrow import get_numpy_dtype, to_numpy
from gpupca.sources.files.vectors import decode_vectors, get_value_type, get_vector_lengths, is_vector_type
from gpupca.sources.frame import Frame
from gpupca.sources.sliced import Index

_SCAN_VALUES = 1 << 20


class ArrowFrame(Frame):
    def __init__(self, data: Any) -> None:
        self.is_series = isinstance(data, pa.Array | pa.ChunkedArray)
        if self.is_series:
            data = pa.table([data], ["0"])
        elif isinstance(data, pa.RecordBatch):
            data = pa.Table.from_batches([data])
        index_columns = (data.schema.pandas_metadata or {}).get("index_columns", [])
        data = data.drop_columns([name for name in index_columns if name in data.column_names])
        self._table, self._types = data, data.schema.types
        self.labels, self.row_count = data.column_names, data.num_rows
        self._decimal_columns: list[int] = []

    def get_dtypes(self, columns: Sequence[int]) -> list[np.dtype | None]:
        types = [self._types[column] for column in columns]
        by_id = {kind.id: kind for kind in types}
        if decimal_ids := {type_id for type_id, kind in by_id.items() if pa.types.is_decimal(kind)}:
            self._decimal_columns = [column for column in columns if self._types[column].id in decimal_ids]
        dtypes = {type_id: get_numpy_dtype(kind) for type_id, kind in by_id.items()}
        return [dtypes[kind.id] for kind in types]

    def has_nulls(self, columns: Sequence[int]) -> bool:
        return any(self._table.column(column).null_count for column in columns)

    def find_ranges(self, columns: Sequence[int]) -> dict[Any, tuple[Any, Any]]:
        import pyarrow.compute as pc

        ranges = ColumnRanges()
        for column in [*columns, *self._decimal_columns]:
            low, high = pc.min_max(self._table.column(column)).as_py().values()
            if low is not None:
                ranges.add_range(column, low, high)
        return ranges.bounds

    def read_values(self, rows: slice, columns: Sequence[int], dtype: np.dtype) -> np.ndarray:
        table = self._table if columns == range(len(self.labels)) else self._table.select(columns)
        table = table[rows]
        values, start = np.empty(table.shape, dtype, order="F"), 0
        for batch in table.to_batches():
            for target, array in zip(values[start : start + len(batch)].T, batch.columns, strict=True):
                target[:] = to_numpy(array)
            start += len(batch)
        return values

    def holds_vectors(self, column: int) -> bool:
        return is_vector_type(self._types[column])

    def open_vectors(self, column: int, transposed: bool, n_feature_axes: int | None) -> Source:
        return open_arrow_vectors(self._table.column(column), transposed, n_feature_axes)


def open_arrow_vectors(vectors: pa.ChunkedArray, transposed: bool, n_feature_axes: int | None) -> Source:
    """Lists of one length. A null or empty list is a row of missing values."""
    width = start = 0
    for part in vectors.chunks:
        lengths = get_vector_lengths(part)
        width = width or int(lengths[np.argmax(lengths > 0)] if len(part) else 0)
        if (wrong := np.flatnonzero((lengths != width) & (lengths > 0))).size:
            raise InputError(
                f"The vector in row {start + wrong[0]} has {lengths[wrong[0]]} values, and the first has {width}; "
                "give all vectors one length."
            )
        start += len(part)

    def read_stored(index: Index) -> np.ndarray:
        blocks = []
        for part in vectors[index[0]].chunks:
            values, missing = decode_vectors(part, get_vector_lengths(part), width)
            blocks.append((values if missing is None else np.ma.masked_array(values, missing))[:, *index[1:]])
        return blocks[0] if len(blocks) == 1 else (np.ma if has_nulls else np).concatenate(blocks)

    stored = get_numpy_dtype(get_value_type(vectors.type))
    assert stored is not None
    slices = iter_sample_slices((len(vectors),), max(1, _SCAN_VALUES // max(width, 1)))
    parts = (part for (rows,) in slices for part in vectors[rows].chunks if width)
    has_nulls = any(decode_vectors(part, get_vector_lengths(part), width)[1] is not None for part in parts)
    packing = Packing(get_nullable_dtype(stored)) if has_nulls else None
    return open_slices(read_stored, (len(vectors), width), stored, packing, transposed, n_feature_axes)
