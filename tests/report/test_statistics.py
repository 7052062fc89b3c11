"""The report's numbers against formulas that share no code with gpupca."""

import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import gpupca
from gpupca import diagnostics
from gpupca.diagnostics.components import get_rank, get_variance_profile
from gpupca.diagnostics.stages import compute_stages
from gpupca.errors import InputError
from tests import hard_inputs
from tests.hard_inputs import make_read_only, replace_cell
from tests.reference import compute_reference, impute_means, make_decaying, make_gaussian

X = make_read_only(make_decaying(300, 7))
OPTIONS = [{}, {"scale": True}, {"center": False}, {"center": False, "scale": True}]


def compute_distances(data, k, **options):
    """T² through the inverse covariance of the scores, and the error through least squares."""
    expected = compute_reference(data, **options)
    scores = expected.compute_scores(k)
    t2 = (scores * np.linalg.solve(scores.T @ scores / (len(scores) - 1), scores.T).T).sum(axis=1)
    squares = np.linalg.lstsq(expected.components[:k].T, expected.centred.T)[1]
    return t2, np.sqrt(squares)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("data", [X, replace_cell(X, slice(0, 90), 2, np.nan)], ids=["complete", "missing"])
def test_correlations_are_pearsons(data, scale):
    model = gpupca.fit(data, 3, scale=scale, missing="mean")
    scores = compute_reference(impute_means(data), scale=scale).compute_scores(3)
    expected = np.corrcoef(scores.T, impute_means(data).T)[:3, 3:]
    np.testing.assert_allclose(diagnostics.correlations(model), expected, atol=1e-9)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_quality_is_r_squared_and_contributions_split_the_variance(options):
    model, expected = gpupca.fit(X, **options), compute_reference(X, **options)
    left = np.linalg.lstsq(expected.compute_scores(2), expected.centred)[1]
    np.testing.assert_allclose(diagnostics.quality(model, 2), 1 - left / (expected.centred**2).sum(axis=0))
    products = (expected.compute_scores().T @ expected.centred) ** 2
    fractions = products / products.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(diagnostics.contributions(model), fractions, atol=1e-9)


def test_constant_features_and_null_directions_count_for_nothing():
    model = gpupca.fit(np.c_[X[:, :2], np.full(300, 7.0)])
    assert get_rank(model) == 2
    np.testing.assert_allclose(diagnostics.quality(model), [1, 1, 0])
    np.testing.assert_allclose(diagnostics.contributions(model).sum(axis=1), [1, 1, 0])


@pytest.mark.parametrize("fraction", [0.8, 0.9, 0.95, 0.99])
def test_the_count_for_a_fraction_is_what_a_fit_keeps(fraction):
    variance = compute_reference(X).variance
    expected = 1 + np.argmax(variance.cumsum() > fraction * variance.sum())
    assert (
        get_variance_profile(gpupca.fit(X)).count_components(fraction)
        == expected
        == gpupca.fit(X, fraction).n_components
    )
    assert get_variance_profile(gpupca.fit(X, int(expected) - 1)).count_components(fraction) is None


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("data", [X, hard_inputs.make_sparse()], ids=["dense", "sparse"])
def test_distances(data, options, device, to_device):
    model = gpupca.fit(data, 4, device="cpu", **options)
    for given in (data, to_device(data)):
        result = diagnostics.row_distances(model, given, 3, device=device)
        np.testing.assert_allclose(result, compute_distances(data, 3, **options), rtol=1e-7)


@pytest.mark.parametrize(
    "case",
    [
        "float32 with an offset",
        "timestamps",
        "huge integers",
        "squares overflow float32",
        "sparse with a full column",
    ],
)
def test_distances_on_hard_inputs(case):
    data = hard_inputs.CASES[case][0]()
    result = diagnostics.row_distances(gpupca.fit(data, 2), data)
    for got, expected in zip(result, compute_distances(data, 2), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * expected.mean())


def test_a_sparse_row_close_to_the_components_keeps_its_small_error():
    data = np.outer(np.arange(50.0) % 5, [1, 2, 0, 3]) + 1e-7 * make_gaussian(50, 4) * [1, 1, 0, 0]
    model = gpupca.fit(data, 1)
    result = diagnostics.row_distances(model, scipy.sparse.csr_array(data))[1]
    np.testing.assert_allclose(result, compute_distances(data, 1)[1], rtol=1e-4)


