"""The memory half of the CuPy backend: scopes, capacity, block sizes, and where inputs and results live."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gpupca.backends.base import Backend
from gpupca.backends.centring import Array, Blocks, is_sparse
from gpupca.backends.cpu import CPU
from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.block_loader import BlockLoader, count_stored_bytes, is_on_host, to_host
from gpupca.backends.cuda.device import CudaDevice
from gpupca.backends.cuda.transfer import download_rows, floor_power_of_two, get_transfer_dtype
from gpupca.errors import BudgetError
from gpupca.util.sizes import format_bytes

_TEMPORARIES = 8  # block-sized arrays that a pass may hold at once
_MIN_BLOCK_BYTES = 1 << 16


class CudaMemoryBackend(Backend):
    def __init__(self, device: CudaDevice, budget: int | None = None) -> None:
        self.device, self.xp, self.budget = device, device.xp, budget or CPU.budget
        self.stream_buffer_bytes = tuning.STREAM_BUFFER_BYTES
        self._loader, self._depth = BlockLoader(device, self.budget), 0

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        self._depth += 1
        try:
            # Without this errstate, CuPy returns whatever a failed factorisation left behind.
            with self.device.handle, self.device.cupyx.errstate(linalg="raise"), np.errstate(all="ignore"):
                yield
        except BaseException as error:
            if self._depth > 1:
                raise
            self._release_device_memory(error)
            if not self.device.is_out_of_memory(error):
                raise
            free, total = map(format_bytes, self.device.get_memory_info())
            raise BudgetError(
                f"The job does not fit on GPU {self.device.index}, which has {free} of {total} free. {error} "
                'Free some of its memory, ask for fewer components, or use device="cpu".'
            ) from None
        finally:
            self._depth -= 1
            if not self._depth:
                self._loader.release()

    def _release_device_memory(self, error: BaseException | None) -> None:
        """A traceback keeps its frames' arrays alive, and a notebook keeps the traceback."""
        self._loader.release()
        while error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        with self.device.handle:
            self.xp.get_default_memory_pool().free_all_blocks()

    def asarray(self, array: Array) -> Array:
        if self._loader.is_resident(array):
            return array
        with self.device.handle:
            return self._loader.upload_arrays(np.asarray(to_host(array)))[0]

    def to_host(self, array: Array) -> Array:
        return to_host(array)

    @functools.cached_property
    def _block_bytes(self) -> int:
        """Bytes for one block. Only a shortage of memory changes it, so reruns add up in the same order."""
        free, total = self.device.get_memory_info()
        available_bytes = min(tuning.BLOCK_BYTES, total // 32, free // (2 * _TEMPORARIES))
        return floor_power_of_two(max(available_bytes, _MIN_BLOCK_BYTES))

    def get_capacity(self, budget: int) -> int:
        return max(self.device.get_memory_info()[0] - _TEMPORARIES * self._block_bytes, 0)

    def choose_block_rows(self, data: Array, dtype: np.dtype, *, square: int = 0, dense: bool = True) -> int:
        n, d = data.shape
        if n * d * 8 <= _MIN_BLOCK_BYTES:
            return _MIN_BLOCK_BYTES // (8 * d)
        if is_sparse(data) and not dense:
            # Transposing a block sorts its entries, and a product has a dense row for each of its rows.
            return max(1, min(n * (self._block_bytes // 32) // max(data.nnz, 1), self._block_bytes >> 11))
        rows = self._block_bytes // (8 * d)
        if not self._loader.is_resident(data):
            rows = min(rows, tuning.HOST_BLOCK_BYTES // (d * get_transfer_dtype(data.dtype).itemsize))
        return rows - rows % 4096 if rows > 4096 else max(rows, 1)  # whole runs of a strategy

    def iter_blocks(self, data: Array, rows: int) -> Blocks:
        return self._loader.iter_blocks(data, rows)

    def cache_on_device(self, data: Array) -> Array:
        """The data stays where it is, and the first pass over it leaves a copy on the device."""
        if is_sparse(data) and not self._loader.is_resident(data):
            data = to_host(data)  # CuPy's sparse methods cannot reach a matrix on another device
        if (is_on_host(data) or self._loader.is_resident(data)) and not self._loader.is_cached(data):
            available_bytes = self.get_capacity(0)
            solver_bytes = min(6 * 8 * min(data.shape) ** 2, available_bytes // 2)
            if count_stored_bytes(data) * (3 if is_sparse(data) else 1) <= available_bytes - solver_bytes:
                self._loader.request_cache(data)
        return data

    def map_rows[T](
        self,
        data: Array,
        rows: int,
        width: int,
        dtype: np.dtype,
        work: Callable[[Iterator[tuple[Array, Array]]], T],
    ) -> tuple[Array, list[T]]:
        n = data.shape[0]
        if self._loader.is_resident(data):
            return super().map_rows(data, rows, width, dtype, work)
        if n * width * dtype.itemsize < tuning.DIRECT_BYTES:
            out, results = super().map_rows(data, rows, width, dtype, work)
            out = out.get()
        else:
            out = np.empty((n, width), dtype)
            rows = max(1, min(rows, self._block_bytes // (width * dtype.itemsize)))
            parts = ((block, out[span]) for span, block in self.iter_blocks(data, rows))
            results = [work(download_rows(self.device, self.budget, parts))]
        if not is_on_host(data):
            with (data.data if is_sparse(data) else data).device:
                out = self.xp.asarray(out)
        return out, results

    def take_rows(self, data: Array, rows: np.ndarray) -> np.ndarray:
        with self.device.handle:  # the job itself may be running elsewhere
            return super().take_rows(data, rows)
