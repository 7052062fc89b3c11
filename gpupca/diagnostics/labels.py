"""Row labels: reading them from frames and chunks, and choosing those that name or colour the rows."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.backends import get_array_backend
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.sources import Chunk, Source
from gpupca.sources.annotated import is_anndata
from gpupca.sources.base import format_names
from gpupca.sources.files.columns import is_id_name
from gpupca.sources.frame_types import wrap_frame
from gpupca.sources.labels import matches_by_name

type Label = str | int | float | None
_MAX_LABEL_COLUMNS = 50  # besides the one that `color` names
_MAX_GROUP_COUNTS = (10, 50)  # for an automatic colour column: preferred, and at most


def convert_label(value: Any) -> Label:
    """A finite number, text, or None for any kind of missing value."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64):
        if isinstance(value, numbers.Integral):
            return int(value)
        return float(value) if math.isfinite(value) else None
    text = "" if value is None else str(value)
    return None if text in ("", "<NA>", "NaT") else text


def split_label_columns(model: Model, data: Any) -> tuple[Any, dict[str, Any]]:
    """`data` in a form that the model can open, and its in-memory label columns by name."""
    if is_anndata(data):
        return data, {"obs_names": data.obs_names, **getattr(data, "obs", {})}
    if hasattr(data, "__dask_graph__") or (frame := wrap_frame(data)) is None:
        return data, {}
    is_pandas, labels = hasattr(data, "iloc"), {}
    if model.features == "rows":
        return data, {"sample": frame.labels} if is_pandas else {}
    if is_pandas and type(data.index).__name__ != "RangeIndex":
        labels[str(data.index.name or "index")] = data.index
    if frame.is_series:
        return data, labels
    names, indices = list(map(str, frame.labels)), range(len(frame.labels))
    feature_names = model.get_open_options()["names"]
    if feature_names is not None and matches_by_name(names, feature_names):
        expected_names = set(feature_names)
        label_indices, must_remove = [i for i in indices if names[i] not in expected_names], False
    else:
        label_indices = [i for i, dtype in enumerate(frame.get_dtypes(indices)) if dtype is None]
        must_remove = not any(map(frame.holds_vectors, label_indices))
        if not must_remove:  # beside a column of vectors, numeric columns are labels too
            label_indices = [i for i in indices if not frame.holds_vectors(i)]
    labels |= {names[i]: data.iloc[:, i] if is_pandas else data[names[i]] for i in label_indices}
    if must_remove and label_indices:
        kept = sorted(set(indices) - set(label_indices))
        data = data.iloc[:, kept] if is_pandas else data.select([names[i] for i in kept])
    return data, labels


class LabelCollector:
    """Reads the labels of selected rows: from each chunk while it is in memory, and from in-memory columns."""

    def __init__(self, source: Source, columns: dict[str, Any], color: Any) -> None:
        chunk_names, feature_names = getattr(source.raw, "label_names", ()), source.feature_names or ()
        self.color_column, self._color_feature = color, None
        if color is not None and not isinstance(color, str):
            if not hasattr(color, "__len__") or len(getattr(color, "shape", (0,))) != 1:
                raise InputError("color must be the name of a column, or a sequence with one value per row.")
            self.color_column = str(getattr(color, "name", None) or "label")
            columns = columns | {self.color_column: color}
        elif color is not None and color not in columns and color not in chunk_names:
            if color not in feature_names:
                available = [*chunk_names, *columns, *feature_names]
                hint = f"use one of {format_names(available)}" if available else "it has no named columns"
                raise InputError(f"The input has no column {color!r} to colour by; {hint}.")
            self._color_feature = feature_names.index(color)
            if (
                source.raw is source
                and (mask := source.feature_mask) is not None
                and not mask[self._color_feature]
            ):
                raise InputError(
                    f"color={color!r} is a feature that the mask leaves out; use a fitted feature or a label."
                )
        self._columns = {name: columns[name] for name in self._limit_columns(list(columns))}
        self._chunk_names = self._limit_columns(chunk_names)
        self.check_row_count(source.n_rows)

    def _limit_columns(self, names: Sequence[str]) -> list[str]:
        return [name for i, name in enumerate(names) if i < _MAX_LABEL_COLUMNS or name == self.color_column]

    def check_row_count(self, row_count: int | None) -> None:
        column = self._columns.get(self.color_column)
        if column is not None and row_count not in (None, len(column)):
            raise InputError(f"color has {len(column)} values for {row_count} rows; give one value per row.")

    def take_from_chunk(self, chunk: Chunk, indices: np.ndarray) -> list[dict[str, Label]]:
        """The labels that `chunk` holds for each of its rows at `indices`."""
        columns = {name: _take_labels(chunk.labels[name], indices) for name in self._chunk_names}
        if self._color_feature is not None:
            column = chunk.data[:, self._color_feature : self._color_feature + 1]
            values = get_array_backend(column).take_rows(column, indices)[:, 0]
            columns[self.color_column] = list(map(convert_label, values))
        return [{name: values[i] for name, values in columns.items()} for i in range(len(indices))]

    def build_columns(
        self, indices: Sequence[int], chunk_labels: Sequence[dict[str, Label]]
    ) -> dict[str, list[Label]]:
        """All labels of the source's rows at `indices`, given the result of `take_from_chunk` for each."""
        columns = {name: [labels[name] for labels in chunk_labels] for name in chunk_labels[0]}
        return columns | {name: _take_labels(column, indices) for name, column in self._columns.items()}


def _take_labels(column: Any, indices: Any) -> list[Label]:
    if hasattr(column, "to_pylist"):
        from gpupca.sources.files.arrow import from_numpy

        column = column.take(from_numpy(np.asarray(indices, np.int64)))
        if str(column.type).startswith(("time", "duration")):  # Python's own types lack nanoseconds
            column = column.cast("string")
        return list(map(convert_label, column.to_pylist()))
    column = column.array if hasattr(column, "iloc") else column
    column = column.get() if hasattr(column, "__cuda_array_interface__") else column
    return [convert_label(column[int(index)]) for index in indices]


def count_distinct(values: list[Label]) -> int:
    return len(set(values) - {None})


def has_text(values: list[Label]) -> bool:
    return any(isinstance(value, str) for value in values)


def find_name_column(columns: dict[str, list[Label]]) -> str | None:
    """The first column of text or ids whose values are at least 90% distinct."""
    for name, values in columns.items():
        if (has_text(values) or is_id_name(name)) and count_distinct(values) >= 0.9 * len(values):
            return name
    return None


def find_group_column(columns: dict[str, list[Label]]) -> str | None:
    """The first column with 2 to 10 distinct values or, if there is none, the first with up to 50."""
    for max_count in _MAX_GROUP_COUNTS:
        for name, values in columns.items():
            if 2 <= count_distinct(values) <= min(max_count, len(values) // 2):
                return name
    return None
