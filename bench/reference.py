"""Reference variances in float64, on NumPy or CuPy. No code is shared with gpupca."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from bench.datasets import split_rows

_MAX_DIRECT_SIDE = 3000  # on the CPU, ARPACK is faster above this
# The product has an error near 1e-16 of the largest variance, so smaller variances cannot verify 1e-9.
_MIN_VARIANCE_RATIO = 1e-6


def to_numpy(array: Any) -> np.ndarray:
    """Copy a CuPy array or a torch tensor to the host."""
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def create_row_weights(n: int) -> np.ndarray:
    """Return integers with mean 1, so that repeating rows, which peers do, keeps the size of the job."""
    return np.random.default_rng(0).integers(3, size=n)


def create_feature_weights(d: int) -> np.ndarray:
    """Return weights like the areas of grid cells from pole to pole."""
    return np.cos(np.linspace(-1.5, 1.5, d))


def apply_option(xp: Any, X: Any, option: str | None) -> Any:
    """Return the matrix whose plain PCA equals the PCA of `X` under `option`."""
    if option in (None, "uncentred"):
        return X
    X = X.astype(np.float64)
    match option:
        case "scale":
            return X / X.std(axis=0, ddof=1)
        case "missing":
            return xp.where(xp.isnan(X), xp.nanmean(X, axis=0), X)
        case "weights":
            return X[xp.asarray(np.repeat(np.arange(len(X)), create_row_weights(len(X))))]
        case "field":
            return (X * np.sqrt(create_feature_weights(X.shape[1])))[:, ~np.isnan(X[0])]
        case "l2":
            return X / np.linalg.norm(X, axis=1, keepdims=True)
        case "lognorm":
            row_sums = np.asarray(X.sum(axis=1)).ravel()
            return np.log1p(scipy.sparse.diags(1e4 / np.where(row_sums > 0, row_sums, 1)) @ X)
    raise ValueError(f"Unknown option {option!r}.")


def compute_variances(xp: Any, X: Any, k: float | None, *, center: bool = True) -> np.ndarray:
    """Return the leading variances of `X`. `k` is a count, a variance fraction, or None for all."""
    n, d = X.shape
    mean = _compute_mean(xp, X) if center else xp.zeros(d)
    if xp is np and isinstance(k, int) and min(n, d) > max(_MAX_DIRECT_SIDE, 2 * k):
        values = _compute_leading_eigenvalues(X.astype(np.float64), mean, k)
    else:
        if d <= n:
            blocks = (_to_dense(X[rows]) - mean for rows in split_rows(n, d))
        else:
            blocks = ((_to_dense(X[:, columns]) - mean[columns]).T for columns in split_rows(d, n))
        values = to_numpy(xp.linalg.eigvalsh(sum(block.T @ block for block in blocks)))
    values = np.sort(values)[::-1] / (n - 1)
    if isinstance(k, float):
        k = int(np.searchsorted(np.cumsum(values) / values.sum(), k, side="right")) + 1
    return values[:k]


def compute_column_variances(xp: Any, scores: Any) -> np.ndarray:
    scores = xp.asarray(scores)
    mean = _compute_mean(xp, scores)
    squares = ((_to_dense(scores[rows]) - mean) ** 2 for rows in split_rows(*scores.shape))
    return to_numpy(sum(xp.ones(len(block)) @ block for block in squares)) / (len(scores) - 1)


def _to_dense(block: Any) -> Any:
    return (block.toarray() if hasattr(block, "toarray") else block).astype(np.float64, copy=False)


def _compute_mean(xp: Any, X: Any) -> Any:
    """Sum by a matrix product, since CuPy's `sum(axis=0)` is slow for few columns."""
    blocks = (_to_dense(X[rows]) for rows in split_rows(*X.shape))
    return sum(xp.ones(len(block)) @ block for block in blocks) / X.shape[0]


def _compute_leading_eigenvalues(X: Any, mean: np.ndarray, k: int) -> np.ndarray:
    def multiply_scatter(vector: np.ndarray) -> np.ndarray:
        scores = X @ vector - mean @ vector
        return X.T @ scores - mean * scores.sum()

    if not scipy.sparse.issparse(X):  # X is a copy; centring it avoids cancellation
        X -= mean
        mean = np.zeros_like(mean)
    operator = LinearOperator((len(mean), len(mean)), multiply_scatter, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(len(mean))
    return eigsh(operator, k, which="LA", v0=start, tol=1e-10, return_eigenvectors=False)


def compute_error(actual: Any, expected: np.ndarray) -> float:
    """Return the largest relative error of a variance, or infinity if one is absent or not finite."""
    expected = expected[expected > _MIN_VARIANCE_RATIO * expected[0]]
    actual = to_numpy(actual).astype(np.float64)[: len(expected)]
    if len(actual) < len(expected) or not np.isfinite(actual).all():
        return float("inf")
    return float(np.abs(actual / expected - 1).max(initial=0))


def compare_with_svd(X: Any, variances: np.ndarray, components: np.ndarray) -> dict[str, float]:
    """Return the largest variance error and component angle, against the tests' extended-precision SVD."""
    from tests.reference import compute_reference

    expected_variances, expected_components = compute_reference(X)[:2]
    actual, expected = components.astype(np.float64), expected_components[: len(variances)]
    cosines = (actual * expected).sum(axis=1)
    sines = np.linalg.norm(actual - cosines[:, None] * expected, axis=1)  # arccos alone loses small angles
    return {
        "error": float(np.abs(variances / expected_variances[: len(variances)] - 1).max()),
        "degrees": float(np.degrees(np.arctan2(sines, np.abs(cosines))).max()),
    }
