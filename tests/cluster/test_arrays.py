"""Dask arrays as input. Tests without the `client` fixture run on Dask's threads."""

import math

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpupca
from gpupca.errors import InputError
from gpupca.execution import cluster as cluster_source
from gpupca.sources.cluster import array as cluster_array
from gpupca.sources.cluster import open_dask
from tests.cluster.clusters import (
    hide_row_counts,
    make_dask_array,
    make_uncomputable_array,
    split_into_blocks,
)
from tests.devices import copy_to_gpu
from tests.hard_inputs import CASES
from tests.reference import (
    assert_matches,
    compute_reference,
    impute_means,
    make_decaying,
    make_gaussian,
    to_numpy,
)

X = make_decaying(600, 12)
X.flags.writeable = False
RAGGED = [1, 1, 4, 250, 251, 500]  # with an empty block, and some of fewer rows than features
SPARSE = scipy.sparse.random(600, 12, density=0.2, format="csr", random_state=0)

LAYOUTS = {
    "one block": lambda X: split_into_blocks(X, []),
    "ragged": lambda X: split_into_blocks(X, RAGGED),
    "columns": lambda X: split_into_blocks(X, [], [1, 7]),
    "tiles": lambda X: split_into_blocks(X, RAGGED, [5]),
    "unknown rows": lambda X: hide_row_counts(split_into_blocks(X, RAGGED)),
    "unknown tiles": lambda X: hide_row_counts(split_into_blocks(X, [200, 400], [5])),
    "unknown columns": lambda X: split_into_blocks(X, [200, 400], [5])[
        :, da.ones(12, dtype=bool, chunks=((5, 7),))
    ],
}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


def test_fit_and_transform_of_any_chunks(layout):
    data = layout(X)
    model = gpupca.fit(data, 4)
    assert_matches(model, X)
    assert (model.n_samples, model.plan.device, model.plan.passes) == (600, "cluster", 1)
    scores = model.transform(data)
    assert isinstance(scores, da.Array) and scores.shape[1] == 4
    np.testing.assert_allclose(scores.compute(), compute_reference(X).compute_scores(4), atol=1e-9)


def test_accumulate(layout):
    stats = gpupca.accumulate(layout(X))
    assert stats.n_samples == 600
    assert_matches(gpupca.fit(stats, scale=True), X, scale=True)


def test_features_in_rows(layout):
    data = layout(X).T
    model = gpupca.fit(data, 3, features="rows")
    assert_matches(model, X)
    np.testing.assert_allclose(
        model.transform(data).compute(), compute_reference(X).compute_scores(3).T, atol=1e-9
    )


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("name", ["tiles", "unknown tiles"])
def test_weights_follow_their_rows(name, solver):
    weights = np.random.default_rng(0).integers(4, size=600)
    weights[:4] = 0
    model = gpupca.fit(
        LAYOUTS[name](X), 3, sample_weight=da.from_array(weights, 77), solver=solver, scale=True
    )
    assert_matches(model, X.repeat(weights, axis=0), scale=True)
    with pytest.raises(InputError, match="599 values for 600 rows"):
        gpupca.fit(LAYOUTS[name](X), 3, sample_weight=weights[1:])


@pytest.mark.parametrize("fit_method", ["covariance", "krylov", "accumulate"])
@pytest.mark.parametrize("missing", ["mean", "drop"])
def test_missing_values(missing, fit_method):
    incomplete = np.where(make_gaussian(600, 12, 1) > 2, np.nan, X)
    incomplete[:4, 2] = np.nan  # whole blocks that lack a feature
    data = split_into_blocks(incomplete, RAGGED, [5])
    if fit_method == "accumulate":
        model = gpupca.fit(gpupca.accumulate(data, missing=missing), 3, missing=missing)
    else:
        model = gpupca.fit(data, 3, missing=missing, solver=fit_method)
    dropped = np.isnan(incomplete).any(axis=1) & (missing == "drop")
    assert_matches(model, impute_means(incomplete)[~dropped])
    np.testing.assert_array_equal(np.isnan(model.transform(data).compute()[:, 0]), dropped)


