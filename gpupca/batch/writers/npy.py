"""NumPy's `.npy`: the values without labels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.batch.content import OutputContent, OutputLayout
from gpupca.batch.writers import WriteRows
from gpupca.batch.writers.disk import start_flush
from gpupca.sources.base import format_names


def check_layout(layout: OutputLayout, name: str) -> list[str]:
    if not layout.source.label_names:
        return []
    return [
        f"A .npy file holds only numbers, so {format_names(layout.source.label_names)} will not be in {name}; "
        "rows keep their order. CSV, Parquet and .h5ad keep labels."
    ]


@contextmanager
def open_writer(path: Path, suffix: str, content: OutputContent) -> Iterator[WriteRows]:
    row_count = 0

    def write_header() -> None:
        """NumPy pads the header, so that `row_count` can grow without moving the data."""
        inner_shape = (content.source.sample_shape or (0,))[1:]
        samples = (row_count // math.prod(inner_shape), *inner_shape)
        features = (not content.holds_scores and content.model.feature_shape) or (content.width,)
        shape = (*samples, *features) if not content.is_transposed else (content.width, row_count)
        fields = {"descr": content.dtype.str, "fortran_order": content.is_transposed, "shape": shape}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, fields)

    def write_rows(values: np.ndarray, labels: Any) -> None:
        nonlocal row_count
        file.write(np.ascontiguousarray(values).data)
        start_flush(file)
        row_count += len(values)

    with path.open("wb") as file:
        write_header()
        yield write_rows
        write_header()
