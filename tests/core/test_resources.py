"""Memory, threads and very large inputs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import scipy.sparse
from threadpoolctl import threadpool_info, threadpool_limits

import gpupca
from gpupca.backends import CPU
from gpupca.backends.threads import get_thread_count, limit_threads
from gpupca.util.sizes import parse_bytes
from tests.memory import measure_peak_memory
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian, to_numpy


def test_a_fit_of_two_gigabytes_allocates_under_100_megabytes():
    tile = make_decaying(4000, 128, "f4")
    X = np.tile(tile, (1000, 1))
    model, peak = measure_peak_memory(lambda: gpupca.fit(X, 16, device="cpu"))
    assert X.nbytes > 2e9
    assert peak < 100e6
    expected = compute_reference(tile).variance[:16] * (3999 * 1000 / (len(X) - 1))
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_memory_stays_constant_as_a_mapped_file_grows(dtype, tmp_path, device):
    peaks = []
    for n in 50_000, 200_000:
        np.save(tmp_path / f"{n}.npy", (make_decaying(n, 50) * 9 + 100).clip(0, 255).astype(dtype))
        X = np.load(tmp_path / f"{n}.npy", mmap_mode="r")
        with threadpool_limits(1):  # whether two threads hold their buffers at once is a matter of timing
            model, peak = measure_peak_memory(lambda X=X: gpupca.fit(X, 5, device=device))
        peaks.append(peak)
        np.testing.assert_allclose(
            model.explained_variance, np.linalg.eigvalsh(np.cov(X.T))[:-6:-1], rtol=1e-5
        )
    if device == "cpu":
        assert peaks[1] < min(1.2 * peaks[0], 5e6)


def test_transform_allocates_its_output_and_a_block():
    X = make_decaying(400_000, 32, "f4", mean=100)
    model = gpupca.fit(X, 4, device="cpu")
    scores, peak = measure_peak_memory(lambda: model.transform(X, device="cpu"))
    assert peak < scores.nbytes + 5e6


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_sparse_data_is_never_densified_whole(solver):
    X = scipy.sparse.random_array(
        (200_000, 300), density=0.005, format="csr", rng=0
    ) @ scipy.sparse.diags_array(1 / np.arange(1, 301.0))
    (model, _), peak = measure_peak_memory(lambda: gpupca.fit_transform(X, 3, solver=solver, device="cpu"))
    assert peak < 200_000 * 300 * 8 / 6
    mean = X.mean(axis=0)
    covariance = ((X.T @ X).toarray() - 200_000 * np.outer(mean, mean)) / 199_999
    np.testing.assert_allclose(model.explained_variance, np.linalg.eigvalsh(covariance)[:-4:-1], rtol=1e-9)


def get_blas_threads():
    return {
        library["filepath"]: library["num_threads"]
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }


def test_thread_limits_are_restored_after_concurrent_and_failed_fits():
    X = make_decaying(100_000, 20)
    gpupca.fit(X, device="cpu")
    before, sequential = get_blas_threads(), gpupca.fit(X, device="cpu")
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: gpupca.fit(X, device="cpu"), range(12)))
    assert all(model.stretch.tobytes() == sequential.stretch.tobytes() for model in models)
    with pytest.raises(ZeroDivisionError):
        CPU.run_workers(X, 1000, lambda blocks: 1 / 0)
    assert get_blas_threads() == before


def test_any_thread_can_set_blas_limits_after_a_fit():
    def count_threads_under_limit():
        with threadpool_limits(1):
            return max(get_blas_threads().values())

    gpupca.fit(make_decaying(100_000, 20), device="cpu")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_threads_under_limit).result() == 1


def count_threads_used():
    return len(set(CPU.run_workers(np.zeros((400_000, 8)), 1000, lambda blocks: threading.get_ident())))


def test_threads_follow_the_limits_of_the_process():
    with threadpool_limits(1):
        assert count_threads_used() == 1
    with limit_threads(1):
        assert count_threads_used() == 1
    assert (count_threads_used() > 1) == (get_thread_count() > 1)
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)([joblib.delayed(get_thread_count)()]) == [1]


@pytest.mark.parametrize("threads", [3, 7])
def test_any_thread_count_meets_the_contract(threads, monkeypatch):
    monkeypatch.setattr("gpupca.backends.cpu.get_thread_count", lambda: threads)
    X = make_decaying(100_003, 41, "f4")
    model, scores = gpupca.fit_transform(X, 4, device="cpu")
    assert_matches(model, X)
    assert np.abs(scores - compute_reference(X).compute_scores(4)).max() < 1e-3


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * 10**9), ("1.5 mb", 1_500_000), ("1GiB", 2**30), (4096, 4096), (2e9, 2 * 10**9)],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.slow
@pytest.mark.parametrize("as_sparse", [False, True])
def test_more_than_two_billion_elements(as_sparse, device):
    n, d = 2_200_000, 1000
    tail = (make_gaussian(1000, d) * 30 / np.arange(1, d + 1) ** 0.5 + 100).clip(1, 255).astype("u1")
    X = np.full((n, d), 100, "u1")
    X[-1000:] = tail
    if as_sparse:
        matrix = scipy.sparse.csr_array((n, d), dtype="u1")
        matrix.data, matrix.indices, matrix.indptr = X.ravel(), np.tile(np.arange(d), n), np.arange(n + 1) * d
        X = matrix
    model, scores = gpupca.fit_transform(X, 2, device=device)
    deviations = tail - 100.0
    mean = deviations.sum(axis=0) / n
    values, vectors = np.linalg.eigh((deviations.T @ deviations - n * np.outer(mean, mean)) / (n - 1))
    np.testing.assert_allclose(model.explained_variance, values[:-3:-1], rtol=1e-5)
    np.testing.assert_allclose(
        np.abs(to_numpy(scores[-1])), np.abs((deviations[-1] - mean) @ vectors[:, :-3:-1]), rtol=1e-3
    )
