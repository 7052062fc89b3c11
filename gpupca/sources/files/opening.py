"""Opens files as shards, with a fitted model's options as the defaults for the caller's."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpupca.errors import InputError
from gpupca.sources.files.columns import Selection, resolve_columns
from gpupca.sources.files.partitions import add_partition_labels
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, Shard, wrap_read_errors

TEXT_OPTIONS = ("sep", "decimal", "encoding", "skip_rows", "na_values")
_TEXT_FORMATS = ("text", "xlsx")
_KEYLESS_NAMED_FORMATS = ("text", "parquet", "ipc", "mtx")  # they have names only where no `key` is used
_ROW_ORDERED_FORMATS = ("text", "xlsx", "parquet", "ipc", "fvecs")  # they are loaded whole to be transposed


@dataclass(frozen=True)
class OpenRequest:
    base_options: OpenOptions  # the arguments that are not among `Source.input_options`
    explicit_options: Mapping[str, Any]
    fitted_options: Mapping[str, Any]

    @property
    def inherited_options(self) -> dict[str, Any]:
        """The model's options that the caller has not overridden."""
        overridden = {*self.explicit_options, *(["exclude"] if "columns" in self.explicit_options else [])}
        return {name: value for name, value in self.fitted_options.items() if name not in overridden}

    @property
    def input_options(self) -> dict[str, Any]:
        return self.inherited_options | dict(self.explicit_options)

    def open_shards(self, files: Sequence[File]) -> tuple[Selection, OpenOptions]:
        """The shards with their columns selected, and the options by which they were selected."""
        unused = [name for name in TEXT_OPTIONS if name in self.explicit_options]
        if unused and not any(file.format in _TEXT_FORMATS for file in files):
            raise InputError(f"{unused[0]} describes a text table, and {files[0]} is not one; leave it out.")
        try:
            return self._open_shards(files)
        except InputError as error:
            has_text = any(file.format in _TEXT_FORMATS for file in files)
            applied = [
                f"{name}={value!r:.80}"
                for name, value in self.inherited_options.items()
                if has_text or name not in (*TEXT_OPTIONS, "header")
            ]
            if not applied:
                raise
            raise InputError(
                f"{error} The model was fitted with {', '.join(applied)}, which applies to this input too. To "
                "override an option, give it on the command line or to open_files; an empty key, columns or "
                "exclude resets it."
            ) from error.__cause__

    def _open_shards(self, files: Sequence[File]) -> tuple[Selection, OpenOptions]:
        options, inherited = self._merge_options(), self.inherited_options
        shards = []
        for file in files:
            # A model with feature names is matched by name, so its key need not apply, but names are required.
            omit_key = bool(options.names and inherited.get("key")) and file.format in _KEYLESS_NAMED_FORMATS
            shard = _open_shard(file, replace(options, key=None) if omit_key else options)
            skips_rows = options.names and inherited.get("skip_rows") and file.format in _TEXT_FORMATS
            if (omit_key or skips_rows) and shard.names is None and shard.n_rows != 0:
                raise InputError(f"{file} has no column names to match with the model's features.")
            shards.append(shard)
        if options.names and all(shard.names or shard.n_rows == 0 for shard in shards):
            options = replace(
                options, columns=None, exclude=() if "exclude" in inherited else options.exclude
            )
        shards = _open_null_vector_shards(shards, options)
        add_partition_labels(shards)
        return resolve_columns(shards, options), options

    def _merge_options(self) -> OpenOptions:
        values: dict[str, Any] = {}
        for name, value in self.input_options.items():
            is_reset = (
                name in ("key", "columns", "exclude") and name in self.fitted_options and not any(value)
            )
            if name == "features":
                values["transposed"] = True
            elif not is_reset:
                values[name] = tuple(value) if isinstance(value, list) else value
        return replace(self.base_options, **values)


def _open_shard(file: File, options: OpenOptions) -> Shard:
    with wrap_read_errors(file):
        reader = importlib.import_module(f"{__package__}.{file.format}")
        if options.transposed and file.format in _ROW_ORDERED_FORMATS:
            from gpupca.sources.files.transposed import TransposedTable

            return TransposedTable(
                reader.open_shard(file, replace(options, names=None, columns=None)), options
            )
        return reader.open_shard(file, options)


def _open_null_vector_shards(shards: list[Shard], options: OpenOptions) -> list[Shard]:
    """A file whose vectors are all null does not tell their length, and may not even type them as lists."""
    reference = next((shard for shard in shards if shard.key and shard.width), None)
    if reference is None:
        if empty := next((shard for shard in shards if shard.key and shard.n_rows), None):
            raise InputError(
                f"{empty.path} has only null or empty vectors in {empty.key!r}; check the input."
            )
        return shards
    options = replace(options, key=reference.key, fitted_feature_count=reference.width)
    return [
        _open_shard(shard.file, options) if reference.key in shard.null_columns else shard for shard in shards
    ]
