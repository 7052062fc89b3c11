"""Files of format version 1, which every later release must open. Never rewrite them: add new ones."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpupca
from gpupca.util.archive import VERSIONS
from tests.cli.helpers import expect_failure, expect_success
from tests.reference import assert_matches, compute_reference
from tests.stored.cases import DATA, FEATURE_NAMES, SAMPLES, make_ill_conditioned

DOCS = Path(__file__).parents[2] / "docs" / "stored-formats.md"
FRAME = pd.DataFrame(DATA, columns=FEATURE_NAMES)


def save_inputs():
    for number, rows in enumerate((FRAME[:10], FRAME[10:20], FRAME[20:])):
        rows.to_csv(f"{number}.csv", index_label="id")


def test_model():
    model = gpupca.load(SAMPLES / "model.npz")
    assert_matches(model, DATA, scale=True)
    assert model.feature_names == ("a", "b", "c")
    save_inputs()
    expect_success("transform", SAMPLES / "model.npz", "*.csv -o scores.npy")
    np.testing.assert_allclose(
        np.load("scores.npy"), compute_reference(DATA, scale=True).compute_scores(2), atol=1e-12
    )


def test_plain_numpy_applies_a_model():
    with np.load(SAMPLES / "model.npz") as model:
        scores = (DATA - model["mean"]) / model["scale"] @ model["components"].T
    np.testing.assert_allclose(scores, compute_reference(DATA, scale=True).compute_scores(2), atol=1e-12)


@pytest.mark.parametrize(("form", "data"), [("scatter", DATA), ("factor", make_ill_conditioned(DATA))])
def test_statistics(form, data):
    path = SAMPLES / f"statistics-{form}.npz"
    assert expect_success("info", path)["form"] == form
    assert_matches(gpupca.fit(gpupca.load(path)), data)
    assert_matches(gpupca.fit(gpupca.load(path).merge(gpupca.accumulate(data[:9]))), np.r_[data, data[:9]])


@pytest.mark.parametrize(
    "name", ["model.npz", "statistics-scatter.npz", "checkpoints/fitted/checkpoint.fit.npz"]
)
def test_a_later_version_is_refused(name):
    shutil.copytree(SAMPLES, "ck")
    save_inputs()
    members = dict(np.load(SAMPLES / name))
    np.savez(f"ck/{name}", **members | {"format_version": VERSIONS[str(members["kind"])] + 1})
    command = "fit *.csv -o m.npz --checkpoint ck/checkpoints/fitted" if "/" in name else f"info ck/{name}"
    assert "upgrade gpupca" in expect_failure(command)


def test_every_member_is_documented():
    gpupca.fit(FRAME).save("model.npz")
    gpupca.accumulate(FRAME).save("statistics.npz")
    members = {name for path in (*SAMPLES.rglob("*.npz"), *Path().glob("*.npz")) for name in np.load(path)}
    assert not {name for name in members if f"`{name}`" not in DOCS.read_text("utf-8")}
