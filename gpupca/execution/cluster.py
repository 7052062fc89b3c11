"""Passes as Dask graphs. Dask schedules them, and redoes whatever a lost worker held."""

from __future__ import annotations

import itertools
import math
import operator
import pickle
import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from gpupca.backends import Array
from gpupca.execution.local import Executor, Step, check_has_rows
from gpupca.execution.worker import (
    WorkerConfig,
    count_part,
    map_part,
    merge_totals,
    reduce_part,
    run_on_shard,
)
from gpupca.sources import Source
from gpupca.sources.cluster.files import ClusterFiles
from gpupca.sources.cluster.scheduling import compute_keys, run_calls
from gpupca.sources.cluster.source import ClusterSource, Parts
from gpupca.sources.files import FileSource
from gpupca.util.progress import show_progress

type Graph = dict[Hashable, Any]

_FAN_IN = 4  # results that one task merges, each of which may be d x d
_MAX_INLINE_STEP_BYTES = 1 << 20
_MAX_DIRECT_FEATURES = 4096  # beyond this, a pass multiplies by a block of vectors and seldom by all the rows


@dataclass
class ClusterExecutor(Executor):
    """For sources that are `distributed`. Results are merged in a fixed tree."""

    _counted_rows: list[int] = field(default_factory=list)  # of the parts that had to be read to tell

    @property
    def device_name(self) -> str:
        return "cluster"

    def reduce_blocks[T](self, source: Source, step: Step[T], merge: Callable[[T, T], T]) -> T:
        self.pass_count += 1
        raw = cast("ClusterSource", source.raw)
        parts, graph = raw.get_parts(self.budget), dict(raw.graph)
        config = self._configure_workers(raw, len(parts), min(source.n_features, _MAX_DIRECT_FEATURES))
        if source.preprocessing:
            step = partial(source.preprocessing.reduce_subchunks, step, merge)
        calls = [
            partial(reduce_part, config, part, weights, merge)
            for (part, _), weights in zip(parts, self._split_weights(raw, parts), strict=True)
        ]
        level = leaves = _add_steps(graph, "reduce", calls, step, parts)
        while len(level) > 1:
            groups = (level[i : i + _FAN_IN] for i in range(0, len(level), _FAN_IN))
            level = _add_tasks(graph, "merge", [(partial(merge_totals, merge), *group) for group in groups])
        counts = [(operator.attrgetter("rows"), leaf) for leaf in leaves] if self.progress else []
        progress_keys = _add_tasks(graph, "rows", counts)
        (total,) = compute_keys(
            graph, level, raw.client, progress_keys, f"pass {self.pass_count}", source.n_rows
        )
        check_has_rows(source, total.rows)
        return total.value

    def map_blocks(self, source: Source, step: Step[Array], width: int, dtype: np.dtype, label: str) -> Any:
        """A lazy Dask array, with a block for each part."""
        from dask.array import Array as DaskArray

        raw = cast("ClusterSource", source.raw)
        parts, graph = raw.get_parts(self.budget), dict(raw.graph)
        config = self._configure_workers(raw, len(parts), 2 * width)
        if source.preprocessing:
            step = partial(source.preprocessing.map_subchunks, step)
        calls = [partial(map_part, config, part, width, dtype) for part, _ in parts]
        name = _add_steps(graph, label, calls, step, parts)[0][0]
        rows = tuple(math.nan if part.rows is None else part.rows for part, _ in parts)
        return DaskArray(graph, name, (rows, (width,)), meta=raw.make_empty_result(dtype))

    def map_shards[T](
        self, source: ClusterFiles, function: Callable[[FileSource, int, Executor], T]
    ) -> list[T]:
        """`function(shard, its index, the worker's executor)` on the workers; the results in order.

        A call is repeated if its worker dies. When an error is raised, no call is still running.
        """
        files, shards = source.files, source.files.shards
        config = self._configure_workers(source, len(shards), source.n_features)
        calls = [
            partial(run_on_shard, config, function, files.select_shard(i), i) for i in range(len(shards))
        ]
        with show_progress("writing", source.expected_rows, self.progress) as advance:
            return run_calls(source.client, calls, lambda index: advance(shards[index].expected_rows))

    def _configure_workers(self, source: Source, part_count: int, flops_per_value: float) -> WorkerConfig:
        value_count = (source.expected_rows or 0) * source.n_features
        nbytes = value_count * source.dtype.itemsize * (source.density or 1)
        return WorkerConfig(self.device, self.budget, part_count, nbytes, value_count * flops_per_value)

    def _split_weights(self, source: ClusterSource, parts: Parts) -> Sequence[np.ndarray | None]:
        """Each part's weights. Parts whose number of rows is unknown are read."""
        if source.weights is None:
            return [None] * len(parts)
        unknown = [(part, blocks) for part, blocks in parts if part.rows is None]
        if unknown and not self._counted_rows:
            graph, config = dict(source.graph), WorkerConfig("cpu", self.budget, len(unknown), 0, 0)
            tasks = [(partial(count_part, config, part), *blocks) for part, blocks in unknown]
            self._counted_rows = compute_keys(graph, _add_tasks(graph, "count", tasks), source.client)
        counted = iter(self._counted_rows)
        *edges, row_count = itertools.accumulate(
            next(counted) if p.rows is None else p.rows for p, _ in parts
        )
        source.check_weights(row_count)
        return np.split(np.asarray(source.weights, np.float64), edges)


def _add_tasks(graph: Graph, kind: str, tasks: Sequence[Any]) -> list[tuple[str, int, int]]:
    """Add tasks, each a call and the keys of its arguments, as a column of blocks."""
    from dask.task_spec import Task, TaskRef

    name = f"gpupca_{kind}-{uuid.uuid4().hex}"
    keys = [(name, index, 0) for index in range(len(tasks))]
    for key, (call, *dependencies) in zip(keys, tasks, strict=True):
        graph[key] = Task(key, call, *map(TaskRef, dependencies))
    return keys


def _add_steps(
    graph: Graph, kind: str, calls: Sequence[partial[Any]], step: Step[Any], parts: Parts
) -> list[tuple[str, int, int]]:
    """Add a task for each part: its call, with the step and the part's blocks.

    A large step is a task of its own, so it is sent once to each worker. A small one goes with every task,
    since Dask would otherwise schedule them all on the first worker that holds it.
    """
    buffers: list[pickle.PickleBuffer] = []
    size = len(pickle.dumps(step, protocol=5, buffer_callback=buffers.append))
    if size + sum(buffer.raw().nbytes for buffer in buffers) <= _MAX_INLINE_STEP_BYTES:
        heads: list[tuple[Any, ...]] = [(partial(call, step),) for call in calls]
    else:
        (key,) = _add_tasks(graph, "step", [(partial(_return_step, step),)])
        heads = [(call, key) for call in calls]
    return _add_tasks(graph, kind, [(*head, *blocks) for head, (_, blocks) in zip(heads, parts, strict=True)])


def _return_step(step: Step[Any]) -> Step[Any]:
    return step
