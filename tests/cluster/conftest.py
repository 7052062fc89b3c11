import pytest

pytest.importorskip("distributed")

import dask

from tests.cluster.clusters import open_loopback_cluster


@pytest.fixture(scope="package")
def _threads():
    with open_loopback_cluster(2, processes=False) as client:
        yield client


@pytest.fixture
def client(_threads):
    """Two workers in this process, which share its in-memory file system. Dask arrays run on them."""
    with _threads.as_current():
        yield _threads


@pytest.fixture(scope="package")
def _processes():
    # By default a LocalCluster gives up on a worker that is absent 15 seconds after a death, any death.
    long_timeout = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with long_timeout, open_loopback_cluster(2, processes=True) as client:
        yield client


@pytest.fixture
def processes(_processes):
    """Two worker processes, which are restarted when they die."""
    _processes.wait_for_workers(2, timeout=60)
    with _processes.as_current():
        yield _processes
