"""Files as a source. Each format has a module that opens a `Shard`, and `FileSource` concatenates shards."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gpupca.errors import InputError
from gpupca.sources.files.discovery import find_files
from gpupca.sources.files.opening import OpenRequest
from gpupca.sources.files.shard import OpenOptions, Shard
from gpupca.sources.files.source import FileChunk, FileSource
from gpupca.util.limits import get_default_budget
from gpupca.util.sizes import parse_bytes

__all__ = ["FileChunk", "FileSource", "Shard", "open_files"]

PathLike = str | os.PathLike[str]


def open_files(
    paths: PathLike | Sequence[PathLike],
    *,
    features: str = "columns",
    names: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    header: bool | None = None,
    key: str | None = None,
    fitted_key: str | None = None,
    memory: int | str | None = None,
    n_feature_axes: int | None = None,
    mask: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    na_values: Sequence[str] | None = None,
    fitted_options: Mapping[str, Any] | None = None,
    fitted_feature_count: int | None = None,
) -> FileSource:
    """Open a path, glob, directory or fsspec URL, or a list of them, as one matrix.

    `columns` and `exclude` select the features, by name or, where a file has no names, by index from 0. Other
    columns become labels. `key` names the sheet, dataset, layer or vector column. `n_feature_axes` is the number
    of trailing axes that index features. `mask` names the column of AnnData's `var` that marks the features to
    fit, or is "none". `header`, `sep`, `decimal`, `encoding`, `skip_rows` and `na_values` describe a text table.
    `memory` is the budget for data that must be loaded whole.

    The other arguments describe a fitted model. `names` are its features, matched by name where the file has
    names. `fitted_options` are its `input_options`, the defaults for the arguments above. `fitted_key` replaces
    X as the default matrix of AnnData. `fitted_feature_count` is the length of vectors that are all null.
    """
    if features not in ("columns", "rows"):
        raise InputError(f'features={features!r} is not a layout; use "columns" or "rows".')
    if mask is not None and not isinstance(mask, str):
        raise InputError('The mask of open_files must be a column name or "none"; pass an array to fit.')
    budget = None if memory is None else parse_bytes(memory)
    base_options = OpenOptions(
        budget=budget or get_default_budget(),
        transposed=features == "rows",
        names=None if names is None else tuple(_to_strings(names) or ()),
        fitted_key=fitted_key,
        fitted_feature_count=fitted_feature_count,
        n_feature_axes=n_feature_axes,
        mask=mask,
    )
    arguments = {
        "columns": _to_strings(columns),
        "exclude": _to_strings(exclude),
        "header": None if header is None else bool(header),
        "key": None if key is None else str(key),
        "sep": sep,
        "decimal": decimal,
        "encoding": encoding,
        "skip_rows": skip_rows,
        "na_values": _to_strings(na_values),
    }
    explicit_options = {name: value for name, value in arguments.items() if value is not None}
    files, notes = find_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    request = OpenRequest(base_options, explicit_options, fitted_options or {})
    return FileSource(request, *request.open_shards(files), notes, budget)


def _to_strings(values: Any) -> list[str] | None:
    if values is None:
        return None
    return [str(values)] if isinstance(values, str | int | float) else list(map(str, values))
