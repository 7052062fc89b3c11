"""HDF5, netCDF and Zarr, including AnnData and 10x counts."""

import subprocess
import sys

import anndata
import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
import zarr

from gpupca.errors import InputError
from gpupca.sources.files import open_files
from tests.files.helpers import (
    NAMES,
    X,
    read_labels,
    read_matrix,
    write_10x,
    write_content,
    write_format,
)
from tests.reference import make_gaussian


def test_sibling_arrays_in_hdf5_and_zarr_are_labels(tmp_path):
    ids = [f"é{i}" for i in range(300)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"train": X, "test": X[:5], "ids": ids, "unrelated": np.ones(7)})
    group = zarr.open_group(tmp_path / "store")
    group["train"], group["test"] = X, X[:5]
    group.create_array("ids", shape=(300,), dtype=str)[:] = ids
    for path in (tmp_path / "a.h5", tmp_path / "store"):
        assert read_labels(open_files(path, key="/train"), 5000) == {"ids": ids}
        with pytest.raises(InputError, match="choose among 'test', 'train' with --key"):
            open_files(path)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_anndata(tmp_path, name):
    cells = [f"cell{i}" for i in range(300)]
    obs = {
        "kind": pd.Categorical(["T", None, "B"] * 100),
        "n": pd.array([1, None] * 150, "Int32"),
        "ok": True,
    }
    data = anndata.AnnData(X, pd.DataFrame(obs, cells), pd.DataFrame(index=NAMES))
    data.raw = data
    data = data[:, :4].copy()
    data.layers["counts"], data.obsm["X_pca"] = scipy.sparse.csc_matrix(2 * data.X), X[:, :2]
    (data.write_h5ad if name == "a.h5ad" else data.write_zarr)(tmp_path / name)
    for key, values in {None: X[:, :4], "counts": 2 * X[:, :4], "raw/X": X, "obsm/X_pca": X[:, :2]}.items():
        source = open_files(tmp_path / name, key=key)
        np.testing.assert_array_equal(read_matrix(source), values)
        assert source.feature_names == (None if key == "obsm/X_pca" else tuple(NAMES[: values.shape[1]]))
    expected_labels = {
        "obs_names": cells,
        "kind": ["T", None, "B"] * 100,
        "n": [1, None] * 150,
        "ok": [True] * 300,
    }
    assert read_labels(source, 50_000) == expected_labels
    with pytest.raises(InputError, match="choose among 'X', 'layers/counts', 'obsm/X_pca', 'raw/X'"):
        open_files(tmp_path / name, key="spliced")


@pytest.mark.parametrize("name", ["csr.h5ad", "csc.h5ad"])
def test_a_sparse_index_out_of_range_is_an_error_not_a_crash(tmp_path, name):
    with h5py.File(write_format(tmp_path, name), "r+") as file:
        file["X/indices"][5] = 10**6
    with pytest.raises(InputError, match="index outside"):
        read_matrix(open_files(tmp_path / name))


def test_10x_counts_are_genes_by_cells(tmp_path):
    kinds = ["Gene Expression"] * 5 + ["Antibody Capture"]
    write_10x(tmp_path / "counts", X, kinds)
    stored = scipy.sparse.csc_array(X.T)
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        group = file.create_group("matrix")
        group.update({part: getattr(stored, part) for part in ("data", "indices", "indptr", "shape")})
        group["barcodes"] = [f"cell{i}" for i in range(300)]
        group["features/name"], group["features/feature_type"] = [f"G{j // 2}" for j in range(6)], kinds
    for name in ("counts", "counts/matrix.mtx.gz", "counts.h5"):
        source = open_files(tmp_path / name)
        np.testing.assert_array_equal(read_matrix(source), X[:, :5])
        assert source.feature_names == ("G0", "G0-1", "G1", "G1-1", "G2")
        assert read_labels(source, 5000) == {"barcode": [f"cell{i}" for i in range(300)]}
        assert "Left out (Antibody Capture): 'G2-1'." in source.notes
    write_content(tmp_path / "counts" / "barcodes.tsv", "cell0\n")
    with pytest.raises(InputError, match=r"barcodes\.tsv has 1 lines .* 300 columns"):
        read_matrix(open_files(tmp_path / "counts"))


