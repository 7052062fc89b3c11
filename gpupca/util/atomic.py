"""Atomic replacement of one file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpupca.errors import InputError
from gpupca.util.urls import redact_secrets
from gpupca.util.watchdog import register_temporary_path


def resolve_output_path(target: str | os.PathLike[str]) -> Path:
    """The file that writing to `target` replaces, with symbolic links followed."""
    if "://" in (name := os.fspath(target)):
        raise InputError(
            f"Cannot write {redact_secrets(name, name)}: it is a URL; save to a local path and upload that."
        )
    path = Path(os.path.realpath(target))
    if any(map(os.path.islink, (path, *path.parents))):  # realpath leaves only a loop unresolved
        raise InputError(f"Cannot write {target}: its symbolic links form a loop; remove the link.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {target}: its directory does not exist; create it first.")
    if os.path.exists(path) and not path.is_file():
        raise InputError(f"Cannot write {target}: it is a directory or a device; name a file.")
    return path


def make_hidden_name(name: str, token: str, kind: str) -> str:
    """A name for a sibling of the file `name`. It keeps the suffix, and stays within 255 bytes."""
    stem, suffix = os.path.splitext(name)
    return f".{stem[:48]}.{token}.{kind}{suffix}"


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def prepare_replacement(temporary: Path, target: Path) -> None:
    """Flush `temporary` to the disk, and give it the permissions of `target`."""
    sync_file(temporary)
    if target.exists():
        temporary.chmod(target.stat().st_mode)


@contextmanager
def replace_atomically(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path beside `target` to write to. It replaces `target` only if the block succeeds."""
    path = resolve_output_path(target)
    temporary = path.with_name(make_hidden_name(path.name, os.urandom(4).hex(), "partial"))
    register_temporary_path(temporary)
    try:
        yield temporary
        prepare_replacement(temporary, path)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
