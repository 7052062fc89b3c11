"""`.h5ad` output, read back by anndata."""

import os
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

from gpupca.batch.writers import deferred_errors
from tests.cli.helpers import expect_success, run_subprocess, save_shards
from tests.files.helpers import X, write_10x
from tests.reference import compute_reference, make_gaussian

RAW = np.c_[X, X[:, :2] ** 2]


def make_anndata():
    obs = pd.DataFrame(
        {"type": pd.Categorical(["b", "t"] * 150), "depth": pd.array([*range(299), None], "Int32")},
        index=[f"cell{row}" for row in range(300)],
    )
    var = pd.DataFrame({"gene_ids": [f"ENSG{column}" for column in range(6)]}, index=list("abcdef"))
    ranks = np.rec.fromarrays([np.array(["a", "é"], object), np.array([1.5, 2.5])], names="name,score")
    data = anndata.AnnData(X * 2, obs, var, uns={"note": "kept", "nested": {"count": 3, "ranks": ranks}})
    data.layers["counts"], data.obsp["graph"] = (
        scipy.sparse.csr_matrix(X),
        scipy.sparse.eye(300, format="csr"),
    )
    data.obsm["X_pca"], data.obsm["X_other"], data.varm["PCs"] = np.ones((300, 9)), X[:, 1:5], np.ones((6, 9))
    data.raw = anndata.AnnData(scipy.sparse.csr_matrix(RAW), var=pd.DataFrame(index=list("abcdefgh")))
    return data


def save_anndata(name):
    data = make_anndata()
    (data.write_h5ad if name.endswith("h5ad") else data.write_zarr)(name)
    return data


def assert_holds_pca(data, matrix, loadings, **options):
    expected = compute_reference(matrix, **options)
    np.testing.assert_allclose(data.obsm["X_pca"], expected.compute_scores(2), atol=1e-3)
    np.testing.assert_allclose(loadings, expected.components[:2].T, atol=1e-5)
    np.testing.assert_allclose(data.uns["pca"]["variance"], expected.variance[:2], rtol=1e-5)
    ratio = expected.variance[:2] / expected.variance.sum()
    np.testing.assert_allclose(data.uns["pca"]["variance_ratio"], ratio, rtol=1e-5)


def assert_keeps_members(data, original):
    for name in ("obs", "var"):
        pd.testing.assert_frame_equal(getattr(data, name), getattr(original, name))
    pairs = [
        (data.layers["counts"], original.layers["counts"]),
        (data.obsp["graph"], original.obsp["graph"]),
        (data.raw.X, original.raw.X),
    ]
    assert not any((left != right).nnz for left, right in pairs)
    np.testing.assert_array_equal(data.obsm["X_other"], original.obsm["X_other"])
    assert list(data.raw.var_names) == list("abcdefgh")
    assert (data.uns["note"], data.uns["nested"]["count"]) == ("kept", 3)
    assert data.uns["nested"]["ranks"].tolist() == [("a", 1.5), ("é", 2.5)]


@pytest.mark.parametrize("name", ["in.h5ad", "in.zarr"])
@pytest.mark.parametrize("key", ["counts", "raw/X", "X_other"])
def test_scores_are_added_to_a_copy_of_the_input(name, key):
    original = save_anndata(name)
    expect_success("reduce", name, "-k 2 -o out.h5ad --key", key)
    data = anndata.read_h5ad("out.h5ad")
    assert_keeps_members(data, original)
    np.testing.assert_array_equal(data.X, original.X)
    if key == "counts":
        assert_holds_pca(data, X, data.varm["PCs"])
    else:
        assert "PCs" not in data.varm
        matrix, loadings = (
            (RAW, data.raw.varm["PCs"]) if key == "raw/X" else (X[:, 1:5], data.uns["pca"]["components"])
        )
        assert_holds_pca(data, matrix, loadings)


def test_genes_that_are_not_analysed_have_loadings_of_zero():
    save_anndata("in.h5ad")
    expect_success("reduce in.h5ad --key counts --columns f,a,c --keep-columns type -k 2 -o out.h5ad")
    data = anndata.read_h5ad("out.h5ad")
    assert_holds_pca(data, X[:, [5, 0, 2]], data.varm["PCs"][[5, 0, 2]])
    assert not data.varm["PCs"][[1, 3, 4]].any()
    assert list(data.obs) == ["type"] and data.obs_names[0] == "cell0"


@pytest.mark.parametrize("name", ["in.h5ad", "in.zarr"])
def test_denoising_replaces_only_x(name):
    original, expected = save_anndata(name), compute_reference(X)
    expect_success("denoise", name, "--key counts -k 2 -o out/")
    data = anndata.read_h5ad("out/in.h5ad")
    assert_keeps_members(data, original)
    np.testing.assert_allclose(
        data.X, expected.compute_scores(2) @ expected.components[:2] + X.mean(axis=0), atol=1e-4
    )