SAVERS = {
    "a.nc": lambda dataset, path: dataset.to_netcdf(path, engine="netcdf4"),
    "classic.nc": lambda dataset, path: dataset.to_netcdf(path, engine="scipy", unlimited_dims=["time"]),
    "v2.zarr": lambda dataset, path: dataset.to_zarr(path, zarr_format=2, consolidated=False),
    "v3.zarr": lambda dataset, path: dataset.to_zarr(path, zarr_format=3, consolidated=False),
}


def make_climate_dataset():
    """`time` and `lat` have the same length, so only their names tell which one labels the samples."""
    field = 290 + make_gaussian(6, 24).reshape(6, 6, 4)
    field[:, 0, 0] = np.nan
    coordinates = {"time": np.arange(6.0) * 30, "lat": np.arange(6.0) - 2}
    return xr.Dataset({"sst": (("time", "lat", "lon"), field)}, coordinates)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 290, "_FillValue": -32768},
        {"dtype": "float32", "_FillValue": 1e20},
        {"_FillValue": -999.0},
    ],
    ids=["packed", "fill-1e20", "fill-999"],
)
def test_cf_variables_are_unpacked_as_xarray_does(tmp_path, name, encoding):
    dataset = make_climate_dataset()
    dataset.sst.encoding = encoding
    SAVERS[name](dataset, tmp_path / name)
    with xr.open_dataset(tmp_path / name, **({"consolidated": False} if "zarr" in name else {})) as reference:
        expected = reference.sst.to_numpy().reshape(6, 24)
    source = open_files(tmp_path / name, n_feature_axes=2)
    np.testing.assert_allclose(read_matrix(source, 500), expected, rtol=1e-14)
    assert np.isnan(expected[:, 0]).all() and source.read_options["unpacked"]
    assert (source.array_names, read_labels(source)) == (("sst",), {"time": [0, 30, 60, 90, 120, 150]})


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_unwritten_netcdf_cells_are_missing(tmp_path, format, dtype):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=format) as file:
        file.createVariable("v", dtype, (file.createDimension("a", 2), file.createDimension("b", 2)))[0] = [
            1,
            2,
        ]
    source = open_files(tmp_path / "a.nc")
    np.testing.assert_array_equal(read_matrix(source), [[1, 2], [np.nan, np.nan]])
    assert source.label_names == ()


@pytest.mark.parametrize("name", SAVERS)
def test_grid_variables_are_not_the_data(tmp_path, name):
    dataset = make_climate_dataset().assign(bounds_latitude=(("lat", "side"), np.ones((6, 2))))
    SAVERS[name](dataset, tmp_path / f"unmarked-{name}")
    with pytest.raises(InputError, match="choose among 'bounds_latitude', 'sst' with --key"):
        open_files(tmp_path / f"unmarked-{name}")
    dataset.lat.attrs["bounds"] = "bounds_latitude"
    SAVERS[name](dataset.assign_coords(area=(("lat", "lon"), np.ones((6, 4)))), tmp_path / name)
    with pytest.raises(InputError, match=r"'sst' of .* has shape \(6, 6, 4\).*n_feature_axes"):
        open_files(tmp_path / name)
    expected = {"lat": [*range(-2, 4)] * 6, "time": np.repeat(dataset.time.to_numpy(), 6).tolist()}
    assert read_labels(open_files(tmp_path / name, n_feature_axes=1), 1000) == expected


def test_a_small_matrix_beside_larger_data_is_not_chosen(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"table": np.zeros(300, "f8,f8"), "calibration": np.eye(3)})
    with pytest.raises(InputError, match=r"'calibration', of shape \(3, 3\), but 'table' holds more"):
        open_files(tmp_path / "a.h5")
    assert open_files(tmp_path / "a.h5", key="calibration").n_rows == 3


def write_sparse_group(parent, name, attributes):
    matrix, group = scipy.sparse.csr_matrix(X), parent.create_group(name)
    for part in ("data", "indices", "indptr"):
        group[part] = getattr(matrix, part)
    group.attrs.update(attributes)


