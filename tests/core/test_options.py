"""Preprocessing, masks, feature weights and feature axes, against NumPy; and that a model repeats its fit."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gpupca
from gpupca.errors import InputError
from tests.core.fit_methods import FIT_METHODS, fit_with_method, split_rows
from tests.hard_inputs import B, replace_cell
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian, to_numpy

COUNTS = (
    np.random.default_rng(0).poisson(np.exp(make_gaussian(90, 2) @ make_gaussian(2, 12, 1) / 2)).astype(float)
)
COUNTS[7] = 0
MASK = np.arange(12) % 3 > 0
WEIGHTS = np.linspace(0, 2, 12)


def preprocess_rows(X, method):
    if method == "l2":
        norms = np.linalg.norm(X, axis=1, keepdims=True)
        return X / np.where(norms > 0, norms, 1)
    totals = X.sum(axis=1, keepdims=True)
    scaled = X * 1e4 / np.where(totals > 0, totals, 1) if method == "lognorm" else X
    return X if method is None else np.log1p(scaled)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("method", "mask"), [("l2", None), ("log1p", None), ("lognorm", MASK), (None, MASK)])
def test_preprocessing_and_masks(fit_method, make, method, mask, device):
    expected = preprocess_rows(COUNTS, method)[:, slice(None) if mask is None else mask]
    model = fit_with_method(fit_method, make(COUNTS), 3, preprocess=method, mask=mask, device=device)
    assert_matches(model, expected)
    assert_allclose(
        model.transform(make(COUNTS), device=device), compute_reference(expected).compute_scores(3), atol=1e-9
    )


@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
def test_preprocessing_in_many_chunks(make, device, to_device):
    X = np.tile(COUNTS, (60, 1))
    model, scores = gpupca.fit_transform(
        to_device(make(X)), 3, preprocess="lognorm", memory="1MB", device=device
    )
    assert_matches(model, preprocess_rows(X, "lognorm"))
    assert_allclose(
        to_numpy(scores), compute_reference(preprocess_rows(X, "lognorm")).compute_scores(3), atol=1e-9
    )
    with pytest.raises(InputError, match=r"negative value -1\.0 at row 5000, column 4"):
        model.transform(to_device(make(replace_cell(X, 5000, 4, -1))), memory="1MB")


@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("method", ["l2", "lognorm"])
def test_preprocessing_of_extreme_and_missing_values(make, method, device):
    expected = preprocess_rows(COUNTS, method)
    extreme = COUNTS * np.resize([1e-200, 1, 1e200], 90)[:, None]
    assert_matches(gpupca.fit(make(extreme), 3, preprocess=method, device=device), expected)
    X = make(replace_cell(COUNTS, 50, 4, np.nan))
    assert_matches(
        gpupca.fit(X, 3, preprocess=method, missing="drop", device=device), np.delete(expected, 50, 0)
    )
    with pytest.raises(InputError, match=r"\(NaN\) at row 50, column 4"):
        gpupca.fit(X, 3, preprocess=method, mask=MASK, device=device)


def test_statistics_keep_their_preprocessing(tmp_path):
    gpupca.accumulate(COUNTS[:40], preprocess="lognorm", mask=MASK).save(tmp_path / "s.npz")
    first = gpupca.load(tmp_path / "s.npz")
    model = gpupca.fit(first.merge(gpupca.accumulate(COUNTS[40:], preprocess="lognorm", mask=MASK)), 2)
    assert_allclose(
        model.transform(COUNTS),
        compute_reference(preprocess_rows(COUNTS, "lognorm")[:, MASK]).compute_scores(2),
        atol=1e-9,
    )
    with pytest.raises(InputError, match="preprocess='lognorm' and preprocess=None"):
        first.merge(gpupca.accumulate(COUNTS, mask=MASK))
    with pytest.raises(InputError, match="different masks"):
        first.merge(gpupca.accumulate(COUNTS, preprocess="lognorm", mask=np.roll(MASK, 1)))
    with pytest.raises(InputError, match="accumulated with preprocess='lognorm'"):
        gpupca.fit(first, preprocess="l2")


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_feature_weights(fit_method, options, device):
    expected = compute_reference(
        compute_reference(COUNTS, **options).centred * np.sqrt(WEIGHTS), center=False
    )
    model = fit_with_method(fit_method, COUNTS, 11, feature_weight=WEIGHTS, device=device, **options)
    assert_allclose(model.explained_variance, expected.variance[:11], rtol=1e-9)
    scores = model.transform(COUNTS, device=device)
    assert_allclose(scores, expected.compute_scores(11), atol=1e-8)
    assert_allclose(model.inverse_transform(scores, device=device)[:, 1:], COUNTS[:, 1:], atol=1e-9)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS[1:], r"shape \(11,\).*\(12,\)"),
        (-WEIGHTS, "at index 1"),
        (0 * WEIGHTS, "Every feature_weight is zero"),
    ],
)
def test_invalid_feature_weights(weights, message):
    with pytest.raises(InputError, match=message):
        gpupca.fit(COUNTS, feature_weight=weights)


def test_a_field_keeps_its_axes(device, to_device):
    field = COUNTS.reshape(9, 10, 3, 4)
    model, scores = gpupca.fit_transform(to_device(field), n_feature_axes=2, feature_weight=np.ones((3, 4)))
    assert_allclose(
        to_numpy(scores), compute_reference(COUNTS).compute_scores().reshape(9, 10, 12), atol=1e-9
    )
    assert_allclose(to_numpy(model.inverse_transform(scores)), field, atol=1e-9)
    assert_allclose(model.denoise(field[2, 3], device=device), field[2, 3], atol=1e-9)
    assert_allclose(model.transform(field[2, 3], device=device), to_numpy(scores)[2, 3], atol=1e-9)
    with pytest.raises(InputError, match=r"shape \(4, 3\), and the model's have \(3, 4\)"):
        model.transform(field.swapaxes(2, 3))
    tokens = COUNTS.reshape(9, 10, 12)
    assert_allclose(gpupca.fit(tokens, n_feature_axes=1).transform(tokens), to_numpy(scores), atol=1e-9)


def test_one_sample_is_matched_by_name():
    frame = pytest.importorskip("pandas").DataFrame(B, columns=list("abcde"))
    model, expected = gpupca.fit(frame, 2), compute_reference(B).compute_scores(2)[3]
    for sample in frame.iloc[3][::-1], B[3], list(B[3]):
        assert_allclose(model.transform(sample), expected)
    assert_allclose(gpupca.fit(B.T, 2, features="rows").transform(B[3]), expected)


@pytest.mark.parametrize("epsilon", [0, 0.5])
def test_zca_whitening(epsilon, device):
    X = make_decaying(200, 6)
    values, vectors = np.linalg.eigh(np.cov(X.T))
    expected = (X - X.mean(axis=0)) @ vectors / np.sqrt(values + epsilon) @ vectors.T
    assert_allclose(gpupca.fit(X, whiten=True).whiten_zca(X, epsilon, device=device), expected, atol=1e-8)


def test_truncation_equals_a_smaller_fit():
    truncated, expected = gpupca.fit(B, 4).truncate_components(2), gpupca.fit(B, 2)
    assert_matches(truncated, B, n_components=2)
    assert truncated.residual_stretch == pytest.approx(expected.residual_stretch)
    with pytest.raises(InputError, match="from 0 to the model's 2 components"):
        truncated.truncate_components(3)


def test_whitening_and_normalisation_follow_the_fit():
    white = compute_reference(B).compute_scores(3) / np.sqrt(compute_reference(B).variance[:3])
    model, scores = gpupca.fit_transform(B, 3, whiten=True)
    matrix, bias = model.affine()
    for result in scores, model.transform(B), B @ matrix.T + bias:
        assert_allclose(result, white, atol=1e-9)
    assert_allclose(model.transform(B, whiten=False), compute_reference(B).compute_scores(3), atol=1e-9)
    assert_allclose(model.inverse_transform(scores), model.denoise(B), atol=1e-9)
    normalized = gpupca.fit(B, 3, whiten=True, normalize_scores=True)
    assert_allclose(normalized.transform(B), preprocess_rows(white, "l2"), atol=1e-9)
    with pytest.raises(InputError, match="not an affine map"):
        normalized.affine()


@pytest.mark.parametrize("seed", range(25))
def test_a_stored_model_repeats_its_fit(seed, device, tmp_path):
    choices = {
        "center": [True, False],
        "scale": [True, False],
        "whiten": [True, False],
        "normalize_scores": [True, False],
        "missing": ["error", "mean", "drop"],
        "preprocess": [None, "l2", "log1p", "lognorm"],
        "mask": [None, MASK],
        "feature_weight": [None, WEIGHTS],
        "features": ["columns", "rows"],
    }
    rng = np.random.default_rng(seed)
    options = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    X = (
        COUNTS
        if options["missing"] == "error"
        else replace_cell(replace_cell(COUNTS, 3, 1, np.nan), slice(None), 5, np.nan)
    )
    X = X.astype(rng.choice(["f4", "f8"]))
    X = X.T if options["features"] == "rows" else X
    model, scores = gpupca.fit_transform(X, 3, device=device, **options)
    model.save(tmp_path / "model.npz")
    for stored in gpupca.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(stored.transform(X, device=device), scores)
    is_plain = options["missing"] == "error" and not any(
        np.any(options[name])
        for name in ("whiten", "normalize_scores", "preprocess", "mask", "feature_weight")
    )
    assert np.load(tmp_path / "model.npz")["format_version"] == (1 if is_plain else 2)


def test_plan_leaves_a_generator_unread():
    blocks = (block for block in split_rows(B, 500))
    with pytest.raises(InputError, match="plan would consume"):
        gpupca.plan(blocks)
    assert_matches(gpupca.fit(blocks), B)


def test_unknown_and_invalid_options_get_short_errors():
    with pytest.raises(InputError, match=r"fit\(\) has no option 'white'"):
        gpupca.fit(B, white=True)
    with pytest.raises(InputError, match=r"transform\(\) has no option 'white'"):
        gpupca.fit(B).transform(B, white=True)
    with pytest.raises(InputError, match="give it to fit"):
        gpupca.accumulate(B, scale=True)
    with pytest.raises(InputError, match=r"^scale=<list> is not known; use one of True, False\.$"):
        gpupca.fit(B, scale=[1.0] * 8000)
    assert inspect.signature(gpupca.fit).parameters["missing"].default == "error"
