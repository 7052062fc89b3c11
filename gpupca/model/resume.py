"""From a model that left nothing out, back to the statistics of its rows."""

from __future__ import annotations

import numpy as np

from gpupca.model.parameters import ModelParameters
from gpupca.sources.description import describe_input
from gpupca.stats.numerics import choose_units
from gpupca.stats.statistics import Statistics
from gpupca.stats.streaming import Accumulator


def describe_discarded_data(model: ModelParameters) -> str | None:
    """What keeps the model from replacing its rows, in words; None if nothing does."""
    if model.n_components < min((model.plan.n_samples or 0) - 1, model.n_features):
        return f"all but {model.n_components} components"
    if not model.center:
        return "the scatter about the mean"
    if model.feature_weight is not None and not model.feature_weight.all():
        return "the features of weight 0"
    return "which cells were filled in" if model.missing == "mean" else None


def resume_stream(model: ModelParameters) -> Accumulator:
    """For a model that has discarded nothing. The stream is as accurate as the model is."""
    unit = choose_units(model.deviation)
    factor = model.singular_values[:, None] * model.components * (model.inverse_feature_gain / unit)
    stats = Statistics(
        count=float(model.n_samples),
        rows=model.plan.n_samples or 0,
        shift=model.shift,
        mean=model.offset,
        unit=unit,
        squares=(factor**2).sum(axis=0),
        noise=np.zeros(model.n_features),
        dtype=np.dtype(model.plan.dtype),
        factor=factor,
        feature_names=model.feature_names,
        missing=model.missing,
        dropped=model.n_dropped,
        absent_features=model.absent_features,
        **describe_input(model),
    )
    inherited_error = float(model.error_estimate.max(initial=0))
    return Accumulator(model.missing, stats, inherited_error=inherited_error, **describe_input(model))
