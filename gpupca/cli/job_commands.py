"""The commands that go from file to file."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from gpupca.batch.content import get_analysed_names
from gpupca.batch.destination import Destination
from gpupca.batch.job import BatchJob, open_job
from gpupca.batch.output_validation import check_outputs, list_input_files
from gpupca.batch.row_totals import RowTotals
from gpupca.batch.saved_inputs import find_archives, merge_statistics
from gpupca.batch.staging import stage_outputs
from gpupca.cli.arguments import (
    READ_OPTIONS,
    find_artifacts,
    find_row_output,
    list_option_files,
    load_fitted_model,
    make_options,
    make_output_file,
    open_inputs,
    open_model_inputs,
)
from gpupca.cli.artifacts import stage_artifacts
from gpupca.cli.console import Console
from gpupca.cli.notices import describe_dominance
from gpupca.cli.summary import Summary
from gpupca.errors import InputError
from gpupca.fitting import fit_statistics
from gpupca.model import Model
from gpupca.options import Options
from gpupca.planning import plan_statistics_fit
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File, make_file
from gpupca.validation import check_component_count


def run_reduce(args: Namespace, console: Console) -> None:
    _fit_data(args, console, args.model, "transform")


def run_denoise(args: Namespace, console: Console) -> None:
    _fit_data(args, console, args.model, "denoise")


def run_fit(args: Namespace, console: Console) -> None:
    if archives := find_archives(args.inputs):
        _fit_statistics(args, console, archives)
    else:
        _fit_data(args, console, args.output, None)


def _fit_data(args: Namespace, console: Console, model_path: str | None, method: str | None) -> None:
    """Fit, and write the result of the model's `method` for each row, unless that is None."""
    source = open_inputs(args)
    feature_names = get_analysed_names(source)
    options = make_options(args, source.feature_names and feature_names)
    rows, destination = None, None
    if method:
        most = min(
            check_component_count(options.n_components, source.n_rows, len(feature_names)),
            source.expected_rows,
        )
        rows = find_row_output(args, source, method, most if args.components is None else options.count or 1)
        destination = rows.destination
    summary = Summary().add_source(rows.source if rows else source)
    artifacts = find_artifacts(args, model_path, None if args.scheduler else source)
    check_outputs(
        [*_get_files(destination), *artifacts.files], [*list_input_files(source), *list_option_files(args)]
    )
    with _open_job(args, rows.source if rows else source, options, destination) as job:
        summary.add_plan(job.make_fit_plan()).fields["n_components"] = options.count
        _print_notices(args, console, source, rows.notices if rows else [])
        if args.dry_run:
            return _print_summary(args, console, summary, destination, artifacts.files)
        with job.open_outputs(
            destination, artifacts.files, args.checkpoint, console.print_notices
        ) as staging:
            start_time = time.perf_counter()
            model, totals = job.fit(), RowTotals()
            fit_seconds = time.perf_counter() - start_time
            if destination or artifacts.loadings:
                _require_components(model)
            if rows and destination:
                totals = job.write_rows(model, rows.options, destination, staging)
            stage_artifacts(args, staging, artifacts, model, source, fit_seconds)
    if destination and model.n_dropped:
        console.print_notices(f"{model.n_dropped:,} dropped row(s) are in {destination} as missing values.")
    console.print_notices(*describe_dominance(model, feature_names, totals))
    _print_summary(args, console, summary.add_model(model).add_plan(model.plan), destination, artifacts.files)


def _fit_statistics(args: Namespace, console: Console, archives: list[File]) -> None:
    artifacts = find_artifacts(args, args.output, None)
    _check_archive_job(args, archives, artifacts.files)
    stats = merge_statistics(archives)
    execution = plan_statistics_fit(stats, make_options(args, stats.feature_names))
    summary = Summary().add_statistics(stats).add_plan(execution.plan)
    if not args.dry_run:
        with stage_outputs(artifacts.files, console.print_notices) as staging:
            model = fit_statistics(stats, execution)
            stage_artifacts(args, staging, artifacts, model)
        console.print_notices(*describe_dominance(model, model.feature_names, RowTotals()))
        summary.add_model(model).add_plan(model.plan)
    _print_summary(args, console, summary, None, artifacts.files)


