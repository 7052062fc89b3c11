"""Labels from the `key=value` directory names of partitioned tables, as Hive, Spark and pyarrow write them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np

from gpupca.sources.files.shard import Shard

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PARTITION_NAME = re.compile(r"([^=]+)=(.*)")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


def add_partition_labels(shards: Sequence[Shard]) -> None:
    """Parquet and Arrow get every key. Text tables get those whose values differ among the files."""
    format = shards[0].file.format
    if format not in ("parquet", "ipc", "text"):
        return
    partitions = [_parse_partition(shard.path) for shard in shards]
    stored_names = {
        name for shard in shards for name in (*(shard.names or ()), *shard.extra_label_types, shard.key)
    }
    for key in dict.fromkeys(key for partition in partitions for key in partition if key not in stored_names):
        values = [partition.get(key) for partition in partitions]
        if len(set(values)) == 1 and format == "text":
            continue
        from gpupca.sources.files.arrow import from_numpy

        is_integer = all(value is None or _INTEGER.fullmatch(value) for value in values)
        for shard, value in zip(shards, values, strict=True):
            stored = np.array([int(value or 0) if is_integer else value or ""])
            label = from_numpy(stored, np.array([value is not None]))
            shard.partition_labels = {**shard.partition_labels, key: label}
            shard.extra_label_types[key] = label.type


def repeat_partition_labels(shard: Shard, row_count: int) -> dict[str, Any]:
    import pyarrow as pa

    return {key: pa.repeat(label[0], row_count) for key, label in shard.partition_labels.items()}


def _parse_partition(path: str) -> dict[str, str | None]:
    """From the consecutive `key=value` directories directly above the file, outermost first."""
    matches = list(itertools.takewhile(bool, map(_PARTITION_NAME.fullmatch, PurePath(path).parts[-2::-1])))
    return {unquote(m[1]): None if m[2] == _NULL_VALUE else unquote(m[2]) for m in reversed(matches) if m}
