"""The options of `gpupca.fit` on the estimator, and the estimator among threads, pipelines and pickles."""

import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from gpupca import PCA
from gpupca.errors import InputError
from gpupca.estimator import pickling
from tests.hard_inputs import B
from tests.reference import assert_matches, compute_reference

COUNTS = np.random.default_rng(0).poisson([9, 1, 5, 2, 7, 3], (600, 6)).astype("f8")
MASK = np.array([True, False, True, True, False, True])
FITS = {
    "fit": lambda pca, X: pca.fit(X),
    "fit_transform": lambda pca, X: (pca.fit_transform(X), pca)[1],
    "partial_fit": lambda pca, X: pickle.loads(pickle.dumps(pca.partial_fit(X[:250]))).partial_fit(X[250:]),
}


@pytest.mark.parametrize("method", FITS)
def test_preprocessing_and_a_mask(method, device):
    pca = FITS[method](PCA(3, preprocess="lognorm", mask=MASK, device=device), COUNTS)
    normalized = np.log1p(COUNTS / COUNTS.sum(axis=1, keepdims=True) * 1e4)
    assert_matches(pca.model_, normalized[:, MASK], n_components=3)
    assert pca.n_features_in_ == len(pca.get_covariance()) == 6
    scores = compute_reference(normalized[:, MASK]).compute_scores(3)
    assert_allclose(pca.transform(COUNTS), scores, atol=1e-9)
    assert_allclose((normalized - pca.mean_) / pca.scale_ @ pca.components_.T, scores, atol=1e-9)


@pytest.mark.parametrize("method", FITS)
def test_feature_axes_weights_and_normalized_scores(method, device):
    field, weights = COUNTS.reshape(600, 2, 3), np.array([[1.0, 2, 3], [4, 5, 6]])
    pca = PCA(2, n_feature_axes=2, feature_weight=weights, normalize_scores=True, device=device)
    scores = compute_reference(COUNTS * np.sqrt(weights.ravel())).compute_scores(2)
    expected = scores / np.linalg.norm(scores, axis=1, keepdims=True)
    assert_allclose(FITS[method](pca, field).transform(field), expected, atol=1e-9)
    assert pca.inverse_transform(scores).shape == field.shape


def test_batches_must_share_one_mask():
    pca = PCA(mask=MASK).partial_fit(COUNTS)
    with pytest.raises(InputError, match="mask differs"):
        pca.set_params(mask=np.roll(MASK, 1)).partial_fit(COUNTS)


def test_threads_that_share_an_estimator_lose_no_rows():
    pca = PCA()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(pca.partial_fit, np.split(B, 400)))
    assert_matches(pca.model_, B)


def test_routed_weights_reach_only_the_steps_that_request_them():
    y, weights = B[:, 0] > 0, np.arange(len(B)) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = LogisticRegression().set_fit_request(sample_weight=True)
        assert_matches(make_pipeline(PCA(2), classifier).fit(B, y, sample_weight=weights)[0].model_, B)
        pipeline = make_pipeline(PCA(2).set_fit_request(sample_weight=True), classifier)
        assert_matches(pipeline.fit(B, y, sample_weight=weights)[0].model_, np.repeat(B, weights, axis=0))


def test_labels_that_are_not_text_are_matched_but_are_no_feature_names():
    frame = pytest.importorskip("pandas").DataFrame(B, columns=range(2020, 2025))
    pca = PCA().partial_fit(frame[:900]).partial_fit(frame.iloc[900:, ::-1])
    assert not hasattr(pca, "feature_names_in_")
    assert_matches(pca.model_, B)
    for data in frame.iloc[:, ::-1], B:
        assert_allclose(pca.transform(data), compute_reference(B).compute_scores(), atol=1e-9)


def test_huge_integers_are_checked_across_batches():
    frame = pytest.importorskip("pandas").DataFrame({"a": 2**60 + np.arange(2), "b": B[:2, 0]})
    pca = pickle.loads(pickle.dumps(PCA().partial_fit(frame[:1])))
    with pytest.raises(InputError, match=r"Column 'a' .* subtract"):
        pca.partial_fit(frame[1:])


def test_a_pickle_holds_one_versioned_state(monkeypatch):
    pca = PCA(2).partial_fit(np.tile(B, (100, 1))).partial_fit(B)
    components, stored = pca.components_, pickle.dumps(pca)
    strings = {argument for _, argument, _ in pickletools.genops(stored) if isinstance(argument, str)}
    assert {text for text in strings if "gpupca" in text} == {
        "gpupca.estimator.pca",
        "gpupca.estimator.state",
    }
    assert_array_equal(pickle.loads(stored).components_, components)
    monkeypatch.setattr(pickling, "FORMAT_VERSION", 1)
    with pytest.raises(InputError, match="upgrade gpupca"):
        pickle.loads(stored)
