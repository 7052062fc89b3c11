"""Leading eigenpairs of a dense matrix by Chebyshev-filtered subspace iteration (Zhou, Saad, Tiago and
Chelikowsky, 2006).

Nearly all of it is a few large products. Each round waits once for the device, and only the last rounds need a
small `eigh`. It returns None where it would be slower: on a flat spectrum, a tie at k that is longer than the
block, or low rank.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpupca.backends import CPU, Array, Backend
from gpupca.backends.dtypes import EPS

_MAX_DEGREE = 24
_LOADING_FACTOR = 64  # the contract allows a loading 80 times the `tolerance` that an iteration gets
_MIN_SEPARATION = 1.001  # of the k-th value from the damped interval, in its half-widths


class WarmStart(NamedTuple):
    vectors: Array  # (m, d) with m > k: approximate leading eigenvectors
    next_value: float  # an upper bound on eigenvalue m + 1


def choose_block_width(d: int, k: int) -> int:
    return min(d, -(-max(k + 16, 3 * k // 2) // 16) * 16)


def iterate_subspace(
    matrix: Array,
    k: int,
    tolerance: float,
    backend: Backend,
    max_products: float,
    start: WarmStart | None = None,
) -> tuple[np.ndarray, Array, np.ndarray] | None:
    """The k largest values, their (k, d) vectors and bounds on the values' errors, within `tolerance` of them.

    None if that would take more than `max_products` products of `matrix` with the block.
    """
    xp, d = backend.xp, len(matrix)
    block = start.vectors if start else _make_start_block(choose_block_width(d, k), d, backend) @ matrix
    # The natural logarithms of the factor by which the k-th residual has fallen, and by which it must.
    gained, required = 0.0, 0.0 if start else 0.5 - math.log(tolerance)
    width, product_count, round_count = len(block), 1, 4 if start else 0
    while True:
        image = backend.multiply_matrices(block, matrix)
        product_count, round_count = product_count + 1, round_count + 1
        gram, projected = backend.to_host(xp.concatenate([block, image]) @ block.T).reshape(2, width, width)
        if (rotation := _compute_orthonormalizer(gram)) is None:
            return None
        projected = rotation @ projected @ rotation.T
        values = np.sort(projected.diagonal())[::-1]
        if gained >= required:
            values, vectors = CPU.eigh((projected + projected.T) / 2)
            rotation = vectors.T @ rotation
        if not tolerance * values[k - 1] > 64 * EPS * values[0]:  # below the rounding error of a product
            return None
        rotation = backend.asarray(rotation)
        basis, image = rotation @ block, rotation @ image
        if gained >= required:
            errors, is_orthonormal = _check_ritz_pairs(basis[:k], image[:k], values[:k], backend)
            excess = float((errors / values[:k]).max()) / tolerance
            if start and (gaps := values[:k] - start.next_value)[-1] > 0:
                # A vector's error is at most residual / gap, and a value's is of second order.
                angles, second_order = errors / gaps, (errors @ errors) / gaps
                gap_excess = max(
                    angles.max() / _LOADING_FACTOR, math.sqrt((second_order / values[:k]).max() * tolerance)
                )
                if gap_excess < excess * tolerance:
                    errors, excess = second_order, gap_excess / tolerance
            if excess <= 1 and is_orthonormal:
                return values[:k], basis[:k], errors
            required = gained + math.log(max(excess, 1)) + 1
        half_width = max(values[-1], 1e-3 * values[k - 1]) / 2  # the filter damps [0, 2 half_width]
        fastest, slowest = (math.acosh(max(values[i] / half_width - 1, _MIN_SEPARATION)) for i in (0, k - 1))
        remaining = (required - gained) / slowest
        if product_count + (remaining if round_count > 2 else 0) > max_products:
            return None
        # The filtered block must stay within the reach of Cholesky. Leading rows that have converged allow more.
        degree = int(max(1, min(min(8 + 6 * round_count, 34) / fastest, remaining + 2, _MAX_DEGREE)))
        block = _apply_filter(matrix, basis, image, half_width, degree)
        product_count += degree - 1
        gained += math.log(math.cosh(degree * slowest)) if round_count > 1 else 0


def _make_start_block(width: int, d: int, backend: Backend) -> Array:
    """Pseudo-random values in (-0.5, 0.5), computed on the backend from their indices."""
    xp = backend.xp
    values = xp.arange(1, width * d + 1, dtype=np.float64)
    values *= xp.sqrt(values + 0.5) * math.pi
    values -= xp.rint(values)
    return values.reshape(width, d)


def _compute_orthonormalizer(gram: np.ndarray) -> np.ndarray | None:
    """A lower triangular W with `W gram Wᵀ` near the identity (shifted Cholesky QR), or None if there is none."""
    norms = np.sqrt(gram.diagonal())
    try:
        lower = np.linalg.cholesky(gram / norms / norms[:, None] + 4 * len(gram) * EPS * np.eye(len(gram)))
    except np.linalg.LinAlgError:
        return None
    return _invert_lower_triangular(lower) / norms if np.isfinite(lower).all() else None


def _invert_lower_triangular(lower: np.ndarray) -> np.ndarray:
    """By halves, which takes an eighth of the operations of NumPy's general inverse."""
    if (size := len(lower)) <= 32:
        return np.linalg.inv(lower)
    inverse, first, second = np.zeros_like(lower), slice(size // 2), slice(size // 2, size)
    inverse[first, first] = _invert_lower_triangular(lower[first, first])
    inverse[second, second] = _invert_lower_triangular(lower[second, second])
    inverse[second, first] = -inverse[second, second] @ lower[second, first] @ inverse[first, first]
    return inverse


def _check_ritz_pairs(
    vectors: Array, images: Array, values: np.ndarray, backend: Backend
) -> tuple[np.ndarray, bool]:
    """The residual norms, and whether the vectors are orthonormal."""
    residuals = images - backend.asarray(np.ascontiguousarray(values))[:, None] * vectors
    report = backend.xp.concatenate([vectors @ vectors.T, backend.sum_row_squares(residuals)[None]])
    report = backend.to_host(report)
    return np.sqrt(report[-1]), bool(np.abs(report[:-1] - np.eye(len(values))).max() < 1e-11)


def _apply_filter(matrix: Array, basis: Array, image: Array, half_width: float, degree: int) -> Array:
    """`basis @ T(matrix / half_width - 1)`, for the Chebyshev polynomial T of `degree`."""
    scale = 1 / float(half_width)
    previous, current = basis, image * scale - basis
    if degree > 1:
        doubled = matrix * (2 * scale)
        doubled.reshape(-1)[:: len(matrix) + 1] -= 2
        for _ in range(degree - 1):
            following = current @ doubled
            following -= previous
            previous, current = current, following
    return current
