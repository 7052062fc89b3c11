"""What the summary reports about the written rows, accumulated a block at a time."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpupca.backends import Backend, is_sparse
from gpupca.backends.dtypes import FLOAT64
from gpupca.model import Model
from gpupca.sources import Chunk


class RowTotals(NamedTuple):
    """Sums of squares are about the model's mean, in units of PC1's variance. NaN means not measured."""

    row_count: int = 0
    total_squares: float = 0.0
    kept_squares: float = 0.0  # of the scores
    extreme_score: float = 0.0  # the largest magnitude of a whitened PC1 score
    extreme_location: str = ""  # of its row

    def merge(self, other: RowTotals) -> RowTotals:
        extreme = max(self, other, key=lambda totals: totals.extreme_score)
        return extreme._replace(
            row_count=self.row_count + other.row_count,
            total_squares=self.total_squares + other.total_squares,
            kept_squares=self.kept_squares + other.kept_squares,
        )

    @property
    def kept_fraction(self) -> float | None:
        is_known = 0 < self.total_squares < math.inf and math.isfinite(self.kept_squares)
        return min(self.kept_squares / self.total_squares, 1.0) if is_known else None


def measure_scores(model: Model, scores: np.ndarray, chunk: Chunk, total_squares: float) -> RowTotals:
    """`scores` are those of `chunk` before `normalize_scores`, with NaN in dropped rows."""
    unit = model.stretch[0] or 1.0
    factors = (model.stretch if model.whiten_scores else np.ones(model.n_components)) / unit
    magnitudes = np.nan_to_num(np.abs(scores[:, 0]))
    row, kept_squares = int(magnitudes.argmax()), math.nan
    if not math.isnan(total_squares):
        kept = scores[~np.isnan(scores[:, 0])] if model.missing == "drop" else scores
        kept_squares = float(np.einsum("ij,ij->j", kept, kept, dtype=FLOAT64) @ factors**2)
    extreme_score = float(magnitudes[row] * factors[0])
    # Locating a row of a text file rereads the file, so only a row with half of PC1's variance is located.
    is_large = 2 * extreme_score * extreme_score > model.n_samples - 1
    location = chunk.locate(row) if chunk.locate and is_large else ""
    return RowTotals(len(scores), total_squares, kept_squares, extreme_score, location)


def compute_total_squares(model: Model, chunk: Chunk, backend: Backend, precision: np.dtype) -> float:
    """Of the preprocessed `chunk`, as the model centres, scales and weights it."""
    stays_sparse = is_sparse(chunk.data) and model.missing != "mean"
    precision, gain = (
        FLOAT64 if is_sparse(chunk.data) else precision,
        model.feature_gain / (model.stretch[0] or 1),
    )
    far = np.abs(model.shift + model.offset) > 2 * model.deviation if stays_sparse else True
    centring, bias = model.make_centring(precision, gain=gain, far=far)
    constant = np.zeros(model.n_features) if bias is None else bias  # what each centred row lacks
    if stays_sparse:
        centring, constant = replace(centring, offset=None), constant - centring.offset
    totals = backend.compute_scatter(chunk.data, centring, None, precision, diagonal=True)
    sums, squares = backend.to_host(totals.sums), backend.to_host(totals.products)
    return float(squares.sum() + 2 * constant @ sums + float(totals.count) * constant @ constant)
