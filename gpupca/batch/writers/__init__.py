"""One module per format, with two functions.

`open_writer(path, suffix, content)` is a context manager that yields a `WriteRows`. `check_layout(layout, name)`
raises if the file `name` cannot be written within the budget, and returns notices of input that it will not hold.
The modules of tables also have `open_table`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.batch.content import OutputContent, OutputLayout

type WriteRows = Callable[[np.ndarray, Any], None]
"""Takes the next rows, and their labels as a pyarrow table or None."""

TABLE_MODULES = {".csv": "text", ".tsv": "text", ".csv.gz": "text", ".tsv.gz": "text", ".parquet": "parquet"}
WRITER_MODULES = {".npy": "npy", **TABLE_MODULES, ".h5ad": "h5ad"}


def get_output_suffix(name: str) -> str | None:
    """The suffix of `name`, if it is that of a format that can be written."""
    return next((suffix for suffix in WRITER_MODULES if name.lower().endswith(suffix)), None)


def import_writer(suffix: str) -> Any:
    """Raises `MissingExtraError` if the format's library is not installed."""
    return importlib.import_module(f"{__name__}.{WRITER_MODULES[suffix]}")


def check_writer(suffix: str, layout: OutputLayout, name: str) -> list[str]:
    return import_writer(suffix).check_layout(layout, name)


def open_writer(path: Path, suffix: str, content: OutputContent) -> AbstractContextManager[WriteRows]:
    return import_writer(suffix).open_writer(path, suffix, content)
