"""Each output format, read back by the library that its users have."""

import csv
import datetime
import decimal
import json
from pathlib import Path

import anndata
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpupca.sources.files.text import TextShard
from tests.cli.helpers import EXPECTED, B, expect_failure, expect_success, save_shards
from tests.files.helpers import make_list_array, write_format
from tests.reference import compute_reference

IDS = [f"{i:05}" for i in range(len(B))]
FRAME = pd.DataFrame(B, columns=list("abcde")).assign(id=IDS)
SMALL_BUDGET = "--memory 200kB"  # so that there are many chunks


def read_table(path):
    path = str(path)
    if path.endswith(".parquet"):
        return pd.read_parquet(path)
    if path.endswith(".h5ad"):
        data = anndata.read_h5ad(path)
        return data.obs.assign(PC1=data.obsm["X_pca"][:, 0], PC2=data.obsm["X_pca"][:, 1]).reset_index()
    return pd.read_csv(path, sep="\t" if ".tsv" in path else ",", dtype={"id": str})


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "parquet", "h5ad"])
@pytest.mark.parametrize("output", ["out.{}", "out/ --format {}"])
def test_ids_and_row_order_reach_the_output(suffix, output):
    Path("in").mkdir()
    for name, rows in (("p1", FRAME[:900]), ("p2", FRAME[:0]), ("p9", FRAME[900:901]), ("p10", FRAME[901:])):
        rows.to_csv(f"in/{name}.csv", index=False)
    summary = expect_success("reduce in -k 2 --memory 2MB -o", output.format(suffix))
    tables = [read_table(path) for path in summary["outputs"]]
    assert list(map(len, tables)) == ([900, 0, 1, 1099] if "/" in output else [2000])
    table = pd.concat([table for table in tables if len(table)])
    assert list(table) == ["id", "PC1", "PC2"] and list(table["id"]) == IDS
    np.testing.assert_allclose(table[["PC1", "PC2"]], EXPECTED.compute_scores(2), atol=1e-10)


@pytest.mark.parametrize(("stored", "result"), [("f2", "f4"), ("f4", "f4"), ("f8", "f8"), ("i2", "f8")])
def test_text_holds_the_same_numbers_as_npy(stored, result):
    np.save("b.npy", (B * 10).astype(stored))
    for name in ("out.npy", "out.csv"):
        expect_success("reduce b.npy -k 2 -o", name, SMALL_BUDGET)
    scores = np.load("out.npy")
    assert scores.dtype == result
    np.testing.assert_array_equal(read_table("out.csv").to_numpy(result), scores)


def test_a_directory_mirrors_the_shards():
    for day in ("in/day=1", "in/day=2"):
        Path(day).mkdir(parents=True)
    np.save("in/day=1/v1.0.npy", B[:500])
    np.save("in/day=2/v1.0.npy", B[500:])
    summary = expect_success("reduce in -k 2 -o new/out")
    assert summary["outputs"] == ["new/out/day=1/v1.0.npy", "new/out/day=2/v1.0.npy"]
    np.testing.assert_allclose(
        np.vstack(list(map(np.load, summary["outputs"]))), EXPECTED.compute_scores(2), atol=1e-10
    )


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a.fvecs", "a.npy"),
        ("list.parquet",) * 2,
        ("a.tsv.gz",) * 2,
        ("a.xlsx", "a.csv"),
        ("counts", "counts.h5ad"),
    ],
)
def test_the_format_of_a_directory_follows_the_input(name, written):
    assert expect_success("reduce", write_format(".", name), "-k 2 -o out/")["outputs"] == [f"out/{written}"]


def test_notices_of_what_is_not_written_or_not_replaced():
    FRAME.to_csv("t.csv", index=False)
    assert "'id' will not be in out.npy" in expect_success("reduce t.csv -o out.npy")["stderr"]
    save_shards()
    expect_success("reduce in -o out/")
    assert "also holds 'part2.npy'" in expect_success("reduce in/part0.npy in/part1.npy -o out/")["stderr"]


def test_csv_text_stays_text():
    safe = ["007", "-5", "+3.5e2", "-1,5", 'say "hi", then\ngo', "a=b", "", " x ", "é"]
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "-", '=HYPERLINK("a","b")', "-1\n=2"]
    labels = safe + formulas
    frame = pd.DataFrame(B[: len(labels), :2], columns=["=a", "b"]).assign(**{"@id": labels})
    frame.to_parquet("t.parquet")
    expect_success("denoise t.parquet -o out.csv")
    with open("out.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'@id", "'=a", "b"]
    assert [row[0] for row in rows] == safe + [f"'{text}" for text in formulas]
    expect_success("denoise t.parquet -o out.parquet")
    assert list(pd.read_parquet("out.parquet")["@id"]) == labels


