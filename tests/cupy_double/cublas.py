"""The raw cuBLAS calls, on column-major pointers, with the argument checks of NVIDIA's manual and bounds."""

import ctypes

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.cupy_double.array import flushed
from tests.cupy_double.fake_device import Machine

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32I = 68, 70, 72
CUBLAS_GEMM_DEFAULT = -1
_DTYPES = {0: np.float32, 1: np.float64, 3: np.int8, 10: np.int32}
_SUPPORTED = {(CUBLAS_COMPUTE_32F, 0, 0, 0), (CUBLAS_COMPUTE_64F, 1, 1, 1), (CUBLAS_COMPUTE_32I, 3, 3, 10)}


class CUBLASError(RuntimeError):
    pass


def _require(condition, status):
    if not condition:
        raise CUBLASError(f"CUBLAS_STATUS_{status}")


def _matrices(pointer, dtype, rows, columns, leading, stride=0, count=1, *, writes=False):
    """(count, rows, columns) column-major matrices, which must lie within one allocation."""
    _require(all(type(v) is int for v in (pointer, rows, columns, leading, stride, count)), "INVALID_VALUE")
    _require(min(rows, columns, count) > 0 and rows <= leading < 2**31 and columns < 2**31, "INVALID_VALUE")
    size, machine = np.dtype(dtype).itemsize, Machine.current
    span = ((count - 1) * stride + (columns - 1) * leading + rows) * size
    for memory in list(machine.addressed):
        low, high = byte_bounds(memory.buffer)
        if low <= pointer < high:
            assert pointer + span <= high and pointer % size == 0, "cuBLAS would go out of bounds"
            assert not writes or count == 1 or stride >= columns * leading, "the results overlap"
            machine.run(*(((), [memory]) if writes else ([memory], ())))
            flat = np.frombuffer((ctypes.c_char * span).from_address(pointer), dtype)
            return np.ndarray(
                (count, rows, columns), dtype, flat, strides=(stride * size, size, leading * size)
            )
    raise AssertionError("not a pointer to live device memory")


def _operand(operation, pointer, dtype, rows, columns, *layout):
    if operation == CUBLAS_OP_N:
        return _matrices(pointer, dtype, rows, columns, *layout)
    return _matrices(pointer, dtype, columns, rows, *layout).transpose(0, 2, 1)


def _begin(name, handle, dtype, *scalars):
    _require(handle == 1 + Machine.current.thread.device, "NOT_INITIALIZED")
    Machine.current.count[name] += 1
    return [np.ctypeslib.as_ctypes_type(dtype).from_address(pointer).value for pointer in scalars]


@np.errstate(all="ignore")
def dsyrk(handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc):
    alpha, beta = _begin("dsyrk", handle, np.float64, alpha, beta)
    (a,), (c,) = _operand(trans, A, np.float64, n, k, lda), _matrices(C, np.float64, n, n, ldc, writes=True)
    lower = np.tri(n, dtype=bool)
    triangle = lower if uplo == CUBLAS_FILL_MODE_LOWER else lower.T
    np.copyto(c, alpha * (a @ a.T) + (beta * c if beta else 0), where=triangle)


@np.errstate(all="ignore")
def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    _require(
        (computeType, Atype, Btype, Ctype) in _SUPPORTED and algo == CUBLAS_GEMM_DEFAULT, "NOT_SUPPORTED"
    )
    alpha, beta = _begin("gemmStridedBatchedEx", handle, _DTYPES[Ctype], alpha, beta)
    a = _operand(transa, A, _DTYPES[Atype], m, k, lda, strideA, batchCount)
    b = _operand(transb, B, _DTYPES[Btype], k, n, ldb, strideB, batchCount)
    c = _matrices(C, _DTYPES[Ctype], m, n, ldc, strideC, batchCount, writes=True)
    if computeType == CUBLAS_COMPUTE_32I:  # what the int8 tensor cores ask for
        _require((transa, transb) == (CUBLAS_OP_T, CUBLAS_OP_N) and {alpha, beta} <= {0, 1}, "NOT_SUPPORTED")
        _require(not any(v % 16 for v in (A, B, C, lda, ldb, strideA, strideB, k)), "NOT_SUPPORTED")
        _require(m % 4 == n % 4 == ldc % 4 == 0, "NOT_SUPPORTED")
        product = a.astype(np.float64) @ b.astype(np.float64)
        assert np.abs(product).max() < 2**31, "the int32 sums overflow"
    else:
        product = flushed(a @ b)
    c[...] = alpha * product + (beta * c if beta else 0)
