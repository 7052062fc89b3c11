"""Worker threads with one BLAS thread each, within the limits the process was given.

CPython raises a pending KeyboardInterrupt on entering a Python function, after a call into C, and at the end of
a loop body. Cleanup in a Python `__exit__` can therefore be skipped, and so can the release of a lock inside
`threading` or `concurrent.futures`. This module cleans up in `finally` blocks and waits on C primitives.
"""

import _thread
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any

from threadpoolctl import ThreadpoolController

from gpupca.util.limits import count_usable_cores

_max_threads: ContextVar[int] = ContextVar("gpupca_threads", default=sys.maxsize)


class _BlasLimit:
    """Keeps BLAS libraries at one thread while any scope is open, and restores their thread counts after."""

    def __init__(self) -> None:
        self.scopes: set[object] = set()
        self._lock = threading.RLock()
        self._saved_counts: dict[str, int] = {}  # by the path of each library that is lowered

    def synchronize(self, libraries: list[Any]) -> int:
        """Make `libraries` agree with `scopes`; a repeated call completes an interrupted one.

        Returns the smallest thread count that they have outside the scopes.
        """
        smallest_count = sys.maxsize
        try:
            self._lock.acquire()
            for library in libraries:
                count, path = library.get_num_threads() or 1, library.filepath
                if self.scopes and count > 1:
                    self._saved_counts[path] = count
                    _set_thread_count(library, 1)
                elif count == 1 and path in self._saved_counts:
                    count = self._saved_counts[path]
                    if not self.scopes:
                        _set_thread_count(library, count)
                if not self.scopes:
                    self._saved_counts.pop(path, None)
                smallest_count = min(smallest_count, count)
        finally:
            try:  # noqa: SIM105 (`suppress` is a Python call, which could be interrupted)
                self._lock.release()
            except RuntimeError:  # `acquire` was interrupted
                pass
        return smallest_count

    def reset_after_fork(self) -> None:
        self._lock = threading.RLock()
        if self.scopes or self._saved_counts:
            self.scopes.clear()
            _synchronize_limits()


class _ThreadBlasLimit(_BlasLimit, threading.local):
    """For MKL and OpenMP builds, whose thread count applies to the calling thread only."""


_process_limit, _thread_limit = _BlasLimit(), _ThreadBlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_limit.reset_after_fork)


@functools.cache
def _find_libraries(has_scipy_blas: bool) -> list[tuple[_BlasLimit, list[Any]]]:
    """Each limit with the loaded libraries that it controls. SciPy loads its own BLAS later than NumPy."""
    groups: dict[_BlasLimit, list[Any]] = {}
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        is_per_thread = library.internal_api == "mkl" or vars(library).get("threading_layer") == "openmp"
        groups.setdefault(_thread_limit if is_per_thread else _process_limit, []).append(library)
    return list(groups.items())


def _set_thread_count(library: Any, count: int) -> None:
    # OpenBLAS's public setter locks out other threads, under a lock that an interrupt can leave held.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


def _synchronize_limits() -> int:
    """Returns the smallest BLAS thread count that the caller set, even while a fit has lowered it."""
    groups = _find_libraries("scipy.linalg.lapack" in sys.modules)
    return min([limit.synchronize(libraries) for limit, libraries in groups], default=sys.maxsize)


def _hold_blas_limit() -> Generator[None]:
    scope, process_scopes, thread_scopes = object(), _process_limit.scopes, _thread_limit.scopes
    try:
        process_scopes.add(scope)
        thread_scopes.add(scope)
        _synchronize_limits()
        yield
    finally:
        try:
            process_scopes.discard(scope)
            thread_scopes.discard(scope)
            _synchronize_limits()
        except BaseException:
            thread_scopes.discard(scope)
            _synchronize_limits()
            raise


def limit_blas_to_one_thread() -> AbstractContextManager[Any]:
    """Lower the limit now, until the `with` block of the result ends. Scopes may nest and overlap."""
    # The C `__exit__` of IOBase calls `close`, which resumes the generator directly in its `finally` block.
    scope, holder = io.IOBase(), _hold_blas_limit()
    scope.close = holder.close  # type: ignore[method-assign]
    try:
        next(holder)
    except BaseException:
        holder.close()
        raise
    return scope


@functools.cache
def get_blas_names() -> frozenset[str]:
    """Such as "openblas". Apple's Accelerate is not among them."""
    groups = _find_libraries("scipy.linalg.lapack" in sys.modules)
    return frozenset(library.internal_api for _, libraries in groups for library in libraries)


def get_thread_count() -> int:
    """Follows CPU affinity, a container's quota, and BLAS limits set by the environment, joblib or the caller."""
    return min(count_usable_cores(), _max_threads.get(), _synchronize_limits())


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Cap the threads of work started from this thread, as a task that shares its machine must."""
    token = _max_threads.set(max(thread_count, 1))
    try:
        with limit_blas_to_one_thread():
            yield
    finally:
        _max_threads.reset(token)


def run_in_threads[T](tasks: Sequence[Callable[[], T]], stop: threading.Event) -> list[T]:
    """Run each task on its own thread, the first on this one, and raise the error of the earliest that fails.

    `stop` is set on leaving, and the other tasks are awaited.
    """
    outcomes: dict[int, tuple[Any, BaseException | None]] = {}
    wakeups: SimpleQueue[None] = SimpleQueue()

    def run_task(index: int) -> None:
        try:
            with limit_blas_to_one_thread():
                result = tasks[index]()
            outcomes[index] = result, None
        except BaseException as error:
            outcomes[index] = None, error
        wakeups.put(None)

    started_count = 0
    with limit_blas_to_one_thread():
        try:
            for index in range(1, len(tasks)):
                _thread.start_new_thread(copy_context().run, (run_task, index))
                started_count += 1
            results = [tasks[0]()]
            for index in range(1, len(tasks)):
                while index not in outcomes:
                    wakeups.get()
                result, error = outcomes[index]
                if error is not None:
                    raise error
                results.append(result)
            return results
        finally:
            stop.set()
            while len(outcomes) < started_count:
                wakeups.get()
