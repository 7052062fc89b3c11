"""Checks over a whole pass for numbers that are not data: codes of missing values, and totals."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpupca.errors import InputError
from gpupca.sources.files.batches import Batch

_TOTAL = re.compile(r"\W*((grand )?totals?|sum)\W*", re.IGNORECASE)
_MEAN = re.compile(r"\W*(mean|average|avg)\W*", re.IGNORECASE)
_SUMMED_COLUMN_COUNT = 16  # enough to recognise a total
_FILL_VALUES = (-999, -999.9, -999.25, -999.99, -9999, -9999.9, -99999, -32768)
_GENOTYPES, _GENOTYPE_CODES = {0, 1, 2}, {9, -9}


def apply_na_values(batches: Iterable[Batch], codes: Sequence[float]) -> Iterator[Batch]:
    """Yield `batches` with NaN for the numbers `codes`, however a cell writes them."""
    for batch in batches:
        yield replace(batch, values=np.where(np.isin(batch.values, codes), np.nan, batch.values))


def reject_missing_codes(batches: Iterable[Batch], path: str) -> Iterator[Batch]:
    """Yield `batches`, then raise if they hold 9 among genotypes, or -999 far below the rest of a column."""
    low, low_without_fills, distinct, cell_count = np.inf, np.inf, set[float](), 0
    for batch in batches:
        values = np.asarray(batch.values)
        low, cell_count = np.fmin(low, minima := np.fmin.reduce(values)), cell_count + values.size
        if np.isin(minima, _FILL_VALUES).any():
            minima = np.fmin.reduce(values, initial=np.inf, where=~np.isin(values, _FILL_VALUES))
        low_without_fills = np.fmin(low_without_fills, minima)
        for rows in (values[:1], values):  # the first row usually rules genotypes out
            if distinct <= _GENOTYPES | _GENOTYPE_CODES:
                distinct.update(np.unique(rows[~np.isnan(rows)])[:6].tolist())
        yield batch
    is_fill = np.isin(low, _FILL_VALUES) & (low / 5 < low_without_fills) & np.isfinite(low_without_fills)
    codes = set(np.extract(is_fill, low).tolist())
    if cell_count >= 20 and len(distinct & _GENOTYPES) > 1 and distinct <= _GENOTYPES | _GENOTYPE_CODES:
        codes = distinct & _GENOTYPE_CODES
    if listed := ",".join(f"{code:g}" for code in sorted(codes, reverse=True)):
        raise InputError(
            f"{path} holds {listed}, far from its other values. Pass --na-values {listed} if that is the code "
            "of a missing value, or --na-values NA to analyse it as a number."
        )


def _has_unique_label(last: Batch, pattern: re.Pattern[str]) -> bool:
    """Whether only the last row has such a label, unlike a grade "average" that other rows share."""
    labels = ((array, array[-1].as_py()) for array in last.labels.values())
    return any(pattern.fullmatch(label) and array.to_pylist().count(label) == 1 for array, label in labels)


def reject_summary_row(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield `batches`, then raise if the last row is the total or the mean of the others."""
    sums, nonzero_counts, row_count, last = np.zeros(1), np.zeros(1), 0, None
    for last in batches:
        columns = np.asarray(last.values)[:, :_SUMMED_COLUMN_COUNT]
        with np.errstate(all="ignore"):
            totals = columns.sum(axis=0)
            sums = sums + (np.nansum(columns, axis=0) if np.isnan(totals).any() else totals)
        row_count += last.row_count
        if nonzero_counts.min() < 10:
            nonzero_counts = nonzero_counts + np.count_nonzero(abs(columns) > 0, axis=0)
        yield last
    if last is None:
        return
    values = np.nan_to_num(columns[-1])
    is_mean = _has_unique_label(last, _MEAN)
    is_labelled = is_mean or _has_unique_label(last, _TOTAL)
    is_informative = (values != 0) & (nonzero_counts > (2 if is_labelled else 8))
    with np.errstate(all="ignore"):
        expected = (sums - values) / (row_count - 1 if is_mean else 1)
        matches = np.isclose(expected, values, rtol=1e-2 if is_labelled else 1e-6, atol=0)[is_informative]
    if matches.any() if is_labelled and not is_mean else len(matches) > 1 and matches.all():
        raise InputError(
            f"{last.locate(last.row_count - 1)} is the {'mean' if is_mean else 'total'} of the rows above it, not a "
            "sample; remove that row."
        )
