"""The choice of feature and label columns, consistent across shards."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.base import format_names, match_names
from gpupca.sources.files.shard import OpenOptions, Shard

# What pandas, R and readr call the column of row labels.
_ROW_LABELS = r"|row[._ ]?names|unnamed: \d+(\.\d+)?|level_0|__index_level_\d+__|\.\.\.1"
_ID = re.compile(rf"{_ROW_LABELS}|#|id|index|.*[_ .-]id|(?-i:.*[a-z]I[dD])", re.IGNORECASE)

# Reasons why a column is not a feature.
ID, TEXT, EMPTY, BLANK = "ids", "not numbers", "empty", "nameless and empty"
CODES = "codes with leading zeros"
PACKED = "vectors"
AMBIGUOUS_ID = "ids with fractions"
# Columns that may be the intended data, so that they are an error unless the options decide.
_ERRORS = {
    PACKED: "holds vectors, but nested or as text. Save them as a flat list column in Parquet, or pass it to "
    "--exclude to analyse the others",
    AMBIGUOUS_ID: "is named like an id but holds fractions. Pass it to --exclude if it is a label, or list it "
    "in --columns if it is a feature",
}


def is_id_name(name: str) -> bool:
    return _ID.fullmatch(name) is not None


def classify_id_column(name: str, values: np.ndarray) -> str | None:
    """ID, AMBIGUOUS_ID or None (a feature), for a column whose `name` is an id's and whose first rows are `values`."""
    values = values[np.isfinite(values)]
    if not (values % 1).any() or re.fullmatch(_ROW_LABELS, name, re.IGNORECASE):
        return ID
    is_sorted = (values[1:] >= values[:-1]).all()  # like a float index that pandas has reset
    return None if name.lower() == "index" and not is_sorted else AMBIGUOUS_ID


@dataclass(frozen=True)
class Selection:
    shards: tuple[Shard, ...]
    feature_names: tuple[str, ...] | None
    label_types: dict[str, Any]  # pyarrow types, in the order of the output
    notes: list[str]


def resolve_columns(shards: Sequence[Shard], options: OpenOptions) -> Selection:
    """Select the columns of the first shard, and the same ones in the others."""
    nonempty = [shard for shard in shards if shard.n_rows != 0] or [shards[0]]
    first = nonempty[0]
    alignments = [_align_columns(first, shard) for shard in nonempty]
    features, reasons = _select_features(first, options, _merge_reasons(nonempty, alignments))
    all_extra_names = dict.fromkeys(name for shard in nonempty for name in shard.extra_label_types)
    extra_names = [name for name in all_extra_names if all(name in s.extra_label_types for s in nonempty)]
    others = [column for column, reason in sorted(reasons.items()) if reason != BLANK]
    labels = _name_labels(first, others, extra_names) if len(others) <= first.max_label_columns else {}
    for shard, indices in zip(nonempty, alignments, strict=True):
        shard.select_columns(
            features if indices == range(shard.width) else [indices[column] for column in features],
            {name: indices[column] for name, column in labels.items()},
        )
    types = {name: _unify_types([s.extra_label_types[name] for s in nonempty]) for name in extra_names}
    for name in labels:
        types[name] = _unify_types([shard.get_column_type(shard.label_columns[name]) for shard in nonempty])

    notes = [f"Label columns: {format_names(extra_names)}."] if extra_names else []
    if absent := [name for name in all_extra_names if name not in extra_names]:
        notes.append(f"Left out, since some files lack them: {format_names(absent)}.")
    for reason in dict.fromkeys(reasons[column] for column in others):
        titles = [get_column_title(first, i) or f"unnamed column {i}" for i in others if reasons[i] == reason]
        notes.append(f"{'Label columns' if labels else 'Left out'} ({reason}): {format_names(titles)}.")
    if counters := [get_column_title(first, i) for i in first.counter_columns if i in features]:
        notes.append(f"Analysed, though they only number the rows (see --exclude): {format_names(counters)}.")
    names = first.names and tuple(first.names[column] for column in features)
    return Selection(tuple(shards), options.names if names and options.names else names, types, notes)


def _align_columns(first: Shard, shard: Shard) -> Sequence[int]:
    """The index in `shard` of each column of `first`."""
    if first.names is not None and shard.names is not None and first.names != shard.names:
        expected, actual = ({name.casefold() for name in each.names or ()} for each in (first, shard))
        differences = {
            "lacks": [name for name in first.names if name.casefold() not in actual],
            "adds": [name for name in shard.names if name.casefold() not in expected],
        }
        if clauses := [f"{verb} {format_names(names)}" for verb, names in differences.items() if names]:
            raise InputError(
                f"{shard.path} does not have the columns of {first.path}: it {' and '.join(clauses)}. "
                "All files need the same columns."
            )
        if shard.width == first.width:
            return _find_columns(shard, first.names)
    if shard.width != first.width:
        raise InputError(
            f"{shard.path} has {shard.width} columns and {first.path} has {first.width}; "
            "all files need the same columns."
        )
    if (first.names is None) != (shard.names is None):
        named, unnamed = (shard, first) if first.names is None else (first, shard)
        raise InputError(
            f"{named.path} names its columns and {unnamed.path} does not, so they cannot be matched; "
            "give all files a header, or none."
        )
    return range(shard.width)


def _merge_reasons(shards: Sequence[Shard], alignments: Sequence[Sequence[int]]) -> dict[int, str]:
    """The columns that are a feature in no shard. Text in only some shards is an error when it is read."""
    pairs = list(zip(shards, alignments, strict=True))
    candidates = set()
    for shard, indices in pairs:
        if shard is shards[0] or CODES in shard.non_feature_reasons.values():
            candidates |= {indices.index(column) for column in shard.non_feature_reasons}
    merged = {}
    for column in sorted(candidates):
        reasons = [shard.non_feature_reasons.get(indices[column]) for shard, indices in pairs]
        if CODES in reasons:  # another shard's codes may have no leading zero by chance
            merged[column] = CODES
        elif all(reasons):
            merged[column] = str(min(reasons, key=lambda reason: reason in (EMPTY, BLANK)))
    return merged


def _select_features(
    shard: Shard, options: OpenOptions, reasons: dict[int, str]
) -> tuple[Sequence[int], dict[int, str]]:
    """The features, and the reason why each other column is not one."""
    non_columns = {*shard.extra_label_types, *shard.omitted_columns}
    excluded_names = [name for name in options.exclude if name not in non_columns]
    excluded = dict.fromkeys(_find_columns(shard, excluded_names), "excluded")
    reasons, default_reason = reasons | excluded, "not selected"
    features: Sequence[int] = range(shard.width)
    if options.names is not None and shard.names is not None:
        features, default_reason = _find_columns(shard, options.names), "not in the model"
    elif options.columns is not None and options.columns != (shard.key,):
        features = [column for column in _find_columns(shard, options.columns) if column not in excluded]
    elif reasons:
        for column, reason in reasons.items():
            if reason in _ERRORS:
                raise InputError(
                    f"{shard.path}: the column {get_column_title(shard, column)!r} {_ERRORS[reason]}."
                )
        features = [column for column in features if column not in reasons]
    if not features:
        examples = [
            f"{get_column_title(shard, i)[:40]!r}: {reason}" for i, reason in list(reasons.items())[:8]
        ]
        raise InputError(
            f"{shard.path} has no numeric columns to analyse ({'; '.join(examples) or 'it has none'}); "
            "name them with --columns or, for text, check --sep, --skip-rows and --na-values."
        )
    others = set(range(shard.width)).difference(features) if len(features) < shard.width else ()
    return features, {column: reasons.get(column, default_reason) for column in others}


def _find_columns(shard: Shard, requested: Sequence[str]) -> Sequence[int]:
    """The indices of columns given by name, in any letter case, or by index if `shard` has no names."""
    if not requested:
        return []
    if shard.names is None:
        invalid = [name for name in requested if not name.isdecimal() or int(name) >= shard.width]
        if invalid or len(set(requested)) < len(requested):
            raise InputError(
                f"{shard.path} has no column names, so {format_names(invalid or requested)} cannot be used; "
                f"give distinct positions from 0 to {shard.width - 1}."
            )
        return [int(name) for name in requested]
    if tuple(requested) == shard.names:
        return range(shard.width)
    defaults = [column for column in range(shard.width) if column not in shard.non_feature_reasons]
    if list(requested) == [shard.names[column] for column in defaults]:  # unambiguous even if names repeat
        return defaults
    exact, folded = set(shard.names), {name.casefold(): name for name in shard.names}
    respelled = [name if name in exact else folded.get(name.casefold(), name) for name in requested]
    return match_names(shard.names, respelled, shard.path)


def get_column_title(shard: Shard, column: int) -> str:
    return f"column_{column}" if shard.names is None else shard.names[column]


def _name_labels(shard: Shard, columns: Sequence[int], reserved: Sequence[str]) -> dict[str, int]:
    names = deduplicate_names([*reserved, *(get_column_title(shard, column) for column in columns)])
    return dict(zip(names[len(reserved) :], columns, strict=True))


def deduplicate_names(names: Sequence[str]) -> tuple[str, ...]:
    """`names` with duplicates numbered as anndata numbers them: a, a-1, a-2."""
    used, counts, result = set(names), dict[str, int](), []
    for name in names:
        unique = name
        while name in counts and unique in used:
            counts[name] += 1
            unique = f"{name}-{counts[name]}"
        counts.setdefault(name, 0)
        used.add(unique)
        result.append(unique)
    return tuple(result)


def _unify_types(types: Sequence[Any]) -> Any:
    import pyarrow as pa

    try:
        schemas = [pa.schema([("label", label_type)]) for label_type in dict.fromkeys(types)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()
