"""The cores and memory this process may use, including the limits of a container or a batch scheduler."""

import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from gpupca.util.sizes import parse_bytes

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def _read_text(path: Path) -> str:
    """The content of `path`, or "" if it is absent or unreadable."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _read_cgroup_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """The numbers in `file_names`, for this process's control group and each ancestor that sets a limit.

    `controller` names a cgroup v1 hierarchy, or is "" for the single hierarchy of v2.
    """
    for line in _read_text(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, group_path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(group_path.lstrip("/"))
            for directory in (_CGROUP_ROOT / controller / path for path in (group, *group.parents)):
                fields = " ".join(_read_text(directory / name) for name in file_names).split()
                if fields and fields[0].isdigit():  # "max" and "-1" mean no limit
                    yield [int(field) for field in fields]


def _get_physical_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@functools.cache
def get_total_memory() -> int:
    limits = (*_read_cgroup_limits("", "memory.max"), *_read_cgroup_limits("memory", "memory.limit_in_bytes"))
    return min([_get_physical_memory(), *(limit for (limit,) in limits)])


def get_default_budget() -> int:
    """Half the memory. It follows the limit, not what is free now, so that a rerun gets the same plan."""
    return get_total_memory() // 2


def resolve_budget(memory: int | str | None) -> int:
    """The bytes that the caller's `memory` option allows."""
    return get_default_budget() if memory is None else parse_bytes(memory)


@functools.cache
def _get_cpu_quota() -> float:
    pairs = (
        *_read_cgroup_limits("", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min((math.ceil(quota / period) for quota, period in pairs), default=math.inf)


def count_usable_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(core_count, _get_cpu_quota()))
