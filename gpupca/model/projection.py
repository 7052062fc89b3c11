"""A model's maps, prepared for one dtype and layout of input, as steps that run on a chunk."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpupca.backends import AffineMap, Array, Backend, Centring, get_array_backend, is_sparse
from gpupca.backends.base import SHORT_RUN
from gpupca.backends.dtypes import FLOAT32, FLOAT64, get_result_dtype, is_low_precision
from gpupca.errors import InputError
from gpupca.model.parameters import ModelParameters
from gpupca.sources import Chunk, Source
from gpupca.sources.preprocessing import Preprocessing
from gpupca.stats.inspection import check_finite
from gpupca.stats.numerics import expand_columns

_MAX_CACHED = 8  # projections of one model


@dataclass(frozen=True, eq=False)
class Projection:
    """`preprocessing`, `affine_map`, and `then` another projection or the normalisation of each row.

    Call it with a chunk and a backend. The result is where the chunk's data is.
    """

    affine_map: AffineMap
    precision: np.dtype
    dtype: np.dtype  # of the result
    width: int
    then: Projection | None = None
    normalize: bool = False
    nan_columns: np.ndarray | None = None  # indices of the result's columns that have no value
    preprocessing: Preprocessing | None = None

    def __call__(self, chunk: Chunk, backend: Backend) -> Array:
        if self.preprocessing:
            return self.preprocessing.map_subchunks(self.project_chunk, chunk, backend)
        return self.project_chunk(chunk, backend)

    def project_chunk(self, chunk: Chunk, backend: Backend) -> Array:
        """All but the preprocessing."""
        data, precision = chunk.data, self.precision
        # A stream's later blocks may be wider than its first, and SciPy sums a sparse row sequentially.
        if precision == FLOAT32 and (
            not is_low_precision(data.dtype) or (is_sparse(data) and _has_long_rows(data))
        ):
            precision = FLOAT64
        out, is_finite = backend.project_rows(data, self.affine_map, precision, self.dtype)
        if not is_finite:
            out = self._project_extreme_values(chunk, backend)
        if self.then is not None:
            return self.then.project_chunk(Chunk(out), backend)
        if self.nan_columns is not None:
            out[:, get_array_backend(out).asarray(self.nan_columns)] = np.nan
        if self.normalize and self.width:
            for subchunk in Preprocessing("l2").iter_subchunks(Chunk(out), get_array_backend(out)):
                out[subchunk.start : subchunk.start + len(subchunk.data)] = subchunk.data
        return out if out.shape[1] == self.width else out[:, : self.width]

    def expand_result(self, mask: np.ndarray) -> Projection:
        """The projection whose result has a column for each entry of `mask`, with NaN where that is False."""
        if self.then is not None:
            return replace(self, width=len(mask), then=self.then.expand_result(mask))
        fitted = np.flatnonzero(mask)
        centring, matrix, bias = self.affine_map.centring, self.affine_map.matrix, self.affine_map.bias
        assert bias is not None
        expanded = expand_columns(np.vstack([matrix, bias]), fitted, len(mask))
        nan_columns = np.r_[
            np.flatnonzero(~mask), fitted[[] if self.nan_columns is None else self.nan_columns]
        ]
        affine_map = AffineMap(centring, expanded[:-1], expanded[-1])
        return replace(self, affine_map=affine_map, width=len(mask), nan_columns=nan_columns)

    def _project_extreme_values(self, chunk: Chunk, backend: Backend) -> Array:
        """Tells invalid input and overflow from results that are merely huge."""
        missing = self.affine_map.centring.missing
        check_finite(chunk, missing)
        out, _ = backend.project_rows(chunk.data, self.affine_map, FLOAT64, self.dtype)
        xp = get_array_backend(out).xp
        if xp.isinf(out).any() or (missing != "drop" and xp.isnan(out).any()):
            raise InputError(f"The result overflows {self.dtype}; scale the data down.")
        return out


def _has_long_rows(matrix: Array) -> bool:
    return matrix.shape[1] > SHORT_RUN and int((matrix.indptr[1:] - matrix.indptr[:-1]).max()) > SHORT_RUN


# Preparing a projection costs more than applying it to a few rows. It is cached here so that a model never changes.
_cache: WeakKeyDictionary[ModelParameters, dict[tuple[Any, ...], Projection]] = WeakKeyDictionary()


def get_projection(
    model: ModelParameters, method: str, source: Source, whiten: bool, missing: str, epsilon: float
) -> Projection:
    """For "transform", "inverse_transform", "denoise" or "whiten_zca" of the preprocessed `source`."""
    key = (method, source.dtype, source.density is not None, whiten, missing, epsilon)
    cached = _cache.setdefault(model, {})
    if (projection := cached.get(key)) is None:
        if len(cached) >= _MAX_CACHED:
            cached.clear()
        with np.errstate(all="ignore"):
            projection = cached[key] = _make_projection(model, *key)
    return replace(projection, preprocessing=source.preprocessing) if source.preprocessing else projection


def _make_projection(
    model: ModelParameters,
    method: str,
    stored: np.dtype,
    sparse: bool,
    whiten: bool,
    missing: str,
    epsilon: float,
) -> Projection:
    dtype = get_result_dtype(stored)
    if method == "transform":
        scores = _make_forward(model, compute_score_matrix(model, whiten), stored, sparse, missing)
        return replace(scores, normalize=model.normalize_scores)
    if method == "whiten_zca":
        roots = np.hypot(model.stretch, np.sqrt(epsilon))
        factors = np.divide(1, roots, out=np.zeros(len(roots)), where=roots > 0)
        backward = _make_backward(model, model.components, np.zeros(model.n_features), dtype, missing)
    else:
        factors = model.stretch if whiten and method == "inverse_transform" else np.ones(model.n_components)
        matrix = model.components * model.inverse_feature_gain * factors[:, None]
        backward = _make_backward(model, matrix, model.mean, dtype, missing)
    if method == "inverse_transform":
        return backward
    forward = _make_forward(model, compute_score_matrix(model, False) * factors, stored, sparse, missing)
    return replace(forward, width=model.n_features, then=backward)


def compute_score_matrix(model: ModelParameters, whiten: bool) -> np.ndarray:
    """(d, k) from centred rows to scores."""
    matrix = model.rotation * model.feature_gain[:, None]
    if whiten:
        matrix *= np.divide(1, model.stretch, out=np.zeros(model.n_components), where=model.stretch > 0)
    return matrix


def _make_forward(
    model: ModelParameters, matrix: np.ndarray, stored: np.dtype, sparse: bool, missing: str
) -> Projection:
    """The precision and shift are the cheapest that keep each score accurate relative to its standard deviation."""
    dtype, mean, gain = get_result_dtype(stored), model.shift + model.offset, model.feature_gain
    is_real = model.stretch > 0
    components = model.components if is_real.all() else model.components[is_real]

    def compute_amplification(sizes: np.ndarray) -> float:
        """Of rounding errors in values of these sizes."""
        scaled = sizes * gain / (model.stretch[0] if len(components) else 1)
        norms = np.sqrt(np.einsum("ij,ij,j->i", components, components, scaled * scaled))
        return float((norms * (model.stretch[:1] / model.stretch[is_real])).max(initial=0))

    is_float32 = dtype == FLOAT32 and compute_amplification(model.deviation) <= 50
    precision = FLOAT32 if is_float32 and _fits_float32(matrix, mean, model.deviation, gain) else FLOAT64
    # Skipping the shift loses eps * mean / stretch.
    is_near = is_real.all() and compute_amplification(mean) <= (4 if precision == FLOAT32 else 1e3)
    far = False if is_near else np.abs(mean) > 2 * model.deviation if sparse else True
    centring, bias = model.make_centring(precision, far=far, missing=missing)
    if not model.n_components:  # a column of zeros still shows invalid input
        matrix = np.zeros((model.n_features, 1))
    affine_map = AffineMap(centring, np.ascontiguousarray(matrix), None if bias is None else bias @ matrix)
    return Projection(affine_map, precision, dtype, model.n_components)


def _make_backward(
    model: ModelParameters, matrix: np.ndarray, bias: np.ndarray, dtype: np.dtype, missing: str
) -> Projection:
    if not model.n_components:
        matrix = np.zeros((1, model.n_features))
    precision = dtype if _fits_float32(matrix, bias, model.scale) else FLOAT64
    affine_map = AffineMap(Centring(missing="drop" if missing == "drop" else "error"), matrix, bias)
    nan_columns = None if model.absent_features is None else np.flatnonzero(model.absent_features)
    return Projection(affine_map, precision, dtype, model.n_features, nan_columns=nan_columns)


def _fits_float32(*arrays: np.ndarray) -> bool:
    """Whether the arrays' largest values cannot overflow or underflow in a product."""
    return all(
        1e-15 < size < 1e15 for array in arrays if (size := max(array.max(initial=0), -array.min(initial=0)))
    )
