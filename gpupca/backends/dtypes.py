"""What the dtype of the stored data means for the arithmetic and the accuracy contract."""

import numpy as np

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
EPS = float(np.finfo(np.float64).eps)


def is_low_precision(dtype: np.dtype) -> bool:
    """float32 and types of 16 bits or fewer: exact in float32, and under the looser contract."""
    return dtype.itemsize <= 2 or (dtype.kind == "f" and dtype.itemsize == 4)


def get_tolerance(dtype: np.dtype) -> float:
    """The relative error allowed in each kept variance."""
    return 1e-5 if is_low_precision(dtype) else 1e-9


def get_stored_eps(dtype: np.dtype) -> float:
    """The relative spacing of stored values; 0 for integers, which are exact."""
    if dtype.kind in "biu":
        return 0.0
    return max(float(np.finfo(dtype).eps), EPS) if dtype.kind == "f" else 2.0**-7  # bfloat16


def get_result_dtype(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if is_low_precision(dtype) and dtype.kind not in "biu" else FLOAT64
