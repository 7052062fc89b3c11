"""Models as `.npz` files. docs/stored-formats.md describes the members."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from typing import Any

import numpy as np

from gpupca.errors import InputError
from gpupca.model.parameters import ModelParameters
from gpupca.model.plan import Plan
from gpupca.options import Options
from gpupca.stats.storage import pack_options, unpack_options
from gpupca.util.archive import read_numbers, read_strings, write_archive


def save_model(model: ModelParameters, path: str | os.PathLike[str]) -> None:
    members, version = pack_options(vars(model))
    for_other_readers = {"mean": model.mean, "explained_variance": model.explained_variance}
    write_archive(
        path, "model", members | for_other_readers | {"plan": json.dumps(asdict(model.plan))}, version
    )


def read_model_fields(members: dict[str, np.ndarray]) -> dict[str, Any]:
    """The arguments of `Model`, checked."""
    k, d = members["components"].shape
    count = float(read_numbers(members, "n_samples"))
    per_component = ("stretch", "explained_variance_ratio", "error_estimate")
    per_feature = ("shift", "offset", "scale", "deviation", *({"feature_weight"} & members.keys()))
    fields: dict[str, Any] = {
        "components": read_numbers(members, "components", k, d),
        **{name: read_numbers(members, name, k) for name in per_component},
        **{name: read_numbers(members, name, d) for name in per_feature},
        "residual_stretch": float(read_numbers(members, "residual_stretch")),
        "n_samples": int(count) if count.is_integer() else count,
        "n_dropped": int(members["n_dropped"]),
        "feature_names": read_strings(members, "feature_names", d),
        "center": bool(members["center"]),
        "missing": str(members["missing"]),
        "features": str(members["features"]),
        "plan": Plan(**json.loads(str(members["plan"]))),
        **unpack_options(members, d),
    }
    try:
        Options(
            missing=fields["missing"],
            features=fields["features"],
            feature_weight=fields.get("feature_weight"),
        )
    except InputError as error:
        raise ValueError(error) from None
    if count <= 1:
        raise ValueError(f"n_samples must be greater than 1, got {count}")
    if (fields["scale"] <= 0).any():
        raise ValueError(f"scale must be positive, got {fields['scale'].min()}")
    if (fields["stretch"] < 0).any():
        raise ValueError(f"stretch must not be negative, got {fields['stretch'].min()}")
    return fields
