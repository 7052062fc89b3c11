"""What crosses the link, how often the host waits, and how much device memory a job takes."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca.backends import select_backend
from gpupca.backends.cuda import transfer, tuning
from tests.cupy_double import RaceError
from tests.devices import copy_to_gpu
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian, to_numpy

pytestmark = pytest.mark.usefixtures("low_thresholds")
SMALL = 20_000  # bytes: means, components and the like


def count_second_run(machine, job):
    """The counters of a second run, which has no first-use checks."""
    job()
    machine.reset_counters()
    result = job()
    assert machine.count["pageable copies"] == 0
    return result, machine.count


def test_a_fit_sends_the_data_once_as_stored(machine):
    X = make_decaying(40_000, 16, np.float16)
    model, count = count_second_run(machine, lambda: gpupca.fit(X, 3, device="cuda"))
    assert_matches(model, X)
    assert X.nbytes <= count["uploaded"] < X.nbytes + SMALL and count["downloaded"] < SMALL
    assert count["pinned"] <= (tuning.COPY_THREADS + tuning.QUEUED_CHUNKS) * tuning.PINNED_BYTES
    assert count["waits"] <= -(-X.nbytes // tuning.PINNED_BYTES) + 5  # one for each chunk that is reused


@pytest.mark.parametrize("kind", ["C", "F", "sparse"])
def test_fit_transform_uploads_once(machine, kind):
    X = np.asarray(make_decaying(20_000, 16, np.float32), order="F" if kind == "F" else "C")
    X = scipy.sparse.csr_array(X * (make_gaussian(*X.shape) > 0.5)) if kind == "sparse" else X
    size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes if kind == "sparse" else X.nbytes
    scores, count = count_second_run(machine, lambda: gpupca.fit_transform(X, 3, device="cuda")[1])
    assert isinstance(scores, np.ndarray)
    np.testing.assert_allclose(scores, compute_reference(X).compute_scores(3), atol=1e-4)
    assert count["uploaded"] < size + SMALL and count["downloaded"] < scores.nbytes + SMALL
    assert machine.pool.used == 0


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_solvers_with_several_passes_upload_once(machine, solver):
    X = make_decaying(60 if solver == "gram" else 6000, 6000 if solver == "gram" else 200)
    model, count = count_second_run(machine, lambda: gpupca.fit(X, 2, device="cuda", solver=solver))
    assert model.plan.passes > 2 and count["uploaded"] < 1.3 * X.nbytes


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("d", [8, 66, 80])
def test_device_data_stays_there_and_waits_do_not_grow(machine, monkeypatch, d, weighted):
    monkeypatch.setattr(tuning, "BLOCK_BYTES", 1 << 18)
    waits = []
    for n in (2000, 16_000):
        X, w = copy_to_gpu(make_decaying(n, d, np.float32)), np.ones(n) if weighted else None
        monkeypatch.setattr(tuning, "DIRECT_BYTES", 1 << 20)  # the weights go in one copy
        (_, scores), count = count_second_run(
            machine, lambda X=X, w=w: gpupca.fit_transform(X, 2, sample_weight=w)
        )
        assert hasattr(scores, "get") and count["downloaded"] < 8 * d * (d + 100) + SMALL  # C and a sample
        assert machine.pool.peak < X.nbytes + 2 * scores.nbytes + 8 * n * weighted + 4 * tuning.BLOCK_BYTES
        waits.append(count["waits"])
    assert waits[0] == waits[1] <= 8


def test_a_large_matrix_is_not_downloaded_or_fully_decomposed(machine, monkeypatch):
    monkeypatch.setattr(tuning, "EIGH_FLOPS", 1e9)  # as if d were six times as large
    model = gpupca.fit(copy_to_gpu(make_decaying(800, 700)), 2, solver="covariance")
    assert machine.count["eigh"] == 1  # the first use's 2 x 2 probe
    assert machine.count["downloaded"] < 8 * 700**2 / 10 and model.plan.device == "cuda"


def test_narrow_device_data_takes_one_launch_and_no_copy(machine):
    X = copy_to_gpu(make_gaussian(200_000, 10).astype(np.float32))
    _, count = count_second_run(machine, lambda: gpupca.fit(X, 2))
    assert (count["narrow"], count["centre"], count["waits"]) == (1, 0, 3)


def test_refilling_a_chunk_too_early_would_be_caught(machine, monkeypatch):
    import cupy

    monkeypatch.setattr(cupy.cuda.Event, "synchronize", lambda event: None)
    with pytest.raises(RaceError, match="refilled"):
        gpupca.fit(make_gaussian(20_000, 4), device="cuda")


HOST_FORMS = {
    "fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1],
    "strided": lambda X: X[::2, ::2],
    "broadcast": lambda X: np.broadcast_to(X[:, :1], X.shape),
    "one column": lambda X: X[:, :1],
    "rows longer than a chunk": lambda X: np.ascontiguousarray(X.T),
    "big-endian": lambda X: X.astype(">f4"),
    "long double": lambda X: X.astype(np.longdouble),
    "bool": lambda X: X > 0,
    "bfloat16": lambda X: X.astype(pytest.importorskip("ml_dtypes").bfloat16),
}


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("form", HOST_FORMS)
def test_blocks_arrive_intact(gpu, monkeypatch, form, held):
    monkeypatch.setattr(transfer, "get_thread_count", lambda: 3)
    X, (backend, _) = HOST_FORMS[form](make_gaussian(9001, 6)), select_backend(gpu, budget=1 << 30)
    with backend.open_scope():
        X = backend.cache_on_device(X) if held else X
        for data in (X.T, X, X.T):
            blocks = [block.get() for _, block in backend.iter_blocks(data, -(-len(data) // 4))]
            assert np.array_equal(np.concatenate(blocks), data.astype(np.float64))


def test_a_pass_that_stops_early_leaves_no_half_copy(gpu):
    X, (backend, _) = make_gaussian(9000, 4), select_backend(gpu, budget=1 << 30)
    with backend.open_scope():
        next(backend.iter_blocks(backend.cache_on_device(X), 1000))
        assert np.array_equal(np.concatenate([block.get() for _, block in backend.iter_blocks(X, 1000)]), X)


def test_memory_maps_and_wide_results(gpu, tmp_path):
    np.save(tmp_path / "x.npy", make_decaying(9000, 12, np.float32))
    X = np.load(tmp_path / "x.npy", mmap_mode="r")
    model = gpupca.fit(X, device=gpu)
    assert_matches(model, X)
    np.testing.assert_allclose(gpupca.center(X, device=gpu), compute_reference(X).centred, atol=1e-5)


def test_the_callers_stream_does_the_work(gpu):
    import cupy

    X = make_decaying(9000, 12)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        data = cupy.asarray(X) * 2  # still queued, for all the host knows
        model, scores = gpupca.fit_transform(data, 3)
        assert_matches(gpupca.fit(X, 3, device=gpu), X)
        assert cupy.cuda.get_current_stream() is stream
        np.testing.assert_allclose(scores.get(), compute_reference(2 * X).compute_scores(3), atol=1e-8)
    assert_matches(model, 2 * X)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("device", ["auto", "cuda:0", "cpu"])
def test_data_on_another_device(machine, device, sparse, solver):
    import cupy

    X = make_decaying(300, 40) * (make_gaussian(300, 40) > 0)
    with cupy.cuda.Device(1):
        data = copy_to_gpu(scipy.sparse.csr_matrix(X) if sparse else X)
    model, scores = gpupca.fit_transform(data, 3, device=device, solver=solver)
    assert model.plan.device == {"auto": "cuda:1", "cuda:0": "cuda", "cpu": "cpu"}[device]
    assert scores.device.id == 1 and cupy.cuda.runtime.getDevice() == 0
    with scores.device:
        np.testing.assert_allclose(to_numpy(scores), compute_reference(X).compute_scores(3), atol=1e-6)
