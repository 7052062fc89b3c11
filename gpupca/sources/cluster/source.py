"""Data in parts that the workers of a Dask cluster read. `execution.cluster` runs the passes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpupca.backends import Array
from gpupca.sources.base import Chunk, Source

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """Consecutive rows that one task takes."""

    rows: int | None  # None if only reading them can tell

    @abstractmethod
    def iter_chunks(self, budget: int, *blocks: Array) -> Generator[Chunk]:
        """The rows, in chunks that know their location in the input. Dask supplies the `blocks`."""


type Parts = list[tuple[Part, Sequence[Hashable]]]
"""In row order, each with the keys of the blocks that it needs."""


class ClusterSource(Source):
    distributed = reads_storage = True
    client: Client | None = None  # None leaves the choice of scheduler to Dask's configuration

    @abstractmethod
    def get_parts(self, budget: int) -> Parts:
        """They never depend on the workers, so neither does the order of additions."""

    @property
    def graph(self) -> Mapping[Hashable, Any]:
        """The tasks that make the blocks."""
        return {}

    def make_empty_result(self, dtype: np.dtype) -> Array:
        """(0, 0) in the array library of the results."""
        return np.empty((0, 0), dtype)
