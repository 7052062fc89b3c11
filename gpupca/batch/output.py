"""The writing phase: results into one file, or into one file per shard."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from gpupca.batch.content import OutputContent
from gpupca.batch.destination import Destination
from gpupca.batch.position import Position
from gpupca.batch.results import Result, iter_results
from gpupca.batch.row_totals import RowTotals
from gpupca.batch.staging import Staging
from gpupca.batch.storage import wrap_write_errors
from gpupca.batch.writers import open_writer
from gpupca.execution import Executor

if TYPE_CHECKING:
    from gpupca.batch.journal import Journal


def write_file(path: Path, suffix: str, content: OutputContent, results: Iterable[Result]) -> RowTotals:
    totals = RowTotals()
    with open_writer(path, suffix, content) as write_rows:
        for result in results:
            write_rows(result.values, result.labels)
            totals = totals.merge(result.totals)
    return totals


def write_outputs(
    content: OutputContent, executor: Executor, destination: Destination, staging: Staging
) -> RowTotals:
    totals = RowTotals()
    with closing(iter_results(content, executor, Position())) as stream:
        for index, target in enumerate(destination.files):
            file_content, results = _select_file(content, stream, destination, index)
            with staging.open_path(target) as path:
                totals = totals.merge(write_file(path, destination.suffix, file_content, results))
    return totals


def write_resumably(
    content: OutputContent, executor: Executor, destination: Destination, staging: Staging, journal: Journal
) -> RowTotals:
    """The same files, from the journal's position."""
    with closing(iter_results(content, executor, journal.position)) as stream:
        for index in range(journal.finished_count, len(destination.files)):
            file_content, results = _select_file(content, stream, destination, index)
            results = journal.replay_and_record(results, is_single_shard=len(file_content.source.shards) == 1)
            with wrap_write_errors(journal.checkpoint.directory):
                write_file(journal.get_output_path(index), destination.suffix, file_content, results)
            journal.finish_file()
    for index, target in enumerate(destination.files):
        with staging.open_path(target) as path:
            journal.link_output(index, path)
    return journal.totals


def _select_file(
    content: OutputContent, stream: Iterator[Result], destination: Destination, index: int
) -> tuple[OutputContent, Iterator[Result]]:
    """The content of the output file `index`, and its results, which are next in `stream`."""
    if len(destination.files) == 1:
        return content, stream
    content = content.select_shard(index)
    return content, _take_shard(stream) if content.source.n_rows != 0 else iter(())


def _take_shard(stream: Iterator[Result]) -> Iterator[Result]:
    for result in stream:
        yield result
        if result.ends_shard:
            return
