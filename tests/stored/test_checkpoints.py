"""Jobs that the first release left unfinished resume, and do not repeat the saved work."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import gpupca
from tests.cli.helpers import expect_success
from tests.reference import assert_matches, compute_reference, impute_means
from tests.stored.cases import CHECKPOINT_CASES, SAMPLES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stored input paths need /proc")

NOTICES = {
    "pass1": "pass 1 has read 20 rows",
    "pass2": "pass 2 has read 20 rows",
    "fit": "the model is fitted",
    "write": "20 rows are written",
}
# No later pass of these jobs needs row 1, so reading it means that saved work was repeated.
LAST_PASS_CASES = {
    "measure",
    "measure-imputed",
    "summarise",
    "rotated-totals",
    "write",
    "write-whitened-shards",
}


def read_scores(case):
    if case.suffix == "csv":
        table = pd.read_csv("scores.csv", index_col="id")
        assert list(table.index) == [f"r{row}" for row in range(30)]
        return table.to_numpy()
    if "scores/" in case.arguments:
        return np.vstack([np.load(f"scores/{index}.npy") for index in range(3)])
    return np.load("scores.npy")


@pytest.mark.parametrize("name", CHECKPOINT_CASES)
def test_checkpoint_resumes(name):
    case = CHECKPOINT_CASES[name]
    shutil.copytree(SAMPLES / "checkpoints" / name, "ck")
    inputs = case.data.copy()
    if name in LAST_PASS_CASES:
        inputs[1] = np.inf
    case.write_inputs(inputs)

    stderr = expect_success(case.command)["stderr"]

    assert f"Resuming from ck: {NOTICES[case.record]}" in stderr and "changed" not in stderr
    data = impute_means(case.data)
    model = gpupca.fit(gpupca.load("statistics.npz")) if name == "summarise" else gpupca.load("model.npz")
    assert_matches(model, data, scale="--scale" in case.arguments)
    if case.arguments.startswith("reduce"):
        expected = compute_reference(data).compute_scores(2)
        expected /= expected.std(axis=0, ddof=1) if "--whiten" in case.arguments else 1
        np.testing.assert_allclose(read_scores(case), expected, atol=1e-10)


def test_finished_pass_is_reused_for_another_component_count():
    case = CHECKPOINT_CASES["write-csv"]
    shutil.copytree(SAMPLES / "checkpoints" / "write-csv", "ck")
    case.write_inputs(case.data)
    assert "pass 1 has read 30 rows" in expect_success(case.command, "-k 3")["stderr"]
    np.testing.assert_allclose(read_scores(case), compute_reference(case.data).compute_scores(3), atol=1e-10)
