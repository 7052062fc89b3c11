"""From parsed arguments to the library's options, sources and files."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpupca.batch.content import OutputLayout, OutputOptions, get_first_shard
from gpupca.batch.destination import Destination, find_destination
from gpupca.batch.saved_inputs import load_model
from gpupca.batch.storage import wrap_write_errors
from gpupca.batch.transaction import check_inputs_complete
from gpupca.batch.writers import TABLE_MODULES
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.options import Options
from gpupca.sources.base import format_names
from gpupca.sources.files import FileSource, open_files
from gpupca.sources.files.paths import File, make_file
from gpupca.util.limits import resolve_budget

# The arguments that go to `open_files` under their own names.
READ_OPTIONS = (
    *("columns", "exclude", "header", "key", "mask", "n_feature_axes"),
    *("sep", "decimal", "encoding", "skip_rows", "na_values"),
)


class Artifacts(NamedTuple):
    """The outputs of a fit apart from its rows, in the order in which they appear."""

    loadings: File | None
    report: File | None
    model: File | None

    @property
    def files(self) -> list[File]:
        return [file for file in self if file]


class RowOutput(NamedTuple):
    source: FileSource  # with only the labels to write
    destination: Destination | None  # None for a dry run without `-o`
    options: OutputOptions
    notices: list[str]


def make_options(args: Namespace, feature_names: Sequence[str] | None = None) -> Options:
    """`feature_names` are those that a table of weights is matched with."""
    weights = None
    if args.feature_weight:
        from gpupca.cli.feature_weights import read_feature_weights

        weights = read_feature_weights(make_file(args.feature_weight), feature_names)
    return Options(
        n_components=args.components,
        center=args.center,
        scale=args.scale,
        missing=args.missing or "error",
        features=args.features or "columns",
        device=args.device,
        solver=args.solver,
        memory=args.memory,
        progress=not args.quiet,
        whiten=bool(args.whiten),
        normalize_scores=bool(args.normalize_scores),
        preprocess=args.preprocess,
        feature_weight=weights,
    )


def list_option_files(args: Namespace) -> list[File]:
    """The files that a command reads apart from its data."""
    return [make_file(path) for path in (args.feature_weight, getattr(args, "fitted", None)) if path]


def open_inputs(args: Namespace) -> FileSource:
    """A `--color` column of a table is a label, unless `--columns` names it."""
    source = _open_files(args, features=args.features or "columns")
    shard = get_first_shard(source)
    is_gene = shard.is_anndata or shard.transposed  # colouring by a gene leaves the analysis as it is
    if args.color in (source.feature_names or ()) and not args.columns and not is_gene:
        return _open_files(args, features="columns", exclude=[*(args.exclude or ()), args.color])
    return source


def open_model_inputs(args: Namespace, model: Model) -> FileSource:
    """The model's options are the defaults."""
    expected_count = model.n_features if model.feature_mask is None else len(model.feature_mask)
    stored = model.get_open_options() | {"fitted_feature_count": expected_count}
    source = _open_files(
        args,
        **{name: value for name, value in stored.items() if getattr(args, name, None) is None}
        | {"features": model.features},
    )
    is_matched_by_name = source.feature_names and model.feature_names
    if source.n_features != expected_count and not is_matched_by_name:
        raise InputError(
            f"{source.shards[0].path} has {source.n_features} features, and the model {args.fitted} has "
            f"{expected_count}; give the data it was fitted for, or choose features with --columns."
        )
    model.preprocess_input(source)  # raises if the names or the feature axes differ
    return source


def _open_files(args: Namespace, **overrides: Any) -> FileSource:
    check_inputs_complete(map(make_file, args.inputs))
    keywords = {name: getattr(args, name) for name in (*READ_OPTIONS, "memory")}
    return open_files(args.inputs, **keywords | overrides)