def test_joined_inputs_keep_obs_and_var_and_name_what_is_missing():
    save_anndata("1.h5ad")
    original = save_anndata("2.h5ad")
    assert (
        "will not hold the input's layers"
        in expect_success("reduce 1.h5ad 2.h5ad -k 2 -o out.h5ad")["stderr"]
    )
    data = anndata.read_h5ad("out.h5ad")
    pd.testing.assert_frame_equal(data.var, original.var)
    assert list(data.obs["type"]) == ["b", "t"] * 300


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("key", ["X", "raw/X"])
def test_file_from_before_anndata_0_7(key):
    def make_records(names):
        return np.array([(name, 1, 2) for name in names], [("index", "S4"), ("kind", "i1"), ("count", "i4")])

    with h5py.File("in.h5ad", "w") as file:
        file.update({"X": X, "raw.X": RAW, "obs": make_records(map(str, range(300)))})
        file.update({"var": make_records("abcdef"), "raw.var": make_records("abcdefgh")})
        file["obsm"] = np.ones(300, [("X_pca", "f4", (9,)), ("X_umap", "f4", (2,))])
        file["uns/kind_categories"] = ["B", "T"]
    expect_success("reduce in.h5ad -k 2 --keep-columns kind -o out.h5ad --key", key)
    data = anndata.read_h5ad("out.h5ad")
    assert_holds_pca(data, *((X, data.varm["PCs"]) if key == "X" else (RAW, data.raw.varm["PCs"])))
    assert data.obs.to_dict("list") == {"kind": ["T"] * 300} and data.obsm["X_umap"].shape == (300, 2)


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_zarr_from_anndata_0_7():
    root = zarr.open_group("in.zarr", zarr_format=2)
    root["X"], root["obs/kind"] = X, np.array([0, 1] * 150, "i1")
    for path, values in {
        "obs/_index": range(300),
        "var/_index": "abcdef",
        "obs/__categories/kind": "BT",
    }.items():
        root.create_array(path, shape=(len(values),), dtype=str)[:] = list(map(str, values))
    root["obs/kind"].attrs["categories"], root["obs/__categories/kind"].attrs["ordered"] = (
        "__categories/kind",
        False,
    )
    for name, columns in (("obs", ["kind"]), ("var", [])):
        encoding = {"encoding-type": "dataframe", "encoding-version": "0.1.0"}
        root[name].attrs.update(encoding | {"_index": "_index", "column-order": columns})
    expect_success("reduce in.zarr -k 2 -o out.h5ad")
    data = anndata.read_h5ad("out.h5ad")
    assert_holds_pca(data, X, data.varm["PCs"])
    assert list(data.obs["kind"]) == ["B", "T"] * 150 and list(data.var_names) == list("abcdef")


@pytest.mark.parametrize("command", ["reduce", "denoise"])
@pytest.mark.parametrize("suffix", ["h5ad", "csv", "npy"])
def test_empty_shard_gets_an_empty_output(command, suffix):
    save_shards(X, cuts=[0])
    assert len(expect_success(command, "in -k 2 -o out/ --format", suffix)["outputs"]) == 2
    read = {"h5ad": anndata.read_h5ad, "csv": pd.read_csv, "npy": np.load}[suffix]
    assert read(f"out/part0.{suffix}").shape == (0, *read(f"out/part1.{suffix}").shape[1:])


def test_10x_counts_become_a_sparse_file_with_gene_ids():
    write_10x(Path("counts"), X)
    expect_success("reduce counts --scale -k 2 -o counts/out.h5ad")
    data = anndata.read_h5ad("counts/out.h5ad")
    assert_holds_pca(data, X, data.varm["PCs"], scale=True)
    np.testing.assert_array_equal(data.X.toarray(), X)
    assert list(data.obs_names[:2]) == ["cell0", "cell1"] and list(data.var_names[:2]) == ["G0", "G0-1"]
    assert list(data.var["gene_ids"]) == [f"ENSG{column}" for column in range(6)]
    assert set(data.var["feature_types"]) == {"Gene Expression"}


FILL_DISK = """
import errno, io
from gpupca.batch.writers import deferred_errors
class FullDiskFile(io.FileIO):
    free_bytes = 1_500_000
    def write(self, data):
        if not self.free_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")
        byte_count = super().write(data[: self.free_bytes])
        self.free_bytes -= byte_count
        return byte_count
deferred_errors.DeferredErrorFile = type("File", (deferred_errors.DeferredErrorFile, FullDiskFile), {})
"""


def test_disk_that_fills_during_a_long_obs_table():
    """The names overflow HDF5's metadata cache, so it reads back what it has written, and may crash at exit."""
    np.save("b.npy", make_gaussian(150_000, 2).astype(np.float32))
    result = run_subprocess("reduce b.npy -k 1 -o out.h5ad", prelude=FILL_DISK)
    assert result.returncode == 1 and result.stderr.startswith(
        "gpupca: error: Cannot write out.h5ad (No space"
    )
    assert os.listdir() == ["b.npy"]


def test_unwritten_data_can_be_read_back(monkeypatch):
    monkeypatch.setattr(deferred_errors, "_PAGE_BYTES", 3)
    Path("file").write_bytes(b"0123")
    with deferred_errors.DeferredErrorFile(Path("file"), "r") as file:  # so every write fails
        file.seek(2)
        assert (file.write(b"abcd"), file.write(b"e"), file.seek(3), file.write(b"B")) == (4, 1, 3, 1)
        buffer = bytearray(b"?" * 8)
        assert (file.seek(1), file.readinto(buffer), buffer) == (1, 8, b"1aBcde\0\0")
        with pytest.raises(OSError):
            file.raise_deferred_error()
