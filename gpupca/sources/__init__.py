"""Row chunks from arrays, frames, streams, files and Dask. `open_source` picks the right source."""

from __future__ import annotations

import copy
import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import get_array_backend
from gpupca.errors import InputError
from gpupca.sources import annotated
from gpupca.sources.array import PLAIN_TYPE_CODES, ArraySource, convert_if_small, open_array, open_samples
from gpupca.sources.axes import split_axes
from gpupca.sources.base import Chunk, Source
from gpupca.sources.chunk import choose_chunk_bytes
from gpupca.sources.conversion import get_packing
from gpupca.sources.frame import open_columns
from gpupca.sources.frame_types import is_frame, wrap_frame
from gpupca.sources.interop import is_array_like, is_missing_value
from gpupca.sources.labels import align_series, align_to_features, is_default_labels, matches_by_name
from gpupca.sources.sliced import SlicedSource
from gpupca.sources.stream import StreamSource
from gpupca.util.limits import resolve_budget

__all__ = ["ArraySource", "Chunk", "Source", "is_single_pass", "open_source"]


@dataclass(frozen=True)
class _Request:
    """The arguments of `open_source`, under the names that `open_files` gives them."""

    features: str
    names: Sequence[str] | None
    n_feature_axes: int | None
    mask: str | None
    fitted_key: str | None
    fitted_options: Mapping[str, Any] | None
    fitted_feature_count: int | None
    memory: int | str | None

    @property
    def transposed(self) -> bool:
        return self.features == "rows"

    @property
    def key(self) -> str | None:
        return (self.fitted_options or {}).get("key") or self.fitted_key


def open_source(
    data: Any,
    *,
    features: str = "columns",
    names: Sequence[str] | None = None,
    n_feature_axes: int | None = None,
    mask: Any = None,
    fitted_key: str | None = None,
    fitted_options: Mapping[str, Any] | None = None,
    fitted_feature_count: int | None = None,
    memory: int | str | None = None,
) -> Source:
    """Open and validate anything that `gpupca.fit` takes as data.

    If it has feature names, `names` selects and orders them. `mask` is a (d,) boolean array, the name of a
    column of AnnData's `var`, "none", or None for `highly_variable`. `fitted_key` and `fitted_options` repeat
    the choices that a model was fitted with, and `fitted_feature_count` is the length of vectors that are all null.
    `memory` is the budget for what is loaded or converted on opening.
    """
    is_plain = type(data) is np.ndarray and data.ndim == 2 and data.dtype.char in PLAIN_TYPE_CODES
    if is_plain and data.size and n_feature_axes is None and mask is None:
        return ArraySource(data, transposed=features == "rows")
    mask_name = mask if mask is None or isinstance(mask, str) else "none"
    request = _Request(
        features, names, n_feature_axes, mask_name, fitted_key, fitted_options, fitted_feature_count, memory
    )
    source = _open_selected(data, request)
    if source.column_ranges is not None:
        source.column_ranges.check_spans()
    if isinstance(source, SlicedSource | StreamSource):
        source = convert_if_small(source, choose_chunk_bytes(resolve_budget(memory), source.n_features))
    if mask_name is not mask:
        source = copy.copy(source)
        source.feature_mask, source.mask_name = _convert_mask(mask, source), None
    elif mask not in (None, "none") and source.feature_mask is None:
        raise InputError(
            f"mask={mask!r} names a column of var, which only AnnData has; pass a boolean array."
        )
    if source.feature_mask is not None and not source.feature_mask.any():
        raise InputError(
            f'The mask {source.mask_name or "array"} selects no feature; correct it, or set mask="none".'
        )
    return source


def is_single_pass(data: Any) -> bool:
    """Whether opening `data` may consume part of it, as with a generator. This consumes nothing."""
    if isinstance(data, list | tuple):
        return any(issubclass(kind, Iterator) for kind in set(map(type, data)))
    return _is_stream(data) and (isinstance(data, Iterator) or not isinstance(data, Sized))


def _open_selected(data: Any, request: _Request) -> Source:
    source, names = _open_by_type(data, request), request.names
    own_names = source.feature_names
    if (
        names is not None
        and own_names is not None
        and own_names != tuple(names)
        and matches_by_name(own_names, names)
    ):
        source = source.select_features(names)
    if source.n_features == 0:
        raise InputError(
            f"The input has 0 feature(s) (shape=({source.n_rows}, 0)) while a minimum of 1 is required."
        )
    return source


