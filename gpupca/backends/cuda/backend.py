"""The CuPy backend: large blocks on the caller's current stream, with no synchronisation between them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import numpy as np

from gpupca.backends.base import Backend, Sums
from gpupca.backends.centring import AffineMap, Array, Blocks, Centring, is_sparse
from gpupca.backends.cpu import CPU
from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.block_loader import is_bfloat16, to_host
from gpupca.backends.cuda.device import CudaDevice
from gpupca.backends.cuda.launch import CentredBlock, is_column_major, launch_kernel
from gpupca.backends.cuda.memory import CudaMemoryBackend
from gpupca.backends.cuda.strategies import Diagonal, ScatterConfig, choose_lane_count
from gpupca.backends.cuda.strategy_selection import choose_first_precision, create_strategy
from gpupca.backends.dtypes import FLOAT32, FLOAT64
from gpupca.errors import SolverError


class CudaBackend(CudaMemoryBackend):
    """Created for each public call. Its kernels centre and weight the blocks as they read them."""

    def __init__(self, device: CudaDevice, budget: int | None = None) -> None:
        super().__init__(device, budget)
        self.name = f"cuda:{device.index}" if device.index else "cuda"
        self.flops, self.sparse_flops = device.flops, min(tuning.SPARSE_FLOPS, device.flops / 2)
        self.eigh_flops, self.link_rate = min(tuning.EIGH_FLOPS, device.flops / 8), tuning.LINK_BYTES

    def choose_first_precision(self, features: int) -> np.dtype:
        return FLOAT64 if _is_tf32_enabled() else choose_first_precision(self.device, features)

    def subtract_shift(self, block: Array, shift: Array | None, out: Array) -> Array:
        is_same_order = out.flags.f_contiguous if is_column_major(block) else out.flags.c_contiguous
        if (block.dtype, out.dtype) != (FLOAT32, FLOAT64) or not is_same_order:
            return super().subtract_shift(block, shift, out)
        # CuPy's own kernels would widen subnormal values to 0.
        lanes = choose_lane_count(self.device, block.shape, tuning.BLOCK_BYTES)
        launch_kernel(
            self.device, "centre", lanes * block.shape[1], CentredBlock(block, shift), lanes, out, None
        )
        return out

    def replace_values(self, block: Array, values: Array) -> Array:
        return block.replace_values(values)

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
        dtype = FLOAT64 if diagonal else dtype
        if basis is not None or _has_huge_integers(data, centring) or (diagonal and is_sparse(data)):
            return super().compute_scatter(data, centring, weights, dtype, basis=basis, diagonal=diagonal)
        config = ScatterConfig(self.device, data.shape, dtype, self._block_bytes)
        is_bytes = data.dtype.itemsize == 1 and weights is None
        strategy = Diagonal(config) if diagonal else create_strategy(config, is_bytes)
        template = self._build_block_template(data, centring)
        drops_rows = centring.missing == "drop" and template.fill
        row_weights = None if weights is None else self.asarray(weights).astype(FLOAT64, copy=drops_rows)
        if drops_rows and weights is None:
            row_weights = self.xp.ones(data.shape[0])
        for span, values in self._iter_dense_blocks(data, strategy.BYTES_PER_VALUE):
            block = template._replace(values=values)
            if row_weights is not None:
                if drops_rows:
                    self._drop_rows(block, centring, row_weights[span])
                block = block._replace(roots=self.xp.sqrt(row_weights[span]))
            strategy.add_block(block)
        sums = strategy.compute_sums()
        if row_weights is None:
            return sums
        return sums._replace(count=row_weights.sum(), rows=(row_weights > 0).sum())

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
        if basis is not None or not _can_fuse_columns(data, centring, bias):
            return super().compute_gram(data, centring, weights, dtype, bias=bias, basis=basis)
        strategy = create_strategy(ScatterConfig(self.device, data.shape[::-1], dtype, self._block_bytes))
        for _, block in self._iter_feature_blocks(data, centring, weights, bias, strategy.BYTES_PER_VALUE):
            strategy.add_block(block)
        return strategy.compute_sums()

    def sum_products(
        self,
        data: Array,
        prepare: Callable[[Blocks], Iterator[tuple[Array, Array]]],
        dtype: np.dtype,
        *,
        diagonal: bool = False,
        weighted: bool = True,
    ) -> Sums:
        if diagonal:
            return super().sum_products(data, prepare, dtype, diagonal=True, weighted=weighted)
        xp, d = self.xp, data.shape[1]
        strategy = create_strategy(ScatterConfig(self.device, data.shape, dtype, self._block_bytes))
        weighted_totals = None  # the count, the rows and the sums
        for block, weights in prepare(self.iter_blocks(data, self.choose_block_rows(data, dtype))):
            strategy.add_block(CentredBlock(block))
            if weights is not None:
                weighted_totals = xp.zeros(d + 2) if weighted_totals is None else weighted_totals
                weighted_totals[0] += weights.sum()
                weighted_totals[1] += (weights > 0).sum()
                weighted_totals[2:] += self.sum_columns(block, xp.sqrt(weights))
        sums = strategy.compute_sums()
        if weighted_totals is not None:
            sums = sums._replace(count=weighted_totals[0], rows=weighted_totals[1], sums=weighted_totals[2:])
        eps = float(np.finfo(dtype).eps)  # the blocks came rounded, whatever the strategy's own precision
        return sums._replace(noise=sums.noise + eps * sums.products.diagonal(), eps=max(sums.eps, eps))

    def project_rows(
        self, data: Array, affine_map: AffineMap, dtype: np.dtype, result: np.dtype
    ) -> tuple[Array, bool]:
        return super().project_rows(data, affine_map, FLOAT64 if _is_tf32_enabled() else dtype, result)

    def _build_block_template(self, data: Array, centring: Centring) -> CentredBlock:
        """A `CentredBlock` for `data`, with no values or weights yet."""
        shift, gain, offset = centring.get_operands(self, FLOAT64)
        fill = centring.missing != "error" and data.dtype.kind not in "biu"
        return CentredBlock(None, shift, gain, offset, fill=fill, is_bfloat16=is_bfloat16(data.dtype))

    def _iter_dense_blocks(self, data: Array, bytes_per_value: int) -> Blocks:
        """Dense blocks in their stored type, as large as a temporary copy of `bytes_per_value` allows."""
        n, d = data.shape
        if self._loader.get_resident(data) is None:
            rows = self.choose_block_rows(data, FLOAT64)
        else:  # blocks of equal size
            rows = -(-n // max(1, -(-n * d * bytes_per_value // self._block_bytes)))
        for span, block in self._loader.iter_stored_blocks(data, rows):
            yield span, block.toarray() if is_sparse(block) else block

    def _iter_feature_blocks(
        self, data: Array, centring: Centring, weights: Array, bias: Array, bytes_per_value: int
    ) -> Iterator[tuple[slice, CentredBlock]]:
        """Blocks of rows of `data.T`, each with the centring of its features."""
        template = self._build_block_template(data, centring)
        template = template._replace(
            roots=None if weights is None else self.xp.sqrt(weights), is_transposed=True
        )
        parts = [template.shift, template.gain, template.offset]
        if bias is not None:
            parts[2] = -bias if template.offset is None else template.offset - bias
        for span, values in self._iter_dense_blocks(data.T, bytes_per_value):
            shift, gain, offset = (None if part is None else part[span] for part in parts)
            yield span, template._replace(values=values, shift=shift, gain=gain, offset=offset)

    def _drop_rows(self, block: CentredBlock, centring: Centring, weights: Array) -> None:
        """Set `weights` to 0 for the rows of `block` that have a missing value."""
        lanes = choose_lane_count(self.device, block.values.shape, tuning.BLOCK_BYTES)
        absent = None if centring.absent is None else self.asarray(centring.absent)
        launch_kernel(self.device, "drop_rows", lanes * block.values.shape[1], block, lanes, absent, weights)

    def estimate_eigh_seconds(self, d: int, k: int) -> float:
        return d * tuning.EIGH_COLUMN_SECONDS + d**3 / self.eigh_flops

    def choose_algebra_backend(self, d: int) -> Backend:
        return CPU if d <= tuning.HOST_EIGH_UP_TO else self

    def eigh(self, matrix: Array, k: int | None = None) -> tuple[np.ndarray, Array]:
        d = len(matrix)
        if not tuning.HOST_EIGH_UP_TO < d <= tuning.DEVICE_EIGH_UP_TO:
            return self._compute_eigh_on_host(matrix, k)
        matrix = self.asarray(matrix)
        message = f'eigh failed on a {d} x {d} matrix on GPU {self.device.index} (%s); use device="cpu".'
        try:
            values, vectors = self.xp.linalg.eigh(matrix)
        except np.linalg.LinAlgError as error:
            raise SolverError(message % error) from error
        except MemoryError:  # its workspace is several times the matrix
            return self._compute_eigh_on_host(matrix, k)
        checks = self.xp.stack([values, matrix.diagonal(), vectors.sum(axis=0)]).get()
        # cuSOLVER can fail without saying so. Orthonormal vectors keep the length of (1, ..., 1).
        values, diagonal, ones = checks
        is_valid = (
            abs((values - diagonal).sum()) <= 1e-9 * np.abs(values).sum() and abs(ones @ ones / d - 1) < 1e-9
        )
        if not (is_valid and np.isfinite(checks).all()):
            raise SolverError(message % "its result is not a decomposition of the matrix")
        return values[::-1], vectors[:, ::-1]

    def _compute_eigh_on_host(self, matrix: Array, k: int | None) -> tuple[np.ndarray, Array]:
        values, vectors = CPU.eigh(to_host(matrix), k)
        return values, self.asarray(vectors)


def _has_huge_integers(data: Array, centring: Centring) -> bool:
    """Such 64-bit integers would round on conversion to float64, before a kernel subtracts the shift."""
    shift = centring.shift
    return data.dtype.kind in "iu" and shift is not None and bool(np.abs(shift).max() > 2.0**52)


def _can_fuse_columns(data: Array, centring: Centring, bias: Array) -> bool:
    """A kernel applies `bias` as part of the offset, which it does not subtract from missing values."""
    return (bias is None or centring.missing == "error") and not _has_huge_integers(data, centring)


def _is_tf32_enabled() -> bool:
    """This setting makes CuPy's float32 products round their operands to 11 bits."""
    return os.environ.get("CUPY_TF32", "0") not in ("", "0")