def load_fitted_model(args: Namespace) -> Model:
    """The saved model, with the options that the command overrides."""
    check_inputs_complete([make_file(args.fitted)])
    model = load_model(make_file(args.fitted))
    if args.components is not None:
        if not 1 <= args.components <= model.n_components:
            raise InputError(
                f"-k {args.components} must be between 1 and the model's {model.n_components} components; "
                "fit again for more."
            )
        model = model.truncate_components(args.components)
    overrides = {
        "features": args.features,
        "missing": args.missing,
        "whiten_scores": args.whiten,
        "normalize_scores": args.normalize_scores,
    }
    return replace(model, **{name: value for name, value in overrides.items() if value is not None})


def find_row_output(args: Namespace, source: FileSource, method: str, n_components: int) -> RowOutput:
    """Raises now, not after the fit, if the rows cannot be written. `n_components` is a lower bound."""
    label_names = _select_labels(args.keep_columns, source)
    options = OutputOptions(method, args.dtype, args.vector_column, trims_obs=args.keep_columns is not None)
    if not args.output:  # a dry run
        return RowOutput(source.select_labels(label_names), None, options, [])
    with wrap_write_errors(make_file(args.output)):
        destination = find_destination(args.output, source, label_names, args.format and f".{args.format}")
        other_files = destination.describe_other_files()
    if args.vector_column and destination.suffix != ".parquet":
        raise InputError(f"--vector-column is for Parquet, and {destination} is {destination.suffix}.")
    if args.scheduler and len(destination.files) < len(source.shards):
        raise InputError(
            f"On a cluster each shard gets its own output, and {destination} is one file; give -o a directory/."
        )
    label_names = tuple(name for name in label_names if name not in destination.partition_keys)
    source = source if label_names == source.label_names else source.select_labels(label_names)
    layout = OutputLayout(source, options, resolve_budget(args.memory), n_components)
    notices = destination.check_layout(layout) + other_files
    destination.check_disk_space(layout)
    return RowOutput(source, destination, options, notices)


def _select_labels(requested: Sequence[str] | None, source: FileSource) -> tuple[str, ...]:
    """An empty name selects the unnamed column, or none if there is no such column."""
    if requested is None:
        return source.label_names
    if unknown := [name for name in requested if name and name not in source.label_names]:
        is_feature = unknown[0] in (source.feature_names or ())
        hint = "it is analysed, unless you pass it to --exclude" if is_feature else "the input has none"
        if source.label_names and not is_feature:
            hint = f"choose among {format_names(source.label_names, 20)}"
        raise InputError(f"--keep-columns: {unknown[0]!r} is not a label column; {hint}.")
    return tuple(name for name in dict.fromkeys(requested) if name in source.label_names)


def find_artifacts(args: Namespace, model_path: str | None, report_source: FileSource | None) -> Artifacts:
    return Artifacts(
        make_output_file(args.loadings, "loadings", *TABLE_MODULES),
        make_report_file(args, args.report, report_source),
        make_output_file(model_path, "a model", ".npz"),
    )


def make_output_file(path: str | None, subject: str, *suffixes: str) -> File | None:
    """Requiring a suffix keeps a mistyped command from replacing a data file."""
    if path and not make_file(path).name.lower().endswith(suffixes):
        raise InputError(f"Cannot write {subject} to {path}; end the name in {' or '.join(suffixes)}.")
    return make_file(path) if path else None


def make_report_file(args: Namespace, path: str | None, source: FileSource | None) -> File | None:
    """Raises now, not after the fit, if the report cannot be made."""
    for name in ("color", "metric"):
        if getattr(args, name) is not None and not (path and source):
            raise InputError(f"--{name} applies to rows, so it needs a report, data and no --scheduler.")
    if path:
        from gpupca.diagnostics.labels import LabelCollector
        from gpupca.report import check_libraries

        check_libraries()
        if source:
            LabelCollector(source, {}, args.color)
    return make_output_file(path, "a report", ".html", ".htm")
