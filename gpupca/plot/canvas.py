"""Figure and axis setup, style and argument checks for all plots."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpupca.diagnostics import Survey, survey
from gpupca.diagnostics.components import get_rank
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.util.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1c2530", "#5b6775", "#e3e7ec"
BLUE, ORANGE, GREY = "#2b6cb0", "#c8551b", "#aab3bd"
LABEL_FONT_SIZE = 9  # points
DASHES = (0, (4, 3))

_STYLE = {
    "svg.fonttype": "none",  # real text, so that the viewer's fonts cover every script
    "text.color": TEXT_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "xtick.labelcolor": MUTED_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
    "axes.titlesize": 11,
    "axes.formatter.limits": (-4, 6),
}


def import_matplotlib(module: str = "matplotlib") -> Any:
    return import_extra(module, "report", "Drawing")


def create_pyplot_figure(size: tuple[float, float]) -> Figure:
    import_matplotlib()
    return import_matplotlib("matplotlib.pyplot").figure(figsize=size, layout="constrained")


def prepare_axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.8)) -> Axes:
    ax = create_pyplot_figure(size).add_subplot() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(GREY)
    ax.tick_params(color=GREY, length=3)
    ax.set_axisbelow(True)
    return ax


@contextmanager
def open_file_figure(size: tuple[float, float], name: str) -> Iterator[Figure]:
    """A figure to draw and save inside the block. It needs no display, and ignores the user's style."""
    import_matplotlib()
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE | {"svg.hashsalt": name}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield Figure(figsize=size, layout="constrained")


def check_rank(model: Model, min_rank: int, figure: str) -> None:
    if get_rank(model) < min_rank:
        raise InputError(
            f"{figure} needs {min_rank} component(s) with variance; the model has {get_rank(model)}."
        )


def resolve_survey(
    model: Model, X: Any, color: Any = None, *, metric: str | None = None, tail: bool = False
) -> Survey:
    """`X` if it is a survey already, else a survey of `X`."""
    if not isinstance(X, Survey):
        return survey(model, X, color=color, metric=metric, tail=tail)
    if X.model is not model or color is not None or metric not in (None, X.metric):
        raise InputError(
            "A survey has its own model, color and metric; pass those to survey(), or pass the data."
        )
    return X


def choose_axis_unit(size: float) -> tuple[float, str]:
    """A power of ten to divide by, where matplotlib may fail on `size`, and the suffix for the axis label."""
    if size == 0 or 1e-4 <= size < 1e6:
        return 1.0, ""
    power = math.floor(math.log10(size))
    return 10.0**power, f" in units of 1e{power}"


def draw_origin_lines(ax: Axes) -> None:
    ax.axhline(0, color=GRID_COLOR, linewidth=1, zorder=0)
    ax.axvline(0, color=GRID_COLOR, linewidth=1, zorder=0)


def format_component_axis(ax: Axes, max_count: int, *, log: bool) -> None:
    """An x axis of components from 1 to `max_count`."""
    from matplotlib.ticker import MaxNLocator, NullLocator

    if not log:
        ax.xaxis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        return
    ax.set_xscale("log")
    steps = (1, 2, 5) if max_count < 500 else (1, 3)
    ticks = [step * 10**power for power in range(7) for step in steps if step * 10**power <= max_count]
    ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
