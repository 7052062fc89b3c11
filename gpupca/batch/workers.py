"""The writing phase on a Dask cluster: workers write into a scratch directory, and the client commits the files."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import closing

from gpupca.batch.content import OutputContent, OutputOptions
from gpupca.batch.destination import Destination
from gpupca.batch.output import write_file
from gpupca.batch.position import Position
from gpupca.batch.results import Result, iter_results
from gpupca.batch.row_totals import RowTotals
from gpupca.batch.staging import SENTINEL_NAME, Staging
from gpupca.batch.storage import create_file, remove_file, wrap_write_errors
from gpupca.errors import InputError
from gpupca.execution import Executor
from gpupca.execution.cluster import ClusterExecutor
from gpupca.model import Model
from gpupca.sources.cluster import ClusterFiles
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File


def write_on_workers(
    content: OutputContent,
    executor: ClusterExecutor,
    destination: Destination,
    staging: Staging,
    cluster: ClusterFiles,
) -> RowTotals:
    directory = staging.create_scratch_directory(destination.directory or destination.files[0].get_parent())
    task = functools.partial(_write_shard, content.model, content.options, destination.suffix, directory)
    totals = functools.reduce(RowTotals.merge, executor.map_shards(cluster, task))
    for index, target in enumerate(destination.files):
        staging.adopt_file(target, directory.join_path(str(index)))
    return totals


def _write_shard(
    model: Model,
    options: OutputOptions,
    suffix: str,
    directory: File,
    shard: FileSource,
    index: int,
    executor: Executor,
) -> RowTotals:
    """A task may run twice, even concurrently, so its file appears atomically. It may also outlive its job."""
    content, file = (
        OutputContent(shard, options, executor.budget, model.n_components, model),
        directory.join_path(str(index)),
    )

    def check_job_running() -> None:
        directory.discard_listings()
        if not directory.join_path(SENTINEL_NAME).exists():
            remove_file(file)
            raise InputError(
                f"A worker does not see this machine's {File(directory.get_parent().address)}; write to storage "
                "that all share at the same path, or to a URL."
            )

    def stop_with_job(results: Iterator[Result]) -> Iterator[Result]:
        for result in results:
            if result.position and not directory.remote:
                check_job_running()
            yield result

    with wrap_write_errors(directory.get_parent()):
        check_job_running()
        with create_file(file) as path, closing(iter_results(content, executor, Position())) as results:
            totals = write_file(path, suffix, content, stop_with_job(results))
        check_job_running()
    return totals
