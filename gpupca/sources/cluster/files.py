"""Files that the workers read themselves."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gpupca.backends import Array
from gpupca.errors import InputError
from gpupca.sources.base import Chunk
from gpupca.sources.chunk import choose_chunk_bytes
from gpupca.sources.cluster.source import ClusterSource, Part, Parts
from gpupca.sources.files.paths import File

if TYPE_CHECKING:
    from distributed import Client

    from gpupca.sources.files import FileSource

_PART_CHUNKS = 16  # reading ahead passes the end of a part by a chunk or two


class ClusterFiles(ClusterSource):
    """`files`, whose passes run on the workers of `client`. Each worker must see them at the same paths."""

    client: Client

    def __init__(self, files: FileSource, client: Client) -> None:
        self.files, self.client, self.weights = files, client, files.weights
        self.copy_metadata(files)

    @property
    def expected_rows(self) -> int:
        return self.files.expected_rows

    def iter_chunks(self, max_bytes: int) -> Iterator[Chunk]:
        """Read on this machine."""
        return self.files.iter_chunks(max_bytes)

    def select_features(self, names: Sequence[str]) -> ClusterFiles:
        return ClusterFiles(self.files.select_features(names), self.client)

    def apply_layout(self, **layout: Any) -> ClusterFiles:
        files = self.files.apply_layout(**layout)
        return self if files is self.files else ClusterFiles(files, self.client)

    def get_parts(self, budget: int) -> Parts:
        """A part for each shard, or several where its rows can be reached without parsing those before."""
        parts: Parts = []
        for index, shard in enumerate(self.files.shards):
            source, rows = self.files.select_shard(index), shard.n_rows
            if not rows or shard.expensive_to_parse:
                parts.append((FilePart(rows, source, 0), ()))
                continue
            row_bytes = self.n_features * self.dtype.itemsize * (3 * (shard.density or 0) or 1)
            max_rows = max(1, int(_PART_CHUNKS * choose_chunk_bytes(budget, self.n_features) / row_bytes))
            size = -(-rows // -(-rows // max_rows))
            parts += [(FilePart(min(size, rows - row), source, row), ()) for row in range(0, rows, size)]
        return parts


@dataclass(frozen=True, eq=False)
class FilePart(Part):
    shard: FileSource
    first: int  # samples in the shard before this part

    def iter_chunks(self, budget: int, *blocks: Array) -> Generator[Chunk]:
        shard, max_bytes = (
            open_on_worker(self.shard, budget),
            choose_chunk_bytes(budget, self.shard.n_features),
        )
        with closing(shard.iter_chunks_from(max_bytes, 0, self.first, 0)) as chunks:  # type: ignore[type-var]
            for chunk in chunks:
                if self.rows is not None and (remaining := self.rows - chunk.start) <= chunk.data.shape[0]:
                    yield (
                        chunk
                        if remaining == chunk.data.shape[0]
                        else replace(chunk, data=chunk.data[:remaining])
                    )
                    return
                yield chunk


def open_on_worker(source: FileSource, budget: int) -> FileSource:
    """The shard, ready to be read on this worker."""
    file = source.shards[0].file
    if not file.exists():
        raise InputError(
            f"A worker cannot find {File(file.address)}; keep the input on storage that every worker sees at that "
            "path, or give a URL."
        )
    source = source.select_shard(0)  # a copy, so that parsed chunks do not outlive the task
    source.budget = budget
    return source
