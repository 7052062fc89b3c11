"""Tables as people save them."""

import datetime
import gzip

import numpy as np
import pandas as pd
import pytest

import gpupca
from gpupca.errors import BudgetError, InputError
from gpupca.sources.files import open_files
from tests.files.helpers import X, format_table, read_labels, read_matrix, write_content, write_xlsx
from tests.reference import assert_matches, make_gaussian

ROWS = "007,1.5,1200,-3\nx2,2.25,40,4\nx3,0.125,5300,9\n"
CLEAN = "name,a,b,c\n" + ROWS
VALUES = [[1.5, 1200, -3], [2.25, 40, 4], [0.125, 5300, 9]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "plain": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.split()),
    "thousands": CLEAN.replace("1200", '"1,200"').replace("5300", '"5,300"'),
    "German thousands": GERMAN.replace("1200", "1.200").replace("5300", "5.300"),
    "French thousands": GERMAN.replace("1200", "1\u202f200"),
    "aligned": "".join("  " + line.replace(",", "   ") + " \n" for line in CLEAN.split()),
    "padded": CLEAN.replace(",", ", "),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "typeset minus": CLEAN.replace("-", "−"),
    "full-width digits": CLEAN.replace("1.5", "１．５"),
    "dashes under the header": "name,a,b,c\n,-,-,---\n" + ROWS,
    "title": "Results of 2024\n" + CLEAN,
    "titles with commas": "Results, final\nby A, B, C, D\n\n" + CLEAN,
    "padded title": "Results,,,\n,,,\n" + CLEAN,
    "title above spaces": "Our results\n" + CLEAN.replace(",", " "),
    "comments": "# made by hand, 2024\n# units: m\n" + CLEAN,
    "commented header": "# " + CLEAN.replace(",", " "),
    "separator hint": "sep=;\n" + GERMAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n \n\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": "name,a,b,c\n" + ROWS.replace("\n", ",\n"),
    "trailing separator in the header": "name,a,b,c,\n" + ROWS,
    "R row names": '"a" "b" "c"\n' + ROWS.replace(",", " "),
}


@pytest.fixture
def open_table(tmp_path):
    return lambda text, **options: open_files(write_content(tmp_path / "t.csv", text), **options)


@pytest.mark.parametrize("form", SAVED_AS)
def test_saved_forms_give_the_clean_result(open_table, form):
    source = open_table(SAVED_AS[form])
    assert source.feature_names == ("a", "b", "c")
    assert source.n_rows == 3
    assert read_matrix(source).tolist() == read_matrix(source, 1).tolist() == VALUES
    assert list(read_labels(source).values()) == [["007", "x2", "x3"]]


@pytest.mark.parametrize(
    "header", ["id", "", "Index", "rownames", "Unnamed: 0", "Sample_ID", "userId", "...1"]
)
def test_a_numeric_id_is_a_label(open_table, header):
    data = make_gaussian(200, 3)
    source = open_table(format_table(np.c_[np.arange(200), data], names=[header, "a", "b", "c"]))
    assert_matches(gpupca.fit(source), data)
    assert source.label_names == (header,) and repr(header or "unnamed column 0") in source.notes[0]
    assert open_table(format_table(data, names=[header, "a", "b"]), columns=[header, "b"]).feature_names == (
        header,
        "b",
    )


def test_a_row_counter_of_another_name_gets_a_note(open_table):
    source = open_table(format_table(np.c_[np.arange(1, 21), 2 * np.arange(20)], names=["X", "lipid"]))
    assert source.feature_names == ("X", "lipid")
    assert source.notes == ("Analysed, though they only number the rows (see --exclude): 'X'.",)


def test_a_last_row_graded_average_is_a_sample(open_table):
    assert len(read_matrix(open_table("grade,a,b\ngood,1,2\naverage,2,4\npoor,3,6\naverage,2,4\n"))) == 4


