"""Each failure has one message that names the location, and changes no file: `expect_failure` checks both."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpupca
from tests.cli.helpers import B, expect_failure, run_command, save_shards
from tests.files.helpers import format_table, write_content


@pytest.fixture(autouse=True)
def input_files(in_empty_directory):
    np.save("b.npy", B)
    gpupca.fit(B, 2).save("m.npz")
    gpupca.accumulate(B).save("s.npz")
    write_content(Path("out.csv"), "an earlier result")


@pytest.mark.parametrize("command", ["reduce", "denoise", "transform m.npz"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity(command, value):
    data = B.copy()
    data[1234, 3] = value
    np.save("bad.npy", data)
    message = expect_failure(command, "b.npy bad.npy -o out.csv --memory 200kB")
    assert "bad.npy, row 1234, column 3" in message
    assert ("--missing drop" in message) == np.isnan(value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (B[:0], "(0, 5)"),
        (B[:1], "two rows"),
        (B[:, :0], "no numeric columns"),
        (B[:, 0], "(2000,)"),
        (B.astype(complex), "complex128"),
        ("", "empty"),
        ("a,b\n", "(0, 2)"),
        ("a,b\n1,2\n3,4\n5,oops\n7,8\n", "line 4, column 'b'"),
    ],
)
def test_nothing_to_analyse(content, expected):
    name = (
        write_content(Path("t.csv"), content)
        if isinstance(content, str)
        else np.save("t.npy", content) or "t.npy"
    )
    assert expected in expect_failure("reduce", name, "-o out.csv")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("reduce b.npy -k 6 -o out.csv", "-k 6 must be between 1 and"),
        ("reduce b.npy -k 0 -o out.csv", "'0' is not a count"),
        ("reduce b.npy -k 1.5 -o out.csv", "'1.5' is not a count"),
        ("reduce b.npy -k two -o out.csv", "'two' is not a count"),
        ("reduce b.npy", "with -o"),
        ("reduce nowhere.npy -o out.csv", "No file matches nowhere.npy"),
        ("reduce b.npy -o -", "standard output"),
        ("reduce b.npy -o out.xyz", "Cannot tell the format of out.xyz"),
        ("reduce b.npy -o out.csv/", "is a file, not a directory"),
        ("reduce b.npy -o out.csv --format npy", "contradicts"),
        ("reduce b.npy -o out.csv --vector-column v", "is for Parquet"),
        ("reduce b.npy -o no/out.csv", "directory does not exist"),
        ("reduce b.npy -o new/ --model no/m.npz", "directory does not exist"),
        ("reduce b.npy b.csv -o new/", "one name"),
        ("reduce b.npy -o out.csv --memory lots", "--memory lots is not a size"),
        ("reduce b.npy -o out.csv --device tpu", "--device tpu is not known"),
        ("reduce b.npy -o out.csv --skip-rows 1", "--skip-rows describes a text table"),
        ("reduce b.npy -o out.csv --color a", "needs a report"),
        ("reduce b.npy -o out.csv --checkpoint b.npy", "The checkpoint b.npy is a file"),
        ("reduce b.npy -o out.csv --checkpoint b.npy/ck", "Cannot write b.npy/ck"),
        ("reduce b.npy -o out.csv --memory 4000", "4000 has no unit"),
        ("reduce b.npy -o out.csv --memory 0.5", "0.5 has no unit"),
        ("reduce s.npz -o out.csv", "Saved statistics go to gpupca fit"),
        ("reduce b.npy b.csv -o out.csv --scheduler unused", "give -o a directory/"),
        ("fit b.npy -o out.csv", "end the name in .npz"),
        ("fit s.npz b.npy -o n.npz", "b.npy is not saved statistics"),
        ("fit s.npz s.npz -o n.npz", "named twice"),
        ("fit s.npz --columns 0,1 -o n.npz", "--columns cannot apply"),
        ("fit m.npz -o n.npz", "m.npz holds a model"),
        ("transform s.npz b.npy -o out.csv", "s.npz holds statistics"),
        ("transform none.npz b.npy -o out.csv", "Cannot read none.npz"),
        ("transform b.npy m.npz -o out.csv", "b.npy is damaged or is not a gpupca model"),
        ("transform m.npz b.npy --exclude 0 -o out.csv", "b.npy has 4 features, and the model m.npz has 5"),
        ("accumulate b.npy --scale -o n.npz", "it is for reduce, fit, denoise"),
        ("reduse b.npy", "invalid choice"),
    ],
)
def test_wrong_arguments(command, expected):
    np.savetxt("b.csv", B[:9], delimiter=",")
    assert expected in expect_failure(command)


@pytest.mark.parametrize("command", ["reduce x.npz -o out.csv", "fit x.npz -o n.npz", "info x.npz"])
def test_an_archive_of_data_is_not_called_damaged(command):
    np.savez("x.npz", X=B)
    message = expect_failure(command)
    assert "x.npz" in message and "matrix as .npy" in message and "damaged" not in message


def test_no_arguments_show_the_help():
    status, _, err = run_command()
    assert status == 2 and "reduce" in err


@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
def test_a_corrupt_model(kept_fraction):
    content = Path("m.npz").read_bytes()
    write_content(Path("m.npz"), content[: int(kept_fraction * len(content))])
    for command in ("transform m.npz b.npy -o out.csv", "info m.npz", "report m.npz -o r.html"):
        assert "m.npz is damaged" in expect_failure(command)


def test_statistics_of_other_columns():
    gpupca.accumulate(B[:, :4]).save("other.npz")
    assert "other.npz cannot be merged with s.npz" in expect_failure("fit s.npz other.npz -o n.npz")


@pytest.mark.parametrize("output", ["out.csv", "new/"])
@pytest.mark.parametrize("command", ["reduce", "transform m.npz"])
def test_truncated_shards(command, output):
    save_shards()
    last = Path("in/part2.npy")
    write_content(last, last.read_bytes()[:12000])
    assert "in/part2.npy is truncated" in expect_failure(command, "in -o", output)
    text = format_table(B, names=list("abcde"))
    write_content(Path("1.csv"), text)
    write_content(Path("2.csv"), text[: text.rindex(",") - 30])
    assert "2.csv, line 2001" in expect_failure(command, "1.csv 2.csv -o", output)


def test_shards_that_disagree_are_refused_from_their_headers(monkeypatch):
    monkeypatch.setattr("gpupca.sources.files.FileSource.iter_chunks_from", pytest.fail)
    np.save("narrow.npy", B[:, :4])
    assert "narrow.npy has 4 columns and b.npy has 5" in expect_failure(
        "reduce b.npy ./b.npy narrow.npy -o out.csv"
    )
    pd.DataFrame(B, columns=list("abcde")).to_csv("1.csv")
    pd.DataFrame(B, columns=list("abcdx")).to_csv("2.csv")
    message = expect_failure("reduce 1.csv 2.csv -o out.csv")
    assert message.startswith("2.csv") and "lacks 'e' and adds 'x'" in message


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [("h5py", "-o out.h5ad", "files"), ("jinja2", "-o out.csv --report r.html", "report")],
)
def test_a_missing_extra_is_named_before_the_fit(monkeypatch, module, command, extra):
    monkeypatch.setitem(sys.modules, module, None)
    for writer in "h5ad", "h5ad_elements":
        monkeypatch.delitem(sys.modules, f"gpupca.batch.writers.{writer}", raising=False)
    monkeypatch.setattr("gpupca.batch.job.BatchJob.fit", pytest.fail)
    assert f'pip install ".[{extra}]"' in expect_failure("reduce b.npy", command)


def test_a_name_with_control_characters_is_escaped():
    assert "\\x1b[2J" in expect_failure(["reduce", "\x1b[2J.npy", "-o", "out.csv"])
