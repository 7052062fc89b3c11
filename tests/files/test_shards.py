"""Finding files, combining shards, and prefetching."""

import os
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca.backends.threads import limit_threads
from gpupca.errors import InputError
from gpupca.sources.files import open_files
from gpupca.sources.files.text import TextShard
from tests.files.helpers import (
    X,
    format_table,
    make_list_array,
    read_labels,
    read_matrix,
    write_content,
    write_format,
)
from tests.reference import assert_matches


def test_directories_and_globs_are_read_in_natural_order(tmp_path):
    for name, part in {
        "p1.npy": X[:100],
        "p2.NPY": X[:0],
        "P3.npy": X[100:250],
        "p10/a.npy": X[250:],
    }.items():
        with write_content(tmp_path / name, "").open("wb") as file:
            np.save(file, part)
    for name in ("_SUCCESS", ".p1.npy.crc", "._p1.npy", "README.txt", "_temporary/p4.npy", "meta.json"):
        write_content(tmp_path / name, "junk")
    for paths in (tmp_path, str(tmp_path / "*")):
        source = open_files(paths)
        np.testing.assert_array_equal(read_matrix(source), X)
        assert [shard.n_rows for shard in source.shards] == [100, 0, 150, 50]
        assert source.notes == ("Skipped 'meta.json': not a known format.",)
    listed = open_files([tmp_path / "P3.npy", tmp_path / "_SUCCESS", tmp_path / "p1.npy"])
    np.testing.assert_array_equal(read_matrix(listed), np.r_[X[100:250], X[:100]])


def test_paths_that_name_no_data(tmp_path):
    with pytest.raises(InputError, match="holds no data files"):
        open_files(tmp_path)
    with pytest.raises(InputError, match=r"No file matches .*\*\.npy"):
        open_files(tmp_path / "*.npy")
    with pytest.raises(InputError, match=r"Cannot tell the format of .*a\.pkl"):
        open_files(write_content(tmp_path / "a.pkl", "x"))
    with pytest.raises(InputError, match="--key x names nothing"):
        open_files(write_format(tmp_path, "c.npy"), key="x")
    with pytest.raises(InputError, match=r"several formats, such as 'a\.csv', 'c\.npy'"):
        open_files(write_format(tmp_path, "a.csv").parent)


def test_shards_of_other_widths_or_truncated_are_refused_on_opening(tmp_path):
    for number, width in enumerate([5, 5, 4]):
        np.save(tmp_path / f"{number}.npy", X[:, :width])
    with pytest.raises(InputError, match=r"2\.npy has 4 columns and .*0\.npy has 5"):
        open_files(tmp_path)
    write_content(tmp_path / "2.npy", (tmp_path / "0.npy").read_bytes()[:3000])
    with pytest.raises(InputError, match=r"2\.npy is truncated"):
        open_files(tmp_path)


def test_headers_are_matched_by_name(tmp_path):
    write_content(tmp_path / "1.csv", "id,a,b\n1,2,3\n")
    write_content(tmp_path / "2.csv", "id,a,b\n")
    write_content(tmp_path / "3.csv", "b;ID;a\n6,5;04;5\n")
    source = open_files(tmp_path)
    assert (read_matrix(source).tolist(), read_labels(source)) == ([[2, 3], [5, 6.5]], {"id": ["1", "04"]})
    assert read_matrix(source.select_shard(2)).tolist() == [[5, 6.5]] and not list(
        source.select_shard(1).iter_chunks(1000)
    )
    write_content(tmp_path / "4.csv", "id,a,c\n1,2,3\n")
    with pytest.raises(InputError, match=r"4\.csv .*1\.csv: it lacks 'b' and adds 'c'"):
        open_files(tmp_path)
    write_content(tmp_path / "4.csv", "7,2,3\n")
    with pytest.raises(InputError, match=r"4\.csv does not, so they cannot be matched"):
        open_files(tmp_path)


