"""Figures for choosing the number of components."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpupca.diagnostics.components import get_rank, get_variance_profile
from gpupca.diagnostics.neighbours import MIN_RECALL_ROWS, NEIGHBOUR_COUNT
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.plot.canvas import (
    BLUE,
    DASHES,
    GREY,
    GRID_COLOR,
    LABEL_FONT_SIZE,
    ORANGE,
    check_rank,
    format_component_axis,
    prepare_axes,
    resolve_survey,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 30


def scree(model: Model, ax: Axes | None = None, *, X: Any = None) -> Axes:
    """Each component's variance fraction as bars, and the cumulative fraction as a line on a twin axis.

    Given the data that the model was fitted on, the components that it did not keep follow in grey.
    """
    check_rank(model, 1, "A scree plot")
    fractions = (
        get_variance_profile(model) if X is None else resolve_survey(model, X, tail=True).profile
    ).fractions
    ax, k, kept = prepare_axes(ax), len(fractions), get_rank(model)
    counts, use_log_axis = np.arange(1, k + 1), k > _MAX_BARS
    if use_log_axis:
        edges = np.r_[0.75, counts + 0.5]
        ax.stairs(fractions[:kept], edges[: kept + 1], fill=True, color=BLUE)
        if kept < k:
            ax.stairs(fractions[kept:], edges[kept:], fill=True, color=GREY)
    else:
        ax.bar(counts, fractions, 0.72, color=[BLUE] * kept + [GREY] * (k - kept))
        ax.set_xlim(0.3, k + 0.7)
    cumulative_axis = prepare_axes(ax.twinx())
    cumulative_axis.plot(
        counts,
        fractions.cumsum(),
        color=ORANGE,
        marker="" if use_log_axis else "o",
        markersize=4,
        linewidth=1.8,
    )
    format_component_axis(ax, k, log=use_log_axis)
    # A round top puts both axes' ticks on the same grid lines.
    tops = np.outer(10.0 ** np.arange(-9, 1), (1, 2.5, 5)).ravel()
    top = tops[tops >= min(fractions[0], 1)][0]
    for axis, limit, label, color in (
        (ax, top, "Explained variance", BLUE),
        (cumulative_axis, 1, "Cumulative", ORANGE),
    ):
        axis.set(ylim=(0, 1.04 * limit), yticks=np.linspace(0, limit, 6))
        axis.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:.3g}%")
        axis.set_ylabel(label, color=color)
        axis.tick_params(axis="y", labelcolor=color, length=0)
        axis.spines["left"].set_visible(False)
    ax.grid(axis="y", color=GRID_COLOR)
    ax.set_xlabel("Component (log scale)" if use_log_axis else "Component")
    return ax


def neighbours(model: Model, X: Any, ax: Axes | None = None, *, metric: str | None = None) -> Axes:
    """Neighbour recall@10 within a sample against the number of components, under `metric`.

    Where centring changes the neighbours, a dashed line shows the recall after centring alone.
    """
    survey = resolve_survey(model, X, metric=metric)
    if survey.recall is None:
        raise InputError(
            f"Neighbour recall needs {MIN_RECALL_ROWS} rows in memory, and there are {survey.recall_row_count}."
        )
    ax, (by_count, after_centring) = prepare_axes(ax), survey.recall
    counts = list(by_count)
    ax.plot(counts, list(by_count.values()), color=BLUE, marker="o", markersize=4, linewidth=1.8)
    if after_centring is not None:
        label = f"Centring alone: {after_centring:.2f}"
        ax.axhline(after_centring, color=ORANGE, linewidth=1.2, linestyle=DASHES, label=label)
        ax.legend(
            loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=LABEL_FONT_SIZE, borderpad=0
        )
    format_component_axis(ax, counts[-1], log=counts[-1] > 8)
    ax.set(
        ylim=(0, 1.04),
        xlabel=f"Components kept (sample of {survey.recall_row_count:,} rows)",
        ylabel=f"Recall@{NEIGHBOUR_COUNT}, {survey.metric}",
    )
    ax.grid(axis="y", color=GRID_COLOR)
    return ax
