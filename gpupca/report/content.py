"""The values and tables of the page. The template supplies the sentences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.diagnostics import Survey, components, find_dominant_feature, find_dominant_row
from gpupca.diagnostics.labels import count_distinct, has_text
from gpupca.diagnostics.sampling import MeasuredRows
from gpupca.model import Model, display
from gpupca.plot.text import (
    format_excerpt,
    format_feature_name,
    format_label,
    format_row_name,
    get_sample_noun,
    has_feature_names,
)

_MAX_TABLE_ROWS = 10_000  # components or features, which keeps the page small
_RECALL_TARGETS = (0.7, 0.8, 0.9, 0.95)
_MAX_TEXT_COLUMNS, _MAX_EXCERPT_LENGTH = 3, 160  # for each outlier, besides its name and group


def _format_count(count: float, noun: str) -> str:
    return f"{count:,.15g} {noun}{'s' * (count != 1)}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.4g}"


FILTERS = {
    "count_of": _format_count,
    "percent": "{:.1%}".format,
    "label": format_label,
    "number": _format_number,
}


def build_context(
    model: Model, survey: Survey | None, notes: Sequence[str], seconds: float | None, show_recall: bool
) -> dict[str, Any]:
    """The template's variables."""
    rank, k = components.get_rank(model), components.choose_distance_components(model)
    profile = survey.profile if survey else components.get_variance_profile(model)
    feature_names = set(model.feature_names or ())
    label_names = (
        [name for name in survey.sample.labels if name and name not in feature_names] if survey else []
    )
    dominant = find_dominant_feature(model)
    absent_count = 0 if model.absent_features is None else int(model.absent_features.sum())
    return {
        "model": model,
        "survey": survey,
        "unit": get_sample_noun(model),
        "rank": rank,
        "k": k,
        "complete": components.is_complete(model),
        "scaled": components.is_scaled(model),
        "kept_fraction": model.explained_variance_ratio.sum(),
        "notes": [format_label(note, 2000) for note in notes],
        "label_names": [format_label(name, 40) for name in label_names],
        "color_is_feature": survey is not None and survey.color_column in feature_names,
        "seconds": seconds,
        "constant_count": int(np.count_nonzero(model.deviation == 0)) - absent_count,
        "absent_count": absent_count,
        "dominant_feature": dominant and (format_feature_name(model, dominant[0]), dominant[1]),
        "dominant_row": _describe_dominant_row(survey) if survey and survey.is_fitted_data else None,
        "counts": {target: profile.count_components(target) for target in components.VARIANCE_TARGETS},
        "spectrum_length": len(profile.fractions),
        "spectrum": display.format_rows(*profile)[:_MAX_TABLE_ROWS],
        "recall_counts": _count_components_for_recall(survey) if survey and show_recall else None,
        "features": _build_feature_table(model, rank, k) if rank and has_feature_names(model) else None,
        "outliers": survey and _build_outlier_tables(survey),
    }


def _describe_dominant_row(survey: Survey) -> tuple[str, float] | None:
    # Among few rows, many have a T² near its bound, so a dominant row may be in the sample only.
    for rows in (survey.t2_outliers, survey.sample):
        if dominant := find_dominant_row(survey.model, rows.white[:, 0], whitened=True):
            return format_row_name(survey, rows, dominant[0]), dominant[1]
    return None


def _count_components_for_recall(survey: Survey) -> dict[float, int | None]:
    """For each recall target, the smallest measured component count that reaches it."""
    assert survey.recall is not None
    measured = survey.recall.by_count.items()
    return {
        target: next((k for k, recall in measured if recall >= target), None) for target in _RECALL_TARGETS
    }


def _build_feature_table(model: Model, rank: int, k: int) -> dict[str, Any]:
    """Contributions and qualities, sorted by each feature's variance in the first three components."""
    component_count, quality_counts = min(rank, 3), sorted({min(rank, 2), k})
    contributions = components.contributions(model, component_count)
    table = np.vstack([contributions, *(components.quality(model, count) for count in quality_counts)])
    variances = model.explained_variance_ratio[:component_count] @ contributions
    order = components.find_largest_magnitudes(variances, _MAX_TABLE_ROWS)
    return {
        "component_count": component_count,
        "quality_counts": quality_counts,
        "rows": [(format_feature_name(model, j), table[:, j].tolist()) for j in order],
        "maxima": [*contributions.max(axis=1), *[1.0] * len(quality_counts)],
        "decimals": [2 if contributions.max() < 0.05 else 1] * component_count + [1] * len(quality_counts),
    }


def _select_text_columns(survey: Survey) -> list[str]:
    """The text labels with the most distinct values, other than the name and colour columns."""
    columns, excluded = survey.sample.labels, (survey.name_column, survey.color_column)
    names = [name for name, values in columns.items() if name not in excluded and has_text(values)]
    return sorted(names, key=lambda name: -count_distinct(columns[name]))[:_MAX_TEXT_COLUMNS]


def _build_outlier_tables(survey: Survey) -> dict[str, Any]:
    model, text_columns = survey.model, _select_text_columns(survey)
    group_column = None if survey.color_column == survey.name_column else survey.color_column

    def build_row(rows: MeasuredRows, i: int) -> dict[str, Any]:
        name = rows.labels[survey.name_column][i] if survey.name_column is not None else None
        texts = [rows.labels[column][i] for column in text_columns]
        is_sentence = isinstance(name, str) and " " in name
        return {
            "name": format_excerpt(str(name), _MAX_EXCERPT_LENGTH)
            if is_sentence
            else format_row_name(survey, rows, i, 40),
            "group": None if group_column is None else format_label(rows.labels[group_column][i], 40),
            "texts": [format_excerpt(str(text), _MAX_EXCERPT_LENGTH) for text in texts if text is not None],
            "distances": (rows.t2[i], rows.error[i]),
            "top_contributor": format_feature_name(model, rows.top_contributors[i], 40),
        }

    by_t2, by_error = (
        [build_row(rows, i) for i in range(len(rows.index))]
        for rows in (survey.t2_outliers, survey.error_outliers)
    )
    return {
        "has_error": components.has_residual(model, survey.k),
        "has_contributors": has_feature_names(model),
        "limits": survey.limits,
        "by_t2": by_t2,
        "by_error": by_error,
    }
