"""NaN, infinity, masks and weights."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from tests.core.fit_methods import FIT_METHODS, fit_with_method, limit_rows_for_gram, split_rows
from tests.hard_inputs import B, make_sparse, replace_cell
from tests.reference import assert_matches, compute_reference, impute_means, make_gaussian, to_numpy

pytestmark = pytest.mark.usefixtures("eager_float32")
LAYOUTS = {"float64": np.asarray, "float32": lambda X: X.astype("f4"), "sparse": scipy.sparse.csr_matrix}


def insert_missing_values(X, fraction=0.05):
    return np.where(np.random.default_rng(1).random(X.shape) < fraction, np.nan, X)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("cell", [(1234, 3), (0, 0), (1999, 4)])
def test_a_bad_cell_is_named(cell, value, layout, device, to_device):
    X = LAYOUTS[layout](replace_cell(B, *cell, value))
    model = gpupca.fit(B, 2)
    calls = [model.transform, model.denoise, gpupca.fit(B, 0).transform, gpupca.center, gpupca.covariance]
    calls += [gpupca.fit, gpupca.accumulate]
    kind = "NaN" if np.isnan(value) else "infinity"
    for call in calls:
        for data in X, to_device(X):
            with pytest.raises(ValueError, match=f"{kind}.* row {cell[0]}, column {cell[1]};"):
                call(data, device=device)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize(("missing", "value"), [("error", np.nan), ("drop", np.inf), ("mean", np.inf)])
def test_every_fit_method_names_the_cell(missing, value, fit_method, device):
    with pytest.raises(ValueError, match="row 1934, column 3"):
        fit_with_method(fit_method, replace_cell(B, 1934, 3, value), missing=missing, device=device)


def test_a_cell_is_named_in_the_caller_s_layout():
    with pytest.raises(ValueError, match="column 1234, row 3"):
        gpupca.fit(replace_cell(B, 1234, 3, np.nan).T, features="rows")


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_drop_and_mean(options, layout, fit_method, device):
    base = np.c_[B + np.array([0, 1e3, 0, 5, 0]), make_sparse()[:, :3].toarray()]
    base[:, 0] += np.linspace(0, 3, 2000)
    X = LAYOUTS[layout](limit_rows_for_gram(fit_method, insert_missing_values(base)))
    dense = to_numpy(X)
    complete = ~np.isnan(dense).any(axis=1)
    atol = 2e-3 if layout == "float32" else 1e-7

    model = fit_with_method(fit_method, X, 4, missing="drop", device=device, **options)
    assert_matches(model, dense[complete], **options)
    assert (model.n_samples, model.n_dropped) == (complete.sum(), (~complete).sum())
    scores = model.transform(X, device=device)
    assert np.isnan(scores[~complete]).all()
    np.testing.assert_allclose(
        scores[complete], compute_reference(dense[complete], **options).compute_scores(4), atol=atol
    )
    assert np.array_equal(np.isnan(model.denoise(X, device=device)).all(axis=1), ~complete)

    model = fit_with_method(fit_method, X, 4, missing="mean", device=device, **options)
    assert_matches(model, impute_means(dense), dtype=X.dtype, **options)
    np.testing.assert_allclose(
        model.transform(X, device=device),
        compute_reference(impute_means(dense), **options).compute_scores(4),
        atol=atol,
    )


@pytest.mark.parametrize("rows", [1, 7, 500])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_merged_statistics_fill_with_the_mean_of_all_rows(offset, rows, tmp_path):
    X = insert_missing_values(B[: 60 if rows < 500 else None] + offset, 0.2)
    X[: len(X) // 2, 2] = np.nan  # so that some parts have seen no value at all
    X[-rows:] = B[:rows] + offset
    parts = [gpupca.accumulate(part, missing="mean") for part in split_rows(X, rows)]
    for order in parts, parts[::-1]:
        total = order[0]
        for part in order[1:]:
            total = total.merge(part)
        total.save(tmp_path / "s.npz")
        assert_matches(gpupca.fit(gpupca.load(tmp_path / "s.npz")), impute_means(X))


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("missing", ["mean", "drop"])
def test_a_feature_that_is_missing_in_every_row_is_left_out(fit_method, missing, device):
    X = replace_cell(
        replace_cell(B[:100], slice(None), 2, np.nan), slice(30), 4, np.nan
    )  # 30 rows are one block
    model = fit_with_method(fit_method, X, 3, missing=missing, device=device)
    filled = np.where(np.isnan(X), [0, 0, 0, 0, np.nanmean(X[:, 4])], X)
    assert_matches(model, filled[30:] if missing == "drop" else filled)
    assert model.n_dropped == (30 if missing == "drop" else 0)
    assert not model.components[:, 2].any()
    assert np.isnan(model.denoise(X[30:], device=device)).any(axis=0).tolist() == [0, 0, 1, 0, 0]
    with pytest.raises(ValueError, match="Every value of the input is missing"):
        fit_with_method(fit_method, X * np.nan, missing=missing, device=device)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4"])
def test_masked_cells_are_missing(dtype, device):
    values = replace_cell(B * 10, 7, 4, -9999).astype(dtype)
    X = np.ma.masked_equal(values, -9999)
    with pytest.raises(ValueError, match="row 7, column 4"):
        gpupca.fit(X, device=device)
    assert_matches(gpupca.fit(X, missing="drop", device=device), np.delete(values, 7, axis=0))
    assert_matches(
        gpupca.fit(X, missing="mean", device=device), impute_means(X.astype("f8").filled(np.nan)), dtype=dtype
    )


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
@pytest.mark.parametrize("options", [{"scale": True}, {"center": False}], ids=str)
def test_a_weight_of_two_means_the_row_twice(options, missing, layout, fit_method, device):
    base = limit_rows_for_gram(fit_method, B @ make_gaussian(5, 5) + 7)
    X = LAYOUTS[layout](base if missing == "error" else insert_missing_values(base))
    weights = np.random.default_rng(0).integers(0, 4, len(base))
    repeated = np.repeat(to_numpy(X), weights, axis=0)
    repeated = impute_means(repeated) if missing == "mean" else repeated[~np.isnan(repeated).any(axis=1)]
    model = fit_with_method(fit_method, X, sample_weight=weights, missing=missing, device=device, **options)
    assert model.n_samples == len(repeated)
    assert_matches(model, repeated, dtype=X.dtype, **options)


def test_fractional_weights(device):
    weights = np.random.default_rng(0).random(2000)
    mean = np.average(B, axis=0, weights=weights)
    expected = (B - mean).T * weights @ (B - mean) / (weights.sum() - 1)
    np.testing.assert_allclose(
        gpupca.fit(B, sample_weight=weights, device=device).covariance(), expected, atol=1e-11
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(1999), "1999 values for 2000 rows"),
        (np.ones(2001), "2001 values for 2000 rows"),
        (np.ones((2000, 1)), "shape"),
        (np.zeros(2000), "zero"),
        (np.full(2000, 1e-4), "at least 2.*rescale"),
        (np.full(2000, 1 / 2000), "at least 2.*rescale"),
        (np.r_[np.ones(1999), -1], "row 1999"),
        (np.r_[np.nan, np.ones(1999)], "row 0"),
        (np.full(2000, 1e308), "at most"),
    ],
)
def test_bad_weights(weights, message):
    for data in B, iter([B]):
        with pytest.raises(ValueError, match=message):
            gpupca.fit(data, sample_weight=weights)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("weight", [1e45, 1e100])
def test_huge_weights(weight, fit_method, device):
    X = (make_gaussian(200, 80) / np.arange(1, 81)).astype("f4")
    model = fit_with_method(fit_method, X, 3, sample_weight=np.full(200, weight), device=device)
    np.testing.assert_allclose(
        model.explained_variance, compute_reference(X).variance[:3] * 199 / 200, rtol=1e-5
    )


def test_masked_bytes_are_exact(device):
    X = np.c_[np.arange(2000) % 251, 200 + (np.arange(2000) % 300 == 0)].astype("u1")
    masked = np.ma.array(X, mask=replace_cell(np.zeros(X.shape, bool), 7, 0, True))
    assert_matches(gpupca.fit(masked, missing="drop", device=device), np.delete(X, 7, axis=0))
