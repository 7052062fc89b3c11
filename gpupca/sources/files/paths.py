"""A file or directory, on a local disk or at an fsspec URL."""

from __future__ import annotations

import functools
import glob
import gzip
import os
import posixpath
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, BinaryIO

from gpupca.errors import InputError
from gpupca.util.extras import import_extra
from gpupca.util.urls import redact_secrets

_TEXT_SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".txt", ".dat", ".data"),
    *(".raw", ".traw", ".eigenvec", ".gct", ".counts", ".bed", ".bedgraph", ".vec", ".emb"),
)
SUFFIXES = {  # by the module that reads the format
    "npy": (".npy",),
    "parquet": (".parquet", ".pq", ".parq"),
    "ipc": (".arrow", ".arrows", ".feather", ".ipc"),
    "safetensors": (".safetensors",),
    "fvecs": (".fvecs", ".bvecs"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".h5ad", ".nc", ".nc4"),
    "zarr": (".zarr",),
    "mtx": (".mtx", ".mtx.gz"),
    "xlsx": (".xlsx", ".xlsm"),
    "text": tuple(suffix + gz for suffix in _TEXT_SUFFIXES for gz in ("", ".gz")),
}
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_REMOTE_BLOCK_BYTES = 4 << 20  # read ahead; s3fs would download 50 MB to read a header
# The names that fsspec's file systems give to the time or version of a file. Checkpoint keys hash the values.
_FINGERPRINT_FIELDS = ("mtime", "created", "ETag", "etag", "LastModified", "last_modified", "generation")