def test_labels_of_every_type():
    labels = {
        "id": pa.array([2**62, None, -3]),
        "when": pa.array([datetime.date(2020, 1, day) for day in (1, 2, 3)]),
        "kind": pa.array(["=x", "y", None]).dictionary_encode(),
        "long": pa.array(["a", None, "a"], pa.large_string()),
        "tags": pa.array([["a"], [], None]),
        "a/b": pa.array([{"x": 1}, {"x": 2}, None]),
        "hash": pa.array([b"\xff\x00", b"\xfe", None]),
        "price": pa.array([decimal.Decimal("-1.50")] * 3),
        "ok": pa.array([True, None, False]),
        "nothing": pa.nulls(3),
    }
    pq.write_table(pa.table({**labels, "v": make_list_array(B[:3])}), "t.parquet")
    for suffix in ("parquet", "csv", "h5ad"):
        expect_success(f"reduce t.parquet -k 1 -o out.{suffix}")
    assert pq.read_table("out.parquet").drop_columns("PC1") == pq.read_table("t.parquet").drop_columns("v")
    first = next(csv.DictReader(Path("out.csv").read_text().splitlines()))
    expected = [str(2**62), "2020-01-01", "'=x", "a", '["a"]', '{"x": 1}', "ff00", "-1.50", "true", ""]
    assert list(first.values())[:-1] == expected
    obs = anndata.read_h5ad("out.h5ad").obs
    assert list(obs.iloc[0][["id", "when", "kind", "a_b", "ok"]]) == [
        2**62,
        "2020-01-01",
        "=x",
        '{"x": 1}',
        True,
    ]


def test_a_label_named_like_a_score_is_numbered():
    FRAME.rename(columns={"id": "PC1"}).to_parquet("t.parquet")
    expect_success("reduce t.parquet -k 2 -o out.parquet")
    table = pd.read_parquet("out.parquet")
    assert list(table) == ["PC1-1", "PC1", "PC2"] and list(table["PC1-1"]) == IDS


def test_vectors_in_one_column():
    pq.write_table(pa.table({"id": IDS, "embedding": make_list_array(B)}), "t.parquet")
    expect_success("reduce t.parquet -k 2 -o out.parquet --vector-column small", SMALL_BUDGET)
    np.testing.assert_allclose(
        np.stack(pd.read_parquet("out.parquet")["small"]), EXPECTED.compute_scores(2), atol=1e-10
    )
    expect_success("denoise t.parquet -o clean.parquet")
    np.testing.assert_allclose(np.stack(pd.read_parquet("clean.parquet")["embedding"]), B, atol=1e-10)


@pytest.mark.parametrize("missing_vector", [None, []])
def test_dropped_vectors_are_null(missing_vector):
    Path("in").mkdir()
    rows = [*B[:40].tolist(), missing_vector, *B[40:50].tolist()]
    for name, values in (("a", rows), ("b", [missing_vector] * 3)):
        vector_type = pa.list_(pa.float64())
        pq.write_table(
            pa.table({"id": IDS[: len(values)], "v": pa.array(values, vector_type)}), f"in/{name}.parquet"
        )
    expect_success("reduce in -k 2 --missing drop --vector-column v -o out/")
    scores = pq.read_table("out/a.parquet")["v"].to_pylist()
    assert scores.pop(40) is None and pq.read_table("out/b.parquet")["v"].to_pylist() == [None] * 3
    np.testing.assert_allclose(scores, compute_reference(B[:50]).compute_scores(2), atol=1e-10)


