"""Arrays of any number of axes as a matrix: leading axes index samples, and trailing axes index features."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpupca.errors import InputError

type Shape = tuple[int, ...]


def split_axes(
    shape: Sequence[int], n_feature_axes: int | None, transposed: bool = False, origin: str = "The input"
) -> tuple[Shape, Shape]:
    """The shapes of the sample axes and of the feature axes. A `transposed` matrix has features in rows."""
    shape, axis_count = tuple(shape), len(shape)
    if axis_count < 2:
        raise InputError(
            f"Expected a 2-D array, got shape {shape}. Reshape your data: "
            "reshape(-1, 1) for a single feature, or reshape(1, -1) for a single sample."
        )
    if transposed and axis_count > 2:
        raise InputError(
            f'{origin} has shape {shape}, and features="rows" applies only to a 2-D array; '
            "move the feature axes last and set n_feature_axes."
        )
    if n_feature_axes is None and axis_count > 2:
        readings = ", or ".join(
            f"n_feature_axes={count} for {math.prod(shape[:-count]):,} samples "
            f"of {math.prod(shape[-count:]):,} features"
            for count in range(axis_count - 1, 0, -1)
        )
        raise InputError(f"{origin} has shape {shape}, which is not a 2-D array; set {readings}.")
    count = 1 if n_feature_axes is None else n_feature_axes
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not 0 < count < axis_count:
        raise InputError(
            f"n_feature_axes={n_feature_axes!r} must be an integer from 1 to {axis_count - 1} for shape {shape}, "
            "so that at least one axis indexes samples."
        )
    return (shape[1:], shape[:1]) if transposed else (shape[:-count], shape[-count:])


def iter_sample_slices(sample_shape: Shape, max_rows: int) -> Iterator[tuple[slice, ...]]:
    """Indices of consecutive runs of at most `max_rows` samples, in C order. Each keeps every axis."""
    if not math.prod(sample_shape):
        return
    axis = next(i for i in range(len(sample_shape)) if math.prod(sample_shape[i + 1 :]) <= max_rows)
    length, step = sample_shape[axis], max_rows // math.prod(sample_shape[axis + 1 :])
    for outer in np.ndindex(sample_shape[:axis]):
        for start in range(0, length, step):
            yield *(slice(i, i + 1) for i in outer), slice(start, min(start + step, length))
