"""The data files that paths, globs and directories stand for."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from gpupca.errors import InputError
from gpupca.sources.base import format_names
from gpupca.sources.files.paths import SUFFIXES, File, get_format, make_file
from gpupca.sources.files.shard import wrap_read_errors

# Hidden files, the markers of Spark and Hadoop (but not `_key=value`), Excel's lock files, and documentation.
_NOT_DATA = re.compile(r"\.|_(?!.*=)|~\$|(readme|licen[cs]e)(\.|$)", re.IGNORECASE)
_MATRIX_NAMES_FILE = re.compile(r"(barcodes|features|genes)\.tsv(\.gz)?$", re.IGNORECASE)
_KNOWN_SUFFIXES = (
    ", ".join(suffixes[0] for suffixes in SUFFIXES.values()) + ", .tsv, .txt, .csv.gz, .h5ad or .nc"
)


def find_files(paths: Sequence[str | os.PathLike[str]]) -> tuple[list[File], list[str]]:
    """Each data file once, in order, and notes on what was skipped."""
    search, files = _FileSearch(), list[File]()
    inputs = [make_file(os.fspath(path)) for path in paths]
    for file in inputs:
        with wrap_read_errors(file):
            file.discard_listings()
    for file in inputs:
        with wrap_read_errors(file):
            if len(paths) > 1 and _NOT_DATA.match(file.name) and not file.is_directory() and not file.format:
                continue  # a marker among the paths that a shell expanded
            files += search.expand_path(file)
    if not files:
        raise InputError("No input files were given; name at least one.")
    files, duplicates = _remove_duplicates(files)
    skipped = {
        "not a known format": search.unknown_names,
        "already among the inputs": search.cycles + duplicates,
    }
    return files, [f"Skipped {format_names(names)}: {reason}." for reason, names in skipped.items() if names]


class _FileSearch:
    def __init__(self) -> None:
        self.unknown_names: list[str] = []
        self.cycles: list[str] = []  # links to directories that are searched under another name
        self._link_counts: dict[Hashable, int] = {}  # of the path by which each directory was searched

    def expand_path(self, file: File) -> list[File]:
        self._link_counts.clear()
        if not file.exists():
            entries = file.expand_glob()
            if not entries and file.remote and not glob.has_magic(file.name):
                file.get_remote_info()  # raises the cause, such as an expired signature
            if not entries:
                raise InputError(f"No file matches {file}; check the path.")
        elif file.format:
            return [file]
        elif file.is_directory():
            entries = self._list_directory(file)
        elif file.name.lower().endswith(".npz"):
            raise InputError(
                f"{file} is an .npz archive, which is not read as data; save a matrix as .npy, or a sparse one "
                "as .mtx. Saved statistics go to gpupca fit, and a model comes first in gpupca transform."
            )
        else:
            raise InputError(f"Cannot tell the format of {file}; its name should end in {_KNOWN_SUFFIXES}.")
        # A recursive glob matches both a directory and the files in it.
        files = list({entry.address: entry for entry in self._iter_data_files(entries)}.values())
        if not files:
            raise InputError(f"{file} holds no data files; their names should end in {_KNOWN_SUFFIXES}.")
        examples = {entry.format: entry.name for entry in files}
        if len(examples) > 1:
            raise InputError(
                f"{file} holds files of several formats, such as {format_names(list(examples.values()))}; "
                "choose one format with a pattern such as 'data/*.npy', or name the files."
            )
        return files

    def _iter_data_files(self, entries: list[File]) -> Iterator[File]:
        entries = [entry for entry in entries if not _NOT_DATA.match(entry.name)]
        has_matrix = any(get_format(entry.name) == "mtx" for entry in entries)
        for entry in entries:
            if has_matrix and _MATRIX_NAMES_FILE.search(entry.name):
                continue
            if entry.format:
                yield entry
            elif not entry.is_directory():
                self.unknown_names.append(entry.name)
            elif self._is_cycle(entry):
                self.cycles.append(entry.path)
            else:
                yield from self._iter_data_files(self._list_directory(entry))

    def _is_cycle(self, directory: File) -> bool:
        """Whether `directory` is a link to one that contains it, or to one that was searched by a better path."""
        path = _get_local_path(directory)
        if path is None or not (link_count := _count_links(directory)):
            return False
        is_ancestor = path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
        return is_ancestor or self._link_counts.get(_get_identity(directory), link_count + 1) < link_count

    def _list_directory(self, directory: File) -> list[File]:
        self._link_counts[_get_identity(directory)] = _count_links(directory)
        children = {child.name: child for child in directory.list_children()}
        if "_delta_log" in children:
            raise InputError(
                f"{directory} is a Delta table, whose files may include deleted rows; export it as Parquet, "
                "or name its files with a pattern such as '*.parquet'."
            )
        # Hugging Face's `save_to_disk` lists its splits and files. Other files there are caches of the same rows.
        if "dataset_dict.json" in children:
            splits = _read_json(children["dataset_dict.json"])["splits"]
            if len(splits) > 1:
                raise InputError(
                    f"{directory} holds the splits {format_names(splits)}; name the directory of each one to "
                    f"read, such as {directory.join_path(splits[0])}."
                )
            return [directory.join_path(split) for split in splits]
        if "state.json" in children and "dataset_info.json" in children:
            members = _read_json(children["state.json"])["_data_files"]
            return [directory.join_path(member["filename"]) for member in members]
        return list(children.values())


def _read_json(file: File) -> dict:
    with file.open() as handle:
        return json.load(handle)


def _remove_duplicates(files: list[File]) -> tuple[list[File], list[str]]:
    """Of several paths to one file, keep the first of those with the fewest symbolic links."""
    indices: dict[Hashable, list[int]] = {}
    for index, file in enumerate(files):
        indices.setdefault(_get_identity(file), []).append(index)
    kept = {
        same[0] if len(same) == 1 else min(same, key=lambda index: _count_links(files[index]))
        for same in indices.values()
    }
    return [files[i] for i in sorted(kept)], [file.path for i, file in enumerate(files) if i not in kept]


def _get_local_path(file: File) -> Path | None:
    return None if "://" in (address := file.address.removeprefix("file://")) else Path(address)


def _count_links(file: File) -> int:
    path = _get_local_path(file)
    return 0 if path is None else sum(part.is_symlink() for part in (path, *path.parents))


def _get_identity(file: File) -> Hashable:
    """A value that is the same for every path to a file."""
    path = _get_local_path(file)
    if path is None:
        return file.address.rstrip("/")
    status = path.stat() if path.exists() else None
    return (status.st_dev, status.st_ino) if status and status.st_ino else os.path.realpath(path)
