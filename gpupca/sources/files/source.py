"""Shards concatenated into one source, and read ahead of the computation."""

from __future__ import annotations

import copy
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.base import Chunk, Source, format_names
from gpupca.sources.conversion import ColumnRanges, get_common_dtype
from gpupca.sources.files.columns import Selection, resolve_columns
from gpupca.sources.files.opening import TEXT_OPTIONS, OpenRequest
from gpupca.sources.files.partitions import repeat_partition_labels
from gpupca.sources.files.prefetch import chain_parallel, prefetch
from gpupca.sources.files.shard import Block, OpenOptions, ReadContext, Shard, count_bytes, wrap_read_errors
from gpupca.util.limits import get_default_budget

_MAX_SHARD_NOTES = 10  # each of thousands of shards may have one
_CHECK_INTERVAL_FACTOR = 20  # the time between two checks for a changed file, over the duration of one


@dataclass(frozen=True)
class FileChunk(Chunk):
    shard: int = 0  # its index in the source's shards
    row: int = 0  # samples in that shard before this chunk
    last: bool = False  # of its shard


@dataclass
class _ChunkCache:
    """The chunks of a whole pass. Copies of a source share them; a pickled source omits them."""

    max_bytes: int = 0
    chunks: list[FileChunk] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChunkCache, ()


