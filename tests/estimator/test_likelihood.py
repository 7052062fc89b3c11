import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.model_selection import GridSearchCV

from gpupca import PCA
from gpupca.errors import InputError
from tests.estimator.inputs import S
from tests.hard_inputs import B, replace_cell
from tests.reference import compute_reference, make_gaussian, to_numpy


def compute_gaussian_model(X, k, **options):
    """The reference's rows, and the covariance with its last variances replaced by their mean."""
    expected = compute_reference(X, **options)
    variance, components = expected.variance, expected.components * expected.scale
    variance = np.r_[variance[:k], [variance[k:].mean() for _ in variance[k:]]]
    return expected.centred * expected.scale, (components.T * variance) @ components


@pytest.mark.parametrize("X", [B + 3, S], ids=["dense", "sparse"])
@pytest.mark.parametrize("k", [0, 2, 5])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False, "scale": True}], ids=str)
def test_is_the_density_of_a_gaussian(device, to_device, X, k, options):
    pca = PCA(k, device=device, **options).fit(X)
    rows, covariance = compute_gaussian_model(X, k, **options)
    expected = multivariate_normal(cov=covariance).logpdf(rows)
    assert_allclose(pca.get_covariance(), covariance, atol=1e-10)
    assert_allclose(pca.get_precision(), np.linalg.inv(covariance), atol=1e-10)
    peak = multivariate_normal(cov=covariance).logpdf(0 * rows[0]) + 1  # log-densities themselves cross 0
    assert_allclose(to_numpy(pca.score_samples(to_device(X))) - peak, expected - peak, rtol=1e-10)
    assert pca.score(to_device(X)) == pytest.approx(expected.mean(), rel=1e-10)


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1), (0, 1e-170), (0, 1e170)])
def test_offsets_and_extreme_units(offset, unit):
    X = B * unit + offset
    rows, covariance = compute_gaussian_model((X - offset) / unit, 2)
    expected = multivariate_normal(cov=covariance).logpdf(rows) - 5 * np.log(unit)
    assert_allclose(PCA(2).fit(X).score_samples(X), expected, rtol=1e-10)


def test_missing_values(device):
    X = replace_cell(B, 1234, 3)
    pca = PCA(2, device=device).fit(B)
    for method in (pca.score, pca.score_samples):
        with pytest.raises(InputError, match="row 1234, column 3"):
            method(X)
    dropping = PCA(2, missing="drop", device=device).fit(B)
    assert np.flatnonzero(np.isnan(dropping.score_samples(X))).tolist() == [1234]
    assert dropping.score(X) == pytest.approx(pca.score(np.delete(B, 1234, axis=0)), rel=1e-12)
    filled = replace_cell(B, 1234, 3, B[:, 3].mean())
    assert_allclose(PCA(2, missing="mean", device=device).fit(B).score_samples(X), pca.score_samples(filled))


def test_a_singular_covariance():
    X = np.c_[B, B[:, 0]]
    pca = PCA().fit(X)
    assert pca.score(X) == -np.inf
    assert_allclose(pca.get_precision(), np.linalg.pinv(np.cov(X.T), hermitian=True, rtol=1e-12), atol=1e-12)


def test_cross_validation_finds_the_rank():
    X = make_gaussian(600, 3) @ make_gaussian(3, 12, 1) + make_gaussian(600, 12, 2)
    assert GridSearchCV(PCA(), {"n_components": [1, 3, 9]}).fit(X).best_params_ == {"n_components": 3}
