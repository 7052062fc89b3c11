"""`TruncatedSVD` and `IncrementalPCA` have scikit-learn's definitions, and exact results."""

import inspect
import pickle

import numpy as np
import pytest
import sklearn.decomposition
from numpy.testing import assert_allclose

import gpupca
from gpupca import IncrementalPCA, TruncatedSVD
from gpupca.errors import InputError
from tests.estimator.inputs import S
from tests.hard_inputs import B
from tests.reference import assert_matches, compute_reference, make_decaying, to_numpy


@pytest.mark.parametrize("name", ["PCA", "IncrementalPCA", "TruncatedSVD"])
def test_has_every_parameter_and_public_name_of_scikit_learn(name):
    classes = getattr(sklearn.decomposition, name), getattr(gpupca, name)
    expected, actual = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()] for cls in classes
    )
    assert actual[: len(expected)] == expected
    expected, actual = ({name for name in dir(cls().fit(B)) if not name.startswith("_")} for cls in classes)
    assert expected <= actual


@pytest.mark.parametrize(
    "X",
    [B, B + 5, B + 1e7, (B + 300).astype("f4"), S, S.astype("f4")],
    ids=["centred", "offset", "large offset", "float32", "sparse", "sparse float32"],
)
def test_truncated_svd_reports_the_variance_of_its_scores(X, device):
    svd, expected = TruncatedSVD(3, device=device), compute_reference(X, center=False)
    scores = svd.fit_transform(X)
    assert_matches(svd.model_, X, center=False, n_components=3)
    assert_allclose(scores, expected.compute_scores(3), rtol=1e-5, atol=1e-3)
    centred = compute_reference(X).centred
    variance, tolerance = (centred @ svd.model_.components.T).var(axis=0), 1e-5 if X.dtype == "f4" else 1e-9
    for fitted in svd, TruncatedSVD(3, device=device).fit(X), pickle.loads(pickle.dumps(svd)):
        assert_allclose(fitted.explained_variance_, variance, rtol=tolerance)
        assert_allclose(
            fitted.explained_variance_ratio_, variance / centred.var(axis=0).sum(), rtol=tolerance
        )


@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_truncated_svd_ratios_do_not_depend_on_the_unit(factor):
    expected = TruncatedSVD().fit(B + 1e3).explained_variance_ratio_
    assert_allclose(TruncatedSVD().fit((B + 1e3) * factor).explained_variance_ratio_, expected, rtol=1e-9)


def test_truncated_svd_agrees_with_arpack():
    expected, svd = sklearn.decomposition.TruncatedSVD(4, algorithm="arpack").fit(S), TruncatedSVD(4).fit(S)
    for name in "components_", "explained_variance_", "explained_variance_ratio_", "singular_values_":
        assert_allclose(getattr(svd, name), getattr(expected, name), rtol=1e-8, atol=1e-10)
    assert_allclose(svd.inverse_transform(B[:, :4]), expected.inverse_transform(B[:, :4]), atol=1e-8)


def test_truncated_svd_refuses_a_generator_without_consuming_it():
    blocks = iter([B, B])
    with pytest.raises(InputError, match="pass a list of blocks"):
        TruncatedSVD().fit(blocks)
    assert len(list(blocks)) == 2


def test_incremental_pca_has_the_attributes_of_a_single_batch(device, to_device):
    expected = sklearn.decomposition.IncrementalPCA(3, batch_size=len(B)).fit(B + 9)
    pca = IncrementalPCA(3, device=device).fit(to_device(B[:700] + 9))
    for batch in np.split(B[700:] + 9, 13):
        pca.partial_fit(to_device(batch))
    names = "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_ var_"
    for name in [*names.split(), "noise_variance_", "n_components_", "n_samples_seen_"]:
        assert_allclose(getattr(pca, name), getattr(expected, name), rtol=1e-9, err_msg=name)
    assert_allclose(to_numpy(pca.transform(to_device(B))), expected.transform(B), atol=1e-9)
    assert pca.batch_size_ == 25


def test_incremental_pca_needs_no_square_matrix_for_few_wide_rows():
    X = make_decaying(60, 3000)
    pca = IncrementalPCA(4, memory="20MB").fit(X[:20])
    assert_matches(pca.partial_fit(X[20:40]).partial_fit(X[40:]).model_, X, n_components=4)


def test_incremental_pca_fits_what_it_cannot_resume():
    X = make_decaying(300, 400)
    pca = IncrementalPCA(4, memory="3MB").fit(X)
    assert_matches(pca.model_, X, n_components=4)
    assert not hasattr(pca, "partial_fit")


@pytest.mark.parametrize("cls", [IncrementalPCA, TruncatedSVD])
@pytest.mark.parametrize("n_components", [0, 0.5, "mle"])
def test_n_components_must_be_a_count(cls, n_components):
    with pytest.raises(InputError, match="use an integer from 1 up"):
        cls(n_components).fit(B)
