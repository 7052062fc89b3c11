"""Options that describe an input or add an output, and the notices about a result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.helpers import EXPECTED, B, expect_failure, expect_success, run_command
from tests.files.helpers import format_table, write_format
from tests.reference import compute_reference

FRAME = pd.DataFrame(B, columns=list("abcde"))


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "parquet"])
def test_loadings(suffix):
    FRAME.rename(columns={"a": "a,b"}).to_csv("t.csv", index_label="id")
    expect_success("accumulate t.csv -o s.npz")
    for command in ("reduce t.csv -o scores.npy", "fit s.npz -o m.npz"):
        assert f"l.{suffix}" in expect_success(command, f"-k 2 --loadings l.{suffix}")["outputs"]
        table = (
            pd.read_parquet("l.parquet")
            if suffix == "parquet"
            else pd.read_csv(f"l.{suffix}", sep="\t" if "tsv" in suffix else ",")
        )
        assert list(table) == ["feature", "PC1", "PC2"] and list(table["feature"]) == ["a,b", *"bcde"]
        np.testing.assert_allclose(table[["PC1", "PC2"]], EXPECTED.components[:2].T, atol=1e-10)


def test_loadings_of_unnamed_features_give_their_columns():
    np.save("b.npy", B)
    expect_success("fit b.npy --columns 4,1 -o m.npz --loadings l.csv")
    assert list(pd.read_csv("l.csv")["feature"]) == [4, 1]
    assert "end the name in .csv" in expect_failure("fit b.npy -o m.npz --loadings l.npy")
    assert "are one file" in expect_failure("reduce b.npy -o l.csv --loadings l.csv")


@pytest.mark.parametrize("option", ["--columns", "--exclude"])
def test_names_from_a_file(option):
    FRAME.rename(columns={"c": "c, é"}).to_csv("t.csv", index=False)
    Path("names.txt").write_bytes("\ufeffc, é\r\n\r\na \r\n".encode())
    expected = ["c, é", "a"] if option == "--columns" else list("bde")
    assert expect_success("fit t.csv -o m.npz", option, "@names.txt")["feature_names"] == expected
    assert "cannot read none.txt" in expect_failure("fit t.csv -o m.npz", option, "@none.txt")


def test_column_whose_name_starts_with_an_at_sign():
    FRAME.rename(columns={"c": "@c"}).to_csv("t.csv", index=False)
    assert expect_success('fit t.csv -o m.npz --columns "@c",a')["feature_names"] == ["@c", "a"]


@pytest.mark.parametrize(("separator", "spelling"), [("|", "|"), ("\t", "tab"), ("\t", "\\t")])
def test_text_options(separator, spelling):
    data = B[:50].round(3)
    data[7, 2] = -999
    text = "Exported, on Monday\n2 3\n" + format_table(data, separator, list("abcdé")).replace(".", ",")
    Path("t.txt").write_bytes(text.replace("-999,0", "-999").encode("latin-1"))
    options = "--decimal , --encoding latin-1 --skip-rows 2 --na-values -999,9999 --missing drop --sep"
    summary = expect_success("fit t.txt -o m.npz", options, [spelling])
    assert summary["feature_names"] == list("abcdé") and summary["n_dropped"] == 1
    np.testing.assert_allclose(
        summary["explained_variance"], compute_reference(np.delete(data, 7, axis=0)).variance
    )


def test_color_column_is_a_label_unless_columns_names_it():
    FRAME[:200].assign(quality=[3, 8] * 100).to_csv("t.csv", index=False)
    command = "reduce t.csv -k 2 -o scores.csv --report r.html --color quality"
    summary = expect_success(command)
    assert (summary["feature_names"], summary["label_names"]) == (list("abcde"), ["quality"])
    np.testing.assert_allclose(
        pd.read_csv("scores.csv")[["PC1", "PC2"]], compute_reference(B[:200]).compute_scores(2), atol=1e-10
    )
    assert expect_success(command, "--columns a,quality")["feature_names"] == ["a", "quality"]


def test_metric_reaches_the_report(monkeypatch):
    np.save("b.npy", B)
    metrics = []
    monkeypatch.setattr(
        "gpupca.report.write_report", lambda path, *_, metric, **__: path.touch() or metrics.append(metric)
    )
    expect_success("fit b.npy -o m.npz --report r.html --metric inner-product")
    expect_success("report m.npz b.npy -o r.html --metric cosine")
    assert metrics == ["inner-product", "cosine"]
    assert "needs a report" in expect_failure("fit b.npy -o m.npz --metric cosine")


def test_terminal_names_a_dominant_feature():
    record_numbers = np.random.default_rng(0).integers(10**7, 10**8, 2000)
    np.savetxt("t.csv", np.c_[record_numbers, B], "%.10g", ",")
    assert (
        "Column 0 alone has 100.0% of the variance" in expect_success("reduce t.csv -o scores.csv")["stderr"]
    )
    assert "alone" not in expect_success("reduce t.csv -o scores.csv --exclude 0")["stderr"]
    (FRAME * [1, 1, 100, 1, 1])[:40].rename(index="s{}".format).T.to_csv("rows.csv")
    assert "Row 'c' alone" in expect_success("fit rows.csv --features rows -o m.npz")["stderr"]


@pytest.mark.parametrize("options", ["", "--whiten --checkpoint ck", "--scale --memory 200kB"])
def test_terminal_names_a_dominant_sample(options):
    frame = FRAME.copy()
    frame.iloc[1234] = 1e4
    frame.to_csv("t.csv", index=False)
    assert (
        "One sample, at t.csv, line 1236, has"
        in expect_success("reduce t.csv -o scores.csv", options)["stderr"]
    )


def test_terminal_names_a_dominant_value():
    data = B.copy()
    data[1234, 3] = 1e6
    np.save("b.npy", data)
    notice = expect_success("reduce b.npy -o scores.npy")["stderr"]
    assert "b.npy, row 1234, column 3, has" in notice and "--scale" not in notice


@pytest.mark.parametrize(
    ("name", "array"),
    [("plain.h5", "group/vectors"), ("list.parquet", "v"), ("csr.h5ad", "X"), ("a.xlsx", "one")],
)
def test_summary_names_the_array(name, array):
    assert expect_success("info", write_format(".", name))["array_names"] == [array]
    assert f"array        {array!r}\n" in run_command("fit", name, "-o m.npz")[1]


def test_summary_lists_the_samples_of_a_transposed_table():
    FRAME[:3].rename(index="s{}.bam".format).T.to_csv("t.csv")
    assert (
        "samples      's0.bam', 's1.bam', 's2.bam'\n" in run_command("fit t.csv --features rows -o m.npz")[1]
    )


def test_unexpected_exception_prints_no_traceback(monkeypatch):
    np.save("b.npy", B)
    monkeypatch.setattr("gpupca.batch.job.BatchJob.fit", lambda job: 1 / 0)
    status, _, stderr = run_command("fit b.npy -o m.npz")
    assert status == 1 and "Unexpected ZeroDivisionError" in stderr and "Traceback" not in stderr
    monkeypatch.setenv("GPUPCA_TRACEBACK", "1")
    assert "Traceback" in run_command("fit b.npy -o m.npz")[2]
