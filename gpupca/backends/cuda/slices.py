"""Products on the int8 tensor cores, whose sums are exact (after Ozaki, Ogita, Oishi and Rump, 2012)."""

from __future__ import annotations

import numpy as np

from gpupca.backends.base import Sums
from gpupca.backends.centring import Array
from gpupca.backends.cuda import blas, tuning
from gpupca.backends.cuda.launch import CentredBlock, is_column_major, launch_kernel
from gpupca.backends.cuda.strategies import EPS64, ScatterConfig, ScatterStrategy, round_up

_EPS32 = float(np.finfo(np.float32).eps)
_LONGEST_RUN = 1 << 16  # 128² times this fits in int32
_DROPPED = 512 * 256**2 / 12  # typical size of one row's 2 · 256 · b · c, in units squared


class _SlicedStrategy(ScatterStrategy):
    SLICES: int
    BYTES_PER_VALUE = 2  # less than the digits take: longer blocks need fewer int32 partial products

    def __init__(self, config: ScatterConfig) -> None:
        super().__init__(config)
        self.total, self.moments = self.xp.zeros((self.d, self.d)), self.xp.zeros((3, self.d))

    def add_block(self, block: CentredBlock) -> None:
        xp, device, slices, (rows, d) = self.xp, self.device, self.SLICES, block.values.shape
        constants = tuning.get_cut_constants(is_column_major(block.values))
        side, product_count = round_up(d, 32), 1 if slices == 1 else 4
        blocks_per_run = side // constants["COLUMNS"]
        runs = tuning.CUT_WAVES * device.processors * constants["RESIDENT_BLOCKS"] // blocks_per_run
        runs = min(
            runs,
            rows // (tuning.CUT_RUN_RATIO * side),
            self.config.available_bytes // (4 * product_count * side**2),
        )
        runs = max(runs, -(-rows // _LONGEST_RUN))
        run = round_up(-(-rows // runs), 16 * constants["THREADS"] // constants["COLUMNS"])
        runs = -(-rows // run)
        digits, run_totals = xp.empty((slices * runs, side, run), np.int8), xp.empty((runs, 3, d))
        thread_count = runs * blocks_per_run * constants["THREADS"]
        arguments = (block, runs, run, side, digits, run_totals)
        launch_kernel(device, "cut", thread_count, *arguments, SLICES=slices, **constants)
        parts = xp.empty((product_count * runs, side, side), np.int32)
        self._multiply_digits(digits, parts, runs)
        operands = (parts, run_totals, runs, min(run, rows), side, d, self.total, self.moments)
        launch_kernel(device, "fold_slices", d * d, *operands, SLICES=slices)

    def _multiply_digits(self, digits: Array, parts: Array, runs: int) -> None:
        """Fill `parts` as `fold_slices.cu` expects. Symmetric products are computed in bands up to the diagonal."""
        side, count = digits.shape[1], min(self.SLICES, 2) * runs
        height = round_up(-(-side // max(1, min(side // tuning.BAND_ROWS, tuning.MAX_BANDS))), 128)
        for top in range(0, side, height):
            band, left = slice(top, top + height), slice(top + height)
            blas.multiply_batched(
                self.device, digits[:count, band], digits[:count, left], parts[:count, band, left]
            )
        for start in range(runs, len(digits), runs):
            out = parts[start + runs : start + 2 * runs]
            blas.multiply_batched(self.device, digits[start : start + runs], digits[:runs], out)

    def compute_products(self) -> Array:
        products = self.total + self.total.T
        products *= 0.5 + 0 * self.moments[1]  # NaN has no digits, so it is restored from the squares
        return products


class Slices(_SlicedStrategy):
    """Each run's columns as 24-bit integers 65536 a + 256 b + c. The products bc and cc are omitted.

    An outlier coarsens the rest of its column in its run, and repeated values have equal errors. `noise`
    covers both, the second because the diagonal is compared with float64 sums of squares.
    """

    SLICES = 3

    def compute_sums(self) -> Sums:
        (sums, squares, spread), products = self.moments, self.compute_products()
        diagonal_error = abs(products.diagonal() - squares)
        noise = _EPS32 / 4 * squares + 2 * _DROPPED * self.xp.sqrt(spread) + 4 * diagonal_error
        return Sums(float(self.n), self.n, sums, products, noise, _EPS32)


class Bytes(_SlicedStrategy):
    """Unweighted 8-bit data is one slice as stored, so its product is exact. The total is centred afterwards."""

    SLICES = 1

    def add_block(self, block: CentredBlock) -> None:
        self.centring = block.shift, block.gain, block.offset
        self.midpoint = 128.0 if block.values.dtype.kind == "u" else 0.0
        super().add_block(CentredBlock(block.values, self.xp.full(self.d, self.midpoint)))

    def compute_sums(self) -> Sums:
        xp, products, (shift, gain, offset) = self.xp, self.compute_products(), self.centring
        shift = xp.zeros(self.d) if shift is None else shift
        whole = xp.rint(shift)
        sums = self._shift_totals(products, self.moments[0], whole - self.midpoint)  # exact, in integers
        remainder = shift - whole
        if gain is not None:
            products *= gain[:, None] * gain
            sums, remainder = sums * gain, remainder * gain
        before = products.diagonal().copy()
        sums = self._shift_totals(products, sums, remainder if offset is None else remainder + offset)
        return Sums(float(self.n), self.n, sums, products, 4 * EPS64 * (before + products.diagonal()), EPS64)

    def _shift_totals(self, products: Array, sums: Array, step: Array) -> Array:
        """Turn totals over rows b into totals over b - step: `products` in place, and the sums returned."""
        half = step[:, None] * (sums - self.n / 2 * step)
        products -= half + half.T
        return sums - self.n * step
