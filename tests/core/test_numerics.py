"""Offsets, outliers, ill-conditioning and extreme magnitudes, by every fit method and on every backend."""

import numpy as np
import pytest

import gpupca
from gpupca.solvers.precision import SMALL_JOB_FLOPS
from tests.core.fit_methods import FIT_METHODS, SOLVERS, fit_with_method, limit_rows_for_gram
from tests.hard_inputs import CASES, B, make_ill_conditioned, make_outlier_data, to_float32
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian, to_numpy

pytestmark = pytest.mark.usefixtures("eager_float32")


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("case", CASES)
def test_hard_input_meets_the_contract(case, fit_method, device):
    make, k = CASES[case]
    X = make()
    X = limit_rows_for_gram(fit_method, X if fit_method == "covariance" else X[:50_000])
    assert_matches(fit_with_method(fit_method, X, k, device=device), X)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("case", CASES)
def test_hard_input_meets_the_contract_under_the_default_threshold(case, fit_method, monkeypatch):
    monkeypatch.setattr("gpupca.solvers.precision.SMALL_JOB_FLOPS", SMALL_JOB_FLOPS)
    test_hard_input_meets_the_contract(case, fit_method, "cpu")


@pytest.mark.parametrize("case", CASES)
def test_cpu_and_gpu_agree(case, gpu):
    make, k = CASES[case]
    X = make()[:50_000]
    cpu, cuda = (gpupca.fit(X, k, device=device) for device in ("cpu", gpu))
    is_float32 = X.dtype == np.float32
    bound = 2e-5 if is_float32 else np.maximum(2e-9, 4e-14 * cpu.stretch[0] / cpu.stretch)
    assert np.all(np.abs((cuda.stretch / cpu.stretch) ** 2 - 1) <= bound)
    np.testing.assert_allclose(cuda.components, cpu.components, rtol=0, atol=1e-4 if is_float32 else 1e-6)


@pytest.mark.parametrize("row", [1, 999, 1999])
def test_an_outlier_in_any_row(row, device):
    assert_matches(gpupca.fit(make_outlier_data(row), device=device), make_outlier_data(row))


def test_precision_rises_only_where_it_is_needed():
    precisions = {
        "float32": to_float32(make_decaying(50_000, 16)),
        "float64": make_outlier_data(),
        "float64, refined": make_ill_conditioned(8),
    }
    for precision, X in precisions.items():
        assert gpupca.fit(X, 5, device="cpu").plan.precision == precision


@pytest.mark.parametrize(("power", "precision"), [(0.5, "float32"), (2, "float64")])
def test_keeping_every_component_wastes_no_pass(power, precision):
    X = make_decaying(50_000, 16, "f4", power=power)
    model = gpupca.fit(X, device="cpu")
    assert (model.plan.precision, model.plan.passes) == (precision, 1)
    assert_matches(model, X)


@pytest.mark.parametrize("value", [0.1, 0.37, 1.0003, 7.7])
def test_copies_of_a_two_valued_column_stay_within_the_estimate(value, device):
    X = to_float32(np.sign(make_gaussian(20_000, 1)) * np.full(30, value))
    model = gpupca.fit(X, 1, device=device)
    assert assert_matches(model, X) <= model.error_estimate


@pytest.mark.parametrize("options", [{}, {"center": False}], ids=str)
def test_a_pessimistic_float32_estimate_is_verified_in_one_pass(options):
    pixels = to_float32(make_decaying(5000, 100, mean=0).clip(0, 1) ** 8)  # mostly near 0, often exactly 1
    model = gpupca.fit(pixels, 10, device="cpu", solver="covariance", **options)
    assert (model.plan.precision, model.plan.passes) == ("float32", 2)
    assert np.all(assert_matches(model, pixels, **options) <= model.error_estimate)


@pytest.mark.parametrize("options", [{}, {"scale": True}], ids=str)
def test_features_of_tiny_magnitude_do_not_cost_a_second_pass(options):
    X = to_float32(make_decaying(20_000, 16) * np.r_[np.ones(15), 1e-33])
    model = gpupca.fit(X, 3, device="cpu", **options)
    assert (model.plan.precision, model.plan.passes) == ("float32", 1)
    assert_matches(model, X, **options)


def test_columns_in_different_units_need_no_second_pass(device):
    X = B * [1e6, 1e3, 1, 1e-3, 1e-5]
    model = gpupca.fit(X, device=device)
    assert model.plan.passes == 1
    assert_matches(model, X)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("decades", [6, 10, 12])
def test_worse_conditioning(decades, fit_method, device):
    X = limit_rows_for_gram(fit_method, make_ill_conditioned(decades))
    assert_matches(fit_with_method(fit_method, X, device=device), X)


def test_scores_far_from_the_origin(device):
    X = to_float32(B + 1e6)
    expected = compute_reference(X).compute_scores()
    model, scores = gpupca.fit_transform(X, device=device)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(model.transform(X, device=device), expected, rtol=0, atol=1e-4)


def test_small_scores_beside_large_ones_stay_accurate(device):
    X = to_float32(make_ill_conditioned(5))
    expected = compute_reference(X)
    white = gpupca.fit(X, device=device).whiten(X, device=device)
    np.testing.assert_allclose(
        white, expected.compute_scores() / np.sqrt(expected.variance), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("factor", "dtype"), [(1e18, "f4"), (1e-25, "f4"), (1e-170, "f8"), (1e200, "f8")])
