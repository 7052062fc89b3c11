"""Passes over a source in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import Array, Backend, get_array_backend
from gpupca.errors import InputError
from gpupca.sources import ArraySource, Chunk, Source
from gpupca.sources.chunk import choose_chunk_bytes, stack_rows
from gpupca.util.progress import show_progress

type Step[T] = Callable[[Chunk, Backend], T]
"""Picklable, so that it can be sent to a worker: a `functools.partial` of a module-level function whose
arguments are plain values, arrays and dataclasses of those."""


@dataclass
class Executor:
    """Runs the passes of one public call, and counts them."""

    backend: Backend
    device: str | None  # the caller's option, for workers that choose their own backend
    budget: int  # bytes of host memory
    progress: bool = False
    device_reason: str = ""
    pass_count: int = 0

    @property
    def device_name(self) -> str:
        return self.backend.name

    def iter_chunks(self, source: Source, label: str) -> Iterator[Chunk]:
        """One pass: the preprocessed chunks with their weights, behind a progress bar."""
        if source.in_memory and source.weights is None and source.n_rows:  # one chunk, which needs no more
            return source.iter_chunks(0)
        return self._read_chunks(source, label)

    def _read_chunks(self, source: Source, label: str) -> Iterator[Chunk]:
        raw, weights, row_count = source.raw, source.weights, 0
        max_bytes = choose_chunk_bytes(self.budget, raw.n_features)
        raw.apply_budget(self.budget)
        with show_progress(label, source.n_rows, self.progress) as advance:
            for chunk in raw.iter_chunks(max_bytes):
                row_count, subchunks = chunk.start + chunk.data.shape[0], [chunk]
                if weights is not None:
                    source.check_weights(max(row_count, len(weights)))
                    subchunks = list(
                        chunk.split_rows(max_bytes // 8)
                    )  # bounds the float64 copy of the weights
                for subchunk in subchunks:
                    if weights is not None:
                        own_weights = weights[subchunk.start : subchunk.start + subchunk.data.shape[0]]
                        subchunk = replace(subchunk, weights=np.asarray(own_weights, np.float64))
                    if source.preprocessing:
                        yield from source.preprocessing.iter_subchunks(subchunk, self.backend)
                    else:
                        yield subchunk
                advance(chunk.data.shape[0])
        source.check_weights(row_count)
        check_has_rows(source, row_count)

    def reduce_blocks[T](self, source: Source, step: Step[T], merge: Callable[[T, T], T]) -> T:
        """Apply `step` to each chunk and merge the results, earlier rows first, in a fixed order.

        A result is an array or a `Statistics`.
        """
        self.pass_count += 1
        total = None
        for chunk in self.iter_chunks(source, f"pass {self.pass_count}"):
            part = step(chunk, self.backend)
            total = part if total is None else merge(total, part)
        assert total is not None
        return total

    def map_blocks(self, source: Source, step: Step[Array], width: int, dtype: np.dtype, label: str) -> Any:
        """Apply `step`, which gives `width` values for each sample, to each chunk and stack the results."""
        data_backend, parts, out = source.data_backend, [], None
        for chunk in self.iter_chunks(source, label):
            part = step(chunk, self.backend)
            if source.preprocessing:  # its subchunks are on the executor's backend
                part = data_backend.asarray(part)
            if source.n_rows in (None, len(part)):
                parts.append(part)
                continue
            if out is None:
                out = data_backend.xp.empty((source.n_rows, width), dtype)
            out[chunk.start : chunk.start + len(part)] = data_backend.asarray(part)
        return stack_rows(parts) if out is None else out

    def gather_source(self, source: Source, check: Callable[[Chunk], None]) -> Source:
        """All samples as one array. `check` sees each chunk first, while its location in the input is known."""
        parts = []
        for chunk in self.iter_chunks(source, "reading"):
            check(chunk)
            on_host = source.data_backend.xp is np  # the plan counts this copy against the host's budget
            parts.append(get_array_backend(chunk.data).to_host(chunk.data) if on_host else chunk.data)
        gathered = ArraySource(stack_rows(parts), names=source.feature_names)
        gathered.weights = source.weights
        return gathered


def check_has_rows(source: Source, row_count: int) -> None:
    if not row_count:
        raise InputError(f"The input has no rows: its shape is (0, {source.n_features}).")
