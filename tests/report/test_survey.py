"""The one pass behind the report: its sample, its outliers and their labels."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.io
import scipy.stats

import gpupca
from gpupca.diagnostics import survey
from gpupca.diagnostics.labels import LabelCollector
from gpupca.errors import BudgetError, InputError
from gpupca.sources import open_source
from tests.hard_inputs import make_read_only, replace_cell
from tests.memory import measure_peak_memory
from tests.reference import make_decaying, make_gaussian

X = make_read_only(make_decaying(60, 3))
COLUMNS = {
    "name": [f"n{i}" for i in range(60)],
    **dict(zip("abc", X.T, strict=True)),
    "kind": ["x", "y", None] * 20,
}


def test_the_sample_is_uniform_and_independent_of_chunk_sizes():
    data = make_gaussian(300_000, 2) * [2, 1]
    model = gpupca.fit(data)
    whole, cut = survey(model, data).sample, survey(model, iter(np.array_split(data, 7))).sample
    np.testing.assert_array_equal(whole.index, cut.index)
    assert len(set(whole.index)) == 3000
    assert scipy.stats.kstest(whole.index / len(data), "uniform").pvalue > 0.01
    np.testing.assert_allclose(whole.white, model.whiten(data[whole.index]), atol=1e-12)


def test_memory_does_not_grow_with_the_rows():
    block = make_gaussian(50_000, 4)
    model, peaks = gpupca.fit(block, 2), []
    for count in (2, 20):
        blocks = (block.copy() for _ in range(count))
        peaks.append(measure_peak_memory(partial(survey, model, blocks, tail=True, memory="20MB"))[1])
    assert peaks[1] < peaks[0] + 3 * block.nbytes


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "csv", "parquet"])
def test_labels_stay_with_their_rows(kind, tmp_path):
    frame = pd.DataFrame(COLUMNS)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet", index=False)
    frames = {"pandas": frame, "polars": pl.DataFrame(COLUMNS), "arrow": pa.table(COLUMNS)}
    result = survey(gpupca.fit(frame[["c", "a", "b"]], 2), frames.get(kind, tmp_path / f"t.{kind}"))
    assert (result.name_column, result.color_column) == ("name", "kind")
    for rows in (result.sample, result.t2_outliers, result.error_outliers):
        assert rows.labels == {name: [COLUMNS[name][i] for i in rows.index] for name in ("name", "kind")}


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_other_columns_of_a_frame_of_vectors_are_labels(make_frame):
    frame = make_frame({"id": list(range(60)), "text": COLUMNS["name"], "embedding": X.tolist()})
    rows = survey(gpupca.fit(frame, 2), frame).t2_outliers
    assert rows.labels == {"id": rows.index.tolist(), "text": [f"n{i}" for i in rows.index]}
    np.testing.assert_allclose(rows.t2, survey(gpupca.fit(X, 2), X).t2_outliers.t2)


def test_colour_by_a_feature_or_by_given_values():
    frame = pd.DataFrame(COLUMNS)
    model = gpupca.fit(frame[["a", "b", "c"]])
    sample = survey(model, frame, color="b").sample
    assert sample.labels["b"] == X[sample.index, 1].tolist()
    values = pd.Series(range(60), index=range(60, 0, -1), name="order")
    sample = survey(model, X, color=values).sample
    assert sample.labels == {"order": sample.index.tolist()}


def test_a_colour_feature_outside_the_mask_is_refused_before_the_fit():
    source = open_source(pd.DataFrame(X, columns=list("abc")), mask=np.array([True, False, True]))
    with pytest.raises(InputError, match="'b' is a feature that the mask leaves out"):
        LabelCollector(source, {}, "b")


def test_dropped_rows_are_counted_and_keep_the_others_indices():
    data = replace_cell(X, [0, 9], 1, np.nan)
    result = survey(gpupca.fit(data, missing="drop"), data)
    assert (result.n_rows, result.n_dropped) == (60, 2)
    assert set(result.sample.index) == set(range(60)) - {0, 9}


def test_features_in_rows():
    transposed, plain = survey(gpupca.fit(X.T, 2, features="rows"), X.T), survey(gpupca.fit(X, 2), X)
    np.testing.assert_allclose(transposed.sample.t2, plain.sample.t2)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pd.DataFrame(COLUMNS), {"color": "Kind"}, "no column 'Kind'.*'kind'"),
        (X, {"color": [1, 2]}, "2 values for 60 rows"),
        (iter([X]), {"color": [1, 2]}, "2 values for 60 rows"),
        (X, {"color": X}, "one value per row"),
        (X, {"k": 3}, "between 1 and the 2"),
        (X[:, :2], {}, "has 2 columns, and the model has 3"),
        (X * np.nan, {}, "All 60 rows have missing values"),
        (X * 1e200, {}, "overflows"),
    ],
)
def test_invalid_arguments(data, options, message):
    with pytest.raises(InputError, match=message):
        survey(gpupca.fit(X, 2, missing="drop"), data, **options)


def test_the_memory_budget_applies_to_opening_a_file(tmp_path):
    data = make_gaussian(20_000, 10)
    scipy.io.mmwrite(tmp_path / "dense.mtx", data)
    with pytest.raises(BudgetError):
        survey(gpupca.fit(data, 2), tmp_path / "dense.mtx", memory="2MB")
