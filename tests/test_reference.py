"""`assert_matches` accepts a correct model and rejects each kind of wrong one."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.reference import assert_matches, compute_reference, count_non_null_directions, make_gaussian

ROW_COUNT = 50
VARIANCES = np.array([9, 4.04, 4, 1, 1])  # well separated, two within 1%, two tied
WHITE = np.linalg.qr(np.c_[np.ones(ROW_COUNT), make_gaussian(ROW_COUNT, 5)])[0][:, 1:] * np.sqrt(
    ROW_COUNT - 1
)
X = WHITE * np.sqrt(VARIANCES) + 3


def make_model(k=5, **changes):
    """The exact PCA of X, but for `changes`."""
    fields = {
        "components": np.eye(5)[:k],
        "explained_variance": VARIANCES[:k],
        "explained_variance_ratio": VARIANCES[:k] / VARIANCES.sum(),
        "mean": np.full(5, 3.0),
        "scale": np.ones(5),
        "n_samples": ROW_COUNT,
    }
    return SimpleNamespace(**fields | changes)


def rotate_axes(first, second, angle):
    axes = np.eye(5)
    axes[np.ix_([first, second], [first, second])] = [
        [np.cos(angle), np.sin(angle)],
        [-np.sin(angle), np.cos(angle)],
    ]
    return axes


def test_correct_models_pass():
    assert_matches(make_model(), X)
    assert_matches(make_model(2), X, n_components=2)
    assert_matches(make_model(components=rotate_axes(3, 4, 0.5)), X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_model(0), "has 0 components"),
        (make_model(components=np.eye(6)[:5]), "shape"),
        (make_model(mean=np.full(5, 1e6)), "mean errors"),
        (make_model(mean=np.full(5, 3 + 1e-7)), "mean errors"),
        (make_model(scale=np.full(5, 2.0)), "scale"),
        (make_model(explained_variance=VARIANCES * (1 + 1e-8)), "variance errors"),
        (make_model(explained_variance=VARIANCES * np.nan), "variance errors"),
        (make_model(explained_variance_ratio=np.full(5, 9.0)), "ratio errors"),
        (make_model(n_samples=ROW_COUNT - 1), "n_samples"),
        (make_model(components=2 * np.eye(5)), "orthonormal"),
        (make_model(components=-np.eye(5)), "component 0"),
        (make_model(components=np.diag([1.0, 1, 1, 1, -1])), "positive"),
        (make_model(components=rotate_axes(0, 1, 1e-5)), "component 0"),
        (make_model(components=rotate_axes(1, 2, 1e-4)), "component 1"),
        (make_model(components=rotate_axes(2, 3, 1e-5)), "component 2"),
        (make_model(2, components=np.eye(5)[[0, 4]]), "component 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_model_fails(model, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches(model, X)


def test_wrong_component_count_fails():
    with pytest.raises(AssertionError, match="has 2 components"):
        assert_matches(make_model(2), X, n_components=3)


@pytest.mark.parametrize(
    ("deviations", "k", "expected_count"),
    [
        ([1e3, 1e-2, 0], 3, 1),  # the second column is below its float32 spacing, and negligible
        ([1e3, 1e-2, 1e-4], 3, 3),  # a real direction follows it
        ([1e3, 1e-2, 1e-4], 2, 1),  # that direction is not kept
        ([1, 1e-2, 0], 3, 2),  # it is not negligible
    ],
)
def test_null_rule(deviations, k, expected_count):
    data = WHITE[:, :3] * deviations + [0, 1e6, 0]
    assert count_non_null_directions(compute_reference(data), data, np.dtype("float32"), k) == expected_count
