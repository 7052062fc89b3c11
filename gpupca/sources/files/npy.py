"""NumPy's `.npy`. Only the header is parsed, so nothing is ever unpickled."""

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.files.paths import File
from gpupca.sources.files.raw import RawShard
from gpupca.sources.files.shard import OpenOptions, Shard, reject_key


def open_shard(file: File, options: OpenOptions) -> Shard:
    reject_key(file, options)
    npy = np.lib.format
    with file.open() as handle:
        is_version_1 = npy.read_magic(handle) == (1, 0)
        shape, fortran, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
            handle
        )
        shard = RawShard(file, handle.tell(), shape, dtype, options, fortran)
        handle.seek(shard.end_offset)
        remainder = handle.read(len(npy.MAGIC_PREFIX))
    if remainder == npy.MAGIC_PREFIX:
        raise InputError(f"{file} holds several arrays, one after another; save each in a file of its own.")
    if (extra_bytes := file.get_size() - shard.end_offset) >= shape[-1] * dtype.itemsize > 0:
        raise InputError(
            f"{file} has {extra_bytes:,} bytes after the array of shape {shape} that its "
            "header declares, as if rows had been appended; save the whole array again with numpy.save."
        )
    return shard
