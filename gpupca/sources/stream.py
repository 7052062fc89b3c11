"""Iterables of row blocks. Small blocks are coalesced, since each chunk costs a d x d product and a merge."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.backends import CPU, Array, get_array_backend, is_sparse
from gpupca.errors import InputError
from gpupca.sources.array import ArraySource
from gpupca.sources.base import Chunk, Source, stack_rows
from gpupca.sources.conversion import ColumnRanges, get_common_dtype, may_round
from gpupca.sources.sliced import limit_copy_bytes

# A block with this many bytes, and rows per feature, costs more to copy than its own chunk's overhead.
_LARGE_BLOCK_BYTES, _LARGE_BLOCK_ASPECT = 4 << 20, 16
_SCAN_BYTES = 1 << 20
_SPARSE_OBJECT_BYTES = 1000  # the Python objects of one sparse matrix


class StreamSource(Source):
    """Blocks of any kind that `open_block(block, names, feature_count)` takes. Only a list can be read again."""

    def __init__(
        self,
        blocks: Iterable[Any],
        open_block: Callable[[Any, Sequence[str] | None, int | None], Source],
        names: Sequence[str] | None,
    ) -> None:
        self._open_block, self.rereadable = open_block, isinstance(blocks, list | tuple)
        iterator = iter(blocks)
        head = list(itertools.islice(iterator, 1))
        if not head:
            raise InputError("The stream of blocks is empty, or was read before; pass a fresh one.")
        self._first = first = open_block(head[0], names, None)
        self.copy_metadata(first)
        self.n_rows = self.sample_shape = None
        self.data_backend = first.data_backend
        self.original = getattr(first, "original", None)
        self._names = names or first.feature_names
        self._transposed = getattr(first, "transposed", False)
        is_plain = isinstance(first, ArraySource) and first.data is head[0] and first.density is None
        self._plain_type = type(head[0]) if is_plain else None
        self.column_ranges = self._ranges = ColumnRanges()
        self._expected_rows: int | None = None
        self._parts: Iterable[Any] = self._open_parts(itertools.chain(head, iterator))
        if self.rereadable:
            self._parts = list(self._parts)
            self._describe_parts(self._parts)

    def _open_parts(self, blocks: Iterable[Any]) -> Iterator[Any]:
        """Each block as a source or, if it is a dense matrix of the first one's kind, as it is."""
        row_shape, dtype = (self.n_features,), self.dtype
        for number, block in enumerate(blocks):
            if type(block) is self._plain_type and block.dtype == dtype and block.shape[1:] == row_shape:
                yield block
                continue
            part = self._open_block(block, self._names, self.n_features) if number else self._first
            if (part.n_features, part.feature_shape) != (self.n_features, self.feature_shape):
                raise InputError(
                    f"Block {number} has {part.feature_shape or part.n_features} features and the first has "
                    f"{self.feature_shape or self.n_features}; all blocks must have the same features."
                )
            if not np.array_equal(part.feature_mask, self._first.feature_mask):
                raise InputError(
                    f"Block {number} and the first differ in var[{part.mask_name or self.mask_name!r}]; give all "
                    'blocks the same mask, or set mask="none".'
                )
            self._names = self._names or part.feature_names
            self.requires_grad |= part.requires_grad
            self.reads_storage |= part.reads_storage
            if part.column_ranges is not None:
                self._ranges.add_ranges(part.column_ranges)
            yield part

    def _describe_parts(self, parts: list[Any]) -> None:
        """Set what only all the blocks of a list can tell."""
        sources = [part for part in parts if type(part) is not self._plain_type]
        matrices = [part for part in parts if type(part) is self._plain_type]
        matrix_rows = sum(map(len, matrices))
        self.rereadable = all(source.rereadable for source in sources)
        self._expected_rows = matrix_rows + sum(source.expected_rows or 0 for source in sources)
        if all(source.n_rows is not None for source in sources):
            self.n_rows = self._expected_rows
        if self._first.sample_shape and all(source.sample_shape for source in sources):
            lengths, inner_shapes = zip(
                *((s.sample_shape[0], s.sample_shape[1:]) for s in sources), strict=True
            )
            self.sample_shape = (sum(lengths), *inner_shapes[0]) if len(set(inner_shapes)) == 1 else None
        sources = [source for source in sources if source.n_rows != 0]
        if matrix_rows or any(source.density is None for source in sources):
            self.density = None
        elif self._expected_rows:
            self.density = sum(s.density * (s.expected_rows or 0) for s in sources) / self._expected_rows
        dtypes = {source.dtype for source in sources} | ({self.dtype} if matrix_rows else set())
        self.dtype = get_common_dtype(*dtypes or [self.dtype])
        if len(dtypes) > 1 and self.rereadable:
            for source in [*sources, *map(ArraySource, matrices)]:
                for chunk in source.iter_chunks(_SCAN_BYTES) if may_round(source.dtype, self.dtype) else ():
                    self._ranges.add_matrix(chunk.data, self._names)

    @property
    def expected_rows(self) -> int | None:
        return self._expected_rows

    def iter_chunks(self, max_bytes: int) -> Iterator[Chunk]:
        start = 0
        for item in self._coalesce_blocks(limit_copy_bytes(self, max_bytes)):
            if isinstance(item, Chunk):
                chunk = replace(item, start=start)
            else:
                chunk = Chunk(item, start, names=self.feature_names, transposed=self._transposed)
            start += chunk.data.shape[0]
            yield chunk
        self._ranges.check_spans()

    def _iter_blocks(self, max_bytes: int) -> Iterator[Array | Chunk]:
        """Matrices and, where rows have their own locations or labels, chunks.

        A list's blocks get their common dtype. An iterator's keep theirs, since a later one may be wider.
        """
        for part in self._parts:
            is_converted = self.rereadable and part.dtype != self.dtype
            if type(part) is self._plain_type and not is_converted:
                yield part
                continue
            source = ArraySource(part) if type(part) is self._plain_type else part
            for chunk in source.iter_chunks(max_bytes):
                data = chunk.data
                if type(chunk) is not Chunk or chunk.locate is not None:
                    yield replace(chunk, data=data.astype(self.dtype)) if is_converted else chunk
                elif is_converted:
                    step = max(1, max_bytes // (self.n_features * self.dtype.itemsize))
                    yield from (
                        data[row : row + step].astype(self.dtype) for row in range(0, data.shape[0], step)
                    )
                else:
                    yield data

    def _coalesce_blocks(self, max_bytes: int) -> Iterator[Array | Chunk]:
        """Each run of small blocks of one kind as one matrix, and other blocks as they are."""
        buffer: _DenseBuffer | _SparseBuffer | None = None
        for block in self._iter_blocks(max_bytes):
            if buffer is not None:
                if buffer.try_append(block):
                    continue
                yield buffer.get_matrix()
                buffer = None
            if isinstance(block, Chunk):
                yield block
            elif block.shape[0]:
                buffer = (_SparseBuffer if is_sparse(block) else _DenseBuffer)(block, max_bytes, self.n_rows)
                if not buffer.try_append(block):
                    buffer = None
                    yield block
        if buffer is not None:
            yield buffer.get_matrix()

    def restore_result(self, result: Any) -> Any:
        return self._first.restore_result(result)


class _DenseBuffer:
    """Copies of small blocks like `first`, on its device. An iterator may overwrite a block once it resumes."""

    def __init__(self, first: Array, max_bytes: int, max_rows: int | None) -> None:
        self._kind, self._backend = (type(first), first.dtype), get_array_backend(first)
        width = first.shape[1]
        row_bytes = width * first.dtype.itemsize
        self._shape = min(max_bytes // row_bytes, max_rows or max_bytes), width
        large_rows = max(_LARGE_BLOCK_BYTES // row_bytes, _LARGE_BLOCK_ASPECT * width)
        self._max_block_rows = min(large_rows, max_bytes // row_bytes // 2, self._shape[0] - 1)
        self._matrix: Array = None
        self._row_count = 0

    def try_append(self, block: Any) -> bool:
        if (type(block), getattr(block, "dtype", None)) != self._kind:
            return False
        start, stop = self._row_count, self._row_count + len(block)
        if stop - start > self._max_block_rows or stop > self._shape[0]:
            return False
        if self._backend is CPU:
            self._copy_block(block, start, stop)
        elif self._matrix is None or block.device.id == self._matrix.device.id:
            with block.device:
                self._copy_block(block, start, stop)
        else:
            return False
        return True

    def _copy_block(self, block: Array, start: int, stop: int) -> None:
        if self._matrix is None:
            self._matrix = self._backend.xp.empty(self._shape, block.dtype)
        self._matrix[start:stop] = block
        self._row_count = stop

    def get_matrix(self) -> Array:
        return self._matrix[: self._row_count]


class _SparseBuffer:
    """Copies of small CSR blocks like `first`, if it is on the host."""

    def __init__(self, first: Array, max_bytes: int, max_rows: int | None) -> None:
        self._dtype, self._blocks = first.dtype, list[Array]()
        self._available_bytes = max_bytes // 2  # stacking copies the blocks again
        self._max_block_bytes = min(_LARGE_BLOCK_BYTES, max_bytes // 4)

    def try_append(self, block: Any) -> bool:
        if not is_sparse(block) or block.dtype != self._dtype or get_array_backend(block) is not CPU:
            return False
        size = block.data.nbytes + block.indices.nbytes + block.indptr.nbytes + _SPARSE_OBJECT_BYTES
        if size > min(self._max_block_bytes, self._available_bytes):
            return False
        self._blocks.append(block.copy())
        self._available_bytes -= size
        return True

    def get_matrix(self) -> Array:
        return stack_rows(self._blocks)
