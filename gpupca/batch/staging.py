"""Temporary files for a job's outputs, which replace the outputs together when the job succeeds."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpupca.batch.signals import ignore_stop_signals
from gpupca.batch.storage import (
    create_file,
    create_remote_directory,
    remove_directory,
    remove_file,
    wrap_write_errors,
)
from gpupca.batch.transaction import commit_outputs, get_hidden_sibling, restore_outputs
from gpupca.sources.files.paths import File
from gpupca.util.atomic import prepare_replacement, resolve_output_path
from gpupca.util.watchdog import register_temporary_path

SENTINEL_NAME = "running"


class Staging:
    """Make one with `stage_outputs`."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        # For each output as the user named it: the file to replace, a random token, and the temporary file.
        self.outputs: dict[File, tuple[File, str, File]] = {}

    def create_directory(self, directory: File) -> None:
        """A new local directory is removed again if it stays empty."""
        with wrap_write_errors(directory):
            if directory.remote:
                return create_remote_directory(directory)
            path = Path(directory.address)
            for missing in reversed([each for each in (path, *path.parents) if not each.exists()]):
                missing.mkdir(exist_ok=True)
                self._call_at_exit(os.rmdir, missing)

    def add_output(self, output: File) -> None:
        """Raises now, before the computation, if a local `output` cannot be written."""
        token = os.urandom(4).hex()
        with wrap_write_errors(output):
            target = output if output.remote else File(output.path, str(resolve_output_path(output.path)))
            temporary = get_hidden_sibling(target, token)
            self._call_at_exit(remove_file, temporary)
            if not output.remote:
                register_temporary_path(temporary.address)
                Path(temporary.address).touch()
                remove_file(temporary)
        self.outputs[output] = target, token, temporary

    @contextmanager
    def open_path(self, output: File) -> Iterator[Path]:
        """Yield the local path to which `output` is to be written."""
        temporary = self.outputs[output][2]
        with wrap_write_errors(output):
            if temporary.remote:
                with create_file(temporary) as path:
                    yield path
            else:
                yield Path(temporary.address)

    def create_scratch_directory(self, parent: File) -> File:
        """A hidden directory for other processes to write in. It is removed at the end.

        Its file `SENTINEL_NAME` is removed first, which tells a process that is still writing to delete its file.
        """
        directory = parent.join_path(f".{os.urandom(4).hex()}.partial")
        self._call_at_exit(remove_directory, directory)
        if not directory.remote:
            register_temporary_path(directory.address)
        self.create_directory(directory)
        self._call_at_exit(remove_file, sentinel := directory.join_path(SENTINEL_NAME))
        with wrap_write_errors(parent), create_file(sentinel) as path:
            path.touch()
        return directory

    def adopt_file(self, output: File, finished: File) -> None:
        """Take the file `finished`, in a scratch directory, as the content of `output`."""
        target, token, temporary = self.outputs[output]
        if output.remote:
            self.outputs[output] = target, token, finished
            return
        with wrap_write_errors(output):
            shutil.move(finished.address, temporary.address)

    def _call_at_exit(self, function: Callable[[Any], object], argument: Any) -> None:
        """A failure to clean up must not replace the job's own result."""

        def call() -> None:
            with suppress(Exception):
                function(argument)

        self._cleanup.callback(call)


@contextmanager
def stage_outputs(
    outputs: Sequence[File], notify: Callable[[str], None], directory: File | None = None
) -> Iterator[Staging]:
    """The block must write all `outputs`. `directory` is created, with the subdirectories that they need."""
    parents = {parent.address: parent for parent in map(File.get_parent, outputs)}
    prefix = directory and directory.join_path("").address
    inner = {
        address
        for address, each in parents.items()
        if prefix and each.join_path("").address.startswith(prefix)
    }
    roots = [parent for address, parent in parents.items() if address not in inner]
    roots += [directory] if directory else []
    with ExitStack() as cleanup:
        staging = Staging(cleanup)
        for address, parent in parents.items():
            if parent.remote or address in inner:
                staging.create_directory(parent)
        for output in outputs:
            staging.add_output(output)
        for root in restore_outputs([target for target, _, _ in staging.outputs.values()], roots):
            notify(f"Restored the earlier outputs in {root.path or '.'}, which a killed job was replacing.")
        yield staging
        for target, _, temporary in staging.outputs.values():
            if not target.remote:
                with wrap_write_errors(target):  # a full disk may show only now
                    prepare_replacement(Path(temporary.address), Path(target.address))
        ignore_stop_signals()  # the command now succeeds as quickly as it could roll back
        commit_outputs(list(staging.outputs.values()), roots)
