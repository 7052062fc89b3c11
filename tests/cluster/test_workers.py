"""Workers: their number, devices, threads and deaths, and reaching them."""

import contextlib
import functools
import operator
import threading

import dask
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.sizeof import sizeof
from threadpoolctl import threadpool_info

import gpupca
from gpupca.backends import threads
from gpupca.errors import DeviceError, InputError
from gpupca.execution import worker as cluster_worker
from gpupca.sources.cluster import ClusterFiles, connect, connection, open_dask, scheduling
from tests.cluster.clusters import (
    get_closed_address,
    kill_worker_during,
    make_executor,
    open_loopback_cluster,
    split_into_blocks,
    write_shards,
)
from tests.cupy_double import Machine, pretend_gpu
from tests.devices import GPU_ERROR
from tests.reference import assert_matches, make_decaying

X = make_decaying(2400, 24)
EDGES = list(range(100, 2400, 100))


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_result_is_bit_identical_for_any_worker_count(processes, solver):
    data = split_into_blocks(X, EDGES)
    models = [gpupca.fit(data, 3, solver=solver)]
    with open_loopback_cluster(1) as one, one.as_current():
        models.append(gpupca.fit(data, 3, solver=solver))
    with dask.config.set(scheduler="synchronous"):
        models.append(gpupca.fit(data, 3, solver=solver))
    assert_matches(models[0], X)
    for model in models[1:]:
        np.testing.assert_array_equal(model.components, models[0].components)
        np.testing.assert_array_equal(model.stretch, models[0].stretch)


def test_a_worker_killed_in_a_fit_of_files(processes, tmp_path):
    source = ClusterFiles(gpupca.open_files(write_shards(tmp_path, X, EDGES)), processes)
    undisturbed = gpupca.fit(source, 3)
    with kill_worker_during(processes, tmp_path, "reduce", after=5):
        model = gpupca.fit(source, 3, progress=True)
    assert_matches(model, X)
    assert model.n_samples == len(X)
    np.testing.assert_array_equal(model.components, undisturbed.components)


def test_a_worker_killed_in_a_later_pass_over_an_array(processes, tmp_path):
    data = processes.persist(split_into_blocks(X, EDGES[1::2]) + 0)
    with kill_worker_during(processes, tmp_path, "merge", after=4):
        model = gpupca.fit(data, 3, solver="krylov", sample_weight=np.ones(len(X)), missing="mean")
    assert_matches(model, X)
    assert model.n_samples == len(X)


def kill_process(chunk, backend):
    psutil.Process().kill()


def test_a_task_that_kills_every_worker(processes):
    source = open_dask(split_into_blocks(X, []))
    allow = functools.partial(processes.run_on_scheduler, _allow_failures)
    before = allow(0)
    try:
        with pytest.raises(DeviceError, match=r"A task was running each time .* tcp://127.0.0.1.* memory"):
            make_executor(source).reduce_blocks(source, kill_process, operator.add)
    finally:
        allow(before)


def _allow_failures(count, dask_scheduler):
    before, dask_scheduler.allowed_failures = dask_scheduler.allowed_failures, count
    return before


def install_gpu_double(dask_worker):
    dask_worker.pretence = contextlib.ExitStack()
    dask_worker.pretence.enter_context(pretend_gpu())


def remove_gpu_double(dask_worker):
    uploaded = Machine.current.count["uploaded"]
    dask_worker.pretence.close()
    return uploaded


class HugeSource(ClusterFiles):
    """So large, to the plan, that a GPU is worth starting."""

    expected_rows = 10**10


@pytest.mark.skipif(not GPU_ERROR, reason="needs a worker without a GPU")
def test_a_cluster_of_a_cpu_and_a_gpu(processes, tmp_path):
    source = HugeSource(gpupca.open_files(write_shards(tmp_path, X, EDGES)), processes)
    gpu_worker, cpu_worker = processes.nthreads()
    processes.run(install_gpu_double, workers=[gpu_worker])
    try:
        for solver in ("covariance", "krylov"):
            assert_matches(gpupca.fit(source, 3, solver=solver), X)
        with pytest.raises(DeviceError, match=f"On worker {cpu_worker}: CuPy"):
            gpupca.fit(source, 3, device="cuda")
    finally:
        uploaded = processes.run(remove_gpu_double, workers=[gpu_worker])[gpu_worker]
    assert uploaded > X.nbytes / len(EDGES)


def test_dask_is_told_the_size_of_statistics():
    assert sizeof(cluster_worker.Total(len(X), gpupca.accumulate(X))) > 8 * 24 * 24


