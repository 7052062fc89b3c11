"""The commands and their options."""

from __future__ import annotations

import argparse
import csv
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from gpupca import __version__
from gpupca.util.urls import redact_secrets

_INPUTS_HELP = "files, directories, quoted globs or URLs"
_EPILOG = """examples:
  gpupca demo
  gpupca reduce table.csv -k 2 --scale -o scores.csv --loadings loadings.csv --report report.html
  gpupca reduce counts.h5ad -k 50 --preprocess lognorm -o reduced.h5ad
  gpupca reduce 'shards/*.parquet' -k 256 -o out/ --memory 4GB --checkpoint ck/

inputs: .npy, CSV, TSV, text, .xlsx, Parquet, Arrow, safetensors, .fvecs, HDF5, netCDF-4, Zarr, .h5ad, 10x,
  Matrix Market
Run `gpupca COMMAND --help` for a command's options."""


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gpupca: error: {redact_secrets(message)}; see `{self.prog} --help`.\n")


def _parse_components(text: str) -> int | float | str:
    if text.lower() == "mle":
        return "mle"
    if text.isdecimal() and int(text):
        return int(text)
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = 0
    if not 0 < fraction < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count from 1, a variance fraction such as 0.95, or mle"
        )
    return fraction


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def _check_size_unit(text: str) -> str:
    """Reject a unitless `text` in (0, 1e6); `parse_bytes` validates other values."""
    if text.replace(".", "", 1).isdecimal() and 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} has no unit, as in {text}MB or {text}GB")
    return text


def _parse_list(text: str) -> list[str]:
    """One line of CSV, so that quotes protect a comma."""
    try:
        return [name.strip() for name in next(csv.reader([text or '""'], skipinitialspace=True))]
    except csv.Error:
        raise argparse.ArgumentTypeError("separate the values by commas, on one line") from None


def _parse_names(text: str) -> list[str]:
    """A list, or `@FILE` with one name per line."""
    if not text.startswith("@"):
        return _parse_list(text)
    try:
        with open(text[1:], encoding="utf-8-sig") as file:
            names = [name for line in file if (name := line.strip())]
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{text[1:]} is not UTF-8 text") from None
    except OSError as error:
        hint = f"""for a column of that name, write '"{text}"'"""
        raise argparse.ArgumentTypeError(f"cannot read {text[1:]} ({error.strerror}); {hint}") from None
    if not names:
        raise argparse.ArgumentTypeError(f"{text[1:]} holds no names")
    return names


def _parse_separator(text: str) -> str:
    return "\t" if text in ("tab", "\\t") else text


class _Option(NamedTuple):
    flags: str
    commands: str  # those that take it
    help: str
    keywords: dict[str, Any]  # of `add_argument`


def _make_option(flags: str, commands: str, help: str, **keywords: Any) -> _Option:
    return _Option(flags, commands, help, keywords)


_FITTING = "reduce fit denoise"
_WRITING = "reduce transform denoise"
_BATCH = f"{_FITTING} transform accumulate"
_RUNNING = f"{_BATCH} report"
_READING = f"{_RUNNING} info"
_REPORTING = f"{_FITTING} report"
_NAMES: dict[str, Any] = {"type": _parse_names, "action": "extend", "metavar": "A,B"}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_FLAG: dict[str, Any] = {"action": "store_true", "default": False}