@pytest.mark.parametrize("columns", [[], [5]])
def test_masked_cells_are_missing(columns):
    masked = np.ma.array(X.copy())
    masked[300, 7] = np.ma.masked
    assert_matches(
        gpupca.fit(split_into_blocks(masked, [250], columns), missing="drop"), np.delete(X, 300, axis=0)
    )


@pytest.mark.parametrize("name", CASES)
def test_hard_inputs(name):
    make, k = CASES[name]
    hard = make()
    if hard.shape[0] * hard.shape[1] > 10**6:
        hard = hard[:20_000, :3000]
    n = hard.shape[0]
    assert_matches(gpupca.fit(split_into_blocks(hard, [1, n // 3, n // 2]), k), hard)


def test_ill_conditioned_data_gets_a_further_pass(client):
    hard = (make_gaussian(2000, 5) * np.logspace(0, -8, 5)) @ np.linalg.qr(make_gaussian(5, 5, 1))[0]
    model = gpupca.fit(split_into_blocks(hard, RAGGED))
    assert_matches(model, hard)
    assert (model.plan.precision, model.plan.passes) == ("float64, refined", 2)


def test_float32_is_redone_in_float64_where_it_falls_short():
    drifting = (make_decaying(8000, 64) + np.linspace(0, 1e4, 8000)[:, None]).astype(np.float32)
    model = gpupca.fit(split_into_blocks(drifting, [3000, 6000]), 5)
    assert_matches(model, drifting)
    assert (model.plan.precision, model.plan.passes) == ("float64", 2)


def test_wide_data_takes_krylov_with_its_vectors_sent_once(client, monkeypatch):
    monkeypatch.setattr(cluster_source, "_MAX_INLINE_STEP_BYTES", 100_000)
    wide = make_decaying(90, 6000)
    data = client.persist(split_into_blocks(wide, [30, 60], [2500]))
    model = gpupca.fit(data, 4)
    assert_matches(model, wide)
    assert model.plan.solver == "krylov"
    assert "gpupca_step" in client.cluster.scheduler.task_prefixes
    np.testing.assert_allclose(
        model.transform(data).compute(), compute_reference(wide).compute_scores(4), atol=1e-5
    )


def test_gram_is_refused():
    with pytest.raises(InputError, match="use covariance or krylov"):
        gpupca.fit(split_into_blocks(X, [300]), 2, solver="gram")


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, "COO", "GCXS"])
def test_sparse_blocks(kind, solver):
    if isinstance(kind, str):
        kind = getattr(pytest.importorskip("sparse"), kind).from_scipy_sparse
    for columns in ([], [5]):
        data = split_into_blocks(SPARSE, RAGGED, columns, kind)
        model = gpupca.fit(data, 3, solver=solver, scale=True)
        assert_matches(model, SPARSE, scale=True)
    scores = model.transform(data).compute()
    assert type(scores) is np.ndarray
    np.testing.assert_allclose(scores, compute_reference(SPARSE, scale=True).compute_scores(3), atol=1e-6)


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
@pytest.mark.parametrize("matrix", [X, SPARSE], ids=["dense", "sparse"])
def test_gpu_blocks_give_gpu_scores(gpu, matrix, solver):
    import cupy

    grid = [[copy_to_gpu(matrix[r : r + 200, c]) for c in (slice(5), slice(5, 12))] for r in (0, 200, 400)]
    data = make_dask_array(grid, meta=copy_to_gpu(matrix[:0, :0]))
    model = gpupca.fit(data, 3, solver=solver)
    assert_matches(model, matrix)
    scores = model.transform(data)
    blocks = dask.compute(*scores.to_delayed().ravel())
    assert all(isinstance(block, cupy.ndarray) for block in (*blocks, scores._meta))
    np.testing.assert_allclose(
        np.vstack([to_numpy(b) for b in blocks]), compute_reference(matrix).compute_scores(3), atol=1e-6
    )


def test_host_blocks_on_a_gpu_give_host_scores(gpu):
    data = split_into_blocks(X, RAGGED)
    model = gpupca.fit(data, 3, device=gpu)
    assert_matches(model, X)
    np.testing.assert_allclose(
        model.transform(data, device=gpu).compute(), compute_reference(X).compute_scores(3), atol=1e-9
    )


@pytest.mark.parametrize("unknown", [False, True])
def test_plans_and_maps_compute_nothing(unknown):
    model, data = gpupca.fit(X, 3), make_uncomputable_array((600, 12), (100, 5))
    data = hide_row_counts(data) if unknown else data
    assert gpupca.plan(data, 3).device == "cluster"
    results = [model.transform(data), model.whiten(data), model.denoise(data), model.color(data[:, :3])]
    assert [result.shape[1] for result in results] == [3, 3, 12, 12]
    assert all(math.isnan(result.shape[0]) == unknown for result in results)


def test_a_slice_of_the_scores_computes_only_its_blocks():
    data = da.concatenate([split_into_blocks(X, [300]), make_uncomputable_array((100, 12), (100, 12))])
    model = gpupca.fit(X, 3)
    np.testing.assert_allclose(
        model.transform(data)[:5].compute(), compute_reference(X).compute_scores(3)[:5], atol=1e-9
    )


def test_result_types_and_the_three_steps():
    single = X.astype(np.float32)
    data = split_into_blocks(single, RAGGED, [5])
    model, white = gpupca.fit_transform(data, whiten=True)
    assert white.dtype == white.compute().dtype == np.float32
    np.testing.assert_allclose(model.color(white).compute(), single, atol=1e-4)
    np.testing.assert_allclose(gpupca.center(data).compute(), compute_reference(single).centred, atol=1e-5)
    np.testing.assert_allclose(gpupca.covariance(data), np.cov(single.T), atol=1e-5)


def test_no_components():
    model = gpupca.fit(split_into_blocks(X, [300]), 0)
    scores = model.transform(split_into_blocks(X, [300]))
    assert scores.compute().shape == (600, 0)
    np.testing.assert_allclose(model.inverse_transform(scores), np.tile(X.mean(axis=0), (600, 1)))


def test_a_list_of_dask_arrays_is_a_stream():
    assert_matches(gpupca.fit([split_into_blocks(X[:100], [50]), split_into_blocks(X[100:], [7], [5])]), X)
    assert_matches(
        gpupca.fit([split_into_blocks(X[:100], [50]), hide_row_counts(split_into_blocks(X[100:], [7]))], 3), X
    )


def test_tall_columns_are_cut_to_fit_in_memory(monkeypatch):
    monkeypatch.setattr(cluster_array, "_DEFAULT_BLOCK_BYTES", 12 * 8 * 70)
    source = open_dask(split_into_blocks(X, [], [4, 8]))
    assert [part.rows for part, _ in source.get_parts(1 << 30)] == [120] * 5
    assert_matches(gpupca.fit(source), X)


def test_data_frames_are_matched_by_name():
    frames = pytest.importorskip("dask.dataframe")
    frame = pd.DataFrame(X, columns=list("abcdefghijkl"))
    pca = gpupca.PCA(3).fit(frames.from_pandas(frame, npartitions=3))
    assert pca.model_.feature_names == tuple(frame.columns)
    other = frames.from_pandas(frame.iloc[:, ::-1].assign(note="text"), npartitions=2)
    for fitted in (pca, pca.model_):
        np.testing.assert_allclose(
            fitted.transform(other).compute(), compute_reference(X).compute_scores(3), atol=1e-9
        )
        with pytest.raises(InputError, match=r"lacks the column\(s\) 'c'"):
            fitted.transform(other.drop(columns="c"))
    with pytest.raises(InputError, match="'note'"):
        gpupca.fit(other)


def test_a_data_frame_with_nullable_columns():
    whole = np.rint(X[:, :3] * 10)
    frame = pd.DataFrame(whole, columns=list("abc")).astype({"b": "Int64"})
    frame.loc[400, "b"] = pd.NA
    data = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    assert_matches(gpupca.fit(data, missing="drop"), np.delete(whole, 400, axis=0))
    with pytest.raises(InputError, match="block 2, row 0, column 'b'"):
        gpupca.fit(data)


def test_estimator(client):
    data, local = split_into_blocks(X, RAGGED, [5]), gpupca.PCA(3, whiten=True).fit(X)
    pca = gpupca.PCA(3, whiten=True)
    scores = pca.fit_transform(data)
    assert_matches(pca.model_, X)
    np.testing.assert_allclose(scores.compute(), local.transform(X), atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(scores).compute(), local.model_.denoise(X), atol=1e-9)
    np.testing.assert_allclose(pca.score_samples(data).compute(), local.score_samples(X))
    assert pca.score(data) == pytest.approx(local.score(X), rel=1e-12)


def test_partial_fit_mixes_dask_and_numpy_chunks():
    pca = gpupca.PCA(3).partial_fit(X[:2]).partial_fit(split_into_blocks(X[2:400], [100]))
    pca.partial_fit(split_into_blocks(X[:0], [])).partial_fit(X[400:])
    assert_matches(pca.model_, X)
    assert pca.n_samples_ == 600


@pytest.mark.parametrize(
    ("name", "location"),
    [
        ("ragged", "row 333, column 7"),
        ("tiles", "row 333, column 7"),
        ("unknown tiles", "block 1, row 133, column 7"),
    ],
)
def test_an_error_on_a_worker_names_the_cell(client, name, location):
    bad = X.copy()
    bad[333, 7] = np.nan
    with pytest.raises(InputError, match=f"NaN.* at {location};"):
        gpupca.fit(LAYOUTS[name](bad))
    scores = gpupca.fit(X, 2).transform(LAYOUTS[name](bad))
    with pytest.raises(InputError, match=f"NaN.* at {location};"):
        scores.compute()


@pytest.mark.parametrize(
    ("data", "k", "message"),
    [
        (da.ones(5), None, r"2-D array, got shape \(5,\)"),
        (da.ones((5, 2), dtype=complex), None, "complex128"),
        (da.ones((5, 0)), None, "0 feature"),
        (hide_row_counts(da.ones((0, 2))), None, "no rows"),
        (hide_row_counts(split_into_blocks(X[:1], [])), None, "two rows"),
        (hide_row_counts(split_into_blocks(X[:3], [1])), 5, "n_components=5"),
        (da.from_delayed(dask.delayed(X), (500, 12), float), 2, "600 samples of 12 .* declares 500 of 12"),
        (dask.delayed(X), 2, "not a matrix"),
    ],
)
def test_refusals(data, k, message):
    with pytest.raises(InputError, match=message):
        gpupca.fit(data, k)


def test_frame_conversion_changes_no_value():
    import dask.dataframe as dd
    import pandas as pd

    def fit_frame(**columns):
        return gpupca.fit(dd.from_pandas(pd.DataFrame(columns), npartitions=2))

    values = np.arange(200)
    for integers in (values + 2**60, values // 100 + 2**60, pd.array([None, *(values[1:] + 2**60)], "Int64")):
        with pytest.raises(InputError, match="would round"):
            fit_frame(id=integers, x=values / 7)
    times = values // 100 * 2**40 + values * 256 + 2**60  # each partition spans little of the whole
    assert_matches(fit_frame(time=times, x=values**2 * 1e6), np.c_[times, values**2 * 1e6])
    counts, halves = (200 + (values % 50 == 0)).astype(np.uint8), np.full(200, 200, np.float16)
    assert_matches(fit_frame(counts=counts, halves=halves), np.c_[counts, halves].astype(np.float32))
