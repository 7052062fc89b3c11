"""A file for HDF5 to write to. HDF5 can crash the process once one of its writes has failed."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpupca.batch.signals import handle_stop_signals

_PAGE_BYTES = 1 << 16


class DeferredErrorFile(io.FileIO):
    """Writes never fail: after an error they go to memory, from where HDF5 can read its metadata back.

    Call `raise_deferred_error` after each block, which bounds that memory.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self._error: BaseException | None = None
        self._pages: dict[int, bytearray] = {}  # by index: the parts of the file changed since the error

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and not self._pages:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.defer_error(error.with_traceback(None))
        for page_part, data_part in self._iter_page_parts(remaining):
            page_part[:] = data_part
        return byte_count

    def readinto(self, buffer: Any) -> int | None:
        if not self._pages:
            return super().readinto(buffer)
        view = memoryview(buffer).cast("B")
        for page_part, buffer_part in self._iter_page_parts(view):
            buffer_part[:] = page_part
        return len(view)

    def _iter_page_parts(self, view: memoryview) -> Iterator[tuple[memoryview, memoryview]]:
        """Pairs of equal length that cover `view`, laid over the file at its position, which advances."""
        while view:
            position = self.tell()
            index, offset = divmod(position, _PAGE_BYTES)
            if index not in self._pages:
                self.seek(position - offset)
                self._pages[index] = bytearray(self.read(_PAGE_BYTES).ljust(_PAGE_BYTES, b"\0"))
            length = min(len(view), _PAGE_BYTES - offset)
            yield memoryview(self._pages[index])[offset : offset + length], view[:length]
            self.seek(position + length)
            view = view[length:]

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.defer_error(error)
        return size or 0

    def defer_error(self, error: BaseException) -> None:
        self._error = self._error or error

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error


@contextmanager
def open_with_deferred_errors(path: Path, mode: str) -> Iterator[DeferredErrorFile]:
    """A stop signal is deferred too, since its `KeyboardInterrupt` could be raised inside a write."""
    with DeferredErrorFile(path, mode) as file:
        try:
            with handle_stop_signals(lambda number: file.defer_error(KeyboardInterrupt(number))):
                yield file
        finally:
            file.raise_deferred_error()
