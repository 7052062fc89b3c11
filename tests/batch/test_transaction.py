"""A job's outputs replace the earlier ones as one set."""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest

from tests.cli.helpers import (
    expect_failure,
    expect_success,
    run_command,
    run_subprocess,
    save_shards,
    snapshot_files,
)

COMMAND = "reduce in -o out/ --model m.npz -k"
# Two markers, then four backups, then four outputs.
RENAME_COUNT = 10


@pytest.fixture(autouse=True)
def earlier_outputs(in_empty_directory):
    save_shards()
    expect_success(COMMAND, 1)


def fail_rename(monkeypatch, failing_index, action):
    """Call `action` in place of one of the renames that put a visible file in place or take one away."""
    replace, indices = os.replace, itertools.count()

    def replace_or_fail(source, target):
        is_visible = not (Path(source).name.startswith(".") and Path(target).name.startswith("."))
        if is_visible and next(indices) == failing_index:
            action()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_fail)


def deny_permission():
    raise PermissionError(errno.EPERM, "Operation not permitted")


def get_output_widths():
    widths = {np.load(path).shape[1] for path in Path("out").glob("[!.]*.npy")}
    return widths | ({len(np.load("m.npz")["components"])} if Path("m.npz").exists() else set())


@pytest.mark.parametrize("index", range(RENAME_COUNT))
def test_failed_rename_restores_the_old_set(monkeypatch, index):
    fail_rename(monkeypatch, index, deny_permission)
    assert "Operation not permitted" in expect_failure(COMMAND, 2)


def test_failed_rename_removes_new_outputs(monkeypatch):
    fail_rename(monkeypatch, 3, deny_permission)
    assert "Cannot write new/part2.npy" in expect_failure("reduce in -o new/")


@pytest.mark.parametrize("index", range(1, RENAME_COUNT))
def test_next_job_restores_the_old_set_after_a_kill(monkeypatch, tmp_path_factory, index):
    """A copy of the directory, taken between two renames, is what a kill there leaves."""
    before, killed = snapshot_files(), tmp_path_factory.mktemp("killed")
    with monkeypatch.context() as patch:
        fail_rename(patch, index, lambda: shutil.copytree(".", killed, dirs_exist_ok=True))
        expect_success(COMMAND, 2)
    shutil.rmtree("out")
    os.remove("m.npz")
    shutil.copytree(killed, ".", dirs_exist_ok=True)
    assert len(get_output_widths()) <= 1
    assert "was killed" in expect_failure("transform m.npz in -o scores.npy")

    with monkeypatch.context() as patch:
        patch.setattr("gpupca.batch.job.BatchJob.fit", lambda job: deny_permission())
        status, _, stderr = run_command(COMMAND, 2)
    assert status == 1 and "Restored the earlier outputs" in stderr
    assert {name: data for name, data in snapshot_files().items() if ".partial" not in name} == before


KILL_BEFORE_SECOND_OUTPUT = """
import os
replace = os.replace
def replace_or_die(source, target):
    os.kill(os.getpid(), 9) if str(target).endswith("/part1.npy") else replace(source, target)
os.replace = replace_or_die
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_process_leaves_a_marker_and_the_next_job_completes():
    names = set(snapshot_files())
    assert run_subprocess(COMMAND, 2, prelude=KILL_BEFORE_SECOND_OUTPUT).returncode == -signal.SIGKILL
    assert get_output_widths() == {2} and not Path("m.npz").exists()
    for inputs in ("out", "out/*.npy", "out/part0.npy"):
        assert "gpupca-incomplete" in expect_failure("fit", inputs, "-o other.npz")

    expect_success("reduce in/part0.npy -o out/unrelated.npy")
    assert list(Path("out").glob("gpupca-incomplete-*.json"))
    os.remove("out/unrelated.npy")
    expect_success(COMMAND, 3)
    assert get_output_widths() == {3} and set(snapshot_files()) == names


def test_failed_rename_at_a_url_restores_the_old_set(monkeypatch, tmp_path):
    url, file_system = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    expect_success(f"reduce in -k 1 -o {url}/out/ --model {url}/m.npz")
    before, move = file_system.cat(url, recursive=True, on_error="omit"), file_system.mv

    def move_or_fail(source, target):
        if ".partial" in source and target.endswith("part1.npy"):
            raise RuntimeError("the connection was reset")
        move(source, target)

    monkeypatch.setattr(type(file_system), "mv", staticmethod(move_or_fail))
    assert "part1.npy (the connection was reset)" in expect_failure(
        f"reduce in -k 2 -o {url}/out/ --model {url}/m.npz"
    )
    assert file_system.cat(url, recursive=True, on_error="omit") == before
    file_system.rm(url, recursive=True)


def test_output_through_a_link_replaces_its_target():
    os.symlink("out/part0.npy", "link.npy")
    expect_success("reduce in -k 2 -o link.npy --model m.npz")
    assert Path("link.npy").is_symlink() and np.load("out/part0.npy").shape == (2000, 2)


@pytest.mark.parametrize("output", ["loop.csv", "loop.csv/out.csv", "loop.csv/", "out.csv --model loop.npz"])
def test_link_loop_as_output(output):
    for name in ("loop.csv", "loop.npz"):
        os.symlink(name, name)
    assert "Cannot write loop." in expect_failure("reduce in -o", output)
    assert os.readlink("loop.csv") == "loop.csv"


def test_output_name_of_the_maximum_length():
    name = "x" * 251 + ".npy"
    for _ in range(2):
        expect_success("reduce in --model m.npz -o", name)
    assert np.load(name).shape == (2000, 5)