def test_missing_values():
    data = replace_cell(X, [3, 50], 1, np.nan)
    result = np.array(diagnostics.row_distances(gpupca.fit(data, 2, missing="drop"), data))
    assert np.isnan(result[:, [3, 50]]).all()
    np.testing.assert_allclose(np.delete(result, [3, 50], 1), compute_distances(np.delete(X, [3, 50], 0), 2))
    result = diagnostics.row_distances(gpupca.fit(data, 2, missing="mean"), data)
    np.testing.assert_allclose(result, compute_distances(impute_means(data), 2))
    with pytest.raises(InputError, match="row 3, column 1"):
        diagnostics.row_distances(gpupca.fit(X, 2), data)


def test_outliers_are_the_largest_of_all_rows_and_name_their_feature(device, to_device):
    data = make_gaussian(9000, 4) * [9, 5, 1, 1]
    data[8500, 1], data[17, 3] = 60, 12
    model = gpupca.fit(data, 2, device="cpu")
    result = diagnostics.survey(model, to_device(data), device=device)
    t2, error = compute_distances(data, 2)
    np.testing.assert_array_equal(result.t2_outliers.index, np.argsort(-t2)[:10])
    np.testing.assert_array_equal(result.error_outliers.index, np.argsort(-error)[:10])
    assert (result.t2_outliers.index[0], result.t2_outliers.top_contributors[0]) == (8500, 1)
    assert (result.error_outliers.index[0], result.error_outliers.top_contributors[0]) == (17, 3)


def test_limits_follow_the_beta_and_f_distributions():
    model, n, k = gpupca.fit(X[:20], 3), 20, 3
    fitted = (n - 1) ** 2 / n * scipy.stats.beta.ppf(0.99, k / 2, (n - k - 1) / 2)
    new = k * (n * n - 1) / (n * (n - k)) * scipy.stats.f.ppf(0.99, k, n - k)
    assert diagnostics.survey(model, X[:20]).limits[0] == pytest.approx(fitted)
    assert diagnostics.survey(model, X[20:40]).limits[0] == pytest.approx(new)


def test_one_gaussian_row_in_a_hundred_passes_each_limit():
    data = make_gaussian(20_000, 12) * np.r_[9, 6, 4, np.linspace(1, 0.6, 9)]
    limits = diagnostics.survey(gpupca.fit(data, 3), data).limits
    for values, limit in zip(compute_distances(data, 3), limits, strict=True):
        assert 0.006 < (values > limit).mean() < 0.016


@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
@pytest.mark.parametrize("shape", [(200, 12), (12, 200)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_the_residual_spectrum_is_what_the_model_left_out(kind, shape, options, device):
    data = replace_cell(np.maximum(make_gaussian(*shape), 0), 4, 5, np.nan)
    model = gpupca.fit(data, 2, missing="mean", device="cpu", **options)
    result = diagnostics.survey(model, [kind(data[:7]), kind(data[7:])], tail=True, device=device).profile
    variance = compute_reference(impute_means(data), **options).variance
    variance = variance[variance > 1e-20]
    np.testing.assert_allclose(result.stretch**2, variance, rtol=1e-9)
    np.testing.assert_allclose(result.fractions, variance / variance.sum(), rtol=1e-9)


@pytest.mark.parametrize("other", [X[:100], make_decaying(300, 7, seed=1)], ids=["fewer", "as many"])
def test_other_rows_give_no_residual_spectrum(other):
    assert len(diagnostics.survey(gpupca.fit(X, 2), iter([other]), tail=True).profile.fractions) == 2


def test_the_stages_lead_from_white_data_to_the_data():
    data = X[:, :2]
    white = diagnostics.survey(model := gpupca.fit(data), data).sample
    first, stretched, rotated = (white.white @ matrix + origin for matrix, origin in compute_stages(model))
    np.testing.assert_allclose(np.cov(first.T), np.eye(2), atol=1e-12)
    np.testing.assert_allclose(stretched, compute_reference(data).compute_scores()[white.index])
    np.testing.assert_allclose(rotated, data[white.index])
