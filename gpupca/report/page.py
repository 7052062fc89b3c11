"""Rendering of the report to a file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from gpupca import __version__
from gpupca.diagnostics import survey
from gpupca.diagnostics.components import get_rank
from gpupca.diagnostics.neighbours import resolve_metric
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.report import content
from gpupca.report.figures import render_figures
from gpupca.util.atomic import replace_atomically
from gpupca.util.extras import import_extra

_MIN_RECALL_FEATURES = 16  # with fewer, the recall is shown only if `metric` is given


def check_libraries() -> None:
    """Raise `MissingExtraError` now, rather than after a long fit."""
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report", "The report")


def write_report(
    path: str | os.PathLike[str],
    model: Model,
    data: Any = None,
    *,
    color: Any = None,
    metric: str | None = None,
    notes: Sequence[str] = (),
    seconds: float | None = None,
    device: str | None = None,
    memory: int | str | None = None,
    progress: bool = False,
) -> None:
    """Write the report to `path`, atomically.

    data: anything that `gpupca.fit` takes, read once. Without it, the page describes only the model.
    color: a column's name, or one value per row. By default, a label with few values if there is one.
    metric: of the neighbour recall: "euclidean", "cosine" or "inner-product". By default "cosine" if the model
        normalises its scores, else "euclidean".
    notes: sentences for the summary.
    seconds: how long the fit took.
    """
    check_libraries()
    import jinja2

    if not isinstance(model, Model):
        raise InputError(f"A report needs a Model, and got {type(model).__name__}; pass gpupca.fit's result.")
    resolve_metric(model, metric)
    if data is None and (color is not None or metric is not None):
        raise InputError("color and metric apply to rows, and data is None; give the data too.")
    with replace_atomically(path) as temporary_path:
        result = None
        if data is not None and get_rank(model):
            result = survey(
                model,
                data,
                color=color,
                metric=metric,
                tail=True,
                device=device,
                memory=memory,
                progress=progress,
            )
        is_recall_relevant = metric is not None or model.n_features >= _MIN_RECALL_FEATURES
        show_recall = is_recall_relevant and result is not None and result.recall is not None
        environment = jinja2.Environment(
            loader=jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8")),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(content.FILTERS)
        page = environment.get_template("page.html").render(
            content.build_context(
                model, result, [notes] if isinstance(notes, str) else notes, seconds, show_recall
            ),
            figures=render_figures(model, result, show_recall),
            version=__version__,
        )
        temporary_path.write_text(page, encoding="utf-8")
