"""One pass over data of any length, which keeps a seeded random sample of its rows and its outliers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends import CPU, Array, get_array_backend
from gpupca.diagnostics.components import VarianceProfile, get_variance_profile
from gpupca.diagnostics.distances import (
    ERROR,
    T2,
    WHITE,
    DistanceCalculator,
    are_fitted_rows,
    compute_error_limit,
    compute_t2_limit,
    open_calculator,
)
from gpupca.diagnostics.labels import (
    Label,
    LabelCollector,
    find_group_column,
    find_name_column,
    split_label_columns,
)
from gpupca.diagnostics.neighbours import (
    MIN_RECALL_ROWS,
    NeighbourRecall,
    compute_neighbour_recall,
    resolve_metric,
)
from gpupca.diagnostics.residual_spectrum import plan_residual_spectrum
from gpupca.errors import InputError
from gpupca.model import Model
from gpupca.sources import Chunk, Source
from gpupca.sources.chunk import stack_rows

_SAMPLE_ROWS, _OUTLIER_ROWS = 3000, 10
_MAX_RECALL_ROWS, _MAX_RECALL_BYTES = 2000, 256 << 20


@dataclass(frozen=True)
class MeasuredRows:
    """Selected rows of the input, with their distances and labels."""

    index: np.ndarray  # (s,) row indices in the input, from 0
    t2: np.ndarray  # (s,)
    error: np.ndarray  # (s,) distance from the reconstruction, in the analysed units
    white: np.ndarray  # (s, 2) the first two whitened scores; the second is 0 if the rank is 1
    labels: dict[str, list[Label]]
    top_contributors: tuple[int, ...]  # the feature that adds most to an outlier's distance; -1 in the sample


@dataclass(frozen=True, eq=False)
class Survey:
    """The result of `survey`. The functions of `gpupca.plot` accept it instead of data."""

    model: Model
    k: int  # the number of components used for T² and the error
    n_rows: int  # read, including dropped rows
    n_dropped: int
    sample_shape: tuple[int, ...] | None  # the input's sample axes, if it has several
    is_fitted_data: bool
    limits: tuple[float, float]  # the T² and the error that about 1% of Gaussian rows exceed
    profile: VarianceProfile  # the model's components and, with `tail`, the others
    sample: MeasuredRows  # in random order
    t2_outliers: MeasuredRows  # largest first
    error_outliers: MeasuredRows
    color_column: str | None
    name_column: str | None
    metric: str
    recall_row_count: int  # the size of the sample behind `recall`
    _compute_recall: Callable[[], NeighbourRecall]

    @functools.cached_property
    def recall(self) -> NeighbourRecall | None:
        """Neighbour recall under `metric`, computed on first use. None for fewer than 20 rows."""
        with CPU.open_scope():
            return self._compute_recall() if self.recall_row_count >= MIN_RECALL_ROWS else None


class _RowRecord(NamedTuple):
    row_index: int
    measures: np.ndarray
    labels: dict[str, Label]
    top_contributor: int = -1


class _Reservoir[T]:
    """The `size` items with the smallest keys so far, in order. Ties go to the earlier; NaN is skipped."""

    def __init__(self, size: int) -> None:
        self.size, self.keys = size, np.empty(0)
        self.items: list[T] = []

    def add_candidates(self, keys: np.ndarray, fetch_items: Callable[[np.ndarray], list[T]]) -> None:
        """`fetch_items` takes indices into `keys`, and is called only for the candidates that are kept."""
        indices = np.flatnonzero(keys < (self.keys[-1] if len(self.keys) == self.size else np.inf))
        if not len(indices):
            return
        old_count, keys = len(self.keys), np.r_[self.keys, keys[indices]]
        order = np.argsort(keys, kind="stable")[: self.size]
        new_items = iter(fetch_items(indices[order[order >= old_count] - old_count]))
        self.keys, self.items = (
            keys[order],
            [self.items[i] if i < old_count else next(new_items) for i in order],
        )


class _RowSampler:
    """Keeps the distances and labels of the outliers and of a random sample, and a smaller sample's values."""

    def __init__(self, calculator: DistanceCalculator, labels: LabelCollector) -> None:
        self.calculator, self.labels, self.random = calculator, labels, np.random.default_rng(0)
        self.records = _Reservoir[_RowRecord](_SAMPLE_ROWS)
        self.values = _Reservoir[Array](_choose_recall_rows(calculator.source, calculator.executor.budget))
        self.outliers = {measure: _Reservoir[_RowRecord](_OUTLIER_ROWS) for measure in (T2, ERROR)}
        self.n_rows, self.n_dropped, self.t2_sum = 0, 0, 0.0

    def add_chunk(self, chunk: Chunk, measures: np.ndarray) -> None:
        backend = get_array_backend(chunk.data)

        def fetch_records(indices: np.ndarray) -> list[_RowRecord]:
            pairs = zip(indices.tolist(), self.labels.take_from_chunk(chunk, indices), strict=True)
            return [_RowRecord(chunk.start + i, measures[i].copy(), labels) for i, labels in pairs]

        def fetch_values(indices: np.ndarray) -> list[Array]:
            rows = backend.to_host(chunk.data[backend.asarray(indices)])
            return [rows[i : i + 1].copy() for i in range(len(indices))]

        def fetch_outliers(measure: int, indices: np.ndarray) -> list[_RowRecord]:
            rows = (backend.take_rows(chunk.data, indices[i : i + 1]) for i in range(len(indices)))
            return [
                record._replace(top_contributor=self.calculator.find_top_contributor(row, measure))
                for record, row in zip(fetch_records(indices), rows, strict=True)
            ]

        dropped = np.isnan(measures[:, T2])
        keys = np.where(dropped, np.nan, self.random.random(len(measures)))
        self.records.add_candidates(keys, fetch_records)
        self.values.add_candidates(keys, fetch_values)
        for measure, reservoir in self.outliers.items():
            reservoir.add_candidates(-measures[:, measure], functools.partial(fetch_outliers, measure))
        self.n_rows += len(measures)
        self.n_dropped += int(dropped.sum())
        self.t2_sum += np.nansum(measures[:, T2])

    def build_rows(self, records: list[_RowRecord]) -> MeasuredRows:
        indices = [record.row_index for record in records]
        measures = np.array([record.measures for record in records])
        labels = self.labels.build_columns(indices, [record.labels for record in records])
        t2, error, white = measures[:, T2], measures[:, ERROR], measures[:, WHITE]
        top_contributors = tuple(record.top_contributor for record in records)
        return MeasuredRows(np.array(indices), t2, error, white, labels, top_contributors)


