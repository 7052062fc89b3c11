"""A stopped job resumes from its checkpoint, and gives the result of an uninterrupted one."""

import functools
import os
import shutil
import signal
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca.batch.checkpoint import open_checkpoint
from gpupca.batch.position import iter_chunks_from
from tests.cli.helpers import (
    EXPECTED,
    B,
    expect_failure,
    expect_success,
    run_command,
    run_subprocess,
    save_shards,
    snapshot_files,
)
from tests.files.helpers import make_list_array, write_content
from tests.reference import assert_matches, compute_reference, make_decaying

SMALL_BUDGET = "--memory 100kB"  # several chunks a shard
REDUCE = f"reduce in -k 2 -o out/ --checkpoint ck {SMALL_BUDGET}"

KILL_DURING_RECORD = """
import os, gpupca.batch.checkpoint as checkpoint
checkpoint.SAVE_INTERVAL = 0
save = checkpoint.Checkpoint.save_record
def save_or_die(self, name, key, members):
    if name == {record!r} and members["position"].total_rows > 1300:
        os.kill(os.getpid(), 9)
    save(self, name, key, members)
checkpoint.Checkpoint.save_record = save_or_die
"""


class RowCounter:
    """Counts the rows that each phase reads, and can interrupt a job once a phase has read enough."""

    def __init__(self, monkeypatch):
        self.rows, self._limit = {}, {}
        for module, phase in (("resumable", "fit"), ("results", "write")):
            monkeypatch.setattr(
                f"gpupca.batch.{module}.iter_chunks_from", functools.partial(self._count_rows, phase)
            )

    def _count_rows(self, phase, *arguments):
        for chunk in iter_chunks_from(*arguments):
            if self.rows.get(phase, 0) >= self._limit.get(phase, np.inf):
                raise KeyboardInterrupt
            self.rows[phase] = self.rows.get(phase, 0) + chunk.data.shape[0]
            yield chunk

    def interrupt_job(self, *command, **limit):
        self.rows, self._limit = {}, limit
        status, _, err = run_command(*command)
        assert status == 130 and "resume" in err
        self._limit = {}

    def count_job_rows(self, *command):
        """The rows that a successful run fits and writes."""
        self.rows = {}
        self.summary = expect_success(*command)
        return self.rows.get("fit", 0), self.rows.get("write", 0)


@pytest.fixture
def counter(monkeypatch):
    return RowCounter(monkeypatch)


def load_scores():
    return np.vstack([np.load(f"out/part{number}.npy") for number in range(3)])


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("record", "kind", "output"),
    [
        ("pass1", "npy", "out.npy"),
        ("pass1", "csv", "out/"),
        ("write", "npy", "out/"),
        ("write", "csv", "out.parquet"),
        ("write", "parquet", "out.csv"),
    ],
)
def test_a_killed_process_resumes_within_a_shard(counter, record, kind, output):
    if kind == "npy":
        save_shards(cuts=(600,))
    else:
        Path("in").mkdir()
        frame = pd.DataFrame(B, columns=list("abcde")).assign(id=[f"r{i}" for i in range(2000)])
        for name, rows in (("a", frame[:600]), ("b", frame[600:])):
            getattr(rows, f"to_{kind}")(f"in/{name}.{kind}", index=False)
    command, inputs = f"reduce in -k 2 -o {output} {SMALL_BUDGET}", snapshot_files()
    assert (
        run_subprocess(
            command, "--checkpoint ck", prelude=KILL_DURING_RECORD.format(record=record)
        ).returncode
        == -signal.SIGKILL
    )
    assert {name: content for name, content in snapshot_files().items() if name != "out"} == inputs

    fitted, written = counter.count_job_rows(command, "--checkpoint ck")
    assert "Resuming from ck" in counter.summary["stderr"]
    assert (
        (700 <= fitted < 1400 and written == 2000)
        if record == "pass1"
        else (700 <= written < 1400 and not fitted)
    )
    resumed = snapshot_files()
    expect_success(command)
    assert snapshot_files() == resumed
    assert not Path("ck/.checkpoint.written").exists()


def test_progress_is_saved_after_each_shard(counter, device):
    save_shards()
    command = (REDUCE, "--device", device)
    counter.interrupt_job(*command, fit=1500)
    counter.interrupt_job(*command, write=800)
    assert counter.rows["fit"] == 600
    assert counter.count_job_rows(*command) == (0, 1300)
    np.testing.assert_allclose(load_scores(), EXPECTED.compute_scores(2), atol=1e-10)


def test_h5ad_is_rebuilt_from_the_log(counter):
    save_shards()
    command = "reduce in -k 2 -o out.h5ad --checkpoint ck"
    counter.interrupt_job(command, write=1400)
    assert counter.count_job_rows(command) == (0, 600)
    data = anndata.read_h5ad("out.h5ad")
    np.testing.assert_array_equal(data.X, B)
    np.testing.assert_allclose(data.obsm["X_pca"], EXPECTED.compute_scores(2), atol=1e-10)


