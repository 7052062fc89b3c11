"""Each command, on good input."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpupca
from tests.cli.helpers import (
    EXPECTED,
    B,
    expect_failure,
    expect_success,
    run_command,
    save_shards,
    snapshot_files,
)
from tests.files.helpers import WRITERS, X, write_format
from tests.reference import assert_matches, compute_reference, impute_means

FRAME = pd.DataFrame(B, columns=list("abcde"))
COMMON_FIELDS = {"n_samples", "n_features", "n_components", "feature_names", "device", "solver"}
COMMON_FIELDS |= {"explained_variance", "explained_variance_ratio"}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-8)


def test_reduce(device):
    save_shards()
    summary = expect_success("reduce in -k 3 -o scores.npy --model m.npz --device", device)
    assert_close(np.load("scores.npy"), EXPECTED.compute_scores(3))
    assert_matches(gpupca.load("m.npz"), B)
    assert summary["device"].startswith(device) and summary["outputs"] == ["scores.npy", "m.npz"]
    assert (summary["n_samples"], summary["n_features"], summary["n_components"]) == (2000, 5, 3)
    assert_close(summary["explained_variance_ratio"], EXPECTED.variance[:3] / EXPECTED.variance.sum())


@pytest.mark.parametrize("name", WRITERS)
def test_every_input_format(name):
    expect_success("reduce", write_format(".", name), "-k 2 -o scores.npy")
    np.testing.assert_allclose(np.load("scores.npy"), compute_reference(X).compute_scores(2), atol=1e-4)


@pytest.mark.parametrize(
    ("k", "expected_count"), [("", 5), ("-k 0.7", 2), ("-k 90%", 3), ("--components 1", 1)]
)
def test_ways_to_give_k(k, expected_count):
    np.save("b.npy", B)
    assert expect_success("reduce b.npy -o scores.npy", k)["n_components"] == expected_count
    assert np.load("scores.npy").shape == (2000, expected_count)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--scale", compute_reference(B + 3, scale=True).compute_scores(2)),
        ("--no-center", compute_reference(B + 3, center=False).compute_scores(2)),
        ("--whiten", EXPECTED.compute_scores(2) / EXPECTED.variance[:2] ** 0.5),
        ("--columns c,a", compute_reference(B[:, [2, 0]]).compute_scores(2)),
        ("--exclude a --exclude b", compute_reference(B[:, 2:]).compute_scores(2)),
        ("--solver krylov", EXPECTED.compute_scores(2)),
    ],
)
def test_options(options, expected):
    (FRAME + 3).to_csv("t.csv", index=False)
    expect_success("reduce t.csv -k 2 -o scores.npy", options)
    np.testing.assert_allclose(np.load("scores.npy"), expected, atol=1e-5)


def test_header_option_settles_a_first_row_of_numbers():
    FRAME.set_axis([400, 410, 420, 430, 440], axis=1).to_csv("t.csv", index=False)
    assert expect_success("fit t.csv --header -o m.npz")["n_samples"] == 2000
    assert expect_success("fit t.csv --no-header -o m.npz")["n_samples"] == 2001


def test_missing_values():
    incomplete = B.copy()
    incomplete[1234, 3] = np.nan
    np.save("b.npy", incomplete)
    assert expect_success("reduce b.npy -k 2 --missing drop -o scores.npy")["n_dropped"] == 1
    scores = np.load("scores.npy")
    assert np.isnan(scores[1234]).all()
    assert_close(
        np.delete(scores, 1234, axis=0), compute_reference(np.delete(B, 1234, axis=0)).compute_scores(2)
    )
    expect_success("reduce b.npy -k 2 --missing mean -o scores.npy")
    assert_close(
        np.load("scores.npy"),
        compute_reference(impute_means(incomplete)).compute_scores(2),
    )

    gpupca.fit(B, 2).save("m.npz")
    assert "row 1234" in expect_failure("transform m.npz b.npy -o scores.npy")
    expect_success("transform m.npz b.npy -o scores.npy --missing drop")
    assert np.isnan(np.load("scores.npy")).sum() == 2


def test_features_in_rows_come_back_in_rows():
    np.save("b.npy", B.T)
    expect_success("reduce b.npy --features rows -k 2 -o scores.npy --model m.npz")
    assert_close(np.load("scores.npy"), EXPECTED.compute_scores(2).T)
    expect_success("transform m.npz b.npy -o again.npy")
    assert_close(np.load("again.npy"), EXPECTED.compute_scores(2).T)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_with_features_in_rows(suffix):
    table = FRAME[:40].rename(index="s{}".format).T
    table.to_csv("t.csv")
    read = getattr(pd, f"read_{suffix}")
    expect_success(f"reduce t.csv --features rows -k 2 -o scores.{suffix}")
    assert_close(
        read(f"scores.{suffix}").set_index("sample").loc[table.columns],
        compute_reference(B[:40]).compute_scores(2),
    )
    expect_success(f"denoise t.csv --features rows -o clean.{suffix}")
    pd.testing.assert_frame_equal(read(f"clean.{suffix}").set_index("feature"), table, check_names=False)


def test_denoise(device):
    (FRAME + 7).assign(id=range(2000)).to_csv("t.csv", index=False)
    expect_success("denoise t.csv -k 2 -o clean.csv --device", device)
    clean = pd.read_csv("clean.csv")
    assert list(clean) == ["id", *"abcde"]
    assert_close(clean.iloc[:, 1:], EXPECTED.compute_scores(2) @ EXPECTED.components[:2] + B.mean(axis=0) + 7)


def test_transform_matches_columns_by_name():
    FRAME.to_csv("t.csv", index=False)
    expect_success("fit t.csv -k 2 -o m.npz")
    FRAME[list("bacde")].assign(extra=1.5)[:1].to_csv("swapped.csv", index=False)
    assert expect_success("transform m.npz swapped.csv -o scores.csv")["n_samples"] == 1
    assert_close(pd.read_csv("scores.csv")[["extra", "PC1", "PC2"]], [[1.5, *EXPECTED.compute_scores(2)[0]]])
    expect_success("transform m.npz swapped.csv --whiten -o white.npy")
    assert_close(np.load("white.npy"), EXPECTED.compute_scores(2)[:1] / EXPECTED.variance[:2] ** 0.5)
    FRAME.drop(columns="d").to_csv("short.csv", index=False)
    assert "short.csv lacks the column(s) 'd'" in expect_failure("transform m.npz short.csv -o scores.csv")


def test_shards_with_the_same_names_in_another_order():
    FRAME[:900].to_csv("1.csv", index=False)
    FRAME[900:][list("edcba")].to_csv("2.csv", index=False)
    expect_success("reduce 1.csv 2.csv -k 2 -o scores.npy")
    assert_close(np.load("scores.npy"), EXPECTED.compute_scores(2))


@pytest.mark.parametrize("name", ["id", "", "Unnamed: 0", "rownames", "INDEX", "sample_id"])
def test_a_numeric_id_column_is_a_label(name):
    FRAME.to_csv("t.csv", index_label=name)
    status, out, _ = run_command("reduce t.csv -k 2 -o scores.csv")
    assert status == 0
    assert "analysed     'a', 'b', 'c', 'd', 'e'\n" in out and f"labels       {name!r}\n" in out
    assert Path("scores.csv").read_text().startswith(f"{name},PC1,PC2\n0,")
    assert_close(pd.read_csv("scores.csv"), np.c_[np.arange(2000), EXPECTED.compute_scores(2)])
    chosen = expect_success("fit t.csv -o m.npz", ["--columns", f"{name},a"])
    assert chosen["feature_names"] == [name, "a"] and chosen["explained_variance_ratio"][0] > 0.999


@pytest.mark.parametrize("missing", ["error", "mean", "drop"])
def test_statistics_from_separate_runs_equal_one_fit(missing):
    data = B + 1e6
    data[::97, 2] = data[::97, 2] if missing == "error" else np.nan
    save_shards(data)
    Path("stats").mkdir()
    for number in range(3):
        expect_success(f"accumulate in/part{number}.npy -o stats/{number}.npz --missing {missing}")
    direct = expect_success(f"fit in -k 3 --scale -o whole.npz --missing {missing}")
    expect_success("accumulate stats/0.npz stats/1.npz -o both.npz")
    for inputs in ("stats/*.npz", "stats", "stats/2.npz both.npz"):
        merged = expect_success("fit", inputs, "-k 3 --scale -o merged.npz")
        assert merged["n_samples"] == direct["n_samples"]
        np.testing.assert_allclose(merged["explained_variance"], direct["explained_variance"], rtol=1e-9)
        models = [gpupca.load(name) for name in ("merged.npz", "whole.npz")]
        np.testing.assert_allclose(*(model.transform(data) for model in models), atol=1e-7)


@pytest.mark.parametrize(
    "command",
    [
        "reduce in -k 2 -o out/ --model n.npz --checkpoint saved",
        "reduce in",
        "denoise in -k 2 -o clean.csv",
        "fit in -o n.npz",
        "fit s.npz -o n.npz",
        "transform m.npz in -o scores.npy",
        "accumulate in -o n.npz",
        "report m.npz in -o r.html",
    ],
)
def test_a_dry_run_writes_nothing(command):
    save_shards()
    gpupca.fit(B).save("m.npz")
    gpupca.accumulate(B).save("s.npz")
    before, summary = snapshot_files(), expect_success(command, "--dry-run")
    assert snapshot_files() == before and summary.keys() >= COMMON_FIELDS
    assert (summary["n_samples"], summary["device"], summary["solver"]) == (2000, "cpu", "covariance")


def test_info():
    FRAME[:50].to_csv("t.csv", index_label="id")
    fitted = expect_success("fit t.csv -k 2 -o m.npz")
    expect_success("accumulate t.csv -o s.npz")
    for name, kind in (("t.csv", "data"), ("m.npz", "model"), ("s.npz", "statistics")):
        summary = expect_success("info", name)
        assert summary.keys() >= COMMON_FIELDS and summary["kind"] == kind
        assert (summary["n_samples"], summary["feature_names"]) == (50, list("abcde"))
    assert expect_success("info m.npz")["explained_variance"] == fitted["explained_variance"]
    assert "PC2" in run_command("info m.npz")[1]


def test_reports():
    FRAME[:200].assign(kind=["oak", "elm"] * 100).to_csv("t.csv", index=False)
    expect_success("reduce t.csv -k 2 -o scores.csv --model m.npz --report with.html --color kind")
    expect_success("report m.npz -o again.html t.csv --color kind")
    assert all("oak" in Path(name).read_text() for name in ("with.html", "again.html"))
    assert "no column 'size'" in expect_failure("reduce t.csv -o other.csv --report r.html --color size")


def test_demo():
    from sklearn.datasets import load_digits

    summary = expect_success("demo --plot geometry.svg")
    np.testing.assert_allclose(
        summary["explained_variance"], compute_reference(load_digits().data).variance[:10], 1e-9
    )
    recovered = summary["geometry"]["recovered"]
    assert_close([recovered["degrees"], *recovered["stretch"]], [30, 3, 0.5])
    assert "<svg" in Path("geometry.svg").read_text()
    assert all(word in run_command("demo")[1] for word in ("device", "solver", "PC1", "recovered"))


def test_doctor_fails_with_its_checks(monkeypatch):
    findings = expect_success("doctor")
    assert findings["ok"] and findings["checks"]
    monkeypatch.setattr("gpupca.doctor.diagnose_installation", lambda: findings | {"ok": False})
    status, out, _ = run_command("doctor")
    assert status == 1 and "FAILED" in out


def test_json_is_strict_even_where_a_variance_overflows():
    np.save("b.npy", B * 1e200)
    summary = json.loads(run_command("fit b.npy -k 1 -o m.npz --json")[1], parse_constant=pytest.fail)
    assert summary["explained_variance"] == [None]
    assert_close(summary["explained_variance_ratio"], EXPECTED.variance[:1] / EXPECTED.variance.sum())


def test_quiet():
    FRAME.to_csv("t.csv")
    assert run_command("reduce t.csv -o scores.csv -q") == (0, "", "")


def test_long_work_shows_progress_on_standard_error(monkeypatch):
    save_shards()
    monkeypatch.setattr("gpupca.util.progress._DELAY_SECONDS", 0)
    bars = expect_success("reduce in -o scores.npy")["stderr"]
    assert "pass 1" in bars and "writing" in bars


@pytest.mark.parametrize("command", ["fit", "fit --solver gram", "fit --checkpoint ck", "accumulate"])
def test_a_model_is_applied_to_the_layer_that_it_was_fitted_on(command):
    import anndata

    counts = B[:100]
    anndata.AnnData(counts[::-1] * 2, layers={"counts": counts}).write_h5ad("cells.h5ad")
    expect_success(
        command, "cells.h5ad --key counts -o", "stats.npz" if command == "accumulate" else "model.npz"
    )
    if command == "accumulate":
        expect_success("fit stats.npz -o model.npz")
    expect_success("transform model.npz cells.h5ad -o scores.npy")
    model = gpupca.load("model.npz")
    for scores in np.load("scores.npy"), model.transform("cells.h5ad"):
        np.testing.assert_allclose(scores, compute_reference(counts).compute_scores(), atol=1e-9)
    expect_success("transform model.npz cells.h5ad --key X -o scores.npy")
    np.testing.assert_allclose(np.load("scores.npy"), model.transform(counts[::-1] * 2))
