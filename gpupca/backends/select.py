"""Choosing the backend for a job. Work that stays on the host never imports CuPy."""

import os
import re
import sys
from typing import Any

import numpy as np

from gpupca.backends.base import Backend
from gpupca.backends.centring import Array, is_sparse
from gpupca.backends.cpu import CPU, NumpyBackend
from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.cuda.device import is_started, open_device, open_usable_device
from gpupca.backends.threads import get_thread_count
from gpupca.errors import DeviceError, InputError

_REQUEST = re.compile(r"auto|cpu|cuda(?::(\d+))?")
_DLPACK_CUDA = (2, 13)  # device and managed memory


def get_array_backend(array: Array) -> Backend:
    """The backend that holds a dense or sparse array, or a DLPack tensor."""
    if isinstance(array, np.ndarray):
        return CPU
    values: Array = getattr(array, "data", None) if is_sparse(array) else array
    cupy_array: Any = getattr(sys.modules.get("cupy"), "ndarray", ())  # another thread may be importing it
    if isinstance(values, cupy_array):
        return CudaBackend(open_device(values.device.id))
    if hasattr(type(array), "__dlpack_device__"):
        kind, index = array.__dlpack_device__()
        if kind in _DLPACK_CUDA:
            return CudaBackend(open_device(int(index)))
    return CPU


def select_backend(
    device: str | None, *, budget: int, data_backend: Backend = CPU, nbytes: float = 0, flops: float = 0
) -> tuple[Backend, str]:
    """The backend for a job of `flops` on `nbytes` of data held by `data_backend`, and the reason in words.

    `device` is the caller's option; None means `GPUPCA_DEVICE`, or else "auto". `budget` is for host memory.
    """
    request = device or os.environ.get("GPUPCA_DEVICE") or "auto"
    match = _REQUEST.fullmatch(request) if isinstance(request, str) else None
    if not match:
        raise InputError(f'device={request!r} is not known; use "auto", "cpu", "cuda" or "cuda:N".')
    cpu = CPU if budget == CPU.budget else NumpyBackend(budget)
    if request == "cpu":
        return cpu, "as requested"
    own = data_backend.device.index if isinstance(data_backend, CudaBackend) else None
    if request != "auto":
        return CudaBackend(open_usable_device(int(match[1]) if match[1] else own), budget), "as requested"
    if own is None and not _is_gpu_faster(nbytes, flops):
        return cpu, "a GPU would not save time on this job"
    try:
        backend = CudaBackend(open_usable_device(own), budget)
    except DeviceError as error:
        return cpu, str(error).rstrip(".")
    return backend, "the job is large enough to gain from a GPU" if own is None else "the data is on this GPU"


def _is_gpu_faster(nbytes: float, flops: float) -> bool:
    one_core_seconds = flops / tuning.CORE_FLOPS + nbytes / tuning.CORE_BYTES
    if one_core_seconds < tuning.CALL_SECONDS:
        return False
    gpu_seconds = (tuning.CALL_SECONDS if is_started() else tuning.START_SECONDS) + nbytes / tuning.LINK_BYTES
    return one_core_seconds > gpu_seconds and one_core_seconds / get_thread_count() > gpu_seconds
