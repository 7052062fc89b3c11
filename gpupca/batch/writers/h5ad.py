"""AnnData's `.h5ad`, with scores, loadings and variances where scanpy keeps its own.

The result of one AnnData input is added to a copy of that input. Any other input becomes `X`, its labels `obs`
and its features `var`.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa

from gpupca.backends import is_sparse
from gpupca.batch.content import OutputContent, OutputLayout, get_feature_names
from gpupca.batch.writers import WriteRows
from gpupca.batch.writers.deferred_errors import open_with_deferred_errors
from gpupca.batch.writers.h5ad_elements import (
    anndata,
    append_rows,
    copy_zarr_group,
    create_resizable_array,
    h5py,
    make_index,
    make_obs,
    pandas,
    require_mapping,
    set_encoding,
)
from gpupca.sources.files import Shard
from gpupca.sources.files.columns import deduplicate_names
from gpupca.sources.files.shard import check_memory_budget

if TYPE_CHECKING:
    from gpupca.sources.files.tree import TreeShard

_INDEX_BYTES, _LABEL_BYTES = 300, 100  # of a cell of obs, as Python holds it and HDF5 encodes it


def check_layout(layout: OutputLayout, name: str) -> list[str]:
    if _copies_input(layout):
        return []
    row_bytes = _INDEX_BYTES + _LABEL_BYTES * len(layout.source.label_names)
    required = layout.source.expected_rows * row_bytes
    check_memory_budget("The obs table of an .h5ad file", required, layout.budget, "write Parquet")
    if not layout.first_shard.is_anndata:
        return []
    cause = (
        "it joins several inputs; a directory/ as -o keeps them"
        if len(layout.source.shards) > 1
        else "its X has other columns"
    )
    return [f"{name} will not hold the input's layers, raw, obsm, obsp, varm or uns, because {cause}."]


@contextmanager
def open_writer(path: Path, suffix: str, content: OutputContent) -> Iterator[WriteRows]:
    shard, copies_input, label_tables = content.first_shard, _copies_input(content), list[pa.Table]()
    copies_bytes = copies_input and shard.file.format == "hdf5"
    if copies_bytes:
        with shard.file.open() as original, path.open("wb") as copy:
            shutil.copyfileobj(original, copy, 1 << 20)

    def write_rows(values: np.ndarray, labels: Any) -> None:
        append_rows(results, values)
        file.raise_deferred_error()
        if labels and not copies_input:
            label_tables.append(labels)

    with (
        open_with_deferred_errors(path, "r+" if copies_bytes else "w+") as file,
        h5py.File(file, "r+" if copies_bytes else "w") as root,
    ):
        if not copies_input:
            set_encoding(root, "anndata", "0.1.0")
        elif not copies_bytes:
            with cast("TreeShard", shard).open_root() as store:
                copy_zarr_group(store, root, content.block_bytes, file.raise_deferred_error)
        location = (require_mapping(root, "obsm"), "X_pca") if content.holds_scores else (root, "X")
        results = create_resizable_array(*location, content.dtype, content.width)
        yield write_rows
        if copies_input and content.options.trims_obs:
            _trim_obs(root, content.source.label_names)
        if not copies_input:
            anndata.io.write_elem(root, "obs", make_obs(label_tables, len(results)))
            anndata.io.write_elem(root, "var", _make_var(content))
            if content.holds_scores:
                _write_input_matrix(root, content, file.raise_deferred_error)
        _write_model(root, content, copies_input)
    shard.check_unchanged()


def _get_var_prefix(shard: Shard) -> str | None:
    """What precedes `var` and `varm` in the paths that describe an AnnData matrix's columns; None for `obsm`."""
    name = shard.array_name or "X"
    return None if name.startswith("obsm") else name.removesuffix("X") if name.startswith("raw") else ""


def _get_analysed_columns(layout: OutputLayout) -> list[int]:
    """Their indices in the first shard."""
    columns = layout.first_shard.features
    return [columns[index] for index in layout.feature_indices]


def _copies_input(layout: OutputLayout) -> bool:
    """Whether the input is one AnnData object, whose shape the result leaves as it is."""
    shard = layout.first_shard
    if len(layout.source.shards) > 1 or not (shard.is_anndata and shard.features):
        return False
    has_all_genes = _get_var_prefix(shard) == "" and _get_analysed_columns(layout) == list(range(shard.width))
    return layout.holds_scores or has_all_genes


