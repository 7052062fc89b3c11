"""A model applied to files, a block at a time, on a thread ahead of the writer."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpupca.backends import CPU, Array, Backend
from gpupca.batch.content import OutputContent
from gpupca.batch.position import Position, get_position_after, iter_chunks_from
from gpupca.batch.row_totals import RowTotals, compute_total_squares, measure_scores
from gpupca.errors import InputError
from gpupca.execution import Executor
from gpupca.sources import Chunk
from gpupca.sources.files.prefetch import prefetch
from gpupca.sources.files.shard import ReadContext
from gpupca.sources.preprocessing import Preprocessing
from gpupca.util.progress import show_progress


class Result(NamedTuple):
    values: np.ndarray
    labels: Any
    totals: RowTotals
    position: Position | None = None  # where to resume, if this block ends a chunk

    @property
    def ends_shard(self) -> bool:
        return self.position is not None and self.position.row == 0


def iter_results(content: OutputContent, executor: Executor, position: Position) -> Generator[Result]:
    model, backend, context = content.model, executor.backend, copy_context()
    projection = model.get_projection(content.options.method, content.source)
    unnormalized = replace(projection, normalize=False)  # the totals need the scores' own norms
    max_rows = content.block_bytes // (content.width * max(projection.dtype.itemsize, content.dtype.itemsize))

    def compute_result(block: Chunk) -> Result:
        total_squares = 0.0 if content.options.measures_variance else math.nan

        def project_subchunk(subchunk: Chunk, backend: Backend) -> Array:
            nonlocal total_squares
            values = unnormalized.project_chunk(subchunk, backend)
            if content.options.measures_variance:
                total_squares += compute_total_squares(model, subchunk, backend, projection.precision)
            return values

        with backend.open_scope():
            if projection.preprocessing:
                values = backend.to_host(
                    projection.preprocessing.map_subchunks(project_subchunk, block, backend)
                )
            else:
                values = backend.to_host(project_subchunk(block, backend))
            totals = RowTotals(len(values))
            if content.holds_scores:
                totals = measure_scores(model, values, block, total_squares)
            if projection.normalize:
                values = Preprocessing("l2").map_subchunks(
                    lambda subchunk, _: subchunk.data, Chunk(values), CPU
                )
        return Result(_convert_values(values, content, block), block.labels, totals)

    def compute_results() -> Generator[Result]:
        for chunk in iter_chunks_from(content.source, executor, position):
            end = get_position_after(chunk)
            for block in chunk.split_rows(max_rows):  # results can be far larger than sparse or narrow input
                result = context.run(compute_result, block)
                yield (
                    result._replace(position=end)
                    if block.start + len(result.values) == end.total_rows
                    else result
                )

    with show_progress("writing", content.source.n_rows, executor.progress) as advance:
        advance(position.total_rows)
        for result in prefetch(compute_results(), ReadContext(content.block_bytes, executor.budget, 0)):
            yield result
            advance(len(result.values))


def _convert_values(values: np.ndarray, content: OutputContent, block: Chunk) -> np.ndarray:
    """To the output's dtype. `values` are finite or NaN."""
    try:
        with np.errstate(all="ignore", over="raise"):
            return values.astype(content.dtype, copy=False)
    except FloatingPointError:
        with np.errstate(all="ignore"):
            row, column = np.argwhere(np.isinf(values.astype(content.dtype)))[0]
    assert block.locate
    raise InputError(
        f"{content.value_names[column]} of {block.locate(row)} is {values[row, column]:.6g}, which overflows "
        f"{content.dtype} (at most {np.finfo(content.dtype).max:.6g}); choose a wider --dtype."
    )
