"""Whatever goes wrong, earlier files stay as they were and nothing half-written appears."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import gpupca
from tests.cli.helpers import B, expect_failure, expect_success, run_subprocess, save_shards, snapshot_files
from tests.files.helpers import write_content, write_format

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


@pytest.fixture(autouse=True)
def input_shards(in_empty_directory):
    save_shards()


@pytest.mark.parametrize(
    "command",
    [
        "reduce in -o in/part1.npy",
        "reduce in/*.npy -o in/",
        "reduce in -o in/../in/part1.npy",
        "reduce in -o symbolic.npy",
        "reduce in -o hard.npy",
        "reduce in -o linked/",
        "fit s.npz -o s.npz",
        "accumulate s.npz -o ./s.npz",
    ],
)
def test_an_output_that_is_an_input(command):
    os.symlink("in/part0.npy", "symbolic.npy")
    os.symlink("in", "linked")
    os.link("in/part0.npy", "hard.npy")
    gpupca.accumulate(B).save("s.npz")
    assert "is also the input" in expect_failure(command)


def test_an_output_that_is_part_of_an_input():
    assert "is inside the input a.zarr" in expect_failure(
        "reduce", write_format(".", "a.zarr"), "-o a.zarr/out.npy"
    )
    write_format(".", "counts")
    for name in ("counts", "counts/matrix.mtx.gz"):
        assert "is also the input" in expect_failure("reduce", name, "-o counts/barcodes.tsv")


@requires_posix
def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe.csv")
    assert "a directory or a device" in expect_failure("reduce in -o pipe.csv")


def test_success_replaces_the_output_and_keeps_its_permissions():
    write_content(Path("out.npy"), "earlier").chmod(0o600)
    expect_success("reduce in -k 2 -o out.npy")
    assert np.load("out.npy").shape == (2000, 2) and Path("out.npy").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["in", "out.npy"]


@pytest.mark.parametrize("checkpoint", ["", "--checkpoint ck"])
def test_a_bad_last_shard_leaves_every_earlier_output(checkpoint):
    expect_success("reduce in -k 2 -o out/ --model m.npz")
    np.save("in/part2.npy", B * np.nan)
    assert "part2.npy" in expect_failure("transform m.npz in --whiten -o out/", checkpoint)


@requires_posix
@pytest.mark.parametrize("output", ["out.npy", "out.csv", "out.parquet", "out/", "out.csv --checkpoint ck"])
def test_a_full_disk(output):
    write_content(Path("out/part0.npy" if output == "out/" else output.split()[0]), "earlier")
    before = snapshot_files()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    result = run_subprocess(
        "reduce in --model m.npz -o", output, prelude=f"sys.dont_write_bytecode = True; {limit}"
    )
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr
    assert "Cannot write" in result.stderr and "free some space" in result.stderr
    assert snapshot_files() == before


def test_a_disk_that_proves_full_only_when_flushed(monkeypatch):
    def fsync(descriptor):
        if os.fstat(descriptor).st_size == 128 + 700 * 5 * 8:
            raise OSError(28, "No space left on device")

    expect_success("reduce in -k 1 -o out/")
    monkeypatch.setattr(os, "fsync", fsync)
    assert "Cannot write out/part0.npy (No space left" in expect_failure("reduce in -o out/")


def test_impossible_jobs_are_refused_before_any_data_is_read(monkeypatch):
    monkeypatch.setattr("gpupca.sources.files.FileSource.iter_chunks_from", pytest.fail)
    with open("huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 9)}
        )
    assert "72,000,000,000,128 bytes" in expect_failure("reduce huge.npy -o out.npy")

    np.save("square.npy", np.zeros((1000, 1000), np.uint8))
    for command in ("reduce square.npy -o out.npy", "accumulate square.npy -o s.npz"):
        message = expect_failure(command, "--memory 2MB")
        assert "needs about" in message and "2 MB" in message and "--memory" in message

    for output, subject in (
        ("reduce in -o out.h5ad", "obs table"),
        ("reduce in -o out.parquet", "Parquet file"),
    ):
        assert subject in expect_failure(output, "--memory 50kB")
    assert "features in rows" in expect_failure(
        "denoise square.npy --features rows -k 1 -o out.csv --memory 10MB"
    )

    usage = shutil.disk_usage(".")._replace(free=30_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "needs about 32 kB for 2,000 rows, and its disk has 30 kB free" in expect_failure(
        "reduce in -k 2 -o out/"
    )
