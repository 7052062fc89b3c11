"""Finds the data and its labels in a tree of groups: AnnData, 10x Genomics counts, or plain and netCDF arrays."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from gpupca.errors import InputError
from gpupca.sources.base import format_names
from gpupca.sources.conversion import is_real_dtype
from gpupca.sources.files.columns import deduplicate_names
from gpupca.sources.files.genes import BARCODE, name_genes
from gpupca.sources.files.matrix import select_array
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, Shard, reject_key, select_member
from gpupca.sources.files.tree import RootOpener, TreeShard, get_shape, get_sparse_format
from gpupca.sources.files.tree_columns import Column, is_array

_DEFAULT_MASK = "highly_variable"
_MAX_DEPTH = 16  # HDF5 links can form a cycle
# Under the CF conventions, these attributes name variables that describe the grid and are not data.
_CF_REFERENCE_ATTRIBUTES = ("bounds", "climatology", "coordinates", "cell_measures")


def open_tree(file: File, options: OpenOptions, opener: RootOpener) -> Shard:
    with opener(file) as root:
        if is_array(root):
            reject_key(file, options)
            return TreeShard(file, opener, root, "", options, options.transposed)
        if all(name in root and _is_table(root[name]) for name in ("obs", "var")):
            return _open_anndata(file, opener, root, options)
        nodes = dict(_iter_nodes(root))
        shapes = {path: get_shape(node) for path, node in nodes.items() if _is_matrix(node)}
        others = {
            path: get_shape(node) for path, node in nodes.items() if is_array(node) and path not in shapes
        }
        if not options.key:
            grid_paths = _find_grid_variables(nodes)
            shapes = {path: shape for path, shape in shapes.items() if path not in grid_paths}
        path = select_array(file, "numeric array of 2 or more axes", shapes, others, options)
        if not is_array(root[path]) and "barcodes" in root[path]:
            return _open_10x_counts(file, opener, root, path, options)
        shard = TreeShard(file, opener, root, path, options, options.transposed)
        return shard.set_labels(root, dict(_iter_sibling_labels(nodes, path, shard)))


def _open_anndata(file: File, opener: RootOpener, root: Any, options: OpenOptions) -> Shard:
    if options.transposed:
        raise InputError(f"{file} is AnnData, whose samples are always its rows; leave out --features rows.")
    raw_prefix = "raw." if "raw.X" in root else "raw/"  # the former before anndata 0.7
    members = [
        f"{top}/{name}" for top in ("layers", "obsm") if top in root for name in _list_members(root[top])
    ]
    paths = {path: path for path in ["X", *members] if path in root}
    if "raw.X" in root or ("raw" in root and "X" in _list_members(root["raw"])):
        paths["raw/X"] = f"{raw_prefix}X"
    names = [name for name, path in paths.items() if _is_matrix(root[path])]
    key = (options.key or options.fitted_key or "X").strip("/")
    spellings = [key, f"layers/{key}", f"obsm/{key}", f"{key}/X"]
    name = select_member(file, "matrix", names, next((each for each in spellings if each in names), key))
    shard = TreeShard(file, opener, root, paths[name], options, transposed=False)
    shard.is_anndata = True
    if not name.startswith("obsm/"):
        _, index, columns = _describe_table(root, f"{raw_prefix}var" if name == "raw/X" else "var")
        shard.set_feature_names(deduplicate_names(index.read_strings(root)))
        uses_default = name != "raw/X" and options.columns is None and options.names is None
        mask_name = options.mask or (_DEFAULT_MASK if uses_default and _DEFAULT_MASK in columns else "none")
        if mask_name != "none":
            shard.mask, shard.mask_name = _read_mask(file, root, columns, mask_name, shard.width), mask_name
    index_name, index, columns = _describe_table(root, "obs")
    return shard.set_labels(root, {index_name or "obs_names": index} | columns)


def _is_table(node: Any) -> bool:
    return bool(node.dtype.names) if is_array(node) else "_index" in node.attrs


def _describe_table(root: Any, path: str) -> tuple[str | None, Column, dict[str, Column]]:
    """The name of the index of `obs` or `var` if it has one, the index, and the other columns."""
    node = root[path]
    if is_array(node):
        index, *fields = node.dtype.names
        return None, Column(path, index), {field: Column(path, field) for field in fields}
    index, names = _decode(node.attrs["_index"]), node.attrs["column-order"]
    names = [names] if isinstance(names, str | bytes) else names  # R stores a single name as a scalar
    columns = {name: Column(f"{path}/{name}") for name in map(_decode, names)}
    return None if index == "_index" else index, Column(f"{path}/{index}"), columns


def _read_mask(file: File, root: Any, columns: Mapping[str, Column], name: str, width: int) -> Any:
    from gpupca.sources.files.arrow import to_numpy

    def is_mask(values: Any) -> bool:
        return str(values.type) == "bool" and len(values) == width and not values.null_count

    if name in columns and is_mask(values := columns[name].read_all(root)):
        return to_numpy(values)
    choices = [other for other, column in columns.items() if is_mask(column.read_all(root))]
    raise InputError(
        f"{file} has no boolean column {name!r} without missing values in var; "
        f"choose among {format_names([*choices, 'none'])} with --mask."
    )


def _open_10x_counts(file: File, opener: RootOpener, root: Any, path: str, options: OpenOptions) -> Shard:
    shard = TreeShard(file, opener, root, path, options, transposed=True)

    def read_strings(*names: str) -> list[str]:
        """The first of these members that exists: Cell Ranger 3 and 2 name them differently."""
        return next((Column(f"{path}/{name}").read_strings(root) for name in names if name in root[path]), [])

    symbols, ids = read_strings("features/name", "gene_names"), read_strings("features/id", "genes")
    name_genes(shard, symbols, read_strings("features/feature_type"), ids)
    if genomes := read_strings("features/genome"):
        shard.feature_annotations = {**shard.feature_annotations, "genome": genomes}
    return shard.set_labels(root, {BARCODE: Column(f"{path}/barcodes")})


def _find_grid_variables(nodes: Mapping[str, Any]) -> set[str]:
    return {
        posixpath.join(posixpath.dirname(path), name)
        for path, node in nodes.items()
        for attribute in _CF_REFERENCE_ATTRIBUTES
        for name in _decode(node.attrs.get(attribute, "")).split()
    }


def _iter_sibling_labels(
    nodes: Mapping[str, Any], path: str, shard: TreeShard
) -> Iterator[tuple[str, Column]]:
    """The 1-D arrays beside `path` that run along a sample axis: by dimension name, or else by length."""
    lengths, dimensions = shard.sample_shape or (shard.n_rows,), _get_dimension_names(nodes[path])
    sample_dimensions = dimensions[1:] if shard.transposed else dimensions[: len(lengths)]
    for other, node in nodes.items():
        if posixpath.dirname(other) != posixpath.dirname(path) or not _is_label_array(node):
            continue
        name = posixpath.basename(other)
        dimension = (_get_dimension_names(node) or [name])[0]
        axis = (
            sample_dimensions.index(dimension)
            if dimension in sample_dimensions
            else None
            if dimensions
            else 0
        )
        if axis is not None and node.shape[0] == lengths[axis]:
            yield name, Column(other, axis=axis)


def _get_dimension_names(node: Any) -> list[str]:
    """As netCDF and xarray record them; empty unless every axis has one."""
    if "DIMENSION_LIST" in node.attrs:
        names = [posixpath.basename(scales[0].name) if len(scales) else None for scales in node.dims]
    else:
        names = node.attrs.get(
            "_ARRAY_DIMENSIONS", getattr(getattr(node, "metadata", None), "dimension_names", None)
        )
    return list(map(str, names)) if names is not None and all(names) else []


def _is_matrix(node: Any) -> bool:
    if is_array(node):
        return len(node.shape or ()) > 1 and is_real_dtype(node.dtype)
    return get_sparse_format(node) is not None


def _is_label_array(node: Any) -> bool:
    if not is_array(node) or len(node.shape or ()) != 1:
        return False
    is_placeholder = _decode(node.attrs.get("NAME", "")).startswith("This is a netCDF dimension")  # no values
    return not is_placeholder and (is_real_dtype(node.dtype) or node.dtype.kind in "OSUT")


def _decode(attribute: Any) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def _list_members(node: Any) -> list[str]:
    return [] if is_array(node) else sorted(node.keys())


def _iter_nodes(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every array and group below `group`, with its path."""
    for name in _list_members(group):
        node = group.get(name)
        if node is not None and (is_array(node) or hasattr(node, "keys")):
            yield prefix + name, node
            if (
                prefix.count("/") < _MAX_DEPTH
                and not is_array(node)
                and node != group
                and not _is_matrix(node)
            ):
                yield from _iter_nodes(node, f"{prefix}{name}/")
