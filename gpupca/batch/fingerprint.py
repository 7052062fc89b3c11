"""Digests that tell whether saved progress belongs to the current job."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupca.backends import Centring
from gpupca.model import Model
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File
from gpupca.sources.preprocessing import Preprocessing
from gpupca.stats.chunk_statistics import compute_chunk_statistics
from gpupca.stats.observed import compute_observed_means
from gpupca.stats.operator import compute_normal_product
from gpupca.stats.refinement import compute_rotated_totals
from gpupca.stats.streaming import summarize_chunk

_SAMPLE_COUNT, _SAMPLE_BYTES = 16, 1 << 16

# Digests hold these strings and the steps' keywords. Changing one discards the progress that users have saved.
_STEP_NAMES: dict[Any, str] = {
    compute_chunk_statistics: "measure",
    compute_observed_means: "observe",
    summarize_chunk: "summarise",
    compute_rotated_totals: "_rotated_totals",
    compute_normal_product: "normal_product",
}
_CENTRING_FIELDS = ("shift", "gain", "offset", "missing")
_MODEL_FIELDS = (
    "components",
    "stretch",
    "explained_variance_ratio",
    "error_estimate",
    "residual_stretch",
    "shift",
    "offset",
    "scale",
    "deviation",
    "n_samples",
    "n_dropped",
    "feature_names",
    "center",
    "missing",
    "features",
)
_OPTIONAL_MODEL_FIELDS = (
    "preprocess",
    "feature_weight",
    "feature_mask",
    "absent_features",
    "normalize_scores",
)


def compute_digest(*values: Any) -> str:
    """Of plain values, arrays, and the steps of passes."""
    digest = hashlib.sha256()
    for part in _iter_encoded(values):
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()


def _iter_encoded(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from _iter_encoded((_STEP_NAMES[value.func], value.args, value.keywords))
    elif isinstance(value, Centring):
        yield from _iter_encoded(_select_fields(value, _CENTRING_FIELDS, ("absent",)))
    elif isinstance(value, Preprocessing):
        yield from _iter_encoded(("preprocessing", value.method, value.columns))
    elif isinstance(value, dict):
        yield from _iter_encoded(sorted(value.items()))
    elif isinstance(value, tuple | list):
        yield f"[{len(value)}:"
        for item in value:
            yield from _iter_encoded(item)
    elif isinstance(value, np.dtype):
        yield f"{value.name};"
    elif getattr(value, "ndim", 0):
        array = np.ascontiguousarray(value.get() if hasattr(value, "get") else value)
        yield f"{array.dtype.name}{array.shape}"
        yield array.reshape(-1).view(np.uint8)
    else:
        yield f"{value.item() if isinstance(value, np.generic) else value!r};"


def compute_inputs_digest(source: FileSource) -> str:
    files = [
        (shard.file.address, shard.key, shard.initial_fingerprint, _hash_samples(shard.file))
        for shard in source.shards
    ]
    return compute_digest(files, source.read_options, source.feature_names)


def _hash_samples(file: File) -> str | None:
    """Evenly spread bytes, which tell apart files that were given the same size and time."""
    if file.remote or file.is_directory():
        return None
    digest, last_offset = hashlib.sha256(), max(file.get_size() - _SAMPLE_BYTES, 0)
    with file.open() as handle:
        for offset in sorted({last_offset * i // (_SAMPLE_COUNT - 1) for i in range(_SAMPLE_COUNT)}):
            handle.seek(offset)
            digest.update(handle.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def compute_model_digest(model: Model) -> str:
    """All of it but the record of how it was computed and read, and whitening, which a key holds itself."""
    return compute_digest(_select_fields(model, _MODEL_FIELDS, _OPTIONAL_MODEL_FIELDS))


def _select_fields(value: Any, names: tuple[str, ...], optional_names: tuple[str, ...]) -> dict[str, Any]:
    """Optional fields count only where they are set, so that they leave older digests as they were."""
    optional = [
        name
        for name in optional_names
        if getattr(value, name) is not None and getattr(value, name) is not False
    ]
    return {name: getattr(value, name) for name in (*names, *optional)}
