"""Options and conversions that meet in two calls: in a merge, or in a fit and a later transform."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpupca
from gpupca.errors import InputError
from tests.reference import compute_reference, make_gaussian

pd = pytest.importorskip("pandas")
X = make_gaussian(60, 6) * [6, 5, 4, 3, 2, 1]
HUGE = np.random.default_rng(0).integers(1, 100, (60, 2)) + 2**60


def test_a_rounded_constant_is_refused_where_other_rows_may_differ():
    frame = pd.DataFrame({0: np.full(60, 2**60 + 100), 1: X[:, 0]})
    assert gpupca.fit(frame, 1).components.tolist() == [[0, 1]]
    for call in gpupca.accumulate, gpupca.fit(HUGE).transform:
        with pytest.raises(InputError, match="would round"):
            call(frame)


def test_signed_and_unsigned_statistics_merge_exactly():
    stats = gpupca.accumulate(HUGE[:30]).merge(gpupca.accumulate(HUGE[30:].astype("u8")))
    assert_allclose(
        gpupca.fit(stats, scale=True).explained_variance, compute_reference(HUGE, scale=True).variance
    )


@pytest.mark.parametrize("option", [{"mask": np.arange(6) > 0}, {"n_feature_axes": 2}], ids=["mask", "axes"])
def test_reading_options_do_not_apply_to_statistics(option):
    with pytest.raises(InputError, match="to accumulate"):
        gpupca.fit(gpupca.accumulate(X), **option)


def test_feature_weights_are_matched_by_name():
    weights = pd.Series(np.arange(1.0, 7), index=list("abcdef"))
    model = gpupca.fit(pd.DataFrame(X, columns=list("abcdef")), feature_weight=weights[::-1])
    assert_allclose(model.explained_variance, compute_reference(X * np.sqrt(weights.to_numpy())).variance)


def test_a_covariance_that_overflows_is_an_error(device):
    with pytest.raises(InputError, match="overflows float32"):
        gpupca.covariance((3e38 * np.sign(X)).astype("f4"), device=device)


def test_masked_features_come_back_as_nan(device):
    field, mask = X.reshape(60, 2, 3), np.array([[True, False, True], [True, True, False]])
    model, scores = gpupca.fit_transform(field, n_feature_axes=2, mask=mask, device=device)
    for result in model.inverse_transform(scores, device=device), model.denoise(field, device=device):
        assert_allclose(result, np.where(mask, field, np.nan), atol=1e-9)
        assert_allclose(model.transform(result, device=device), scores, atol=1e-9)


def test_statistics_keep_their_layout(tmp_path):
    square = X[:6]
    np.save(tmp_path / "x.npy", square.T)
    for data in square.T, tmp_path / "x.npy":
        model = gpupca.fit(gpupca.accumulate(data, features="rows"), 2)
        assert_allclose(model.transform(data).T, compute_reference(square).compute_scores(2))


def test_a_masked_stream_that_is_no_longer_buffered():
    rows, mask = np.tile(X, (2000, 1)), np.arange(6) > 1
    variance = gpupca.PCA(2, mask=mask).partial_fit(rows).explained_variance_
    assert_allclose(variance, compute_reference(rows[:, mask]).variance[:2])


def test_mle_ignores_features_that_are_missing_in_every_row():
    rows = make_gaussian(500, 8) * [5, 4, 3, 1, 1, 1, 1, 1]
    assert gpupca.fit(np.c_[rows, np.full(500, np.nan)], "mle", missing="mean").n_components == 3


def test_load_and_save_hide_the_credentials_in_a_url():
    pytest.importorskip("fsspec")
    url = "memory://user:SECRET@bucket/absent.npz?X-Amz-Signature=SECRET"
    for call in gpupca.load, gpupca.fit(X).save:
        with pytest.raises(InputError, match=r"absent\.npz") as error:
            call(url)
        assert "SECRET" not in str(error.value)
