"""Diagnostics and the page for models with preprocessing, weights, masks, several axes and absent features."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpupca
from gpupca import diagnostics
from gpupca.diagnostics.stages import compute_stages
from tests.hard_inputs import make_read_only, replace_cell
from tests.memory import measure_peak_memory
from tests.reference import compute_reference, make_gaussian
from tests.report.samples import render_page
from tests.report.test_recall import compute_recall
from tests.report.test_statistics import compute_distances

X = make_read_only(np.maximum(make_gaussian(90, 12) * np.linspace(3, 1, 12) + 1, 0))
WEIGHTS, MASK = np.r_[0, np.linspace(0.5, 4, 11)], np.arange(12) % 4 != 1
LOGNORM = np.log1p(1e4 * X / X.sum(axis=1, keepdims=True))
WITH_ABSENT = replace_cell(X, slice(None), 5, np.nan)

# The input, the options of the fit, and the matrix that is analysed, before centring.
CASES = {
    "whiten": (X, {"whiten": True}, X),
    "normalize": (X, {"normalize_scores": True}, X),
    "l2": (
        X,
        {"preprocess": "l2", "whiten": True, "normalize_scores": True},
        X / np.linalg.norm(X, axis=1)[:, None],
    ),
    "log1p": (X, {"preprocess": "log1p", "center": False}, np.log1p(X)),
    "lognorm and mask": (X, {"preprocess": "lognorm", "mask": MASK}, LOGNORM[:, MASK]),
    "weights": (X, {"feature_weight": WEIGHTS, "center": False}, X * np.sqrt(WEIGHTS)),
    "scaled weights": (
        X,
        {"feature_weight": WEIGHTS, "scale": True},
        X / X.std(axis=0, ddof=1) * np.sqrt(WEIGHTS),
    ),
    "absent, drop": (WITH_ABSENT, {"missing": "drop"}, np.nan_to_num(WITH_ABSENT)),
    "absent, mean": (WITH_ABSENT, {"missing": "mean", "center": False}, np.nan_to_num(WITH_ABSENT)),
}


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("case", CASES)
def test_a_survey_describes_the_analysed_matrix(case, kind, device, to_device):
    data, options, analysed = CASES[case]
    model, center = gpupca.fit(data, 4, device="cpu", **options), options.get("center", True)
    expected, (t2, error) = (
        compute_reference(analysed, center=center),
        compute_distances(analysed, 4, center=center),
    )
    np.testing.assert_allclose(
        diagnostics.row_distances(model, kind(data), device=device), (t2, error), rtol=1e-7
    )
    survey = diagnostics.survey(
        model, to_device(kind(data)), metric="inner-product", tail=True, device=device
    )
    np.testing.assert_array_equal(survey.t2_outliers.index, np.argsort(-t2)[:10])
    np.testing.assert_array_equal(survey.error_outliers.index, np.argsort(-error)[:10])
    np.testing.assert_allclose(survey.profile.stretch**2, expected.variance[expected.variance > 1e-20])
    scores = expected.compute_scores(4) / (np.sqrt(expected.variance[:4]) if "whiten" in options else 1)
    scores /= np.linalg.norm(scores, axis=1)[:, None] if "normalize_scores" in options else 1
    assert survey.recall.by_count[4] == pytest.approx(compute_recall(analysed, scores, "inner-product"))


@pytest.mark.parametrize("case", CASES)
def test_correlations_are_those_of_the_analysed_matrix(case):
    data, options, analysed = CASES[case]
    expected = compute_reference(analysed, center=options.get("center", True))
    scores, norms = expected.compute_scores(3), np.linalg.norm(expected.centred, axis=0)
    cosines = (scores / np.linalg.norm(scores, axis=0)).T @ expected.centred / np.where(norms > 0, norms, 1)
    np.testing.assert_allclose(diagnostics.correlations(gpupca.fit(data, 3, **options)), cosines, atol=1e-9)


def test_normalised_scores_default_to_the_cosine_metric():
    assert diagnostics.survey(gpupca.fit(X, 2, normalize_scores=True), X).metric == "cosine"


def test_the_last_stage_is_the_weighted_centred_data():
    data = X[:, :2]
    model = gpupca.fit(data, feature_weight=[9, 1])
    sample, (matrix, origin) = diagnostics.survey(model, data).sample, compute_stages(model)[2]
    np.testing.assert_allclose(
        sample.white @ matrix + origin, ((data - data.mean(axis=0)) * [3, 1])[sample.index]
    )


def test_the_page_of_a_field_gives_indices_along_its_axes(tmp_path):
    field = replace_cell(WITH_ABSENT, 47, 6, 1e3).reshape(9, 10, 3, 4)
    weights = WEIGHTS.reshape(3, 4)
    model = gpupca.fit(field, 2, n_feature_axes=2, missing="drop", feature_weight=weights, whiten=True)
    assert diagnostics.row_distances(model, field)[0].shape == (9, 10)
    text = render_page(tmp_path, model, field).text
    for expected_text in (
        "3 × 4",
        "weighted; 1 missing in every row",
        "Whitened in",
        "feature (1, 2) alone",
        "row (4, 7)",
    ):
        assert expected_text in text
    assert "constant" not in text


@pytest.mark.parametrize("in_memory", [True, False], ids=["object", "file"])
def test_the_page_of_anndata_has_its_genes_and_cells(tmp_path, in_memory):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"kind": ["B", "T", "NK"] * 30}, index=[f"cell{i}" for i in range(90)])
    var = pd.DataFrame({"highly_variable": MASK}, index=[f"gene{j}" for j in range(12)])
    data = anndata.AnnData(scipy.sparse.csr_matrix(X), obs, var)
    if not in_memory:
        data.write_h5ad(data := tmp_path / "cells.h5ad")
    page = render_page(tmp_path, gpupca.fit(data, 1, preprocess="lognorm"), data)
    assert "selected from 12 by highly_variable, preprocessed with lognorm" in page.text
    assert {row[0] for row in page.rows if row[0].startswith("gene")} == set(var.index[MASK])
    outlier = compute_distances(LOGNORM[:, MASK], 1)[0].argmax()
    assert (
        next(row[0] for row in page.rows if row[0].startswith("cell"))
        == f"cell{outlier}{obs.kind.iloc[outlier]}"
    )


@pytest.mark.parametrize(
    ("shape", "k", "density"),
    [((600_000, 3), 2, None), ((2500, 500), 300, None), ((60, 40_000), 5, None), ((3000, 20_000), 3, 0.005)],
    ids=["tall", "many components", "wide", "sparse"],
)
def test_a_survey_stays_within_the_memory_budget(shape, k, density):
    rng, budget = np.random.default_rng(0), 20_000_000
    data = (
        scipy.sparse.random_array(shape, density=density, format="csr", rng=rng)
        if density
        else rng.random(shape, "f4")
    )
    model = gpupca.fit(data[:400], k, preprocess="l2")
    diagnostics.survey(model, data[:2])  # imports SciPy
    recall, peak = measure_peak_memory(
        lambda: diagnostics.survey(model, data, metric="cosine", tail=True, memory=budget).recall
    )
    assert peak < budget and (recall is not None or shape == (60, 40_000))
