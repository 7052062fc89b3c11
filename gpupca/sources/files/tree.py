"""An array or sparse matrix in a tree of groups, as HDF5, netCDF and Zarr have. Nodes follow h5py's interface."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.conversion import get_packing
from gpupca.sources.files.matrix import MatrixShard, RowReader
from gpupca.sources.files.paths import File
from gpupca.sources.files.shard import OpenOptions, ReadContext, check_memory_budget
from gpupca.sources.files.tree_columns import Column, is_array

# Opens a file's root. It is a module-level function, so that a shard that holds it can be pickled.
type RootOpener = Callable[[File], contextlib.AbstractContextManager[Any]]

_MIN_CHECKED_BYTES = 10**10
_MAX_COMPRESSION_RATIO = 100_000  # Zstandard compresses zeros about 30,000-fold


class TreeShard(MatrixShard):
    def __init__(
        self, file: File, opener: RootOpener, root: Any, path: str, options: OpenOptions, transposed: bool
    ) -> None:
        self._opener, self.array_name, self._columns = opener, path or None, dict[str, Column]()
        node = self._get_node(root)
        shape, dtype = get_shape(node), (node if is_array(node) else node["data"]).dtype
        super().__init__(file, shape, dtype, transposed, options.get_feature_axis_count(shape))
        if not is_array(node):
            self.mark_sparse(node["data"].shape[0], options.budget)
            self._is_compressed_by_sample = (get_sparse_format(node) == "csr") != transposed
            self.expensive_to_parse = not self._is_compressed_by_sample
            return
        _check_stored_size(file, node)
        chunk_bytes = math.prod(node.chunks or (0,)) * self.dtype.itemsize  # it is decompressed whole
        check_memory_budget(
            f"A stored chunk of {file}", 2 * chunk_bytes, options.budget, "save it in smaller chunks"
        )
        if packing := get_packing(node):
            self.packing, self.dtype = packing, packing.dtype
        check_memory_budget(
            f"One sample of {file}", self.width * self.dtype.itemsize, options.budget, "check its shape"
        )

    def open_root(self) -> contextlib.AbstractContextManager[Any]:
        return self._opener(self.file)

    def _get_node(self, root: Any) -> Any:
        return root[self.array_name] if self.array_name else root

    def set_labels(self, root: Any, columns: Mapping[str, Column]) -> TreeShard:
        self._columns = dict(columns)
        self.extra_label_types = {name: array.type for name, array in self._open_labels(root)(0, 0).items()}
        return self

    def select_labels(self, names: Sequence[str]) -> TreeShard:
        shard = copy.copy(self)
        shard._columns = {name: column for name, column in self._columns.items() if name in names}
        return shard

    def _open_labels(self, root: Any) -> Callable[[int, int], dict[str, Any]]:
        readers = {
            name: column.open_reader(root, self.sample_shape) for name, column in self._columns.items()
        }
        return lambda start, stop: {name: read(slice(start, stop)) for name, read in readers.items()}

    @contextlib.contextmanager
    def open_rows(self, context: ReadContext) -> Iterator[RowReader]:
        with self.open_root() as root, contextlib.ExitStack() as stack:
            node = self._get_node(root)
            if self.density is None:
                boundaries = self.get_dense_boundaries(
                    context, node.chunks[self.transposed] if node.chunks else 1
                )
                reader = RowReader(
                    boundaries, functools.partial(self._read_dense, node, context.max_bytes // 4)
                )
            else:
                from gpupca.sources.files import sparse

                if self._is_compressed_by_sample:
                    reader = sparse.open_compressed_rows(self, node, context)
                else:
                    entries = sparse.iter_compressed_columns(self, node, context)
                    reader = stack.enter_context(sparse.sort_by_sample(self, entries, context))
            yield replace(reader, read_labels=self._open_labels(root))

    def _read_dense(self, node: Any, tile_bytes: int, start: int, stop: int) -> np.ndarray:
        features = [slice(0, length) for length in self.feature_shape or (self.width,)]
        if self.transposed:
            rows = _read_tiles(node, (*features, slice(start, stop)), tile_bytes).T
        else:
            slabs = _iter_hyperslabs(self.sample_shape or (self.n_rows,), start, stop)
            parts = [
                _read_tiles(node, (*slab, *features), tile_bytes).reshape(-1, self.width) for slab in slabs
            ]
            rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.packing.unpack_block(rows) if self.packing else rows


def get_sparse_format(group: Any) -> str | None:
    """Either "csr" or "csc" for a sparse matrix as anndata, its releases before 0.7, or 10x Genomics store it."""
    name = group.attrs.get(
        "encoding-type", group.attrs.get("h5sparse_format", "csc" if "barcodes" in group else "")
    )
    name = (name.decode() if isinstance(name, bytes) else str(name)).removesuffix("_matrix")
    return name if name in ("csr", "csc") and "indptr" in group else None


def get_shape(node: Any) -> tuple[int, ...]:
    """Of an array or a sparse matrix."""
    if is_array(node):
        return tuple(node.shape or ())
    shape = node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
    return tuple(map(int, node["shape"][:] if shape is None else shape))


def _check_stored_size(file: File, node: Any) -> None:
    """Chunks that were never written read as zeros, so a false shape would start a job of unbounded length."""
    claimed_bytes = math.prod(node.shape) * node.dtype.itemsize
    if claimed_bytes < _MIN_CHECKED_BYTES or (node.chunks is None and not hasattr(node, "id")):
        return
    stored_bytes = node.nbytes_stored() if hasattr(node, "nbytes_stored") else node.id.get_storage_size()
    if claimed_bytes > _MAX_COMPRESSION_RATIO * stored_bytes and not getattr(node, "is_virtual", False):
        raise InputError(
            f"{file} claims {' x '.join(f'{length:,}' for length in node.shape)} values, but stores only "
            f"{stored_bytes:,} bytes; check that it was written to the end."
        )


def _iter_hyperslabs(shape: tuple[int, ...], start: int, stop: int) -> Iterator[list[slice]]:
    """The fewest rectangular selections that cover flat indices `start` to `stop` of `shape`, in C order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        index = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        axis = next(
            axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start
        )
        count = min((stop - start) // strides[axis], shape[axis] - index[axis])
        lengths = [1] * axis + [count, *shape[axis + 1 :]]
        yield [slice(first, first + length) for first, length in zip(index, lengths, strict=True)]
        start += count * strides[axis]


def _read_tiles(node: Any, selection: tuple[slice, ...], tile_bytes: int) -> np.ndarray:
    """`node[selection]`, a few stored chunks at a time: Zarr decompresses all chunks of a request at once."""
    if node.chunks is None:
        return node[selection]
    out = np.empty([span.stop - span.start for span in selection], node.dtype)
    chunk_count, tile_shape = max(1, tile_bytes // (math.prod(node.chunks) * out.itemsize)), list(node.chunks)
    for axis in reversed(range(out.ndim)):
        axis_count = min(chunk_count, math.ceil(out.shape[axis] / tile_shape[axis]))
        tile_shape[axis], chunk_count = tile_shape[axis] * axis_count, chunk_count // axis_count
    for tile in itertools.product(*map(_split_span, selection, tile_shape)):
        source, target = zip(*tile, strict=True)
        out[target] = node[source]
    return out


def _split_span(span: slice, size: int) -> Iterator[tuple[slice, slice]]:
    """`span` split at multiples of `size`: each part, and the same part relative to the span's start."""
    for boundary in range(span.start - span.start % size, span.stop, size):
        first, stop = max(boundary, span.start), min(boundary + size, span.stop)
        yield slice(first, stop), slice(first - span.start, stop - span.start)
