"""Matrix Market files: every value is read exactly, or the error names its line."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from gpupca.errors import InputError
from gpupca.sources.files import open_files
from tests.files.helpers import X, read_matrix, write_10x, write_content

SQUARE = X[:6].astype(np.float64)
MATRICES = {"general": X[:9], "symmetric": SQUARE + SQUARE.T, "skew-symmetric": SQUARE - SQUARE.T}


def read_entry(tmp_path, field, entry, max_bytes=1 << 20):
    """The matrix of a file whose line 5 is `entry`."""
    text = f"%%MatrixMarket matrix coordinate {field} general\n% note\n2 2 3\n1 1 1\n{entry}\n2 2 3\n"
    return read_matrix(open_files(write_content(tmp_path / "a.mtx", text)), max_bytes)


@pytest.mark.parametrize("symmetry", MATRICES)
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_files_written_by_scipy(tmp_path, symmetry, container, dtype):
    expected = (8 * MATRICES[symmetry]).astype(dtype)
    scipy.io.mmwrite(tmp_path / "a.mtx", container(expected), symmetry=symmetry)
    np.testing.assert_array_equal(read_matrix(open_files(tmp_path / "a.mtx"), 500), expected)
    np.testing.assert_array_equal(read_matrix(open_files(tmp_path / "a.mtx", features="rows")), expected.T)


@pytest.mark.parametrize(
    ("field", "entry", "expected"),
    [
        ("integer", "1 2 1e+05", 100_000),
        ("integer", "1e+00 2 +4.0", 4),
        ("integer", " 1\t 2  9007199254740993 ", 2**53 + 1),
        ("real", "1 2 2.5D+02", 250),
        ("real", "% comment\r\n\r\n1 2 -.5\r", -0.5),
    ],
)
def test_values_are_exact(tmp_path, field, entry, expected):
    assert read_entry(tmp_path, field, entry).tolist() == [[1, expected], [0, 3]]


@pytest.mark.parametrize(
    ("field", "entry"),
    [("integer", "1 2 " + value) for value in ("2.75", "1e30", "nan", "9" * 20)]
    + [("real", "1 2 " + value) for value in ("2,75", "2.5\0\0\0", "1.2.3", "2 75", "1e", "7%", "")]
    + [("real", entry) for entry in ("0 2 1", "1 3 1", "1.5 2 1", "NA 2 1")],
)
def test_an_invalid_entry_is_named_by_its_line(tmp_path, field, entry):
    for max_bytes in (100, 1 << 20):
        with pytest.raises(InputError, match=rf"a\.mtx, line 5: .* one {field} value"):
            read_entry(tmp_path, field, entry, max_bytes)


def test_10x_gene_ids_are_kept(tmp_path):
    write_10x(tmp_path / "counts", X[:5])
    annotations = open_files(tmp_path / "counts").shards[0].feature_annotations
    assert list(annotations["gene_ids"]) == [f"ENSG{index}" for index in range(6)]
    assert list(annotations["feature_types"]) == ["Gene Expression"] * 6
