"""An executor whose passes over files resume where a killed job left them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpupca.backends import CPU, get_array_backend
from gpupca.batch.checkpoint import Checkpoint
from gpupca.batch.position import Position, get_position_after, iter_chunks_from
from gpupca.execution.local import Executor, Step, check_has_rows
from gpupca.sources import Source
from gpupca.sources.files import FileSource
from gpupca.stats.statistics import Statistics
from gpupca.util.progress import show_progress


class CheckpointExecutor(Executor):
    """A solver is deterministic, so a rerun requests the same passes in the same order. Each is identified by
    its step alone: options that only matter once the data is summed up, such as k and scaling, keep it valid."""

    def __init__(self, local: Executor, checkpoint: Checkpoint) -> None:
        super().__init__(**vars(local))
        self._checkpoint = checkpoint

    def reduce_blocks[T](self, source: Source, step: Step[T], merge: Callable[[T, T], T]) -> T:
        files, preprocessing, checkpoint = source.raw, source.preprocessing, self._checkpoint
        if not isinstance(files, FileSource):  # the rows were gathered in memory
            return super().reduce_blocks(source, step, merge)
        self.pass_count += 1
        name, label = f"pass{self.pass_count}", f"pass {self.pass_count}"
        key = checkpoint.compute_key(step, *([preprocessing] if preprocessing else []))
        position, total = checkpoint.load_record(name, key, _read_total) or (Position(), None)
        if position.total_rows:
            checkpoint.report_resumption(f"{label} has read {position.total_rows:,} rows")
        with show_progress(label, source.n_rows, self.progress) as advance:
            advance(position.total_rows)
            for chunk in iter_chunks_from(files, self, position):
                if preprocessing:
                    part = preprocessing.reduce_subchunks(step, merge, chunk, self.backend)
                else:
                    part = step(chunk, self.backend)
                if isinstance(total, np.ndarray):  # read from the checkpoint, so on the host
                    total = get_array_backend(part).asarray(total)
                total = part if total is None else merge(total, part)
                if chunk.last or checkpoint.is_save_due():
                    members = (
                        total.to_members() if isinstance(total, Statistics) else {"total": CPU.to_host(total)}
                    )
                    checkpoint.save_record(name, key, {"position": get_position_after(chunk), **members})
                advance(chunk.data.shape[0])
        check_has_rows(source, total is not None)
        return cast("T", total)


def _read_total(members: dict[str, np.ndarray]) -> tuple[Position, Any]:
    total = members["total"] if "total" in members else Statistics.from_members(members)
    return Position(*members["position"].tolist()), total
