"""The eigensolvers and products that only mid-sized, very sparse or very wide inputs reach."""

import os
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import gpupca
from tests.reference import EPS, assert_matches, make_gaussian

INDICES = np.arange(1, 241.0)
SPECTRA = [
    INDICES**-0.5,
    INDICES**-1.5,
    np.exp(-INDICES / 10),
    np.ones(240),
    1 / np.ceil(INDICES / 25),  # ties that are longer than the guard vectors
    (INDICES <= 12) * 1.0,
    np.r_[1e3, INDICES[1:] ** -0.5],
    1 - INDICES / 1e4,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUPCA_TEST_EXAMPLES", "60")) // 4))
def test_leading_components_of_a_mid_sized_matrix(seed, device):
    rng = np.random.default_rng(seed)
    left = np.linalg.qr(make_gaussian(420, 240, seed) - make_gaussian(420, 240, seed).mean(axis=0))[0]
    X = left * SPECTRA[seed % len(SPECTRA)] @ np.linalg.qr(make_gaussian(260, 240, seed + 1))[0].T
    X = (X.T if rng.random() < 0.3 else X) * 10.0 ** rng.choice([0, 0, -12, 12])
    X, k = X.astype(rng.choice(["f4", "f4", "f8"])), int(rng.integers(1, 60))
    model = gpupca.fit(X, k, solver="covariance" if len(X) > 300 else "gram", device=device)
    errors, is_real = assert_matches(model, X), model.stretch > 0
    reference_errors = 30 * EPS * model.stretch[0] / model.stretch[is_real]
    assert np.all(errors[is_real] <= model.error_estimate[is_real] + reference_errors)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "?"])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_a_very_sparse_matrix_is_never_made_dense(dtype, options, monkeypatch):
    dense = ((np.random.default_rng(0).random((20_000, 60)) < np.linspace(0.002, 0.03, 60)) * 100.1).astype(
        dtype
    )
    monkeypatch.setattr("gpupca.backends.cpu.NumpyBackend.densify_block", None)
    model = gpupca.fit(scipy.sparse.csr_array(dense), 5, device="cpu", **options)
    assert np.all(assert_matches(model, dense, **options) <= model.error_estimate)


@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((40, 100_000), lambda X: gpupca.fit(X, 5, memory="20MB", device="cpu")),
        ((3_000_000, 2), lambda X: gpupca.fit(X, sample_weight=X[:, 0], memory="20MB", device="cpu")),
        ((60_000, 40), lambda X: gpupca.accumulate(X, missing="mean", memory="20MB", device="cpu")),
        ((60_000, 128), lambda X: gpupca.fit(X, 4, preprocess="lognorm", memory="20MB", device="cpu")),
    ],
    ids=["wide", "weights", "missing values", "preprocessing"],
)
def test_allocations_stay_within_the_budget(shape, call):
    X = np.random.default_rng(0).random(shape, np.float32)
    X[:, -1] *= 30
    X[::9, -1] = np.nan if shape[1] == 40 else 0
    tracemalloc.start()
    try:
        call(X)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_products_between_passes_on_several_threads(monkeypatch):
    monkeypatch.setattr("gpupca.backends.cpu.get_thread_count", lambda: 3)
    monkeypatch.setattr("gpupca.backends.cpu._MIN_THREAD_FLOPS", 1000)
    X = make_gaussian(400, 350) / np.arange(1, 351)
    assert_matches(gpupca.fit(X, 30, solver="krylov", device="cpu"), X)
