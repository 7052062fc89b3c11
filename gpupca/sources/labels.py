"""When the labels of in-memory data identify its features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpupca.sources.base import match_names


def matches_by_name(labels: Sequence[str], names: Sequence[str]) -> bool:
    """Whether features with `labels` are matched to `names` by name, and not by position.

    They are, unless one side has only the default labels 0 to d - 1 and the other uses none of those.
    """
    return not (is_default_labels(labels) or is_default_labels(names)) or not set(labels).isdisjoint(names)


def is_default_labels(labels: Sequence[str]) -> bool:
    return all(label == str(position) for position, label in enumerate(labels))


def align_to_features(values: Any, feature_names: Sequence[str] | None, parameter: str) -> Any:
    """`values`, one for each feature. A pandas series whose labels name the features is put in their order."""
    if feature_names is None or not hasattr(values, "iloc") or values.ndim != 1:
        return values
    labels = tuple(map(str, values.index))
    if not matches_by_name(labels, feature_names):
        return values
    return values.iloc[match_names(labels, feature_names, f"The index of {parameter}")]


def align_series(rows: Sequence[Any]) -> list[Any]:
    """Rows whose first is a pandas series. A series with its labels in another order is put in their order."""
    labels = rows[0].index

    def is_permuted(row: Any) -> bool:
        return hasattr(row, "iloc") and not row.index.equals(labels) and set(row.index) == set(labels)

    return [row.loc[labels] if is_permuted(row) else row for row in rows]
