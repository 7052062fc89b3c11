"""Formats of uncompressed arrays, and arrays of 3 or more axes in any format."""

import h5py
import ml_dtypes
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from safetensors.numpy import save_file

import gpupca
from gpupca.errors import BudgetError, InputError
from gpupca.sources.files import open_files
from tests.files.helpers import (
    WRITERS,
    X,
    read_labels,
    read_matrix,
    write_content,
    write_format,
    write_hdf5,
)
from tests.reference import assert_matches, make_gaussian


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[{}]]), "dtype object"),
        (np.ones((2, 2), complex), "dtype complex128"),
        (np.ones(3), r"shape \(3,\)"),
        (np.ones((2, 3, 4)), r"shape \(2, 3, 4\).*n_feature_axes=2 for 2 samples.*n_feature_axes=1 for 6"),
    ],
)
def test_npy_must_hold_a_real_matrix(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=r"a\.npy.*" + message):
        open_files(tmp_path / "a.npy")


def test_arrays_saved_one_after_another_are_not_half_read(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, X)
        np.save(file, X)
    with pytest.raises(InputError, match="several arrays"):
        open_files(tmp_path / "a.npy")


@pytest.mark.parametrize("order", "CF")
def test_large_npy_chunks_are_read_in_parts_and_outlive_the_pass(tmp_path, order):
    data = np.asarray(np.arange(3_000_000).reshape(-1, 4), order=order)
    np.save(tmp_path / "a.npy", data)
    np.testing.assert_array_equal(read_matrix(open_files(tmp_path / "a.npy"), 20_000_001), data)


def test_impossible_sizes_are_refused_on_opening(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 8)}
        )
    with pytest.raises(InputError, match=r"1000000000000 x 8 .* it has 128"):
        open_files(tmp_path / "a.npy")
    with pytest.raises(InputError, match="claims 2,147,483,647 values"):
        open_files(write_content(tmp_path / "a.fvecs", b"\xff\xff\xff\x7f" + bytes(40)))
    banner = "%%MatrixMarket matrix coordinate real general\n"
    with pytest.raises(InputError, match="promises 1,000,000,000 entries"):
        open_files(write_content(tmp_path / "a.mtx", banner + "5 5 1000000000\n1 1 1\n"))
    with pytest.raises(BudgetError, match="claims 1,000,000,000,000 x 5"):
        open_files(write_content(tmp_path / "a.mtx", banner + "1000000000000 5 1\n1 1 1\n"))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**12, 8), "f4", chunks=(10, 8))
    zarr.create_array(str(tmp_path / "a.zarr"), shape=(10**12, 8), dtype="f4", chunks=(10, 8))
    for name in ("a.h5", "a.zarr"):
        with pytest.raises(InputError, match="1,000,000,000,000 x 8 values, but stores only"):
            open_files(tmp_path / name)


def test_fvecs_of_another_length(tmp_path):
    words = np.fromfile(write_format(tmp_path, "a.fvecs"), "<i4")
    words[7 * 40] = 5
    with pytest.raises(InputError, match="row 40 has 5 values and the first vector has 6"):
        read_matrix(open_files(write_content(tmp_path / "a.fvecs", words.tobytes())))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_safetensors_keep_their_type_and_ids(tmp_path, dtype):
    path, data = tmp_path / "a.safetensors", X.astype(dtype)
    save_file({"x": data, "other": X[:5], "ids": np.arange(300)}, path, {"by": "test"})
    with pytest.raises(InputError, match=r"more than one tensor.*--key"):
        open_files(path)
    source = open_files(path, key="x")
    assert source.dtype == dtype and read_labels(source, 1000) == {"ids": list(range(300))}
    assert_matches(gpupca.fit(source), data.astype(np.float32))


def test_matrix_market_variants(tmp_path):
    square = np.round(make_gaussian(30, 30))
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(square + square.T), symmetry="symmetric")
    np.testing.assert_array_equal(read_matrix(open_files(tmp_path / "a.mtx"), 2000), square + square.T)
    header = "%%MatrixMarket matrix coordinate pattern general\r\n% note\r\n\r\n3 2 3\r\n"
    path = write_content(tmp_path / "a.mtx", header + "3 1\r\n\r\n1 2\r\n3 1")
    assert read_matrix(open_files(path)).tolist() == [[0, 1], [0, 0], [2, 0]]
    with pytest.raises(InputError, match=r"a\.mtx, line \d+: .* is not a row up to"):
        read_matrix(open_files(write_content(path, header + "3 1\n1 2\n4 1\n")), 100)


def test_rows_appended_after_the_header_was_written_are_not_ignored(tmp_path):
    path = write_content(tmp_path / "a.npy", write_format(tmp_path, "c.npy").read_bytes() + X[:2].tobytes())
    with pytest.raises(InputError, match="48 bytes after the array"):
        open_files(path)


def test_bvecs(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (300, 7), np.uint8)
    source = open_files(
        write_content(tmp_path / "a.bvecs", b"".join(b"\7\0\0\0" + row.tobytes() for row in data))
    )
    assert source.dtype == np.uint8
    np.testing.assert_array_equal(read_matrix(source, 500), data)
    assert_matches(gpupca.fit(source), data)


FIELD = np.arange(7 * 5 * 3 * 4, dtype=np.float32).reshape(7, 5, 3, 4)
FIELD_WRITERS = {
    name: WRITERS[name]
    for name in ("c.npy", "fortran.npy", "a.safetensors", "plain.h5", "a.nc", "classic.nc")
} | {
    "chunked.h5": lambda path, data: write_hdf5(path, data, chunks=(2, 3, 2, 3)),
    "a.zarr": lambda path, data: zarr.create_array(str(path), data=data, chunks=(4, 3, 2, 4)),
}


@pytest.mark.parametrize("name", FIELD_WRITERS)
def test_trailing_axes_are_features(tmp_path, name):
    FIELD_WRITERS[name](tmp_path / name, FIELD)
    with pytest.raises(InputError, match=r"\(7, 5, 3, 4\).*n_feature_axes=3"):
        open_files(tmp_path / name)
    for axis_count, shapes in {1: ((7, 5, 3), None), 2: ((7, 5), (3, 4)), 3: (None, (5, 3, 4))}.items():
        source = open_files(tmp_path / name, n_feature_axes=axis_count)
        expected = FIELD.reshape(-1, np.prod(FIELD.shape[-axis_count:]))
        assert (source.sample_shape, source.feature_shape) == shapes
        for max_bytes in (180, 1100):
            np.testing.assert_array_equal(read_matrix(source, max_bytes), expected)
        resumed = [chunk.data for chunk in source.iter_chunks_from(1100, 0, 4, 4)]
        np.testing.assert_array_equal(np.concatenate(resumed), expected[4:])


def test_shards_are_concatenated_along_the_first_axis(tmp_path):
    np.save(tmp_path / "0.npy", FIELD[:3])
    np.save(tmp_path / "1.npy", FIELD[3:])
    assert open_files(tmp_path, n_feature_axes=2).sample_shape == (7, 5)
    np.save(tmp_path / "1.npy", FIELD[3:, :2])
    assert open_files(tmp_path, n_feature_axes=2).sample_shape is None
    np.save(tmp_path / "1.npy", FIELD.swapaxes(2, 3))
    with pytest.raises(InputError, match=r"1\.npy has features of shape \(4, 3\)"):
        open_files(tmp_path, n_feature_axes=2)
