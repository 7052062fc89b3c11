"""A child process that enforces SIGINT and SIGTERM on the command line, and removes its temporary files.

Python runs a signal handler only between bytecodes, so native code that does not return (HDF5 on a damaged file)
would block it. The C-level handler does write each signal to `signal.set_wakeup_fd`, which the watchdog reads.
"""

import os
import select
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STOP_TIMEOUT = 10.0  # seconds between the first signal and SIGKILL
# Seconds after a further signal. Not 0, since `timeout` and similar wrappers deliver one request twice.
REPEATED_STOP_TIMEOUT = 1.0

_path_pipe: int | None = None


@contextmanager
def run_watchdog() -> Iterator[bool]:
    """Yield whether a watchdog runs during the block. Enter before any thread starts."""
    global _path_pipe
    if not hasattr(os, "fork"):
        yield False
        return
    (signal_reader, signal_writer), (path_reader, path_writer) = os.pipe(), os.pipe()
    parent_id, child_id = os.getpid(), None
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the child keeps them blocked
    with suppress(OSError):  # the process limit is reached
        child_id = os.fork()
    if child_id == 0:
        try:
            os.close(path_writer)
            _watch_parent(parent_id, signal_reader, path_reader)
        finally:
            os._exit(0)
    os.close(path_reader)
    os.set_blocking(signal_writer, False)
    previous_wakeup_fd, _path_pipe = signal.set_wakeup_fd(signal_writer), path_writer
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        yield child_id is not None
    finally:
        _path_pipe = None
        signal.set_wakeup_fd(previous_wakeup_fd)
        for descriptor in (path_writer, signal_writer, signal_reader):
            os.close(descriptor)
        with suppress(ChildProcessError):  # SIGCHLD is ignored
            if child_id:
                os.waitpid(child_id, 0)


def register_temporary_path(path: str | os.PathLike[str]) -> None:
    """Have the watchdog, if there is one, remove the file or directory `path` when it ends."""
    if _path_pipe is not None:
        with suppress(BrokenPipeError):
            os.write(_path_pipe, os.fsencode(path) + b"\0")


def _watch_parent(parent_id: int, signal_reader: int, path_reader: int) -> None:
    """Run until the parent closes `path_reader`'s pipe, which its death does too."""
    paths, deadline = bytearray(), None
    while True:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready = select.select([signal_reader, path_reader], [], [], timeout)[0]
        if path_reader in ready:
            if not (data := os.read(path_reader, 1 << 16)):
                return _remove_paths(paths)
            paths += data
        elif not ready:
            _remove_paths(paths)  # first, so that whoever waits for the parent finds none
            os.kill(parent_id, signal.SIGKILL)
            deadline = None
            with suppress(OSError):
                os.write(2, b"gpupca: error: The job did not stop on request and was killed.\n")
        elif os.read(signal_reader, 1)[0] in STOP_SIGNALS:
            now = time.monotonic()
            deadline = now + STOP_TIMEOUT if deadline is None else min(deadline, now + REPEATED_STOP_TIMEOUT)


def _remove_paths(paths: bytearray) -> None:
    for path in bytes(paths).split(b"\0")[:-1]:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            os.unlink(path)
