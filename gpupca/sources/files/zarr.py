"""Zarr stores: an array, a group of arrays, or AnnData."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, Shard
from gpupca.sources.files.tree_layouts import open_tree
from gpupca.util.extras import import_extra


def open_shard(file: File, options: OpenOptions) -> Shard:
    return open_tree(file, options, _open_root)


def _open_root(file: File) -> AbstractContextManager[Any]:
    return nullcontext(import_extra("zarr", "files", "Reading Zarr").open(file.address, mode="r"))
