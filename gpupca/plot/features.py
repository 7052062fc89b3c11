"""Figures of how the components relate to the features."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpupca.diagnostics.components import correlations, find_largest_magnitudes, select_arrow_features
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.plot.annotations import annotate_points, draw_arrow
from gpupca.plot.canvas import (
    BLUE,
    GREY,
    GRID_COLOR,
    ORANGE,
    TEXT_COLOR,
    check_rank,
    draw_origin_lines,
    prepare_axes,
)
from gpupca.plot.text import PLAIN_TEXT, format_component_name, format_feature_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 2000


def loadings(model: Model, component: int = 0, ax: Axes | None = None, *, top: int = 8) -> Axes:
    """The `top` largest loadings of one component, counted from 0, as bars by feature name."""
    if component < 0 or top < 1:
        raise InputError(f"component={component} must be 0 or more, and top={top} must be 1 or more.")
    check_rank(model, component + 1, f"A chart of PC{component + 1}")
    ax, row = prepare_axes(ax), model.components[component]
    features = find_largest_magnitudes(row, top)
    values, positions = row[features], np.arange(len(features))
    ax.barh(positions, values, 0.68, color=[BLUE if value > 0 else ORANGE for value in values])
    ax.set_yticks(
        positions, [format_feature_name(model, j, 22) for j in features], color=TEXT_COLOR, **PLAIN_TEXT
    )
    limit = 1.08 * np.abs(values).max()
    ax.set(xlim=(-limit, limit), ylim=(len(features) - 0.4, -0.6), xlabel="Loading")
    ax.set_title(format_component_name(model, component), loc="left", fontweight="bold")
    ax.locator_params(axis="x", nbins=4)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.grid(axis="x", color=GRID_COLOR)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return ax


def draw_feature_arrows(ax: Axes, model: Model, scale: np.ndarray | float) -> None:
    """Named arrows for the features' correlations with the first two components, times `scale`."""
    features = select_arrow_features(model)
    tips = correlations(model, 2).T[features] * scale
    for tip in tips:
        draw_arrow(ax, (0, 0), tip, TEXT_COLOR)
    annotate_points(ax, tips, [format_feature_name(model, j, 20) for j in features])


def correlation_circle(model: Model, ax: Axes | None = None) -> Axes:
    """Each feature's correlation with the first two components. Its squared length is the quality."""
    check_rank(model, 2, "A correlation circle")
    ax, points = prepare_axes(ax, (5.2, 5.2)), correlations(model, 2)
    from matplotlib.patches import Circle

    ax.add_patch(Circle((0, 0), 1, fill=False, color=GREY))
    draw_origin_lines(ax)
    if model.n_features > len(select_arrow_features(model)):
        sampled = np.random.default_rng(0).permutation(model.n_features)[:_MAX_POINTS]
        x, y = points[:, sampled]
        ax.scatter(x, y, s=14 if len(sampled) < 200 else 5, color=BLUE, alpha=0.35, linewidths=0)
    ticks, measure = np.linspace(-1, 1, 5), "Correlation" if model.center else "Cosine"
    ax.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15), xticks=ticks, yticks=ticks, aspect="equal")
    ax.set_xlabel(f"{measure} with {format_component_name(model, 0)}")
    ax.set_ylabel(f"{measure} with {format_component_name(model, 1)}")
    draw_feature_arrows(ax, model, 1.0)
    return ax
