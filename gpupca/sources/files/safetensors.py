"""safetensors: a JSON header and uncompressed tensors. The format's own library cannot read part of a URL."""

from __future__ import annotations

import json
import math
from typing import Any

import ml_dtypes
import numpy as np

from gpupca.errors import InputError
from gpupca.sources.files.matrix import select_array
from gpupca.sources.files.paths import File
from gpupca.sources.files.raw import ByteReader, RawShard, open_bytes
from gpupca.sources.files.shard import OpenOptions, Shard

_MAX_HEADER_BYTES = 100_000_000  # as the format specifies
_DTYPES = {"BOOL": "?"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind in "FIU"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}


def open_shard(file: File, options: OpenOptions) -> Shard:
    with file.open() as handle:
        header_bytes = int.from_bytes(handle.read(8), "little")
        if header_bytes > min(_MAX_HEADER_BYTES, size := file.get_size()):
            raise ValueError(f"it claims a header of {header_bytes:,} bytes")
        tensors = json.loads(handle.read(header_bytes))
    tensors.pop("__metadata__", None)
    data_offset, end = 8 + header_bytes, 0
    for start, stop in sorted(tensor["data_offsets"] for tensor in tensors.values()):
        if start != end or stop < start:
            raise ValueError(f"its tensors overlap or leave a gap at offset {start}")
        end = stop
    if data_offset + end != size:
        raise ValueError(f"its header declares {data_offset + end:,} bytes, and it has {size:,}")
    shapes = {name: tensor["shape"] for name, tensor in tensors.items()}
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    others = {name: shape for name, shape in shapes.items() if name not in matrices}
    key = select_array(file, "tensor of 2 or more axes", matrices, others, options)
    return SafetensorsShard(file, tensors, key, data_offset, options)


def _locate_tensor(file: File, tensor: dict[str, Any], data_offset: int) -> tuple[int, np.dtype]:
    """The offset of `tensor` in the file, and its dtype."""
    code, (start, stop) = tensor["dtype"], tensor["data_offsets"]
    if code == "BF16":
        dtype = np.dtype(ml_dtypes.bfloat16)
    elif code in _DTYPES:
        dtype = np.dtype(_DTYPES[code])
    else:
        raise InputError(
            f"{file} holds dtype {code!s:.20}, which gpupca does not read; convert it to float16."
        )
    if not all(isinstance(length, int) for length in tensor["shape"]):
        raise ValueError(f"{tensor['shape']} is not a shape")
    if math.prod(tensor["shape"]) * dtype.itemsize != stop - start:
        raise ValueError(f"a {code} tensor of shape {tensor['shape']} has {stop - start:,} bytes")
    return data_offset + start, dtype


class SafetensorsShard(RawShard):
    def __init__(
        self, file: File, tensors: dict[str, Any], key: str, data_offset: int, options: OpenOptions
    ) -> None:
        self.array_name = key
        offset, dtype = _locate_tensor(file, tensors[key], data_offset)
        super().__init__(file, offset, tensors[key]["shape"], dtype, options)
        self._label_tensors = {  # those with one value per sample, such as ids
            name: _locate_tensor(file, tensor, data_offset)
            for name, tensor in sorted(tensors.items())
            if tuple(tensor["shape"]) == (self.sample_shape or (self.n_rows,)) and tensor["dtype"] in _DTYPES
        }
        with open_bytes(file) as reader:
            self.extra_label_types = {
                name: array.type for name, array in self._read_labels(reader, 0, 0).items()
            }

    def _read_labels(self, reader: ByteReader, start: int, stop: int) -> dict[str, Any]:
        if not self._label_tensors:
            return {}
        from gpupca.sources.files.arrow import from_numpy

        return {
            name: from_numpy(reader.read_array(offset + start * dtype.itemsize, stop - start, dtype))
            for name, (offset, dtype) in self._label_tensors.items()
        }
