"""The summary that ends a command, as JSON fields and as text."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

from gpupca.batch.content import get_analysed_names
from gpupca.batch.row_totals import RowTotals
from gpupca.cli.console import Console
from gpupca.model import Model, Plan
from gpupca.sources.base import format_names
from gpupca.sources.description import InputDescription
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File
from gpupca.stats.statistics import Statistics

# In every JSON summary; null where a command cannot know them.
_COMMON_FIELDS = (
    "n_samples",
    "n_features",
    "n_components",
    "feature_names",
    "explained_variance",
    "explained_variance_ratio",
    "device",
    "solver",
)
_MAX_NAMES = 20


class Summary:
    """A later line or field replaces an earlier one of the same name."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = dict.fromkeys(_COMMON_FIELDS)
        self._lines: dict[str, str] = {}
        self._table = ""

    def add_line(self, title: str, text: str, **fields: Any) -> Self:
        self._lines[title] = text
        self.fields |= fields
        return self

    def add_source(self, source: FileSource) -> Self:
        paths = [shard.path for shard in source.shards]
        fields = {
            "notes": source.notes,
            "label_names": source.label_names,
            "sparse": source.density is not None,
        }
        self.add_line("input", _format_paths(paths), inputs=paths, **fields)
        if source.array_names:
            self.add_line("array", format_names(source.array_names), array_names=source.array_names)
        count = source.n_features if source.feature_mask is None else int(source.feature_mask.sum())
        self.fields["n_features"] = count
        self.add_input_size(source)._add_features(count, source.feature_names and get_analysed_names(source))
        if any(shard.is_anndata for shard in source.shards):
            self.add_line("mask", "none")
        self._add_description(source)
        if samples := [name for each in source.shards for name in each.sample_names or ()]:
            self.add_line("samples", format_names(samples, _MAX_NAMES), sample_names=samples)
        if source.label_names:
            self.add_line("labels", format_names(source.label_names, _MAX_NAMES))
        return self

    def add_input_size(self, source: FileSource) -> Self:
        self._add_shape(source.expected_rows, self.fields["n_features"], None, source.dtype.name)
        if source.n_rows is None:
            self.add_line("data", f"about {self._lines['data']}", n_samples_estimated=True)
        return self

    def add_row_totals(self, totals: RowTotals) -> Self:
        self._add_shape(totals.row_count, self.fields["n_features"], None, self.fields["dtype"])
        self.fields["variance_kept"] = fraction = totals.kept_fraction
        return (
            self
            if fraction is None
            else self.add_line("kept", f"{fraction:.1%} of the variance of these rows")
        )

    def add_statistics(self, stats: Statistics) -> Self:
        self._add_shape(stats.n_samples, stats.n_features, stats.dropped, stats.dtype.name)
        self.fields |= {"missing": stats.missing, "form": "scatter" if stats.factor is None else "factor"}
        return self._add_features(stats.n_features, stats.feature_names)._add_description(stats)

    def add_device(self, name: str, reason: str) -> Self:
        return self.add_line("device", f"{name} ({reason})", device=name)

    def add_plan(self, plan: Plan) -> Self:
        for line in str(plan).splitlines()[1:]:
            title, _, text = line.partition("  ")
            self.add_line(title, text.strip())
        self.fields |= {"device": plan.device, "solver": plan.solver, "plan": asdict(plan)}
        return self

    def add_model(self, model: Model) -> Self:
        self._add_shape(model.n_samples, model.n_features, model.n_dropped, model.plan.dtype)
        self._add_features(model.n_features, model.feature_names)._add_description(model)
        flags = {
            "whiten": model.whiten_scores,
            "normalize_scores": model.normalize_scores,
            "feature_weighted": model.feature_weight is not None,
        }
        texts = ("whitened", "each row scaled to norm 1", "of weighted features")
        self.fields |= flags
        if any(flags.values()):
            self.add_line("scores", ", ".join(itertools.compress(texts, flags.values())))
        self._table = repr(model)
        self.fields |= {
            "n_components": model.n_components,
            "explained_variance": model.explained_variance.tolist(),
            "explained_variance_ratio": model.explained_variance_ratio.tolist(),
            "error_estimate": model.error_estimate.tolist(),
            "missing": model.missing,
            "device": model.plan.device,
            "solver": model.plan.solver,
        }
        return self

    def add_outputs(self, row_files: Sequence[File], other_files: Sequence[File], *, dry_run: bool) -> Self:
        row_paths, other_paths = [file.path for file in row_files], [file.path for file in other_files]
        text = ", ".join(filter(None, [_format_paths(row_paths), *other_paths])) or "nothing"
        title = "would write" if dry_run else "wrote"
        return self.add_line(title, text, outputs=row_paths + other_paths, dry_run=dry_run)

    def print_to(self, console: Console) -> None:
        console.print_result(self.fields, str(self))

    def __str__(self) -> str:
        lines = "\n".join(f"{title:<12} {text}" for title, text in self._lines.items())
        return f"{lines}\n\n{self._table}".rstrip()

    def _add_description(self, origin: InputDescription | FileSource) -> Self:
        options, mask = dict(origin.input_options or {}), origin.feature_mask
        self.fields |= {
            "preprocess": origin.preprocess,
            "mask": origin.mask_name,
            "feature_shape": origin.feature_shape,
            "input_options": options,
        }
        if origin.preprocess:
            self.add_line("preprocess", origin.preprocess)
        if mask is not None:
            column = f"var[{origin.mask_name!r}], " if origin.mask_name else ""
            self.add_line("mask", f"{column}{mask.sum():,} of {len(mask):,} features")
        if origin.feature_shape:
            self.add_line("sample shape", " x ".join(map(str, origin.feature_shape)))
        if options and not isinstance(origin, FileSource):
            self.add_line(
                "read with", ", ".join(f"{name}={reprlib.repr(value)}" for name, value in options.items())
            )
        return self

    def _add_features(self, count: int, names: Sequence[str] | None) -> Self:
        text = format_names(names, _MAX_NAMES) if names else f"{count:,} unnamed features"
        return self.add_line("analysed", text, n_features=count, feature_names=names)

    def _add_shape(self, row_count: float, feature_count: int, dropped_count: int | None, dtype: str) -> Self:
        text = f"{row_count:,.15g} rows x {feature_count:,} features, {dtype}"
        text += f"; dropped {dropped_count:,} row(s) with missing values" if dropped_count else ""
        self.fields.pop("n_samples_estimated", None)
        return self.add_line("data", text, n_samples=row_count, n_dropped=dropped_count, dtype=dtype)


def _format_paths(paths: Sequence[str]) -> str:
    return ", ".join(paths) if len(paths) < 3 else f"{len(paths):,} files, {paths[0]} to {paths[-1]}"
