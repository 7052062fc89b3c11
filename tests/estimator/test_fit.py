import pickle
import subprocess
import sys

import numpy as np
import pytest
import sklearn.decomposition
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from gpupca import PCA
from gpupca.errors import InputError
from tests.estimator.inputs import ATTRIBUTES, S, take_snapshot
from tests.hard_inputs import B, replace_cell
from tests.memory import copy_buffers, measure_peak_memory
from tests.reference import assert_matches, compute_reference, make_gaussian, to_numpy


@pytest.mark.parametrize("X", [B, make_gaussian(20, 50)], ids=["tall", "wide"])
@pytest.mark.parametrize("k", [1, 3, 0.8])
def test_agrees_with_scikit_learn_on_easy_data(device, X, k):
    actual, expected = PCA(k, device=device).fit(X), sklearn.decomposition.PCA(k, svd_solver="full").fit(X)
    for name in ATTRIBUTES:
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9, atol=1e-11, err_msg=name)
    assert_allclose(actual.get_covariance(), expected.get_covariance(), atol=1e-10)
    assert_allclose(actual.get_precision(), expected.get_precision(), atol=1e-10)
    assert_allclose(actual.score_samples(X), expected.score_samples(X), rtol=1e-10)


@pytest.mark.parametrize("svd_solver", ["auto", "full", "covariance_eigh", "arpack", "randomized"])
def test_every_svd_solver_meets_the_contract(svd_solver):
    for X in ((B + 1e4).astype(np.float32), make_gaussian(300, 120), S):
        assert_matches(PCA(5, svd_solver=svd_solver, iterated_power=0, tol=0.5).fit(X).model_, X)


@pytest.mark.parametrize(
    "bad",
    [{"svd_solver": "exact"}, {"whiten": "yes"}, {"tol": -1}, {"n_oversamples": 0}, {"iterated_power": "x"}],
    ids=str,
)
def test_bad_parameters_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        PCA(**bad).fit(B)


def test_scores_far_from_the_origin(device, to_device):
    X = (B + 1e6).astype(np.float32)
    pca = PCA(device=device)
    for scores in (pca.fit_transform(to_device(X)), pca.transform(to_device(X))):
        assert type(scores) is type(to_device(X))
        assert scores.dtype == pca.components_.dtype == np.float32
        assert_allclose(to_numpy(scores), compute_reference(X).compute_scores(), rtol=0, atol=1e-4)


def test_variances_beyond_float32_stay_finite():
    pca = PCA().fit((B * 1e20).astype(np.float32))
    assert_allclose(pca.explained_variance_, compute_reference(B).variance * 1e40, rtol=1e-5)


def test_whitening_above_the_rank(device):
    X = np.c_[B, B[:, 0]]
    pca = PCA(6, whiten=True, device=device).fit(X)
    scores = pca.transform(X + 0.01 * make_gaussian(2000, 6, 1))
    assert pca.explained_variance_[5] == 0
    assert not scores[:, 5].any()
    assert_allclose(scores[:, :5].std(axis=0), 1, atol=0.01)
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(6), atol=1e-12)


@pytest.mark.parametrize("X", [B[:40], replace_cell(B[:40], 7, 1), S, S.tocsc(), S.tocoo()], ids=range(5))
def test_the_callers_data_never_changes(device, to_device, X):
    data = to_device(X.copy())
    before, error_count = copy_buffers(data), 0
    methods = (
        "partial_fit",
        "fit",
        "fit_transform",
        "transform",
        "inverse_transform",
        "score_samples",
        "score",
    )
    for method in methods:
        pca = PCA(copy=False, whiten=True, device=device).fit(np.nan_to_num(to_numpy(X)))
        try:
            getattr(pca, method)(data)
        except InputError:
            error_count += 1
        assert copy_buffers(data) == before, method
    assert error_count == len(methods) * np.isnan(to_numpy(X)).any()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("k", [0.9, 20, None])
def test_sparse_input_takes_every_option(device, to_device, layout, k):
    X, expected = to_device(S.asformat(layout)), compute_reference(S)
    count = (
        20 if k != 0.9 else np.searchsorted(np.cumsum(expected.variance), 0.9 * expected.variance.sum()) + 1
    )
    for pca in (PCA(k, device=device).fit(X), PCA(k, device=device).partial_fit(X)):
        assert pca.n_components_ == count
        assert_matches(pca.model_, S)
        assert_allclose(to_numpy(pca.transform(X)), expected.compute_scores(count), atol=1e-8)