def test_extreme_magnitudes(factor, dtype, scale, fit_method, device):
    base = limit_rows_for_gram(fit_method, B)
    expected, X = compute_reference(base, scale=scale), (base * factor).astype(dtype)
    model = fit_with_method(fit_method, X, scale=scale, device=device)
    np.testing.assert_allclose(
        model.explained_variance_ratio, expected.variance / expected.variance.sum(), rtol=1e-5
    )
    np.testing.assert_allclose(model.components, expected.components, atol=1e-4)
    singular = np.sqrt(expected.variance * (len(X) - 1)) * (1 if scale else factor)
    np.testing.assert_allclose(model.singular_values, singular, rtol=1e-5)
    white = model.whiten(X, device=device)
    np.testing.assert_allclose(white, expected.compute_scores() / np.sqrt(expected.variance), atol=1e-3)
    np.testing.assert_allclose(model.color(white, device=device) / factor, base, atol=1e-3)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
def test_scaling_columns_of_opposite_extremes(fit_method, device):
    base = limit_rows_for_gram(fit_method, B @ make_gaussian(5, 5))
    model = fit_with_method(fit_method, base * [1e-200, 1, 1e200, 1e-3, 1e150], scale=True, device=device)
    np.testing.assert_allclose(
        model.explained_variance, compute_reference(base, scale=True).variance, rtol=1e-9
    )


def test_a_stream_of_single_tiny_rows():
    stats = gpupca.accumulate(B[:1] * 1e-170)
    for row in B[1:40]:
        stats = stats.merge(gpupca.accumulate(row[None] * 1e-170))
    np.testing.assert_allclose(
        gpupca.fit(stats).stretch * 1e170, np.sqrt(compute_reference(B[:40]).variance), rtol=1e-9
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_reruns_are_bit_identical(solver, device):
    X = to_float32(make_gaussian(1200, 1000) * np.linspace(1, 3, 1000) ** 4)
    first, second = (gpupca.fit(X, 10, solver=solver, device=device) for _ in range(2))
    assert first.components.tobytes() == second.components.tobytes()
    assert first.stretch.tobytes() == second.stretch.tobytes()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_tied_loadings_give_the_same_sign_in_any_row_order(dtype, device):
    X = B[:, :2] @ [[1, 1], [0, 1]]
    for seed in range(30):
        shuffled = np.random.default_rng(seed).permutation(X)
        standard = ((shuffled - shuffled.mean(axis=0)) / shuffled.std(axis=0, ddof=1)).astype(dtype)
        for model in (
            gpupca.fit(standard, device=device),
            gpupca.fit(shuffled.astype(dtype), scale=True, device=device),
        ):
            np.testing.assert_allclose(model.components[1], [0.7071, -0.7071], atol=1e-4)


def test_mle_ignores_units_and_offsets(device):
    X = make_gaussian(2000, 10) * ([5, 4, 3] + [1] * 7)
    for variant in X, X * 1e-9, X + 1e8:
        assert gpupca.fit(variant, "mle", device=device).n_components == 3
    assert gpupca.fit(np.c_[B, B[:, 0] + B[:, 1]], "mle", device=device).n_components == 5
    assert 1 <= gpupca.fit(np.r_[np.eye(6), -np.eye(6)], "mle", device=device).n_components <= 5  # all tied


@pytest.mark.parametrize("seed", range(8))
def test_mle_agrees_with_scikit_learn(seed):
    from sklearn.decomposition import PCA

    X = make_gaussian(60 + 40 * seed, 12, seed) * np.r_[np.linspace(3, 1.2, seed + 1), np.ones(11 - seed)]
    assert gpupca.fit(X, "mle").n_components == PCA("mle").fit(X).n_components_


@pytest.mark.parametrize("low", [0.1, 0.3, 1 / 3])
def test_two_valued_columns_whose_roundings_add_up(low, device):
    rng = np.random.default_rng(0)
    shared = rng.random((200_000, 1)) < 0.5
    X = to_float32(np.where(shared ^ (rng.random((200_000, 6)) < 0.02), low, 0.77))
    model = gpupca.fit(X, device=device)
    assert np.all(assert_matches(model, X) <= model.error_estimate + 1e-13)


def test_data_with_an_unrepresentative_sample_is_shifted_again(device):
    X = B + 1e9
    weights = np.ones(2000)
    weights[::2], X[::2] = 0, -1e12
    model = gpupca.fit(X, sample_weight=weights, device=device)
    assert_matches(model, X[1::2])
    np.testing.assert_allclose(
        to_numpy(model.transform(X[1::2], device=device)),
        compute_reference(X[1::2]).compute_scores(),
        atol=1e-6,
    )


@pytest.mark.parametrize("options", [{"scale": True}, {"center": False}], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_a_measured_error_includes_that_of_the_scales_and_the_mean(seed, options):
    high, low = np.random.default_rng(seed).random(2)
    X = to_float32(
        np.where(make_gaussian(30_000, 1, seed + 9) + make_gaussian(30_000, 32, seed) > 0, high, -low)
    )
    model = gpupca.fit(X, 1, device="cpu", **options)
    assert np.all(assert_matches(model, X, **options) <= model.error_estimate)
