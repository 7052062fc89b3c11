"""Versioned `.npz` files that plain NumPy opens, with no pickle."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from gpupca.errors import InputError
from gpupca.util.atomic import replace_atomically

# The newest version of each kind of file that this release reads; docs/stored-formats.md describes them.
VERSIONS = {"model": 2, "statistics": 2, "checkpoint": 1}
_READ_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    TypeError,
    MemoryError,
    RuntimeError,
)


def write_archive(
    path: str | os.PathLike[str], kind: str, members: Mapping[str, Any], version: int = 1
) -> None:
    """Write `members` atomically, leaving out those that are None."""
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in members.items() if value is not None}
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, kind=kind, format_version=version, allow_pickle=False, **arrays)


@contextmanager
def read_archive(file: BinaryIO, name: object, *kinds: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield the members. A missing or malformed member met inside the block is reported as damage."""
    expected = " or ".join(kinds)
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if "kind" not in archive and "format_version" not in archive:
                raise InputError(
                    f"{name} is not a gpupca {expected} file. If it holds data, save the matrix as .npy, or a "
                    "sparse one as .mtx."
                )
            kind, version = str(archive["kind"])[:40], int(archive["format_version"])
            if kind not in kinds:
                raise InputError(f"{name} is a {kind} file; a {expected} file is needed here.")
            if version > VERSIONS[kind]:
                raise InputError(
                    f"{name} has {kind} format {version}, and this gpupca reads up to {VERSIONS[kind]}; "
                    "upgrade gpupca."
                )
            members = dict(archive)
        yield members
    except InputError:
        raise
    except (*_READ_ERRORS, OSError, AttributeError, SyntaxError, tokenize.TokenError) as error:
        raise InputError(
            f"{name} is damaged or is not a gpupca {expected} file ({str(error)[:200]}); check the path, or "
            "save it again."
        ) from error


def read_numbers(members: Mapping[str, np.ndarray], name: str, *shape: int) -> np.ndarray:
    """The finite float64 member `name`, which must have `shape`."""
    array = members[name].astype(np.float64, casting="safe", copy=False)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{name} must hold finite numbers of shape {shape}")
    return array


def read_strings(members: Mapping[str, np.ndarray], name: str, length: int) -> tuple[str, ...] | None:
    """The optional member `name`, which must hold `length` strings."""
    if name not in members:
        return None
    if members[name].shape != (length,):
        raise ValueError(f"{name} must hold {length} strings")
    return tuple(map(str, members[name]))