def get_task_resources(chunk, backend):
    blas = max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
    return np.array([threads.get_thread_count(), blas, backend.budget])


@pytest.fixture
def many_cores(monkeypatch):
    """Sixteen, which nothing but Dask limits."""
    for module in (threads, cluster_worker):
        monkeypatch.setattr(module, "count_usable_cores", lambda: 16)
    synchronize_limits = threads._synchronize_limits
    monkeypatch.setattr(threads, "_synchronize_limits", lambda: max(synchronize_limits(), 16))


def test_tasks_share_their_workers_threads_and_memory(many_cores):
    before = threadpool_info()
    with open_loopback_cluster(1, threads=4, memory_limit=4 << 30) as client, client.as_current():
        for edges, cores in [([], 4), ([100], 2), (EDGES, 1)]:
            source = open_dask(split_into_blocks(X, edges))
            most = make_executor(source, memory="100GB").reduce_blocks(source, get_task_resources, np.maximum)
            assert list(most) == [cores, 1, cores << 29]
    assert threadpool_info()[: len(before)] == before


def test_a_task_decodes_on_one_thread(client, many_cores, tmp_path, monkeypatch):
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(X.ravel(), 24)})
    pq.write_table(table, tmp_path / "X.parquet", row_group_size=100)
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(self.name), start(self)))
    assert_matches(gpupca.fit(ClusterFiles(gpupca.open_files(tmp_path), client), 3), X)
    assert [name for name in started if name.startswith("gpupca")] == ["gpupca-read_0"]


@pytest.mark.parametrize("remote", [False, True])
def test_progress_counts_each_row_once(request, monkeypatch, remote):
    if remote:
        request.getfixturevalue("client")
    done = []
    monkeypatch.setattr(scheduling, "show_progress", lambda *_: contextlib.nullcontext(done.append))
    assert_matches(gpupca.fit(split_into_blocks(X, [1, 700]), 3, progress=True), X)
    assert sorted(done) == [1, 699, 1700]


def test_a_misspelt_device_is_refused_before_any_work():
    with pytest.raises(InputError, match="is not known"):
        gpupca.plan(split_into_blocks(X, []), device="gpu")


def test_connect(client, tmp_path):
    with connect(client.scheduler.address.removeprefix("tcp://")) as other:
        assert_matches(gpupca.fit(ClusterFiles(gpupca.open_files(write_shards(tmp_path, X, 2)), other)), X)
    assert other.status == "closed" and len(client.nthreads()) == 2
    with pytest.raises(DeviceError, match="scheduler was lost"):
        gpupca.fit(ClusterFiles(gpupca.open_files(tmp_path), other))


def test_an_unreachable_scheduler(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT", 0.2)
    closed = get_closed_address()
    for address in (closed, closed.replace("tcp", "pigeon"), closed + "x"):
        with (
            pytest.raises(DeviceError, match=f"Cannot reach a Dask scheduler at {address}"),
            connect(address),
        ):
            pass
    with pytest.raises(DeviceError, match="address is empty"), connect(""):
        pass


def test_a_scheduler_without_workers(monkeypatch):
    monkeypatch.setattr(connection, "WORKER_TIMEOUT", 0.2)
    with (
        open_loopback_cluster(0) as client,
        pytest.raises(DeviceError, match=r"no worker .* `dask worker tcp://127\.0\.0\.1:"),
        connect(client.scheduler.address),
    ):
        pass


def test_a_cluster_with_another_gpupca(client, monkeypatch):
    monkeypatch.setattr(connection, "__version__", "99")
    with (
        pytest.raises(DeviceError, match=r"has gpupca \d.*this machine has 99"),
        connect(client.scheduler.address),
    ):
        pass


_reading, _lost = threading.Event(), threading.Event()


def wait_until_lost(chunk, backend):
    _reading.set()
    return _lost.wait(30)


def test_a_scheduler_that_is_lost_in_a_pass():
    with open_loopback_cluster(1) as owner, connect(owner.scheduler.address) as client, client.as_current():

        def stop():
            _reading.wait(30)
            owner.cluster.loop.add_callback(owner.cluster.scheduler.client_comms[client.id].abort)

        stopper, source = threading.Thread(target=stop), open_dask(split_into_blocks(X, []))
        stopper.start()
        try:
            with pytest.raises(DeviceError, match="scheduler was lost"):
                make_executor(source).reduce_blocks(source, wait_until_lost, operator.add)
        finally:
            _lost.set()
            stopper.join()
