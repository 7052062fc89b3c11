"""Figures with a point for each sampled row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpupca.diagnostics import correlations
from gpupca.diagnostics.components import get_rank, has_residual
from gpupca.diagnostics.sampling import MeasuredRows
from gpupca.model import Model
from gpupca.plot.annotations import annotate_points
from gpupca.plot.canvas import (
    DASHES,
    MUTED_COLOR,
    choose_axis_unit,
    draw_origin_lines,
    prepare_axes,
    resolve_survey,
)
from gpupca.plot.colours import draw_points
from gpupca.plot.features import draw_feature_arrows
from gpupca.plot.text import format_component_name, format_row_name, has_feature_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ANNOTATED_ROWS = 3  # of the outliers by each measure
_LIMIT_STYLE: dict[str, Any] = {"color": MUTED_COLOR, "linewidth": 0.9, "linestyle": DASHES}


def biplot(model: Model, X: Any, ax: Axes | None = None, *, color: Any = None) -> Axes:
    """Rows by their first two scores, and named features as arrows of their correlations with those.

    `color` names a column or gives one value per row. With one component, the y axis is the row index.
    """
    survey = resolve_survey(model, X, color)
    ax, sample = prepare_axes(ax), survey.sample
    labels = None if survey.color_column is None else sample.labels[survey.color_column]
    unit, unit_suffix = choose_axis_unit(model.stretch[0])
    ax.set_xlabel(format_component_name(model, 0) + unit_suffix)
    if get_rank(model) == 1:
        draw_points(ax, survey, np.c_[sample.white[:, 0] * (model.stretch[0] / unit), sample.index], labels)
        ax.set_ylabel("Index in the input")
        return ax
    second_unit, unit_suffix = choose_axis_unit(model.stretch[1])
    ax.set_ylabel(format_component_name(model, 1) + unit_suffix)
    stretch = model.stretch[:2] / (unit, second_unit)
    draw_points(ax, survey, sample.white * stretch, labels)
    draw_origin_lines(ax)
    if not has_feature_names(model):
        return ax
    # The longest arrow reaches the radius that contains 97% of the points.
    radius = np.quantile(np.hypot(*sample.white.T), 0.97) or 1.0
    arrows = correlations(model, 2).T
    arrow_scale = stretch * radius / np.hypot(*arrows.T).max()
    ax.update_datalim(arrows * arrow_scale)
    ax.margins(0.08)
    draw_feature_arrows(ax, model, arrow_scale)
    return ax


def outliers(model: Model, X: Any, ax: Axes | None = None, *, color: Any = None) -> Axes:
    """Hotelling's T² against reconstruction error, for a sample and the outliers, with their 99% limits.

    If one component has all the variance, there is no error, and the y axis is the row index.
    """
    survey = resolve_survey(model, X, color)
    ax, row_sets = prepare_axes(ax), (survey.sample, survey.t2_outliers, survey.error_outliers)
    has_error = has_residual(model, survey.k)
    unit, unit_suffix = choose_axis_unit(survey.error_outliers.error[0])

    def get_coordinates(rows: MeasuredRows) -> np.ndarray:
        return np.c_[rows.t2, rows.error / unit if has_error else rows.index]

    index = np.concatenate([rows.index for rows in row_sets])
    unique = np.sort(np.unique(index, return_index=True)[1])
    points = np.vstack([get_coordinates(rows) for rows in row_sets])[unique]
    labels = None
    if survey.color_column is not None:
        all_labels = [label for rows in row_sets for label in rows.labels[survey.color_column]]
        labels = [all_labels[i] for i in unique]
    draw_points(ax, survey, points, labels, np.isin(index[unique], index[len(survey.sample.index) :]))
    ax.set_xlabel(f"Hotelling T² on {survey.k:,} component{'s' * (survey.k > 1)}")
    ax.set_ylabel("Reconstruction error" + unit_suffix if has_error else "Index in the input")
    _draw_limit(ax, "x", survey.limits[0], points[:, 0])
    if has_error:
        _draw_limit(ax, "y", survey.limits[1] / unit, points[:, 1])
    annotated = {
        rows.index[i]: (get_coordinates(rows)[i], format_row_name(survey, rows, i, 14))
        for rows in row_sets[1 : 2 + has_error]
        for i in range(min(_ANNOTATED_ROWS, len(rows.index)))
    }
    coordinates, names = zip(*annotated.values(), strict=True)
    annotate_points(ax, np.array(coordinates), names)
    return ax


def _draw_limit(ax: Axes, axis_name: str, limit: float, values: np.ndarray) -> None:
    """Draw the limit. If a value exceeds 10 times `limit`, the axis becomes logarithmic."""
    (ax.axvline if axis_name == "x" else ax.axhline)(limit, **_LIMIT_STYLE)
    largest = values.max()
    top = max(limit, largest) or 1.0
    margin = 0.08 * (top - values.min()) or 0.08 * top
    bottom, top = max(values.min() - margin, 0), top + margin
    if 0 < 10 * limit < largest:
        threshold = 10 ** np.floor(np.log10(limit))
        decades = max(np.log10(largest / threshold), 1)
        getattr(ax, f"set_{axis_name}scale")("symlog", linthresh=threshold, linscale=decades / 4)
        axis = getattr(ax, f"{axis_name}axis")
        axis.set_ticks([0, *threshold * 10 ** np.arange(0, decades + 0.01, np.ceil(decades / 4))])
        axis.set_major_formatter("{x:g}")
        axis.set_label_text(axis.get_label_text() + " (log scale)")
        bottom, top = 0, top * 10 ** (0.06 * decades)
    ax.set(**{f"{axis_name}lim": (bottom, top)})
