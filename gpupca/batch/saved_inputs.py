"""Saved models and statistics as the inputs of a job."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from gpupca.errors import InputError
from gpupca.loading import load
from gpupca.model import Model
from gpupca.sources.files.paths import File, make_file
from gpupca.sources.files.shard import wrap_read_errors
from gpupca.stats.statistics import Statistics


def find_archives(paths: Sequence[str]) -> list[File]:
    """The `.npz` files that the paths, globs, directories or URLs stand for; none if they stand for data."""
    groups = [_expand_archives(make_file(path)) for path in paths]
    if any(groups) and not all(groups):
        data = paths[groups.index([])]
        raise InputError(
            f"{data} is not saved statistics like the other inputs; run gpupca accumulate on it."
        )
    files = [file for group in groups for file in group]
    if len({file.address if file.remote else os.path.realpath(file.address) for file in files}) < len(files):
        raise InputError("A statistics file is named twice, so its rows would count twice; name it once.")
    return files


def _expand_archives(file: File) -> list[File]:
    try:
        if file.is_directory():
            entries = [child for child in file.list_children() if not child.name.startswith(".")]
        else:
            entries = [file] if file.exists() else file.expand_glob() or [file]
    except Exception:  # each protocol has its own; reading the file reports the cause
        entries = [file]
    return entries if all(entry.name.lower().endswith(".npz") for entry in entries) else []


def load_archive(file: File) -> Model | Statistics:
    with wrap_read_errors(file):
        return load(file.address if file.remote else file.path)


def load_model(file: File) -> Model:
    model = load_archive(file)
    if not isinstance(model, Model):
        raise InputError(f"{file} holds statistics, not a model; run gpupca fit on it first.")
    return model


def merge_statistics(files: Sequence[File]) -> Statistics:
    """In the order given, with two in memory at a time."""

    def load_statistics(file: File) -> Statistics:
        statistics = load_archive(file)
        if not isinstance(statistics, Statistics):
            raise InputError(
                f"{file} holds a model, not statistics; give data or gpupca accumulate's output."
            )
        return statistics

    def merge_file(total: Statistics, file: File) -> Statistics:
        statistics = load_statistics(file)
        try:
            return total.merge(statistics)
        except InputError as error:
            raise InputError(f"{file} cannot be merged with {files[0]}. {error}") from error

    return functools.reduce(merge_file, files[1:], load_statistics(files[0]))