class FileSource(Source):
    """The rows of `shards`, one after another. `open_files` makes one."""

    reads_storage = True

    def __init__(
        self,
        request: OpenRequest,
        selection: Selection,
        options: OpenOptions,
        path_notes: list[str],
        budget: int | None,
    ) -> None:
        self._request, self._options, self._path_notes = request, options, path_notes
        self.key, self.transposed, self.input_options = options.key, options.transposed, request.input_options
        self.budget = budget  # bytes; decides whether parsed chunks are cached. A pass may replace it
        self._set_shards(selection.shards)
        shards = [shard for shard in self.shards if shard.features]
        self.feature_names, self.n_features = selection.feature_names, len(shards[0].features)
        self._label_types, self.label_names = selection.label_types, tuple(selection.label_types)
        self._metadata = shards[0].field_metadata, shards[0].schema_metadata
        names = self.feature_names or range(self.n_features)
        self.dtype, self.column_ranges = _select_dtype(shards, names, options.budget)
        self.sample_shape, self.feature_shape = _combine_shapes(shards)
        self.feature_mask, self.mask_name = _combine_masks(shards, options.mask)
        if all(shard.density is not None for shard in shards):
            entries = sum((shard.density or 0) * shard.expected_rows for shard in shards)
            self.density = entries / max(sum(shard.expected_rows for shard in shards), 1)
        shard_notes = [note for shard in self.shards for note in shard.notes]
        self.notes = (*path_notes, *shard_notes[:_MAX_SHARD_NOTES], *selection.notes)

    def _set_shards(self, shards: tuple[Shard, ...]) -> None:
        self.shards, self._cache = shards, _ChunkCache()
        self.n_rows = None if any(shard.n_rows is None for shard in shards) else self.expected_rows

    @property
    def expected_rows(self) -> int:
        return sum(shard.expected_rows for shard in self.shards)

    @property
    def array_names(self) -> tuple[str, ...]:
        """The sheets, datasets, tensors, layers or vector columns that are read."""
        return tuple(dict.fromkeys(shard.array_name for shard in self.shards if shard.array_name))

    @property
    def label_schema(self) -> Any:
        """The pyarrow schema of every chunk's labels, with the first file's metadata; None without labels."""
        if not self._label_types:
            return None
        import pyarrow as pa

        field_metadata, schema_metadata = self._metadata
        fields = [
            pa.field(name, t, metadata=field_metadata.get(name)) for name, t in self._label_types.items()
        ]
        return pa.schema(fields, schema_metadata)

    @property
    def read_options(self) -> dict[str, Any]:
        """What decides the values read, apart from the files. JSON-ready.

        Checkpoint keys hash it, so all keys but the first four appear only where they are in use.
        """
        options = self._options
        first = next((shard for shard in self.shards if shard.features), self.shards[0])
        optional = {name: self.input_options.get(name) for name in TEXT_OPTIONS} | {
            "feature_shape": self.feature_shape and list(self.feature_shape),
            "mask": self.mask_name,
            "unpacked": any(shard.packing for shard in self.shards) or None,
            "excluded_samples": (self.transposed and list(first.omitted_columns)) or None,
        }
        return {
            "features": "rows" if options.transposed else "columns",
            "columns": None if first.features == range(first.width) else list(first.features),
            "header": options.header,
            "key": options.key,
        } | {name: value for name, value in optional.items() if value is not None}

    def select_shard(self, index: int) -> FileSource:
        """Shard `index` alone, with the columns, labels and dtype that were agreed among all."""
        source = copy.copy(self)
        source._set_shards((self.shards[index],))
        source.weights, source.sample_shape = None, self.shards[index].sample_shape
        return source

    def select_labels(self, names: Sequence[str]) -> FileSource:
        """The source with only these label columns, in this order. Binary readers do not decode the others."""
        source = copy.copy(self)
        source._label_types = {name: self._label_types[name] for name in names}
        source.label_names = tuple(names)
        source._set_shards(tuple(shard.select_labels(names) for shard in self.shards))
        return source

    def select_features(self, names: Sequence[str]) -> FileSource:
        options = replace(self._options, names=tuple(names))
        selection = resolve_columns([copy.copy(shard) for shard in self.shards], options)
        return FileSource(self._request, selection, options, self._path_notes, self.budget)

    def apply_layout(
        self,
        *,
        features: str = "columns",
        n_feature_axes: int | None = None,
        mask: str | None = None,
        names: Sequence[str] | None = None,
        fitted_options: Mapping[str, Any] | None = None,
    ) -> FileSource:
        """The same files, opened again if these arguments of `open_files` change how they are read."""
        source, base = self, self._request.base_options
        # A model's layout applies to paths. An open source has the layout that its caller chose.
        fitted_options = {name: value for name, value in (fitted_options or {}).items() if name != "features"}
        request = replace(self._request, fitted_options=fitted_options or self._request.fitted_options)
        if (
            (features == "rows" and not self.transposed)
            or n_feature_axes not in (None, base.n_feature_axes or 1)
            or mask not in (None, self.mask_name or "none")
            or request.input_options != self._request.input_options
        ):
            base = replace(
                base,
                transposed=self.transposed or features == "rows",
                n_feature_axes=base.n_feature_axes if n_feature_axes is None else n_feature_axes,
                mask=mask or base.mask,
                names=base.names if names is None else tuple(names),
            )
            source = self._reopen_files(replace(request, base_options=base))
        if self.transposed and features != "rows":  # so that a model reads paths as this source was read
            source = copy.copy(source)
            source.input_options = {**source.input_options, "features": "rows"}
        return source

    def _reopen_files(self, request: OpenRequest) -> FileSource:
        for shard in self.shards:
            shard.check_unchanged()
        files = [shard.file for shard in self.shards]
        return FileSource(request, *request.open_shards(files), self._path_notes, self.budget)

    def apply_budget(self, budget: int) -> None:
        self.budget = budget

    def iter_chunks(self, max_bytes: int) -> Iterator[FileChunk]:
        return self.iter_chunks_from(max_bytes, 0, 0, 0)

    def iter_chunks_from(self, max_bytes: int, shard: int, row: int, start: int) -> Iterator[FileChunk]:
        """The chunks from sample `row` of the shard with index `shard` on, which is sample `start` of all."""
        cached = self._cache.chunks if self._cache.max_bytes == max_bytes else []
        for index, chunk in enumerate(cached):
            if (chunk.shard, chunk.row, chunk.start) == (shard, row, start):
                return self._iter_cached_chunks(cached[index:])
        buffer_bytes = max(max_bytes, (self.budget or 0) // 8)
        context = ReadContext(max_bytes, self.budget or get_default_budget(), buffer_bytes)
        chunks = self._read_shards(context, shard, row, start)
        if (shard, row, start) == (0, 0, 0) and any(each.expensive_to_parse for each in self.shards):
            chunks = self._cache_chunks(chunks, max_bytes)
        return prefetch(chunks, context)

    def _iter_cached_chunks(self, chunks: list[FileChunk]) -> Iterator[FileChunk]:
        for shard in self.shards:
            shard.check_unchanged()
        yield from chunks

    def _read_shards(self, context: ReadContext, first: int, row: int, start: int) -> Generator[FileChunk]:
        parts = (
            (
                shard.estimate_parallel_bytes(context),
                self._read_shard(context, index, row if index == first else 0),
            )
            for index, shard in enumerate(self.shards[first:], first)
        )
        for chunk in chain_parallel(parts, context.buffer_bytes):
            yield replace(chunk, start=start)
            start += chunk.data.shape[0]

    def _read_shard(self, context: ReadContext, index: int, row: int) -> Generator[FileChunk]:
        shard, schema = self.shards[index], self.label_schema
        # A shard with a smaller dtype than the others grows when it is converted.
        max_bytes = context.max_bytes * shard.dtype.itemsize // self.dtype.itemsize
        for block in _iter_verified_blocks(shard, replace(context, max_bytes=max_bytes), row):
            with wrap_read_errors(shard.file):
                data = block.data.astype(self.dtype, copy=False)
                labels = schema and _build_labels(shard, block, schema)
            yield FileChunk(
                data,
                labels=labels,
                names=self.feature_names,
                transposed=shard.transposed,
                locate=block.locate,
                shard=index,
                row=row,
                last=block.last,
            )
            row += data.shape[0]

    def _cache_chunks(self, chunks: Generator[FileChunk], max_bytes: int) -> Generator[FileChunk]:
        """Yield the chunks, and cache them for later passes if all fit in half the budget."""
        self._cache.chunks, cached, used_bytes = [], list[FileChunk](), 0
        available_bytes = self.budget // 2 if self.budget else 4 * max_bytes
        for chunk in chunks:
            used_bytes += count_bytes(chunk.data, chunk.labels)
            row_count = chunk.start + chunk.data.shape[0]
            if used_bytes * max(self.expected_rows / row_count, 1) > available_bytes:
                cached, available_bytes = [], 0
            else:
                cached.append(chunk)
            yield chunk
        self._cache.max_bytes, self._cache.chunks = max_bytes, cached


def _iter_verified_blocks(shard: Shard, context: ReadContext, row: int) -> Iterator[Block]:
    """The blocks of `shard`, or an error if its file changes before the last one has been read."""
    shard.check_unchanged()
    if shard.n_rows is not None and row >= shard.n_rows:
        return
    next_check = 0.0
    try:
        with wrap_read_errors(shard.file):
            for block in shard.iter_blocks(context, row):
                if (now := time.monotonic()) >= next_check or block.last:
                    shard.check_unchanged()
                    next_check = now + _CHECK_INTERVAL_FACTOR * (time.monotonic() - now)
                yield block
    except InputError:
        shard.check_unchanged()  # a file that is being rewritten looks corrupt
        raise


def _select_dtype(
    shards: Sequence[Shard], names: Sequence[Any], budget: int
) -> tuple[np.dtype, ColumnRanges]:
    """The dtype of every chunk, and the ranges that it may round. Raises if it would round a variance."""
    dtype = get_common_dtype(*{shard.dtype for shard in shards})
    dtype, ranges = np.dtype(np.float64) if dtype.itemsize > 8 else dtype, ColumnRanges()
    for shard in shards:
        with wrap_read_errors(shard.file):
            shard.add_ranges(ranges, names, dtype, budget)
    ranges.check_spans()
    return dtype, ranges


def _combine_shapes(shards: Sequence[Shard]) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """`sample_shape` and `feature_shape`. Shards are concatenated along the first axis where they can be."""
    shaped = [shard for shard in shards if shard.feature_shape]
    for shard in shaped:
        if shard.feature_shape != shaped[0].feature_shape:
            raise InputError(
                f"{shard.path} has features of shape {shard.feature_shape}, and {shaped[0].path} of shape "
                f"{shaped[0].feature_shape}; all files need the same."
            )
    feature_shape = (
        shaped[0].feature_shape if shaped and shaped[0].features == range(shaped[0].width) else None
    )
    shapes = [shard.sample_shape or (0,) for shard in shards]
    if len(shapes[0]) == 1 or any(shape[1:] != shapes[0][1:] for shape in shapes):
        return None, feature_shape
    return (sum(shape[0] for shape in shapes), *shapes[0][1:]), feature_shape


def _combine_masks(shards: Sequence[Shard], requested: str | None) -> tuple[np.ndarray | None, str | None]:
    """`feature_mask` and `mask_name`, on which all shards must agree."""
    masks = [None if shard.mask is None else shard.mask[shard.features] for shard in shards]
    name = next((shard.mask_name for shard in shards if shard.mask_name), None)
    for shard, mask in zip(shards, masks, strict=True):
        if mask is None and requested not in (None, "none"):
            raise InputError(
                f"mask={requested!r} names a column of AnnData's var, which {shard.path} does not have."
            )
        if not np.array_equal(np.asarray(mask), np.asarray(masks[0])):
            raise InputError(
                f"{format_names([shards[0].path, shard.path])} differ in var[{name!r}]; give all files the same "
                "mask, or pass --mask none."
            )
    return masks[0], name


def _build_labels(shard: Shard, block: Block, schema: Any) -> Any:
    import pyarrow as pa

    labels = block.labels | repeat_partition_labels(shard, block.data.shape[0])
    columns = [
        labels[f.name] if labels[f.name].type == f.type else labels[f.name].cast(f.type) for f in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
