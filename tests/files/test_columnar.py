"""Parquet and Arrow IPC."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpupca.errors import BudgetError, InputError
from gpupca.sources.files import open_files, parquet, prefetch
from tests.files.helpers import (
    NAMES,
    X,
    make_list_array,
    read_labels,
    read_matrix,
    write_content,
    write_format,
    write_ipc,
)
from tests.reference import make_gaussian


def open_table(tmp_path, content, **options):
    pq.write_table(pa.table(content), tmp_path / "a.parquet", row_group_size=100)
    return open_files(tmp_path / "a.parquet", **options)


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float16()), pa.large_list(pa.int8()), pa.list_(pa.float32(), 6)]
)
def test_parquet_vectors_keep_their_type_and_other_columns_are_labels(tmp_path, kind):
    rest = {
        "id": np.arange(300, dtype="u2"),
        "score": X[:, 0],
        "tags": [["x"]] * 300,
        "meta": [{"k": 1}] * 300,
    }
    source = open_table(tmp_path, {"v": make_list_array(np.round(X)).cast(kind)} | rest)
    np.testing.assert_array_equal(read_matrix(source, 3000), np.round(X))
    assert source.dtype == kind.value_type.to_pandas_dtype()
    assert pa.concat_tables(chunk.labels for chunk in source.iter_chunks(3000)) == pa.table(rest)


def test_parquet_nulls_become_nan(tmp_path):
    source = open_table(tmp_path, {"v": [None, [1, None], [3, 4]]})
    np.testing.assert_array_equal(read_matrix(source), [[np.nan, np.nan], [1, np.nan], [3, 4]])
    source = open_table(tmp_path, {"a": [1, None], "b": pa.array([2, 3]).cast(pa.decimal128(22, 2))})
    np.testing.assert_array_equal(read_matrix(source), [[1, 2], [np.nan, 3]])


def test_parquet_integers_keep_every_digit(tmp_path):
    assert read_matrix(open_table(tmp_path, {"a": [2**60 + 1, 5], "b": [1, 2]})).tolist() == [
        [2**60 + 1, 1],
        [5, 2],
    ]


def test_parquet_errors(tmp_path):
    with pytest.raises(InputError, match="row 250 has 3 values and the first vector has 2"):
        read_matrix(open_table(tmp_path, {"v": [[1.0, 2.0]] * 250 + [[1.0, 2.0, 3.0], [1.0]]}))
    two = {"u": make_list_array(X), "v": make_list_array(X[:, :2]), "a": X[:, 0], "name": ["x"] * 300}
    with pytest.raises(InputError, match="choose among 'u', 'v' with --key"):
        open_table(tmp_path, two)
    with pytest.raises(InputError, match="'name' holds string, not numbers"):
        open_table(tmp_path, two, columns=["a", "name"])
    assert open_table(tmp_path, two, columns=["v"]).n_features == 2
    assert open_table(tmp_path, two, columns=["a"]).feature_names == ("a",)
    assert open_table(tmp_path, two, exclude=["u"]).n_features == 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ([[1, 2]] * 300, "--key v to analyse the lists, or --exclude v"),
        (X[:, None].tolist(), "'v' holds vectors, but nested"),
        ([{"values": row} for row in X.tolist()], "'v' holds vectors, but nested"),
    ],
    ids=["tags", "nested", "struct"],
)
def test_parquet_with_ambiguous_vectors_is_an_error(tmp_path, other, message):
    content = dict(zip(NAMES, X.T, strict=True)) | {"v": other}
    with pytest.raises(InputError, match=message):
        open_table(tmp_path, content)
    np.testing.assert_array_equal(read_matrix(open_table(tmp_path, content, exclude=["v"])), X)


def test_parquet_tensors_are_vectors(tmp_path):
    source = open_table(tmp_path, {"v": pa.FixedShapeTensorArray.from_numpy_ndarray(X), "class": [1] * 300})
    np.testing.assert_array_equal(read_matrix(source, 3000), X)


def test_parquet_from_pandas_keeps_its_index_and_ids_as_labels(tmp_path):
    frame = pd.DataFrame(X, columns=NAMES, index=pd.Index(np.arange(300) ** 2, name="key"))
    frame.assign(user_id=1, kind=pd.Categorical([3, 5] * 150)).to_parquet(tmp_path / "a.parquet")
    source = open_files(tmp_path / "a.parquet")
    assert (source.feature_names, source.dtype) == (tuple(NAMES), np.float32)
    np.testing.assert_array_equal(read_matrix(source, 3000), X)
    assert read_labels(source, 3000) == {"user_id": [1] * 300, "kind": [3, 5] * 150, "key": list(frame.index)}


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table(table), path, row_group_size=100, **options)
    else:
        write_ipc(path, pa.table(table), pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file)
    return path


each_format = pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.arrows"])


@each_format
@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.large_list(pa.int8()), pa.list_(pa.int64(), 2)])
def test_null_and_empty_vectors_are_missing(tmp_path, name, kind):
    empty = None if pa.types.is_fixed_size_list(kind) else []
    path = write_table(tmp_path / name, {"v": pa.array([None] * 150 + [empty, [1, None], [3, 4]], kind)})
    np.testing.assert_array_equal(read_matrix(open_files(path)), [[np.nan] * 2] * 151 + [[1, np.nan], [3, 4]])


@each_format
@pytest.mark.parametrize(
    "nulls", [pa.nulls(2), pa.array([[], None]), pa.nulls(2, pa.list_(pa.float32()))], ids=str
)
def test_a_shard_of_null_vectors_takes_the_length_of_the_others(tmp_path, name, nulls):
    first = write_table(tmp_path / "0" / name, {"id": [0, 1], "v": nulls})
    write_table(tmp_path / "1" / name, {"id": [2, 3], "v": make_list_array(X[:2])})
    source = open_files(tmp_path)
    np.testing.assert_array_equal(read_matrix(source), np.r_[np.full((2, 6), np.nan), X[:2]])
    assert read_labels(source) == {"id": [0, 1, 2, 3]}
    np.testing.assert_array_equal(
        read_matrix(open_files(first, fitted_feature_count=6)), np.full((2, 6), np.nan)
    )
    with pytest.raises(InputError, match="only null or empty vectors"):
        open_files(first, key="v")


@pytest.mark.parametrize(
    ("name", "options"), [("a.parquet", {}), ("a.parquet", {"write_statistics": False}), ("a.arrow", {})]
)
@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64(), pa.decimal128(38)], ids=str)
def test_large_integers_beside_floats_are_refused_across_shards(tmp_path, name, options, kind):
    for index, value in enumerate([2**60, 2**60 + 100]):  # each shard is constant
        write_table(
            tmp_path / str(index) / name, {"t": pa.array([value] * 300, kind), "x": X[:, 0]}, **options
        )
    with pytest.raises(InputError, match=r"'t' holds integers near 1\.15e\+18 that differ by only 100"):
        open_files(tmp_path)
    assert open_files(tmp_path, exclude=["t"]).n_features == 1
    write_table(tmp_path / "2" / name, {"t": pa.array([0] * 300, kind), "x": X[:, 0]}, **options)
    assert open_files(tmp_path).n_features == 2


@pytest.mark.parametrize("values", [[2**60, None, 2**60 + 1], [[2**60, 0], None, [2**60 + 1, 9]]])
def test_large_integers_beside_nulls_are_refused(tmp_path, values):
    with pytest.raises(InputError, match="differ by only 1"):
        open_table(tmp_path, {"t": values})


def make_spark_vectors(data):
    """Dense and sparse vectors alternate, as VectorAssembler chooses for each row."""
    rows = [
        {"type": 1, "values": row.tolist()}
        if index % 2
        else {
            "type": 0,
            "size": len(row),
            "indices": row.nonzero()[0].tolist(),
            "values": row[row != 0].tolist(),
        }
        for index, row in enumerate(data)
    ]
    types = {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
    return pa.array([*rows, None], pa.struct(types))


@each_format
def test_spark_vectors(tmp_path, name):
    for data, rows in [
        (X, slice(None)),
        (X, slice(1, None, 2)),
        (np.c_[X, np.zeros((300, 99))], slice(0, None, 2)),
    ]:
        column = make_spark_vectors(data).take([*range(300)[rows], 300])
        source = open_files(write_table(tmp_path / name, {"features": column, "label": np.ones(len(column))}))
        np.testing.assert_array_equal(read_matrix(source, 20_000), np.r_[data[rows], [data[0] * np.nan]])
        assert (source.label_names, source.density is None) == (("label",), data is X)
    corrupt = pa.array([{"type": 0, "size": 3, "indices": [3], "values": [1.0]}], column.type)
    with pytest.raises(InputError, match="indices that do not match"):
        read_matrix(open_files(write_table(tmp_path / name, {"features": corrupt})))


def test_files_from_polars(tmp_path):
    frame = pl.DataFrame({"text": ["a longer text than a view holds", None] * 150, "v": X})
    frame = frame.with_columns(kind=pl.col("text").cast(pl.Categorical))
    for name, save in {
        "a.feather": frame.write_ipc,
        "a.arrows": frame.write_ipc_stream,
        "a.parquet": frame.write_parquet,
    }.items():
        save(tmp_path / name)
        source = open_files(tmp_path / name)
        np.testing.assert_array_equal(read_matrix(source, 20_000), X)
        assert read_labels(source, 20_000) == frame.drop("v").to_dict(as_series=False)


def test_a_record_batch_over_the_budget_is_refused(tmp_path):
    with pytest.raises(BudgetError, match="smaller batches"):
        open_files(write_format(tmp_path, "file.arrow"), memory=2000)


def test_hugging_face_directories(tmp_path):
    features = {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}
    metadata = {b"huggingface": json.dumps({"info": {"features": features}}).encode()}
    table = pa.table({"a": X[:, 0], "b": X[:, 1], "label": [0, 1] * 150}, metadata=metadata)
    for split in ("train", "test"):
        write_content(tmp_path / split / "dataset_info.json", "{}")
        write_content(
            tmp_path / split / "state.json", json.dumps({"_data_files": [{"filename": "data-0.arrow"}]})
        )
        for name in ("data-0.arrow", "cache-1f.arrow"):
            write_ipc(tmp_path / split / name, table, pa.ipc.new_stream)
    source = open_files(tmp_path / "train")
    np.testing.assert_array_equal(read_matrix(source), X[:, :2])
    assert (source.label_names, source.label_schema.metadata) == (("label",), metadata)
    write_content(tmp_path / "dataset_dict.json", json.dumps({"splits": ["train", "test"]}))
    with pytest.raises(InputError, match="holds the splits 'train', 'test'"):
        open_files(tmp_path)


def test_a_named_range_index_and_other_lists_are_labels(tmp_path):
    frame = pd.DataFrame({"v": list(X), "tokens": [[1, 2]] * 300}, pd.RangeIndex(10, 610, 2, name="document"))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=70)
    source = open_files(tmp_path / "a.parquet", key="v")
    assert read_labels(source, 5000) == {"document": list(frame.index), "tokens": [[1, 2]] * 300}
    assert read_labels(source.select_labels(["document"]), 5000) == {"document": list(frame.index)}


def test_a_float_column_named_index_is_a_feature(tmp_path):
    assert open_table(tmp_path, {"index": X[:, 0], "id": np.arange(300.0)}).feature_names == ("index",)


def test_partition_keys_are_labels(tmp_path):
    table = pa.table(
        {"lang": ["en", "pt/BR", None] * 100, "year": [2024] * 300, "id": range(300), "v": make_list_array(X)}
    )
    pq.write_to_dataset(table, tmp_path, ["lang", "year"])
    for paths in (tmp_path, tmp_path / "*" / "*" / "*.parquet"):
        source = open_files(paths, exclude=["year"])
        actual = pa.table(read_labels(source)).sort_by("id").select(["lang", "year", "id"])
        assert actual == table.drop_columns("v")


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}]
)
def test_repeated_labels_count_toward_the_chunk_size(tmp_path, options):
    content = {"v": make_list_array(X), "text": ["x" * 4000] * 300, "parts": [["", "y" * 2000]] * 300}
    chunks = list(open_files(write_table(tmp_path / "a.parquet", content, **options)).iter_chunks(100_000))
    assert sum(len(chunk.labels) for chunk in chunks) == 300
    assert max(chunk.labels.nbytes for chunk in chunks) <= 100_000


@pytest.fixture
def page_runs(monkeypatch):
    """The runs of pages into which row groups are split, as on a machine with 4 cores."""
    runs, find_page_runs = [], parquet.find_page_runs
    for module in (parquet, prefetch):
        monkeypatch.setattr(module, "get_thread_count", lambda: 4)
    monkeypatch.setattr(
        parquet, "find_page_runs", lambda *args: runs.extend(found := find_page_runs(*args)) or found
    )
    return runs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zstd", "data_page_version": "2.0", "write_page_checksum": True},
        {"use_dictionary": False, "compression": "none", "write_page_index": True},
        {"dictionary_pagesize_limit": 4000, "write_batch_size": 100},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.list_(pa.float32(), 24)], ids=str)
def test_one_row_group_is_decoded_in_parallel(tmp_path, page_runs, options, kind):
    data, path = make_gaussian(6000, 24).astype(np.float32), tmp_path / "a.parquet"
    for content in ({}, {"id": list(map(str, range(6000)))}):
        pq.write_table(
            pa.table(content | {"v": make_list_array(data).cast(kind)}), path, data_page_size=5000, **options
        )
        source = open_files(path, memory="1GB")
        np.testing.assert_array_equal(read_matrix(source, 100_000), data)
        assert not content or read_labels(source, 100_000) == content
    assert len(page_runs) > 10


def test_vectors_of_unequal_length_are_found_in_parallel(tmp_path, page_runs):
    offsets = np.arange(6001, dtype="i4") * 24
    offsets[1000:5000] += 24  # one vector is twice as long, and a later one is empty
    for last_offset in (offsets[4999], offsets[4999] - 1):
        offsets[4999] = last_offset
        column = pa.ListArray.from_arrays(offsets, make_gaussian(6000, 24).ravel())
        pq.write_table(pa.table({"v": column}), tmp_path / "a.parquet", data_page_size=5000)
        with pytest.raises(InputError, match="row 999 has 48 values"):
            read_matrix(open_files(tmp_path / "a.parquet", memory="1GB"), 100_000)
    assert page_runs
