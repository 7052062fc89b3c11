"""Formatting of users' names and labels for display."""

from __future__ import annotations

import itertools
import unicodedata
from typing import Any

import numpy as np

from gpupca.diagnostics import Survey
from gpupca.diagnostics.labels import Label
from gpupca.diagnostics.sampling import MeasuredRows
from gpupca.model import Model

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Keywords that stop matplotlib from parsing text as TeX."""

# Direction overrides would reorder the text around a name, and XML forbids the last two.
_UNSAFE_CHARACTERS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u2028\u2029\ufffe\uffff"


def _estimate_character_width(char: str) -> float:
    if char in "MWmw…@%" or unicodedata.east_asian_width(char) in "WF":
        return 1.0
    return 0.35 if char in " \"'(),-./:;I[\\]fijlrt" else 0.6 if char.islower() else 0.68


def estimate_text_width(text: str) -> float:
    """The approximate width in em. The viewer chooses the font, so the width cannot be measured."""
    return sum(map(_estimate_character_width, text))


def _escape_character(char: str) -> str:
    is_unsafe = char in _UNSAFE_CHARACTERS or unicodedata.category(char) in ("Cc", "Cs")
    return ascii(char)[1:-1] if is_unsafe else char


def _take_prefix(tokens: list[str], max_width: float) -> list[str]:
    return tokens[
        : sum(width <= max_width for width in itertools.accumulate(map(estimate_text_width, tokens)))
    ]


def format_label(label: Label, max_length: int = 80) -> str:
    """`label` with control characters escaped, and its middle elided if wider than `max_length` letters."""
    text = "missing" if label is None else f"{label:.6g}" if isinstance(label, float) else str(label)
    if len(text) > 2 * max_length:
        text = text[:max_length] + text[-max_length:]
    tokens, max_width = list(map(_escape_character, text)), max_length * _estimate_character_width("a")
    if estimate_text_width("".join(tokens)) <= max_width:
        return "".join(tokens)
    head, tail = _take_prefix(tokens, max_width / 2), _take_prefix(tokens[::-1], max_width / 2 - 1)
    return "".join([*head, "…", *tail[::-1]])


def format_excerpt(text: str, max_length: int) -> str:
    """The first `max_length` characters of `text` on one line, with control characters escaped."""
    text = " ".join(text.split())
    return "".join(map(_escape_character, text[:max_length])) + "…" * (len(text) > max_length)


def _format_index(index: int, shape: tuple[int, ...] | None) -> str:
    return str(index if shape is None or len(shape) < 2 else tuple(map(int, np.unravel_index(index, shape))))


def has_feature_names(model: Model) -> bool:
    """False also for the names 0, 1, 2, ..., which pandas gives to the columns of an array."""
    return any(name not in ("", str(index)) for index, name in enumerate(model.feature_names or ()))


def format_feature_name(model: Model, feature: int, max_length: int = 80, *, noun: str = "feature") -> str:
    """The name of the fitted `feature` or, if it has none, its index in the input."""
    name = model.feature_names[feature] if model.feature_names else ""
    if not name and model.feature_mask is not None:
        feature = int(np.flatnonzero(model.feature_mask)[feature])
    return format_label(name or f"{noun} {_format_index(feature, model.feature_shape)}", max_length)


def format_component_name(model: Model, component: int) -> str:
    return f"PC{component + 1} ({model.explained_variance_ratio[component]:.1%})"


def get_sample_noun(model: Model) -> str:
    return "column" if model.features == "rows" else "row"


def format_row_name(survey: Survey, rows: MeasuredRows, i: int, max_length: int = 80) -> str:
    label = None if survey.name_column is None else rows.labels[survey.name_column][i]
    if label is None:
        return f"{get_sample_noun(survey.model)} {_format_index(rows.index[i], survey.sample_shape)}"
    return format_label(label, max_length)
