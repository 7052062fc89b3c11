"""A directory of saved progress. docs/stored-formats.md describes its files."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.batch.fingerprint import compute_digest, compute_inputs_digest, compute_model_digest
from gpupca.batch.storage import wrap_write_errors
from gpupca.errors import InputError
from gpupca.loading import load
from gpupca.model import Model
from gpupca.sources.files import FileSource
from gpupca.util.archive import read_archive, write_archive

SAVE_INTERVAL = 30.0  # seconds between saves within one shard


class Checkpoint:
    """Named records, each with a key: a digest of the inputs and of whatever else decides that record."""

    def __init__(self, directory: Path, inputs_digest: str, notify: Callable[[str], None]) -> None:
        self.directory, self._inputs_digest, self._notify = directory, inputs_digest, notify
        self._save_time, self._has_reported_change = time.monotonic(), False

    def compute_key(self, *settings: Any) -> str:
        return compute_digest(self._inputs_digest, *settings)

    def get_record_path(self, name: str) -> Path:
        return self.directory / f"checkpoint.{name}.npz"

    def load_record[T](self, name: str, key: str, parse: Callable[[dict[str, np.ndarray]], T]) -> T | None:
        """`parse` of the record's members, or None if there is no record with this `key`."""
        if not (path := self.get_record_path(name)).exists():
            return None
        with (
            self.wrap_read_errors(),
            path.open("rb") as file,
            read_archive(file, path, "checkpoint") as members,
        ):
            if str(members["key"]) == key:
                return parse(members)
            subject = "options" if str(members["inputs"]) == self._inputs_digest else "inputs"
        if not self._has_reported_change:
            self._notify(
                f"The {subject} have changed since {self.directory} was saved; redoing what they affect."
            )
        self._has_reported_change = True
        return None

    def save_record(self, name: str, key: str, members: Mapping[str, Any]) -> None:
        with wrap_write_errors(self.directory):
            write_archive(
                self.get_record_path(name),
                "checkpoint",
                {"key": key, "inputs": self._inputs_digest, **members},
            )
        self._save_time = time.monotonic()

    def is_save_due(self) -> bool:
        return time.monotonic() - self._save_time >= SAVE_INTERVAL

    def load_model(self, key: str) -> Model | None:
        expected_digest = self.load_record("fit", key, lambda members: str(members["model"]))
        if expected_digest is None or not self.get_record_path("model").exists():
            return None
        with self.wrap_read_errors():
            model = load(self.get_record_path("model"))
        if not isinstance(model, Model) or compute_model_digest(model) != expected_digest:
            return None  # another job was stopped between its two files
        self.report_resumption("the model is fitted")
        return model

    def save_model(self, key: str, model: Model) -> None:
        with wrap_write_errors(self.directory):
            model.save(self.get_record_path("model"))
        self.save_record("fit", key, {"model": compute_model_digest(model)})

    def report_resumption(self, progress: str) -> None:
        self._notify(f"Resuming from {self.directory}: {progress}.")

    @contextmanager
    def wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError, ValueError, EOFError) as error:
            raise InputError(
                f"Cannot resume from {self.directory}: {str(error).rstrip('.')}. A new directory starts over."
            ) from error


@contextmanager
def open_checkpoint(location: str, source: FileSource, notify: Callable[[str], None]) -> Iterator[Checkpoint]:
    """Creates the directory if necessary, and locks it against other processes."""
    if "://" in location:
        raise InputError(f"The checkpoint {location} is a URL; name a directory on a mounted disk.")
    directory = Path(os.path.expanduser(location))
    if directory.is_file():
        raise InputError(f"The checkpoint {location} is a file; name a directory.")
    with wrap_write_errors(location):
        directory.mkdir(parents=True, exist_ok=True)
        lock_file = (directory / ".checkpoint.lock").open("w")
    with lock_file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another gpupca is using {location}; give each job its own directory."
                ) from None
        for temporary in directory.glob(".*checkpoint.*.partial.npz"):
            temporary.unlink()
        yield Checkpoint(directory, compute_inputs_digest(source), notify)
