"""`gpupca.pp.pca`: a drop-in for `scanpy.pp.pca`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends.dtypes import get_result_dtype
from gpupca.errors import InputError, InputTypeError
from gpupca.fitting import check_rereadable, fit_transform
from gpupca.model.score_variance import compute_score_variance
from gpupca.options import format_value
from gpupca.sources import open_source
from gpupca.sources.annotated import is_anndata
from gpupca.validation import check_sample_weight

__all__ = ["PcaResult", "pca"]

_DEFAULT_COMPONENT_COUNT = 50
_UNSET: Any = "<highly_variable, if var has it>"


class PcaResult(NamedTuple):
    embedding: Any  # (n, k)
    loadings: np.ndarray  # (d, k)


def pca(
    data: Any,
    n_comps: int | None = None,
    *,
    use: Any = None,
    zero_center: bool = True,
    svd_solver: str | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    rng: Any = None,
    return_info: bool = False,
    mask: Any = _UNSET,
    dtype: Any = "float32",
    out: Any = False,
    key_added: str | None = None,
    copy: bool = False,
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: Any = _UNSET,
    random_state: Any = None,
    **options: Any,
) -> Any:
    """Fill `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]` of an AnnData, or return the scores of a matrix.

    The parameters are scanpy's. `svd_solver`, `chunked`, `chunk_size`, `rng` and `random_state` have no effect:
    every fit is exact, and reads its data in chunks. `options` are keywords of `gpupca.fit`; with
    `preprocess="lognorm"`, raw counts need no normalisation first, and stay unchanged.
    """
    is_annotated = is_anndata(data)
    group, name = _resolve_input(use, layer, obsm)
    if not is_annotated and (group or out is not False):
        raise InputTypeError(f"use, layer, obsm and out apply only to AnnData, not to {type(data).__name__}.")
    if mask is not _UNSET and mask_var is not _UNSET:
        raise InputTypeError("Pass either mask or mask_var, not both.")
    if copy and out is True:
        raise InputError("copy=True returns a filled AnnData and out=True fills none; set only one.")
    embedding_key, loadings_key, uns_key = _resolve_outputs(out, key_added)
    mask = mask_var if mask is _UNSET else mask
    mask = None if mask is _UNSET else "none" if mask is None else _resolve_mask(mask)
    check_rereadable("pca reads the data twice", data)
    open_options = {key: options[key] for key in ("features", "n_feature_axes", "memory") if key in options}
    source = open_source(data, mask=mask, fitted_key=group and f"{group}/{name}", **open_options)
    if n_comps is None:
        width = source.n_features if source.feature_mask is None else int(source.feature_mask.sum())
        n_comps = min(min(source.expected_rows or width, width) - 1, _DEFAULT_COMPONENT_COUNT)
    model, scores = fit_transform(source, n_comps, **{"center": zero_center} | options)
    variance, ratio = model.explained_variance, model.explained_variance_ratio
    if not model.center:
        if (weights := options.get("sample_weight")) is not None:
            source = source.attach_weights(check_sample_weight(weights))
        variance, ratio = compute_score_variance(model, source, options.get("device"), options.get("memory"))
    fitted_dtype = get_result_dtype(source.dtype)
    variance, ratio, scores = (
        variance.astype(fitted_dtype),
        ratio.astype(fitted_dtype),
        _cast_scores(scores, dtype),
    )
    if not is_annotated:
        return (scores, model.components.astype(fitted_dtype), ratio, variance) if return_info else scores
    loadings = model.expand_features(model.components).T.astype(fitted_dtype, order="C")
    if out is True:
        return PcaResult(scores, loadings)
    adata = (data.to_memory(copy=True) if data.isbacked else data.copy()) if copy else data
    parameters = {"zero_center": model.center, "mask_var": source.mask_name or source.feature_mask}
    parameters |= {{"layers": "layer"}.get(group, group): name} if group else {}
    summary = {"params": parameters, "variance": variance, "variance_ratio": ratio}
    adata.obsm[embedding_key] = scores
    if group == "obsm":
        summary["components"] = loadings
    elif loadings_key is not None:
        adata.varm[loadings_key] = loadings
    adata.uns[uns_key] = summary
    return adata if copy else None


def _cast_scores(scores: Any, dtype: Any) -> Any:
    try:
        with np.errstate(over="raise"):
            return scores if scores.dtype == dtype else scores.astype(dtype)
    except FloatingPointError:
        raise InputError(f'The scores overflow dtype={dtype!r}; set dtype="float64".') from None


def _resolve_input(use: Any, layer: str | None, obsm: str | None) -> tuple[str | None, str | None]:
    """The member of the AnnData that holds the matrix, and its name there; None and None for X."""
    choices = [(group, name) for group, name in (("layers", layer), ("obsm", obsm)) if name is not None]
    if use is not None:
        choices.append(_resolve_accessor("use", use, ("X", "layers", "obsm")))
    if len(choices) > 1:
        raise InputTypeError("Pass only one of use, layer and obsm.")
    return choices[0] if choices and choices[0][0] != "X" else (None, None)


def _resolve_mask(mask: Any) -> Any:
    """A column name or a boolean array."""
    if isinstance(mask, str):
        return mask.removeprefix("var.")
    return _resolve_accessor("mask", mask, ("var",))[1] if hasattr(mask, "acc") else mask


def _resolve_outputs(out: Any, key_added: str | None) -> tuple[str, str | None, str]:
    """The keys in `obsm`, `varm` and `uns`."""
    if isinstance(out, bool):
        return ("X_pca", "PCs", "pca") if key_added is None else (key_added,) * 3
    if key_added is not None:
        raise InputTypeError("Pass either out or key_added, not both.")
    if not isinstance(out, Mapping):
        return (_resolve_accessor("out", out, ("obsm",))[1],) * 3
    if "embedding" not in out or out.keys() - {"embedding", "loadings"}:
        raise InputTypeError(f'out has the keys {list(out)}; give "embedding", and optionally "loadings".')
    key = _resolve_accessor("out", out["embedding"], ("obsm",))[1]
    loadings_key = _resolve_accessor("out", out["loadings"], ("varm",))[1] if "loadings" in out else None
    return key, loadings_key, "pca" if key == "X_pca" else key


def _resolve_accessor(parameter: str, accessor: Any, groups: tuple[str, ...]) -> tuple[str, str]:
    """The member and the name that an accessor of `anndata.acc`, or a string like "layers.counts", refers to."""
    if isinstance(accessor, str):
        group, _, name = accessor.partition(".")
    elif hasattr(accessor, "acc"):  # a column, such as A.var["highly_variable"]
        group, name = getattr(accessor.acc, "dim", ""), accessor.idx
    else:
        name = getattr(accessor, "k", "")
        group = f"{accessor.dim}m" if hasattr(accessor, "dim") else "X" if name is None else "layers"
    if group not in groups or not (name or group == "X"):
        raise InputTypeError(
            f'{parameter}={format_value(accessor)} must refer to {" or ".join(groups)}, as "{groups[-1]}.name" does.'
        )
    return group, name
