"""Replacement of several outputs as one set, on a disk or an object store.

All old outputs are renamed to backups before the first new one appears, so the two sets are never mixed. While
that goes on, a visible marker file lists the outputs. A failure rolls back from the marker's entries, and so does
the next job that writes one of them after a kill.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpupca.batch.storage import create_file, move_file, remove_file, wrap_write_errors
from gpupca.errors import InputError
from gpupca.sources.files.paths import File
from gpupca.util.atomic import make_hidden_name
from gpupca.util.urls import redact_secrets

_MARKER_NAME = re.compile(r"gpupca-incomplete-[0-9a-f]{8}\.json")


class _Entry(NamedTuple):
    target: File
    token: str  # in the names of its temporary file and its backup
    existed: bool  # before the transaction
    new_size: int  # identifies the new file, so that a rollback keeps one that the user has put there since

    @property
    def backup(self) -> File:
        return get_hidden_sibling(self.target, self.token, "previous")


class _Transaction(NamedTuple):
    entries: list[_Entry]
    markers: list[File]  # identical copies


def get_hidden_sibling(file: File, token: str, kind: str = "partial") -> File:
    return file.get_parent().join_path(make_hidden_name(file.name, token, kind))


def commit_outputs(outputs: Sequence[tuple[File, str, File]], directories: Iterable[File]) -> None:
    """`outputs` are (target, token, temporary file). Each of `directories` holds a marker meanwhile."""
    if len(outputs) == 1:
        return _move_outputs(outputs)
    entries = [_Entry(target, token, target.exists(), new.get_size()) for target, token, new in outputs]
    markers = [directory.join_path(f"gpupca-incomplete-{entries[0].token}.json") for directory in directories]
    try:
        _write_markers(_Transaction(entries, markers))
        for entry in reversed(entries):  # the model is the first to go and the last to appear
            if entry.existed:
                with wrap_write_errors(entry.target):
                    move_file(entry.target, entry.backup)
        _move_outputs(outputs)
    except BaseException:
        _roll_back(_Transaction(entries, markers))
        raise
    _remove_files([*markers, *(entry.backup for entry in entries if entry.existed)])


def restore_outputs(targets: Sequence[File], directories: Iterable[File]) -> Iterator[File]:
    """Roll back each killed transaction that includes one of `targets`, and yield the directory of its marker."""
    addresses = {target.address for target in targets}
    for directory in directories:
        for transaction in _find_transactions(directory, targets):
            if any(entry.target.address in addresses for entry in transaction.entries):
                _roll_back(transaction)
                yield directory


def check_inputs_complete(inputs: Iterable[File]) -> None:
    """Raise if a local file, directory or glob among `inputs` covers an output of a killed transaction."""
    paths = [Path(os.path.realpath(file.address)) for file in inputs if not file.remote]
    for directory in {path if path.is_dir() else path.parent for path in paths}:
        for entries, markers in _find_transactions(File(str(directory)), ()):
            targets = [Path(entry.target.address) for entry in entries]
            if any(each.is_relative_to(path) or each.match(str(path)) for each in targets for path in paths):
                raise InputError(
                    f"The files listed in {directory / markers[0].name} are incomplete, because the job that "
                    "was replacing them was killed; run that job again."
                )


def _move_outputs(outputs: Sequence[tuple[File, str, File]]) -> None:
    for target, _, temporary in outputs:
        with wrap_write_errors(target):
            move_file(temporary, target)


def _remove_files(files: Iterable[File]) -> None:
    for file in files:
        with wrap_write_errors(file):
            remove_file(file)


def _write_markers(transaction: _Transaction) -> None:
    content = {
        "message": "These outputs are incomplete. Run the gpupca job that writes them again.",
        "outputs": [[redact_secrets(entry.target.address), *entry[1:]] for entry in transaction.entries],
        "directories": [redact_secrets(marker.get_parent().address) for marker in transaction.markers],
    }
    for marker in transaction.markers:
        with wrap_write_errors(marker), create_file(marker) as path:
            path.write_text(json.dumps(content), "utf-8")


def _find_transactions(directory: File, targets: Sequence[File]) -> Iterator[_Transaction]:
    """From the markers in `directory`. They hold no credentials, so the URLs of `targets` supply those."""
    markers = []
    with wrap_write_errors(directory), suppress(OSError):  # missing, or writable but not readable
        directory.discard_listings()
        markers = [child for child in directory.list_children() if _MARKER_NAME.fullmatch(child.name)]
    for marker in markers:
        files = [directory, *targets, *(target.get_parent() for target in targets)]
        known = {redact_secrets(file.address): file for file in files}
        try:
            with marker.open() as handle:
                content = json.load(handle)
            entries = [_Entry(known.get(name) or File(name), *rest) for name, *rest in content["outputs"]]
            parents = [known.get(name) or File(name) for name in content["directories"]]
        except FileNotFoundError:  # a concurrent job has finished its transaction
            continue
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{marker} is damaged; check the outputs beside it, and delete it.") from error
        yield _Transaction(entries, [parent.join_path(marker.name) for parent in parents])


def _roll_back(transaction: _Transaction) -> None:
    """Idempotent. The markers stay if a file cannot be restored."""
    entries, markers = transaction
    for entry in reversed(entries):
        with wrap_write_errors(entry.target):
            may_be_new = not entry.existed or entry.backup.exists()
            if may_be_new and entry.target.exists() and entry.target.get_size() == entry.new_size:
                remove_file(entry.target)
    for entry in entries:
        with wrap_write_errors(entry.target):
            if entry.backup.exists() and not entry.target.exists():
                move_file(entry.backup, entry.target)
            remove_file(entry.backup)
            remove_file(get_hidden_sibling(entry.target, entry.token))
    _remove_files(markers)
