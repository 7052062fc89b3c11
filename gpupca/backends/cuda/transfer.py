"""Copies between host and device through reused pinned chunks, on streams of their own.

While the GPU computes on one block, the next is on the link and threads fill chunks with the one after.
The host waits only to reuse a chunk, and once at the end.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, Self

import numpy as np

from gpupca.backends.centring import Array
from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.device import CudaDevice
from gpupca.backends.cuda.launch import is_column_major
from gpupca.backends.threads import get_thread_count

_ALIGNMENT = 256
_MIN_CHUNK_BYTES = 1 << 16
_BUDGET_DIVISOR = 10  # pinned chunks take at most this fraction of the host budget, per direction


def get_transfer_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which host values cross the link: their own in native byte order, or float64 if wider."""
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


class _Link:
    """Transfers in one direction. A pinned chunk alternates between a host copy in a thread and the link."""

    def __init__(self, device: CudaDevice, budget: int) -> None:
        self.device, self.compute = device, device.xp.cuda.get_current_stream()
        self.stream = device.xp.cuda.Stream(non_blocking=True)
        affordable_count = budget // _BUDGET_DIVISOR // _MIN_CHUNK_BYTES
        self._thread_count = max(1, min(tuning.COPY_THREADS, get_thread_count(), affordable_count // 2))
        self._queue_length = max(2, min(tuning.QUEUED_CHUNKS, affordable_count // 2))
        affordable_bytes = budget // _BUDGET_DIVISOR // (self._thread_count + self._queue_length)
        self._chunk_bytes = min(
            tuning.PINNED_BYTES, floor_power_of_two(max(affordable_bytes, _MIN_CHUNK_BYTES))
        )
        self._copying: deque[tuple[Future[None], np.ndarray, np.ndarray]] = (
            deque()
        )  # with the chunk, and its view
        self._queued: deque[tuple[Any, np.ndarray, np.ndarray | None]] = deque()  # event, chunk, host target

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.stream.synchronize()  # also after a failure: the chunks are about to return to CuPy's pool
        wait([future for future, _, _ in self._copying])

    def iter_filled(self, arrays: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The values of 2-D arrays in C order, as pinned chunks and their filled parts. Threads work ahead."""
        for host in arrays:
            dtype = get_transfer_dtype(host.dtype)
            for piece in self._split_array(host, dtype.itemsize):
                if len(self._copying) == self._thread_count:
                    yield self._finish_copy()
                chunk = None
                if len(self._queued) >= self._queue_length:
                    event, chunk, _ = self._queued.popleft()
                    event.synchronize()
                chunk, pinned = self._prepare_chunk(chunk, piece.size, dtype)
                self._start_copy(pinned.reshape(piece.shape), piece, chunk, pinned)
        while self._copying:
            yield self._finish_copy()

    def send_chunks(self, filled: Iterator[tuple[np.ndarray, np.ndarray]], target: Array) -> None:
        """Queue the upload of as many chunks from `iter_filled` as the flat `target` holds."""
        start = 0
        while start < target.size:
            chunk, pinned = next(filled)
            target[start : start + pinned.size].set(pinned, stream=self.stream)
            self._queued.append((self.stream.record(), chunk, None))
            start += pinned.size

    def fetch_array(self, source: Array, host: np.ndarray) -> None:
        """Queue the download of the flat `source` into the 2-D `host`, which is complete after `finish_fetches`."""
        start = 0
        for piece in self._split_array(host, host.itemsize):
            chunk = self._finish_copy()[0] if len(self._copying) >= self._thread_count else None
            if len(self._queued) >= self._queue_length:
                self._unload_chunk()
            chunk, pinned = self._prepare_chunk(chunk, piece.size, host.dtype)
            source[start : start + piece.size].get(stream=self.stream, out=pinned, blocking=False)
            self._queued.append((self.stream.record(), chunk, piece))
            start += piece.size

    def finish_fetches(self) -> None:
        while self._queued:
            self._unload_chunk()
        while self._copying:
            self._finish_copy()

    def _unload_chunk(self) -> None:
        event, chunk, piece = self._queued.popleft()
        assert piece is not None
        event.synchronize()
        pinned = chunk[: piece.nbytes].view(piece.dtype)
        self._start_copy(piece, pinned.reshape(piece.shape), chunk, pinned)

    def _start_copy(
        self, target: np.ndarray, source: np.ndarray, chunk: np.ndarray, pinned: np.ndarray
    ) -> None:
        self._copying.append((self.device.copy_executor.submit(_copy_values, target, source), chunk, pinned))

    def _finish_copy(self) -> tuple[np.ndarray, np.ndarray]:
        future, chunk, pinned = self._copying.popleft()
        future.result()
        return chunk, pinned

    def _prepare_chunk(
        self, chunk: np.ndarray | None, size: int, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """`chunk`, or a new one if it cannot hold `size` values; and its view as those values."""
        nbytes = size * dtype.itemsize
        if chunk is None or chunk.size < nbytes:
            chunk = self.device.cupyx.empty_pinned(floor_power_of_two(2 * nbytes - 1), np.uint8)
        return chunk, chunk[:nbytes].view(dtype)

    def _split_array(self, host: np.ndarray, itemsize: int) -> Iterator[np.ndarray]:
        """Consecutive pieces that fit in a chunk and occupy all threads: whole rows, or parts of one row."""
        per_thread = floor_power_of_two(
            max(2 * host.size * itemsize // self._thread_count, tuning.MIN_COPY_BYTES)
        )
        size, (rows, width) = min(self._chunk_bytes, per_thread) // itemsize, host.shape
        step = max(1, size // max(width, 1))
        for row in range(0, rows, step):
            for column in range(0, width, size):
                yield host[row : row + step, column : column + size]


def _copy_values(target: np.ndarray, source: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # a long double that overflows is reported as infinity, with its index
        target[...] = source


def floor_power_of_two(limit: int) -> int:
    """The largest one up to `limit`."""
    return 1 << max(limit.bit_length() - 1, 0)


class _Slots:
    """Two device buffers, used in turn by the stream that fills them and the stream that reads them."""

    def __init__(self, link: _Link, writer: Any, reader: Any) -> None:
        self._link, self._writer, self._reader = link, writer, reader
        self._slots: deque[tuple[Array, Any]] = deque()

    def acquire_buffer(self, size: int) -> Array:
        memory = None
        if len(self._slots) == 2:
            memory, read = self._slots.popleft()
            self._writer.wait_event(read)
        if memory is None or memory.size < size:
            memory = None
            memory = self._link.device.xp.empty(size, np.uint8)
            # The pool hands out memory that earlier work on the current stream may still be using.
            self._link.stream.wait_event(self._link.compute.record())
        return memory

    def publish_buffer(self) -> None:
        self._reader.wait_event(self._writer.record())

    def release_buffer(self, memory: Array) -> None:
        self._slots.append((memory, self._reader.record()))


def _get_row_major_view(host: np.ndarray) -> np.ndarray:
    return host.T if host.ndim == 2 and is_column_major(host) else np.atleast_2d(host)


def upload_groups(
    device: CudaDevice, budget: int, groups: Iterable[Sequence[np.ndarray]]
) -> Iterator[list[Array]]:
    """Each non-empty group of 1-D or 2-D host arrays on the device, in their memory order, until the next is drawn."""
    pending: deque[Sequence[np.ndarray]] = deque()

    def iter_arrays() -> Iterator[np.ndarray]:
        for group in groups:
            pending.append(group)
            yield from map(_get_row_major_view, group)

    with _Link(device, budget) as link:
        slots, filled = _Slots(link, link.stream, link.compute), link.iter_filled(iter_arrays())
        for first_chunk in filled:  # of the next group
            group, chunks = pending.popleft(), itertools.chain([first_chunk], filled)
            sizes = [host.size * get_transfer_dtype(host.dtype).itemsize for host in group]
            memory, start, arrays = slots.acquire_buffer(sum(sizes) + _ALIGNMENT * len(sizes)), 0, []
            for host, size in zip(group, sizes, strict=True):
                flat = memory[start : start + size].view(get_transfer_dtype(host.dtype))
                link.send_chunks(chunks, flat)
                is_transposed = host.ndim == 2 and is_column_major(host)
                arrays.append(flat.reshape(host.shape[::-1]).T if is_transposed else flat.reshape(host.shape))
                start += size + -size % _ALIGNMENT
            slots.publish_buffer()
            yield arrays
            slots.release_buffer(memory)


def download_rows(
    device: CudaDevice, budget: int, parts: Iterable[tuple[Array, np.ndarray]]
) -> Iterator[tuple[Array, Array]]:
    """Replaces the host rows in each pair by device rows, and copies those back once the next pair is drawn."""
    with _Link(device, budget) as link:
        slots = _Slots(link, link.compute, link.stream)
        for block, host in parts:
            memory = slots.acquire_buffer(host.nbytes)
            flat = memory[: host.nbytes].view(host.dtype)
            yield block, flat.reshape(host.shape)
            slots.publish_buffer()
            link.fetch_array(flat, host)
            slots.release_buffer(memory)
        link.finish_fetches()
