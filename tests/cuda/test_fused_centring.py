"""The backend's passes, whose kernels apply the centring, against the same formulas in NumPy."""

import numpy as np
import pytest

from gpupca.backends.centring import AffineMap, Centring
from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.dtypes import FLOAT32, FLOAT64
from tests.reference import make_gaussian

pytestmark = pytest.mark.usefixtures("low_thresholds")


def make_case(n, d, missing, dtype="float32", order="C"):
    """Data with NaN, its centring, and the centred values with 0 for NaN. Column 1 is entirely missing."""
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    X = make_gaussian(n, d) + 3
    X[::7, 3::5], X[:, 1] = np.nan, np.nan
    X = X.astype(dtype, order=order)
    centring = Centring(
        np.full(d, 3.0), 2.0 ** (np.arange(d) % 3), np.full(d, 0.25), missing, np.arange(d) == 1
    )
    return X, centring, np.nan_to_num((X.astype(np.float64) - 3) * centring.gain - 0.25)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scatter_drops_rows_and_leaves_the_weights_unchanged(cuda_device, dtype):
    (X, centring, centred), weights = make_case(4000, 9, "drop", dtype), np.arange(4000) % 3 * 0.5
    backend = CudaBackend(cuda_device)
    given, kept = backend.asarray(weights), weights * (np.arange(4000) % 7 > 0)
    sums = backend.compute_scatter(X, centring, given, FLOAT64)
    np.testing.assert_allclose(sums.products.get(), centred.T * kept @ centred, atol=1e-9)
    np.testing.assert_allclose(sums.sums.get(), kept @ centred, atol=1e-10)
    assert (float(sums.count), int(sums.rows)) == (kept.sum(), np.count_nonzero(kept))
    assert np.array_equal(given.get(), weights)


@pytest.mark.parametrize(
    ("n", "dtype", "order"), [(20, FLOAT64, "C"), (75, FLOAT64, "F"), (75, FLOAT32, "C")]
)
def test_gram_products_centre_each_feature_and_weight_each_sample(cuda_device, n, dtype, order):
    (X, centring, centred), weights = make_case(n, 1100, "mean", order=order), np.arange(n) % 3 * 0.5
    backend, vectors, matrix = (
        CudaBackend(cuda_device),
        make_gaussian(n, 5),
        np.sqrt(weights)[:, None] * centred,
    )
    gram = backend.compute_gram(X, centring, backend.asarray(weights), dtype).products.get()
    mapped = backend.multiply_centred_transposed(
        X, centring, backend.asarray(weights), backend.asarray(vectors), dtype
    )
    tolerance = 2e-6 if dtype == FLOAT32 else 1e-13
    for found, expected in ((gram, matrix @ matrix.T), (mapped.get(), matrix.T @ vectors)):
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("missing", "width", "order"), [("mean", 3, "C"), ("drop", 70, "F"), ("error", 3, "C")]
)
def test_projection_fills_drops_or_reports_missing_values(cuda_device, missing, width, order):
    (X, centring, centred), matrix = make_case(150, 37, missing, order=order), make_gaussian(37, width)
    bias, backend = np.arange(width) * 0.5, CudaBackend(cuda_device)
    scores, is_finite = backend.project_rows(
        backend.asarray(X), AffineMap(centring, matrix, bias), FLOAT64, FLOAT32
    )
    expected = centred @ matrix + bias
    expected[{"mean": slice(0), "drop": slice(None, None, 7), "error": slice(None)}[missing]] = np.nan
    np.testing.assert_allclose(scores.get(), expected, rtol=1e-6, atol=1e-9)
    assert is_finite == (missing != "error")
