"""The backend interface: memory, transfers, `eigh` and the block products.

The products are written once, against the array namespace `xp`. A backend overrides one only for speed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends.centring import AffineMap, Array, Blocks, Centrer, Centring, is_sparse
from gpupca.backends.dtypes import EPS, FLOAT32, FLOAT64
from gpupca.backends.threads import limit_blas_to_one_thread

# Measured on OpenBLAS: one huge term in a float32 sum makes its neighbours round by up to this many eps of it.
WORST_ROUNDING = 64
SHORT_RUN = 256  # terms whose float32 sum stays within that bound
_SINGLE_THREAD_FLOPS = 1e10  # take one thread about as long as idle BLAS threads busy-wait
_SUM_ROUNDING = 192 * EPS  # BLAS adds up to 384 terms sequentially


class Sums(NamedTuple):
    """Float64 totals over the centred rows `b` with weights `w`, on the backend."""

    count: Any  # sum of w
    rows: Any  # rows with w > 0
    sums: Array  # (d,) sum of w b
    products: Array  # (d, d) sum of w b bᵀ, symmetric; or its (d,) diagonal
    noise: Array  # (d,) the rounding error of products[i, j] is about sqrt(noise[i] * noise[j]) ...
    eps: float  # ... plus, where values repeat so that roundings add up, a multiple of this relative error


class Backend(ABC):
    """Where the arithmetic runs. `data` is a 2-D array or CSR matrix, on the host or on this backend."""

    name: str
    xp: Any
    budget: int
    """Bytes of host memory that the call may use."""
    flops: float
    """Approximate rate of float64 matrix products. Plans only compare it with the other rates."""
    sparse_flops: float
    eigh_flops: float
    """d³ divided by the seconds that a full `eigh` takes."""
    sparse_pair_rate: float = 0
    """Pairs of entries a second in the product of two sparse matrices; 0 if blocks are always made dense."""
    latency: float = 5e-4
    """Seconds that a step of an iteration costs, whatever its size."""
    link_rate: float = np.inf
    """Bytes a second from the host."""
    stream_buffer_bytes: int = 8 << 20
    """Small chunks of a stream are buffered until they fill this much memory."""

    @abstractmethod
    def open_scope(self) -> AbstractContextManager[Any]:
        """Wraps each public call: selects the device, silences float warnings and cleans up after a failure."""

    @abstractmethod
    def asarray(self, array: Array) -> Array:
        """A dense host or device array on this backend, without a copy if it is there already."""

    @abstractmethod
    def to_host(self, array: Array) -> Any:
        """An array or CSR matrix on the host. Host data passes through."""

    @abstractmethod
    def get_capacity(self, budget: int) -> int:
        """Bytes that a solver may allocate on this backend, given the host memory budget."""

    @abstractmethod
    def choose_block_rows(self, data: Array, dtype: np.dtype, *, square: int = 0, dense: bool = True) -> int:
        """Rows per block, where each block is converted to `dtype` and adds to a `square` x `square` total.
        With `dense=False`, blocks of a sparse matrix stay sparse."""

    @abstractmethod
    def iter_blocks(self, data: Array, rows: int) -> Blocks:
        """`data` in blocks of `rows` rows. Values keep their stored type where the backend has it."""

    @abstractmethod
    def eigh(self, matrix: Array, k: int | None = None) -> tuple[np.ndarray, Array]:
        """At least the k largest eigenvalues (on the host, largest first) of a symmetric float64 matrix, and
        their vectors in columns (on the backend)."""

    def estimate_eigh_seconds(self, d: int, k: int) -> float:
        return d**3 / self.eigh_flops

    def estimate_float32_eigh_seconds(self, d: int, k: int) -> float:
        """Infinite unless `eigh` takes a float32 matrix too, and is faster with one."""
        return np.inf

    def choose_algebra_backend(self, d: int) -> Backend:
        """Where the decomposition of a d x d matrix is fastest."""
        return self

    def limit_blas_threads(self, flops: float) -> AbstractContextManager[Any]:
        """Wraps passes over the data that have up to `flops` of dense algebra between or after them.

        Limits the host's BLAS to one thread if `flops` <= 1e10: idle threads busy-wait for about 0.1 s.
        """
        return limit_blas_to_one_thread() if flops <= _SINGLE_THREAD_FLOPS else nullcontext()

    def cache_on_device(self, data: Array) -> Array:
        """`data` where repeated passes are cheapest: on the device if it fits there, else unchanged."""
        return data

    def choose_first_precision(self, features: int) -> np.dtype:
        """The precision to try first on data whose accuracy contract float32 arithmetic may meet."""
        return FLOAT32

    def get_rounding_factor(self, features: int) -> int:
        """How much more a symmetric product rounds than one that adds a few hundred terms at a time."""
        return 1

    def get_sum_rounding(self, features: int) -> float:
        """The largest relative rounding error of a float64 sum of squares."""
        return _SUM_ROUNDING * self.get_rounding_factor(features)

    def run_workers[T](
        self, data: Array, rows: int, work: Callable[[Blocks], T], *, held: int = 0
    ) -> list[T]:
        """Partition the blocks among workers, each of which allocates `held` bytes. Results are in row order."""
        return [work(self.iter_blocks(data, rows))]

    def map_rows[T](
        self,
        data: Array,
        rows: int,
        width: int,
        dtype: np.dtype,
        work: Callable[[Iterator[tuple[Array, Array]]], T],
    ) -> tuple[Array, list[T]]:
        """Build an (n, width) array where `data` lives. `work` gets pairs of a block and the C-ordered rows to
        fill for it, and must fill them before it draws the next pair. Also returns what `work` returned."""
        out = self.xp.empty((data.shape[0], width), dtype)
        return out, self.run_workers(
            data, rows, lambda blocks: work((block, out[span]) for span, block in blocks)
        )

    def subtract_shift(self, block: Array, shift: Array | None, out: Array) -> Array:
        """`block - shift`, computed in the dtype of `out` and written there."""
        if shift is None:
            out[...] = block
            return out
        return self.xp.subtract(block, shift, out=out, dtype=out.dtype)

    def densify_block(self, block: Array) -> Array:
        return block.toarray()

    def replace_values(self, block: Array, values: Array) -> Array:
        """A CSR matrix with the sparsity pattern of `block` and other values."""
        if values is block.data:
            return block
        return type(block)((values, block.indices, block.indptr), shape=block.shape)

    def slice_rows(self, data: Array, rows: slice) -> Array:
        """Consecutive rows, without a copy where possible. Call it on the backend that holds `data`."""
        return data[rows]

    def take_rows(self, data: Array, rows: np.ndarray) -> np.ndarray:
        """A few rows, dense and on the host. Call it on the backend that holds `data`."""
        taken = self.to_host(data[self.asarray(rows)])
        return taken.toarray() if is_sparse(taken) else taken

    def multiply_matrices(self, left: Array, right: Array) -> Array:
        """A large float64 product between passes."""
        return left @ right

    def multiply_transposed(self, block: Array, out: Array | None = None) -> Array:
        """`blockᵀ block` in the block's precision, as a full symmetric matrix. `out` is storage to reuse."""
        return self.xp.matmul(block.T, block, out=out)

    def sum_columns(self, block: Array, weights: Array | None = None) -> Array:
        """(d,) weighted sums of a dense or sparse block. float32 is used for `SHORT_RUN` rows at a time."""
        rows, d = block.shape
        weights = (
            self.xp.ones(rows, block.dtype) if weights is None else weights.astype(block.dtype, copy=False)
        )
        runs = rows // SHORT_RUN
        if block.dtype == FLOAT64 or runs < 2 or is_sparse(block):
            return block.T @ weights
        end = runs * SHORT_RUN
        parts = weights[:end].reshape(runs, 1, SHORT_RUN) @ block[:end].reshape(runs, SHORT_RUN, d)
        return parts.sum(axis=(0, 1), dtype=FLOAT64) + block[end:].T @ weights[end:]

    def sum_column_squares(self, block: Array, weights: Array | None = None) -> Array:
        squares = self.replace_values(block, block.data * block.data) if is_sparse(block) else block * block
        return self.sum_columns(squares, weights)

    def apply_log1p(self, values: Array, out: Array) -> None:
        self.xp.log1p(values, out=out)

    def sum_row_squares(self, block: Array) -> Array:
        return (block * block).sum(axis=1)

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
        """One pass: centre each block in `dtype`, multiply it by itself and add that to float64 totals.

        With a (d, d) `basis`, the rows are mapped through it first. With `diagonal`, only squares are summed.
        NaN, infinity and overflow show as non-finite totals.
        """
        row_weights = None if weights is None else self.asarray(weights)
        rotation = None if basis is None else self.asarray(basis)
        implicit = diagonal and centring.offset is None  # lets sparse blocks stay sparse

        def centre_blocks(blocks: Blocks) -> Iterator[tuple[Array, Array]]:
            centred = Centrer(self, centring, dtype).iter_centred(blocks, row_weights, implicit=implicit)
            return centred if rotation is None else ((block @ rotation, w) for block, w in centred)

        return self.sum_products(data, centre_blocks, dtype, diagonal=diagonal, weighted=not implicit)

    def sum_products(
        self,
        data: Array,
        prepare: Callable[[Blocks], Iterator[tuple[Array, Array]]],
        dtype: np.dtype,
        *,
        diagonal: bool = False,
        weighted: bool = True,
    ) -> Sums:
        """`Sums` of the `dtype` blocks and their weights (or None) that `prepare` makes from those of `data`.

        `weighted` blocks are dense, and each row is already multiplied by the root of its weight.
        """
        xp, d = self.xp, data.shape[1]

        def sum_blocks(blocks: Blocks) -> list[Any]:
            count, row_count, sums, peak = 0.0, 0, xp.zeros(d), xp.zeros(d)
            total = product = None
            for block, w in prepare(blocks):
                count += block.shape[0] if w is None else w.sum()
                row_count += block.shape[0] if w is None else (w > 0).sum()
                sums += self.sum_columns(block, xp.sqrt(w) if weighted and w is not None else w)
                if diagonal:
                    product = self.sum_column_squares(block, None if weighted else w)
                else:
                    product = self.multiply_transposed(block, product)
                xp.maximum(peak, product if diagonal else product.diagonal(), out=peak)
                if total is None:
                    total, product = product.astype(FLOAT64, copy=False), None
                else:
                    total += product
            return [count, row_count, sums, total, peak]

        side = 0 if diagonal else d
        rows = self.choose_block_rows(data, dtype, square=side, dense=weighted)
        held = side * side * (8 + dtype.itemsize) + 32 * d
        totals, *others = self.run_workers(data, rows, sum_blocks, held=held)
        for other in others:
            for i in range(4):
                totals[i] += other[i]
            xp.maximum(totals[4], other[4], out=totals[4])
        count, row_count, sums, products, error = totals
        eps = float(np.finfo(dtype).eps) * self.get_rounding_factor(d)
        # Roundings in different blocks average out, but not within the block that holds an outlier.
        error *= WORST_ROUNDING
        error += products if diagonal else products.diagonal()
        error *= eps
        return Sums(count, row_count, sums, products, error, eps)

    def compute_gram(
        self,
        data: Array,
        centring: Centring,
        weights: Array,
        dtype: np.dtype,
        *,
        bias: Array = None,
        basis: Array = None,
    ) -> Sums:
        """A Aᵀ for A = diag(√weights) (centring(data) + bias), in the (n, n) `basis` if one is given.

        It reads whole columns, so sparse `data` must be the transpose of a CSR matrix.
        """

        def centre_blocks(blocks: Blocks) -> Iterator[tuple[Array, None]]:
            for _, block in self._iter_centred_columns(blocks, centring, weights, dtype, bias):
                yield (block if basis is None else block @ basis), None

        return self.sum_products(data.T, centre_blocks, dtype)

    def multiply_centred_transposed(
        self,
        data: Array,
        centring: Centring,
        weights: Array,
        vectors: Array,
        dtype: np.dtype,
        *,
        bias: Array = None,
    ) -> Array:
        """(d, k) float64 on the backend: `Aᵀ @ vectors`, for the A of `compute_gram`."""
        out = self.xp.empty((data.shape[1], vectors.shape[1]))
        vectors = self.xp.ascontiguousarray(vectors.astype(dtype))

        def multiply_blocks(blocks: Blocks) -> None:
            for span, block in self._iter_centred_columns(blocks, centring, weights, dtype, bias):
                out[span] = block @ vectors

        self.run_workers(data.T, self.choose_block_rows(data.T, dtype, square=128), multiply_blocks)
        return out

    def _iter_centred_columns(
        self, blocks: Blocks, centring: Centring, weights: Array, dtype: np.dtype, bias: Array
    ) -> Blocks:
        """Blocks of rows of Aᵀ."""
        centrer = Centrer(self, centring, dtype)
        for span, block in blocks:
            block = self.densify_block(block) if is_sparse(block) else block
            block, _ = centrer.centre_block(block.T, weights, span)
            if bias is not None:
                roots = 1.0 if weights is None else self.xp.sqrt(weights)[:, None]
                block = block + (roots * bias[span]).astype(dtype)
            yield span, block.T

    def project_rows(
        self, data: Array, affine_map: AffineMap, dtype: np.dtype, result: np.dtype
    ) -> tuple[Array, bool]:
        """`affine_map` of each row, computed in `dtype` and stored as `result` where `data` lives.

        Dropped rows are NaN. The flag is False if other rows may hold NaN or infinity.
        """
        xp, centring, d = self.xp, affine_map.centring, data.shape[1]
        matrix, constant = affine_map.get_operands(self, dtype)
        width = d if matrix is None else matrix.shape[1]

        checks_input = width > d and dtype == FLOAT32  # chosen only for maps that cannot overflow such input

        def project_blocks(pairs: Iterator[tuple[Array, Array]]) -> Array:
            centrer, checksum = Centrer(self, centring, dtype), 0.0
            for block, out in pairs:
                block, weights = centrer.shift_block(block)
                in_place = out.dtype == dtype
                checked = block if checks_input and not is_sparse(block) else out
                if matrix is None:
                    block = self.densify_block(block) if is_sparse(block) else block
                elif in_place and not is_sparse(block):
                    block = xp.matmul(block, matrix, out=out)
                else:
                    block = block @ matrix
                block = self.subtract_shift(block, constant, out if in_place else xp.empty(out.shape, dtype))
                if not in_place:
                    out[...] = block
                checksum += xp.vdot(checked, checked)
                if weights is not None:
                    xp.copyto(out, np.nan, where=(weights == 0)[:, None])
            return checksum

        dense = matrix is None or width > d
        if is_sparse(data) and centring.shift is not None:  # shifted columns become full
            dense = dense or np.count_nonzero(centring.shift) * data.shape[0] > 2 * data.nnz
        square = 0 if matrix is None else 16 if dense else width
        rows = self.choose_block_rows(data, dtype, square=square, dense=dense)
        out, checksums = self.map_rows(data, max(1, rows * d // max(width, d)), width, result, project_blocks)
        return out, bool(np.isfinite(float(sum(checksums))))
