"""The source interface: data as consecutive chunks of rows."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gpupca.backends import CPU, Array, Backend
from gpupca.errors import InputError
from gpupca.sources.chunk import Chunk, stack_rows
from gpupca.sources.conversion import ColumnRanges
from gpupca.sources.preprocessing import Preprocessing

__all__ = ["Chunk", "Source", "format_names", "match_names", "stack_rows"]  # pickles name `Chunk` here


class Source(ABC):
    """Samples in rows, whatever the user's layout. Opening one reads headers at most."""

    n_features: int
    dtype: np.dtype  # as stored
    n_rows: int | None = None  # None if only a pass can tell
    feature_names: tuple[str, ...] | None = None
    key: str | None = None  # the layer, sheet or dataset that was asked of the files
    density: float | None = None  # the stored fraction of a sparse matrix; None for dense data
    rereadable: bool = True
    in_memory: bool = False  # it is one chunk, which costs nothing to read
    reads_storage: bool = False  # each pass reads files
    distributed: bool = False  # other processes run the passes, so it cannot be gathered
    data_backend: Backend = CPU  # where the data lives
    weights: np.ndarray | None = None
    sample_shape: tuple[int, ...] | None = None  # the axes flattened into rows, if there are several
    feature_shape: tuple[int, ...] | None = None  # the axes flattened into features, if there are several
    feature_mask: np.ndarray | None = None  # (d,) bool: the features to fit. Chunks still hold all d
    mask_name: str | None = None  # the column of `var` that `feature_mask` comes from
    input_options: Mapping[str, Any] = {}  # JSON-ready arguments of `open_files` that a model must repeat
    column_ranges: ColumnRanges | None = None  # of the columns that conversion to `dtype` may round
    requires_grad: bool = False  # torch would track gradients of the data, and chunks are detached from them
    preprocess: str | None = None  # the method that the values have been through
    preprocessing: Preprocessing | None = None  # what an executor applies to the chunks of `raw`

    @property
    def raw(self) -> Source:
        """The source before `preprocessing`."""
        return self

    @property
    def expected_rows(self) -> int | None:
        """`n_rows`, or an estimate of it for planning."""
        return self.n_rows

    @abstractmethod
    def iter_chunks(self, max_bytes: int) -> Iterator[Chunk]:
        """All samples in order, none empty. `max_bytes` bounds each chunk that has to be read or converted."""

    def select_features(self, names: Sequence[str]) -> Source:
        """The source with exactly these features, in this order. Called only where features have names."""
        raise NotImplementedError

    def restore_result(self, result: Array) -> Any:
        """A result with one row per sample, in the array library that the data came from."""
        return result

    def cache_on_device(self, backend: Backend) -> Source:
        """The source with its data where `backend` reads it fastest, for several passes."""
        return self

    def apply_budget(self, budget: int) -> None:
        """Called before each pass with the bytes of host memory that the call may use."""
        return

    def copy_metadata(self, other: Source) -> None:
        """For a source that wraps `other`."""
        for name in _METADATA:
            setattr(self, name, getattr(other, name))

    def set_axes(self, sample_shape: tuple[int, ...], feature_shape: tuple[int, ...]) -> None:
        self.n_rows, self.n_features = math.prod(sample_shape), math.prod(feature_shape)
        self.sample_shape = sample_shape if len(sample_shape) > 1 else None
        self.feature_shape = feature_shape if len(feature_shape) > 1 else None

    def apply_layout(
        self,
        *,
        features: str = "columns",
        n_feature_axes: int | None = None,
        mask: str | None = None,
        names: Sequence[str] | None = None,
        fitted_options: Mapping[str, Any] | None = None,
    ) -> Source:
        """The source as if it had been opened with these arguments of `open_source` too."""
        return self

    def check_rounded_constants(self, is_resolved: Callable[[float], bool]) -> None:
        """Refuse a column of one integer that conversion to float64 changes, unless `is_resolved` of that value.

        Opening accepts such a column, but other rows, in other statistics or in a model, may differ from it.
        """
        for name, (low, high) in self.column_ranges.bounds.items() if self.column_ranges else ():
            if low == high and float(low) != low and not is_resolved(float(low)):
                raise InputError(
                    f"Column {name!r} holds {low!s}, which converting to float64 would round; subtract a constant "
                    "from it in all the data first."
                )

    def attach_weights(self, weights: np.ndarray) -> Self:
        source = copy.copy(self)
        source.weights = weights
        source.check_weights(self.n_rows)
        return source

    def check_weights(self, rows: int | None) -> None:
        if self.weights is not None and rows is not None and len(self.weights) != rows:
            raise InputError(
                f"sample_weight has {len(self.weights)} values for {rows} rows; give one weight per row."
            )


_METADATA = (
    *("n_rows", "n_features", "dtype", "feature_names", "density", "key", "requires_grad", "reads_storage"),
    *("sample_shape", "feature_shape", "feature_mask", "mask_name", "input_options"),
)


def match_names(available: Sequence[str], requested: Sequence[str], origin: str) -> list[int]:
    """The index in `available` of each name in `requested`."""
    if tuple(available) == tuple(requested):
        return list(range(len(requested)))
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(available):
        indices.setdefault(name, []).append(index)
    absent = [name for name in requested if name not in indices]
    if absent:
        raise InputError(
            f"{origin} lacks the column(s) {format_names(absent)}; it has {format_names(available)}."
        )
    repeated = [name for name in requested if len(indices[name]) > 1]
    if repeated or len(set(requested)) < len(requested):
        raise InputError(
            f"{origin} cannot be matched by name, since names repeat ({format_names(repeated or requested)}); "
            "give each column its own name."
        )
    return [indices[name][0] for name in requested]


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    shown = ", ".join(map(repr, names[:max_count]))
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count} more"