def test_a_column_that_is_numeric_in_any_shard_is_never_dropped(tmp_path):
    write_content(tmp_path / "1.csv", "a,b\n1,\n")
    write_content(tmp_path / "2.csv", "a,b\n2,3\n")
    np.testing.assert_array_equal(read_matrix(open_files(tmp_path)), [[1, np.nan], [2, 3]])
    write_content(tmp_path / "1.csv", "a,b\n1,oops\n")
    with pytest.raises(InputError, match=r"1\.csv, line 2, column 'b': 'oops'"):
        read_matrix(open_files(tmp_path))


def test_codes_are_labels_though_only_one_shard_has_a_leading_zero(tmp_path):
    write_content(tmp_path / "1.csv", "zip,a\n94110,1\n")
    write_content(tmp_path / "2.csv", "a,zip\n2,\n3,02134\n4,100011234\n")
    assert read_labels(open_files(tmp_path)) == {"zip": ["94110", "", "02134", "100011234"]}


def test_shards_share_one_type_and_one_label_schema(tmp_path):
    parts = [
        (X[:2].astype("f2"), pa.nulls(2)),
        (X[2:4], pa.array([1, 2], "int8")),
        (X[4:6], pa.array([3, 400])),
    ]
    for number, (data, ids) in enumerate(parts):
        pq.write_table(pa.table({"id": ids, "v": make_list_array(data)}), tmp_path / f"{number}.parquet")
    source = open_files(tmp_path)
    chunks = list(source.iter_chunks(1 << 20))
    assert {(chunk.data.dtype, chunk.labels.schema) for chunk in chunks} == {(X.dtype, source.label_schema)}
    assert read_labels(source) == {"id": [None, None, 1, 2, 3, 400]}


def test_a_changed_file_has_another_fingerprint_and_is_not_read(tmp_path):
    for path in (
        write_format(tmp_path, "c.npy"),
        write_format(tmp_path, "a.zarr"),
        write_format(tmp_path, "counts"),
    ):
        source = open_files(path)
        before = source.shards[0].compute_fingerprint()
        assert open_files(path).shards[0].compute_fingerprint() == before
        os.utime(min(p for p in [path, *path.rglob("*")] if p.is_file()), (1, 1))
        assert source.shards[0].compute_fingerprint() != before
        with pytest.raises(InputError, match="changed while in use"):
            read_matrix(source)


@pytest.fixture
def parse_calls(monkeypatch):
    calls, iter_blocks = [], TextShard.iter_blocks
    monkeypatch.setattr(TextShard, "iter_blocks", lambda *args: calls.append(args) or iter_blocks(*args))
    return calls


@pytest.mark.parametrize(("memory", "parse_count"), [(40_000, 1), (20_000, 2)])
def test_a_table_is_parsed_once_if_it_fits_half_the_budget(tmp_path, parse_calls, memory, parse_count):
    source = open_files(write_content(tmp_path / "a.csv", format_table(X)), memory=memory)
    for _ in range(2):
        np.testing.assert_array_equal(read_matrix(source, 2000), X)
    assert len(parse_calls) == parse_count


def test_fit_and_transform_parse_once(tmp_path, parse_calls):
    source = open_files(write_content(tmp_path / "a.csv", format_table(X)))
    model = gpupca.fit(source, 2)
    np.testing.assert_allclose(model.transform(source), model.transform(X.astype(float)), atol=1e-12)
    assert len(parse_calls) == 1


def test_a_cap_on_threads_reaches_the_readers(tmp_path):
    with limit_threads(1):
        for _ in open_files(write_format(tmp_path, "groups.parquet")).iter_chunks(4000):
            assert not any(thread.name.startswith("gpupca-parse") for thread in threading.enumerate())


