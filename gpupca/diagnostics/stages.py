"""The stages of `X = R S D + mean`, in the plane of the first two components."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpupca.diagnostics.components import get_rank, has_input_units
from gpupca.errors import InputError
from gpupca.model import Model


class Stage(NamedTuple):
    """Maps white points, in rows, to `points @ matrix + origin`."""

    matrix: np.ndarray  # (2, 2)
    origin: np.ndarray  # (2,)


def select_view_features(model: Model) -> list[int]:
    """The indices, in order, of two features on whose plane PC1 and PC2 span a large area."""
    first, second = model.components[:2]
    pivot = int(np.abs(first).argmax())
    areas = first[pivot] * second - second[pivot] * first
    return sorted([pivot, int(np.abs(areas).argmax())])


def compute_stages(model: Model) -> tuple[Stage, Stage, Stage]:
    """D, S D, and R S D + mean on `select_view_features`. Gains are not undone, so that R stays a rotation."""
    if (rank := get_rank(model)) < 2:
        raise InputError(
            f"The geometry needs two components with variance, and the model has {rank}; fit more."
        )
    features, stretch, zero = select_view_features(model), np.diag(model.stretch[:2]), np.zeros(2)
    mean = model.mean[features] if has_input_units(model) else zero
    return Stage(np.eye(2), zero), Stage(stretch, zero), Stage(stretch @ model.components[:2, features], mean)
