"""Points coloured by a label, with their legend."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from gpupca.diagnostics import Survey
from gpupca.diagnostics.labels import Label
from gpupca.plot.canvas import BLUE, GREY, LABEL_FONT_SIZE, ORANGE
from gpupca.plot.text import PLAIN_TEXT, estimate_text_width, format_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PALETTE = f"{BLUE} #e69f00 #009e73 #cc79a7 {ORANGE} #56b4e9 #6a3d9a #8c6d31 #a6c42c #222222".split()
_BIN_COUNT, _MISSING_COLOR = 5, "#d5dae0"

type Legend = list[tuple[str, str]]  # entry texts and colours


def _sample_colormap(count: int) -> list[str]:
    from matplotlib import colormaps, colors

    return [colors.to_hex(color) for color in colormaps["viridis"](np.linspace(0.05, 0.88, count))]


def _map_numbers_to_colours(values: list[float]) -> tuple[Legend, Callable[[Any], str]]:
    """A sequential colour scale, with an entry for each of up to 10 distinct values, else for quantile bins."""
    starts = sorted(set(values))
    entry_texts = [format_label(start) for start in starts]
    if len(starts) > len(_PALETTE):
        ordered = sorted(values)
        step = -(-len(ordered) // _BIN_COUNT)
        if len(set(ordered[::step])) < _BIN_COUNT:  # one value fills several bins, so count each value once
            ordered, step = starts, -(-len(starts) // _BIN_COUNT)
        starts = ordered[::step]
        ends = [*starts[1:], ordered[-1]]
        digits = next((n for n in range(3, 17) if len({f"{x:.{n}g}" for x in starts}) == len(starts)), 17)
        entry_texts = [
            " to ".join(str(x) if isinstance(x, int) else f"{x:.{digits}g}" for x in pair)
            for pair in zip(starts, ends, strict=True)
        ]
    ramp = _sample_colormap(len(starts))
    return list(zip(entry_texts, ramp, strict=True)), lambda x: ramp[bisect_right(starts, x) - 1]


def _map_categories_to_colours(values: Sequence[Label]) -> tuple[Legend, Callable[[Any], str]]:
    """A colour for each of the 10 most frequent values, and grey for the others."""
    counts = Counter(values)
    frequent = sorted(counts, key=lambda value: (-counts[value], str(value)))[: len(_PALETTE)]
    colours = dict(zip(sorted(frequent, key=str), _PALETTE, strict=False))
    legend = [(format_label(value, 34), colour) for value, colour in colours.items()]
    if len(counts) > len(frequent):
        legend.append(("others", GREY))
    return legend, lambda value: colours.get(value, GREY)


def draw_points(
    ax: Axes, survey: Survey, points: np.ndarray, labels: list[Label] | None, large: Any = False
) -> None:
    """Draw (s, 2) points in the order given, so that no group hides another, coloured by their labels.

    The marker size decreases with the number of points, except where the (s,) mask `large` is set.
    """
    colours, present = [BLUE] * len(points), [label for label in labels or () if label is not None]
    if labels and present:
        numeric = [label for label in present if not isinstance(label, str)]
        legend, get_colour = (
            _map_numbers_to_colours(numeric)
            if len(numeric) == len(present)
            else _map_categories_to_colours(present)
        )
        if len(present) < len(labels):
            legend.append(("missing", _MISSING_COLOR))
        colours = [_MISSING_COLOR if label is None else get_colour(label) for label in labels]
        _add_legend(ax, legend, format_label(survey.color_column, 34))
    # One size for each call: with a size for each point, SVG repeats the marker's path.
    large, alpha = np.broadcast_to(large, len(points)), 0.8 if len(points) < 1000 else 0.6
    for mask, size in ((~large, np.clip(340 / np.sqrt(len(points)), 6, 28)), (large, 28)):
        x, y = points[mask].T
        ax.scatter(x, y, s=size, color=list(compress(colours, mask)), alpha=alpha, linewidths=0)


def _add_legend(ax: Axes, legend: Legend, title: str) -> None:
    from matplotlib.lines import Line2D

    available_width = ax.get_position().width * ax.figure.bbox.width * 72 / ax.figure.dpi
    entry_width = LABEL_FONT_SIZE * (max(estimate_text_width(entry_text) for entry_text, _ in legend) + 2.4)
    box = ax.legend(
        [Line2D([], [], marker="o", linestyle="", color=colour, markersize=6) for _, colour in legend],
        ["x"] * len(legend),  # matplotlib may leave out a label that starts with an underscore
        ncols=int(np.clip(available_width // entry_width, 1, len(legend))),
        loc="lower left",
        bbox_to_anchor=(0, 1.02),
        alignment="left",
        frameon=False,
        fontsize=LABEL_FONT_SIZE,
        borderaxespad=0,
        borderpad=0,
        handlelength=0.8,
        handletextpad=0.4,
        columnspacing=1.2,
        labelspacing=0.3,
    )
    box.set_title(title)
    box.get_title().set(fontsize=LABEL_FONT_SIZE, fontweight="bold", **PLAIN_TEXT)
    for text, (entry_text, _) in zip(box.get_texts(), legend, strict=True):
        text.set(text=entry_text, **PLAIN_TEXT)
