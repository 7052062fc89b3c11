"""Reading saved models and statistics."""

from __future__ import annotations

import os
from contextlib import nullcontext

from gpupca.model import Model
from gpupca.model.storage import read_model_fields
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import wrap_read_errors
from gpupca.stats.statistics import Statistics
from gpupca.util.archive import read_archive


def load(path: str | os.PathLike[str]) -> Model | Statistics:
    """What `Model.save` or `Statistics.save` wrote, from a path or a URL."""
    file = File(os.fspath(path))
    with (
        wrap_read_errors(file) if file.remote else nullcontext(),
        file.open() as handle,
        read_archive(handle, file, "model", "statistics") as members,
    ):
        if str(members["kind"]) == "model":
            return Model(**read_model_fields(members))
        stats = Statistics.from_members(members)
        if stats.scatter is None and stats.factor is None:
            raise ValueError("it has neither a scatter nor a factor")
        return stats
