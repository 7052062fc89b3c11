"""`--scheduler`, from the command line to the files that worker processes write."""

import json
import signal
import threading

import fsspec
import numpy as np
import pyarrow.csv
import pytest

import gpupca
from gpupca.cli import main
from gpupca.sources.cluster import connection, scheduling
from gpupca.sources.files import FileSource
from tests.cluster.clusters import get_closed_address, kill_worker_during, open_loopback_cluster, write_shards
from tests.reference import assert_matches, compute_reference, make_decaying

X = make_decaying(1200, 12)
SCORES = compute_reference(X).compute_scores(3)


@pytest.fixture
def run_on_cluster(processes, tmp_path, monkeypatch):
    """Runs in a directory that is not the workers', and fails if this process reads a row."""

    def refuse(*_):
        raise AssertionError("the client read the data")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(FileSource, "iter_chunks_from", refuse)
    return lambda line: main([*line.split(), "--scheduler", processes.scheduler.address])


def snapshot_files(directory):
    return {
        str(path.relative_to(directory)): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


def load_shards(directory, count):
    assert sorted(snapshot_files(directory)) == sorted(f"part{number}.npy" for number in range(count))
    return np.vstack([np.load(directory / f"part{number}.npy") for number in range(count)])


def test_fit_then_transform(run_on_cluster, tmp_path, capsys):
    write_shards(tmp_path / "in", X, [2, 500, 500])
    assert run_on_cluster("fit in -k 3 -o model.npz --json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["n_samples"], summary["device"]) == (1200, "cluster")
    assert_matches(gpupca.load("model.npz"), X)
    assert run_on_cluster("transform model.npz in -o out/") == 0
    np.testing.assert_allclose(load_shards(tmp_path / "out", 4), SCORES, atol=1e-9)


def test_accumulate(run_on_cluster, tmp_path):
    write_shards(tmp_path / "in", X, 3, "csv")
    assert run_on_cluster("accumulate in -o stats.npz") == 0
    assert_matches(gpupca.fit(gpupca.load("stats.npz"), scale=True), X, scale=True)


def test_reduce_carries_labels_into_one_file(run_on_cluster, tmp_path):
    header = ",".join(["id", *(f"x{j}" for j in range(12))])
    table = np.c_[np.arange(1200), X]
    np.savetxt("in.csv", table, ["%d", *["%.18e"] * 12], ",", header=header, comments="")
    assert run_on_cluster("reduce in.csv -k 3 -o out.csv") == 0
    out = pyarrow.csv.read_csv("out.csv")
    assert out.column_names == ["id", "PC1", "PC2", "PC3"]
    np.testing.assert_allclose(np.column_stack(out.columns), np.c_[np.arange(1200), SCORES], atol=1e-9)


def test_reduce_survives_a_worker_killed_while_writing(run_on_cluster, processes, tmp_path):
    write_shards(tmp_path / "in", X, 12)
    with kill_worker_during(processes, tmp_path, "shard", after=2):
        assert run_on_cluster("reduce in -k 3 -o out/ --model model.npz") == 0
    assert gpupca.load("model.npz").n_samples == 1200
    np.testing.assert_allclose(load_shards(tmp_path / "out", 12), SCORES, atol=1e-9)


@pytest.mark.parametrize("start", ["reduce in -k 3", "transform model.npz in"])
def test_a_bad_row_is_named_and_nothing_is_written(run_on_cluster, tmp_path, capsys, start):
    bad = X.copy()
    bad[707, 5] = np.nan
    write_shards(tmp_path / "in", bad, 12)
    write_shards(tmp_path / "out", SCORES, 12)
    gpupca.fit(X, 3).save("model.npz")
    before = snapshot_files(tmp_path)
    assert run_on_cluster(f"{start} -o out/") != 0
    message = capsys.readouterr().err
    assert "part7.npy, row 7, column 5" in message and "Traceback" not in message
    assert snapshot_files(tmp_path) == before


def test_losing_every_worker_while_writing_is_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(connection, "WORKER_TIMEOUT", 0.2)
    monkeypatch.setattr(scheduling, "_POLL_INTERVAL", 0.05)
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "in", X, 3)
    before, has_failed = snapshot_files(tmp_path), threading.Event()
    with open_loopback_cluster(1) as client:

        def remove_worker(file):
            scheduler = client.cluster.scheduler
            client.sync(
                scheduler.remove_worker, next(iter(scheduler.workers)), stimulus_id="test", close=False
            )
            has_failed.wait(30)

        monkeypatch.setattr("gpupca.batch.writers.npy.start_flush", remove_worker)
        status = main(["reduce", "in", "-o", "out/", "--scheduler", client.scheduler.address])
        has_failed.set()
    assert status == 1 and "no worker for 0.2 seconds" in capsys.readouterr().err
    assert snapshot_files(tmp_path) == before


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_task_that_outlives_an_interrupted_job_leaves_no_file(client, tmp_path, monkeypatch, protocol):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "in", X, 1)
    before, has_stopped = snapshot_files(tmp_path), threading.Event()

    def interrupt_client(file):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        has_stopped.wait(30)

    monkeypatch.setattr("gpupca.batch.writers.npy.start_flush", interrupt_client)
    status = main(
        ["reduce", "in", "-o", f"{protocol}{tmp_path}/out/", "--scheduler", client.scheduler.address]
    )
    has_stopped.set()
    client.gather([client.submit(int, workers=address, pure=False) for address in client.nthreads()])
    assert status == 128 + signal.SIGTERM and snapshot_files(tmp_path) == before
    assert not fsspec.filesystem("memory").find(str(tmp_path))


def test_an_unreachable_scheduler(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT", 0.2)
    address, model = get_closed_address(), tmp_path / "model.npz"
    assert main(["fit", str(write_shards(tmp_path, X, 2)), "-o", str(model), "--scheduler", address]) != 0
    assert f"Cannot reach a Dask scheduler at {address}" in capsys.readouterr().err
    assert not model.exists()
