"""Properties that every format has."""

import json
import pickle
import re

import fsspec
import numpy as np
import pytest

import gpupca
from gpupca.errors import InputError
from gpupca.sources.files import open_files
from tests.files.helpers import SPARSE, WRITERS, X, read_matrix, write_format
from tests.reference import assert_matches, to_numpy

SMALL = 2000  # bytes: several chunks of every format


@pytest.fixture(scope="module", params=WRITERS)
def path(request, tmp_path_factory):
    return write_format(tmp_path_factory.mktemp("format"), request.param)


@pytest.fixture(scope="module")
def paths(path, tmp_path_factory):
    """Two files with the same content."""
    return [path, write_format(tmp_path_factory.mktemp("copy"), path.name)]


def describe_chunks(chunks):
    return [(c.shard, c.row, c.start, c.last, to_numpy(c.data).tolist(), c.labels) for c in chunks]


def test_chunks_hold_the_values_in_order(path, paths):
    source = open_files(paths)
    chunks = list(source.iter_chunks(SMALL))
    sizes = [chunk.data.shape[0] for chunk in chunks]
    np.testing.assert_array_equal(np.concatenate([to_numpy(chunk.data) for chunk in chunks]), np.r_[X, X])
    assert len(chunks) > 4 and min(sizes) > 0
    assert [chunk.start for chunk in chunks] == [0, *np.cumsum(sizes)[:-1]]
    assert all(chunk.start == 300 * chunk.shard + chunk.row for chunk in chunks)
    assert [chunk.last for chunk in chunks] == [
        c.row + size == 300 for c, size in zip(chunks, sizes, strict=True)
    ]
    assert {chunk.data.dtype for chunk in chunks} == {source.dtype}
    assert (source.n_features, source.expected_rows) == (6, 600)
    assert path.name in chunks[-1].describe_cell(0, 0)
    if path.name in SPARSE:
        assert all(chunk.data.format == "csr" and chunk.data.has_canonical_format for chunk in chunks)
        assert source.density == pytest.approx(np.mean(X != 0))
    else:
        assert source.density is None and max(chunk.data.nbytes for chunk in chunks) <= SMALL


def test_a_resumed_read_gives_the_same_chunks(path, paths):
    whole = list(open_files(paths).iter_chunks(SMALL))
    for position in (1, len(whole) // 2 - 1, len(whole) // 2, len(whole) - 1):
        chunk = whole[position]
        rest = open_files(paths).iter_chunks_from(SMALL, chunk.shard, chunk.row, chunk.start)
        assert describe_chunks(rest) == describe_chunks(whole[position:])
    assert describe_chunks(open_files(paths).iter_chunks_from(SMALL, 0, 300, 300)) == describe_chunks(
        whole[len(whole) // 2 :]
    )
    anywhere = open_files(path).iter_chunks_from(SMALL, 0, 137, 137)
    np.testing.assert_array_equal(np.concatenate([to_numpy(chunk.data) for chunk in anywhere]), X[137:])


def test_a_shard_can_be_pickled(path, paths):
    source = open_files(paths)
    read_matrix(source)
    pickled = pickle.dumps(source.select_shard(1))
    assert len(pickled) < X.nbytes
    np.testing.assert_array_equal(read_matrix(pickle.loads(pickled)), X)
    described = [source.read_options, source.shards[0].compute_fingerprint()]
    assert json.loads(json.dumps(described)) == described


def test_columns_are_chosen(path):
    names = open_files(path).feature_names or [str(j) for j in range(6)]
    np.testing.assert_array_equal(
        read_matrix(open_files(path, columns=[names[4], names[1]]), SMALL), X[:, [4, 1]]
    )
    np.testing.assert_array_equal(read_matrix(open_files(path, exclude=[names[0]]), SMALL), X[:, 1:])


def test_fit_matches_the_reference(path):
    assert_matches(gpupca.fit(path), X, dtype=open_files(path).dtype)


def test_a_url_reads_like_a_path(path):
    memory = fsspec.filesystem("memory")
    url = f"memory://{path.parent.name}"
    memory.put(str(path), f"{url}/{path.name}", recursive=True)
    try:
        for spelling in (f"{url}/{path.name}", f"{url}/*"):
            np.testing.assert_array_equal(read_matrix(open_files(spelling), SMALL), X)
    finally:
        memory.rm(url, recursive=True)


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(tmp_path, name):
    path = write_format(tmp_path, name)
    largest = max(path.rglob("*"), key=lambda p: p.is_file() * p.stat().st_size) if path.is_dir() else path
    content = largest.read_bytes()
    half = len(content) // 2
    largest.write_bytes(
        content[: content.index(b"\n", half) + 14 if name in ("a.csv", "a.txt") else half + 1]
    )
    with pytest.raises(InputError, match=re.escape(name) + ".*(cut short|truncated)"):
        read_matrix(open_files(path))


@pytest.mark.parametrize("name", [name for name in WRITERS if "h5ad" not in name and name != "counts"])
def test_features_in_rows(tmp_path, name):
    source = open_files(write_format(tmp_path, name), features="rows")
    np.testing.assert_array_equal(read_matrix(source, 5000), X.T)
    assert (source.n_rows, source.n_features) == (6, 300)


def test_public_files_give_their_reference_variances(shared_data):
    for case in json.loads((shared_data / "expected.json").read_text()):
        source = open_files(
            shared_data / case["file"], columns=case["columns"], key=case.get("key"), mask=case.get("mask")
        )
        assert source.feature_mask is None
        data = read_matrix(source).astype(np.float64)
        complete = data[~np.isnan(data).any(axis=1)]
        assert (list(complete.shape), len(data) - len(complete)) == (case["shape"], case["rows_dropped"])
        complete -= complete.mean(axis=0)
        if case["scale"]:
            complete /= complete.std(axis=0, ddof=1)
        variances = np.linalg.svd(complete, compute_uv=False) ** 2 / (len(complete) - 1)
        np.testing.assert_allclose(variances[:5], case["reference_variance"], rtol=1e-9, err_msg=case["file"])
