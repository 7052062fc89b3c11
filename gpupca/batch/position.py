"""A position in a pass over files, from which the pass can resume."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gpupca.execution import Executor
from gpupca.sources.chunk import choose_chunk_bytes
from gpupca.sources.files import FileChunk, FileSource


class Position(NamedTuple):
    shard: int = 0
    row: int = 0  # samples done in that shard
    total_rows: int = 0  # samples done in all shards


def get_position_after(chunk: FileChunk) -> Position:
    row_count = chunk.data.shape[0]
    shard, row = (chunk.shard + 1, 0) if chunk.last else (chunk.shard, chunk.row + row_count)
    return Position(shard, row, chunk.start + row_count)


def iter_chunks_from(source: FileSource, executor: Executor, position: Position) -> Iterator[FileChunk]:
    """In the sizes of every other pass, so that cached chunks are reused."""
    source.apply_budget(executor.budget)
    return source.iter_chunks_from(choose_chunk_bytes(executor.budget, source.n_features), *position)
