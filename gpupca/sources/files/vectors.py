"""Arrow columns that hold a vector in each row: lists, tensors and Spark ML vectors.

A null or empty vector is a row of missing values.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from gpupca.sources.files.arrow import from_numpy, get_numpy_dtype, get_validity_mask, to_numpy, view_values

_SPARK_FIELDS = ["type", "size", "indices", "values"]
_SPARK_SPARSE = 0  # the `type` of a vector that has `size` and `indices`; 1 is dense


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_FIELDS


def get_value_type(kind: pa.DataType) -> pa.DataType | None:
    """The type of the elements of a vector type, which may not be numeric; None for other types."""
    kind = kind["values"].type if is_spark_vector(kind) else getattr(kind, "storage_type", kind)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return kind.value_type if is_list else None


def is_vector_type(kind: pa.DataType) -> bool:
    value_type = get_value_type(kind)
    return value_type is not None and get_numpy_dtype(value_type) is not None


def get_vector_lengths(vectors: pa.Array) -> np.ndarray:
    """0 for a null vector."""
    vectors = getattr(vectors, "storage", vectors)
    if pa.types.is_null(vectors.type):
        return np.zeros(len(vectors), int)
    if is_spark_vector(vectors.type):
        is_sparse = view_values(vectors.field("type")) == _SPARK_SPARSE
        lengths = np.where(
            is_sparse, view_values(vectors.field("size")), get_vector_lengths(vectors.field("values"))
        )
    else:
        lengths = np.diff(_get_offsets(vectors))
    return np.where(get_validity_mask(vectors), lengths, 0)


def decode_vectors(
    vectors: pa.Array, lengths: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The (n, width) values in their stored dtype, and the mask of those that are missing, if any is.

    `lengths` are from `get_vector_lengths`, and must each be `width` or 0.
    """
    vectors, shape = getattr(vectors, "storage", vectors), (len(vectors), width)
    if not is_vector_type(vectors.type):  # a writer that saw only nulls
        return np.zeros(shape, np.float32), np.ones(shape, bool)
    if is_spark_vector(vectors.type):
        if (view_values(vectors.field("type")) == _SPARK_SPARSE).any():
            return decode_sparse_vectors(vectors, lengths, width).toarray(), None
        vectors = vectors.field("values")
    flat = _flatten_lists(vectors, present := lengths > 0)
    if present.all():
        missing = ~get_validity_mask(flat).reshape(shape) if flat.null_count else None
        return view_values(flat).reshape(shape), missing
    values, missing = np.zeros(shape, get_numpy_dtype(flat.type)), np.ones(shape, bool)
    values[present] = view_values(flat).reshape(-1, width)
    missing[present] = ~get_validity_mask(flat).reshape(-1, width)
    return values, missing


def decode_sparse_vectors(vectors: pa.Array, lengths: np.ndarray, width: int) -> Any:
    """Spark vectors as a CSR matrix, with NaN for missing values. The arguments are those of `decode_vectors`."""
    from scipy.sparse import csr_matrix

    present = lengths > 0
    is_sparse = present & (view_values(vectors.field("type")) == _SPARK_SPARSE)
    counts = np.where(present, get_vector_lengths(vectors.field("values")), width)
    indices = view_values(_flatten_lists(vectors.field("indices"), is_sparse))
    index_counts = get_vector_lengths(vectors.field("indices"))
    if (index_counts != counts)[is_sparse].any() or ((indices < 0) | (indices >= width)).any():
        raise ValueError(f"a sparse vector has indices that do not match its values or its size of {width}")
    indptr = np.concatenate([[0], np.cumsum(counts)])
    columns, values = np.arange(indptr[-1]) - np.repeat(indptr[:-1], counts), np.full(indptr[-1], np.nan)
    columns[np.repeat(is_sparse, counts)] = indices
    values[np.repeat(present, counts)] = to_numpy(_flatten_lists(vectors.field("values"), present))
    matrix = csr_matrix((values, columns, indptr), shape=(len(vectors), width))
    matrix.sum_duplicates()
    return matrix


def _get_offsets(lists: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(lists.type):
        return (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    return view_values(lists.offsets)


def _flatten_lists(lists: pa.Array, selected: np.ndarray) -> pa.Array:
    """The elements of the `selected` lists."""
    offsets = _get_offsets(lists)
    flat, lengths = lists.values[offsets[0] : offsets[-1]], np.diff(offsets)
    return flat.filter(from_numpy(np.repeat(selected, lengths))) if lengths[~selected].any() else flat
