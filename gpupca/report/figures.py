"""The page's figures, as inline SVG."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from gpupca import plot
from gpupca.diagnostics import Survey
from gpupca.diagnostics.components import get_rank
from gpupca.model import Model
from gpupca.plot.canvas import open_file_figure
from gpupca.plot.stages import draw_stage
from gpupca.plot.text import has_feature_names

# Inches. Text of 10 points in a figure this wide is still 11 pixels tall on a phone.
_WIDTH, _SMALL_WIDTH = 4.4, 3.5
_MAX_LOADING_CHARTS, _LOADING_BARS = 6, 8
_LEGEND_ENTRY_HEIGHT, _MAX_LEGEND_ENTRIES = 0.11, 12


def _render_svg(name: str, size: tuple[float, float], draw: Callable[..., Any]) -> str:
    buffer = io.StringIO()
    with open_file_figure(size, name) as figure:
        draw(ax=figure.add_subplot())
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    # Groups have the same ids in every figure. Users' text cannot match, since its "<" is escaped.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def render_figures(model: Model, survey: Survey | None, show_recall: bool) -> dict[str, str]:
    """By name, each figure that applies to the model and the data."""
    rank, figures = get_rank(model), dict[str, tuple[tuple[float, float], Callable[..., Any]]]()
    if rank:
        figures["scree"] = (_WIDTH, 3.1), partial(plot.scree, model, X=survey)
    if has_feature_names(model):
        size = _SMALL_WIDTH, 0.95 + 0.2 * min(model.n_features, _LOADING_BARS)
        for i in range(min(rank, _MAX_LOADING_CHARTS)):
            figures[f"loadings{i}"] = size, partial(plot.loadings, model, i, top=_LOADING_BARS)
        if rank >= 2:
            figures["circle"] = (_WIDTH, 4.2), partial(plot.correlation_circle, model)
    if rank >= 2:
        for stage in range(3):
            figures[f"stage{stage}"] = (_SMALL_WIDTH, _SMALL_WIDTH), partial(draw_stage, model, survey, stage)
    if survey is not None:
        entries = (
            0 if survey.color_column is None else 1 + len(set(survey.sample.labels[survey.color_column]))
        )
        size = _WIDTH, 4.2 + _LEGEND_ENTRY_HEIGHT * min(entries, _MAX_LEGEND_ENTRIES)
        figures["biplot"] = size, partial(plot.biplot, model, survey)
        figures["outliers"] = size, partial(plot.outliers, model, survey)
    if show_recall:
        figures["neighbours"] = (_WIDTH, 3.1), partial(plot.neighbours, model, survey)
    return {name: _render_svg(name, size, draw) for name, (size, draw) in figures.items()}