def survey(
    model: Model,
    X: Any,
    *,
    k: int | None = None,
    color: Any = None,
    metric: str | None = None,
    tail: bool = False,
    device: str | None = None,
    memory: int | str | None = None,
    progress: bool = False,
) -> Survey:
    """Read `X` once, in bounded memory. The result does not depend on the chunk sizes.

    k: the number of components for T² and the reconstruction error; the default is that of `row_distances`.
    color: a column's name, or one value per row. By default, a label with few values if there is one.
    metric: of the neighbour recall: "euclidean", "cosine" or "inner-product". By default "cosine" if the model
        normalises its scores, else "euclidean".
    tail: also compute the variances that the model did not keep, if it keeps under 99% and was fitted on `X`.
    """
    metric = resolve_metric(model, metric)
    X, label_columns = split_label_columns(model, X)
    with open_calculator(model, X, k, device, memory, progress) as calculator:
        labels = LabelCollector(calculator.source, label_columns, color)
        sampler = _RowSampler(calculator, labels)
        residual = plan_residual_spectrum(calculator, sampler.values.size) if tail else None
        for chunk, measures in calculator.iter_measures("report"):
            sampler.add_chunk(chunk, measures)
            if residual:
                residual.add_chunk(chunk)
        n_rows, n_dropped = sampler.n_rows, sampler.n_dropped
        labels.check_row_count(n_rows)
        if n_dropped == n_rows:
            raise InputError(f"All {n_rows} rows have missing values, which this model drops; fill them in.")
        sample, values = sampler.build_rows(sampler.records.items), stack_rows(sampler.values.items)
        sampler.values.items.clear()
        fitted = are_fitted_rows(model, calculator.k, n_rows - n_dropped, sampler.t2_sum)
        return Survey(
            model=model,
            k=calculator.k,
            n_rows=n_rows,
            n_dropped=n_dropped,
            sample_shape=calculator.source.sample_shape,
            is_fitted_data=fitted,
            limits=(compute_t2_limit(model, calculator.k, fitted), compute_error_limit(sample.error)),
            profile=residual.compute_profile(values) if residual and fitted else get_variance_profile(model),
            sample=sample,
            t2_outliers=sampler.build_rows(sampler.outliers[T2].items),
            error_outliers=sampler.build_rows(sampler.outliers[ERROR].items),
            color_column=find_group_column(sample.labels) if color is None else labels.color_column,
            name_column=find_name_column(sample.labels),
            metric=metric,
            recall_row_count=values.shape[0],
            _compute_recall=functools.partial(compute_neighbour_recall, calculator, values, metric),
        )


def _choose_recall_rows(source: Source, budget: int) -> int:
    row_bytes = 8 * source.n_features * (1 if source.density is None else 2 * source.density)
    return int(np.clip(min(_MAX_RECALL_BYTES, budget // 8) // max(row_bytes, 1), 1, _MAX_RECALL_ROWS))
