"""The distances of rows along a model's components (Hotelling's T²) and from them (reconstruction error)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpupca.backends import CPU, Array, Backend, get_array_backend, is_sparse
from gpupca.backends.centring import Centrer
from gpupca.backends.dtypes import FLOAT64
from gpupca.diagnostics.components import choose_distance_components, get_rank
from gpupca.errors import InputError
from gpupca.execution import Executor
from gpupca.model import Model
from gpupca.sources import Chunk, Source
from gpupca.stats.inspection import check_finite
from gpupca.stats.numerics import choose_units

CONFIDENCE = 0.99
T2, ERROR, WHITE = 0, 1, slice(2, 4)  # the columns of a `DistanceCalculator`'s result
_CANCELLATION_THRESHOLD = 1e-6  # a difference of squares this far below its terms has only ten digits left
_BYTES_PER_ROW = 128  # what a pass allocates for each row of a chunk
_MAX_CHUNK_ROWS = 1 << 18


class DistanceCalculator:
    """Computes distances for the first `k` components, in float64 and in a unit where squares are finite."""

    def __init__(self, model: Model, source: Source, executor: Executor, k: int | None) -> None:
        """`source` is preprocessed. Call this within the scope of the executor's backend."""
        rank = get_rank(model)
        self.k = choose_distance_components(model) if k is None else k
        if not 1 <= self.k <= rank:
            raise InputError(
                f"k={self.k} must be between 1 and the {rank} component(s) with variance in the model."
            )
        self.model, self.source, self.executor = model, source, executor
        self.unit = float(choose_units(model.stretch[0], safe=1e30))
        self._gain = model.feature_gain / self.unit
        far = source.density is None or np.abs(model.shift + model.offset) > 2 * model.deviation
        self.centring, self.bias = model.make_centring(FLOAT64, gain=self._gain, far=far)
        assert self.centring.offset is not None
        # `shift_rows(rows) - origin` are the analysed rows.
        self.origin = self.centring.offset if self.bias is None else self.centring.offset - self.bias
        backend, count = executor.backend, min(max(self.k, 2), rank)
        self._stretch = model.stretch[:count] / self.unit
        basis = backend.asarray(model.components[:count]).T
        if source.density is not None:  # SciPy would copy it for each product
            basis = backend.xp.ascontiguousarray(basis)
        self._operands = basis, backend.asarray(self._stretch), backend.asarray(self.origin)
        self._max_dense_cells = min(1 << 20, executor.budget // 512)

    def iter_measures(self, label: str) -> Iterator[tuple[Chunk, np.ndarray]]:
        """One pass: each chunk and its (rows, 4) host array of T², the error and two whitened scores."""
        max_rows = min(_MAX_CHUNK_ROWS, self.executor.budget // (8 * _BYTES_PER_ROW))
        for long_chunk in self.executor.iter_chunks(self.source, label):
            for chunk in long_chunk.split_rows(max_rows):
                measures = self._measure_chunk(chunk)
                yield chunk, get_array_backend(measures).to_host(measures)

    def _measure_chunk(self, chunk: Chunk) -> Array:
        """Rows that `missing="drop"` leaves out are NaN."""
        backend, k = self.executor.backend, self.k
        xp, (basis, stretch, origin) = backend.xp, self._operands
        bias = origin @ basis

        def fill_blocks(pairs: Iterator[tuple[Array, Array]]) -> Array:
            centrer, checksum = Centrer(backend, self.centring, FLOAT64), 0.0
            for block, out in pairs:
                rows, weights = centrer.shift_block(block)
                scores = rows @ basis - bias
                white = scores / stretch
                squared_errors = self._compute_squared_errors(rows, scores[:, :k])
                out[...] = 0
                out[:, T2] = backend.sum_row_squares(white[:, :k])
                out[:, ERROR] = xp.sqrt(squared_errors) * self.unit
                out[:, 2 : 2 + min(len(stretch), 2)] = white[:, :2]
                checksum += out.max()
                if weights is not None:
                    xp.copyto(out, np.nan, where=(weights == 0)[:, None])
            return checksum

        block_rows = min(
            backend.choose_block_rows(chunk.data, FLOAT64, dense=False), max(1, self._max_dense_cells // k)
        )
        out, checksums = backend.map_rows(chunk.data, block_rows, 4, FLOAT64, fill_blocks)
        if not np.isfinite(float(sum(checksums))):
            check_finite(chunk, self.centring.missing)
            raise InputError("A row's distance from the model overflows float64; check the data's units.")
        return out

    def shift_rows(self, rows: Array) -> Array:
        """Host rows in the analysed space, plus `origin`, so that sparse rows stay sparse."""
        return Centrer(CPU, self.centring, FLOAT64).shift_block(rows)[0]

    def scale_rows(self, rows: Array) -> Array:
        """Host rows in the analysed units, not centred."""
        scaling, _ = self.model.make_centring(FLOAT64, gain=self._gain, far=False)
        return Centrer(CPU, scaling, FLOAT64).shift_block(rows)[0]

    def find_top_contributor(self, row: np.ndarray, measure: int) -> int:
        """The feature that adds most to the `measure` (`T2` or `ERROR`) of one dense (1, d) host row."""
        analysed, components = self.shift_rows(row)[0] - self.origin, self.model.components[: self.k]
        scores = components @ analysed
        if measure == T2:
            return int((analysed * (scores / self._stretch[: self.k] ** 2 @ components)).argmax())
        return int(np.abs(analysed - scores @ components).argmax())

    def _compute_squared_errors(self, rows: Array, scores: Array) -> Array:
        """(rows,) the squared distances between shifted `rows` and their reconstructions from `scores`."""
        backend, (basis, _, origin) = self.executor.backend, self._operands
        if not is_sparse(rows):
            residuals = scores @ basis[:, : self.k].T
            residuals += origin
            residuals -= rows
            return backend.sum_row_squares(residuals)
        # Subtract squared norms, so that rows stay sparse. Rows where that cancels are recomputed densely.
        terms = sum_row_squares(rows, backend) + (origin * origin).sum()
        squares = terms - 2 * (rows @ origin) - backend.sum_row_squares(scores)
        cancelled = backend.xp.flatnonzero(squares < _CANCELLATION_THRESHOLD * terms)
        step = max(1, self._max_dense_cells // len(origin))
        for start in range(0, len(cancelled), step):
            indices = cancelled[start : start + step]
            squares[indices] = self._compute_squared_errors(
                backend.densify_block(rows[indices]), scores[indices]
            )
        return squares


def sum_row_squares(rows: Array, backend: Backend = CPU) -> Array:
    """`Backend.sum_row_squares`, for sparse `rows` too."""
    if is_sparse(rows):
        return backend.replace_values(rows, rows.data * rows.data) @ backend.xp.ones(rows.shape[1])
    return backend.sum_row_squares(rows)


@contextmanager
def open_calculator(
    model: Model, data: Any, k: int | None, device: str | None, memory: int | str | None, progress: bool
) -> Iterator[DistanceCalculator]:
    """A calculator for `data`, which is read and preprocessed as for `model.transform`."""
    source = model.preprocess_input(model.open_input(data, memory))
    executor = model.create_executor(source, device, memory, progress)
    with executor.backend.open_scope():
        yield DistanceCalculator(model, source, executor, k)


def row_distances(
    model: Model,
    X: Any,
    k: int | None = None,
    *,
    device: str | None = None,
    memory: int | str | None = None,
    progress: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """(n,) host arrays: each row's Hotelling T² on `k` components, and its distance from its reconstruction.

    The distance is in the analysed units, so its square is the Q statistic. Rows that `missing="drop"` leaves
    out are NaN. By default `k` is all the model's components, or fewer if those would leave no error. Several
    sample axes are kept.
    """
    with open_calculator(model, X, k, device, memory, progress) as calculator:
        distances = np.concatenate(
            [part[:, [T2, ERROR]] for _, part in calculator.iter_measures("distances")]
        )
    shape = calculator.source.sample_shape or (-1,)
    return distances[:, 0].reshape(shape), distances[:, 1].reshape(shape)


def are_fitted_rows(model: Model, k: int, row_count: int, t2_sum: float) -> bool:
    """Whether the rows are those that the model was fitted on, whose T² values sum to k (n - 1)."""
    return row_count == model.n_samples and abs(t2_sum / (k * (row_count - 1)) - 1) < 1e-4


def compute_t2_limit(model: Model, k: int, fitted: bool) -> float:
    """The T² that 1% of Gaussian rows exceed.

    A `fitted` row influenced the model, so its T² is bounded and has a beta distribution. A new row's has an
    F distribution. Both tend to chi-squared for many rows.
    """
    from scipy.special import betaincinv, fdtri

    n, mean_terms = model.n_samples, int(model.center)
    degrees_of_freedom = n - mean_terms - k
    if fitted:
        leverage = (
            betaincinv(k / 2, degrees_of_freedom / 2, CONFIDENCE) if degrees_of_freedom > 0 else 1 + 1e-9
        )
        return float(leverage * (n - 1) * (1 - mean_terms / n))
    degrees_of_freedom = max(degrees_of_freedom, 0) + 1
    quantile = fdtri(k, degrees_of_freedom, CONFIDENCE)
    return float(quantile * k / degrees_of_freedom * (n - 1) * (1 + mean_terms / n))


def compute_error_limit(errors: np.ndarray) -> float:
    """The reconstruction error that about 1% of rows exceed, estimated robustly from a sample of `errors`.

    The cube root of a sum of squares is nearly Gaussian (Wilson and Hilferty). The median and the median
    absolute deviation fit that Gaussian, and outliers do not move them.
    """
    from scipy.special import ndtri

    roots = errors ** (2 / 3)
    median = np.median(roots)
    deviation = np.median(np.abs(roots - median)) / ndtri(0.75)
    return float((median + deviation * ndtri(CONFIDENCE)) ** 1.5)
