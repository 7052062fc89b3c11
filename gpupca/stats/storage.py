"""The fields of `Statistics` as members of an `.npz` file. docs/stored-formats.md describes them."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpupca.util.archive import read_numbers, read_strings, write_archive

VECTOR_FIELDS = ("shift", "mean", "unit", "squares", "noise")
PREPROCESS_METHODS = ("l2", "log1p", "lognorm")
_OPTION_TYPES = {
    "preprocess": str,
    "feature_shape": list,
    "mask_name": str,
    "input_options": dict,
    "whiten_scores": bool,
    "normalize_scores": bool,
}
_VERSION_2_ARRAYS = ("feature_mask", "absent_features", "feature_weight")


def pack_options(fields: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """`fields` with the options that are set as one JSON member, and the oldest format version that has them."""
    options = {name: fields[name] for name in _OPTION_TYPES if fields.get(name)}
    members = {name: value for name, value in fields.items() if name not in _OPTION_TYPES}
    is_version_2 = options or any(fields.get(name) is not None for name in _VERSION_2_ARRAYS)
    return members | {"options": json.dumps(options) if options else None}, 2 if is_version_2 else 1


def unpack_options(members: Mapping[str, np.ndarray], d: int) -> dict[str, Any]:
    """The fields of format version 2, checked, for d fitted features."""
    fields = json.loads(str(members["options"])) if "options" in members else {}
    for name, value in fields.items():
        if not isinstance(value, _OPTION_TYPES[name]):
            raise ValueError(f"the option {name} must be a {_OPTION_TYPES[name].__name__}")
    if fields.get("preprocess") not in (None, *PREPROCESS_METHODS):
        raise ValueError(f"preprocess must be one of {PREPROCESS_METHODS}")
    fields |= {name: members[name] for name in ("feature_mask", "absent_features") if name in members}
    mask, absent = (fields.get(name, np.ones(d, bool)) for name in ("feature_mask", "absent_features"))
    if mask.dtype != bool or mask.ndim != 1 or mask.sum() != d:
        raise ValueError(f"feature_mask must select {d} features")
    if absent.dtype != bool or absent.shape != (d,):
        raise ValueError(f"absent_features must hold {d} booleans")
    if "feature_shape" in fields:
        fields["feature_shape"] = tuple(map(int, fields["feature_shape"]))
        if math.prod(fields["feature_shape"]) != len(mask):
            raise ValueError(f"feature_shape must have {len(mask)} elements")
    return fields


def get_members(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The total of a pass, for a checkpoint."""
    return pack_options(fields)[0] | {"dtype": fields["dtype"].name}


def save_statistics(fields: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    members, version = pack_options(fields)
    triangular = None if fields["factor"] is None else np.linalg.qr(fields["factor"], mode="r")
    members |= {"dtype": fields["dtype"].name, "factor": triangular, "precision": None}
    write_archive(path, "statistics", members, version)


def read_fields(members: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The arguments of `Statistics`, checked."""
    width, indicators, dtype = len(members["shift"]), bool(members["indicators"]), str(members["dtype"])
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401 (registers the dtype's name)
    fields: dict[str, Any] = {name: read_numbers(members, name, width) for name in VECTOR_FIELDS}
    if "scatter" in members:
        fields["scatter"] = read_numbers(members, "scatter", width, width)
    if "factor" in members:
        fields["factor"] = read_numbers(members, "factor", len(members["factor"]), width)
    if "precision" in members:
        fields["precision"] = str(members["precision"])
    elif "factor" not in members and fields["noise"].sum() > 1e-10 * fields["squares"].sum():
        fields["precision"] = "float32"  # the first checkpoints recorded only the rounding error
    d = width // (1 + indicators)
    return (
        fields
        | unpack_options(members, d)
        | {
            "count": float(read_numbers(members, "count")),
            "rows": int(members["rows"]),
            "dtype": np.dtype(dtype),
            "indicators": indicators,
            "feature_names": read_strings(members, "feature_names", d),
            "missing": str(members["missing"]),
            "dropped": int(members["dropped"]),
            "source_key": str(members["source_key"]) if "source_key" in members else None,
        }
    )
