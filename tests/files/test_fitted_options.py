"""A model's `input_options` as the defaults of `open_files`."""

import json

import numpy as np
import pytest

from gpupca.errors import InputError
from gpupca.sources import open_source
from gpupca.sources.files import open_files
from tests.files.helpers import NAMES, X, format_table, read_matrix, write_content, write_format, write_xlsx


def get_fitted_arguments(source):
    """What a model passes, after it has been saved and loaded."""
    return {"names": source.feature_names, "fitted_options": json.loads(json.dumps(source.input_options))}


@pytest.fixture
def workbook(tmp_path):
    write_xlsx(tmp_path / "a.xlsx", {"2023": [NAMES, *(X + 1).tolist()], "2024": [NAMES, *X.tolist()]})
    return tmp_path / "a.xlsx"


def test_default_options_are_not_stored_and_do_not_change_checkpoint_keys(tmp_path):
    source = open_files(write_format(tmp_path, "a.csv"))
    assert source.input_options == {}
    assert source.read_options == {"features": "columns", "columns": None, "header": None, "key": None}
    assert open_files(tmp_path / "a.csv", na_values=[9]).read_options["na_values"] == ["9"]


def test_columns_are_repeated_unless_overridden(tmp_path):
    path = write_format(tmp_path, "c.npy")
    fitted = get_fitted_arguments(open_files(path, columns=[2, 1, 0]))
    for source in (open_files(path, **fitted), open_source(open_files(path), **fitted)):
        np.testing.assert_array_equal(read_matrix(source), X[:, [2, 1, 0]])
    np.testing.assert_array_equal(read_matrix(open_files(path, columns=[3, 4, 5], **fitted)), X[:, 3:])
    np.testing.assert_array_equal(read_matrix(open_files(path, columns="", **fitted)), X)
    with pytest.raises(InputError, match=r"fitted with columns=\['2', '1', '0'\].*override"):
        open_files(write_format(tmp_path, "c.npy", X[:, :2]), **fitted)


def test_the_layout_of_an_open_source_is_repeated_for_paths(tmp_path):
    path = write_format(tmp_path, "c.npy")
    fitted = get_fitted_arguments(open_source(open_files(path, features="rows")))
    np.testing.assert_array_equal(read_matrix(open_source(path, **fitted)), X.T)
    np.testing.assert_array_equal(read_matrix(open_source(open_files(path), **fitted)), X)


def test_the_sheet_is_repeated_and_must_exist(tmp_path, workbook):
    fitted = get_fitted_arguments(open_files(workbook, key="2024"))
    np.testing.assert_array_equal(read_matrix(open_files(workbook, **fitted)), X)
    np.testing.assert_array_equal(read_matrix(open_files(workbook, key="2023", **fitted)), X + 1)
    for path in (
        write_format(tmp_path, "a.xlsx"),
        write_format(tmp_path, "c.npy"),
        write_format(tmp_path, "a.txt"),
    ):
        with pytest.raises(InputError, match="fitted with key='2024'"):
            open_files(path, **fitted)
        np.testing.assert_array_equal(read_matrix(open_files(path, key="", **fitted)), X)


def test_a_file_with_names_is_matched_by_name(tmp_path, workbook):
    fitted = get_fitted_arguments(open_files(workbook, key="2024", exclude=["f"]))
    path = write_content(tmp_path / "a.csv", format_table(X[:, 4::-1], names=NAMES[4::-1]))
    np.testing.assert_array_equal(read_matrix(open_files(path, **fitted)), X[:, :5])


def test_text_options_concern_only_text(tmp_path):
    path = write_content(tmp_path / "a.csv", "title\nsubtitle\n" + format_table(X))
    fitted = get_fitted_arguments(open_files(path, skip_rows=2, na_values=["0"]))
    np.testing.assert_array_equal(read_matrix(open_files(path, **fitted)), np.where(X == 0, np.nan, X))
    np.testing.assert_array_equal(read_matrix(open_files(write_format(tmp_path, "c.npy"), **fitted)), X)
    with pytest.raises(InputError, match=r"no column names.*skip_rows=2"):
        open_files(write_content(path, format_table(X)), **fitted)
    with pytest.raises(InputError, match="na_values describes a text table"):
        open_files(tmp_path / "c.npy", na_values=["0"])
