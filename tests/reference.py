"""The independent reference: an SVD of the explicitly centred data. It shares no code with gpupca."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

EPS = np.finfo(np.float64).eps
SEPARATED_GAP = 0.02  # relative gap in variance beyond which a component is well separated


def make_gaussian(n, d, seed=0):
    return np.random.default_rng(seed).standard_normal((n, d))


def make_decaying(n, d, dtype=np.float64, *, seed=0, mean=3.0, power=1.0):
    """A rotated power-law spectrum of rank min(d, 64), plus noise and a mean."""
    rng = np.random.default_rng(seed)
    rank = min(d, 64)
    basis = np.linalg.qr(rng.standard_normal((d, rank)))[0]
    signal = rng.standard_normal((n, rank)) * 10 / np.arange(1, rank + 1) ** power
    return (signal @ basis.T + 0.02 * rng.standard_normal((n, d)) + mean).astype(dtype)


def to_numpy(array):
    """A dense NumPy array from any library or device."""
    array = array.get() if hasattr(array, "get") else array
    return array.toarray() if scipy.sparse.issparse(array) else np.asarray(array)


def impute_means(X):
    """`X` in float64, with each NaN replaced by its column's mean."""
    return np.where(np.isnan(X), np.nanmean(X.astype(np.longdouble), axis=0), X).astype(np.float64)


class Reference(NamedTuple):
    variance: np.ndarray  # all min(n, d) of them
    components: np.ndarray
    centred: np.ndarray
    mean: np.ndarray  # of each column, also if center=False
    deviation: np.ndarray
    scale: np.ndarray

    def compute_scores(self, k=None):
        return self.centred @ self.components[:k].T


def compute_reference(X, *, center=True, scale=False):
    stored = to_numpy(X)
    X = stored.astype(np.longdouble)
    centred = X - X[0]
    offset = centred.mean(axis=0)
    centred -= offset
    mean = X[0] + offset
    deviation = np.sqrt((centred**2).sum(axis=0) / (len(X) - 1))
    divisor = np.ones_like(deviation)
    if scale:
        constant = deviation <= (4 * EPS * np.abs(mean) if stored.dtype.kind == "f" else 0)
        centred[:, constant] = 0
        divisor = np.where(constant, 1, deviation)
    X = ((centred if center else X) / divisor).astype(np.float64)
    _, singular, components = np.linalg.svd(X, full_matrices=False)
    size = np.abs(components)
    leading = np.argmax(size >= size.max(axis=1, keepdims=True) * (1 - 1e-7), axis=1)
    components *= np.sign(components[np.arange(len(components)), leading])[:, None]
    moments = (values.astype(np.float64) for values in (mean, deviation, divisor))
    return Reference(singular**2 / (len(X) - 1), components, X, *moments)


def get_tolerances(dtype):
    """The contract's bounds on variances and on loadings."""
    dtype = np.dtype(dtype)
    return (1e-5, 1e-4) if dtype.itemsize <= 2 or dtype.name == "float32" else (1e-9, 1e-6)


def count_non_null_directions(expected, X, dtype, k):
    """How many of the first `k` directions the null rule of docs/accuracy.md keeps."""
    variance, components = expected.variance[:k], expected.components[:k]
    stored_eps = float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
    mean_squares = ((X.astype(np.float64) / expected.scale) ** 2).mean(axis=0)
    is_quantisation = variance < (stored_eps / 2) ** 2 * (components**2 @ mean_squares)
    is_null = variance <= (100 * EPS) ** 2 * variance[0]
    is_null |= is_quantisation & (variance <= 1e-6 * variance[0])
    return np.flatnonzero(~is_null).max(initial=-1) + 1


def assert_component_matches(component, index, expected, tolerance):
    """`component` is direction `index`. Mixing in another is tolerated in inverse proportion to their gap."""
    variance, target = expected.variance, expected.components[index]
    gaps = np.abs(variance / variance[index] - 1)
    smallest_gap = np.delete(gaps, index).min(initial=1)
    rounding = 100 * EPS * np.sqrt(variance[0] / variance[index])
    tolerance += rounding / max(smallest_gap, SEPARATED_GAP)
    if smallest_gap > SEPARATED_GAP:
        if target.min() <= tolerance - np.abs(target).max():  # a near-tie for the sign
            target = target * np.sign(component @ target)
    else:
        close = gaps < SEPARATED_GAP
        weights = 1 - gaps[close] / SEPARATED_GAP
        target = (weights * (expected.components[close] @ component)) @ expected.components[close]
    np.testing.assert_allclose(component, target, rtol=0, atol=tolerance, err_msg=f"component {index}")


def assert_matches(model, X, *, center=True, scale=False, dtype=None, n_components=None):
    """The accuracy contract. Returns each kept variance's relative error (0 for null directions)."""
    X = to_numpy(X)
    dtype = np.dtype(dtype or X.dtype)
    expected = compute_reference(X, center=center, scale=scale)
    variance_tolerance, loading_tolerance = get_tolerances(dtype)
    k = len(model.explained_variance)
    assert k == (n_components or max(k, 1)), f"the model has {k} components"
    assert model.components.shape == (k, X.shape[1]), f"components have shape {model.components.shape}"
    assert model.n_samples == len(X), f"n_samples is {model.n_samples}, expected {len(X)}"

    mean_errors = np.abs(model.mean - expected.mean * center)
    mean_bound = variance_tolerance * expected.deviation + 4 * EPS * np.abs(expected.mean)
    assert np.all(mean_errors <= mean_bound), f"mean errors {mean_errors} exceed {mean_bound}"
    np.testing.assert_allclose(model.scale, expected.scale, rtol=variance_tolerance, err_msg="scale")

    rank = count_non_null_directions(expected, X, dtype, k)
    variance, ratio = expected.variance[:rank], model.explained_variance_ratio
    assert not model.explained_variance[rank:].any(), "null directions must have variance 0"
    errors = np.abs(model.explained_variance[:rank] / variance - 1)
    bound = np.maximum(variance_tolerance, 100 * EPS * np.sqrt(expected.variance[0] / variance))
    assert np.all(errors <= bound), f"variance errors {errors} exceed {bound}"
    ratio_errors = np.abs(ratio[:rank] / (variance / expected.variance.sum()) - 1)
    assert np.all(ratio_errors <= bound + variance_tolerance), f"ratio errors are {ratio_errors}"
    assert not ratio[rank:].any(), "null directions must have ratio 0"

    gram = model.components @ model.components.T
    np.testing.assert_allclose(gram, np.eye(k), atol=1e-9, err_msg="components must be orthonormal")
    for index in range(rank):
        assert_component_matches(model.components[index], index, expected, loading_tolerance)
    largest = np.abs(model.components).max(axis=1)
    assert np.all(model.components.max(axis=1) >= largest * (1 - 1e-5)), "largest loadings must be positive"
    return np.r_[errors, np.zeros(k - rank)]
