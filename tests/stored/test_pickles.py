"""Objects pickled by the first release load whole, and their estimators accept the remaining rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpupca
from tests.reference import assert_matches, compute_reference, impute_means
from tests.stored.cases import DATA, ESTIMATOR_CASES, FEATURE_NAMES, SAMPLES

FRAME = pd.DataFrame(DATA, columns=FEATURE_NAMES)


def load_pickle(name):
    return pickle.loads((SAMPLES / "pickles" / f"{name}.pickle").read_bytes())


def assert_fits_rows(estimator, case, row_count):
    """`estimator` is the fit of the first `row_count` rows of `case`."""
    rows = impute_means(case.data[:row_count])
    repeated = np.repeat(rows, case.weights[:row_count], axis=0) if case.weighted else rows
    model = estimator.model_
    assert estimator.n_components_ == case.parameters.get("n_components", 3)
    assert_matches(model, repeated, center=estimator.center, scale=estimator.scale, dtype=case.data.dtype)
    expected = (rows - model.mean) / model.scale @ model.components.T
    expected /= np.sqrt(model.explained_variance) if estimator.whiten else 1
    scores = estimator.transform(case.get_batch(0, row_count)["X"])
    np.testing.assert_allclose(scores, expected, atol=1e-4 if case.data.dtype == np.float32 else 1e-10)


@pytest.mark.parametrize("name", ESTIMATOR_CASES)
def test_estimator_loads_whole(name):
    case, estimator = ESTIMATOR_CASES[name], load_pickle(name)
    assert estimator.get_params() == gpupca.PCA(**case.parameters).get_params()
    assert estimator.n_features_in_ == 3
    assert list(getattr(estimator, "feature_names_in_", [])) == (FEATURE_NAMES if case.weighted else [])
    assert_fits_rows(estimator, case, case.calls[-1][1])
    assert_fits_rows(pickle.loads(pickle.dumps(estimator)), case, case.calls[-1][1])
    assert_fits_rows(estimator.fit(**case.get_batch(0, 25)), case, 25)


@pytest.mark.parametrize(
    "name", [name for name, case in ESTIMATOR_CASES.items() if case.calls[-1][1] < len(case.data)]
)
def test_partial_fit_continues(name):
    case, estimator = ESTIMATOR_CASES[name], load_pickle(name)
    estimator.partial_fit(**case.get_batch(case.calls[-1][1], None))
    assert_fits_rows(estimator, case, len(case.data))


def test_model_loads_whole():
    model = load_pickle("model")
    model.save("model.npz")
    for loaded in (model, gpupca.load("model.npz"), pickle.loads(pickle.dumps(model))):
        assert_matches(loaded, DATA, scale=True)
        assert list(loaded.feature_names) == FEATURE_NAMES
        assert (loaded.plan.solver, loaded.plan.n_samples) == ("covariance", 30)
        np.testing.assert_allclose(
            loaded.transform(FRAME), compute_reference(DATA, scale=True).compute_scores(2), atol=1e-12
        )


def test_plan_loads_whole():
    plan = load_pickle("plan")
    assert isinstance(plan, gpupca.Plan)
    assert (plan.n_samples, plan.n_features, plan.solver, plan.device) == (30, 3, "covariance", "cpu")
    assert "covariance" in str(plan)


def test_statistics_load_whole():
    statistics = load_pickle("statistics")
    assert_matches(gpupca.fit(statistics), DATA[:20])
    statistics.merge(gpupca.accumulate(FRAME[20:])).save("statistics.npz")
    model = gpupca.fit(gpupca.load("statistics.npz"))
    assert_matches(model, DATA)
    assert list(model.feature_names) == FEATURE_NAMES
