"""The commands that describe a model, some data or the installation."""

from __future__ import annotations

from argparse import Namespace

from gpupca.batch.output_validation import check_outputs, list_input_files
from gpupca.batch.saved_inputs import find_archives, load_archive, merge_statistics
from gpupca.batch.staging import stage_outputs
from gpupca.cli.arguments import (
    load_fitted_model,
    make_report_file,
    open_inputs,
    open_model_inputs,
)
from gpupca.cli.artifacts import stage_report
from gpupca.cli.console import Console
from gpupca.cli.summary import Summary
from gpupca.model import Model
from gpupca.sources.files.paths import make_file


def run_info(args: Namespace, console: Console) -> None:
    summary = Summary()
    if archives := find_archives(args.inputs):
        saved = load_archive(archives[0]) if len(archives) == 1 else merge_statistics(archives)
        if isinstance(saved, Model):
            summary.add_line("kind", "model", kind="model").add_model(saved).add_plan(saved.plan)
        else:
            summary.add_line("kind", "statistics", kind="statistics").add_statistics(saved)
    else:
        source = open_inputs(args)
        console.print_notices(*source.notes)
        summary.add_line("kind", "data", kind="data").add_source(source)
    summary.print_to(console)


def run_report(args: Namespace, console: Console) -> None:
    model = load_fitted_model(args)
    source = open_model_inputs(args, model) if args.inputs else None
    target = make_report_file(args, args.output, source)
    outputs = [target] if target else []
    check_outputs(outputs, [make_file(args.fitted), *(list_input_files(source) if source else ())])
    console.print_notices(*(source.notes if source else ()))
    if target and not args.dry_run:
        with stage_outputs(outputs, console.print_notices) as staging:
            stage_report(args, staging, target, model, source)
    Summary().add_model(model).add_outputs([], outputs, dry_run=args.dry_run).print_to(console)


def run_doctor(args: Namespace, console: Console) -> int:
    from gpupca.doctor import diagnose_installation, format_diagnosis

    findings = diagnose_installation()
    console.print_result(findings, format_diagnosis(findings))
    return 0 if findings["ok"] else 1
