"""`.fvecs` and `.bvecs`: each row is a little-endian int32 length, then that many float32 or uint8 values."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.files.matrix import MatrixShard, RowReader
from gpupca.sources.files.paths import File
from gpupca.sources.files.raw import ByteReader, open_bytes
from gpupca.sources.files.shard import OpenOptions, ReadContext, Shard, reject_key

_LENGTH_BYTES = 4


def open_shard(file: File, options: OpenOptions) -> Shard:
    reject_key(file, options)
    dtype = np.dtype("u1" if file.name.lower().endswith(".bvecs") else "<f4")
    with file.open() as handle:
        width = int.from_bytes(handle.read(_LENGTH_BYTES), "little", signed=True)
    size, row_bytes = file.get_size(), _LENGTH_BYTES + width * dtype.itemsize
    if width <= 0 or size % row_bytes:
        raise InputError(
            f"{file} is truncated or in another format: its first vector claims {width:,} values, and its "
            f"{size:,} bytes are not a whole number of such vectors; copy or save it again."
        )
    shape = size // row_bytes, width
    return FvecsShard(file, shape, dtype, False, options.get_feature_axis_count(shape))


class FvecsShard(MatrixShard):
    @contextmanager
    def open_rows(self, context: ReadContext) -> Iterator[RowReader]:
        with open_bytes(self.file) as reader:
            yield RowReader(self.get_dense_boundaries(context), functools.partial(self._read_rows, reader))

    def _read_rows(self, reader: ByteReader, start: int, stop: int) -> np.ndarray:
        record = np.dtype([("length", "<i4"), ("values", self.dtype.newbyteorder("<"), (self.width,))])
        records = reader.read_array(start * record.itemsize, stop - start, record)
        self.check_lengths(records["length"], start)
        return records["values"]
