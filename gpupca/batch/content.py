"""What an output holds, whatever its format."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpupca.backends.dtypes import get_result_dtype
from gpupca.model import Model
from gpupca.sources.files import FileSource, Shard


@dataclass(frozen=True)
class OutputOptions:
    method: str  # of the model: "transform" or "denoise"
    dtype: str | None = None  # None follows the input
    vector_column: str | None = None  # for Parquet: one list column of this name holds the values
    trims_obs: bool = False  # for a copy of AnnData: keep only the source's label columns in `obs`
    measures_variance: bool = False  # for `RowTotals.kept_fraction`, which costs a further sum over the rows


@dataclass(frozen=True)
class OutputLayout:
    """What is known before the fit: a row for each sample of `source`, with its labels and then its values."""

    source: FileSource
    options: OutputOptions
    budget: int
    n_components: int  # before the fit, a lower bound

    def select_shard(self, index: int) -> Self:
        return replace(self, source=self.source.select_shard(index))

    @property
    def holds_scores(self) -> bool:
        return self.options.method != "denoise"

    @property
    def feature_indices(self) -> Sequence[int]:
        """The source's features that are analysed, in the model's order."""
        mask = self.source.feature_mask
        return range(self.source.n_features) if mask is None else np.flatnonzero(mask).tolist()

    @functools.cached_property
    def width(self) -> int:
        return self.n_components if self.holds_scores else len(self.feature_indices)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.options.dtype or get_result_dtype(self.source.dtype))

    @property
    def nbytes(self) -> int:
        return self.source.expected_rows * self.width * self.dtype.itemsize

    @property
    def is_transposed(self) -> bool:
        """Whether the input has features in rows."""
        return self.source.transposed

    @property
    def first_shard(self) -> Shard:
        return get_first_shard(self.source)

    @property
    def label_fields(self) -> list[Any]:
        """The pyarrow field of each label column to write."""
        return list(self.source.label_schema or ())

    @property
    def feature_names(self) -> tuple[str, ...]:
        names = get_feature_names(self.source)
        return tuple(names[index] for index in self.feature_indices)

    @property
    def value_names(self) -> tuple[str, ...]:
        return get_component_names(self.width) if self.holds_scores else self.feature_names

    @property
    def block_bytes(self) -> int:
        """The size of the values to compute or encode at once. A few such blocks are in memory together."""
        return min(self.budget // 32, 32 << 20)


@dataclass(frozen=True)
class OutputContent(OutputLayout):
    model: Model

    @property
    def feature_indices(self) -> Sequence[int]:
        preprocessing = self.model.preprocess_input(self.source).preprocessing
        columns = preprocessing.columns if preprocessing else None
        return range(self.source.n_features) if columns is None else columns.tolist()


def get_first_shard(source: FileSource) -> Shard:
    """The first shard that is not empty, if there is one."""
    return next((shard for shard in source.shards if shard.features), source.shards[0])


def get_feature_names(source: FileSource) -> tuple[str, ...]:
    """A feature without a name is called by its column index in the file."""
    return source.feature_names or tuple(
        map(str, get_first_shard(source).features or range(source.n_features))
    )


def get_analysed_names(source: FileSource) -> tuple[str, ...]:
    """Of the features that the source's mask selects."""
    names, mask = get_feature_names(source), source.feature_mask
    return names if mask is None else tuple(itertools.compress(names, mask))


def get_component_names(count: int) -> tuple[str, ...]:
    return tuple(f"PC{index + 1}" for index in range(count))
