"""What an estimator has learnt, as one value: a call that fails never gets to replace it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpupca.backends import CPU, select_backend
from gpupca.errors import DeviceError, InputError
from gpupca.estimator.pickling import pack_state, unpack_state
from gpupca.execution import Executor, create_executor
from gpupca.fitting import fit_accumulator
from gpupca.model import Model
from gpupca.model.resume import resume_stream
from gpupca.options import Options
from gpupca.planning import plan_accumulation
from gpupca.sources import Source
from gpupca.sources.conversion import ColumnRanges
from gpupca.stats.standardization import check_sample_count
from gpupca.stats.streaming import Accumulator
from gpupca.validation import check_component_count

_BUFFERED_VALUE_BYTES = 32  # a buffered float64 value, its copy in the joined rows, and the solver's memory


def get_usable_device(device: str | None) -> str | None:
    """`device`, or "auto" if this machine lacks it, so that what was fitted on a GPU can be used anywhere."""
    if device in (None, "auto", "cpu"):
        return device
    try:
        select_backend(device, budget=CPU.budget)
    except DeviceError:
        return "auto"
    return device


@dataclass
class State:
    """The result of `fit`, or the stream that `partial_fit` has seen, which is solved when first needed."""

    n_features: int  # of the input, before any mask
    feature_names: tuple[str, ...] | None
    has_text_names: bool = True  # scikit-learn regards only text labels as feature names
    column_ranges: ColumnRanges | None = None
    row_count: int = 0
    model: Model | None = None
    stream: Accumulator | None = None
    options: Options | None = None  # of the latest `partial_fit`
    score_variance: np.ndarray | None = None  # (2, k) from `compute_score_variance`, for `TruncatedSVD`
    attributes: dict[str, Any] = field(default_factory=dict)  # derived from the model on first use

    def __getstate__(self) -> dict[str, Any]:
        return pack_state(vars(self))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(vars(State(**unpack_state(stored))))

    def set_model(self, model: Model) -> None:
        self.model, self.row_count = model, (model.plan.n_samples or 0) + model.n_dropped

    def get_model(self) -> Model:
        if self.model is None:
            if not self.row_count:
                check_sample_count(0, self.n_features)
            assert self.stream is not None and self.options is not None
            options = replace(self.options, device=get_usable_device(self.options.device))
            self.model = fit_accumulator(self.stream, options)
        return self.model

    def add_rows(self, source: Source, options: Options, *, allow_wide: bool) -> State:
        """The state after the rows of the preprocessed `source` too.

        Unless `allow_wide`, a stream is refused from its first row if its d x d matrix will not fit in the budget.
        """
        check_component_count(options.n_components, None, source.n_features)
        stream = self._get_stream(options.missing)
        if self.row_count and not np.array_equal(stream.feature_mask, source.feature_mask):
            raise InputError("The mask differs from that of the rows so far; give every batch the same mask.")
        executor = _create_buffering_executor(stream, source, options) if allow_wide else None
        executor = executor or plan_accumulation(source, options).executor
        with executor.backend.open_scope():
            stream, row_count = stream.add_source(source, executor, self.row_count)
        ranges = self.column_ranges
        if source.raw.column_ranges is not None:
            ranges = ColumnRanges(dict(ranges.bounds) if ranges else {})
            ranges.add_ranges(source.raw.column_ranges)
            ranges.check_spans()
        names, row_count = self.feature_names, self.row_count + row_count
        return State(self.n_features, names, self.has_text_names, ranges, row_count, None, stream, options)

    def _get_stream(self, missing: str) -> Accumulator:
        stream = self.stream or (Accumulator(missing) if self.model is None else resume_stream(self.model))
        if stream.missing not in ("error", missing):
            raise InputError(
                f'The rows so far were read with missing="{stream.missing}"; keep that, or start again.'
            )
        return stream if stream.missing == missing else replace(stream, missing=missing)


def _create_buffering_executor(stream: Accumulator, source: Source, options: Options) -> Executor | None:
    """None unless the stream will have fewer rows than features, so that it only buffers them, within the budget."""
    d, row_count = source.n_features, stream.waiting_rows + (source.n_rows or source.n_features)
    if stream.merged is not None or row_count >= d or source.distributed:
        return None
    executor = create_executor(source, options.device, options.memory, options.progress, flops_per_row=d)
    return executor if _BUFFERED_VALUE_BYTES * row_count * d <= executor.budget else None
