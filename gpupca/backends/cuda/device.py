"""Finding CuPy and a GPU, and what this process knows about each device."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.launch import launch_kernel
from gpupca.errors import DeviceError
from gpupca.util.extras import format_install_command

_INSTALL = f"run {format_install_command('cuda13')} (cuda12 for drivers older than 580)"
_SPAWN = 'CUDA cannot be used in a process forked after it started; start workers with the "spawn" method.'
_MIN_PROBE_BYTES = 1 << 20
_ALLOCATION_ERROR = 2  # cudaErrorMemoryAllocation
_INITIALIZATION_ERROR = 3  # CUDA's status after a fork, whichever library had started it


class CudaDevice:
    """One GPU, and the way to CuPy for the rest of the package."""

    def __init__(self, cupy: Any, index: int) -> None:
        import cupyx

        self.xp, self.cupyx, self.index = cupy, cupyx, index
        self.handle = cupy.cuda.Device(index)
        attributes = self.handle.attributes
        self.processors: int = attributes["MultiProcessorCount"]
        ratio = attributes.get("SingleToDoublePrecisionPerfRatio", 32)
        self.fast_float64: bool = ratio <= tuning.FAST_FLOAT64_RATIO
        self.flops: float = self.processors * tuning.PROCESSOR_FLOPS / (1 if self.fast_float64 else ratio)
        self.int8_tensor_cores = int(self.handle.compute_capability) >= 75
        self.threads = self.processors * 2048  # enough to fill it
        # Its threads start on first use, and then serve every transfer.
        self.copy_executor = ThreadPoolExecutor(tuning.COPY_THREADS, "gpupca-copy")
        self.kernels: dict[Hashable, Any] = {}
        self.verified: dict[str, bool] = {}  # by strategy name: whether it passed its first-use check

    def get_memory_info(self) -> tuple[int, int]:
        """Bytes available now and in all, within any limit set on CuPy's pool."""
        with self.handle:
            pool = self.xp.get_default_memory_pool()
            free, total = self.handle.mem_info
            if not self.uses_default_pool():
                return self._probe_available_bytes(free, total), total
            limit = pool.get_limit() or total
            return max(0, min(free + pool.free_bytes(), limit - pool.used_bytes())), min(total, limit)

    def uses_default_pool(self) -> bool:
        """False under another allocator, such as RMM's after `import cuml`."""
        return bool(self.xp.cuda.get_allocator() == self.xp.get_default_memory_pool().malloc)

    def _probe_available_bytes(self, free: int, total: int) -> int:
        """The driver counts another allocator's idle pool as used. Where that may be most of the device, try
        growing allocations until one fails."""
        if free > total // 4:
            return free
        with contextlib.suppress(MemoryError, RuntimeError):
            while (size := max(free * 3 // 2, _MIN_PROBE_BYTES)) < total:
                self.xp.empty(size, np.uint8)
                free = size
        return free

    def is_out_of_memory(self, error: BaseException) -> bool:
        """RMM raises a plain `MemoryError`, and `cudaMalloc` a status; NumPy raises a subclass for host memory."""
        if isinstance(error, self.xp.cuda.runtime.CUDARuntimeError):
            return bool(error.status == _ALLOCATION_ERROR)
        if isinstance(error, self.xp.cuda.memory.OutOfMemoryError):
            return True
        return type(error) is MemoryError and not self.uses_default_pool()

    @functools.cached_property
    def self_test_error(self) -> str | None:
        """Why the device cannot compute. CuPy loads NVRTC, cuBLAS and cuSOLVER only on first use."""
        try:
            with self.handle:
                matrix = self.xp.asarray(np.array([[2.0, 0.0], [1.0, 2.0]]))
                launch_kernel(self, "mirror", 4, matrix, 2)
                values = self.xp.linalg.eigh(matrix @ matrix)[0].get()
        except Exception as error:
            if isinstance(error, MemoryError) or "ALLOC" in str(error).upper():  # raised, so not remembered
                hint = 'free some of its memory or use device="cpu"'
                raise DeviceError(f"GPU {self.index} is full ({_summarize_error(error)}); {hint}.") from None
            return (
                f"GPU {self.index} failed a first small computation ({_summarize_error(error)}); {_INSTALL}."
            )
        if not np.allclose(values, [1, 9]):
            return f"GPU {self.index} got a first small computation wrong; check its driver."
        return None


@dataclass
class ProcessState:
    devices: dict[int, CudaDevice] = field(default_factory=dict)
    startup_error: str | None = None  # why there is no CUDA, so that looking is paid for once


process = ProcessState()


def _disable_after_fork() -> None:
    # The devices stay: freeing their kernels would call into CUDA.
    if process.devices:
        process.startup_error = _SPAWN


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_after_fork)


def is_started() -> bool:
    return bool(process.devices)


def _summarize_error(error: Exception) -> str:
    lines = (line.strip() for line in str(error).splitlines())
    return f"{type(error).__name__}: {next((line for line in lines if line.strip('=')), '')}"


def _find_startup_error() -> str | None:
    try:
        import cupy
    except ImportError as error:
        return f"CuPy cannot be imported ({_summarize_error(error)}); {_INSTALL}."
    try:
        cupy.cuda.runtime.getDeviceCount()  # raises where there is no device
        cupy.cuda.runtime.getDevice()
    except (RuntimeError, ImportError) as error:
        if getattr(error, "status", None) == _INITIALIZATION_ERROR:
            return _SPAWN
        return (
            f"CuPy finds no GPU ({_summarize_error(error)}); install an NVIDIA driver (580 or later for CUDA 13, "
            "525 for CUDA 12), and start a container with --gpus all."
        )
    return None


def open_device(index: int | None = None) -> CudaDevice:
    """GPU number `index`, or the caller's current one."""
    if not process.devices and not process.startup_error:
        process.startup_error = _find_startup_error()
    if process.startup_error:
        raise DeviceError(process.startup_error)
    import cupy

    index = cupy.cuda.runtime.getDevice() if index is None else index
    if index not in process.devices:
        count = cupy.cuda.runtime.getDeviceCount()
        if index >= count:
            raise DeviceError(
                f'There is no GPU {index}: CUDA sees {count}; use "cuda:0" to "cuda:{count - 1}".'
            )
        process.devices.setdefault(index, CudaDevice(cupy, index))
    return process.devices[index]


def open_usable_device(index: int | None = None) -> CudaDevice:
    """Like `open_device`, and sure that the device can compute."""
    device = open_device(index)
    if device.self_test_error:
        raise DeviceError(device.self_test_error)
    return device
