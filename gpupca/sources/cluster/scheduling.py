"""Submitting tasks to Dask, and waiting for them."""

from __future__ import annotations

import itertools
import queue
import sys
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from gpupca.sources.cluster.connection import wait_for_worker, wrap_cluster_errors
from gpupca.util.progress import show_progress

if TYPE_CHECKING:
    from distributed import Client, Future

_POLL_INTERVAL = 1.0  # seconds without a finished task, after which the workers are counted
_FETCH_TIMEOUT = 5.0  # seconds


def compute_keys(
    graph: Mapping[Hashable, Any],
    keys: Sequence[Hashable],
    client: Client | None,
    progress_keys: Sequence[Hashable] = (),
    label: str = "",
    row_count: int | None = None,
) -> list[Any]:
    """The values of `keys`. Each of `progress_keys` is a task that returns a part of `row_count`.

    Without `client`, Dask's configuration chooses the scheduler, and Dask waits for workers without a timeout.
    """
    from dask.base import get_scheduler
    from dask.callbacks import Callback
    from dask.threaded import get as get_with_threads

    get: Any = client.get if client else get_scheduler() or get_with_threads
    owner: Any = getattr(get, "__self__", None)
    is_distributed = isinstance(owner, getattr(sys.modules.get("distributed"), "Client", ()))
    requested, counted = [*keys, *progress_keys], set(progress_keys)
    with show_progress(label, row_count, bool(counted)) as advance:
        if not is_distributed:
            callback = Callback(posttask=lambda key, result, *_: key in counted and advance(result))
            with callback if counted else nullcontext():
                return list(get(graph, requested)[: len(keys)])
        if not (client or counted):  # `get` alone can be called from inside a task
            with wrap_cluster_errors(owner), _ignore_large_graph_warning():
                return get(graph, requested)
        with _open_pending_futures(owner, has_timeout=client is not None) as pending:
            futures = get(graph, requested, sync=False)
            for index, future in enumerate(futures):
                pending.add(future, index)
            results = {}
            while pending:
                future, index = pending.pop_finished()
                if index < len(keys):
                    results[index] = pending.fetch_result(future)
                else:
                    advance(pending.fetch_result(future))
            return [results[index] for index in range(len(keys))]


def run_calls(
    client: Client, calls: Sequence[Callable[[], Any]], on_done: Callable[[int], object]
) -> list[Any]:
    """The results of calls that have side effects. `on_done` gets the index of each as it ends.

    Dask cannot stop a running task. So few are submitted at a time, and an error waits for the running ones.
    """
    results: dict[int, Any] = {}
    errors: dict[int, Exception] = {}
    name, unsubmitted = f"gpupca_shard-{uuid.uuid4().hex}", enumerate(calls)
    with _open_pending_futures(client, has_timeout=True) as pending:
        while True:
            free_slots = 0 if errors else 2 * max(sum(client.nthreads().values()), 1) - len(pending)
            for index, call in itertools.islice(unsubmitted, max(free_slots, 0)):
                pending.add(client.submit(call, key=(name, index)), index)
            if not pending:
                break
            future, index = pending.pop_finished()
            try:
                results[index] = pending.fetch_result(future)
            except Exception as error:
                errors[index] = error
            future.release()  # or Dask would run it again if the worker that holds its result died
            on_done(index)
        if errors:
            raise errors[min(errors)]
    return [results[index] for index in range(len(calls))]


class _PendingFutures:
    """Futures in the order in which they finish."""

    def __init__(self, client: Client, has_timeout: bool) -> None:
        self._client, self._has_timeout = client, has_timeout
        self._finished: queue.SimpleQueue[tuple[Future, int]] = queue.SimpleQueue()
        self._pending_count = 0
        self.futures: list[Future] = []

    def __len__(self) -> int:
        return self._pending_count

    def add(self, future: Future, index: int) -> None:
        self.futures.append(future)
        self._pending_count += 1
        future.add_done_callback(lambda _: self._finished.put((future, index)))

    def pop_finished(self) -> tuple[Future, int]:
        while True:
            try:
                item = self._finished.get(timeout=_POLL_INTERVAL)
            except queue.Empty:
                self._check_cluster()
            else:
                self._pending_count -= 1
                return item

    def fetch_result(self, future: Future) -> Any:
        """A finished task's result can still be lost with its worker. The timeout grows for large results."""
        timeout = _FETCH_TIMEOUT
        while True:
            try:
                return future.result(timeout)
            except TimeoutError:
                if future.status == "error":  # the task's own
                    raise
                self._check_cluster()
                timeout *= 2

    def _check_cluster(self) -> None:
        if self._client.status != "running":
            raise ConnectionError("The client has lost its scheduler.")
        if self._has_timeout:
            wait_for_worker(self._client)


@contextmanager
def _open_pending_futures(client: Client, *, has_timeout: bool) -> Iterator[_PendingFutures]:
    """With `has_timeout`, a wait fails once the cluster has had no worker for `WORKER_TIMEOUT`."""
    pending = _PendingFutures(client, has_timeout)
    with wrap_cluster_errors(client), _ignore_large_graph_warning():
        try:
            yield pending
        finally:
            for future in pending.futures:  # a traceback would keep them alive, and their tasks running
                future.release()


@contextmanager
def _ignore_large_graph_warning() -> Iterator[None]:
    """Dask advises scattering large arguments, but scattered data is lost with the worker that holds it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield
