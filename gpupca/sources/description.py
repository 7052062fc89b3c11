"""How an input was read and preprocessed. Statistics and models keep this, so that a model repeats its fit."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.base import Chunk, Source
from gpupca.sources.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InputDescription:
    """A `Source` has attributes of the same names."""

    preprocess: str | None = None
    feature_shape: tuple[int, ...] | None = None  # of one sample, for input with `n_feature_axes`
    feature_mask: np.ndarray | None = None  # bool, for each feature of the input: whether it was fitted
    mask_name: str | None = None  # the column of AnnData's `var` that gave the mask
    input_options: Mapping[str, Any] | None = None  # arguments of `open_files`


_FIELD_NAMES = tuple(field.name for field in fields(InputDescription))


def describe_input(origin: InputDescription | Source) -> dict[str, Any]:
    """The fields of an `InputDescription`."""
    description = {name: getattr(origin, name) for name in _FIELD_NAMES}
    return description | {"input_options": dict(origin.input_options) if origin.input_options else None}


def check_same_input(first: InputDescription | Source, second: InputDescription | Source) -> None:
    """Refuse to combine rows whose features mean different things."""
    if first.preprocess != second.preprocess:
        raise InputError(
            f"Cannot combine rows with preprocess={first.preprocess!r} and preprocess={second.preprocess!r}; "
            "use one value for all of them."
        )
    if first.feature_shape and second.feature_shape and first.feature_shape != second.feature_shape:
        raise InputError(
            f"Cannot combine samples of shape {first.feature_shape} and {second.feature_shape}; "
            "give all of them the same feature axes."
        )


class PreprocessedSource(Source):
    """Describes `raw` as it is after `preprocessing`, which an executor applies on its backend."""

    preprocessing: Preprocessing

    def __init__(self, raw: Source, preprocessing: Preprocessing) -> None:
        self._raw, self.preprocessing, self.preprocess = raw, preprocessing, preprocessing.method
        self.copy_metadata(raw)
        self.dtype, self.data_backend = preprocessing.get_dtype(raw.dtype), raw.data_backend
        self.rereadable, self.distributed, self.weights = raw.rereadable, raw.distributed, raw.weights
        if (columns := preprocessing.columns) is not None:
            self.n_features = len(columns)
            self.feature_names = raw.feature_names and tuple(raw.feature_names[i] for i in columns)

    @property
    def raw(self) -> Source:
        return self._raw

    @property
    def expected_rows(self) -> int | None:
        return self._raw.expected_rows

    def iter_chunks(self, max_bytes: int) -> Iterator[Chunk]:
        chunks = self._raw.iter_chunks(max_bytes)
        return itertools.chain.from_iterable(
            self.preprocessing.iter_subchunks(c, self.data_backend) for c in chunks
        )

    def restore_result(self, result: Any) -> Any:
        return self._raw.restore_result(result)


def preprocess_source(source: Source, method: str | None, columns: np.ndarray | None) -> Source:
    """`source` after `method`, with only the features at the indices `columns`."""
    if method is None and columns is None:
        return source
    return PreprocessedSource(source, Preprocessing(method, columns))
