"""The floating-point strategies for the scatter matrix. A strategy takes `CentredBlock`s and never synchronises."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from gpupca.backends.base import Sums
from gpupca.backends.centring import Array
from gpupca.backends.cuda import blas
from gpupca.backends.cuda.device import CudaDevice
from gpupca.backends.cuda.launch import CentredBlock, is_column_major, launch_kernel
from gpupca.backends.cuda.transfer import floor_power_of_two

EPS64 = float(np.finfo(np.float64).eps)
_SHORTEST_RUN, _LONGEST_RUN = 256, 4096  # rows that are summed one by one before they are added to a total


class ScatterConfig(NamedTuple):
    device: CudaDevice
    shape: tuple[int, int]  # of all blocks together
    dtype: np.dtype  # of the products
    available_bytes: int  # for any one temporary array


class ScatterStrategy(ABC):
    BYTES_PER_VALUE = 8
    """The size of its temporary copy of a block; 0 if it reads blocks in place."""

    def __init__(self, config: ScatterConfig) -> None:
        self.config, self.device, self.xp = config, config.device, config.device.xp
        self.n, self.d = config.shape

    @abstractmethod
    def add_block(self, block: CentredBlock) -> None: ...

    @abstractmethod
    def compute_sums(self) -> Sums:
        """The totals of all blocks. `count` and `rows` ignore the weights."""

    def build_sums(self, sums: Array, products: Array, peak: Array, run: int) -> Sums:
        """The result of adding `run` terms at a time in `config.dtype`. `peak` bounds each such sum of squares.

        A GPU adds a run's terms one by one, so each that follows a huge one can lose a quarter eps of it.
        """
        eps = float(np.finfo(self.config.dtype).eps)
        squares = products.diagonal() if products.ndim == 2 else products
        noise = (eps + 16 * EPS64) * squares + eps * run / 4 * peak  # the 16 is for adding up the runs
        return Sums(float(self.n), self.n, sums, products, noise, eps * max(1, run / _SHORTEST_RUN))


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def choose_lane_count(device: CudaDevice, shape: tuple[int, int], available_bytes: int) -> int:
    """Threads per column: enough to fill the device, with at least 8 rows and memory for two totals each."""
    rows, d = shape
    return max(1, min(device.threads // d, rows // 8, available_bytes // (16 * d)))


class Diagonal(ScatterStrategy):
    """Column sums and squares alone, in float64 and in one read."""

    BYTES_PER_VALUE = 0

    def __init__(self, config: ScatterConfig) -> None:
        super().__init__(config)
        self.lanes, self.run = choose_lane_count(self.device, config.shape, config.available_bytes), 1
        self.partial_sums = self.xp.zeros((2, self.lanes, self.d))

    def add_block(self, block: CentredBlock) -> None:
        launch_kernel(self.device, "moments", self.lanes * self.d, block, self.lanes, self.partial_sums)
        self.run = max(self.run, -(-len(block.values) // self.lanes))

    def compute_sums(self) -> Sums:
        sums, squares = self.partial_sums[0], self.partial_sums[1]
        if self.lanes == 1:
            return self.build_sums(sums[0], squares[0], squares[0], self.run)
        return self.build_sums(sums.sum(axis=0), squares.sum(axis=0), squares.max(axis=0), self.run)


class Plain(ScatterStrategy):
    """One kernel centres, widens and sums a block, and `dsyrk` multiplies it. The fallback for the others."""

    def __init__(self, config: ScatterConfig) -> None:
        super().__init__(config)
        # Longer runs are faster. With 256 or more of them, the rounding in each hardly shows in the total.
        self.run = min(max(floor_power_of_two(self.n // 256), _SHORTEST_RUN), _LONGEST_RUN)
        self.lanes = choose_lane_count(self.device, config.shape, config.available_bytes)
        self.partial_sums = self.xp.zeros((self.lanes, self.d))
        self.total, self.peak = self.xp.zeros((self.d, self.d)), self.xp.zeros(self.d)

    def add_block(self, block: CentredBlock) -> None:
        order = "F" if is_column_major(block.values) else "C"
        centred = self.xp.empty(block.values.shape, self.config.dtype, order)
        launch_kernel(
            self.device, "centre", self.lanes * self.d, block, self.lanes, centred, self.partial_sums
        )
        self.add_product(centred)

    def add_product(self, centred: Array) -> None:
        part = self.xp.empty((1, self.d, self.d))
        for start in range(0, len(centred), self.run):
            blas.compute_lower_product(self.device, centred[start : start + self.run], part[0])
            self.fold_parts(part)

    def fold_parts(self, parts: Array) -> None:
        launch_kernel(self.device, "fold", self.d**2, parts, len(parts), self.d, self.total, self.peak)

    def compute_sums(self) -> Sums:
        launch_kernel(self.device, "mirror", self.d**2, self.total, self.d)
        return self.build_sums(self.partial_sums.sum(axis=0), self.total, self.peak, min(self.run, self.n))


class Split(Plain):
    """Many runs in one batched product (split-K), since one product with few columns leaves the device idle.

    It also serves float32 arithmetic, where short runs keep the rounding as small as on the CPU.
    """

    def add_product(self, centred: Array) -> None:
        rows, d = centred.shape
        max_count = min(max(1, self.config.available_bytes // (d * d * centred.itemsize)), 1 << 15)
        start = 0
        while start < rows:
            run = min(self.run, rows - start)
            count = min((rows - start) // run, max_count)
            runs = centred[start : start + count * run].reshape(count, run, d).transpose(0, 2, 1)
            parts = self.xp.empty((count, d, d), centred.dtype)
            blas.multiply_batched(self.device, runs, runs, parts)
            self.fold_parts(parts)
            start += count * run


class Narrow(ScatterStrategy):
    """One fused float64 kernel, which reads the data once and writes no centred copy. See `narrow.cu`."""

    BYTES_PER_VALUE = 0
    THREADS = 288  # two teams of 136 at 64 columns
    WIDEST = 92  # one team of 276

    def __init__(self, config: ScatterConfig) -> None:
        super().__init__(config)
        self.groups = -(-self.d // 4)
        self.pairs, self.lanes = self.groups * (self.groups + 1) // 2, self.THREADS // (4 * self.groups)
        self.teams, self.tile, self.run = self.THREADS // self.pairs, 8 * self.lanes, 0
        blocks = min(
            6 * config.device.processors,
            -(-self.n // self.tile),
            config.available_bytes // (17 * 8 * self.THREADS),
        )
        self.partial_sums = self.xp.zeros((max(blocks, 1), 17, self.THREADS))

    def add_block(self, block: CentredBlock) -> None:
        blocks = len(self.partial_sums)
        constants = {"GROUPS": self.groups, "THREADS": self.THREADS}
        launch_kernel(self.device, "narrow", blocks * self.THREADS, block, self.partial_sums, **constants)
        self.run = max(self.run, -(-len(block.values) // (blocks * self.tile)) * -(-self.tile // self.teams))

    def compute_sums(self) -> Sums:
        def group_by_team(partial_sums: Array) -> Array:
            return partial_sums[:16, : self.teams * self.pairs].reshape(16, self.teams, self.pairs)

        total, indices = self.partial_sums.sum(axis=0), self.xp.asarray(self._get_product_indices())
        products = group_by_team(total).sum(axis=1).ravel()[indices]
        peak = group_by_team(self.partial_sums.max(axis=0)).max(axis=1).ravel()[indices.diagonal()]
        sums = total[16, : self.lanes * 4 * self.groups].reshape(self.lanes, -1).sum(axis=0)[: self.d]
        return self.build_sums(sums, products, peak, self.run)

    def _get_product_indices(self) -> np.ndarray:
        """(d, d): where each product lies in a team's (4, 4, pairs) totals."""
        member, group = np.divmod(np.arange(self.d), self.groups)
        indices = (4 * member[:, None] + member) * self.pairs + (group * (group + 1) // 2)[:, None] + group
        rank = 4 * group + member
        return np.where(rank[:, None] >= rank, indices, indices.T)
