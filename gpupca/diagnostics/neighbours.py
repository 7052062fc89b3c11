"""Neighbour recall: the fraction of each row's nearest neighbours that a search of the scores also finds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpupca.backends import Array, is_sparse
from gpupca.diagnostics.components import get_rank
from gpupca.diagnostics.distances import DistanceCalculator, sum_row_squares
from gpupca.model import Model
from gpupca.options import make_choice_validator

_validate_metric = make_choice_validator("euclidean", "cosine", "inner-product")
NEIGHBOUR_COUNT = 10
MIN_RECALL_ROWS = 2 * NEIGHBOUR_COUNT  # with fewer, most rows are neighbours by chance
_QUERY_BLOCK_ROWS = 64
_TIE_TOLERANCE = 1e-13  # relative to the terms of a dissimilarity


class NeighbourRecall(NamedTuple):
    """Recall@10 within a sample, against an exact search of the rows before centring."""

    by_count: dict[int, float]  # of the model's output, by the number of components
    after_centring: float | None  # of the centred rows, with no reduction; None if centring has no effect


def resolve_metric(model: Model, metric: str | None) -> str:
    if metric is None:
        return "cosine" if model.normalize_scores else "euclidean"
    return _validate_metric("metric", metric)


def compute_inner_products(queries: Array, rows: Array, origin: np.ndarray | None) -> np.ndarray:
    """Dense `(queries - origin) @ (rows - origin)ᵀ`, with no dense copy of sparse operands."""
    products = rows @ queries.T
    products = (products.toarray(order="F") if is_sparse(products) else products).T
    if origin is not None:
        products -= (queries @ origin)[:, None]
        products -= rows @ origin - origin @ origin
    return products


def _iter_dissimilarities(
    rows: Array, metric: str, origin: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block of q queries: (q, s) values that are smallest for the nearest of `rows - origin`, and
    (q, 1) bounds on their rounding error. A row is never its own neighbour."""
    squares = sum_row_squares(rows)
    if origin is not None:
        squares = (squares - 2 * (rows @ origin) + origin @ origin).clip(0)
    norms = np.sqrt(squares)
    # The query's own norm does not change its ranking, so it is left out of each formula.
    factors = -np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0) if metric == "cosine" else -1
    for start in range(0, len(squares), _QUERY_BLOCK_ROWS):
        span = slice(start, start + _QUERY_BLOCK_ROWS)
        values = np.ascontiguousarray(compute_inner_products(rows[span], rows, origin))
        values *= factors
        if metric == "euclidean":
            values += squares / 2
        np.fill_diagonal(values[:, span], np.inf)
        yield values, _TIE_TOLERANCE * (norms if metric == "cosine" else squares)[span, None]


def _find_true_neighbours(rows: Array, metric: str) -> list[np.ndarray]:
    """For each block of queries, the (q, s) mask of their 10 nearest rows and of any that tie with the 10th."""
    masks = []
    for values, tolerance in _iter_dissimilarities(rows, metric):
        cutoff = np.partition(values, NEIGHBOUR_COUNT - 1, axis=1)[:, [NEIGHBOUR_COUNT - 1]]
        masks.append(values <= cutoff + _TIE_TOLERANCE * np.abs(cutoff) + tolerance)
    return masks


def _measure_recall(
    masks: list[np.ndarray], rows: Array, metric: str, origin: np.ndarray | None = None
) -> float:
    hits = 0
    for mask, (values, _) in zip(masks, _iter_dissimilarities(rows, metric, origin), strict=True):
        nearest = np.argpartition(values, NEIGHBOUR_COUNT - 1, axis=1)[:, :NEIGHBOUR_COUNT]
        hits += int(np.take_along_axis(mask, nearest, axis=1).sum())
    return hits / (NEIGHBOUR_COUNT * rows.shape[0])


def _list_component_counts(rank: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... and `rank`: the usual dimensions of a vector index."""
    powers = [1 << exponent for exponent in range(rank.bit_length())]
    return sorted({rank, *powers, *(3 * power // 2 for power in powers if 24 <= 3 * power // 2 < rank)})


def compute_neighbour_recall(calculator: DistanceCalculator, rows: Array, metric: str) -> NeighbourRecall:
    """The recall among (s, d) preprocessed host `rows`, each of which is a query against the others."""
    model = calculator.model
    # Euclidean neighbours do not depend on the origin, and shifted rows keep more digits.
    convert_rows = calculator.shift_rows if metric == "euclidean" else calculator.scale_rows
    masks = _find_true_neighbours(convert_rows(rows), metric)
    shifted, rank = calculator.shift_rows(rows), get_rank(model)
    basis = model.rotation[:, :rank]
    scores = shifted @ basis - calculator.origin @ basis
    if model.whiten_scores:
        scores /= model.stretch[:rank] / calculator.unit
    score_metric = "cosine" if model.normalize_scores else metric  # all three rank unit vectors alike
    by_count = {k: _measure_recall(masks, scores[:, :k], score_metric) for k in _list_component_counts(rank)}
    if metric == "euclidean" or not model.center:
        return NeighbourRecall(by_count, None)
    return NeighbourRecall(by_count, _measure_recall(masks, shifted, metric, calculator.origin))