@pytest.mark.parametrize("name", ["c.npy", "groups.parquet", "csc.h5ad"])
def test_an_interrupted_pass_leaves_no_thread(tmp_path, name):
    source = open_files(write_format(tmp_path, name))
    with pytest.raises(KeyboardInterrupt):
        for _ in source.iter_chunks(2000):
            raise KeyboardInterrupt
    assert not [
        thread for thread in threading.enumerate() if thread.name.startswith(("gpupca-read", "gpupca-parse"))
    ]
    np.testing.assert_array_equal(read_matrix(source, 2000), X)


def test_integers_and_float16_are_combined_in_float32(tmp_path):
    counts = np.full((1000, 4), 200, np.uint8)
    counts[::200], counts[1::100, 1] = 201, 201
    np.save(tmp_path / "0.npy", counts)
    np.save(tmp_path / "1.npy", np.full((100, 4), 200, np.float16))
    expected = np.linalg.eigvalsh(np.cov(np.r_[counts, np.full((100, 4), 200)].T))[::-1]
    np.testing.assert_allclose(gpupca.fit(tmp_path, 2).explained_variance, expected[:2], rtol=1e-5)


def test_an_int64_shard_is_not_rounded_to_match_a_float_shard(tmp_path):
    np.save(tmp_path / "0.npy", 2**60 + np.arange(100).reshape(50, 2))
    np.save(tmp_path / "1.npy", np.full((50, 2), 2.0**60))
    with pytest.raises(InputError, match="differ by only 98"):
        open_files(tmp_path)


def test_a_file_is_read_once_whatever_leads_to_it(tmp_path):
    data = tmp_path / "data"
    (data / "v2").mkdir(parents=True)
    for path, rows in {
        data / "p0.npy": X[:100],
        data / "v2" / "p1.npy": X[100:],
        tmp_path / "other.npy": X,
    }.items():
        np.save(path, rows)
    for name, target in {
        "latest.npy": "v2/p1.npy",
        "current": "v2",
        "self": ".",
        "up": "..",
        "v2/up": "..",
    }.items():
        (data / name).symlink_to(target)
    os.link(data / "p0.npy", data / "p0_copy.npy")
    for paths in (data, [data, data / "p0.npy"], [*sorted(data.glob("*.npy")), data / "v2" / "p1.npy"]):
        source = open_files(paths)
        np.testing.assert_array_equal(read_matrix(source), X)
        assert "latest.npy" in source.notes[0] and "already among the inputs" in source.notes[0]


def test_a_delta_table_is_refused(tmp_path):
    write_format(tmp_path, "list.parquet")
    write_content(tmp_path / "_delta_log" / "0.json", "{}")
    with pytest.raises(InputError, match="Delta table"):
        open_files(tmp_path)


@pytest.mark.parametrize("name", ["c.npy", "a.csv", "groups.parquet", "file.arrow", "a.zarr"])
@pytest.mark.parametrize("row_count", [100, 300])
def test_a_file_saved_again_during_a_pass_is_an_error(tmp_path, name, row_count):
    path = write_format(tmp_path, name)
    with pytest.raises(InputError, match="changed while in use"):
        for index, _ in enumerate(open_files(path).iter_chunks(1000)):
            if index == 0:
                if path.is_dir():
                    shutil.rmtree(path)
                write_format(tmp_path, name, X[:row_count] + 1)


def test_chunks_stay_valid_when_their_file_is_truncated(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2000, 1000)))
    (chunk,) = open_files(tmp_path / "a.npy").iter_chunks(1 << 25)
    (tmp_path / "a.npy").write_bytes(b"")
    assert chunk.data.sum() == 2_000_000


def test_cached_chunks_are_not_used_after_a_change(tmp_path):
    source = open_files(write_format(tmp_path, "a.csv"))
    gpupca.fit(source)
    write_format(tmp_path, "a.csv", X + 1)
    with pytest.raises(InputError, match=r"a\.csv changed while in use"):
        gpupca.fit(source)


def test_an_open_source_can_be_transposed(tmp_path):
    path = write_format(tmp_path, "c.npy")
    for source in (open_files(path), open_files(path, features="rows")):
        assert_matches(gpupca.fit(source, 3, features="rows"), X.T)
