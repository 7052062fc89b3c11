"""Elements of AnnData's HDF5 encoding, written a block at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from gpupca.batch.writers.tables import convert_to_text
from gpupca.sources.files.columns import deduplicate_names, is_id_name
from gpupca.util.extras import import_extra

h5py, anndata, pandas = (
    import_extra(name, "files", "Writing .h5ad") for name in ("h5py", "anndata", "pandas")
)

_HDF5_CHUNK_BYTES = 1 << 18
_STRING_BYTES = 200  # of one cell, as Python holds it and HDF5 encodes it


def set_encoding(node: Any, kind: str, version: str) -> Any:
    node.attrs.update({"encoding-type": kind, "encoding-version": version})
    return node


def require_mapping(parent: Any, name: str) -> Any:
    """Before anndata 0.7, a mapping of arrays was one array of records. That becomes a group."""
    if isinstance(parent.get(name), h5py.Group):
        return parent[name]
    records = parent.pop(name, None)
    group = set_encoding(parent.create_group(name), "dict", "0.1.0")
    for field in () if records is None else records.dtype.names or ():
        anndata.io.write_elem(group, field, records[field])
    return group


def create_resizable_array(group: Any, name: str, dtype: Any, *row_shape: int) -> Any:
    """An array of no rows, which replaces any member `name`."""
    group.pop(name, None)
    chunk_rows = max(_HDF5_CHUNK_BYTES // (np.dtype(dtype).itemsize * math.prod(row_shape)), 1)
    shapes = {"shape": (0, *row_shape), "maxshape": (None, *row_shape), "chunks": (chunk_rows, *row_shape)}
    return set_encoding(group.create_dataset(name, dtype=dtype, **shapes), "array", "0.2.0")


def append_rows(array: Any, values: np.ndarray) -> None:
    start = len(array)
    array.resize(start + len(values), axis=0)
    array[start:] = values.astype(array.dtype, copy=False)


def copy_zarr_group(source: Any, target: Any, block_bytes: int, check_errors: Callable[[], None]) -> None:
    """Both formats encode AnnData as the same tree of groups, arrays and attributes."""
    _copy_attributes(source, target)
    for name, node in source.members():
        if not hasattr(node, "shape"):
            copy_zarr_group(node, target.create_group(name), block_bytes, check_errors)
        elif node.shape and node.dtype.names is None:
            is_text = node.dtype.kind in "OSUT"
            array = target.create_dataset(name, node.shape, h5py.string_dtype() if is_text else node.dtype)
            _copy_attributes(node, array)
            row_bytes = math.prod(node.shape[1:]) * (_STRING_BYTES if is_text else node.dtype.itemsize)
            step = max(block_bytes // (row_bytes or 1), 1)
            step = step - step % node.chunks[0] or step  # so that each stored chunk is decoded once
            for start in range(0, node.shape[0], step):
                block = node[start : start + step]
                array[start : start + step] = block.astype(object) if is_text else block
                check_errors()
        else:  # the formats differ in scalars and records
            anndata.io.write_elem(target, name, anndata.io.read_elem(node))


def _copy_attributes(source: Any, target: Any) -> None:
    for name, value in source.attrs.items():
        try:
            target.attrs[name] = value
        except (TypeError, ValueError):  # HDF5 has no null and no mapping
            target.attrs[name] = json.dumps(value)


def make_index(names: Any) -> Any:
    """Of Python strings, since older anndata releases cannot read pandas' own string type."""
    return pandas.Index(names, dtype=object)


def make_obs(label_tables: list[pa.Table], row_count: int) -> Any:
    """The first label becomes the index if it is text or an id and is unique; else the row numbers do."""
    frame = pandas.DataFrame(index=make_index(map(str, range(row_count))))
    if not label_tables:
        return frame
    table = pa.concat_tables(label_tables)
    # HDF5 cannot store these names as they are.
    names = [
        name.replace("/", "_") if name not in ("", ".", "_index") else "label" for name in table.column_names
    ]
    columns = dict(zip(deduplicate_names(names), table.columns, strict=True))
    name, first = next(iter(columns.items()))
    if is_id_name(table.column_names[0]) or first.type in (pa.string(), pa.large_string()):
        index = make_index(convert_to_text(first).to_pylist())
        if index.is_unique and not first.null_count:
            frame.index = index.rename(None if name in ("obs_names", "label") else name)
            del columns[name]
    for name, column in columns.items():
        frame[name] = _convert_column(column)
    return frame


def _convert_column(column: pa.ChunkedArray) -> Any:
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return pandas.array(column.to_pylist()) if column.null_count else column.to_numpy()
    if pa.types.is_floating(column.type):
        return column.to_numpy()
    if pa.types.is_dictionary(column.type):
        categorical = pandas.Categorical(column.to_pandas())
        categories = categorical.categories.to_numpy()
        return categorical.rename_categories(pandas.Index(categories, categories.dtype))
    codes, categories = pandas.factorize(np.array(convert_to_text(column).to_pylist(), object), sort=True)
    return pandas.Categorical.from_codes(codes, make_index(categories))