def test_a_failed_refit_changes_nothing(device):
    pca = PCA(3, device=device).fit(B)
    before, parameters = take_snapshot(pca, B), pca.get_params()
    for bad in (B[:, :2], replace_cell(B, 5, 0)):
        for method in (pca.fit, pca.fit_transform):
            with pytest.raises(InputError):
                method(bad)
            assert take_snapshot(pca, B) == before
    assert take_snapshot(pca.fit(S), S) == take_snapshot(PCA(3, device=device).fit(S), S)
    assert pca.get_params() == parameters


@pytest.mark.parametrize("whiten", [False, True])
def test_whitening_affects_only_the_scores(device, whiten):
    pca = PCA(2, whiten=whiten, device=device).fit(B)
    before = take_snapshot(pca, B)
    assert pca.get_covariance()[0, 0] == pytest.approx(25.2, abs=0.05)
    assert pca.score(B) == pytest.approx(-12.35, abs=0.005)
    expected = compute_reference(B)
    denoised = expected.compute_scores(2) @ expected.components[:2] + B.mean(axis=0)
    assert_allclose(pca.inverse_transform(pca.transform(B)), denoised, atol=1e-10)
    assert take_snapshot(pca, B) == before


def test_options_of_fit(device):
    weights = np.arange(2000) % 3
    pca = PCA(3, center=False, scale=True, missing="drop", device=device)
    scores = pca.fit_transform(replace_cell(B, 1, 1), sample_weight=weights)
    weights[1] = 0
    assert_matches(pca.model_, B.repeat(weights, axis=0), center=False, scale=True)
    assert_allclose(pca.scale_, B.repeat(weights, axis=0).std(axis=0, ddof=1))
    assert np.flatnonzero(np.isnan(scores).any(axis=1)).tolist() == [1]


def test_features_in_rows():
    pca = PCA(features="rows")
    scores = pca.fit_transform(B.T)
    assert (pca.n_features_in_, pca.n_samples_) == (5, 2000)
    assert_allclose(scores, compute_reference(B).compute_scores().T, atol=1e-9)
    assert_allclose(pca.inverse_transform(pca.transform(B.T)), B.T, atol=1e-12)
    assert_allclose(pca.score_samples(B.T), PCA().fit(B).score_samples(B))


def test_no_components():
    pca = PCA(0).fit(B)
    assert pca.transform(B).shape == (2000, 0)
    assert_allclose(pca.inverse_transform(pca.transform(B[:2])), [B.mean(axis=0)] * 2)


def test_attributes_are_read_only():
    pca = PCA().fit(B.astype(np.float32))
    with pytest.raises(AttributeError, match="read-only"):
        pca.components_ = -pca.components_
    for fitted in (pca, pickle.loads(pickle.dumps(pca))):
        with pytest.raises(ValueError, match="read-only"):
            fitted.components_[0] *= -1


def test_unfitted():
    assert not any(hasattr(PCA(), name) for name in (*ATTRIBUTES, "model_"))
    for method in ("transform", "inverse_transform", "score"):
        with pytest.raises(NotFittedError):
            getattr(PCA(), method)(B)


def test_the_input_is_not_copied():
    X, pca = np.tile(B.astype(np.float32), (100, 10)), PCA(1, device="cpu").fit(B)
    _, peak = measure_peak_memory(lambda: (pca.fit(X).transform(X), pca.score(X)))
    assert peak < X.nbytes / 3


WITHOUT_CUPY = """
import pickle, sys
sys.modules["cupy"] = None
import numpy as np
X, expected, estimators = pickle.load(sys.stdin.buffer)
for pca in estimators:
    np.testing.assert_allclose(pca.transform(X), expected, rtol=0, atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(expected), X, rtol=0, atol=1e-9)
"""


def test_a_gpu_fit_is_usable_without_cupy(gpu, to_device):
    unsolved = PCA(device=gpu).partial_fit(to_device(np.tile(B, (3, 1)))).partial_fit(to_device(B))
    estimators = [PCA(device=gpu).fit(to_device(B)), unsolved]
    message = pickle.dumps((B, compute_reference(B).compute_scores(), estimators))
    subprocess.run([sys.executable, "-c", WITHOUT_CUPY], input=message, check=True)
