"""The interface of a format: a shard that knows its columns and reads its rows."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupca.backends import Array, is_sparse
from gpupca.errors import BudgetError, GpupcaError, InputError
from gpupca.sources.base import format_names
from gpupca.sources.conversion import ColumnRanges, Packing, may_round
from gpupca.sources.files.paths import File
from gpupca.util.sizes import format_bytes

_NETWORK_PACKAGES = ("aiohttp", "botocore")


@dataclass(frozen=True)
class OpenOptions:
    """The arguments of `open_files`, with a model's stored options applied."""

    budget: int
    transposed: bool = False
    names: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    header: bool | None = None
    key: str | None = None
    fitted_key: str | None = None
    fitted_feature_count: int | None = None
    n_feature_axes: int | None = None
    mask: str | None = None
    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    na_values: tuple[str, ...] | None = None

    def get_feature_axis_count(self, shape: Sequence[int]) -> int | None:
        """`n_feature_axes` for an array of `shape`. A model also takes its feature axes flattened into one."""
        is_flattened = len(shape) == 2 and shape[1] == self.fitted_feature_count
        return None if is_flattened else self.n_feature_axes


@dataclass(frozen=True)
class ReadContext:
    """The memory limits and the cancellation flag of one pass."""

    max_bytes: int  # of a chunk
    budget: int  # bytes, for data that cannot be read a chunk at a time
    buffer_bytes: int  # what a reader may hold besides its chunks
    cancelled: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def create_for_scan(cls, budget: int) -> ReadContext:
        """For a pass that opening a file requires."""
        return cls(min(budget // 16, 16 << 20), budget, budget // 16)

    def raise_if_cancelled(self) -> None:
        """Long loops call this, to stop soon after an error or Ctrl-C has ended the pass."""
        if self.cancelled.is_set():
            raise CancelledError


@dataclass(frozen=True)
class Block:
    """Consecutive samples of one shard."""

    data: Array  # (rows, d)
    labels: dict[str, Any]  # pyarrow arrays
    locate: Callable[[int], str]
    last: bool


class Shard(ABC):
    """One file, or one directory that is a single matrix. It holds no open handle, so it can be pickled."""

    width: int  # the number of columns that could be features
    dtype: np.dtype  # of the features, once they are selected
    n_rows: int | None = None
    estimated_row_count = 0  # where only a pass can tell `n_rows`
    names: tuple[str, ...] | None = None  # of the columns
    key: str | None = None  # the column that holds whole vectors, if one does
    array_name: str | None = None  # the sheet, dataset, tensor, layer or vector column that is read
    sample_names: tuple[str, ...] | None = None  # the header of a table with features in rows
    sample_shape: tuple[int, ...] | None = None  # as in `Source`
    feature_shape: tuple[int, ...] | None = None
    mask: np.ndarray | None = None  # (width,) bool, from the column `mask_name` of AnnData's `var`
    mask_name: str | None = None
    feature_annotations: Mapping[str, Sequence[str]] = {}  # `width` values each, such as 10x's gene_ids
    is_anndata = False
    packing: Packing | None = None  # under the CF conventions
    null_columns: Sequence[str] = ()  # columns that could be vectors, if they held any value
    omitted_columns: Sequence[str] = ()  # parts of the file that are neither columns nor labels
    counter_columns: Sequence[int] = ()  # columns that run 0, 1, 2, ... or 1, 2, 3, ...
    partition_labels: Mapping[str, Any] = {}  # the values in `key=value` directory names
    field_metadata: Mapping[str, Any] = {}  # Arrow's, by column name
    schema_metadata: Mapping[bytes, bytes] | None = None
    density: float | None = None
    expensive_to_parse = False  # so parsed chunks are cached
    transposed = False  # stored with features in rows
    max_label_columns = math.inf  # if more columns than this are not features, none of them is a label

    def __init__(self, file: File) -> None:
        self.file, self.path = file, file.path
        self.notes: list[str] = []
        self.non_feature_reasons: dict[int, str] = {}  # why a column is not a feature by default
        self.extra_label_types: dict[str, Any] = {}  # pyarrow types of labels stored apart from the columns
        self.features: Sequence[int] = ()
        self.label_columns: dict[str, int] = {}
        self.initial_fingerprint = self.compute_fingerprint()
        self._initial_version = self._compute_version() if file.remote else self.initial_fingerprint

    @property
    def expected_rows(self) -> int:
        return self.estimated_row_count if self.n_rows is None else self.n_rows

    def get_member_files(self) -> Sequence[File]:
        """All the files and directories that are read."""
        return [self.file]

    def compute_fingerprint(self) -> Any:
        """A JSON-ready value that changes when the content may have. Checkpoint keys hash it."""
        return self.file.compute_fingerprint()

    def _compute_version(self) -> Any:
        if not self.file.remote:
            return self.compute_fingerprint()
        return [member.compute_version() for member in self.get_member_files()]

    def check_unchanged(self) -> None:
        with wrap_read_errors(self.file):
            self.file.discard_listings()
            with suppress(FileNotFoundError):
                if self._compute_version() == self._initial_version:
                    return
        raise InputError(f"{self.path} changed while in use; open it again once it is complete.")

    def select_columns(self, features: Sequence[int], label_columns: dict[str, int]) -> None:
        """Set the columns to read as features, in order, and those to read as labels, by label name."""
        self.features, self.label_columns = features, label_columns

    def select_labels(self, names: Sequence[str]) -> Shard:
        """A shard whose blocks have at least these labels."""
        return self

    def get_column_type(self, column: int) -> Any:
        """The pyarrow type of a column that is read as a label."""
        from gpupca.sources.files.arrow import from_numpy

        return from_numpy(np.empty(0, self.dtype)).type

    def add_ranges(self, ranges: ColumnRanges, names: Sequence[Any], target: np.dtype, budget: int) -> None:
        """Add the range of each feature that conversion to `target` may round, under its name in `names`."""
        if may_round(self.dtype, target):
            for block in self.iter_blocks(ReadContext.create_for_scan(budget), 0):
                ranges.add_matrix(block.data, names)

    def estimate_parallel_bytes(self, context: ReadContext) -> float:
        """The memory for reading the shard whole on a thread of its own, or infinity if that would not help."""
        return math.inf

    @abstractmethod
    def iter_blocks(self, context: ReadContext, row: int) -> Iterator[Block]:
        """The samples from `row` on, in blocks of at most about `context.max_bytes`, none empty."""

    def make_locator(self, first: int) -> Callable[[int], str]:
        """Describes the rows of a block that starts at sample `first`."""
        return lambda row: f"{self.path}, {'column' if self.transposed else 'row'} {first + row}"

    def check_lengths(self, lengths: np.ndarray, first: int) -> None:
        """For formats that store the length of each vector."""
        if len(mismatches := np.flatnonzero(lengths != self.width)):
            raise InputError(
                f"{self.make_locator(first)(mismatches[0])} has {lengths[mismatches[0]]} values and the first "
                f"vector has {self.width}; all need the same length."
            )


def count_bytes(data: Array, labels: Any = None) -> int:
    """Of dense or CSR `data`, and of `labels`: a pyarrow table, or a dictionary of pyarrow arrays."""
    arrays = labels.values() if isinstance(labels, dict) else labels.columns if labels else ()
    parts = (data.data, data.indices, data.indptr) if is_sparse(data) else (data,)
    return sum(part.nbytes for part in parts) + sum(array.get_total_buffer_size() for array in arrays)


@contextmanager
def wrap_spill_errors() -> Iterator[None]:
    """Around writes to a temporary file, so that their failure is not reported as an error in the input."""
    try:
        yield
    except OSError as error:
        import tempfile

        raise BudgetError(
            f"Cannot write a temporary file in {tempfile.gettempdir()} ({error}); free space there, "
            "point TMPDIR elsewhere or raise --memory."
        ) from error


@contextmanager
def wrap_read_errors(file: File) -> Iterator[None]:
    """Convert any library's exception to an `InputError` that names `file`."""
    try:
        yield
    except (GpupcaError, MemoryError, CancelledError):
        raise
    except Exception as error:
        # A traceback would print the credentials in the original exception.
        cause = None if file.remote and file.path != file.address else error
        raise InputError(_explain_read_error(file, error)) from cause


def _explain_read_error(file: File, error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError) and file.format in ("text", "mtx"):
        return f"{file} is not UTF-8 text; save it as UTF-8."
    problem = f"Cannot read {file} ({file.describe_error(error)})"
    is_access_error = isinstance(error, FileNotFoundError | PermissionError | ConnectionError | TimeoutError)
    if is_access_error or type(error).__module__.startswith(_NETWORK_PACKAGES):
        remedy = "URL, the credentials and the connection" if file.remote else "path and its permissions"
        return f"{problem}; check the {remedy}."
    return f"{problem}. It is truncated, corrupt or in another format than its suffix; copy or save it again."


def check_memory_budget(subject: str, required_bytes: float, budget: int, hint: str) -> None:
    """Refuse to hold more than half the budget; the computation needs the rest."""
    if required_bytes > budget / 2:
        raise BudgetError(
            f"{subject} needs about {format_bytes(required_bytes)} of memory at once, over half the budget of "
            f"{format_bytes(budget)}; raise --memory to {format_bytes(2.02 * required_bytes)}, or {hint}."
        )


def select_member(file: File, kind: str, choices: Mapping[str, Any] | Sequence[str], key: str | None) -> str:
    """The member `key` of a file, or the only one. `kind` reads like "list column"."""
    names = list(choices)
    if not names:
        raise InputError(f"{file} holds no {kind}; check that it is the right file.")
    if key is None and len(names) > 1:
        raise InputError(
            f"{file} holds more than one {kind}; choose among {format_names(names, 20)} with --key."
        )
    if key is not None and key not in names:
        raise InputError(f"{file} has no {kind} {key!r}; choose among {format_names(names, 20)} with --key.")
    return names[0] if key is None else key


def reject_key(file: File, options: OpenOptions) -> None:
    if options.key is not None:
        raise InputError(f"{file} holds one matrix, so --key {options.key} names nothing; leave it out.")
