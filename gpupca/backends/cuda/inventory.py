"""What CUDA this machine has, as plain values."""

from __future__ import annotations

from typing import Any

from gpupca.backends.cuda.device import CudaDevice, open_device, open_usable_device
from gpupca.backends.cuda.strategy_selection import STRATEGIES, is_verified
from gpupca.errors import DeviceError


def collect_inventory() -> dict[str, Any]:
    """Versions and devices. `problem`, here and in each device, says why it is unusable, or is None."""
    try:
        cupy = open_device().xp
    except DeviceError as error:
        return {"problem": str(error), "devices": []}
    runtime = cupy.cuda.runtime
    return {
        "problem": None,
        "cupy": cupy.__version__,
        "driver": _format_version(runtime.driverGetVersion()),
        "runtime": _format_version(runtime.runtimeGetVersion()),
        "devices": [_describe_device(open_device(index)) for index in range(runtime.getDeviceCount())],
    }


def _format_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _describe_device(device: CudaDevice) -> dict[str, Any]:
    capability = device.handle.compute_capability
    facts = {
        "device": f"cuda:{device.index}",
        "name": device.xp.cuda.runtime.getDeviceProperties(device.index)["name"].decode(),
        "capability": f"{capability[:-1]}.{capability[-1]}",
        "fast_float64": device.fast_float64,
    }
    try:
        free, total = open_usable_device(device.index).get_memory_info()
    except DeviceError as error:
        return facts | {"problem": str(error)}
    return facts | {
        "problem": None,
        "free_bytes": free,
        "total_bytes": total,
        "routes": _check_strategies(device),
    }


def _check_strategies(device: CudaDevice) -> dict[str, bool]:
    """Whether each strategy that the device supports, other than the plain one, matches NumPy."""
    unsupported = ("plain",) if device.int8_tensor_cores else ("plain", "slices", "bytes")
    with device.handle:
        return {name: is_verified(device, name) for name in STRATEGIES if name not in unsupported}
