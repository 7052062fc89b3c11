"""Control group limits, and BLAS thread limits under concurrency, interrupts and fork."""

import inspect
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.linalg  # noqa: F401 (loads a second BLAS)
from threadpoolctl import ThreadpoolController

from gpupca.backends.threads import get_thread_count, limit_blas_to_one_thread, run_in_threads
from gpupca.util import limits

V1_MEMBERSHIP = "5:memory:/slurm/job\n4:cpu,cpuacct:/jobs/job\n1:name=systemd:/other\n0::/other\n"
V1_UNLIMITED = "9223372036854771712"
CGROUPS = {
    "v2-container": ("0::/\n", {"memory.max": "1000000\n", "cpu.max": "150000 100000\n"}),
    "v2-ancestor": (
        "0::/a/b\n",
        {"a/memory.max": "1000000", "a/b/memory.max": "max", "a/cpu.max": "2 1", "a/b/cpu.max": "max 1"},
    ),
    "v1-container": (
        V1_MEMBERSHIP,
        {
            "memory/memory.limit_in_bytes": "1000000",
            "cpu/cpu.cfs_quota_us": "2",
            "cpu/cpu.cfs_period_us": "1",
        },
    ),
    "v1-slurm": (
        V1_MEMBERSHIP,
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": "10",
            "memory/slurm/job/memory.limit_in_bytes": "1000000",
            "cpu/jobs/cpu.cfs_quota_us": "20000",
            "cpu/jobs/cpu.cfs_period_us": "10000",
            "cpu/jobs/job/cpu.cfs_quota_us": "-1",
            "cpu/jobs/job/cpu.cfs_period_us": "100000",
        },
    ),
}


@pytest.mark.parametrize(("membership", "files"), CGROUPS.values(), ids=CGROUPS)
def test_cgroup_limits_apply(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for name in "get_total_memory", "_get_cpu_quota":
        monkeypatch.setattr(limits, name, getattr(limits, name).__wrapped__)
    assert (limits.get_default_budget(), limits.count_usable_cores()) == (500_000, 2)


@pytest.fixture
def get_blas_counts():
    """Sets OpenBLAS to 2 threads, and gives a function that returns the set of its thread counts."""
    controller = ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")
    if not controller.lib_controllers:
        pytest.skip("needs a BLAS with a process-wide thread count")
    with controller.limit(limits=2):
        yield lambda: {library.num_threads for library in controller.lib_controllers}


def test_limit_lasts_until_the_last_scope_closes(get_blas_counts):
    thread_count = get_thread_count()
    with ThreadPoolExecutor(1) as pool:
        with limit_blas_to_one_thread():
            other_scope = pool.submit(limit_blas_to_one_thread).result()
        assert get_blas_counts() == {1} and get_thread_count() == thread_count
        pool.submit(other_scope.close).result()
    assert get_blas_counts() == {2}


def interrupt_at(point, function):
    """Raise KeyboardInterrupt at the signal check number `point` of `function`. Returns the exception."""
    events = itertools.count()

    def count_event(frame, event, argument):
        del argument  # a real interrupt's traceback does not keep the called C method alive
        # Closing a generator is reported as a call, but handles no signal.
        in_generator = event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR
        if event in ("call", "c_return") and not in_generator and next(events) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(count_event)
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)


def enter_nested_scopes():
    with limit_blas_to_one_thread(), limit_blas_to_one_thread():
        get_thread_count()


def run_two_tasks():
    return run_in_threads([int, int], threading.Event())


@pytest.mark.parametrize("function", [enter_nested_scopes, run_two_tasks])
def test_interrupt_leaves_no_limit_and_no_lock(function, get_blas_counts):
    function()
    for point in itertools.count():
        interrupt = interrupt_at(point, function)  # kept with its traceback, as a notebook keeps it
        if interrupt is None:
            break
        thread = threading.Thread(target=enter_nested_scopes, daemon=True)
        if function is enter_nested_scopes:
            assert get_blas_counts() == {2}, point
        thread.start()
        thread.join(10)
        assert not thread.is_alive(), point
        deadline = time.monotonic() + 10  # a worker whose start was interrupted is not awaited
        while get_blas_counts() != {2}:
            assert time.monotonic() < deadline, point
    assert point > 20


def test_earliest_error_is_raised_after_all_tasks_end():
    stop, finished = threading.Event(), []
    tasks = [int, lambda: 1 / 0, lambda: [][0], lambda: finished.append(stop.wait(10))]
    with pytest.raises(ZeroDivisionError):
        run_in_threads(tasks, stop)
    assert finished == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_has_the_original_limit(get_blas_counts):
    with limit_blas_to_one_thread():
        if not (pid := os.fork()):
            try:
                os._exit(0 if run_two_tasks() == [0, 0] and get_blas_counts() == {2} else 1)
            finally:
                os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
