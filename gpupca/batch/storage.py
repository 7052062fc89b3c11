"""Write operations on a local path or an fsspec URL."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpupca.errors import GpupcaError, InputError
from gpupca.sources.files.paths import File
from gpupca.util.atomic import replace_atomically
from gpupca.util.watchdog import register_temporary_path


@contextmanager
def wrap_write_errors(target: object) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names `target`, not its temporary file."""
    try:
        yield
    except (GpupcaError, MemoryError):
        raise
    except Exception as error:
        if isinstance(target, File) and target.remote:  # each protocol has exceptions of its own
            hint = "check the URL, the credentials and the connection"
            raise InputError(f"Cannot write {target} ({target.describe_error(error)}); {hint}.") from None
        if not isinstance(error, OSError):
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = "free some space or write elsewhere" if is_full else "check the path and its permissions"
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"Cannot write {target} ({cause}); {hint}.") from error


@contextmanager
def create_file(file: File) -> Iterator[Path]:
    """Yield a local path to write to. If the block succeeds, it is renamed or uploaded to `file`."""
    if not file.remote:
        with replace_atomically(file.address) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        register_temporary_path(directory)
        path = Path(directory, file.name)
        yield path
        file_system, remote_path = file.get_file_system()
        file_system.put_file(str(path), remote_path)
        file.discard_listings()


def create_remote_directory(directory: File) -> None:
    """An object store needs no directory, and `makedirs` there would create a mistyped bucket."""
    file_system, path = directory.get_file_system()
    if not hasattr(file_system, "split_path"):  # the method of S3, GCS and Azure that separates the bucket
        return file_system.makedirs(path, exist_ok=True)
    bucket = file_system.split_path(path)[0]
    try:
        with suppress(PermissionError):  # credentials may be limited to one prefix
            file_system.info(bucket)
    except FileNotFoundError:
        raise InputError(
            f"Cannot write to {directory}: the bucket {bucket!r} does not exist; correct the name or create it."
        ) from None


def move_file(source: File, target: File) -> None:
    """Both are on one file system. An existing `target` is replaced."""
    if target.remote:
        file_system, path = target.get_file_system()
        file_system.invalidate_cache()  # workers may have written `source`
        file_system.mv(source.get_file_system()[1], path)
        file_system.invalidate_cache()
    else:
        os.replace(source.address, target.address)


def remove_file(file: File) -> None:
    """A missing `file` is no error."""
    with suppress(FileNotFoundError):
        if file.remote:
            file_system, path = file.get_file_system()
            file_system.rm_file(path)
        else:
            os.unlink(file.address)


def remove_directory(directory: File) -> None:
    """With its content. A local one is renamed first, so that a worker cannot add a file meanwhile."""
    if directory.remote:
        file_system, path = directory.get_file_system()
        file_system.invalidate_cache()
        return file_system.rm(path, recursive=True)
    os.rename(directory.address, renamed := f"{directory.address}.removed")
    shutil.rmtree(renamed)