class File:
    """`path` is for display: as the user wrote it, without credentials. `address` is absolute and complete."""

    def __init__(self, path: str, address: str | None = None) -> None:
        self.path, self.remote = redact_secrets(path), "://" in path
        self.address = address or (path if self.remote else os.path.abspath(path))
        self._is_http = self.address.lower().startswith(("http://", "https://"))
        self.name = PurePath(self._split_query()[0]).name
        self._download_path: str | None = None

    def __str__(self) -> str:
        return self.path

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_download_path": None}

    def _split_query(self) -> tuple[str, str]:
        """The address without its query string, and that string with its `?`."""
        base = self.address.partition("?")[0] if self._is_http else self.address
        return base, self.address[len(base) :]

    def get_file_system(self) -> tuple[Any, str]:
        """The fsspec file system, and the path within it."""
        fsspec = import_extra("fsspec", "files", "Opening a URL")
        # A signature covers the exact spelling of its URL, which must not be escaped again.
        is_escaped = self._split_query()[1] and re.fullmatch(r"[!-~]+", self.address)
        try:
            return fsspec.url_to_fs(self.address, **({"encoded": True} if is_escaped else {}))
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {self}: {self.describe_error(error)}.") from None

    def _call_file_system(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        file_system, path = self.get_file_system()
        return getattr(file_system, method)(path, *arguments, **keywords)

    def describe_error(self, error: BaseException) -> str:
        """The message of a library's exception, shortened and without credentials."""
        if isinstance(error, FileNotFoundError) and self.remote:
            error = error.__cause__ or error  # fsspec reports every failed HTTP request as a missing file
        return redact_secrets(str(error), self.address)[:300].strip() or type(error).__name__

    @functools.cached_property
    def format(self) -> str | None:
        if self.is_directory():
            names = [child.name for child in self.list_children()]
            if any(marker in names for marker in _ZARR_MARKERS):
                return "zarr"
            return "mtx" if [get_format(name) for name in names].count("mtx") == 1 else None
        return get_format(self.name)

    def exists(self) -> bool:
        return self._call_file_system("exists") if self.remote else os.path.exists(self.address)

    def is_directory(self) -> bool:
        if self._is_http and not (self.exists() and self.get_remote_info().get("mimetype") == "text/html"):
            return False  # fsspec would download the file, to search it for links
        return self._call_file_system("isdir") if self.remote else os.path.isdir(self.address)

    def join_path(self, name: str) -> File:
        if not self.remote:
            return File(os.path.join(self.path, name), os.path.join(self.address, name))
        base, query = self._split_query()
        return File(posixpath.join(base, name) + query)

    def get_parent(self) -> File:
        if not self.remote:
            return File(os.path.dirname(self.path), os.path.dirname(self.address))
        base, query = self._split_query()
        return File(posixpath.dirname(base) + query)

    def list_children(self) -> list[File]:
        """In natural order."""
        if self.remote:
            file_system, path = self.get_file_system()
            entries = file_system.ls(path, detail=False)  # an object store may list the prefix itself
            names = [PurePath(entry).name for entry in entries if entry.rstrip("/") != path.rstrip("/")]
        else:
            names = os.listdir(self.address)
        return [self.join_path(name) for name in sorted(names, key=_get_natural_key)]

    def expand_glob(self) -> list[File]:
        """The files that match this path as a pattern, in natural order."""
        if self.remote:
            file_system, pattern = self.get_file_system()
            origin = self.address.removesuffix(pattern)  # with the host and user, where paths omit them
            has_host = origin != self.address and re.search(r"://.", origin)
            matches = [
                origin + path if has_host else file_system.unstrip_protocol(path)
                for path in file_system.glob(pattern)
            ]
        else:
            # `**` follows links, so a link to a parent directory repeats each match under ever longer paths.
            by_entry = {
                (os.path.realpath(os.path.dirname(path)), os.path.basename(path)): path
                for path in sorted(glob.glob(self.path, recursive=True), key=len, reverse=True)
            }
            matches = list(by_entry.values())
        return [File(path) for path in sorted(matches, key=_get_natural_key)]

    def discard_listings(self) -> None:
        """fsspec caches directory listings for the life of the process."""
        if self.remote:
            self.get_file_system()[0].invalidate_cache()

    def get_remote_info(self) -> dict[str, Any]:
        return self._call_file_system("info")

    def get_size(self) -> int:
        size = self._call_file_system("size") if self.remote and not self._download_path else None
        return os.path.getsize(self.fetch_local_path()) if size is None else size

    def compute_fingerprint(self) -> list[Any]:
        """JSON-ready values that change when the content may have. Checkpoint keys hash them."""
        return self._describe_content(_get_fingerprint_fields)

    def compute_version(self) -> list[Any]:
        """A fingerprint that is also the same whether an object store reports it by listing or by HEAD."""
        return self._describe_content(_get_version_fields)

    def _describe_content(self, get_fields: Callable[[dict[str, Any]], list[Any]]) -> list[Any]:
        """For a directory: its number of files, and a digest."""
        if not self.is_directory():
            return get_fields(self.get_remote_info()) if self.remote else _get_local_fields(self.address)
        if self.remote:
            members = {
                path: get_fields(info) for path, info in self._call_file_system("find", detail=True).items()
            }
        else:
            walk = os.walk(self.address, followlinks=True)
            paths = (os.path.join(directory, name) for directory, _, names in walk for name in names)
            members = {path.removeprefix(self.address): _get_local_fields(path) for path in paths}
        import hashlib  # loads OpenSSL

        return [len(members), hashlib.sha256(repr(sorted(members.items())).encode()).hexdigest()]

    def open(self) -> BinaryIO:
        """A seekable binary file."""
        if self.remote and not self._download_path and (not self._is_http or self._supports_ranges):
            return self._call_file_system("open", "rb", block_size=_REMOTE_BLOCK_BYTES)
        return open(self.fetch_local_path(), "rb")

    @functools.cached_property
    def _supports_ranges(self) -> bool:
        with self._call_file_system("open", "rb", cache_type="none") as handle:
            try:
                handle.seek(1)
                handle.read(1)
            except ValueError:
                return False
        return True

    def fetch_local_path(self) -> str:
        """A URL is downloaded once, to a temporary file that lasts as long as this object."""
        if self.remote and not self._download_path:
            import tempfile

            descriptor, path = tempfile.mkstemp(prefix="gpupca-")
            os.close(descriptor)
            weakref.finalize(self, os.unlink, path)
            self._call_file_system("get_file", path)
            self._download_path = path
        return self._download_path or self.address

    @property
    def compressed(self) -> bool:
        return self.name.lower().endswith(".gz")

    @contextmanager
    def open_decompressed(self) -> Iterator[Any]:
        with self.open() as handle:
            yield gzip.GzipFile(fileobj=handle) if self.compressed else handle


def make_file(path: str) -> File:
    """A path or URL as the user wrote it, with `~` expanded."""
    return File(os.path.expanduser(path))


def get_format(name: str) -> str | None:
    return next((format for format, suffixes in SUFFIXES.items() if name.lower().endswith(suffixes)), None)


def _get_local_fields(path: str) -> list[Any]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


def _get_fingerprint_fields(info: dict[str, Any]) -> list[Any]:
    return [info["size"], *(str(info[field]) for field in _FINGERPRINT_FIELDS if field in info)]


def _get_version_fields(info: dict[str, Any]) -> list[Any]:
    """Times are used only without an ETag, since a listing may give them more precisely than HEAD."""
    etag = info.get("ETag") or info.get("etag")
    return (
        [info["size"], etag.strip('"')]
        if etag
        else [*_get_fingerprint_fields(info), info.get("Last-Modified")]
    )


def _get_natural_key(path: str) -> tuple[list[Any], str]:
    """Sorts part2 before part10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.lower()))], path
