"""Constant columns, low rank, and tiny or very wide shapes."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from tests.core.fit_methods import FIT_METHODS, fit_with_method, limit_rows_for_gram
from tests.hard_inputs import B, make_sparse, to_float32
from tests.memory import measure_peak_memory
from tests.reference import assert_matches, compute_reference, make_gaussian

pytestmark = pytest.mark.usefixtures("eager_float32")


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("scale", [False, True])
def test_a_constant_column_has_loading_zero(scale, fit_method, device):
    dense = to_float32(np.c_[B, np.full(2000, 100000.1)])
    empty = scipy.sparse.hstack([make_sparse(), scipy.sparse.csr_matrix((2000, 1))], format="csr")
    for X in limit_rows_for_gram(fit_method, dense), limit_rows_for_gram(fit_method, empty):
        model = fit_with_method(fit_method, X, scale=scale, device=device)
        assert_matches(model, X, scale=scale)
        assert np.all(model.components[:-1, -1] == 0)
        assert model.components[-1, -1] == 1
        assert model.scale[-1] == 1


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("value", [0, 1, 0.1])
@pytest.mark.parametrize("k", [None, 0.5])
def test_constant_data(k, value, fit_method, device):
    X = np.full((100, 3), value)
    model = fit_with_method(fit_method, X, k, device=device)
    assert model.n_components == (1 if k else 3)
    for zeros in (
        model.explained_variance,
        model.explained_variance_ratio,
        model.transform(X),
        model.whiten(X),
    ):
        assert np.all(zeros == 0)
    np.testing.assert_array_equal(model.denoise(X, device=device), X)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_k_above_the_rank(dtype, fit_method, device):
    for last in B[:, 0], B[:, 0] + B[:, 1]:
        X = limit_rows_for_gram(fit_method, np.c_[B, last].astype(dtype))
        model = fit_with_method(fit_method, X, 6, device=device)
        assert_matches(model, X)
        assert model.explained_variance[5] == 0
        assert np.all(model.whiten(X + 0.01 * make_gaussian(len(X), 6, 1), device=device)[:, 5] == 0)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
def test_a_direction_of_pure_rounding_does_not_replace_a_real_one(fit_method, device):
    quantized = np.float32(1e6) + np.float32(0.0625) * (make_gaussian(2000, 1, 2) > 1.5)
    X = limit_rows_for_gram(fit_method, to_float32(np.c_[quantized, B * 1e-3]))
    model = fit_with_method(fit_method, X, 2, device=device)
    assert_matches(model, X)
    assert np.all(model.stretch > 0)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
def test_the_last_component_of_wide_data_is_null(fit_method, device):
    X = make_gaussian(20, 90)
    model = fit_with_method(fit_method, X, device=device)
    assert model.n_components == 20
    assert_matches(model, X)


def test_one_row_cannot_be_fitted_but_can_be_transformed(device):
    for data in B[:1], iter([B[:1]]):
        with pytest.raises(ValueError, match="at least two rows"):
            gpupca.fit(data, device=device)
    np.testing.assert_allclose(
        gpupca.fit(B).transform(B[:1], device=device), compute_reference(B).compute_scores()[:1], atol=1e-9
    )


@pytest.mark.parametrize("fit_method", FIT_METHODS)
def test_one_column(fit_method, device):
    X = limit_rows_for_gram(fit_method, B[:, :1])
    model = fit_with_method(fit_method, X, device=device)
    np.testing.assert_allclose(model.components, [[1.0]], rtol=1e-15)
    np.testing.assert_allclose(model.explained_variance, [X.var(ddof=1)])
    np.testing.assert_allclose(model.explained_variance_ratio, [1.0])


@pytest.mark.parametrize(
    ("X", "k", "shape"),
    [(B[:0], None, r"\(0, 5\)"), (B[:, :0], None, r"\(2000, 0\)"), (B[:, 0], None, r"\(2000,\)"),
     (B, 6, r"\(2000, 5\)"), (B[:3], 4, r"\(3, 5\)"), (B[None], 1, r"\(1, 2000, 5\)"), (B[:3], "mle", r"\(3, 5\)")],
)  # fmt: skip
def test_impossible_shapes_are_named(X, k, shape, device):
    with pytest.raises(ValueError, match=shape):
        gpupca.fit(X, k, device=device)


def test_k_is_checked_again_once_rows_are_counted():
    with pytest.raises(ValueError, match=r"\(3, 5\)"):
        gpupca.fit(iter([B[:3]]), 4)


def test_very_wide_data_allocates_no_square_of_its_width(device):
    X = make_gaussian(100, 200_000)
    model, peak = measure_peak_memory(lambda: gpupca.fit(X, 10, device=device))
    centred = X - X.mean(axis=0)
    values, vectors = np.linalg.eigh(centred @ centred.T)
    np.testing.assert_allclose(model.explained_variance, values[:-11:-1] / 99, rtol=1e-9)
    expected = vectors[:, :-11:-1].T @ centred / np.sqrt(values[:-11:-1, None])
    np.testing.assert_allclose(np.abs(model.components), np.abs(expected), atol=1e-9)
    assert peak < (1 if device == "cpu" else 8) * X.nbytes
