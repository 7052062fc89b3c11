"""HDF5 through h5py, which includes `.h5ad`, 10x `.h5` and netCDF-4."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, Shard
from gpupca.sources.files.tree_layouts import open_tree
from gpupca.util.extras import import_extra

_METADATA_CACHE_BYTES = 1 << 18


def open_shard(file: File, options: OpenOptions) -> Shard:
    with file.open() as handle:
        is_classic_netcdf = handle.read(3) == b"CDF"
    if is_classic_netcdf:
        from gpupca.sources.files.netcdf3 import open_root

        return open_tree(file, options, open_root)
    return open_tree(file, options, _open_root)


@functools.cache
def _register_filters() -> None:
    """Zstandard, Blosc, LZ4 and others, if hdf5plugin is installed."""
    with suppress(ImportError):
        import hdf5plugin

        # netCDF4 points this variable at filters that work only with its own copy of the HDF5 library.
        hdf5plugin.register(force="netCDF4" in os.environ.get("HDF5_PLUGIN_PATH", ""))


@contextmanager
def _open_root(file: File) -> Iterator[Any]:
    h5py = import_extra("h5py", "files", "Reading HDF5")
    _register_filters()
    with ExitStack() as stack:
        root = stack.enter_context(
            h5py.File(stack.enter_context(file.open()) if file.remote else file.address, "r")
        )
        # Text passes through the metadata cache, where it takes several times the bytes that the cache counts.
        cache = root.id.get_mdc_config()
        cache.set_initial_size = True
        cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE_BYTES
        root.id.set_mdc_config(cache)
        try:
            yield root
        except OSError as error:
            if "plugin" in str(error) or "filter" in str(error):
                import_extra("hdf5plugin", "files", f"Decompressing {file}")
            raise
