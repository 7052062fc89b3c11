"""An estimator's state as a versioned dictionary of plain values and arrays, which names no other class of gpupca."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from gpupca.backends import CPU, get_array_backend
from gpupca.errors import InputError
from gpupca.model import Model, Plan
from gpupca.options import Options
from gpupca.sources import Chunk
from gpupca.sources.conversion import ColumnRanges
from gpupca.stats.statistics import Statistics
from gpupca.stats.streaming import Accumulator

FORMAT_VERSION = 2
_PLAIN_FIELDS = ("n_features", "feature_names", "has_text_names", "row_count", "score_variance")


def pack_state(state: dict[str, Any]) -> dict[str, Any]:
    """`state` has the fields of a `State`."""
    stored = {"format_version": FORMAT_VERSION} | {name: state[name] for name in _PLAIN_FIELDS}
    if (ranges := state["column_ranges"]) is not None:
        stored["column_ranges"] = ranges.bounds
    if (options := state["options"]) is not None:
        stored["options"] = _get_fields(options)
    if (model := state["model"]) is not None:
        stored["model"] = _get_fields(model) | {"plan": _get_fields(model.plan)}
    if (stream := state["stream"]) is not None:
        chunks = [chunk for group in stream.waiting for chunk in group]
        stored["stream"] = _get_fields(stream) | {
            "merged": stream.merged and _get_fields(stream.merged.move_to(CPU)),
            "waiting": [(get_array_backend(c.data).to_host(c.data), c.weights, c.names) for c in chunks],
        }
    return stored


def unpack_state(stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `State`."""
    if "format_version" not in stored:  # version 1 held the objects themselves
        same = {name: stored[name] for name in ("n_features", "feature_names", "options", "stream")}
        return same | {"model": stored["solved"], "row_count": stored["rows"]}
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"The pickled estimator has format version {stored['format_version']}, and this gpupca reads up to "
            f"{FORMAT_VERSION}; upgrade gpupca."
        )
    state = {name: stored[name] for name in _PLAIN_FIELDS}
    if "column_ranges" in stored:
        state["column_ranges"] = ColumnRanges(stored["column_ranges"])
    if "options" in stored:
        state["options"] = Options(**stored["options"])
    if model := stored.get("model"):
        state["model"] = Model(**model | {"plan": Plan(**model["plan"])})
    if stream := stored.get("stream"):
        chunks = tuple(
            Chunk(data, weights=weights, names=names) for data, weights, names in stream["waiting"]
        )
        merged = stream["merged"] and Statistics(**stream["merged"])
        state["stream"] = Accumulator(**stream | {"merged": merged, "waiting": (chunks,) if chunks else ()})
    return state


def _get_fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}