# By the heading in a command's help.
_OPTIONS = {
    "analysis": [
        _make_option(
            "-k --components",
            _FITTING,
            "a count, a variance fraction such as 0.95, or mle (default: all)",
            type=_parse_components,
            metavar="K",
        ),
        _make_option(
            "-k --components",
            "transform",
            "use the model's first K components",
            type=_parse_count,
            metavar="K",
        ),
        _make_option("--scale", _FITTING, "divide each feature by its standard deviation", **_FLAG),
        _make_option(
            "--no-center",
            _FITTING,
            "do not subtract the mean",
            dest="center",
            action="store_false",
            default=True,
        ),
        _make_option(
            "--missing",
            _RUNNING,
            "reject missing values, fill them with the mean, or drop their rows",
            choices=("error", "mean", "drop"),
        ),
        _make_option(
            "--preprocess",
            f"{_FITTING} accumulate",
            "l2: each row to norm 1; lognorm: each row to a sum of 10,000, then log1p",
            choices=("l2", "log1p", "lognorm"),
        ),
        _make_option(
            "--feature-weight",
            _FITTING,
            "a file with a weight for each feature, such as its area",
            metavar="FILE",
        ),
        _make_option(
            "--whiten",
            "reduce fit transform",
            "give each score a variance of 1; a model stores this",
            **_SWITCH,
        ),
        _make_option(
            "--normalize-scores",
            "reduce fit transform",
            "give each row of scores a norm of 1; a model stores this",
            **_SWITCH,
        ),
        _make_option(
            "--solver",
            _FITTING,
            "(default: auto)",
            choices=("auto", "covariance", "gram", "krylov"),
            default="auto",
        ),
    ],
    "writing": [
        _make_option(
            "--format",
            _WRITING,
            "of a directory's files (default: the input's, or the nearest)",
            choices=("npy", "csv", "tsv", "csv.gz", "tsv.gz", "parquet", "h5ad"),
        ),
        _make_option(
            "--dtype",
            _WRITING,
            "of the values (default: float32 for float32 or narrower floats, else float64)",
            choices=("float16", "float32", "float64"),
        ),
        _make_option("--keep-columns", _WRITING, "write only these label columns", **_NAMES),
        _make_option(
            "--vector-column",
            _WRITING,
            "write Parquet with one list column (default: scores are the columns PC1, PC2, ...)",
            metavar="NAME",
        ),
        _make_option("--model", "reduce denoise", "also save the model", metavar="M.npz"),
        _make_option(
            "--loadings",
            _FITTING,
            "also write a .csv, .tsv or .parquet table with a row for each feature",
            metavar="FILE",
        ),
        _make_option("--report", _FITTING, "also write a report", metavar="R.html"),
        _make_option(
            "--color",
            _REPORTING,
            "colour the report's points by this column; it is not analysed unless --columns names it",
            metavar="COLUMN",
        ),
        _make_option(
            "--metric",
            _REPORTING,
            "of the report's neighbour recall (default: cosine with --normalize-scores, else euclidean)",
            choices=("euclidean", "cosine", "inner-product"),
        ),
        _make_option("--plot", "demo", "draw the geometry to a .png, .svg or .pdf file", metavar="FILE"),
    ],
    "reading": [
        _make_option(
            "--columns",
            _READING,
            "analyse only these: names, positions from 0, or @FILE with one per line",
            **_NAMES,
        ),
        _make_option("--exclude", _READING, "do not analyse these", **_NAMES),
        _make_option("--key", _READING, "the sheet, dataset, layer or vector column", metavar="NAME"),
        _make_option(
            "--mask",
            f"{_FITTING} accumulate info",
            "the column of AnnData's var that selects genes, or none (default: highly_variable)",
            metavar="NAME",
        ),
        _make_option(
            "--features", _READING, "where the features are (default: columns)", choices=("columns", "rows")
        ),
        _make_option(
            "--n-feature-axes",
            _READING,
            "for 3 or more axes: how many trailing ones are features",
            type=_parse_count,
            metavar="N",
        ),
        _make_option("--header", _READING, "whether a table's first row holds names", **_SWITCH),
        _make_option(
            "--sep",
            _READING,
            "the separator of a text file's fields, such as ';' or tab",
            type=_parse_separator,
            metavar="CHAR",
        ),
        _make_option(
            "--decimal", _READING, "the decimal mark of a text file", choices=(".", ","), metavar="CHAR"
        ),
        _make_option(
            "--encoding",
            _READING,
            "of a text file, such as latin-1 or utf-16 (default: utf-8)",
            metavar="NAME",
        ),
        _make_option(
            "--skip-rows", _READING, "the number of lines above a table", type=_parse_count, metavar="N"
        ),
        _make_option(
            "--na-values",
            _READING,
            "further values that mean missing, such as 9,-999",
            type=_parse_list,
            action="extend",
            metavar="A,B",
        ),
    ],
    "running": [
        _make_option(
            "--device",
            f"{_RUNNING} demo",
            "auto, cpu, cuda or cuda:N (default: GPUPCA_DEVICE, or auto)",
            metavar="NAME",
        ),
        _make_option(
            "--memory",
            _RUNNING,
            "a budget such as 4GB (default: half of the machine's or container's)",
            type=_check_size_unit,
            metavar="SIZE",
        ),
        _make_option("--checkpoint", _BATCH, "save progress here, and resume from it", metavar="DIR"),
        _make_option("--scheduler", _BATCH, "read, compute and write on a Dask cluster", metavar="ADDRESS"),
        _make_option("--dry-run", _RUNNING, "print the plan and write nothing", **_FLAG),
        _make_option("--json", f"{_READING} doctor demo", "print the summary as one JSON object", **_FLAG),
        _make_option("-q --quiet", f"{_READING} doctor demo", "print only errors and --json", **_FLAG),
    ],
}


