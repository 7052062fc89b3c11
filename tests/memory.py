"""Checks on the memory that a call allocates or overwrites."""

import tracemalloc

from tests.reference import to_numpy


def measure_peak_memory(call):
    """The result of `call`, and the peak bytes that it allocated."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def copy_buffers(matrix):
    """The bytes of a dense or sparse matrix on any device."""
    if not hasattr(matrix, "tocsr"):
        return [to_numpy(matrix).tobytes()]
    indices = ("row", "col") if matrix.format == "coo" else ("indices", "indptr")
    return [to_numpy(getattr(matrix, name)).tobytes() for name in ("data", *indices)]
