"""One job over some files: fit or accumulate, write, and commit all outputs at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from gpupca.batch.content import OutputContent, OutputOptions
from gpupca.batch.destination import Destination
from gpupca.batch.output import write_outputs, write_resumably
from gpupca.batch.row_totals import RowTotals
from gpupca.batch.staging import Staging, stage_outputs
from gpupca.execution import Executor
from gpupca.fitting import execute_accumulation, execute_plan, open_input
from gpupca.model import Model, Plan
from gpupca.options import Options
from gpupca.planning import ExecutionPlan, plan_accumulation, plan_fit
from gpupca.sources import Source
from gpupca.sources.description import describe_input
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File
from gpupca.stats.statistics import Statistics

if TYPE_CHECKING:  # checkpoints and clusters are imported only by the jobs that use them
    from gpupca.batch.checkpoint import Checkpoint
    from gpupca.batch.journal import Journal
    from gpupca.execution.cluster import ClusterExecutor
    from gpupca.sources.cluster import ClusterFiles


class BatchJob:
    """Call `fit`, `accumulate` and `write_rows` inside `open_outputs`. Planning does not need it."""

    def __init__(self, files: FileSource, options: Options, cluster: ClusterFiles | None = None) -> None:
        self._files, self._options, self._cluster = files, options, cluster
        self._checkpoint: Checkpoint | None = None
        self._journal: Journal | None = None

    def make_fit_plan(self) -> Plan:
        return plan_fit(self._open_source(), self._options).plan

    def make_accumulation_plan(self) -> Plan:
        return plan_accumulation(self._open_source(), self._options).plan

    def create_executor(self, model: Model) -> Executor:
        """For applying `model` to the files."""
        options = self._options
        return model.create_executor(
            self._cluster or self._files, options.device, options.memory, options.progress
        )

    @contextmanager
    def open_outputs(
        self,
        destination: Destination | None,
        other_files: Sequence[File],
        checkpoint_location: str | None,
        notify: Callable[[str], None],
    ) -> Iterator[Staging]:
        """`other_files` are the outputs apart from the rows, such as a model. The block must write them all."""
        row_files, directory = (destination.files, destination.directory) if destination else ((), None)
        with ExitStack() as stack:
            if checkpoint_location:
                from gpupca.batch.checkpoint import open_checkpoint

                self._checkpoint = stack.enter_context(
                    open_checkpoint(checkpoint_location, self._files, notify)
                )
            with stage_outputs([*row_files, *other_files], notify, directory) as staging:
                yield staging
            if self._journal:
                self._journal.discard()

    def fit(self) -> Model:
        source, options, checkpoint = self._open_source(), self._options, self._checkpoint
        mask = [] if source.feature_mask is None else [source.feature_mask]
        key = checkpoint.compute_key(*options.get_key_values(), *mask) if checkpoint else ""
        if checkpoint and (model := checkpoint.load_model(key)):
            return replace(model, **options.get_model_fields(), **describe_input(source))
        model = execute_plan(source, self._attach_checkpoint(plan_fit(source, options)))
        if checkpoint:
            checkpoint.save_model(key, model)
        return model

    def accumulate(self) -> Statistics:
        source = self._open_source()
        return execute_accumulation(source, self._attach_checkpoint(plan_accumulation(source, self._options)))

    def write_rows(
        self, model: Model, options: OutputOptions, destination: Destination, staging: Staging
    ) -> RowTotals:
        executor = self.create_executor(model)
        content = OutputContent(self._files, options, executor.budget, model.n_components, model)
        destination.check_layout(content)  # a variance fraction has only now become a count
        if self._cluster:
            from gpupca.batch.workers import write_on_workers

            return write_on_workers(
                content, cast("ClusterExecutor", executor), destination, staging, self._cluster
            )
        if self._checkpoint is None:
            return write_outputs(content, executor, destination, staging)
        from gpupca.batch.journal import Journal

        self._journal = Journal(self._checkpoint, content, destination)
        return write_resumably(content, executor, destination, staging, self._journal)

    def _open_source(self) -> Source:
        return open_input(self._cluster or self._files, self._options)

    def _attach_checkpoint(self, execution: ExecutionPlan) -> ExecutionPlan:
        if self._cluster or not self._checkpoint:
            return execution
        from gpupca.batch.resumable import CheckpointExecutor

        return replace(execution, executor=CheckpointExecutor(execution.executor, self._checkpoint))


@contextmanager
def open_job(files: FileSource, options: Options, scheduler_address: str | None) -> Iterator[BatchJob]:
    if scheduler_address is None:
        yield BatchJob(files, options)
        return
    from gpupca.sources.cluster import ClusterFiles, connect

    with connect(scheduler_address) as client:
        yield BatchJob(files, options, ClusterFiles(files, client))
