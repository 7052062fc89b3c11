"""Between the shapes of users' arrays and the (n, d) matrix that a model is applied to."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from gpupca.backends import is_sparse
from gpupca.errors import InputError
from gpupca.model.parameters import ModelParameters
from gpupca.sources import ArraySource, Source, open_source


def add_sample_axis(model: ModelParameters, data: Any, is_scores: bool) -> tuple[Any, bool]:
    """`data` with a sample axis of length 1 if it is a single sample, and whether it was."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], numbers.Real):
        data = np.asarray(data)
    shape = () if hasattr(data, "columns") else tuple(getattr(data, "shape", ()))
    if is_scores:
        is_single = shape == (model.n_components,)
    else:
        d = model.n_features if model.feature_mask is None else len(model.feature_mask)
        is_single = shape == (d,) or shape == model.feature_shape
    if not is_single or getattr(data, "dtype", None) == np.dtype(object):
        return data, False
    if hasattr(data, "iloc"):  # a pandas Series, whose labels are matched like a frame's
        return (data.to_frame() if model.features == "rows" else data.to_frame().T), True
    if is_sparse(data) or not hasattr(data, "__dlpack__"):
        data = data.toarray() if is_sparse(data) else np.asarray(data)
    return (data[..., None] if model.features == "rows" else data[None]), True


def open_scores(model: ModelParameters, scores: Any, memory: int | str | None) -> Source:
    """Scores of no components become one score of 0, since a source must have a feature."""
    has_sample_axes = len(getattr(scores, "shape", ())) > 2
    if not model.n_components:
        source = ArraySource(scores, transposed=model.features == "rows")
        check_width(model, source, 0, "components")
        zeros = source.data_backend.xp.zeros((source.n_rows, 1), source.dtype)
        scores = source.restore_result(zeros.T if model.features == "rows" else zeros)
    return open_source(
        scores, features=model.features, n_feature_axes=1 if has_sample_axes else None, memory=memory
    )


def check_detached(source: Source) -> None:
    if source.requires_grad:
        raise InputError(
            "The tensor requires a gradient, which gpupca does not propagate; pass tensor.detach(), or apply "
            "the matrix and bias of model.affine() in torch."
        )


def check_width(model: ModelParameters, source: Source, expected: int, unit: str) -> None:
    if source.n_features != expected:
        count = model.n_components if unit == "components" else expected
        raise InputError(
            f"The input has {source.n_features} {model.features}, and the model has {count} {unit}; "
            f"pass data with one {model.features[:-1]} for each."
        )


def check_feature_shape(model: ModelParameters, source: Source) -> None:
    if source.feature_shape and model.feature_shape and source.feature_shape != model.feature_shape:
        raise InputError(
            f"The input's samples have shape {source.feature_shape}, and the model's have {model.feature_shape}; "
            "put the feature axes in the fitted order."
        )


def restore_axes(model: ModelParameters, result: Any, source: Source, has_features: bool) -> Any:
    """An (n, width) result with the input's sample axes and, if `has_features`, the model's feature axes."""
    feature_shape = model.feature_shape if has_features else None
    samples, features = source.sample_shape or result.shape[:1], feature_shape or result.shape[1:]
    if model.features == "rows":
        result, samples, features = result.T, features, samples
    return result.reshape((*samples, *features)) if len(samples) + len(features) > 2 else result
