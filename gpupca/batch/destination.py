"""The files that `-o` stands for, and their format."""

from __future__ import annotations

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpupca.batch.content import OutputLayout
from gpupca.batch.writers import WRITER_MODULES, check_writer, get_output_suffix
from gpupca.errors import InputError
from gpupca.sources.base import format_names
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File, make_file
from gpupca.util.sizes import format_bytes


@dataclass(frozen=True)
class Destination:
    files: tuple[File, ...]  # one, or one for each shard
    suffix: str
    directory: File | None = None
    # The labels that subdirectories `key=value` hold. Dataset readers reject a column of the same name.
    partition_keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(self.directory or self.files[0])

    def check_layout(self, layout: OutputLayout) -> list[str]:
        """Raise if the largest file cannot be written. Returns notices of input that it will not hold."""
        shards = layout.source.shards
        largest = max(range(len(shards)), key=lambda index: shards[index].expected_rows)
        return check_writer(
            self.suffix, layout.select_shard(largest) if self.directory else layout, str(self)
        )

    def describe_other_files(self) -> list[str]:
        """A notice of data files in the directory that are not outputs, such as those of an earlier job."""
        if not (self.directory and self.directory.is_directory()):
            return []
        outputs = {file.address for file in self.files}
        names = [child.name for child in self.directory.list_children() if child.address not in outputs]
        others = [name for name in names if get_output_suffix(name) and not name.startswith(".")]
        return (
            [f"{self} also holds {format_names(others)}, which this job does not change."] if others else []
        )

    def check_disk_space(self, layout: OutputLayout) -> None:
        if self.files[0].remote or self.suffix.endswith(".gz"):
            return
        directory = next(parent for parent in Path(self.files[0].address).parents if os.path.exists(parent))
        total, _, free = shutil.disk_usage(directory)
        if total and layout.nbytes > free:  # mounted object stores report no size
            raise InputError(
                f"{self} needs about {format_bytes(layout.nbytes)} for {layout.source.expected_rows:,} rows, "
                f"and its disk has {format_bytes(free)} free; free some space or write elsewhere."
            )


def find_destination(
    output: str, source: FileSource, label_names: Sequence[str], suffix: str | None = None
) -> Destination:
    """An `output` that ends in a slash, has no suffix or is an existing directory gets one file per shard."""
    if output == "-":
        raise InputError("Rows cannot go to standard output; give -o a file such as scores.csv.")
    target = make_file(output)
    if output.endswith(("/", os.sep)) or "." not in target.name or target.is_directory():
        if target.exists() and not target.is_directory():
            raise InputError(
                f"{target} is a file, not a directory; name a directory, or a file with a suffix."
            )
        stems = _get_stems(source)
        partition_keys = tuple(
            key
            for key in source.shards[0].partition_labels
            if all(re.search(rf"(^|[/\\]){re.escape(key)}=.*[/\\]", stem) for stem in stems)
        )
        suffix = suffix or _get_default_suffix(source, bool({*label_names} - {*partition_keys}))
        return Destination(
            tuple(target.join_path(stem + suffix) for stem in stems), suffix, target, partition_keys
        )
    if (actual_suffix := get_output_suffix(target.name)) is None:
        raise InputError(
            f"Cannot tell the format of {target}; end its name in {', '.join(WRITER_MODULES)}, or in / for a "
            "directory."
        )
    if suffix not in (None, actual_suffix):
        raise InputError(f"--format {suffix[1:]} contradicts the name {target}; omit --format.")
    return Destination((target,), actual_suffix)


def _get_default_suffix(source: FileSource, has_labels: bool) -> str:
    """The input's format if it can be written, or else the nearest that keeps the labels."""
    shard = source.shards[0]
    nearest = {"text": ".csv", "xlsx": ".csv", "parquet": ".parquet", "mtx": ".h5ad"}.get(
        shard.file.format or ""
    )
    if shard.is_anndata or (source.density is not None and "barcode" in source.label_names):
        nearest = ".h5ad"
    suffix = get_output_suffix(shard.file.name) or nearest or ".npy"
    return ".parquet" if suffix == ".npy" and has_labels else suffix


def _get_stems(source: FileSource) -> list[str]:
    """Each shard's path below their common directory, without its suffix or a URL's query."""
    files = [shard.file for shard in source.shards]
    paths = [file.path.split("://")[-1].split("?")[0] if file.remote else file.address for file in files]
    paths = [path.lstrip("/") for path in paths]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    stems = [
        re.sub(r"\.[A-Za-z][A-Za-z0-9]*(\.gz)?$", "", path[len(common) :].strip("/\\"), flags=re.IGNORECASE)
        for path in paths
    ]
    stem, count = Counter(stems).most_common(1)[0]
    if count > 1:
        duplicates = [str(file) for file, each in zip(files, stems, strict=True) if each == stem]
        raise InputError(
            f"The outputs of {format_names(duplicates)} would have one name; rename one, or write a single file."
        )
    return stems
