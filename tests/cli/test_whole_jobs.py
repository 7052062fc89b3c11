"""Whole jobs as one command each, against NumPy, and by every way of running them."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import gpupca
from tests.cli.helpers import expect_failure, expect_success, run_command
from tests.files.helpers import make_list_array
from tests.reference import compute_reference, make_decaying, make_gaussian

EMBEDDINGS = (make_decaying(640, 24) + 0.3).astype(np.float32)
COUNTS = (
    np.random.default_rng(0)
    .poisson(np.exp(make_gaussian(300, 3) @ make_gaussian(3, 40, 1) / 2 - 1))
    .astype(np.float32)
)
IS_VARIABLE = np.arange(40) % 3 == 0
IS_SEA = np.arange(48).reshape(6, 8) % 7 != 0
FIELD = np.where(IS_SEA, make_decaying(90, 48).reshape(90, 6, 8) + 290, np.nan)
AREA = np.cos(np.radians(np.linspace(-75, 75, 6)))[:, None] * np.ones(8)


@pytest.fixture(scope="module")
def scheduler_address():
    from tests.cluster.clusters import open_loopback_cluster

    with open_loopback_cluster(2) as client:
        yield client.scheduler.address


@pytest.fixture(params=["local", "checkpoint", "accumulate", "scheduler"])
def run_reduce(request):
    """Takes the inputs with the options for reading, those for fitting and those for writing. Saves m.npz."""

    def run_job(reading, fitting, writing):
        if request.param == "accumulate":
            expect_success("accumulate", reading, "-o s.npz")
            summary = expect_success("fit s.npz", fitting, "-o m.npz")
            expect_success("transform m.npz", reading.split()[0], writing)
            return summary
        command = ["reduce", reading, fitting, writing, "--model m.npz"]
        if request.param == "scheduler":
            command += ["--scheduler", request.getfixturevalue("scheduler_address")]
        elif request.param == "checkpoint":
            command += ["--checkpoint ck --memory 1MB"]
            expect_success(*command)
        summary = expect_success(*command)
        assert ("the model is fitted" in summary["stderr"]) == (request.param == "checkpoint")
        return summary

    return run_job


def normalize_rows(rows):
    return rows / np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)


def save_embeddings():
    Path("in").mkdir()
    for name, rows in (("in/a", range(250)), ("in/b", range(250, 600)), ("queries", range(600, 640))):
        columns = {
            "id": rows,
            "text": ["passage"] * len(rows),
            "embedding": make_list_array(EMBEDDINGS[rows]),
        }
        pq.write_table(pa.table(columns), f"{name}.parquet")


def test_embeddings_for_search(run_reduce):
    save_embeddings()
    writing = "--dtype float16 --keep-columns id --vector-column v -o out/"
    summary = run_reduce("in --preprocess l2", "-k 8 --normalize-scores", writing)
    assert (summary["preprocess"], summary["normalize_scores"], summary["whiten"]) == ("l2", True, False)

    documents, queries = np.split(normalize_rows(EMBEDDINGS), [600])
    expected = compute_reference(documents)
    table = pq.read_table("out")
    assert table.column_names == ["id", "v"] and table["id"].to_pylist() == list(range(600))
    assert table["v"].type == pa.list_(pa.float16(), 8)
    np.testing.assert_allclose(table["v"].to_pylist(), normalize_rows(expected.compute_scores(8)), atol=6e-4)

    centred = queries - documents.mean(axis=0)
    for k in (8, 3):
        summary = expect_success("transform m.npz queries.parquet -o queries.npy -k", k)
        scores = centred @ expected.components[:k].T
        np.testing.assert_allclose(np.load("queries.npy"), normalize_rows(scores), atol=1e-4)
        assert summary["n_components"] == k
        assert summary["variance_kept"] == pytest.approx((scores**2).sum() / (centred**2).sum(), rel=1e-4)


def save_counts():
    genes = pd.DataFrame(
        {"highly_variable": IS_VARIABLE, "other": ~IS_VARIABLE}, [f"g{j}" for j in range(40)]
    )
    anndata.AnnData(scipy.sparse.csr_matrix(COUNTS), var=genes).write_h5ad("counts.h5ad")
    return np.log1p(COUNTS.astype(np.float64) / COUNTS.sum(axis=1, keepdims=True) * 1e4)


def test_raw_counts_to_x_pca(run_reduce):
    expected = compute_reference(save_counts()[:, IS_VARIABLE])
    summary = run_reduce("counts.h5ad --preprocess lognorm", "-k 3", "-o out.h5ad")
    assert (summary["mask"], summary["n_features"]) == ("highly_variable", IS_VARIABLE.sum())
    cells = anndata.read_h5ad("out.h5ad")
    np.testing.assert_array_equal(cells.X.toarray(), COUNTS)
    np.testing.assert_allclose(cells.obsm["X_pca"], expected.compute_scores(3), atol=1e-3)
    np.testing.assert_allclose(cells.varm["PCs"][IS_VARIABLE], expected.components[:3].T, atol=1e-4)
    assert not cells.varm["PCs"][~IS_VARIABLE].any()
    assert cells.uns["pca"]["params"]["mask_var"] == "highly_variable"


@pytest.mark.parametrize(("mask", "genes"), [("none", np.ones(40, bool)), ("other", ~IS_VARIABLE)])
def test_another_mask(mask, genes):
    expected = compute_reference(save_counts()[:, genes])
    command = f"reduce counts.h5ad --preprocess lognorm -k 2 -o out.npy --loadings l.csv --checkpoint ck --mask {mask}"
    expect_success(command, "--mask highly_variable")
    output = run_command(command)[1]
    assert f"mask         {'none' if mask == 'none' else 'var[' + repr(mask)}" in output
    np.testing.assert_allclose(np.load("out.npy"), expected.compute_scores(2), atol=1e-3)
    assert list(pd.read_csv("l.csv")["feature"]) == [f"g{j}" for j in np.flatnonzero(genes)]
    assert "'absent'" in expect_failure(command, "--mask absent")


def test_model_with_a_mask_finds_its_genes_in_any_order():
    expected = compute_reference(save_counts()[:, IS_VARIABLE])
    expect_success("fit counts.h5ad --preprocess lognorm -k 2 -o m.npz")
    cells = anndata.read_h5ad("counts.h5ad")[:, ::-1].copy()
    cells.var["highly_variable"] = np.arange(40) < 5
    cells.write_h5ad("reversed.h5ad")
    expect_success("transform m.npz reversed.h5ad -o out.h5ad")
    cells = anndata.read_h5ad("out.h5ad")
    np.testing.assert_allclose(cells.obsm["X_pca"], expected.compute_scores(2), atol=1e-3)
    np.testing.assert_allclose(cells.varm["PCs"][::-1][IS_VARIABLE], expected.components[:2].T, atol=1e-4)


@pytest.mark.parametrize("suffix", ["csv", "h5ad"])
def test_denoising_writes_the_masked_genes(suffix):
    normalized = save_counts()[:, IS_VARIABLE]
    expect_success(f"denoise counts.h5ad --preprocess lognorm -o out.{suffix}")
    table = pd.read_csv("out.csv", index_col=0) if suffix == "csv" else anndata.read_h5ad("out.h5ad").to_df()
    assert list(table) == [f"g{j}" for j in np.flatnonzero(IS_VARIABLE)]
    np.testing.assert_allclose(table, normalized, atol=1e-3)


def save_field(name):
    xarray = pytest.importorskip("xarray")
    dataset = xarray.Dataset(
        {"sst": (("time", "lat", "lon"), FIELD), "bounds": (("lat", "side"), np.ones((6, 2)))}
    )
    if name.endswith(".nc"):
        pytest.importorskip("netCDF4")
        dataset.to_netcdf(name, encoding={"sst": {"_FillValue": -999.0}})
    else:
        dataset.to_zarr(name, consolidated=False)
    np.save("area.npy", AREA)
    return compute_reference(FIELD[:, IS_SEA] * np.sqrt(AREA[IS_SEA]))


@pytest.mark.parametrize("name", ["sst.zarr", "sst.nc"])
def test_field_with_area_weights_and_land(run_reduce, name):
    expected = save_field(name)
    summary = run_reduce(
        f"{name} --key sst --n-feature-axes 2 --missing drop", "-k 3 --feature-weight area.npy", "-o out.npy"
    )
    assert (summary["n_samples"], summary["feature_shape"]) == (90, [6, 8])
    np.testing.assert_allclose(np.load("out.npy"), expected.compute_scores(3), atol=1e-8)
    patterns = gpupca.load("m.npz").components.reshape(3, 6, 8)
    np.testing.assert_allclose(patterns[:, IS_SEA], expected.components[:3], atol=1e-8)
    assert not patterns[:, ~IS_SEA].any()
    kept = expect_success("transform m.npz", name, "-o out.npy")["variance_kept"]
    assert kept == pytest.approx(expected.variance[:3].sum() / expected.variance.sum())


@pytest.mark.parametrize("options", ["", "--no-center --scale", "--missing mean --whiten", "--missing drop"])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
def test_variance_kept_on_new_rows(device, layout, options):
    rows = np.log1p(COUNTS.astype(np.float64))
    counts = COUNTS.copy()
    counts[250, 3] = np.nan if "--missing" in options else counts[250, 3]
    for name, part in zip(("old", "new"), np.split(counts, [200]), strict=True):
        anndata.AnnData(layout(part)).write_h5ad(f"{name}.h5ad")
    expect_success("fit old.h5ad --preprocess log1p -k 3 -o m.npz", options)
    summary = expect_success("transform m.npz new.h5ad --normalize-scores -o out.npy --device", device)

    old, new = np.split(rows, [200])
    if "mean" in options:
        new[50, 3] = old[:, 3].mean()
    new = np.delete(new, 50, axis=0) if "drop" in options else new
    new = new / old.std(axis=0, ddof=1) if "--scale" in options else new - old.mean(axis=0)
    scores = new @ gpupca.load("m.npz").components.T
    assert summary["variance_kept"] == pytest.approx((scores**2).sum() / (new**2).sum(), rel=1e-4)
    norms = np.linalg.norm(np.load("out.npy"), axis=1)
    np.testing.assert_allclose(norms[~np.isnan(norms)], np.ones(len(new)), rtol=1e-5)


def test_npy_output_keeps_the_axes():
    save_field("sst.zarr")
    expect_success(
        "denoise sst.zarr --key sst --n-feature-axes 2 --missing mean --feature-weight area.npy -o out.npy"
    )
    np.testing.assert_allclose(np.load("out.npy"), FIELD, atol=1e-8)
    Path("in").mkdir()
    for index, part in enumerate(np.split(EMBEDDINGS.reshape(16, 40, 24), [5])):
        np.save(f"in/{index}.npy", part)
    assert "--n-feature-axes" in expect_failure("reduce in -o out.npy")
    for output in ("out.npy", "out/"):
        summary = expect_success("reduce in --n-feature-axes 1 -k 2 -o", output)
        scores = np.concatenate(list(map(np.load, summary["outputs"])))
        np.testing.assert_allclose(
            scores, compute_reference(EMBEDDINGS).compute_scores(2).reshape(16, 40, 2), atol=1e-4
        )


@pytest.mark.parametrize(
    "content", ["4\n1\n9\n", "4,1,9\n", "c,a,b\n9,4,1\n", "name,weight\nc,9\nunused,7\na,4\nb,1\n"]
)
def test_feature_weights_from_a_table(content):
    pd.DataFrame(EMBEDDINGS[:, :3], columns=list("abc")).to_parquet("t.parquet")
    Path("weights.csv").write_text(content)
    summary = expect_success("fit t.parquet --feature-weight weights.csv -o m.npz")
    np.testing.assert_allclose(
        summary["explained_variance"], compute_reference(EMBEDDINGS[:, :3] * [2, 1, 3]).variance, 1e-5
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("reduce e.npy -o out.npy --preprocess lognorm", "negative value"),
        ("reduce e.npy -o out.npy --feature-weight w.npy", "--feature-weight has shape (5,)"),
        ("reduce e.npy -o out.npy --feature-weight none.npy", "none.npy"),
        ("reduce e.npy --columns 0,1,2,3,4 -o w.npy --feature-weight w.npy", "is also the input"),
        ("fit plain.npz l2.npz -o m.npz", "cannot be merged"),
        ("fit plain.npz --preprocess l2 -o m.npz", "preprocess"),
        ("transform model.npz e.npy -k 3 -o out.npy", "-k 3 must be between 1 and the model's 2"),
    ],
)
def test_invalid_options(command, expected):
    np.save("e.npy", EMBEDDINGS)
    np.save("w.npy", np.ones(5))
    gpupca.fit(EMBEDDINGS, 2).save("model.npz")
    gpupca.accumulate(EMBEDDINGS).save("plain.npz")
    gpupca.accumulate(EMBEDDINGS, preprocess="l2").save("l2.npz")
    assert expected in expect_failure(command)
