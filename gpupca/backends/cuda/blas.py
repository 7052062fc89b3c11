"""The raw cuBLAS calls, which CuPy leaves undocumented. They run on the current stream.

cuBLAS is column-major, so it sees each C-ordered result here as its transpose.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpupca.backends.centring import Array
from gpupca.backends.cuda.device import CudaDevice

DATA_TYPES = {"float32": 0, "float64": 1, "int8": 3, "int32": 10}  # cudaDataType; CuPy does not name them all
_COMPUTE = {"int32": "CUBLAS_COMPUTE_32I", "float32": "CUBLAS_COMPUTE_32F", "float64": "CUBLAS_COMPUTE_64F"}


def _import_cublas() -> Any:
    from cupy_backends.cuda.libs import cublas

    return cublas


def _get_layout(matrices: Array) -> tuple[bool, int]:
    """For (..., m, k) matrices: whether k is the contiguous axis, and the leading dimension."""
    m, k = matrices.shape[-2:]
    m_step, k_step = (stride // matrices.itemsize for stride in matrices.strides[-2:])
    if (k == 1 or k_step == 1) and (m == 1 or m_step >= k):
        return True, m_step if m > 1 else k
    if (m == 1 or m_step == 1) and (k == 1 or k_step >= m):
        return False, k_step if k > 1 else m
    raise TypeError(f"cuBLAS cannot read shape {matrices.shape} with strides {matrices.strides}.")


def compute_lower_product(device: CudaDevice, block: Array, out: Array) -> None:
    """The lower triangle of `blockᵀ block`, for a float64 block. `out` is (d, d) and C-ordered."""
    cublas, (rows, d) = _import_cublas(), block.shape
    along_rows, leading = _get_layout(block.T)
    one, zero = np.ones(1), np.zeros(1)
    cublas.dsyrk(
        device.handle.cublas_handle, cublas.CUBLAS_FILL_MODE_UPPER,
        cublas.CUBLAS_OP_T if along_rows else cublas.CUBLAS_OP_N, d, rows,
        one.ctypes.data, block.data.ptr, leading, zero.ctypes.data, out.data.ptr, d,
    )  # fmt: skip


def multiply_batched(device: CudaDevice, left: Array, right: Array, out: Array) -> None:
    """`out[i] = left[i] @ right[i].T`, for (count, m, k), (count, n, k) and row-major (m, n) results.

    int8 operands give int32. They need k contiguous, and sizes and strides that are multiples of 16.
    """
    cublas = _import_cublas()
    (count, m, k), n = left.shape, right.shape[1]
    (left_along_k, left_leading), (right_along_k, right_leading) = _get_layout(left), _get_layout(right)
    one, zero = np.ones(1, out.dtype), np.zeros(1, out.dtype)

    def describe_operand(array: Array, leading: int) -> tuple[int, ...]:
        return array.data.ptr, DATA_TYPES[array.dtype.name], leading, array.strides[0] // array.itemsize

    cublas.gemmStridedBatchedEx(
        device.handle.cublas_handle,
        cublas.CUBLAS_OP_T if right_along_k else cublas.CUBLAS_OP_N,
        cublas.CUBLAS_OP_N if left_along_k else cublas.CUBLAS_OP_T,
        n, m, k, one.ctypes.data, *describe_operand(right, right_leading), *describe_operand(left, left_leading),
        zero.ctypes.data, *describe_operand(out, _get_layout(out)[1]), count,
        getattr(cublas, _COMPUTE[out.dtype.name]), cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip
