"""Data frames: labels, mixed dtypes, nulls, vector columns and sparse columns."""

import itertools
from decimal import Decimal

import numpy as np
import pytest

import gpupca
from gpupca.errors import InputError
from gpupca.sources import open_source
from tests.hard_inputs import B, make_sparse
from tests.reference import assert_matches, compute_reference, make_gaussian
from tests.sources.memory import measure_pass_memory, read_chunks

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("mixed", [False, True])
def test_frames_are_matched_by_name(mixed, library, device):
    columns = dict(zip("abcde", B.T, strict=True))
    if mixed:
        columns |= {"a": np.rint(B[:, 0]).astype("i4"), "e": B[:, 4] > 0}
    X, frame = np.column_stack(list(columns.values())), FRAMES[library]
    model = gpupca.fit(frame(columns), device=device)
    assert model.feature_names == tuple("abcde")
    assert_matches(model, X)
    shuffled = {"note": ["text"] * 2000} | {name: columns[name] for name in "baced"}
    np.testing.assert_allclose(
        model.transform(frame(shuffled), device=device), compute_reference(X).compute_scores(), atol=1e-9
    )
    with pytest.raises(ValueError, match=r"lacks the column\(s\) 'c'"):
        model.transform(frame({name: columns[name] for name in "abde"}))
    with pytest.raises(ValueError, match="'note' are not numeric"):
        gpupca.fit(frame(shuffled))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(
            {"a": pd.array([1, None, 4, 2], "Int64"), "b": pd.array([True, False, True, False], "boolean")}
        ),
        pd.DataFrame({"a": pd.array([1, None, 4, 2], "Float64"), "b": [1, 0, 1, 0]}),
        pd.DataFrame({"a": np.array([1, None, 4, 2], object), "b": [1, 0, 1, 0]}),
        pl.DataFrame({"a": [1, None, 4, 2], "b": [1, 0, 1, 0]}),
        pa.table({"a": [1, None, 4, 2], "b": [1, 0, 1, 0]}),
    ],
)
def test_nulls_in_frames_are_missing_values(frame):
    with pytest.raises(ValueError, match=r"row 1, column 0 \('a'\)"):
        gpupca.fit(frame)
    assert_matches(gpupca.fit(frame, missing="drop"), np.array([[1.0, 1], [4, 1], [2, 0]]))


def test_a_frame_with_features_in_rows_is_named_by_its_index():
    frame = pd.DataFrame(B.T, index=list("abcde"))
    model = gpupca.fit(frame, features="rows")
    assert model.feature_names == tuple("abcde")
    np.testing.assert_allclose(
        model.transform(frame.iloc[::-1]), compute_reference(B).compute_scores().T, atol=1e-9
    )


def test_repeated_names_are_never_matched_by_guessing():
    model = gpupca.fit(pd.DataFrame(B, columns=list("aabcd")))
    with pytest.raises(ValueError, match="names repeat"):
        model.transform(pd.DataFrame(B, columns=list("abacd")))


def test_bytes_beside_float16_are_exact():
    frame = pd.DataFrame({"a": B[:, 0].astype("f2"), "b": (200 + (np.arange(2000) % 300 == 0)).astype("u1")})
    assert_matches(gpupca.fit(frame), frame.to_numpy("f4"))


def test_huge_integers_are_refused_where_float64_would_round_them_away():
    small = np.rint(B[:, 0]).astype("i8")
    masked = np.ma.masked_equal(np.c_[small, small[::-1]] + 2**60, 2**60)
    for data in pd.DataFrame({"a": small + 2**60, "b": B[:, 1]}), masked:
        with pytest.raises(ValueError, match=r"Column ('a'|0) .* subtract \d+ from it"):
            gpupca.fit(data, missing="drop")
    nanoseconds = small * 10**12 + 2**60
    assert_matches(gpupca.fit(pd.DataFrame({"a": nanoseconds, "b": B[:, 1]}), 1), np.c_[nanoseconds, B[:, 1]])


@pytest.mark.parametrize("library", FRAMES)
def test_huge_integers_are_refused_at_every_entry(library):
    columns = {"a": 2**60 + np.arange(100), "b": B[:100, 1]}
    frame = FRAMES[library](columns)
    single_rows = [frame[row : row + 1] for row in range(100)]
    calls = [
        lambda: gpupca.fit([frame[:50], frame[50:]]),
        lambda: gpupca.fit(single_rows),
        lambda: gpupca.fit(iter(single_rows)),
        lambda: gpupca.covariance(frame),
        lambda: gpupca.accumulate(frame),
        lambda: gpupca.PCA().partial_fit(frame),
        lambda: gpupca.fit(B[:, :2]).transform(frame),
    ]
    for call in calls:
        with pytest.raises(InputError, match=rf"Column 'a' .* subtract {2**60} from it"):
            call()


def test_blocks_that_span_little_of_a_wide_integer_column_are_accepted():
    frame = pd.DataFrame({"a": 2**60 + np.arange(2000) * 10**9, "b": B[:, 1]})
    blocks = [frame[start : start + 40] for start in range(0, 2000, 40)]
    for data in blocks, iter(blocks):
        assert_matches(gpupca.fit(data, 1), frame.to_numpy())


@pytest.mark.parametrize(
    "labels",
    [
        [2020, 2021, 2022],
        [0, 1, 2],
        [0.5, "b", 3],
        pd.date_range("2020", periods=3),
        pd.MultiIndex.from_tuples([("x", 1), ("x", 2), ("y", 1)]),
    ],
    ids=["integers", "default", "mixed", "dates", "tuples"],
)
def test_labels_of_any_type_are_matched(labels):
    X = B[:200, :3]
    frame = pd.DataFrame(X, columns=labels)
    reordered = frame.iloc[:, [2, 0, 1]]
    np.testing.assert_allclose(
        gpupca.fit(frame).transform(reordered), compute_reference(X).compute_scores(), atol=1e-9
    )
    assert_matches(gpupca.fit([frame[:90], reordered[90:]]), X)
    assert_matches(gpupca.fit(gpupca.accumulate(frame[:90]).merge(gpupca.accumulate(reordered[90:]))), X)


def test_default_labels_are_matched_to_names_by_position(tmp_path):
    unnamed, named = pd.DataFrame(B), pd.DataFrame(B, columns=list("abcde"))
    named.to_parquet(tmp_path / "named.parquet")
    for fitted, given in (unnamed, named), (named, unnamed), (unnamed, tmp_path / "named.parquet"):
        np.testing.assert_allclose(
            gpupca.fit(fitted).transform(given), compute_reference(B).compute_scores(), atol=1e-9
        )


def test_long_columns_are_converted_and_checked():
    integers = np.arange(6000) % 17
    frame = pd.DataFrame({"a": integers, "b": make_gaussian(6000, 1)[:, 0].astype("f4")})
    assert_matches(gpupca.fit(frame, memory="1MB"), frame.to_numpy("f8"))
    np.testing.assert_array_equal(
        next(read_chunks(frame, 1 << 20, features="rows")).data, frame.to_numpy("f8").T
    )
    with pytest.raises(InputError, match="Column 'a'"):
        gpupca.fit(frame.assign(a=integers + 2**60))


def test_series_in_a_list_of_rows_are_matched_by_label():
    rows = [pd.Series(row, list("abcde"))[:: (-1) ** index] for index, row in enumerate(B[:20])]
    assert_matches(gpupca.fit(rows), B[:20])


def test_a_frame_column_is_a_mask_or_weights():
    model = gpupca.fit(B[:4], mask=pd.Series([True] * 2 + [False] * 3), sample_weight=range(4))
    assert_matches(model, np.repeat(B[:4, :2], range(4), axis=0))


COUNTS = np.arange(60) ** 2 % 17
VALUES = B[:60, 1]
UNUSUAL_COLUMNS = {
    "big-endian": lambda: pd.DataFrame({"a": COUNTS.astype(">i4"), "b": VALUES}),
    "decimal objects": lambda: pd.DataFrame({"a": [Decimal(int(n)) for n in COUNTS], "b": VALUES}),
    "Arrow-backed": lambda: pd.DataFrame({"a": pd.array(COUNTS, "int64[pyarrow]"), "b": VALUES}),
    "longdouble": lambda: pd.DataFrame({"a": COUNTS.astype(np.longdouble), "b": VALUES}),
    "sparse, filled with 1": lambda: pd.DataFrame(
        {"a": pd.arrays.SparseArray(COUNTS, fill_value=1), "b": VALUES}
    ),
    "Int128": lambda: pl.DataFrame({"a": pl.Series(COUNTS).cast(pl.Int128), "b": VALUES}),
    "Decimal": lambda: pl.DataFrame({"a": pl.Series(COUNTS).cast(pl.Decimal(9, 2)), "b": VALUES}),
    "record batch": lambda: pa.record_batch({"a": COUNTS, "b": VALUES}),
    "record batch reader": lambda: pa.table({"a": COUNTS, "b": VALUES}).to_reader(max_chunksize=7),
}


@pytest.mark.parametrize("name", UNUSUAL_COLUMNS)
def test_unusual_column_types_are_read(name):
    assert_matches(gpupca.fit(UNUSUAL_COLUMNS[name]()), np.c_[COUNTS, VALUES])


@pytest.mark.parametrize(
    "column",
    [
        pd.array(COUNTS + 2**60, "Int64"),
        np.array([int(n) + 2**70 for n in COUNTS], object),
        pl.Series(COUNTS + 2**60).cast(pl.Int128),
        pl.Series([Decimal(10**15) + Decimal(int(n)) / 100 for n in COUNTS]),
    ],
    ids=["Int64", "objects", "Int128", "Decimal"],
)
def test_precise_column_types_are_not_rounded(column):
    library = pl if isinstance(column, pl.Series) else pd
    with pytest.raises(InputError, match=r"Column 'a' .* subtract"):
        gpupca.fit(library.DataFrame({"a": column, "b": VALUES}))


VECTOR_COLUMNS = {
    "pandas": lambda rows: pd.Series(rows),
    "pandas lists": lambda rows: pd.Series([row if row is None else row.tolist() for row in rows]),
    "pandas Arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows))),
    "polars list": lambda rows: pl.Series(pa.array(rows)),
    "polars array": lambda rows: pl.Series(pa.array(rows, pa.list_(pa.float64(), 5))),
    "pyarrow": lambda rows: pa.chunked_array([pa.array(rows[:25]), pa.array(rows[25:])]),
}


@pytest.mark.parametrize("name", VECTOR_COLUMNS)
def test_a_vector_column_is_the_data(name):
    X, make_column, make_frame = B[:60], VECTOR_COLUMNS[name], FRAMES[name.split()[0]]
    column = make_column(list(X))
    for data in column, make_frame({"id": COUNTS, "text": ["a"] * 60, "embedding": column}):
        assert_matches(gpupca.fit(data), X)
    assert_matches(gpupca.fit(column, memory="20kB", solver="covariance"), X)
    assert_matches(gpupca.fit(make_column([X[0], None, *X[1:]]), missing="drop"), X)
    with pytest.raises(InputError, match="vector columns 'u', 'v'"):
        gpupca.fit(make_frame({"u": column, "v": column}))


@pytest.mark.parametrize("name", ["pandas", "polars list", "pyarrow"])
def test_a_vector_of_another_length_is_located(name):
    with pytest.raises(InputError, match=r"(row|item) 40 has"):
        gpupca.fit(VECTOR_COLUMNS[name]([*B[:40], B[40, :4]]))


@pytest.mark.parametrize("features", ["columns", "rows"])
@pytest.mark.parametrize("has_dense_column", [False, True])
def test_sparse_frames_stay_sparse(has_dense_column, features):
    X = make_sparse()[:300].toarray()
    frame = pd.DataFrame(X if features == "columns" else X.T).astype(pd.SparseDtype(float, 0))
    if has_dense_column:
        frame[0] = frame[0].sparse.to_dense()
    chunks = list(read_chunks(frame, 20_000, features=features))
    assert len(chunks) > 1
    assert {chunk.data.format for chunk in chunks} == {"csr"}
    np.testing.assert_array_equal(np.vstack([chunk.data.toarray() for chunk in chunks]), X)


@pytest.mark.parametrize("features", ["columns", "rows"])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_frame_is_not_copied_whole(mixed, features):
    X = make_gaussian(1000, 400)
    frame = pd.concat(
        [
            pd.DataFrame(X[:, :1]).astype("f4" if mixed else "f8"),
            pd.DataFrame(X[:, 1:], columns=range(1, 400)),
        ],
        axis=1,
    )
    assert measure_pass_memory(frame, 100_000, features=features) < X.nbytes / 4


@pytest.mark.parametrize("library", FRAMES)
def test_every_pair_of_column_dtypes_keeps_its_values(library):
    def make_values(code):
        dtype = np.dtype(code)
        return np.array([0, 1, min(np.iinfo(dtype).max, 2**52) if dtype.kind in "iu" else 0.1], dtype)

    for first, second in itertools.combinations_with_replacement(
        ["?", "u1", "i1", "i2", "u4", "i8", "u8", "f2", "f4", "f8"], 2
    ):
        columns = {"a": make_values(first), "b": make_values(second)}
        (chunk,) = open_source(FRAMES[library](columns)).iter_chunks(1000)
        np.testing.assert_array_equal(chunk.data.T, [values.astype("f8") for values in columns.values()])
