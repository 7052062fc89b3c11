"""`Chunk`: consecutive rows that are in memory together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpupca.backends import Array, get_array_backend, is_sparse
from gpupca.sources.conversion import ColumnRanges, get_common_dtype, may_round


@dataclass(frozen=True)
class Chunk:
    """Consecutive samples that are in memory together. Backends cut a chunk into blocks themselves."""

    data: Array  # (rows, d), dense or canonical CSR, on the host or a device; never written to
    start: int = 0  # samples in the source before this chunk
    weights: np.ndarray | None = None  # (rows,) float64 on the host
    labels: Any = None  # a pyarrow table of the label columns, for files that have any
    names: Sequence[str] | None = None
    transposed: bool = False  # the user's layout has features in rows
    locate: Callable[[int], str] | None = None  # describes a row of this chunk, such as "a.csv, line 7"
    feature_indices: np.ndarray | None = None  # (d,) the index of each column in the input, after a mask

    def describe_cell(self, row: int, column: int) -> str:
        """A cell in the user's terms, for error messages."""
        sample, feature = ("column", "row") if self.transposed else ("row", "column")
        location = self.locate(row) if self.locate else f"{sample} {self.start + row}"
        if self.locate and self.names:  # a file's label columns would make the index misleading
            return f"{location}, {feature} {self.names[column]!r}"
        index = column if self.feature_indices is None else self.feature_indices[column]
        return f"{location}, {feature} {index}" + (f" ({self.names[column]!r})" if self.names else "")

    def split_rows(self, max_rows: int) -> Iterator[Self]:
        """Near-equal chunks of at most `max_rows` rows, as views where the data is dense."""
        row_count = self.data.shape[0]
        if row_count <= max_rows:
            yield self
            return
        step = -(-row_count // -(-row_count // max(max_rows, 1)))
        for first in range(0, row_count, step):
            rows = slice(first, min(first + step, row_count))
            yield replace(
                self,
                data=get_array_backend(self.data).slice_rows(self.data, rows),
                start=self.start + first,
                weights=None if self.weights is None else self.weights[rows],
                labels=None if self.labels is None else self.labels.slice(first, step),
                locate=self.locate and functools.partial(_locate_after, self.locate, first),
            )


def _locate_after(locate: Callable[[int], str], first: int, row: int) -> str:
    return locate(first + row)


def choose_chunk_bytes(budget: int, feature_count: int) -> int:
    """Large enough to amortise the d x d merge for each chunk, small enough to have several in flight."""
    return min(budget // 16, max(64 << 20, 32 * feature_count * feature_count))


def stack_rows(parts: Sequence[Array]) -> Array:
    """Row blocks as one array: sparse if all are, on their device if all share one."""
    if len(parts) == 1:
        return parts[0]
    if len(dtypes := {part.dtype for part in parts}) > 1:
        dtype, ranges = get_common_dtype(*dtypes), ColumnRanges()
        for part in parts:
            if may_round(part.dtype, dtype):
                ranges.add_matrix(part)
        ranges.check_spans()
        parts = [part.astype(dtype, copy=False) for part in parts]
    backends = [get_array_backend(part) for part in parts]
    if len({backend.name for backend in backends}) == 1 and not any(map(is_sparse, parts)):
        return backends[0].xp.concatenate(parts)
    parts = [backend.to_host(part) for backend, part in zip(backends, parts, strict=True)]
    if all(map(is_sparse, parts)):
        from scipy.sparse import vstack

        return vstack(parts, format="csr")
    return np.concatenate([part.toarray() if is_sparse(part) else part for part in parts])
