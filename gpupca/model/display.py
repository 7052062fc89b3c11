"""A model as a short variance table, for a terminal and for a notebook."""

from __future__ import annotations

import numpy as np

from gpupca.model.parameters import ModelParameters

_HEADINGS = ("component", "std dev", "variance", "fraction", "cumulative")
_MAX_ROWS = 10


def _format_title(model: ModelParameters) -> str:
    return (
        f"PCA model: {model.n_components:,} of {model.n_features:,} dimensions, "
        f"fitted on {model.n_samples:,.15g} samples"
    )


def format_rows(stretch: np.ndarray, ratio: np.ndarray) -> list[tuple[str, ...]]:
    """For each component: its name, standard deviation, variance, fraction and cumulative fraction."""
    return [
        (f"PC{i + 1}", f"{size:.6g}", f"{size * size:.6g}", f"{fraction:.1%}", f"{total:.1%}")
        for i, (size, fraction, total) in enumerate(
            zip(stretch.tolist(), ratio, np.cumsum(ratio), strict=True)
        )
    ]


def _format_abridged_rows(model: ModelParameters) -> list[tuple[str, ...]]:
    """The first components and the last."""
    table = format_rows(model.stretch, model.explained_variance_ratio)
    if len(table) <= _MAX_ROWS:
        return table
    return [*table[: _MAX_ROWS - 2], ("...", "", "", "", ""), table[-1]]


def format_text(model: ModelParameters) -> str:
    lines = (
        f"{first:<9}" + "".join(f"{cell:>13}" for cell in rest)
        for first, *rest in [_HEADINGS, *_format_abridged_rows(model)]
    )
    return "\n".join([_format_title(model), *(line.rstrip() for line in lines)])


def format_html(model: ModelParameters) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in _HEADINGS)
    body = "".join(
        "<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in _format_abridged_rows(model)
    )
    caption = f"<caption>{_format_title(model)}</caption>"
    return f"<table>{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
