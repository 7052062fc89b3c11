"""Tables as programs write them, and the options that decide an ambiguous one."""

import csv
import gzip
import re
import shlex

import numpy as np
import openpyxl
import pandas as pd
import pytest

import gpupca
from gpupca.errors import BudgetError, InputError
from gpupca.sources.files import open_files
from tests.files.helpers import read_labels, read_matrix, write_content, write_xlsx
from tests.reference import make_gaussian

COUNTS = np.random.default_rng(0).integers(0, 500, (12, 4))
GENOTYPES = np.random.default_rng(1).integers(0, 3, (12, 4))
SPECTRA = make_gaussian(12, 4).round(4)
VECTORS = make_gaussian(12, 30).round(4)
WORDS = ["the", ",", '"', "1990", "#", "nan", "'s", '"x', "\xa0", "id", "#love", "-"]
WAVELENGTHS = np.arange(400, 424, 2)


def format_rows(prefix, data, separator="\t", keys=None):
    """One line per row of `data`, after `prefix` formatted with the row's key, by default its number from 1."""
    rows = zip(range(1, len(data) + 1) if keys is None else keys, data.tolist(), strict=True)
    return "".join(prefix.format(key) + separator.join(map(str, row)) + "\n" for key, row in rows)


@pytest.fixture
def open_text(tmp_path):
    return lambda text, **options: open_files(write_content(tmp_path / "t.txt", text), **options)


