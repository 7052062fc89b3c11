"""Arrays that are stored as uncompressed bytes.

They are read, not memory-mapped: access to a mapped file that another program truncates kills the process.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from gpupca.backends.threads import get_thread_count
from gpupca.errors import InputError
from gpupca.sources.files.matrix import MatrixShard, RowReader
from gpupca.sources.files.paths import File
from gpupca.sources.files.prefetch import create_thread_pool
from gpupca.sources.files.shard import OpenOptions, ReadContext, check_memory_budget

_THREAD_READ_BYTES = 4 << 20  # read by one thread at a time
# Bytes that take about as long to read as one more call does.
_LOCAL_SEEK_COST, _REMOTE_SEEK_COST = 1 << 14, 4 << 20


@dataclass(frozen=True)
class ByteReader:
    handle: IO[bytes]
    pool: Executor | None  # for a local file, on platforms with positional reads

    def read_array(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        """`count` values at byte `offset`."""
        values = np.empty(count, dtype)
        self.read_into(offset, values)
        return values

    def read_into(self, offset: int, values: np.ndarray) -> None:
        buffer = values.view(np.uint8)
        if len(buffer) <= _THREAD_READ_BYTES or self.pool is None:
            self._read_part(offset, buffer)
            return
        starts = range(0, len(buffer), _THREAD_READ_BYTES)
        list(self.pool.map(lambda i: self._read_part(offset + i, buffer[i : i + _THREAD_READ_BYTES]), starts))

    def _read_part(self, offset: int, buffer: np.ndarray) -> None:
        if self.pool is None:
            self.handle.seek(offset)
            byte_count = self.handle.readinto(buffer.data)  # type: ignore[attr-defined]
        else:
            byte_count = os.preadv(self.handle.fileno(), [buffer.data], offset)
        if byte_count != len(buffer):
            raise EOFError(f"it ends before byte {offset + len(buffer):,}")


@contextmanager
def open_bytes(file: File) -> Iterator[ByteReader]:
    with file.open() as handle, create_thread_pool(get_thread_count(), "read") as pool:
        yield ByteReader(handle, pool if hasattr(os, "preadv") and not file.remote else None)


class RawShard(MatrixShard):
    def __init__(
        self,
        file: File,
        offset: int,
        shape: Sequence[int],
        dtype: np.dtype,
        options: OpenOptions,
        fortran: bool = False,
    ) -> None:
        super().__init__(file, shape, dtype, options.transposed, options.get_feature_axis_count(shape))
        self._offset, self._stored_dtype = offset, dtype
        # The shape with samples first, if they are not contiguous in the file.
        is_strided = self.transposed != fortran
        self._strided_shape = tuple(shape[::-1] if self.transposed else shape) if is_strided else None
        self.end_offset = offset + self.n_rows * self.width * dtype.itemsize
        if self.end_offset > (size := file.get_size()):
            raise InputError(
                f"{file} is truncated: its header declares {' x '.join(map(str, shape))} values of {dtype}, or "
                f"{self.end_offset:,} bytes, and it has {size:,}; copy or save it again."
            )
        if self._strided_shape and self.sample_shape:
            required_bytes = 2 * math.prod(shape[1:]) * dtype.itemsize
            subject = f"One index of the first axis of {file}"
            check_memory_budget(subject, required_bytes, options.budget, "save it in C order")

    @contextmanager
    def open_rows(self, context: ReadContext) -> Iterator[RowReader]:
        with open_bytes(self.file) as reader:
            yield RowReader(
                self.get_dense_boundaries(context),
                functools.partial(self._read_rows, reader, context.max_bytes // 4),
                functools.partial(self._read_labels, reader),
            )

    def _read_labels(self, reader: ByteReader, start: int, stop: int) -> dict:
        return {}

    def _read_rows(self, reader: ByteReader, buffer_bytes: int, start: int, stop: int) -> np.ndarray:
        dtype, shape = self._stored_dtype, self._strided_shape
        if shape is None:
            offset = self._offset + start * self.width * dtype.itemsize
            return reader.read_array(offset, (stop - start) * self.width, dtype).reshape(-1, self.width)
        rows_per_index = self.n_rows // shape[0]
        first, last = start // rows_per_index, (stop - 1) // rows_per_index
        runs = self._read_runs(reader, buffer_bytes, shape[0], first, last + 1)
        rows = runs.reshape(*shape[:0:-1], -1).T.reshape(-1, self.width)
        return rows[start - first * rows_per_index : stop - first * rows_per_index]

    def _read_runs(
        self, reader: ByteReader, buffer_bytes: int, length: int, start: int, stop: int
    ) -> np.ndarray:
        """Columns `start` to `stop` of the file as a C-ordered matrix with `length` columns."""
        dtype, run_count = self._stored_dtype, self.n_rows * self.width // length
        if stop - start == length:
            return reader.read_array(self._offset, run_count * length, dtype).reshape(-1, length)
        runs, run_bytes = np.empty((run_count, stop - start), dtype), length * dtype.itemsize
        if run_bytes - runs[0].nbytes > (_REMOTE_SEEK_COST if self.file.remote else _LOCAL_SEEK_COST):
            for index, run in enumerate(runs):
                reader.read_into(self._offset + index * run_bytes + start * dtype.itemsize, run)
            return runs
        step = max(1, buffer_bytes // run_bytes)
        for index in range(0, run_count, step):
            part = runs[index : index + step]
            whole_runs = reader.read_array(self._offset + index * run_bytes, len(part) * length, dtype)
            part[:] = whole_runs.reshape(-1, length)[:, start:stop]
        return runs