def test_days_are_dates_only_in_the_range_of_day_numbers(open_table):
    assert open_table("day,a\n45292,1\n45293,5\n").feature_names == ("a",)
    assert open_table("day,a\n3,1\n7,5\n").feature_names == ("day", "a")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("separator", [",", " "])
def test_a_byte_order_mark_belongs_to_no_cell(open_table, header, separator):
    text = format_table(np.array([["x", "1.5", "2"], ["y", "3", "4.5"]]), separator, "nab" if header else "")
    source = open_table("\ufeff" + text.lstrip())
    assert (read_matrix(source).tolist(), *read_labels(source).values()) == ([[1.5, 2], [3, 4.5]], ["x", "y"])


def test_numbered_columns_beside_named_labels_have_a_header(open_table):
    frame = pd.DataFrame([[1.5, 0, 2], [3, 1.5, 1], [0, 2, 2.5]], pd.Index(list("xyz"), name="word"))
    labelled = frame.reset_index(drop=True).assign(label=list("uvw"))
    with pytest.raises(InputError, match="--header or --no-header"):
        open_table(frame.astype(int).to_csv())
    for text in (frame.to_csv(), labelled.to_csv(), labelled.to_csv(index=False)):
        assert read_matrix(open_table(text)).tolist() == frame.to_numpy().tolist()


@pytest.mark.parametrize(("late", "value"), [("1,5", 1.5), ("1.5", 1.5), ("1.200", None)])
def test_fractions_that_start_below_the_sampled_rows(open_table, late, value):
    source = open_table("a;b\n" + "100;200\n" * 20_000 + f"3;{late}\n")
    if value:
        assert read_matrix(source)[-1].tolist() == [3, value]
    else:
        with pytest.raises(InputError, match=r"line 20002, column 'b': '1.200' is ambiguous"):
            read_matrix(source)


def test_labels_stay_as_typed(open_table):
    source = open_table(
        'id,zip,date,note,a\n01,02134,45000,NA,1\n1.50,10001,45001,"x,\n""y""",2\n,94110,45002,é,3\n'
    )
    assert read_labels(source) == {
        "id": ["01", "1.50", ""],
        "zip": ["02134", "10001", "94110"],
        "date": ["45000", "45001", "45002"],
        "note": ["NA", 'x,\n"y"', "é"],
    }


def test_multiline_cells_are_intact_at_any_chunk_size(open_table):
    texts = [f'line {i}\n\n"quoted", 1,2\n' + "x" * (200_000 if i == 3 else i) for i in range(300)]
    source = open_table(pd.DataFrame({"text": texts, "a": X[:, 0], "b": X[:, 1]}).to_csv(index=False))
    for max_bytes in (3000, 1 << 24):
        assert read_labels(source, max_bytes) == {"text": texts}
        np.testing.assert_array_equal(read_matrix(source, max_bytes), X[:, :2])


@pytest.mark.parametrize(
    ("first", "names"),
    [
        ("0,1,2", ("0", "1", "2")),
        (",0,1", ("0", "1")),
        (",2020,2021", ("2020", "2021")),
        ("id,5,3", ("5", "3")),
        ("mass,2020,2021", ("mass", "2020", "2021")),
        ("0.5,0.1,2", None),
        ("NA,7.5,2", None),
        (",7.5,2", None),
    ],
)
def test_header_detection(open_table, first, names):
    source = open_table(first + "\n1,2.5,0.5\n2,3.5,1.25\n3,1.5,7\n")
    assert (source.feature_names, source.n_rows) == (names, 3 if names else 4)


def test_an_ambiguous_header_is_an_error(open_table):
    text = "2019,2020,2021\n1.5,2,3\n4,5.5,1\n3,2,1\n"
    with pytest.raises(InputError, match=r"line 1 .*--header or --no-header"):
        open_table(text)
    assert open_table(text, header=True).feature_names == ("2019", "2020", "2021")
    assert read_matrix(open_table(text, header=False))[0].tolist() == [2019, 2020, 2021]
    assert open_table("1,2,3\n4,5,6\n7,8,10\n").n_rows == 3