HTSEQ_TOTALS = "__no_feature\t9000\t8000\t7000\t9500\n__alignment_not_unique\t0\t1\t2\t3\n"
GEO_METADATA = '!Series_title\t"A study"\n\n' + '!Sample_data_row_count\t"12"\t"12"\t"12"\t"12"\n' * 3000
LAYOUTS = {
    "featureCounts": '# Program:featureCounts v2.0.1; Command:"featureCounts" "-a" "genes.gtf"\n'
    "Geneid\tChr\tStart\tEnd\tStrand\tLength\ta\tb\tc\td\n"
    + format_rows("{0}07\t1\t{0}000\t{0}900\t+\t90{0}\t", COUNTS),
    "featureCounts with exons": "Geneid\tChr\tStart\tEnd\tStrand\tLength\ta\tb\tc\td\n"
    + format_rows("g{0}\t1;1\t{0}00;{0}50\t{0}20;{0}90\t+;+\t6{0}\t", COUNTS),
    "gene lengths": "Geneid\tLength\ta\tb\tc\td\n" + format_rows("g{0}\t6{0}\t", COUNTS),
    "deepTools": "#'chr'\t'start'\t'end'\ta\tb\tc\td\n" + format_rows("1\t{0}000\t{0}999\t", COUNTS),
    "BED": format_rows("chr2\t{0}000\t{0}999\t", COUNTS),
    "BED6": format_rows("2\t{0}000\t{0}999\tpeak{0}\t5{0}\t+\t", COUNTS),
    "HTSeq": format_rows("g{}\t", COUNTS) + HTSEQ_TOTALS,
    "STAR": "N_unmapped\t900\t900\t900\t900\nN_noFeature\t1\t2\t3\t4\n" + format_rows("g{}\t", COUNTS),
    "PLINK raw": "FID IID PAT MAT SEX PHENOTYPE a b c d\n" + format_rows("{0} 10{0} 0 0 1 -9 ", COUNTS, " "),
    "PLINK traw": "CHR\tSNP\t(C)M\tPOS\tCOUNTED\tALT\ta\tb\tc\td\n" + format_rows("1\trs{0}\t0\t{0}00\t1\t2\t", COUNTS),
    "GEO": GEO_METADATA
    + '!series_matrix_table_begin\n"ID_REF"\t"a"\t"b"\t"c"\t"d"\n'
    + format_rows("78925{}\t", COUNTS)
    + "!series_matrix_table_end\n",
    "GCT": "#1.2\n12\t4\nName\tDescription\ta\tb\tc\td\n" + format_rows("g{0}\t{0}\t", COUNTS),
    "repeated comment header": "# a b c d\n" + format_rows("", COUNTS[:5], " ") + "# a b c d\n# run 2\n"
    + format_rows("", COUNTS[5:], " "),
    "concatenated files": "".join(pd.DataFrame(part).to_csv() for part in (COUNTS[:7], COUNTS[7:])),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_known_layouts_give_only_the_data(open_text, layout):
    for max_bytes in (200, 1 << 20):
        np.testing.assert_array_equal(read_matrix(open_text(LAYOUTS[layout]), max_bytes), COUNTS)
    transposed = open_text(LAYOUTS[layout].replace("\n", "\r\n"), features="rows")
    np.testing.assert_array_equal(read_matrix(transposed), COUNTS.T)
    assert transposed.shards[0].sample_names in (None, tuple("abcd"), tuple("0123"))


def test_summary_rows_below_the_sampled_rows_are_skipped(open_text):
    counts = np.tile(COUNTS, (1000, 1))
    text = "gene\ta\tb\tc\td\n" + format_rows("g{}\t", counts) + HTSEQ_TOTALS
    np.testing.assert_array_equal(read_matrix(open_text(text)), counts)


@pytest.mark.parametrize(("layout", "name"), [("featureCounts", "107"), ("BED", "chr2:1000:1999")])
def test_loci_are_named_by_their_id_or_else_their_coordinates(open_text, layout, name):
    assert open_text(LAYOUTS[layout], features="rows").feature_names[0] == name


def test_a_line_of_two_counts_announces_words_only_if_the_width_fits(open_text):
    with pytest.raises(InputError, match=r"line 1 has 2 field.*--skip-rows"):
        open_text("12 30\n" + format_rows("", VECTORS, " "))


def test_a_hash_in_data_does_not_start_a_comment(open_text):
    assert read_matrix(open_text("colour,a\n#ff0000,1\n#00ff00,2\nnone,4\n")).tolist() == [[1], [2], [4]]
    with pytest.raises(InputError, match="line 4 has 2 field"):
        open_text("tag,a,b\n#x,1,2\n#y,3,4\n#z,5")
    with pytest.raises(InputError, match="line 3, column 'a': '#DIV/0!'"):
        read_matrix(open_text("a,b\n1,2\n#DIV/0!,#DIV/0!\n3,4\n"))


def test_start_and_length_are_features_without_a_chromosome(open_text):
    assert open_text("start,length,sex\n1,2,1\n3,5,2\n").feature_names == ("start", "length", "sex")


@pytest.mark.parametrize(("first_line", "width"), [("12 30\n", 30), ("12 2\n", 2), ("", 30)])
@pytest.mark.parametrize("line_end", ["\n", " \n"])
def test_word_vectors_keep_every_word(open_text, first_line, width, line_end):
    source = open_text(
        first_line + format_rows("{} ", VECTORS[:, :width], " ", WORDS).replace("\n", line_end)
    )
    np.testing.assert_array_equal(read_matrix(source), VECTORS[:, :width])
    assert read_labels(source) == {"column_0": WORDS}


def test_word_vectors_of_numbered_nodes_have_labels(open_text):
    np.testing.assert_array_equal(
        read_matrix(open_text("12 30\n" + format_rows("{} ", VECTORS, " "))), VECTORS
    )


@pytest.mark.parametrize("name", ["Wavelength (nm)", "wavenumber/cm-1", "m/z", "2theta", "x", None])
def test_an_axis_names_the_features(open_text, name):
    header = f"{name},a,b,c,d\n" if name else ""
    source = open_text(header + format_rows("{},", SPECTRA, ",", WAVELENGTHS), features="rows")
    np.testing.assert_array_equal(read_matrix(source), SPECTRA.T)
    assert source.feature_names == tuple(map(str, WAVELENGTHS))


def test_the_axis_in_other_units_is_not_a_sample(open_text):
    keys = [f"{wavelength},{1e7 / wavelength:.1f}" for wavelength in WAVELENGTHS]
    source = open_text("x,k,a,b,c,d\n" + format_rows("{},", SPECTRA, ",", keys), features="rows")
    np.testing.assert_array_equal(read_matrix(source), SPECTRA.T)


def test_an_irregular_axis_of_unknown_name_is_an_error(open_text):
    text = "x,a,b,c,d\n" + format_rows("{},", SPECTRA, ",", np.cumsum(COUNTS[:, 0] + 1))
    with pytest.raises(InputError, match=r"'x' is sorted.*--exclude 'x'"):
        open_text(text, features="rows")
    np.testing.assert_array_equal(read_matrix(open_text(text, features="rows", exclude=["x"])), SPECTRA.T)


def test_sorted_samples_are_not_an_axis(open_text):
    ordered = np.arange(48.0).reshape(12, 4)
    np.testing.assert_array_equal(
        read_matrix(open_text("a,b,c,d\n" + format_rows("", ordered, ","), features="rows")), ordered.T
    )
    ranked = COUNTS[np.argsort(COUNTS[:, 0])]
    np.testing.assert_array_equal(
        read_matrix(open_text(format_rows("g{}\t", ranked), features="rows")), ranked.T
    )


def test_a_second_header_beside_an_axis_is_an_error(open_text):
    text = "Wavelength,a,b,c,d\nmg/L,5,10,20,40\n" + format_rows("{},", SPECTRA, ",", WAVELENGTHS)
    with pytest.raises(InputError, match=r"'mg/L'.*second header"):
        open_text(text, features="rows")


def get_suggested_options(message):
    """The keyword arguments for the first group of options that `message` suggests."""
    group = re.search(r"--(?!exclude)[a-z-]+( (with )?(--[a-z-]+|'.'|[-\d,]+\b|cp1252))*", message)[0]
    words, options = [word for word in shlex.split(group) if word != "with"], {}
    while words:
        name = words.pop(0)[2:].replace("-", "_")
        value = True if name == "header" else words.pop(0)
        options[name] = (
            int(value) if name == "skip_rows" else value.split(",") if name == "na_values" else value
        )
    return options


def replace_cell(data, value):
    return np.where(np.arange(data.size).reshape(data.shape) == 5, value, data)


NAMED = "a,b,c,d\n"
SPECTRA_HEADERS = format_rows(
    "{},", np.array([WAVELENGTHS, (1e7 / WAVELENGTHS).round(1)]), ",", ["id", "cm-1"]
)
AMBIGUOUS = {
    "three decimals": ("a;b\n3.282;1.500\n4.125;2.750\n", [[3.282, 1.5], [4.125, 2.75]]),
    "Latin-1": ("µ,b\n1,2\n3,4\n".encode("latin-1"), [[1, 2], [3, 4]]),
    "late Latin-1": (("n,a\n" + "x,3\n" * 40_000 + "é,4\n").encode("latin-1"), [[3]] * 40_000 + [[4]]),
    "genotype code": (
        NAMED + format_rows("", replace_cell(GENOTYPES, 9), ","),
        replace_cell(GENOTYPES, np.nan),
    ),
    "fill value": (NAMED + format_rows("", replace_cell(SPECTRA, -999), ","), replace_cell(SPECTRA, np.nan)),
    "row equal to the header": (
        "0,1,2,3,4,5\n5,1,0,2,2,3\n0,1,2,3,4,5\n",
        [[5, 1, 0, 2, 2, 3], [0, 1, 2, 3, 4, 5]],
    ),
    "binary table": ("0,1\n1,1\n0,1\n1,0\n", [[1, 1], [0, 1], [1, 0]]),
    "second axis": (SPECTRA_HEADERS + format_rows("s{},", SPECTRA.T, ","), SPECTRA.T),
    "second axis in the range of the data": (
        "id,400,500,600,700\nµm,0.4,0.5,0.6,0.7\n" + format_rows("s{},", SPECTRA, ","),
        SPECTRA,
    ),
    "title of two fields": ("Trial,two\n1,2,3,4\n4,5,7,1\n", [[1, 2, 3, 4], [4, 5, 7, 1]]),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_the_message_names_the_option_that_reads_the_file(open_text, case):
    text, expected = AMBIGUOUS[case]
    with pytest.raises(InputError) as caught:
        read_matrix(open_text(text))
    options = get_suggested_options(str(caught.value))
    np.testing.assert_array_equal(read_matrix(open_text(text, **options)), expected)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n3.282;1.500\n4.125;2\n", {"decimal": ","}, [[3282, 1500], [4125, 2]]),
        ("1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]]),
        ("a:b\n1:2\n3:4\n", {"sep": ":"}, [[1, 2], [3, 4]]),
        ("a b\nx,1 2\ny,3 4\n", {"sep": "space"}, [[2], [4]]),
        ("0,1\n1,1\n0,1\n", {"header": False}, [[0, 1], [1, 1], [0, 1]]),
        ("0,1\n1,1\n0,1\n", {"header": True}, [[1, 1], [0, 1]]),
        ('7,8\n\n"\na,b\n1,2\n', {"skip_rows": 3}, [[1, 2]]),
        ("a,b\nkg,m\n1,2\n3,4\n", {"skip_rows": 1}, [[1, 2], [3, 4]]),
        ("a,b\nND,-999.0\nND,4\n3,9\n", {"na_values": ["ND", "-999"]}, [[np.nan] * 2, [np.nan, 4], [3, 9]]),
        ("X,b\nX,1\n3,4\n", {"na_values": ["X"], "columns": ["X", "b"]}, [[np.nan, 1], [3, 4]]),
        ("a,b\n1,-999\n3,4\n", {"na_values": ["NA"]}, [[1, -999], [3, 4]]),
        ("a,b\n1,-999\n3,-700\n", {}, [[1, -999], [3, -700]]),
        ("a,b\n2.5D+02,1\n1.0d-01,2\n", {}, [[250, 1], [0.1, 2]]),
    ],
)
def test_options_describe_the_file(open_text, text, options, expected):
    np.testing.assert_array_equal(read_matrix(open_text(text, **options)), expected)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252", "shift_jis"])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_an_encoding_applies_to_the_whole_file(tmp_path, encoding, name):
    data = np.tile(COUNTS, (700, 1))
    content = ("n,°,b,c,d\r\n" + format_rows("§{},", data, ",")).encode(encoding)
    path = write_content(tmp_path / name, gzip.compress(content, 1) if name.endswith("gz") else content)
    with pytest.raises(InputError, match=r"not UTF-8.*--encoding"):
        open_files(path)
    source = open_files(path, encoding=encoding)
    np.testing.assert_array_equal(read_matrix(source), data)
    assert (source.feature_names[0], read_labels(source)["n"][-1]) == ("°", "§8400")


@pytest.mark.parametrize(
    "options",
    [{"sep": ";;"}, {"sep": '"'}, {"decimal": "'"}, {"encoding": "hex"}, {"skip_rows": -1}],
    ids=str,
)
def test_an_invalid_option_is_named(open_text, options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        open_text("a,b\n1,2\n", **options)


def test_measurements_under_the_name_of_an_id_are_not_dropped(open_text):
    rows = "1.52,4\n1.33,5\n1.47,9\n"
    assert open_text("index,a\n" + rows).feature_names == ("index", "a")
    assert open_text(",a\n" + rows).feature_names == ("a",)
    with pytest.raises(InputError, match=r"'pipe ID' is named like an id.*--exclude.*--columns"):
        open_text("pipe ID,a\n" + rows)
    assert open_text("pipe ID,a\n" + rows, exclude=["pipe ID"]).label_names == ("pipe ID",)


def test_integers_that_float64_would_merge_are_refused(tmp_path):
    frame = pd.DataFrame({"t": 2**60 + np.arange(0, 96, 8), "x": SPECTRA[:, 0]})
    frame.to_csv(tmp_path / "whole.csv", index=False)
    write_content(
        tmp_path / "rows.csv",
        format_rows("t,", frame[["t"]].T.to_numpy(), ",") + format_rows("x,", SPECTRA[:, :1].T, ","),
    )
    write_xlsx(tmp_path / "text.xlsx", {"s": [["t", "x"], *frame.astype({"t": str}).to_numpy().tolist()]})
    for index in range(2):  # each is constant
        frame.assign(t=2**60 + index).to_csv(tmp_path / f"part{index}.csv", index=False)
    for name in ("whole.csv", "rows.csv", "text.xlsx", "part*.csv"):
        with pytest.raises(InputError, match=r"'t' holds integers near 1\.15e\+18"):
            gpupca.fit(tmp_path / name, features="rows" if name == "rows.csv" else "columns")
    assert gpupca.fit(tmp_path / "part0.csv").explained_variance[0] == pytest.approx(frame["x"].var())
    wide_span = frame.assign(t=2**60 + 2**45 * np.arange(12))
    wide_span.to_csv(tmp_path / "span.csv", index=False)
    assert gpupca.fit(tmp_path / "span.csv").explained_variance[0] == pytest.approx(13 * 2.0**90)


def test_a_curve_that_starts_at_0_1_is_not_taken_for_a_header(open_text):
    with pytest.raises(InputError, match="--header or --no-header"):
        open_text("0,1\n0.5,0.61\n1,0.37\n")
    assert open_text("0,1\n0.5,0.61\n1.0,0.37\n").feature_names == ("0", "1")


def test_the_csv_module_keeps_its_field_size_limit(open_text):
    limit, text = csv.field_size_limit(), "x" * 200_000
    assert read_labels(open_text(f'n,a\n"{text}",1\ny,2\n')) == {"n": [text, "y"]}
    assert csv.field_size_limit() == limit < len(text)


def test_wide_tables_keep_labels_missing_values_and_locations(open_text):
    data = replace_cell(make_gaussian(6, 3000).round(3), np.nan)
    text = pd.DataFrame(data, index=list("uvwxyz")).add_prefix("g").to_csv(sep=";", decimal=",")
    source = open_text(text)
    np.testing.assert_array_equal(read_matrix(source), data)
    assert read_labels(source) == {"": list("uvwxyz")}
    with pytest.raises(InputError, match="line 2, column 'g5'"):
        gpupca.fit(source, 1)


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    path = tmp_path / "book.xlsx"
    write_xlsx(path, {"lookup": [["a"], [7], [8]], "data": [["b", "c"], [1.234, "2,5"], [3, "4,5"]]})
    workbook = openpyxl.load_workbook(path)
    workbook["lookup"].sheet_state, workbook.active = "hidden", 1
    workbook.create_chartsheet("chart", 0).add_chart(openpyxl.chart.BarChart())
    workbook.save(path)
    source = open_files(path)
    assert (source.shards[0].array_name, read_matrix(source).tolist()) == ("data", [[1.234, 2.5], [3, 4.5]])
    assert read_matrix(open_files(path, key="lookup")).tolist() == [[7], [8]]


def test_a_distant_cell_counts_against_the_budget_unless_it_is_empty(tmp_path):
    path = tmp_path / "book.xlsx"
    write_xlsx(path, {"data": [["a", "b"], [1, 2], [3, 5]]})
    workbook = openpyxl.load_workbook(path)
    workbook["data"]["ALL30000"].number_format = "0.0"
    workbook.save(path)
    assert open_files(path, memory="100MB").n_rows == 2
    workbook["data"]["ALL30000"] = "note"
    workbook.save(path)
    with pytest.raises(BudgetError, match=r"needs about 960 MB.*cells far from the table"):
        open_files(path, memory="100MB")
