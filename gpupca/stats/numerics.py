"""Small numerical tools. Those that take a matrix work on the backend that holds it."""

import numpy as np

from gpupca.backends import Array, Centring, get_array_backend
from gpupca.backends.dtypes import EPS

NULL = 100 * EPS
"""A singular value below this fraction of the largest is rounding error, and sets the accuracy of the others."""


def estimate_eigh_flops(d: int) -> float:
    """About the flops that a matrix product does in the time of a d x d `eigh`."""
    return 9.0 * d**3


def choose_units(size: np.ndarray, safe: float = 1e100) -> np.ndarray:
    """1 where `size` is 0 or within a factor `safe` of 1, else a power of two near it: dividing rounds nothing."""
    extreme = (size > safe) | ((size > 0) & (size < 1 / safe))
    if not extreme.any():
        return np.ones(np.shape(size))
    return np.where(extreme, np.ldexp(1.0, np.frexp(size)[1].clip(-1000, 1000)), 1.0)


def rescale_matrix(matrix: Array, factors: np.ndarray) -> Array:
    """`diag(factors) @ matrix @ diag(factors)`, a side at a time since the factors' products may overflow."""
    if (factors == 1).all():
        return matrix
    factors = get_array_backend(matrix).asarray(factors)
    matrix = matrix * factors[:, None]
    matrix *= factors
    return matrix


def add_outer_product(matrix: Array, vector: Array, sign: int = 1) -> Array:
    """`matrix + sign * vector vectorᵀ`, in one new array."""
    vector = get_array_backend(matrix).asarray(vector)
    outer = vector[:, None] * (sign * vector)
    outer += matrix
    return outer


def select_submatrix(matrix: Array, indices: np.ndarray) -> Array:
    """The rows and columns at the host `indices`."""
    if len(indices) == len(matrix) and (indices[1:] > indices[:-1]).all():
        return matrix
    indices = get_array_backend(matrix).asarray(indices)
    return matrix[indices][:, indices]


def expand_columns(matrix: Array, indices: np.ndarray, width: int) -> Array:
    """`matrix` with its columns moved to the increasing host `indices`, and zeros between them."""
    if len(indices) == width:
        return matrix
    backend = get_array_backend(matrix)
    expanded = backend.xp.zeros((len(matrix), width))
    expanded[:, backend.asarray(indices)] = matrix
    return expanded


def compute_square_root(matrix: Array) -> Array:
    """F with FᵀF = `matrix`, for a semidefinite matrix. Small columns keep their relative accuracy."""
    backend = get_array_backend(matrix)
    xp, size = backend.xp, np.sqrt(backend.to_host(matrix.diagonal()).clip(0))
    active = np.flatnonzero(size)
    if not len(active):
        return xp.zeros((0, len(matrix)))
    correlation = rescale_matrix(select_submatrix(matrix, active), 1 / size[active])
    try:
        root = xp.linalg.cholesky(correlation).T
    except np.linalg.LinAlgError:
        values, vectors = backend.eigh(correlation)
        root = (vectors * backend.asarray(np.sqrt(values.clip(0)))).T
    return expand_columns(root * backend.asarray(size[active]), active, len(matrix))


def make_centring(
    shift: np.ndarray,
    mean: np.ndarray,
    dtype: np.dtype,
    *,
    far: np.ndarray | bool = True,
    gain: np.ndarray | None = None,
    missing: str = "error",
    absent: np.ndarray | None = None,
) -> Centring:
    """Centring on `shift + mean` in `dtype`, without forming that sum, which loses digits.

    Only the `far` columns are shifted. The others are centred by the offset alone.
    """
    nearest = (shift + mean).astype(dtype, copy=False).astype(np.float64, copy=False)
    if far is not True:
        nearest = np.where(far, nearest, 0.0)
    offset = shift - nearest
    offset += mean
    absent = absent if missing == "drop" else None
    if gain is None or (gain == 1).all():
        return Centring(nearest, None, offset, missing, absent)
    return Centring(nearest, gain, offset * gain, missing, absent)