def run_transform(args: Namespace, console: Console) -> None:
    model = load_fitted_model(args)
    _require_components(model)
    source = open_model_inputs(args, model)
    if source.n_rows == 0:
        raise InputError(f"{source.shards[0].path} has no rows; check that it is the right file.")
    source, destination, output_options, notices = find_row_output(
        args, source, "transform", model.n_components
    )
    if model.feature_names and not source.feature_names:
        notices.append("The input has no column names, so its columns are taken in the model's order.")
    check_outputs(_get_files(destination), [*list_option_files(args), *list_input_files(source)])
    summary = Summary().add_line("model", str(make_file(args.fitted))).add_source(source).add_model(model)
    with _open_job(args, source, make_options(args), destination) as job:
        executor = job.create_executor(model)
        summary.add_device(executor.device_name, executor.device_reason).add_input_size(source)
        _print_notices(args, console, source, notices)
        if destination and not args.dry_run:
            output_options = replace(output_options, measures_variance=args.json or not args.quiet)
            with job.open_outputs(destination, [], args.checkpoint, console.print_notices) as staging:
                summary.add_row_totals(job.write_rows(model, output_options, destination, staging))
    _print_summary(args, console, summary, destination, [])


def run_accumulate(args: Namespace, console: Console) -> None:
    target = make_output_file(args.output, "statistics", ".npz")
    outputs, summary = [target] if target else [], Summary()
    if archives := find_archives(args.inputs):
        _check_archive_job(args, archives, outputs)
        stats = merge_statistics(archives)
        summary.add_statistics(stats)
        if target and not args.dry_run:
            with stage_outputs(outputs, console.print_notices) as staging, staging.open_path(target) as path:
                stats.save(path)
        return _print_summary(args, console, summary, None, outputs)
    source = open_inputs(args)
    check_outputs(outputs, list_input_files(source))
    with _open_job(args, source, make_options(args), None) as job:
        summary.add_source(source).add_plan(job.make_accumulation_plan())
        _print_notices(args, console, source, [])
        if target and not args.dry_run:
            with job.open_outputs(None, outputs, args.checkpoint, console.print_notices) as staging:
                stats = job.accumulate()
                with staging.open_path(target) as path:
                    stats.save(path)
            summary.add_statistics(stats)
    _print_summary(args, console, summary, None, outputs)


def _open_job(
    args: Namespace, source: FileSource, options: Options, destination: Destination | None
) -> AbstractContextManager[BatchJob]:
    """Labels are not decoded unless an output, a report or the log of a checkpoint holds them."""
    writes_labels = destination is not None and (destination.suffix != ".npy" or args.checkpoint)
    if source.label_names and not (writes_labels or args.report):
        source = source.select_labels(())
    return open_job(source, options, args.scheduler)


def _require_components(model: Model) -> None:
    if not model.n_components:
        raise InputError("The model has no components, so there is nothing to write; fit with a count as -k.")


def _get_files(destination: Destination | None) -> Sequence[File]:
    return destination.files if destination else ()


def _check_archive_job(args: Namespace, archives: Sequence[File], outputs: Sequence[File]) -> None:
    for name in (*READ_OPTIONS, "preprocess"):
        if getattr(args, name) is not None:
            option = name.replace("_", "-")
            raise InputError(f"--{option} cannot apply to saved statistics; give it to gpupca accumulate.")
    check_outputs(outputs, [*archives, *list_option_files(args)])


def _print_notices(args: Namespace, console: Console, source: FileSource, notices: Sequence[str]) -> None:
    console.print_notices(*source.notes, *notices)
    if args.scheduler and args.checkpoint:
        console.print_notices(
            "On a cluster the checkpoint keeps only a finished fit; Dask repeats a lost worker's tasks."
        )
    if args.scheduler and args.report:
        console.print_notices("On a cluster the report shows the model alone; gpupca report adds the rows.")


def _print_summary(
    args: Namespace, console: Console, summary: Summary, destination: Destination | None, others: list[File]
) -> None:
    summary.add_outputs(_get_files(destination), others, dry_run=args.dry_run).print_to(console)