def _open_by_type(data: Any, request: _Request) -> Source:
    transposed, n_feature_axes = request.transposed, request.n_feature_axes
    if isinstance(data, Source):
        return data.apply_layout(
            features=request.features,
            n_feature_axes=n_feature_axes,
            mask=request.mask,
            names=request.names,
            fitted_options=request.fitted_options,
        )
    is_list = isinstance(data, list | tuple)
    first = data[0] if is_list and data else data
    if isinstance(first, str | os.PathLike):
        return _open_files(data, request)
    if is_list:
        if len(getattr(first, "shape", ())) > (n_feature_axes or 1):
            return _open_stream(data, request)
        if any(issubclass(kind, np.ndarray) for kind in set(map(type, data))):
            return open_samples(data, transposed, n_feature_axes)
        if hasattr(first, "iloc"):
            data = align_series(data)
    elif annotated.is_anndata(data):
        return _open_anndata(data, request)
    elif hasattr(data, "__dask_graph__") and data.__dask_graph__() is not None:
        return _open_dask(data, request)
    elif (frame := wrap_frame(data)) is not None:
        return open_columns(
            frame, transposed, request.names, n_feature_axes, request.key, request.fitted_feature_count
        )
    elif annotated.is_backed_sparse(data):
        return annotated.open_backed_sparse(data, transposed)
    elif _is_stream(data):
        return _open_stream(data, request)
    elif _holds_samples(data):
        return open_samples(data.tolist(), transposed, n_feature_axes)
    return open_array(data, transposed, n_feature_axes)


def _open_files(paths: Any, request: _Request) -> Source:
    from gpupca.sources.files import open_files

    try:
        return open_files(paths, **vars(request))
    except InputError:
        if request.names is None or not is_default_labels(request.names):
            raise
    return open_files(paths, **vars(replace(request, names=None)))  # default labels may match by position


def _holds_samples(data: Any) -> bool:
    """Whether `data` is a 1-D object array of vectors, as `to_numpy` of a column of them is."""
    if not isinstance(data, np.ndarray) or data.dtype != object or data.ndim != 1:
        return False
    return isinstance(next((cell for cell in data if not is_missing_value(cell)), None), np.ndarray | list)


def _is_stream(data: Any) -> bool:
    if isinstance(data, str | Source) or is_array_like(data) or annotated.is_anndata(data) or is_frame(data):
        return False
    # Mappings and open files are iterable too, but over keys and lines.
    is_iterable = isinstance(data, Iterable) or hasattr(type(data), "__arrow_c_stream__")
    return is_iterable and not (hasattr(type(data), "keys") or hasattr(data, "readline"))


def _open_stream(blocks: Any, request: _Request) -> Source:
    if hasattr(type(blocks), "__arrow_c_stream__"):
        import pyarrow as pa

        blocks = pa.RecordBatchReader.from_stream(blocks)

    def open_block(block: Any, names: Sequence[str] | None, feature_count: int | None) -> Source:
        feature_count = feature_count or request.fitted_feature_count
        return _open_selected(block, replace(request, names=names, fitted_feature_count=feature_count))

    return StreamSource(blocks, open_block, request.names)


def _open_anndata(adata: Any, request: _Request) -> Source:
    if request.transposed or request.n_feature_axes not in (None, 1):
        raise InputError('AnnData has one sample in each row; leave out features="rows" and n_feature_axes.')
    matrix, var = annotated.get_matrix(adata, request.key)
    source = _open_by_type(matrix, replace(request, names=None))
    return source if var is None else annotated.annotate_source(source, var, request.names, request.mask)


def _open_dask(data: Any, request: _Request) -> Source:
    from gpupca.sources.cluster import open_dask

    open_matrix = functools.partial(open_dask, transposed=request.transposed, names=request.names)
    if hasattr(data, "columns") or not isinstance(getattr(data, "shape", None), tuple):
        return open_matrix(data)
    import dask.array as da

    sample_shape, feature_shape = split_axes(data.shape, request.n_feature_axes, request.transposed)
    array = da.asanyarray(data)
    if packing := get_packing(data):
        array = array.map_blocks(packing.convert_values, dtype=packing.dtype)
    if array.ndim == 2:
        return open_matrix(array)
    source = open_matrix(array.reshape(math.prod(sample_shape), math.prod(feature_shape)))
    source.set_axes(sample_shape, feature_shape)
    return source


def _convert_mask(mask: Any, source: Source) -> np.ndarray:
    mask = align_to_features(mask, source.feature_names, "mask")
    backend = get_array_backend(mask)
    mask = np.array(mask if backend.xp is np else backend.to_host(mask))
    if mask.dtype != bool or mask.shape not in ((source.n_features,), source.feature_shape):
        raise InputError(
            f"mask has dtype {mask.dtype} and shape {mask.shape}; give one boolean for each feature, "
            f"in shape {source.feature_shape or (source.n_features,)}."
        )
    return mask.ravel()