class _Command(NamedTuple):
    module: str  # holds the function `run_<command>`
    help: str
    inputs: str | None = None  # the help of that argument, if the command has it
    output: tuple[str, str] | None = None  # the placeholder and help of -o


_ROWS_OUTPUT = ("OUT", "a .npy, .csv, .tsv, .parquet or .h5ad file, or a directory/ for one file per shard")
_DATA_OR_STATISTICS = f"{_INPUTS_HELP}; or saved statistics, which are merged"
_COMMANDS = {
    "reduce": _Command("job_commands", "fit, and write the scores", _INPUTS_HELP, _ROWS_OUTPUT),
    "fit": _Command("job_commands", "fit, and save the model", _DATA_OR_STATISTICS, ("M.npz", "the model")),
    "transform": _Command(
        "job_commands", "write the scores of data under a saved model", _INPUTS_HELP, _ROWS_OUTPUT
    ),
    "denoise": _Command(
        "job_commands", "fit, and write the data with only the kept components", _INPUTS_HELP, _ROWS_OUTPUT
    ),
    "accumulate": _Command(
        "job_commands", "save statistics that fit can merge", _DATA_OR_STATISTICS, ("S.npz", "the statistics")
    ),
    "report": _Command(
        "info_commands",
        "write an HTML report of a saved model",
        "data to show with the model",
        ("R.html", "the report"),
    ),
    "info": _Command("info_commands", "describe a model, statistics or data", "a model, statistics or data"),
    "doctor": _Command("info_commands", "check the installation and each device"),
    "demo": _Command("demo", "reduce a real data set, and recover a known rotation and stretch"),
}


def _add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    """Options that the command lacks get their defaults, so that shared code can read every option."""
    command = _COMMANDS[name]
    if name in ("transform", "report"):
        parser.add_argument("fitted", metavar="M.npz", help="a saved model, whose options are the defaults")
    if command.inputs:
        parser.add_argument(
            "inputs", nargs="*" if name == "report" else "+", metavar="INPUT", help=command.inputs
        )
    if command.output:
        parser.add_argument("-o", "--output", metavar=command.output[0], help=command.output[1])
    for heading, options in _OPTIONS.items():
        group = parser.add_argument_group(heading)
        for flags, commands, help_text, keywords in options:
            attribute = keywords.get("dest", flags.split("--")[1].replace("-", "_"))
            parser.set_defaults(**{attribute: keywords.get("default")})
            if name in commands.split():
                group.add_argument(*flags.split(), help=help_text, **keywords)
    parser.set_defaults(handler=(command.module, f"run_{name}"))


def _format_description(command: _Command) -> str:
    return f"{command.help[0].upper()}{command.help[1:]}."


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    if not argv or argv[0] not in _COMMANDS:
        _exit_without_command(argv)
    name, arguments = argv[0], list(argv[1:])
    parser = _ArgumentParser(prog=f"gpupca {name}", description=_format_description(_COMMANDS[name]))
    _add_arguments(parser, name)
    for index in reversed(range(len(arguments) - 1)):  # argparse would take `-999,NA` for an option
        if arguments[index] == "--na-values":
            arguments[index : index + 2] = ["=".join(arguments[index : index + 2])]
    args, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        matches = [each for options in _OPTIONS.values() for each in options if flag in each.flags.split()]
        owners = [other for other in _COMMANDS if any(other in each.commands.split() for each in matches)]
        parser.error(f"{name} has no option {flag}" + (f" (it is for {', '.join(owners)})" if owners else ""))
    if "output" in args and not args.output and not args.dry_run:
        parser.error("name the output with -o")
    return args


def _exit_without_command(argv: Sequence[str]) -> NoReturn:
    """Print the help, the version or a usage error."""
    parser = _ArgumentParser(
        prog="gpupca",
        description="Fast, exact principal component analysis on the CPU or a GPU.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gpupca {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.help)
    if argv:
        parser.parse_args(argv)
    parser.print_help(sys.stderr)
    parser.exit(2)
