"""Files that the workers read."""

import functools
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

import gpupca
from gpupca.cli import main
from gpupca.errors import InputError
from gpupca.sources.cluster import ClusterFiles
from tests.cluster.clusters import make_executor, write_shards
from tests.reference import assert_matches, compute_reference, make_decaying

X = make_decaying(600, 12)
EDGES = [2, 250, 250, 400]  # the third shard is empty


def open_on_cluster(client, paths, **options):
    return ClusterFiles(gpupca.open_files(paths, **options), client)


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_weighted_shards(client, tmp_path, suffix, solver):
    source, weights = open_on_cluster(client, write_shards(tmp_path, X, EDGES, suffix)), np.arange(600) % 3
    model = gpupca.fit(source, 3, solver=solver, sample_weight=weights)
    assert_matches(model, X.repeat(weights, axis=0))
    assert model.feature_names == source.files.feature_names


def test_columns_are_matched_by_name(client, tmp_path):
    for number, order in enumerate([range(12), range(11, -1, -1)]):
        rows = X[300 * number : 300 * number + 300]
        pq.write_table(pa.table({f"x{j}": rows[:, j] for j in order}), tmp_path / f"{number}.parquet")
    model = gpupca.fit(gpupca.accumulate(open_on_cluster(client, tmp_path)), 3)
    assert_matches(model, X)
    scores = model.transform(open_on_cluster(client, [tmp_path / "1.parquet", tmp_path / "0.parquet"]))
    np.testing.assert_allclose(
        scores.compute(), np.roll(compute_reference(X).compute_scores(3), 300, axis=0), atol=1e-9
    )


def test_sparse_shards(client, tmp_path):
    matrix = scipy.sparse.random(300, 12, density=0.2, format="csr", random_state=0)
    for number in range(3):
        scipy.io.mmwrite(tmp_path / f"{number}.mtx", matrix[100 * number : 100 * number + 100])
    assert_matches(
        gpupca.fit(open_on_cluster(client, sorted(tmp_path.iterdir())), 3, solver="krylov"), matrix
    )


@pytest.mark.parametrize("features", ["columns", "rows"])
def test_one_large_file_is_shared_among_workers(client, tmp_path, features):
    large = make_decaying(20_011, 4)
    np.save(tmp_path / "X.npy", large if features == "columns" else large.T.copy())
    source = open_on_cluster(client, tmp_path, features=features)
    assert len(source.get_parts(200_000)) == 4
    model = gpupca.fit(source, features=features, memory="200kB")
    assert_matches(model, large)
    assert model.n_samples == 20_011


def test_an_error_deep_in_a_file_names_its_row(client, tmp_path):
    large = make_decaying(20_011, 4)
    large[17_000, 2] = np.inf
    np.save(tmp_path / "X.npy", large)
    with pytest.raises(InputError, match=r"infinity at .*X\.npy, row 17000, column 2;"):
        gpupca.fit(open_on_cluster(client, tmp_path), memory="100kB")


@pytest.mark.parametrize("progress", [False, True])
def test_an_error_in_another_process_names_file_and_line(processes, tmp_path, progress):
    bad = X.copy()
    bad[260, 7] = np.nan
    with pytest.raises(InputError, match=r"NaN.* at .*part3\.csv, line 12, column 'x7';"):
        gpupca.fit(open_on_cluster(processes, write_shards(tmp_path, bad, EDGES, "csv")), progress=progress)


def test_relative_paths_hold_on_workers(processes, tmp_path, monkeypatch):
    write_shards(tmp_path / "data", X, EDGES)
    monkeypatch.chdir(tmp_path)
    assert_matches(gpupca.fit(open_on_cluster(processes, "data/*.npy")), X)


@pytest.fixture
def urls():
    memory = pytest.importorskip("fsspec").filesystem("memory")
    for number, part in enumerate(np.split(X, EDGES)):
        with memory.open(f"/cluster/{number}.npy", "wb") as file:
            np.save(file, part)
    yield "memory://cluster/*.npy"
    memory.rm("/cluster", recursive=True)


def test_workers_read_and_write_urls(client, urls):
    out = "memory://cluster/out/"
    assert main(["reduce", urls, "-k", "3", "-o", out, "--scheduler", client.scheduler.address]) == 0
    written = np.vstack([chunk.data for chunk in gpupca.open_files(out).iter_chunks(1 << 20)])
    np.testing.assert_allclose(written, compute_reference(X).compute_scores(3), atol=1e-9)


def test_a_file_that_workers_cannot_see(processes, urls):
    with pytest.raises(InputError, match=r"worker cannot find memory://.*\.npy; keep the input on storage"):
        gpupca.fit(open_on_cluster(processes, urls))


def save_scores(model, directory, shard, index, executor):
    if shard.n_rows:
        np.save(directory / f"{index}.npy", model.apply_method("transform", shard, executor))
    return index, shard.n_rows


def test_workers_write_each_shard(client, tmp_path):
    source = open_on_cluster(client, write_shards(tmp_path / "in", X, EDGES))
    done = make_executor(source).map_shards(
        source, functools.partial(save_scores, gpupca.fit(X, 3), tmp_path)
    )
    assert done == list(enumerate([2, 248, 0, 150, 200]))
    written = np.vstack([np.load(path) for path in sorted(tmp_path.glob("*.npy"))])
    np.testing.assert_allclose(written, compute_reference(X).compute_scores(3), atol=1e-9)


def fail_first(directory, shard, index, executor):
    (directory / f"{index}.started").touch()
    time.sleep(0.1 * bool(index))
    (directory / f"{index}.ended").touch()
    if index < 2:
        raise InputError(f"shard {index} is bad")


def test_an_error_waits_for_the_shards_in_progress_and_starts_no_more(client, tmp_path):
    source = open_on_cluster(client, write_shards(tmp_path / "in", X, 20))
    with pytest.raises(InputError, match="shard 0 is bad"):
        make_executor(source).map_shards(source, functools.partial(fail_first, tmp_path))
    started, ended = ({path.stem for path in tmp_path.glob(f"*.{end}")} for end in ("started", "ended"))
    assert started == ended and len(started) < 20


def test_the_layout_of_the_call_applies(client, tmp_path):
    np.save(tmp_path / "rows.npy", X.T)
    assert_matches(gpupca.fit(open_on_cluster(client, tmp_path / "rows.npy"), 3, features="rows"), X)


def test_the_mask_of_the_call_applies(client, tmp_path):
    import anndata

    anndata.AnnData(X, var={"highly_variable": np.arange(12) < 5}).write_h5ad(tmp_path / "cells.h5ad")
    source = open_on_cluster(client, tmp_path / "cells.h5ad")
    assert_matches(gpupca.fit(source, 3), X[:, :5])
    assert_matches(gpupca.fit(source, 3, mask="none"), X)


def test_stored_columns_apply_to_a_query(client, tmp_path):
    np.save(path := tmp_path / "data.npy", X[:, :3])
    model = gpupca.fit(gpupca.open_files(path, columns=["2", "1", "0"]), 2)
    scores = model.transform(open_on_cluster(client, path)).compute()
    np.testing.assert_allclose(scores, compute_reference(X[:, 2::-1]).compute_scores(2), atol=1e-9)
