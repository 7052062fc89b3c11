"""The file of `--feature-weight`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpupca.backends import is_sparse
from gpupca.sources.base import match_names
from gpupca.sources.chunk import stack_rows
from gpupca.sources.files import open_files
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import wrap_read_errors

_CHUNK_BYTES = 1 << 24


def read_feature_weights(file: File, feature_names: Sequence[str] | None) -> np.ndarray:
    """An array in its own shape, or one row or column of a table, which is matched by name if it has names."""
    if file.name.lower().endswith(".npy"):  # `open_files` takes no 1-D array
        with wrap_read_errors(file), file.open() as handle:
            return np.lib.format.read_array(handle, allow_pickle=False)
    source = open_files(file.address if file.remote else file.path)
    chunks = list(source.iter_chunks(_CHUNK_BYTES))
    weights = stack_rows([chunk.data for chunk in chunks]) if chunks else np.empty((0, 1))
    weights = weights.toarray() if is_sparse(weights) else weights
    if 1 not in weights.shape:
        return weights
    names = source.feature_names if len(weights) == 1 and source.n_features > 1 else None
    if source.n_features == 1 and source.label_names:
        names = tuple(str(name) for chunk in chunks for name in chunk.labels.column(0).to_pylist())
    weights = weights.ravel()
    return weights[match_names(names, feature_names, file.path)] if names and feature_names else weights
