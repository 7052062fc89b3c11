"""SIGINT and SIGTERM end a job wherever it is, and leave no temporary file."""

import signal
import sys

import pytest

from gpupca.batch.writers.deferred_errors import DeferredErrorFile
from tests.cli.helpers import (
    expect_failure,
    expect_success,
    run_command,
    run_subprocess,
    save_shards,
    snapshot_files,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

COMMAND = "reduce in -k 2 -o out/ --model m.npz"
# Runs `action` while the second output is being written.
DURING_WRITE = """
import ctypes, os, signal, subprocess
import gpupca.batch.writers.npy as npy, gpupca.util.watchdog as watchdog
signal.signal(signal.SIGINT, signal.default_int_handler)
calls = []
def run_action():
    {action}
npy.start_flush = lambda file: calls.append(1) or len(calls) == 2 and run_action()
"""
# Locking a held mutex through PyDLL never returns, keeps the GIL and ignores signals, as a loop in HDF5 does.
BLOCK_IN_NATIVE_CODE = """
    sender = subprocess.Popen(["sh", "-c", "sleep 0.2; {commands}"])
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
"""


@pytest.fixture(autouse=True)
def earlier_files(in_empty_directory):
    save_shards()
    expect_success(COMMAND, "-k 1")
    before = snapshot_files()
    yield
    assert snapshot_files() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_while_writing(number):
    result = run_subprocess(COMMAND, prelude=DURING_WRITE.format(action=f"os.kill(os.getpid(), {number})"))
    assert result.returncode == 128 + number
    assert result.stderr == "gpupca: error: Stopped; no partial output is left.\n"


@pytest.mark.skipif(sys.platform != "linux", reason="relies on a zeroed pthread mutex being valid")
@pytest.mark.parametrize(
    ("commands", "timeouts"),
    [("kill -TERM $PPID", (0.1, 600)), ("kill -INT $PPID; kill -TERM $PPID", (600, 0.1))],
    ids=["one signal", "two signals"],
)
def test_signal_in_native_code_that_never_returns(commands, timeouts):
    prelude = DURING_WRITE.format(action=BLOCK_IN_NATIVE_CODE.format(commands=commands))
    result = run_subprocess(
        COMMAND, prelude=f"{prelude}watchdog.STOP_TIMEOUT, watchdog.REPEATED_STOP_TIMEOUT = {timeouts}"
    )
    assert result.returncode == -signal.SIGKILL and "was killed" in result.stderr


def test_sigkill_leaves_no_temporary_file():
    result = run_subprocess(
        COMMAND, prelude=DURING_WRITE.format(action="os.kill(os.getpid(), signal.SIGKILL)")
    )
    assert result.returncode == -signal.SIGKILL


def test_interrupt_that_a_library_converts_to_an_error(monkeypatch):
    def convert_interrupt(file):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise ValueError("generator already executing") from None

    monkeypatch.setattr("gpupca.batch.writers.npy.start_flush", convert_interrupt)
    assert expect_failure(COMMAND).startswith("Stopped")


def test_signal_after_the_commit_is_not_reported_as_a_stop(monkeypatch):
    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("gpupca.cli.summary.Summary.print_to", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run_command(COMMAND, "-k 1")[0] == 0 and signal.getsignal(signal.SIGTERM) is handler


def test_signal_inside_an_hdf5_write(monkeypatch):
    write = DeferredErrorFile.write
    monkeypatch.setattr(
        DeferredErrorFile, "write", lambda *args: signal.raise_signal(signal.SIGTERM) or write(*args)
    )
    assert "Stopped" in expect_failure("reduce in -o out.h5ad")
