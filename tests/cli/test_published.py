"""Public files written by other people's software, against figures printed elsewhere."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpupca
from tests.cli.helpers import expect_success
from tests.reference import get_tolerances

_DATA = os.environ.get("GPUPCA_TEST_DATA")
CASES = json.loads(Path(_DATA, "expected.json").read_text()) if _DATA else []


@pytest.mark.parametrize("case", CASES, ids=lambda case: Path(case["file"]).name)
def test_reduce_reproduces_the_figures(shared_data, case):
    variances = case["reference_variance"]
    options = ["-k", len(variances), *["--scale"] * case["scale"]]
    options += ["--columns", ",".join(case["columns"])] if case["columns"] else []
    options += ["--key", case["key"]] if case.get("key") else []
    options += ["--mask", case["mask"]] if case.get("mask") else []
    options += ["--missing", "drop"] if case["rows_dropped"] else []
    summary = expect_success("reduce", shared_data / case["file"], "-o scores.csv --model m.npz", options)

    assert [summary["n_samples"], summary["n_features"]] == case["shape"]
    assert summary["n_dropped"] == case["rows_dropped"]
    bound = get_tolerances(summary["dtype"])[0]
    np.testing.assert_allclose(summary["explained_variance"], variances, rtol=bound)
    scores = pd.read_csv("scores.csv").iloc[:, -len(variances) :]
    assert len(scores) == case["shape"][0] + case["rows_dropped"]
    np.testing.assert_allclose(scores.var(), variances, rtol=bound)

    if published := case["published"]:
        model = gpupca.load("m.npz")
        actual = {
            "sdev": model.stretch,
            "variance": model.explained_variance,
            "pc1_abs": abs(model.components[0]),
        }
        values, unit = published["values"], 10.0 ** -published["decimals"]
        np.testing.assert_allclose(
            actual[published["quantity"]][: len(values)], values, rtol=0, atol=unit / 2
        )


def test_loadings_match_prcomp(shared_data):
    """`prcomp(USArrests, scale=TRUE)$rotation` in R, whose signs are arbitrary."""
    rotation = [
        [-0.5358995, 0.4181809, -0.3412327, 0.64922780],
        [-0.5831836, 0.1879856, -0.2681484, -0.74340748],
        [-0.2781909, -0.8728062, -0.3780158, 0.13387773],
        [-0.5434321, -0.1673186, 0.8177779, 0.08902432],
    ]
    expect_success(
        "reduce", shared_data / "tables/USArrests.csv", "--scale -o scores.csv --loadings loadings.csv"
    )
    loadings = pd.read_csv("loadings.csv", index_col="feature")
    assert list(loadings.index) == ["Murder", "Assault", "UrbanPop", "Rape"]
    np.testing.assert_allclose(loadings * [-1, -1, 1, -1], rotation, rtol=0, atol=5e-8)


def test_scores_join_a_published_h5ad_file(shared_data):
    import anndata

    path = shared_data / "formats/10x_pbmc68k_reduced.h5ad"
    summary = expect_success("reduce", path, "-k 4 -o out.h5ad")
    before, after = anndata.read_h5ad(path), anndata.read_h5ad("out.h5ad")
    pd.testing.assert_frame_equal(after.obs, before.obs)
    np.testing.assert_array_equal(after.uns["pca"]["variance"], summary["explained_variance"])
    centred = before.X - before.X.mean(axis=0, dtype=float)
    np.testing.assert_allclose(after.obsm["X_pca"], centred @ after.varm["PCs"], atol=1e-4)
