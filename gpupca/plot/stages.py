"""The geometry figure: white data, stretched, then rotated."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpupca.diagnostics.components import has_input_units
from gpupca.diagnostics.stages import compute_stages, select_view_features
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.plot.annotations import draw_arrow
from gpupca.plot.canvas import (
    BLUE,
    DASHES,
    MUTED_COLOR,
    ORANGE,
    TEXT_COLOR,
    choose_axis_unit,
    create_pyplot_figure,
    open_file_figure,
    prepare_axes,
    resolve_survey,
)
from gpupca.plot.text import PLAIN_TEXT, format_feature_name
from gpupca.util.atomic import replace_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIGURE_SIZE, _MAX_POINTS = (10.5, 3.6), 400
_RADIUS = 2  # of the ellipse, in standard deviations
_FORMATS = (".png", ".svg", ".pdf")


def draw_stage(model: Model, X: Any, stage: int, ax: Axes) -> None:
    """One panel of `geometry`, counted from 0."""
    (matrix, origin), ax = compute_stages(model)[stage], prepare_axes(ax)
    white = np.empty((0, 2)) if X is None else resolve_survey(model, X).sample.white[:_MAX_POINTS]
    unit, unit_suffix = choose_axis_unit(model.stretch[0] if stage else 1)
    # Panels of similar extent use one scale, so that the stretch is visible. Far outliers are clipped.
    sizes = [np.hypot(*other.matrix).max() for other in compute_stages(model)]
    half_width = 1.7 * _RADIUS * max(size for size in sizes if size <= 2.5 * sizes[stage]) / unit
    matrix, origin = matrix / unit, origin / unit
    angles = np.linspace(0, 2 * np.pi, 97)
    ellipse = _RADIUS * np.c_[np.cos(angles), np.sin(angles)] @ matrix
    points = white @ matrix
    if np.abs(origin).max() > 1e9 * half_width:  # the points would round to the mean
        origin, unit_suffix = 0 * origin, " − mean" + unit_suffix
    ax.scatter(points[:, 0] + origin[0], points[:, 1] + origin[1], s=9, color=BLUE, alpha=0.4, linewidths=0)
    ax.plot(*(ellipse + origin).T, color=TEXT_COLOR, linewidth=1.2)
    if stage:
        ax.axline(tuple(origin), tuple(origin + matrix[0]), color=ORANGE, linewidth=0.9, linestyle=DASHES)
    for direction, color in zip(_RADIUS * matrix, (ORANGE, TEXT_COLOR), strict=True):
        draw_arrow(ax, origin, origin + direction, color, 1.8)
    (left, bottom), (right, top) = origin - half_width, origin + half_width
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    ax.locator_params(nbins=5)

    has_mean = model.center and has_input_units(model)
    title = ("White data:  D", "Stretched:  S D", "Rotated:  R S D" + " + mean" * has_mean)[stage]
    ax.set_title(title, loc="left", fontweight="bold")
    features = [
        format_feature_name(model, j, 20, noun="coordinate") + ", scaled" * (not has_input_units(model))
        for j in select_view_features(model)
    ]
    x_label, y_label = (["PC1, whitened", "PC2, whitened"], ["PC1", "PC2"], features)[stage]
    ax.set_xlabel(x_label + unit_suffix, color=MUTED_COLOR, **PLAIN_TEXT)
    ax.set_ylabel(y_label + unit_suffix, color=MUTED_COLOR, **PLAIN_TEXT)


def geometry(model: Model, X: Any = None, ax: Any = None) -> list[Axes]:
    """White data, stretched by S and rotated by R, with the covariance ellipse and the first principal line.

    `ax` is three axes, or one to divide in three; the three are returned. With more than two features, the
    last panel shows what two components give for the two features that show them best.
    """
    count = len(compute_stages(model))
    if ax is not None and np.size(ax) not in (1, count):
        raise InputError(f"The geometry has three panels, and got {np.size(ax)} axes; pass one or three.")
    survey = None if X is None else resolve_survey(model, X)
    axes = list(np.ravel(create_pyplot_figure(_FIGURE_SIZE).subplots(1, count) if ax is None else ax))
    if len(axes) == 1:
        axes[0].set_axis_off()
        axes = [axes[0].inset_axes((0.06 + stage / count, 0.1, 0.25, 0.8)) for stage in range(count)]
    for stage, axis in enumerate(axes):
        draw_stage(model, survey, stage, axis)
    return axes


def save_geometry(path: str | os.PathLike[str], model: Model, X: Any = None) -> None:
    """Write `geometry` to a PNG, SVG or PDF file."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"Cannot write a figure to {path}; end the name with one of {', '.join(_FORMATS)}.")
    with replace_atomically(path) as temporary_path, open_file_figure(_FIGURE_SIZE, "geometry") as figure:
        geometry(model, X, figure.subplots(1, 3, gridspec_kw={"wspace": 0.08}))
        figure.savefig(temporary_path, format=Path(path).suffix[1:].lower(), dpi=130)