def test_parquet_keeps_metadata_of_the_written_columns():
    label = {"_type": "ClassLabel", "names": ["neg", "pos"]}
    features = {"label": label, "v": {"_type": "List", "length": 5}}
    fields = [
        pa.field("label", pa.int64(), metadata={"unit": "class"}),
        pa.field("v", pa.list_(pa.float64())),
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": features}}), "license": "CC0"}
    pq.write_table(pa.table([[0, 1] * 1000, make_list_array(B)], pa.schema(fields, metadata)), "t.parquet")
    expect_success("reduce t.parquet -k 2 --vector-column v -o out.parquet")
    schema = pq.read_schema("out.parquet")
    assert json.loads(schema.metadata[b"huggingface"]) == {"info": {"features": {"label": label}}}
    assert schema.metadata[b"license"] == b"CC0" and schema.field("label").metadata[b"unit"] == b"class"


def test_named_range_index_is_written():
    pd.DataFrame(B, pd.RangeIndex(100, 4100, 2, name="doc"), list("abcde")).to_parquet("t.parquet")
    expect_success("reduce t.parquet -k 2 -o out.parquet")
    assert list(pd.read_parquet("out.parquet")["doc"]) == list(range(100, 4100, 2))


@pytest.mark.parametrize("output", ["out/", "out.parquet"])
def test_partition_keys_are_read_back(output):
    frame = FRAME.assign(lang=["de"] * 500 + ["en"] * 1500)
    frame.to_parquet("in", partition_cols=["lang"], index=False)
    expect_success("reduce in -k 2 -o", output)
    table = pd.read_parquet(output)
    assert list(table["lang"]) == list(frame["lang"]) and list(table["id"]) == IDS


@pytest.mark.parametrize("suffix", ["npy", "csv", "parquet", "h5ad"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_dtype(suffix, dtype):
    np.save("b.npy", B)
    expect_success(f"reduce b.npy -k 2 --dtype {dtype} -o out.{suffix}")
    values = np.load("out.npy") if suffix == "npy" else read_table(f"out.{suffix}")[["PC1", "PC2"]].to_numpy()
    assert values.dtype == dtype or suffix == "csv"
    np.testing.assert_array_equal(values.astype(dtype), EXPECTED.compute_scores(2).astype(dtype))


@pytest.mark.parametrize(("dtype", "value"), [("float16", 7e4), ("float32", 1e39)])
def test_value_that_overflows_the_dtype(dtype, value):
    data = B.copy()
    data[1234, 0] = value
    np.save("b.npy", data)
    message = expect_failure("reduce b.npy -k 2 -o out.npy --dtype", dtype, SMALL_BUDGET)
    assert "PC1 of b.npy, row 1234" in message and f"overflows {dtype}" in message


@pytest.mark.parametrize(("names", "expected"), [("kind,id", ["kind", "id"]), ("id", ["id"]), ("", [])])
def test_keep_columns(names, expected):
    FRAME.assign(kind="oak", text="long").to_parquet("t.parquet")
    summary = expect_success(
        "reduce t.parquet -k 1 -o out.parquet --checkpoint ck", ["--keep-columns", names]
    )
    assert list(pd.read_parquet("out.parquet")) == [*expected, "PC1"] and summary["label_names"] == expected
    assert "choose among 'id', 'kind', 'text'" in expect_failure(
        "reduce t.parquet -o out.csv --keep-columns ID2"
    )
    assert "it is analysed" in expect_failure("reduce t.parquet -o out.csv --keep-columns a")


@pytest.fixture(params=["alone", "cluster"])
def scheduler(request):
    """Workers in this process share its in-memory file system."""
    if request.param == "alone":
        yield []
        return
    from tests.cluster.clusters import open_loopback_cluster

    with open_loopback_cluster(2, processes=False) as client:
        yield ["--scheduler", client.scheduler.address]


def test_outputs_at_a_url(tmp_path, scheduler):
    save_shards()
    url, system = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    summary = expect_success(f"reduce in -k 2 -o {url}/out/ --model {url}/m.npz", scheduler)
    assert len(system.find(url)) == 4
    scores = np.vstack([np.load(system.open(path)) for path in summary["outputs"][:3]])
    np.testing.assert_allclose(scores, EXPECTED.compute_scores(2), atol=1e-10)
    system.rm(url, recursive=True)


@pytest.mark.parametrize("checkpoint", ["", "--checkpoint ck"])
@pytest.mark.parametrize(("memory", "parses"), [("100MB", 1), ("100kB", 2)])
def test_text_is_parsed_once_if_it_fits(monkeypatch, memory, parses, checkpoint):
    calls, iter_batches = [], TextShard.iter_batches
    monkeypatch.setattr(TextShard, "iter_batches", lambda *args: calls.append(1) or iter_batches(*args))
    FRAME.to_csv("t.csv", index=False)
    expect_success("reduce t.csv -k 2 -o out.csv --memory", memory, checkpoint)
    assert len(calls) == parses
