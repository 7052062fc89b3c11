"""The NumPy backend: cache-sized blocks, partitioned among threads."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpupca.backends.base import FLOAT32, FLOAT64, SHORT_RUN, WORST_ROUNDING, Backend, Sums
from gpupca.backends.centring import Array, Blocks, Centring, is_sparse
from gpupca.backends.dtypes import EPS
from gpupca.backends.float16 import widen_float16
from gpupca.backends.threads import get_blas_names, get_thread_count, run_in_threads
from gpupca.errors import SolverError
from gpupca.util.limits import get_default_budget

_CACHE_BYTES = 1024 * 1024  # bytes: stays in cache between centring and the product
_MAX_BLOCK_BYTES = 64 * 1024 * 1024
_MAX_BLOCK_ROWS = 16384  # longer float32 products would round more than `Sums.noise` allows for
_SPARSE_BLOCK_ENTRIES = 1 << 20  # stored entries
_MIN_THREAD_VALUES = 1 << 19  # values that make a thread worth starting
_MIN_THREAD_FLOPS = 40_000_000  # the same for a product
_LOG_BLOCK_VALUES = 1 << 15  # four arrays of this size stay in cache
_TILE = 64  # rows that `subtract_shift` treats as one, where rows are short


class NumpyBackend(Backend):
    name = "cpu"
    xp = np
    flops, sparse_flops, eigh_flops, latency = 1.2e11, 1.2e10, 8e9, 1e-4
    sparse_pair_rate = 6e8

    def __init__(self, budget: int | None = None, *, is_single_fit: bool = False) -> None:
        """Importing SciPy's `eigh` takes 0.1 s, which a single fit gains back only at d >= 1024."""
        self.budget = budget or get_default_budget()
        self._min_scipy_side = 1024 if is_single_fit else 200

    def open_scope(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def asarray(self, array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else self.to_host(array)

    def to_host(self, array: Array) -> Any:
        """Device data reaches this backend when the caller asks for `device="cpu"`."""
        return array.get() if hasattr(array, "get") else array

    def get_capacity(self, budget: int) -> int:
        return budget

    def get_rounding_factor(self, features: int) -> int:
        """MKL adds a whole block in one run if it has few features. A BLAS that was not measured may always do so."""
        short_runs = {"openblas", "mkl"} if features >= 16 else {"openblas"}
        return 1 if get_blas_names() and get_blas_names() <= short_runs else 16

    def choose_block_rows(self, data: Array, dtype: np.dtype, *, square: int = 0, dense: bool = True) -> int:
        n, d = data.shape
        largest = min(_MAX_BLOCK_BYTES, self.budget // 32)
        if is_sparse(data) and not dense:
            # Its product has `square` dense columns, which should stay in cache, as their totals cannot.
            most = max(_CACHE_BYTES // (dtype.itemsize * max(square, 1)), min(d, _MAX_BLOCK_ROWS))
            return max(
                1,
                min(n * min(_SPARSE_BLOCK_ENTRIES, largest // 16) // max(data.nnz, 1), most, _MAX_BLOCK_ROWS),
            )
        row = d * dtype.itemsize
        # Mirroring a block's product and adding it to the total costs as much as 100 to 700 more rows.
        worthwhile = max(min(8 * square, 4096), 4 * square, 16)
        rows = max(_CACHE_BYTES // row, min(worthwhile, largest // row), 1)
        rows = min(rows, _MAX_BLOCK_ROWS)
        return rows - rows % _TILE if rows > _TILE else rows

    def cache_on_device(self, data: Array) -> Array:
        """CuPy slices a sparse matrix on the thread's current device, which need not be the matrix's."""
        return self.to_host(data) if is_sparse(data) else data

    def iter_blocks(self, data: Array, rows: int) -> Blocks:
        return self._iter_partition(self.cache_on_device(data), range(0, data.shape[0], rows))

    def _iter_partition(self, data: Array, starts: range, stop: threading.Event | None = None) -> Blocks:
        n = data.shape[0]
        for start in starts:
            if stop and stop.is_set():
                return
            span = slice(start, min(start + starts.step, n))
            if starts.step >= n:
                yield span, self.to_host(data)
            else:
                yield span, self.to_host(self.slice_rows(data, span))

    def run_workers[T](
        self, data: Array, rows: int, work: Callable[[Blocks], T], *, held: int = 0
    ) -> list[T]:
        """Each thread takes a fixed run of blocks, so the order of additions depends on the thread count alone."""
        data, n = self.cache_on_device(data), data.shape[0]
        # A value costs about as much again for each 64 columns of the total it adds to, and more if sparse.
        cost = 1 + held / (768 * data.shape[1]) + 2 * is_sparse(data)
        workers = min(int(data.size * cost) // _MIN_THREAD_VALUES, n // 16)
        if workers > 1:
            block = 0 if is_sparse(data) else rows * data.shape[1] * 8
            workers = min(workers, get_thread_count())
            if workers * (held + block) > self.budget // 2:
                workers = 1  # one set of totals, and BLAS threads instead
        if workers <= 1:
            return [work(self._iter_partition(data, range(0, n, rows)))]
        each = -(-n // (rows * workers))
        even = -(-n // (each * workers))
        rows = min(rows, even + -even % _TILE if even > _TILE else even)
        starts, stop = range(0, n, rows), threading.Event()
        partitions = [
            starts[i * len(starts) // workers : (i + 1) * len(starts) // workers] for i in range(workers)
        ]
        tasks = [
            functools.partial(work, self._iter_partition(data, partition, stop))
            for partition in partitions
            if partition
        ]
        return run_in_threads(tasks, stop) if len(tasks) > 1 else [tasks[0]()]

    def compute_scatter(
        self,
        data: Array,
        centring: Centring,
        weights: np.ndarray | None,
        dtype: np.dtype,
        *,
        basis: Array = None,
        diagonal: bool = False,
    ) -> Sums:
        """Two cases that need no centring buffers: a very sparse matrix, and a small dense one."""
        is_plain = (
            centring.gain is centring.offset is weights is basis is None and centring.missing == "error"
        )
        is_array = type(data) is np.ndarray
        if is_plain and not (diagonal or is_array) and self._is_sparse_product_faster(data, centring):
            return self._multiply_sparse(data)
        is_small = is_array and data.size * 8 <= _CACHE_BYTES and data.dtype.kind == "f"
        if not (is_small and is_plain and dtype == FLOAT64 and data.shape[1] >= 8) or diagonal:
            return super().compute_scatter(data, centring, weights, dtype, basis=basis, diagonal=diagonal)
        shift, n = centring.shift, len(data)
        block = data - shift if shift is not None and shift.any() else data.astype(dtype, copy=False)
        products, eps = np.dot(block.T, block), EPS * self.get_rounding_factor(data.shape[1])
        return Sums(
            float(n), n, np.ones(n) @ block, products, (1 + WORST_ROUNDING) * eps * products.diagonal(), eps
        )

    def _is_sparse_product_faster(self, data: Array, centring: Centring) -> bool:
        if not (is_sparse(data) and isinstance(data.data, np.ndarray)) or np.any(centring.shift):
            return False
        (n, d), lengths = data.shape, np.diff(data.indptr).astype(FLOAT64)
        return bool(lengths @ lengths / self.sparse_pair_rate < n * d * d / self.flops)

    def _multiply_sparse(self, data: Array) -> Sums:
        """In float64. SciPy adds a block's terms sequentially, so each can round by eps of the total."""
        (n, d), rows = data.shape, self.choose_block_rows(data, FLOAT64, dense=False)

        def sum_blocks(blocks: Blocks) -> np.ndarray:
            totals = np.zeros((d + 2, d))
            for _, block in blocks:
                block = self.replace_values(block, block.data.astype(FLOAT64, copy=False))
                columns = block.T.tocsr()
                totals[:d] += (columns @ block).toarray()
                totals[d] += columns @ np.ones(block.shape[0])
                np.maximum(totals[d + 1], np.diff(columns.indptr), out=totals[d + 1])
            return totals

        totals = functools.reduce(operator.iadd, self.run_workers(data, rows, sum_blocks, held=28 * d * d))
        products = totals[:d]
        return Sums(
            float(n), n, totals[d], products, EPS * (1 + totals[d + 1] / 2) * products.diagonal(), EPS
        )

    def subtract_shift(self, block: Array, shift: Array | None, out: Array) -> Array:
        rows, d = block.shape
        if block.dtype == np.float16 and out.dtype == FLOAT32:
            widen_float16(block, out)
            block = out
        if shift is None:
            out[...] = block
        elif d < 256 and rows % _TILE == 0 and block.flags.c_contiguous and out.flags.c_contiguous:
            # NumPy pays for each row it loops over, so short rows are taken many at a time.
            tiled = shift[None].repeat(_TILE, axis=0).ravel()
            np.subtract(block.reshape(-1, _TILE * d), tiled, out=out.reshape(-1, _TILE * d), dtype=out.dtype)
        else:
            np.subtract(block, shift, out=out, dtype=out.dtype)
        return out

    def multiply_matrices(self, left: Array, right: Array) -> Array:
        """On worker threads, each with some of the columns, since BLAS is limited to one thread between passes."""
        column_count = right.shape[1]
        workers = min(2 * left.size * column_count // _MIN_THREAD_FLOPS, column_count // 16)
        if workers <= 1 or (workers := min(workers, get_thread_count())) == 1:
            return left @ right
        out, step = np.empty((len(left), column_count)), -(-column_count // workers)
        spans = [slice(start, start + step) for start in range(0, column_count, step)]
        tasks = [functools.partial(np.matmul, left, right[:, span], out=out[:, span]) for span in spans]
        run_in_threads(tasks, threading.Event())
        return out

    def multiply_transposed(self, block: Array, out: Array | None = None) -> Array:
        rows, d = block.shape
        if 1 < d < 8 and rows % _TILE == 0:
            # BLAS is slow on so few columns, so four rows are laid side by side.
            by_rows = block.flags.c_contiguous
            wide = block.reshape((-1, 4 * d), order="C" if by_rows else "F")
            product = np.dot(wide.T, wide)
            if by_rows:
                return product.reshape(4, d, 4, d).trace(0, 0, 2)
            return product.reshape(d, 4, d, 4).trace(0, 1, 3)
        # `matmul` keeps Python's global lock if its result is small. `dot` frees it, but copies a strided block.
        return (
            np.dot(block.T, block, out=out)
            if block.flags.forc or d < 23
            else super().multiply_transposed(block, out)
        )

    def sum_columns(self, block: Array, weights: Array | None = None) -> Array:
        if is_sparse(block) or weights is not None or not block.flags.c_contiguous:
            return super().sum_columns(block, weights)
        rows, d = block.shape
        ones, (folds, rest) = _get_ones(block.dtype), divmod(rows, SHORT_RUN)
        if not folds:
            return np.dot(ones[:rest], block)
        # As SHORT_RUN long rows, each of which holds several of the block's.
        parts = np.dot(ones, block[rest:].reshape(SHORT_RUN, -1)).reshape(folds, d)
        sums = np.dot(np.ones(folds), parts.astype(FLOAT64, copy=False))
        return sums + np.dot(ones[:rest], block[:rest]) if rest else sums

    def sum_column_squares(self, block: Array, weights: Array | None = None) -> Array:
        if (
            isinstance(block, np.ndarray)
            and weights is None
            and (block.dtype == FLOAT64 or len(block) <= SHORT_RUN)
        ):
            return np.einsum("ij,ij->j", block, block)
        if isinstance(block, np.ndarray) and weights is not None and block.dtype == FLOAT64:
            is_small = block.nbytes <= _CACHE_BYTES
            return weights @ (block * block) if is_small else np.einsum("ij,ij,i->j", block, block, weights)
        return super().sum_column_squares(block, weights)

    def apply_log1p(self, values: Array, out: Array) -> None:
        """As `log(1 + x)` plus the rounding error of that sum: NumPy vectorises `log1p` only with AVX-512."""
        step = max(1, _LOG_BLOCK_VALUES * len(values) // max(values.size, 1))
        for start in range(0, len(values), step):
            part, shifted = values[start : start + step], values[start : start + step] + 1
            correction = shifted - 1
            np.subtract(part, correction, out=correction)
            correction /= shifted
            np.fmin(correction, 1, out=correction)  # keeps an infinite value infinite
            np.add(np.log(shifted, out=shifted), correction, out=out[start : start + step])

    def sum_row_squares(self, block: Array) -> Array:
        return np.vecdot(block, block) if block.flags.c_contiguous else np.einsum("ij,ij->i", block, block)

    def take_rows(self, data: Array, rows: np.ndarray) -> np.ndarray:
        return data[rows] if isinstance(data, np.ndarray) else data[rows].toarray()

    def slice_rows(self, data: Array, rows: slice) -> Array:
        return _slice_csr_rows(data, rows) if is_sparse(data) else data[rows]

    def estimate_eigh_seconds(self, d: int, k: int) -> float:
        """Fitted to OpenBLAS's LAPACK, in proportion to `flops`."""
        if self._is_subset_faster(d, k):
            return d**3 / (4 * self.eigh_flops) + 8e-9 * d * d + 1.6e-7 * k * d
        return d**3 / (1.5 * self.eigh_flops) + 2e-8 * d * d

    def estimate_float32_eigh_seconds(self, d: int, k: int) -> float:
        return 0.55 * self.estimate_eigh_seconds(d, k) if d >= self._min_scipy_side else np.inf

    def _is_subset_faster(self, d: int, k: int) -> bool:
        return d >= self._min_scipy_side and k <= d // 6

    def eigh(self, matrix: Array, k: int | None = None) -> tuple[np.ndarray, Array]:
        d = len(matrix)
        try:
            if k and d >= self._min_scipy_side and (matrix.dtype == FLOAT32 or self._is_subset_faster(d, k)):
                from scipy.linalg import eigh  # NumPy has neither a subset nor a float32 driver

                get_thread_count()  # extends the thread limit to the BLAS that SciPy may just have loaded
                options = (
                    {"subset_by_index": (d - k, d - 1)} if self._is_subset_faster(d, k) else {"driver": "evd"}
                )
                values, vectors = eigh(matrix.T, check_finite=False, **options)
                if len(values) >= k:  # LAPACK's bisection can return fewer where many values tie
                    return values[::-1], vectors[:, ::-1]
            values, vectors = np.linalg.eigh(matrix)
        except np.linalg.LinAlgError as error:
            raise SolverError(f"eigh failed on a {d} x {d} matrix ({error}); try another solver.") from error
        return values[::-1], vectors[:, ::-1]


@functools.cache
def _get_ones(dtype: np.dtype) -> np.ndarray:
    return np.ones(SHORT_RUN, dtype)


def _slice_csr_rows(data: Array, span: slice) -> Array:
    """Rows of a CSR matrix as views. SciPy copies a slice of a larger array, which `as_strided` hides."""
    starts = data.indptr[span.start : span.stop + 1]
    rows = type(data)((span.stop - span.start, data.shape[1]), dtype=data.dtype)
    rows.data, rows.indices = (as_strided(part[starts[0] : starts[-1]]) for part in (data.data, data.indices))
    rows.indptr = starts - starts[0]
    return rows


CPU = NumpyBackend()
