"""Notices about a fit's result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpupca.batch.row_totals import RowTotals
from gpupca.diagnostics.dominance import find_dominant_feature, find_dominant_row
from gpupca.model import Model


def describe_dominance(model: Model, feature_names: Sequence[str] | None, totals: RowTotals) -> list[str]:
    """A notice if one feature, one of the written samples or one cell has most of the variance."""
    feature = find_dominant_feature(model)
    sample = find_dominant_row(model, np.array([totals.extreme_score]), whitened=True)
    if feature:
        index, fraction = feature
        name = feature_names[index] if feature_names else str(index)
        subject = (
            f"{model.features[:-1]} {name if name.isdecimal() and not model.feature_names else repr(name)}"
        )
        if sample:
            return [
                f"One value, at {totals.extreme_location}, {subject}, has {sample[1]:.1%} of the variance; check it."
            ]
        return [
            f"{subject[0].upper()}{subject[1:]} alone has {fraction:.1%} of the variance, so PC1 mostly repeats it. "
            "If it is an id, pass it to --exclude; if the features have different units, use --scale."
        ]
    if sample:
        return [f"One sample, at {totals.extreme_location}, has {sample[1]:.1%} of the variance; check it."]
    return []