def test_without_a_header_text_is_a_label_and_columns_are_selected_by_index(open_table):
    source = open_table("5.1,3.5,setosa\n4.9,3.0,virginica\n4.7,3.2,setosa\n", exclude=["0"])
    assert read_matrix(source).tolist() == [[3.5], [3.0], [3.2]]
    assert read_labels(source) == {
        "column_0": ["5.1", "4.9", "4.7"],
        "column_2": ["setosa", "virginica", "setosa"],
    }


@pytest.mark.parametrize("word", ["", "NA", "n/a", "NaN", "null", "None", "#N/A", "?", ".", "-", " nA "])
def test_missing_values(open_table, word):
    source = open_table(f"a,b\n{word},1\n2,3\n\n4,{word}\n")
    np.testing.assert_array_equal(read_matrix(source), [[np.nan, 1], [2, 3], [4, np.nan]])


def test_a_row_of_missing_values_is_a_sample(open_table):
    assert np.isnan(read_matrix(open_table("a,b\nNA,NA\n1,2\n,\n3,4\n"))).tolist() == [
        [True] * 2,
        [False] * 2,
        [False] * 2,
    ]
    assert read_labels(open_table("name,a,b\nx,,\ny,1,2\nz,3,5\n")) == {"name": ["x", "y", "z"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,oops\n5,6\n", r"line 3, column 'b': 'oops' is not a number"),
        ("a,b\n1,2\n3,1_0\n5,6\n", r"line 3, column 'b': '1_0'"),
        ("a,b\n1,5%\n3,6%\n5,7%\n", r"line 2, column 'b': '5%'"),
        ("a,b\nkg,m\n1,2\n3,4\n", r"line 2, column 'a': 'kg'"),
        ("1.5,oops,0.5\n1,2,3\n4,5,6\n", r"line 1 .*'oops'.*--header"),
        ('a,b\n1,"1,200"\n2,"3,400"\n', r"line 2, column 'b': '1,200' is ambiguous"),
        ("a;b\n1;1.200\n2;340\n", r"line 2, column 'b': '1.200' is ambiguous.*means 1.2000, .* means 1200"),
        ("a;b\n1,5;2\n2,5;3.5\n", r"line 3, column 'b': '3.5' has another decimal mark"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", r"line 4 has 2 field\(s\) where the table has 3"),
        ("a,b,c\n1,2,3\n4,5,6,7\n7,8,9\n", r"line 3 has 4 field"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", r"line 1 has 2 fields and the rows below have 4"),
        ('a,b\n1,x\n2,"y\n3,z\n', r"line 3 has a quote that is not closed"),
        (CLEAN + "Total,3.875,6540,10\n", r"line 5 is the total"),
        (format_table(np.r_[X, X.sum(axis=0)[None]]), r"line 302 is the total"),
        (CLEAN + "Mean,1.29,2180,3.33\n", r"line 5 is the mean"),
        (pd.DataFrame(make_gaussian(3, 20)).to_csv(index=False) * 2, r"line 5 equals the header"),
        (pd.DataFrame(X[:, :3], columns=[0, 7, 5]).to_csv(), r"line 1 .*--header or --no-header"),
        (pd.DataFrame({"n": range(3), "v": X.T[:3].tolist()}).to_csv(), r"'v' holds vectors"),
        ("a,b\nx,y\nz,w\n", r"no numeric columns"),
        ("\n\n", r"is empty"),
        (CLEAN.encode("utf-16"), r"not UTF-8"),
        (CLEAN.replace("x2", "é").encode("latin-1"), r"not UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_errors_name_the_location_and_cause(open_table, text, message):
    with pytest.raises(InputError, match=r"t\.csv.*" + message):
        read_matrix(open_table(text))


@pytest.mark.parametrize("name", ["t.csv", "T.CSV.GZ"])
@pytest.mark.parametrize(
    ("late", "message"),
    [
        ("1,oops,x\n", "line 30004, column 'b': 'oops'"),
        ("1,2\n", "line 30004 has 2 field"),
        ('1,2,"x\n3,4,y\n', "line 30004 has a quote"),
        ("1,NA,x\n", "line 30004, column 'b'"),
    ],
)
def test_an_error_below_the_sampled_rows_names_its_line(tmp_path, name, late, message):
    text = ("Title\r\na,b,c\r\n" + "1.5,2.5,x\r\n" * 30_000 + "\r\n" + late + "5,6,z\n").encode()
    source = open_files(write_content(tmp_path / name, gzip.compress(text) if name.endswith("GZ") else text))
    assert source.n_rows is None
    with pytest.raises(InputError, match=message):
        gpupca.fit(source, memory="4MB")


def test_the_rows_of_a_long_file_are_estimated(open_table):
    assert open_table(format_table(make_gaussian(10_000, 6))).expected_rows == pytest.approx(10_000, rel=0.05)


def test_columns_match_by_name(open_table):
    source = open_table("B,extra,a\n1,2,3\n4,5,6\n", names=["a", "b"])
    assert read_matrix(source).tolist() == [[3, 1], [6, 4]]
    assert (source.feature_names, read_labels(source)) == (("a", "b"), {"extra": ["2", "5"]})
    assert read_matrix(open_table(CLEAN).select_features(["c", "a"])).tolist() == [
        [-3, 1.5],
        [4, 2.25],
        [9, 0.125],
    ]
    with pytest.raises(InputError, match=r"t\.csv lacks the column\(s\) 'd'"):
        open_table(CLEAN, names=["a", "d"])


def test_features_in_rows_take_their_names_from_the_labels(open_table):
    source = open_table(CLEAN, features="rows", names=["x3", "007", "x2"])
    assert read_matrix(source).tolist() == np.array(VALUES)[[2, 0, 1]].T.tolist()
    assert read_labels(source) == {"sample": ["a", "b", "c"]}
    assert next(source.iter_chunks(1000)).describe_cell(1, 0).endswith("column 'b', row 'x3'")
    without = open_table(CLEAN, features="rows", exclude=["b", "x2"])
    assert read_matrix(without).tolist() == [[1.5, 0.125], [-3, 9]]
    with pytest.raises(BudgetError, match="raise --memory"):
        open_table(format_table(X), features="rows", memory="10kB")


def test_sheet_selection_and_cell_types(tmp_path):
    path, day = tmp_path / "book.XLSX", datetime.date(2024, 1, 2)
    rows = [[None, "id", "day", "a", 2020], [None, "007", day, 0.1, 2], [], [None, 8, day, "1e-3", None]]
    bad = [["a", "b"], [1, 2], [], [3, "oops"], [4, 5]]
    write_xlsx(path, {"cover": [["Our data"]], "data": [[], ["Title"], *rows], "bad": bad})
    source = open_files(path)
    np.testing.assert_array_equal(read_matrix(source), [[0.1, 2], [0.001, np.nan]])
    assert source.feature_names == ("a", "2020") and "'data'" in source.notes[0]
    assert read_labels(source) == {"id": ["007", "8"], "day": ["2024-01-02"] * 2}
    assert "sheet 'data', row 6" in next(source.iter_chunks(1 << 20)).describe_cell(1, 1)
    with pytest.raises(InputError, match="sheet 'bad', row 4, column 'b': 'oops'"):
        read_matrix(open_files(path, key="bad"))
    with pytest.raises(InputError, match="no sheet 'other'; choose among 'cover', 'data', 'bad'"):
        open_files(path, key="other")
    with pytest.raises(BudgetError, match=r"loaded whole, needs about .*kB.*save it as CSV"):
        open_files(path, memory="10kB")
