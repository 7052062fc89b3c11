"""Measurements other than elapsed time: peak memory, kernel profiles, and host time on the CuPy double."""

import contextlib
import ctypes
import functools
import inspect
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def read_memory(field: str, process_id: int | str = "self") -> int:
    """Return `field` of Linux's process status in bytes, or 0 if it is unavailable."""
    try:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process_id}/status").read_text())[1])
    except (OSError, TypeError):
        return 0


def track_host_memory() -> Callable[[], int]:
    """Return a function that gives the peak resident size above the current one."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)  # otherwise freed pages are reused without being counted
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_bytes = read_memory("VmRSS")
    return lambda: max(0, read_memory("VmHWM") - initial_bytes)


def track_device_memory(cupy: Any) -> Callable[[], int]:
    """Return a function that gives the growth of CuPy's and torch's memory pools."""
    pool, torch = cupy.get_default_memory_pool(), sys.modules.get("torch")
    pool.free_all_blocks()
    if torch:
        torch.cuda.empty_cache()

    def count_reserved_bytes() -> int:
        return pool.total_bytes() + (torch.cuda.memory_reserved() if torch else 0)

    initial_bytes = count_reserved_bytes()
    return lambda: max(0, count_reserved_bytes() - initial_bytes)


def run_process(command: list[Any], log_path: Path, **options: Any) -> int:
    """Run `command` and return its peak resident bytes. Polls, as `ru_maxrss` includes the parent's peak."""
    peak_bytes = 0
    with log_path.open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
        )
        while process.poll() is None:
            peak_bytes = read_memory("VmHWM", process.pid) or peak_bytes
            time.sleep(0.004)
    if process.returncode:
        raise RuntimeError(f"status {process.returncode}: {read_last_line(log_path)}")
    return peak_bytes


def read_last_line(path: Path) -> str:
    return path.read_text().strip().rpartition("\n")[2]


def profile_kernels(call: Callable[[], Any]) -> list[tuple[str, int, float]]:
    """Return the name, launch count and seconds of each kernel or copy, longest first. CUPTI sees CuPy's too."""
    import torch

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    kernels = [
        (event.key, event.count, event.self_device_time_total / 1e6) for event in profiler.key_averages()
    ]
    return sorted((kernel for kernel in kernels if kernel[2]), key=lambda kernel: -kernel[2])


class _DoubleClock(threading.local):
    seconds = 0.0  # that this thread has spent inside the double
    is_inside = False


_double_clock = _DoubleClock()


def read_clock() -> float:
    """pytest-benchmark's timer: elapsed seconds, less those spent inside the CuPy double."""
    return time.perf_counter() - _double_clock.seconds


def _exclude_from_clock(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _double_clock.is_inside:
            return function(*args, **kwargs)
        _double_clock.is_inside, start = True, time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            _double_clock.is_inside = False
            _double_clock.seconds += time.perf_counter() - start

    wrapper.is_excluded = True
    return wrapper


def enter_double(stack: contextlib.ExitStack) -> Any:
    """Replace CuPy by the tests' double until `stack` closes, and return the fake device."""
    from tests.cupy_double import pretend_gpu

    fake_device = stack.enter_context(pretend_gpu())
    modules = [module for name, module in sys.modules.items() if name.startswith("cupy")]
    modules = [module for module in modules if "__file__" not in vars(module)]  # not the installed CuPy's
    members = [member for module in modules for member in vars(module).values() if inspect.isclass(member)]
    for owner in modules + [member for member in members if member.__module__.startswith("tests.")]:
        for name, function in list(vars(owner).items()):
            if inspect.isfunction(function) and not hasattr(function, "is_excluded"):
                setattr(owner, name, _exclude_from_clock(function))
    return fake_device