def test_h5ad_from_before_anndata_0_7(tmp_path):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        for name in ("X", "raw.X"):
            write_sparse_group(file, name, {"h5sparse_format": "csr", "h5sparse_shape": X.shape})
        file["obs"] = np.array([(f"c{i}", i % 2) for i in range(300)], [("index", "S4"), ("kind", "i1")])
        variables = np.array(
            [(name, name < "c") for name in NAMES], [("index", "S1"), ("highly_variable", "?")]
        )
        file.update({"var": variables, "raw.var": variables, "obsm": np.zeros(300, [("X_pca", "f4", (2,))])})
        file.update({"uns/kind_categories": ["B", "T"], "uns/colors": np.ones((4, 3))})
    for key in ("raw/X", None):
        source = open_files(tmp_path / "a.h5ad", key=key)
        np.testing.assert_array_equal(read_matrix(source), X)
        assert source.feature_names == tuple(NAMES)
    assert source.array_names == ("X",) and source.feature_mask.tolist() == [True] * 2 + [False] * 4
    assert read_labels(source) == {"obs_names": [f"c{i}" for i in range(300)], "kind": ["B", "T"] * 150}


def test_zarr_from_anndata_0_7(tmp_path):
    root = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    write_sparse_group(root, "X", {"encoding-type": "csr_matrix", "shape": X.shape})
    for path, values in {
        "obs/_index": np.arange(300),
        "var/_index": NAMES,
        "obs/__categories/kind": "BT",
    }.items():
        root.create_array(path, shape=(len(values),), dtype=str)[:] = list(map(str, values))
    root["obs/kind"] = np.array([-1, 0, 1] * 100, "i1")
    root["obs/kind"].attrs["categories"] = "__categories/kind"
    root["obs"].attrs.update({"_index": "_index", "column-order": ["kind"]})
    root["var"].attrs.update({"_index": "_index", "column-order": []})
    source = open_files(tmp_path / "a.zarr")
    np.testing.assert_array_equal(read_matrix(source), X)
    assert read_labels(source)["kind"] == [None, "B", "T"] * 100


def test_zstandard_h5ad_in_a_new_process(tmp_path):
    anndata.AnnData(X).write_h5ad(tmp_path / "a.h5ad", compression=hdf5plugin.FILTERS["zstd"])
    script = "import sys, gpupca; print(next(gpupca.open_files(sys.argv[1]).iter_chunks(10**6)).data.sum())"
    assert float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.h5ad"])) == X.sum()


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_anndata_mask(tmp_path, name):
    variable, marker = [True, False] * 3, [True] * 3 + [False] * 3
    var = pd.DataFrame({"highly_variable": variable, "marker": marker, "n_cells": 5}, NAMES)
    data = anndata.AnnData(X, var=var, layers={"counts": X}, obsm={"X_pca": X})
    data.raw = data
    path = tmp_path / name
    (data.write_h5ad if name == "a.h5ad" else data.write_zarr)(path)
    cases = [
        ({}, "highly_variable", variable),
        ({"key": "counts", "exclude": ["a"]}, "highly_variable", variable[1:]),
        ({"mask": "marker", "columns": ["f", "a"]}, "marker", [False, True]),
        *(
            (options, None, None)
            for options in ({"mask": "none"}, {"key": "raw"}, {"key": "X_pca"}, {"columns": ["b"]})
        ),
    ]
    for options, mask_name, expected in cases:
        source = open_files(path, **options)
        assert (source.mask_name, mask_name and source.feature_mask.tolist()) == (mask_name, expected)
    np.testing.assert_array_equal(read_matrix(open_files(path)), X)
    for mask in ("absent", "n_cells"):
        with pytest.raises(InputError, match="choose among 'highly_variable', 'marker', 'none' with --mask"):
            open_files(path, mask=mask)
    with pytest.raises(InputError, match=r"mask='marker'.*c\.npy does not have"):
        open_files(write_format(tmp_path, "c.npy"), mask="marker")
    anndata.AnnData(X, var=var.assign(highly_variable=marker)).write_h5ad(tmp_path / "other.h5ad")
    with pytest.raises(InputError, match=r"differ in var\['highly_variable'\].*--mask none"):
        open_files([path, tmp_path / "other.h5ad"])
