"""Arrows, and text annotations positioned so that they do not overlap or leave the axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpupca.plot.canvas import LABEL_FONT_SIZE, MUTED_COLOR, TEXT_COLOR
from gpupca.plot.text import PLAIN_TEXT, estimate_text_width

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINE_HEIGHT = 1.35 * LABEL_FONT_SIZE  # points
_ANGLE_OFFSETS = np.linspace(-np.pi, np.pi, 16, endpoint=False)
_DISTANCES = (3, 12, 24, 40, 60)


def draw_arrow(
    ax: Axes, start: Sequence[float], tip: Sequence[float], color: str, width: float = 1.1
) -> None:
    style = {"arrowstyle": "-|>", "color": color, "linewidth": width, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", (tip[0], tip[1]), (start[0], start[1]), arrowprops=style, zorder=4)


def annotate_points(ax: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Write each name near its point, preferably away from the origin. Call it once the limits are final."""
    figure = ax.figure.figure
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    ax.apply_aspect()
    points_per_pixel = 72 / figure.dpi
    low, high = ax.bbox.get_points() * points_per_pixel
    anchors, origin = (
        ax.transData.transform(points) * points_per_pixel,
        ax.transData.transform((0, 0)) * points_per_pixel,
    )
    centres, half_sizes = anchors.copy(), np.full(anchors.shape, 2.0)  # the occupied boxes
    angle_offsets, distances = (grid.ravel() for grid in np.meshgrid(_ANGLE_OFFSETS, _DISTANCES))
    for point, anchor, name in zip(points, anchors, names, strict=True):
        half_size = np.array([LABEL_FONT_SIZE * estimate_text_width(name) + 2, _LINE_HEIGHT]) / 2
        angles = np.arctan2(*(anchor - origin)[::-1]) + angle_offsets
        directions = np.c_[np.cos(angles), np.sin(angles)]
        candidates = anchor + directions * distances[:, None] + (1.6 * directions).clip(-1, 1) * half_size
        candidates = candidates.clip(low + half_size, np.maximum(high - half_size, low + half_size))
        overlap = (
            (half_size + half_sizes - np.abs(candidates[:, None] - centres)).clip(0).prod(axis=2).sum(axis=1)
        )
        separation = np.linalg.norm((np.abs(candidates - anchor) - half_size).clip(0), axis=1)
        best = np.argmin(5 * overlap + separation + 4 * np.abs(angle_offsets))
        centres, half_sizes = np.vstack([centres, candidates[best]]), np.vstack([half_sizes, half_size])
        leader_style = {"arrowstyle": "-", "color": MUTED_COLOR, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
        ax.annotate(
            name,
            tuple(point),
            tuple(candidates[best] - anchor),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=LABEL_FONT_SIZE,
            color=TEXT_COLOR,
            bbox={"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5},
            arrowprops=leader_style if separation[best] > 7 else None,
            zorder=5,
            in_layout=False,
            **PLAIN_TEXT,
        )
