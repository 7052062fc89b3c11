"""What runs on a Dask worker: one step on one part, with the worker's device and its part of cores and memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpupca.backends import CPU, Array, Backend, get_array_backend, select_backend
from gpupca.backends.threads import limit_threads
from gpupca.errors import DeviceError
from gpupca.execution.local import Executor, Step
from gpupca.sources.chunk import stack_rows
from gpupca.sources.cluster.files import open_on_worker
from gpupca.sources.cluster.source import Part
from gpupca.sources.files import FileSource
from gpupca.util.limits import count_usable_cores, get_default_budget


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker knows of the whole pass."""

    device: str | None
    budget: int
    part_count: int
    nbytes: float  # these two decide whether a GPU is worth starting, which one part alone seldom is
    flops: float

    @contextmanager
    def open_executor(self, *blocks: Array) -> Iterator[Executor]:
        """A task is one of its worker's threads. It takes more only if parts are fewer than threads."""
        name, thread_count, memory = _describe_worker()
        concurrent_tasks = min(thread_count, self.part_count)
        budget = min(self.budget, memory // concurrent_tasks)
        with limit_threads(thread_count // concurrent_tasks):
            try:
                backend, _ = select_backend(
                    self.device,
                    budget=budget,
                    data_backend=_get_backend(blocks),
                    nbytes=self.nbytes,
                    flops=self.flops,
                )
            except DeviceError as error:
                raise DeviceError(f"On {name}: {error}") from error
            with backend.open_scope():
                yield Executor(backend, self.device, budget)


def _describe_worker() -> tuple[str, int, int]:
    """Its name, its threads and the bytes they may use together. Dask's local schedulers have no workers."""
    try:
        worker = sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return "this machine", count_usable_cores(), get_default_budget()
    limit = worker.memory_manager.memory_limit
    return f"worker {worker.address}", worker.state.nthreads, limit // 2 if limit else get_default_budget()


@dataclass(frozen=True, eq=False)
class Total:
    rows: int
    value: Any  # on the host; None if there are no rows

    def __sizeof__(self) -> int:
        """Dask uses this when it schedules a merge, and when it spills to disk."""
        arrays = [self.value, *getattr(self.value, "__dict__", {}).values()]
        return sum(getattr(array, "nbytes", 0) for array in arrays)


def _get_backend(blocks: tuple[Array, ...]) -> Backend:
    return get_array_backend(blocks[0]) if blocks else CPU


def reduce_part(
    config: WorkerConfig,
    part: Part,
    weights: np.ndarray | None,
    merge: Callable[[Any, Any], Any],
    step: Step[Any],
    *blocks: Array,
) -> Total:
    """The result is on the host, so that any worker can merge it."""
    row_count = 0
    total: Any = None
    with (
        config.open_executor(*blocks) as executor,
        closing(part.iter_chunks(executor.budget, *blocks)) as chunks,
    ):
        for chunk in chunks:
            first, row_count = row_count, row_count + chunk.data.shape[0]
            chunk = chunk if weights is None else replace(chunk, weights=weights[first:row_count])
            value = step(chunk, executor.backend)
            total = value if total is None else merge(total, value)
        return Total(row_count, total.move_to(CPU) if hasattr(total, "move_to") else CPU.to_host(total))


def merge_totals(merge: Callable[[Any, Any], Any], *totals: Total) -> Total:
    values = [total.value for total in totals if total.rows]
    with limit_threads(1), CPU.open_scope():
        return Total(sum(total.rows for total in totals), functools.reduce(merge, values) if values else None)


def map_part(
    config: WorkerConfig, part: Part, width: int, dtype: np.dtype, step: Step[Array], *blocks: Array
) -> Array:
    """(rows, width) where the blocks are."""
    data_backend = _get_backend(blocks)
    with (
        config.open_executor(*blocks) as executor,
        closing(part.iter_chunks(executor.budget, *blocks)) as chunks,
    ):
        results = [data_backend.asarray(step(chunk, executor.backend)) for chunk in chunks]
        return stack_rows(results) if results else data_backend.xp.empty((0, width), dtype)


def count_part(config: WorkerConfig, part: Part, *blocks: Array) -> int:
    with config.open_executor() as executor:
        return sum(chunk.data.shape[0] for chunk in part.iter_chunks(executor.budget, *blocks))


def run_on_shard[T](
    config: WorkerConfig, function: Callable[[FileSource, int, Executor], T], shard: FileSource, index: int
) -> T:
    with config.open_executor() as executor:
        return function(open_on_worker(shard, executor.budget), index, executor)
