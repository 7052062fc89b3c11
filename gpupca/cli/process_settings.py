"""Process-wide settings, for a process that runs only one command."""

import atexit
import gc
import os

from gpupca.util.limits import resolve_budget

_SMALL_BUDGET = 512 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def configure_process(memory: str | None) -> None:
    """Call before importing NumPy and pyarrow."""
    # Idle OpenBLAS threads busy-wait for 2^28 cycles, about 0.1 s, at start-up and after each product.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")
    atexit.register(gc.freeze)  # skips the collections at exit
    _configure_allocators(resolve_budget(memory))


def _configure_allocators(budget: int) -> None:
    """Allocators keep tens of megabytes of freed memory for reuse, which can exceed a small `budget`."""
    if budget >= _SMALL_BUDGET:
        return
    import ctypes
    import platform

    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold, libc = max(budget // 64, 1 << 18), ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * mmap_threshold)
