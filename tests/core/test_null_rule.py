"""Which directions count as null, and results at the limits of float32."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gpupca
from gpupca.errors import BudgetError, InputError
from tests.core.fit_methods import FIT_METHODS, fit_with_method, limit_rows_for_gram
from tests.hard_inputs import B, replace_cell
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian


@pytest.mark.parametrize("fit_method", FIT_METHODS)
def test_scaling_does_not_amplify_rounding(fit_method, device):
    X = limit_rows_for_gram(fit_method, B)
    padded = replace_cell(np.c_[X, np.full(len(X), 0.3)], 5, 5, 0.1 + 0.2)
    model = fit_with_method(fit_method, padded, 2, scale=True, device=device)
    assert_allclose(model.explained_variance, compute_reference(X, scale=True).variance[:2], rtol=1e-9)
    assert model.scale[5] == 1
    assert not model.components[:, 5].any()


@pytest.mark.parametrize("fit_method", FIT_METHODS)
def test_a_coarse_leading_direction_is_kept(fit_method, device):
    timestamps = 1.7e9 + np.random.default_rng(0).uniform(0, 300, 5000)
    X = limit_rows_for_gram(fit_method, np.c_[timestamps, make_gaussian(5000, 2)].astype("f4"))
    assert_allclose(
        fit_with_method(fit_method, X, 0.95, device=device).explained_variance,
        compute_reference(X).variance[:1],
        rtol=1e-5,
    )


@pytest.mark.parametrize("fit_method", FIT_METHODS)
def test_a_coarse_direction_above_a_real_one_keeps_its_index(fit_method, device):
    X = np.c_[make_gaussian(200, 2) * [1e4, 1e-4], 1e5 + 0.01 * (make_gaussian(200, 1, 1) > 2)].astype("f4")
    expected = compute_reference(X).variance
    assert_allclose(fit_with_method(fit_method, X, 3, device=device).explained_variance, expected, rtol=1e-5)
    assert_allclose(
        fit_with_method(fit_method, X, 2, device=device).explained_variance, [expected[0], 0], rtol=1e-5
    )


def test_the_estimate_after_partial_fit_covers_the_earlier_float32_fit():
    X = (make_gaussian(200_000, 16) + 1).astype("f4")
    pca = gpupca.PCA(device="cpu").fit(X[:-100])
    assert pca.model_.plan.precision == "float32"
    model = pca.partial_fit(X[-100:]).model_
    errors = np.abs(model.explained_variance / np.linalg.eigvalsh(np.cov(X.T, dtype="f8"))[::-1] - 1)
    assert np.all(errors <= model.error_estimate)


def test_long_sparse_float32_rows_meet_the_contract(device):
    rng = np.random.default_rng(0)
    X = (0.1 * (rng.random((40, 60_000)) < rng.uniform(0.3, 0.9, (40, 1)))).astype("f4")
    model, sparse = gpupca.fit(X, 1), scipy.sparse.csr_array(X)
    scores = (X - model.mean) @ model.components.T
    assert np.abs(model.transform(sparse, device=device) - scores).max() < 1e-6 * model.stretch[0]
    assert_allclose(model.denoise(sparse, device=device), scores @ model.components + model.mean, atol=1e-7)


@pytest.mark.parametrize("component", [0, 1])
def test_float32_scores_that_overflow_are_an_error(component, device):
    model = gpupca.fit(make_decaying(100, 8, "f4"), 2)
    row = (3e38 * np.sign(model.components[component])).astype("f4")
    with pytest.raises(InputError, match="overflows float32"):
        model.transform(row[None], device=device)
    assert_allclose(model.transform(row[None] / 8, device=device)[0], model.components @ (row / 8), atol=1e32)


def test_a_tensor_that_needs_a_gradient_is_not_detached_silently(monkeypatch):
    class Tensor(np.ndarray):
        requires_grad = True

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(is_grad_enabled=lambda: True))
    model = gpupca.fit(B.view(Tensor), 2)
    assert_matches(model, B)
    for call in model.transform, gpupca.fit_transform:
        with pytest.raises(InputError, match=r"detach\(\).*affine\(\)"):
            call(B.view(Tensor))


def test_fitting_statistics_stays_within_the_budget():
    with pytest.raises(BudgetError, match="statistics of 200 features needs about"):
        gpupca.fit(gpupca.accumulate(make_gaussian(300, 200)), memory="1MB")
