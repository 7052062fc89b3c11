"""Running out of memory, solvers that fail in silence, forking, and moving a model to a laptop."""

import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca.backends import select_backend
from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.device import open_usable_device
from gpupca.errors import BudgetError, DeviceError, InputError, SolverError
from tests.cupy_double import pretend_gpu
from tests.devices import copy_to_gpu
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian

B = make_gaussian(2000, 5) * [5, 4, 3, 2, 1]


@pytest.fixture
def pool(gpu):
    import cupy

    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    yield pool
    pool.set_limit(0)


def test_host_data_four_times_the_pool(pool):
    part = make_decaying(4000, 64, np.float32)
    X, expected = np.tile(part, (250, 1)), compute_reference(part)  # 256 MB
    pool.set_limit(64_000_000)
    model, scores = gpupca.fit_transform(X, 4, device="cuda")
    np.testing.assert_allclose(model.explained_variance, expected.variance[:4] * 3999 * 250 / 999_999, 1e-5)
    np.testing.assert_allclose(scores[-4000:], expected.compute_scores(4), atol=1e-4)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("sparse", [False, True])
def test_every_solver_streams_what_the_pool_cannot_hold(pool, solver, sparse):
    X = make_decaying(*((60, 12_000) if solver == "gram" else (8000, 90)))
    X = scipy.sparse.csr_array(X * (make_gaussian(*X.shape) > -0.5)) if sparse else X
    gpupca.fit(B, device="cuda")
    transpose_bytes = (
        6_000_000 if sparse and solver == "gram" else 0
    )  # the plan reserves memory for that copy
    pool.set_limit(pool.used_bytes() + 5_000_000 + transpose_bytes)
    assert_matches(gpupca.fit(X, 2, device="cuda", solver=solver, memory="2MB"), X)


def test_a_job_that_cannot_fit_says_so_and_loses_nothing(pool):
    estimator = gpupca.PCA(2, device="cuda").fit(B)
    before, X = estimator.transform(B), make_gaussian(1000, 1500)
    used = pool.used_bytes()
    pool.set_limit(used + 16_000_000)
    with pytest.raises(BudgetError, match=r"needs about \d+.* is free"):
        estimator.set_params(n_components=None).fit(X)
    with pytest.raises(BudgetError, match=r"has .* free.*allocating 18,000,\d+ bytes") as kept:
        gpupca.covariance(X, device="cuda")
    assert kept.traceback and pool.used_bytes() == used
    assert np.array_equal(estimator.transform(B), before)


def test_an_idle_rmm_pool_counts_as_available():
    X = make_decaying(60, 12_000)
    with pretend_gpu(rmm=True, memory=1 << 27) as machine:
        assert open_usable_device().get_memory_info()[0] > 1 << 26
        assert_matches(gpupca.fit(X, 2, device="cuda", solver="gram"), X)
    assert machine.count["uploaded"] < 1.5 * X.nbytes  # cached on the device for all passes


def test_rmm_failures_take_the_same_fallbacks_and_errors(monkeypatch):
    X = make_decaying(400, 300)
    with pretend_gpu(rmm=True, memory=1 << 24):
        import cupy

        with pytest.raises(BudgetError, match=r"has .* free.*RMM"):
            gpupca.covariance(make_gaussian(100, 1500), device="cuda")
        monkeypatch.setattr(cupy.linalg, "eigh", lambda matrix: cupy.empty(1 << 50))
        assert_matches(gpupca.fit(X, device="cuda"), X)


def test_memory_is_released_after_bad_input(pool, low_thresholds):
    X = make_gaussian(20_000, 5)
    X[-1, 2] = np.nan
    used = pool.used_bytes()
    with pytest.raises(InputError, match="row 19999, column 2") as kept:
        gpupca.fit_transform(X, device="cuda")
    assert kept.traceback and pool.used_bytes() == used


DEGENERATE = {
    "constant": lambda: np.ones((100, 3)),
    "copied column": lambda: np.c_[B, B[:, 0]],
    "flat": lambda: make_gaussian(100_000, 100),
    "tied": lambda: np.r_[np.eye(50), -np.eye(50)],
}


@pytest.mark.parametrize("kind", DEGENERATE)
def test_the_device_solver_agrees_with_the_cpu(gpu, monkeypatch, kind):
    monkeypatch.setattr(tuning, "HOST_EIGH_UP_TO", 0)
    X = DEGENERATE[kind]()
    model, on_cpu = gpupca.fit(copy_to_gpu(X)), gpupca.fit(X, device="cpu")
    np.testing.assert_allclose(model.explained_variance, on_cpu.explained_variance, rtol=1e-9, atol=0)
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(X.shape[1]), atol=1e-12)
    if kind == "tied":
        np.testing.assert_allclose(model.explained_variance, np.full(50, 2 / 99), rtol=1e-9)


def _no_convergence(values, vectors):
    raise np.linalg.LinAlgError("devInfo: 3")


CORRUPTIONS = {
    "NaN values": lambda values, vectors: (values * np.nan, vectors),
    "negative values": lambda values, vectors: (-values, vectors),
    "NaN vectors": lambda values, vectors: (values, vectors * np.nan),
    "no vectors": lambda values, vectors: (values, vectors * 0),
    "a flag": _no_convergence,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_failed_solver_gives_an_error_never_a_model(gpu, monkeypatch, corruption):
    import cupy

    select_backend(gpu, budget=1)
    eigh = cupy.linalg.eigh
    monkeypatch.setattr(tuning, "HOST_EIGH_UP_TO", 0)
    monkeypatch.setattr(cupy.linalg, "eigh", lambda matrix: CORRUPTIONS[corruption](*eigh(matrix)))
    with pytest.raises(SolverError, match="eigh failed"):
        gpupca.fit(B, device=gpu)


def _in_child():
    tuning.CALL_SECONDS, tuning.LINK_BYTES = 0, np.inf  # so "auto" wants the GPU
    model = gpupca.fit(B)
    assert model.plan.device == "cpu" and "spawn" in model.plan.device_reason
    assert_matches(model, B)
    with pytest.raises(DeviceError, match='"spawn"'):
        gpupca.fit(B, device="cuda")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_after_cuda_has_started(gpu):
    gpupca.fit(B, device=gpu)
    child = multiprocessing.get_context("fork").Process(target=_in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_matches(gpupca.fit(B, device=gpu), B)


def test_fitted_on_a_gpu_and_loaded_without_cupy(gpu, tmp_path):
    model, stats = gpupca.fit(copy_to_gpu(B)), gpupca.accumulate(copy_to_gpu(B))
    model.save(tmp_path / "model.npz")
    (tmp_path / "all.pickle").write_bytes(
        pickle.dumps((model, stats, B, model.transform(copy_to_gpu(B)).get()))
    )
    script = """if True:
        import pickle, sys
        sys.modules["cupy"] = None
        import gpupca
        with open(sys.argv[1] + "/all.pickle", "rb") as file:
            model, stats, X, scores = pickle.load(file)
        for loaded in (model, gpupca.fit(stats), gpupca.load(sys.argv[1] + "/model.npz")):
            assert abs(loaded.transform(X) - scores).max() < 1e-9
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