def _trim_obs(root: Any, kept_names: tuple[str, ...]) -> None:
    if isinstance(
        obs := root["obs"], h5py.Dataset
    ):  # records, before anndata 0.7; the first field is the index
        index_name, *names = obs.dtype.names
        root["obs"] = root.pop("obs").fields([index_name, *(name for name in names if name in kept_names)])[:]
        return
    names = list(obs.attrs["column-order"])
    for name in set(names).difference(kept_names):
        del obs[name]
    obs.attrs["column-order"] = [name for name in kept_names if name in names]


def _make_var(content: OutputContent) -> Any:
    """For the columns of `X`: all the input's features beside scores, or else those that were denoised."""
    shard = content.first_shard
    names = get_feature_names(content.source) if content.holds_scores else content.feature_names
    frame = pandas.DataFrame(index=make_index(deduplicate_names(names)))
    if not shard.features:  # an empty shard
        return frame
    columns = list(shard.features) if content.holds_scores else _get_analysed_columns(content)
    if shard.is_anndata and (prefix := _get_var_prefix(shard)) is not None:
        with cast("TreeShard", shard).open_root() as root:
            if "_index" in (var := root[f"{prefix}var"]).attrs:
                return anndata.io.read_elem(var).iloc[columns]
    for name, values in shard.feature_annotations.items():
        frame[name] = pandas.Series([values[column] for column in columns], frame.index, object)
    return frame


def _write_input_matrix(root: Any, content: OutputContent, check_errors: Callable[[], None]) -> None:
    """`X`, sparse if the input is."""
    source, width = content.source, content.source.n_features
    dtype = np.dtype(np.float32) if source.dtype.name in ("float16", "bfloat16") else source.dtype
    chunks = source.iter_chunks(content.block_bytes)
    if source.density is None:
        array = create_resizable_array(root, "X", dtype, width)
        step = max(content.block_bytes // (width * dtype.itemsize), 1)
        for chunk in chunks:
            for rows in (chunk.data[start : start + step] for start in range(0, chunk.data.shape[0], step)):
                append_rows(array, rows.toarray() if is_sparse(rows) else rows)
                check_errors()
        return
    matrix = set_encoding(root.create_group("X"), "csr_matrix", "0.1.0")
    entry_count = sum((shard.density or 0) * shard.expected_rows * shard.width for shard in source.shards)
    index_dtype = np.int32 if entry_count < 2**30 else np.int64
    values = create_resizable_array(matrix, "data", dtype)
    indices, indptr = (create_resizable_array(matrix, name, index_dtype) for name in ("indices", "indptr"))
    append_rows(indptr, np.zeros(1))
    for chunk in chunks:
        append_rows(indptr, chunk.data.indptr[1:].astype(np.int64) + len(values))
        append_rows(values, chunk.data.data)
        append_rows(indices, chunk.data.indices)
        check_errors()
    matrix.attrs["shape"] = (len(indptr) - 1, width)


def _write_model(root: Any, content: OutputContent, copies_input: bool) -> None:
    """As in scanpy, columns that were not analysed have loadings of 0."""
    model, shard = content.model, content.first_shard
    loadings, prefix = np.ascontiguousarray(model.rotation), _get_var_prefix(shard) if copies_input else ""
    if copies_input or content.holds_scores:
        loadings = np.zeros((shard.width if copies_input else content.source.n_features, model.n_components))
        loadings[_get_analysed_columns(content) if copies_input else content.feature_indices] = model.rotation
    parameters = {"zero_center": model.center, "mask_var": model.mask_name, "preprocess": model.preprocess}
    summary = {
        "variance": model.explained_variance,
        "variance_ratio": model.explained_variance_ratio,
        "params": {name: value for name, value in parameters.items() if value is not None},
    }
    require_mapping(root, "varm").pop("PCs", None)  # those of an earlier PCA
    if prefix is None:
        summary["components"] = loadings
    else:
        anndata.io.write_elem(require_mapping(root, f"{prefix}varm"), "PCs", loadings)
    anndata.io.write_elem(require_mapping(root, "uns"), "pca", summary)
