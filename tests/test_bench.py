"""The benchmark at tiny sizes: its references, its ranking, and both commands from end to end."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench import reference, report, results, workloads
from bench.datasets import Synthetic
from tests.reference import compute_reference as compute_svd

ROOT = Path(__file__).parents[1]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
USE_DOUBLE = """
from tests.cupy_double import pretend_gpu
context = pretend_gpu()
context.__enter__()
"""
# The number of columns selects the failure.
BREAK_FIT = """
import dataclasses, os, time, gpupca
fit = gpupca.fit
def broken_fit(X, **options):
    if X.shape[1] == 16:
        time.sleep(600)
    if X.shape[1] == 32:
        os._exit(3)
    return fit(X * (1.001 if X.dtype == "float16" else 1), **options)
gpupca.fit = broken_fit
"""


@pytest.fixture
def run_bench(tmp_path):
    """Return a function that runs a benchmark command, with `startup` executed in each of its processes."""

    def run(module, *arguments, startup=""):
        (tmp_path / "sitecustomize.py").write_text(startup)
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Fake GPU\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        variables = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        variables["OPENBLAS_NUM_THREADS"] = "1"  # idle BLAS threads busy-wait, which slows parallel tests
        directories = ["--out", tmp_path / "out", "--cache", tmp_path / "cache"]
        command = [sys.executable, "-m", module, *arguments, "--max-values", "2e4", *directories]
        process = subprocess.run(
            command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
        )
        paths = list(tmp_path.glob("out/*.json"))
        assert paths, process.stderr
        return process, json.loads(paths[0].read_text())["rows"]

    return run


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("max_direct_side", [3000, 0], ids=["direct", "arpack"])
@pytest.mark.parametrize("dataset", [Synthetic(300, 20), Synthetic(20, 300), Synthetic(200, 40, density=0.2)])
def test_reference_variances_match_the_svd(dataset, max_direct_side, center, monkeypatch):
    monkeypatch.setattr(reference, "_MAX_DIRECT_SIDE", max_direct_side)
    X = dataset.generate()
    actual = reference.compute_variances(np, X, 5, center=center)
    np.testing.assert_allclose(actual, compute_svd(X, center=center).variance[:5], rtol=1e-10)


@pytest.mark.parametrize("actual", [[4.0], [4.0, np.nan]], ids=["absent", "nan"])
def test_an_incomplete_result_has_infinite_error(actual):
    assert reference.compute_error(actual, np.array([4.0, 1.0])) == np.inf


def test_the_ratio_uses_the_fastest_accurate_peer_that_reads_every_row():
    measurements = {
        "gpupca": {"role": "gpupca", "seconds": 2, "error": 1e-8},
        "product": {"role": "floor", "seconds": 1},
        "inaccurate": {"role": "peer", "seconds": 1, "error": 0.02},
        "sampled": {"role": "unranked", "seconds": 1, "error": 0.001},
        "crashed": {"role": "peer", "seconds": 1, "failure": "crashed"},
        "scikit-learn full": {"role": "peer", "seconds": 8, "error": 1e-7},
        "faiss": {"role": "peer", "seconds": 6, "error": 0.009},
    }
    measurements = {name: measurement | {"run": "0"} for name, measurement in measurements.items()}
    row = {"suite": "large", "work": "9 x 9", "peer_tolerance": 0.01, "measurements": measurements}
    page = report.format_report({"runs": {"0": "A machine."}, "rows": {"a": row}}, ["a"])
    assert "| a | 9 x 9 | 2 s | 1e-08 | faiss | 6 s | 9e-03 | 3.00 | 4.00 | 2.00 |" in page
    assert "crashed (failed)" in page and "A machine." in page
    measurements["gpupca"]["failure"] = "inaccurate"
    assert results.compute_ratio(row) is None


def test_row_names_are_unique_and_seeds_draw_other_shapes():
    for table in (workloads.list_cpu_workloads(), workloads.list_gpu_workloads()):
        assert len({workload.name for workload in table}) == len(table)
    assert workloads.draw_workloads(1) == workloads.draw_workloads(1)
    assert len({(w.dataset.n, w.dataset.d) for seed in (1, 2) for w in workloads.draw_workloads(seed)}) > 40


@linux_only
def test_cpu_rows_from_end_to_end(run_bench, tmp_path):
    names = ["standardised", "sparse", "wide-stream", "transform-1", "help", "timestamps", "host-eigh"]
    process, rows = run_bench("bench", *names)
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(results.compute_ratio(rows[name]) > 0 for name in names[:4])
    assert rows["standardised"]["measurements"]["scikit-learn default"]["error"] < 1e-4
    assert rows["help"]["measurements"]["gpupca"]["seconds"] > 0
    assert rows["timestamps"]["measurements"]["scikit-learn default"]["error"] > 1
    assert rows["host-eigh"]["measurements"]["gpupca"]["error"] < 1e-5
    assert "| sparse | scikit-learn default |" in (tmp_path / "out/cpu-quick.md").read_text(encoding="utf-8")
    assert (tmp_path / "out/cpu-quick.png").stat().st_size > 0


@linux_only
def test_a_hang_a_crash_or_a_wrong_result_costs_only_its_row(run_bench):
    names = ["narrow32", "narrow64", "float16", "small"]
    process, rows = run_bench("bench", *names, "--only-gpupca", "--timeout", "5", startup=BREAK_FIT)
    hang, crash, wrong, correct = (results.find_failure(rows[name]) for name in names)
    assert process.returncode == 1 and hang == crash == "timed out or crashed"
    assert "exceeds the contract" in wrong and correct is None


@linux_only
def test_a_users_file_on_another_checkout(run_bench, tmp_path):
    np.savetxt(tmp_path / "mine.csv", Synthetic(50, 4, "float64").generate(), delimiter=",")
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/gpupca").symlink_to(ROOT / "gpupca")
    _, rows = run_bench(
        "bench", "--file", tmp_path / "mine.csv", "-k", "2", "--checkout", tmp_path / "checkout"
    )
    assert rows["mine.csv"]["work"] == "50 x 4 float64, k=2"
    assert rows["mine.csv"]["measurements"]["other checkout"]["error"] < 1e-9


@linux_only
def test_gpu_rows_from_end_to_end_on_the_double(run_bench):
    """The torch peers need a real GPU."""
    names = ["float16", "fit-transform-narrow", "capped-embeddings", "warm-tiny", "npy-embeddings"]
    startup = USE_DOUBLE + "import sys; sys.modules['torch'] = None"
    process, rows = run_bench("bench.gpu", *names, startup=startup)
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(results.compute_ratio(rows[name]) > 0 for name in names)
    assert rows["float16"]["measurements"]["cuML replica"]["error"] < 1e-3
    assert rows["fit-transform-narrow"]["measurements"]["pinned upload"]["seconds"] > 0
    assert rows["npy-embeddings"]["measurements"]["script with cupy"]["error"] < 1e-3
