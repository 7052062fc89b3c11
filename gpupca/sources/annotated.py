"""AnnData objects, in memory or backed by a file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.backends import is_sparse
from gpupca.errors import InputError
from gpupca.sources.base import Source, format_names, match_names
from gpupca.sources.labels import matches_by_name
from gpupca.sources.sliced import SlicedSource

_DEFAULT_MASK = "highly_variable"


def is_anndata(data: Any) -> bool:
    return hasattr(type(data), "var_names") and hasattr(type(data), "obs_names")


def get_matrix(adata: Any, key: str | None) -> tuple[Any, Any]:
    """The matrix `key` (X, a layer, a member of `obsm` or `raw`), and the table of its features if it has one."""
    group, _, name = (key or "X").strip("/").partition("/")
    if group == "X":
        matrix, var = adata.X, adata.var
    elif group == "raw" and name in ("", "X") and adata.raw is not None:
        matrix, var = adata.raw.X, adata.raw.var
    elif (layer := name if group == "layers" else key) in adata.layers:
        matrix, var = adata.layers[layer], adata.var
    else:
        matrix, var = adata.obsm.get(name if group == "obsm" else key), None
    if matrix is None:
        layers = format_names([layer for layer in adata.layers if layer is not None]) or "none"
        raise InputError(
            f"The AnnData has no matrix {key or 'X'!r} (its layers: {layers}); pass one that it has."
        )
    return matrix, var


def is_backed_sparse(data: Any) -> bool:
    return hasattr(data, "to_memory") and hasattr(data, "group") and not is_sparse(data)


def open_backed_sparse(matrix: Any, transposed: bool) -> Source:
    """A sparse matrix that anndata reads from its file on demand."""
    if (matrix.format == "csc") != transposed:
        raise InputError(
            f"The backed matrix is {matrix.format.upper()}, which cannot be read one sample at a time; "
            "pass the file's path, or load it with to_memory()."
        )
    source = SlicedSource(matrix.__getitem__, matrix.shape, matrix.dtype, transposed=transposed)
    source.reads_storage = True
    source.density = matrix.group["data"].shape[0] / max(math.prod(matrix.shape), 1)
    return source


def annotate_source(source: Source, var: Any, names: Sequence[str] | None, mask: str | None) -> Source:
    """`source` with the feature names in `var`, or only `names`, and with the mask in its column `mask`."""
    from gpupca.sources.files.columns import deduplicate_names

    source.feature_names = all_names = deduplicate_names(list(map(str, var.index)))
    positions: Any = slice(None)
    if names is not None and all_names != tuple(names) and matches_by_name(all_names, names):
        source, positions = source.select_features(names), match_names(all_names, names, "The AnnData")
    if mask == "none" or (mask is None and _DEFAULT_MASK not in var):
        return source
    mask = mask or _DEFAULT_MASK
    if mask not in var or (values := np.array(var[mask])).dtype != bool:
        choices = [str(name) for name, kind in var.dtypes.items() if kind.kind == "b"]
        raise InputError(
            f"mask={mask!r} must name a boolean column of var without missing values; "
            f"use {format_names([*choices, 'none'])}."
        )
    source.feature_mask, source.mask_name = values[positions], mask
    return source