@pytest.mark.parametrize(
    ("change", "fitted", "written"),
    [
        ("--memory 1GB --device cpu --model m.npz -o elsewhere/", 0, 600),
        ("--whiten", 0, 2000),
        ("--normalize-scores", 0, 2000),
        ("--dtype float32", 0, 2000),
        ("--feature-weight w.npy", 0, 2000),
        ("--preprocess l2", 2000, 2000),
        ("--format csv", 0, 2000),
        ("-o out.npy", 0, 2000),
        ("-k 3", 0, 2000),
        ("--scale", 0, 2000),
        ("--no-center", 0, 2000),
        ("--missing drop", 2000, 2000),
        ("--exclude 0 --format npy", 2000, 2000),
        ("--columns 4,3,2,1,0", 2000, 2000),
    ],
)
def test_an_option_redoes_only_what_it_affects(counter, change, fitted, written):
    save_shards(B + 3)
    np.save("w.npy", np.arange(5.0))
    counter.interrupt_job(REDUCE, write=1400)
    assert counter.count_job_rows(REDUCE, change) == (fitted, written)
    assert ("have changed" in counter.summary["stderr"]) == (written == 2000)
    tables = [path for path in counter.summary["outputs"] if not path.endswith(".npz")]

    def load_values():
        return np.vstack([np.load(path) if path.endswith(".npy") else pd.read_csv(path) for path in tables])

    resumed = load_values()
    expect_success(REDUCE.replace("--checkpoint ck", ""), change)
    np.testing.assert_allclose(resumed, load_values(), atol=1e-10)


@pytest.mark.parametrize("phase", ["fit", "write"])
@pytest.mark.parametrize("change", ["rewritten", "same size and time", "added", "removed"])
def test_a_changed_input_is_noticed(counter, phase, change):
    save_shards()
    counter.interrupt_job(REDUCE, **{phase: 1400})
    data, first = B.copy(), Path("in/part0.npy")
    if change == "added":
        data = np.r_[B, B[:9] * 3]
        np.save("in/part3.npy", data[2000:])
    elif change == "removed":
        data = B[700:]
        first.unlink()
    else:
        data[333, 2], status = 99, first.stat()
        np.save(first, data[:700])
        os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns + (change == "rewritten") * 10**9))
    assert counter.count_job_rows(REDUCE) == (len(data), len(data))
    assert "inputs have changed" in counter.summary["stderr"]
    actual = np.vstack(list(map(np.load, counter.summary["outputs"])))
    np.testing.assert_allclose(actual, compute_reference(data).compute_scores(2), atol=1e-10)


def test_another_vector_column_is_noticed(counter):
    pq.write_table(pa.table({"u": make_list_array(B * 2), "v": make_list_array(B)}), "t.parquet")
    expect_success("fit t.parquet --columns u -o m.npz --checkpoint ck")
    assert counter.count_job_rows("fit t.parquet --columns v -o m.npz --checkpoint ck") == (2000, 0)
    assert_matches(gpupca.load("m.npz"), B)


def test_another_model_is_noticed(counter):
    save_shards()
    command = "transform m.npz in -o out/ --checkpoint ck"
    gpupca.fit(B * [1, 1, 1, 1, 9], 2).save("m.npz")
    counter.interrupt_job(command, write=1400)
    gpupca.fit(B, 2).save("m.npz")
    assert counter.count_job_rows(command) == (0, 2000)
    np.testing.assert_allclose(load_scores(), EXPECTED.compute_scores(2), atol=1e-10)


def test_resumed_transform_reports_the_variance_of_all_rows(counter):
    save_shards()
    gpupca.fit(B, 2).save("m.npz")
    command = "transform m.npz in -o out/ --checkpoint ck"
    counter.interrupt_job(command, write=700)
    assert counter.count_job_rows(command) == (0, 1300)
    assert counter.summary["variance_kept"] == pytest.approx(
        EXPECTED.variance[:2].sum() / EXPECTED.variance.sum()
    )


def test_accumulate_resumes(counter, device):
    save_shards()
    command = ("accumulate in -o s.npz --checkpoint ck --device", device)
    counter.interrupt_job(*command, fit=700)
    assert counter.count_job_rows(*command) == (1300, 0)
    assert_matches(gpupca.fit(gpupca.load("s.npz")), B)


@pytest.mark.parametrize("options", ["--solver krylov", "--missing mean", "-k 40"])
def test_every_pass_of_a_longer_fit_resumes(monkeypatch, device, options):
    data = (
        make_decaying(2000, 40) * np.logspace(0, -7, 40) @ np.linalg.qr(make_decaying(40, 40))[0]
    )  # needs refining
    save_shards(data)
    command = ("fit in -k 2 -o m.npz --device", device, options)
    passes = expect_success(*command)["plan"]["passes"]
    uninterrupted, save, saves = gpupca.load("m.npz"), gpupca.batch.checkpoint.Checkpoint.save_record, []

    def save_and_stop(self, name, *record):
        save(self, name, *record)
        saves.append(name)
        raise KeyboardInterrupt

    monkeypatch.setattr("gpupca.batch.checkpoint.Checkpoint.save_record", save_and_stop)
    Path("m.npz").unlink()
    while run_command(*command, "--checkpoint ck")[0]:
        assert len(saves) <= 3 * passes + 1
    assert passes > 1 and len(saves) == 3 * passes + 1
    np.testing.assert_array_equal(gpupca.load("m.npz").components, uninterrupted.components)


def test_lost_files_are_written_again_and_a_damaged_record_is_named(counter):
    save_shards()
    counter.interrupt_job(REDUCE, write=1400)
    shutil.rmtree("ck/.checkpoint.written")
    assert counter.count_job_rows(REDUCE) == (0, 2000)
    np.testing.assert_allclose(load_scores(), EXPECTED.compute_scores(2), atol=1e-10)
    write_content(Path("ck/checkpoint.fit.npz"), "junk")
    assert "Cannot resume from ck" in expect_failure(REDUCE)


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_jobs_cannot_share_a_checkpoint():
    save_shards()
    with open_checkpoint("ck", gpupca.open_files("in"), print):
        assert "Another gpupca is using ck" in expect_failure(REDUCE)
