"""Property: for any spectrum, offset, units, outliers, type, block size and row order, every fit meets the
accuracy contract, and its error estimate is no smaller than its error."""

import os

import numpy as np
import pytest

from tests.core.fit_methods import SOLVERS, fit_with_method
from tests.reference import EPS, assert_matches, compute_reference

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

seeded = hypothesis.settings(
    max_examples=int(os.environ.get("GPUPCA_TEST_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)


@st.composite
def draw_matrix(draw, rows, columns):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, d = draw(st.sampled_from(rows)), draw(st.sampled_from(columns))
    white = {
        "normal": lambda: rng.standard_normal((n, d)),
        "heavy tails": lambda: rng.standard_t(1.5, (n, d)),
        "spikes": lambda: rng.standard_normal((n, d)) * np.where(rng.random((n, d)) < 0.002, 4000, 1),
    }[draw(st.sampled_from(["normal", "normal", "heavy tails", "spikes"]))]()
    X = white * np.logspace(0, -draw(st.sampled_from([0, 0.5, 1, 2, 4, 9])), d)
    if draw(st.booleans()):
        X = X @ np.linalg.qr(rng.standard_normal((d, d)))[0]
    if levels := draw(st.sampled_from([0, 0, 0, 1, 3])):
        X = np.floor(X / X.std(axis=0) * levels).clip(-levels, levels - 1) * rng.random()
    X = X + draw(st.sampled_from([0, 0.1, 1, 100, 1e6])) * rng.standard_normal(d)
    if outlier := draw(st.sampled_from([0, 0, 30, 1e3, 1e6])):
        X[rng.integers(n)] += outlier * rng.standard_normal(d)
    X = X * 10 ** (draw(st.sampled_from([0, 0, 1, 4])) * rng.standard_normal(d).clip(-2, 2))
    if draw(st.booleans()):
        X = X[np.argsort(X[:, 0])]
    dtype = np.dtype(draw(st.sampled_from(["f4", "f4", "f4", "f8", "f8", "f2", "i2", "i8"])))
    if dtype.itemsize == 2 or dtype.kind == "i":
        X = X * (30_000 / (np.abs(X).max() or 1))
    return np.asarray(X.astype(dtype), order=draw(st.sampled_from("CF")))


def assert_meets_contract(X, data, fit_method, device):
    k = data.draw(st.integers(1, min(*X.shape, 12)))
    options = data.draw(st.sampled_from([{}, {}, {"scale": True}, {"center": False}]))
    block_rows = None if fit_method in SOLVERS else data.draw(st.integers(max(1, len(X) // 40), len(X)))
    model = fit_with_method(fit_method, X, k, block_rows=block_rows, device=device, **options)
    errors = assert_matches(model, X, **options)
    non_null = model.stretch > 0
    reference_error = (
        30 * EPS * np.sqrt(compute_reference(X, **options).variance[0]) / model.stretch[non_null]
    )
    assert np.all(errors[non_null] <= model.error_estimate[non_null] + reference_error)


@pytest.mark.usefixtures("eager_float32")
@pytest.mark.parametrize("fit_method", ["covariance", "krylov", "blocks", "stream"])
@seeded
@hypothesis.given(X=draw_matrix(rows=[2, 7, 300, 5000, 30_000], columns=[1, 2, 3, 8, 20]), data=st.data())
def test_tall(X, data, fit_method, device):
    assert_meets_contract(X, data, fit_method, device)


@pytest.mark.usefixtures("eager_float32")
@pytest.mark.parametrize("fit_method", ["gram", "krylov", "stream"])
@hypothesis.settings(seeded, max_examples=seeded.max_examples // 2)
@hypothesis.given(X=draw_matrix(rows=[3, 20, 120], columns=[10, 100, 260]), data=st.data())
def test_wide(X, data, fit_method, device):
    assert_meets_contract(X, data, fit_method, device)
