"""Reading on threads: ahead of the computation, and several parts at once."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from gpupca.backends.threads import get_thread_count
from gpupca.sources.files.shard import ReadContext, count_bytes


def create_thread_pool(thread_count: int, name: str) -> ThreadPoolExecutor:
    """Its threads inherit the caller's context variables, which hold any limit on threads."""
    variables = list(copy_context().items())
    return ThreadPoolExecutor(
        thread_count, f"gpupca-{name}", lambda: [var.set(value) for var, value in variables]
    )


def prefetch[T](items: Generator[T], context: ReadContext) -> Iterator[T]:
    """Produce each item on a thread while the caller works on the previous one."""
    pool = create_thread_pool(1, "read")
    try:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
    finally:
        context.cancelled.set()
        # Closing `items` on this thread could fail: after Ctrl-C, the pool's thread may still be running it.
        with suppress(RuntimeError):  # the interpreter is exiting
            pool.submit(items.close)
        pool.shutdown()


def _count_block_bytes(block: Any) -> int:
    return count_bytes(block.data, block.labels)


def chain_parallel(
    parts: Iterable[tuple[float, Generator[Any]]],
    available_bytes: int,
    count_item_bytes: Callable[[Any], int] = _count_block_bytes,
) -> Generator[Any]:
    """The items of each part in order. Parts come with an estimate of their size in bytes.

    While one part is consumed, threads read ahead in as many later ones as fit `available_bytes`.
    """
    thread_count = get_thread_count()
    pool, pending = create_thread_pool(max(thread_count - 1, 1), "parse"), deque[_ReadAhead]()
    try:
        for size, part in parts:
            is_serial = thread_count == 1 or 2 * size > available_bytes
            while pending and (
                is_serial
                or len(pending) > thread_count
                or sum(each.size for each in pending) + size > available_bytes
            ):
                yield from pending[0].iter_items()
                pending.popleft()
            if is_serial:
                yield from part
            else:
                pending.append(_ReadAhead(pool, part, size, count_item_bytes))
        while pending:
            yield from pending[0].iter_items()
            pending.popleft()
    finally:
        for each in pending:
            each.stop_requested.set()
        pool.shutdown(cancel_futures=True)
        for each in pending:
            each.part.close()


class _ReadAhead:
    """Buffers items of `part` on a thread, until they exceed `size` bytes or the consumer takes over."""

    def __init__(
        self,
        pool: ThreadPoolExecutor,
        part: Generator[Any],
        size: float,
        count_item_bytes: Callable[[Any], int],
    ) -> None:
        self.part, self.size, self.stop_requested, self._items = part, size, threading.Event(), deque[Any]()
        self._future = pool.submit(self._fill_buffer, count_item_bytes)

    def _fill_buffer(self, count_item_bytes: Callable[[Any], int]) -> None:
        used_bytes = 0
        while (
            used_bytes < self.size
            and not self.stop_requested.is_set()
            and (item := next(self.part, None)) is not None
        ):
            self._items.append(item)
            used_bytes += count_item_bytes(item)

    def iter_items(self) -> Iterator[Any]:
        self.stop_requested.set()
        error = None if self._future.cancel() else self._future.exception()
        while self._items:
            yield self._items.popleft()
        if error:
            raise error
        yield from self.part
