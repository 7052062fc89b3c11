"""Rejection of outputs that would destroy an input or one another."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpupca.errors import InputError
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File


def list_input_files(source: FileSource) -> list[File]:
    return [file for shard in source.shards for file in shard.get_member_files()]


def check_outputs(outputs: Sequence[File], inputs: Iterable[File]) -> None:
    """Raise if an output is an input, is inside one, or is another output."""
    inputs_by_identity = {_get_identity(file): file for file in inputs}
    outputs_by_path: dict[object, File] = {}
    for output in outputs:
        path = _resolve_local_path(output)
        ancestors = [File(str(parent)) for parent in path.parents] if path else []
        for file in (output, *ancestors):
            if original := inputs_by_identity.get(_get_identity(file)):
                relation = "is also" if file is output else "is inside"
                raise InputError(f"The output {output} {relation} the input {original}; write elsewhere.")
        if (other := outputs_by_path.setdefault(path or output.address, output)) is not output:
            raise InputError(f"{other} and {output} are one file; give each output its own name.")


def _resolve_local_path(file: File) -> Path | None:
    if file.remote and not file.address.startswith("file://"):
        return None
    return Path(os.path.realpath(file.address.removeprefix("file://")))


def _get_identity(file: File) -> object:
    """A value that is equal for all names of a file, links included."""
    path = _resolve_local_path(file)
    if path is None:
        file_system, remote_path = file.get_file_system()
        return file_system, remote_path.rstrip("/")
    try:
        status = path.stat()
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path
