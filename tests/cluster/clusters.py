"""Clusters on the loopback interface, and data for them."""

import contextlib
import gc
import logging
import os
import socket
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster, WorkerPlugin

from gpupca.execution import create_executor


@contextlib.contextmanager
def open_loopback_cluster(workers, *, processes=False, threads=1, **options):
    gc.collect()  # Dask deadlocks if an old client is collected while a new event loop starts
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            processes=processes,
            protocol="tcp://",
            host="127.0.0.1",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            **{"memory_limit": None} | options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def get_closed_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


class KillOncePlugin(WorkerPlugin):
    """Kills the first worker to finish `after` tasks of one `kind`, with their results. `marker` records it."""

    name = "kill-once"

    def __init__(self, marker, kind, after):
        self.marker, self.kind, self.left = Path(marker), f"gpupca_{kind}", after

    def transition(self, key, start, finish, **_):
        if (start, finish) == ("executing", "memory") and self.kind in str(key):
            self.left -= 1
            if not self.left:
                with contextlib.suppress(FileExistsError):
                    self.marker.touch(exist_ok=False)
                    psutil.Process(os.getpid()).kill()


@contextlib.contextmanager
def kill_worker_during(client, directory, kind, after):
    marker = directory / ".killed"
    client.register_plugin(KillOncePlugin(marker, kind, after))
    try:
        yield
    finally:
        client.wait_for_workers(2, timeout=60)
        client.unregister_worker_plugin(KillOncePlugin.name)
    assert marker.exists(), "no worker was killed"


def make_dask_array(grid, meta=None):
    """A Dask array of a list of rows of blocks, which may be of any kind."""
    name = f"blocks-{os.urandom(8).hex()}"
    graph = {(name, i, j): block for i, row in enumerate(grid) for j, block in enumerate(row)}
    chunks = tuple(row[0].shape[0] for row in grid), tuple(block.shape[1] for block in grid[0])
    return da.Array(graph, name, chunks, meta=grid[0][0][:0, :0] if meta is None else meta)


def split_into_blocks(X, rows, columns=(), convert=lambda block: block):
    """`X` as a Dask array, with blocks that start at these rows and columns."""

    def spans(edges, size):
        return [slice(a, b) for a, b in zip([0, *edges], [*edges, size], strict=True)]

    return make_dask_array(
        [[convert(X[r, c]) for c in spans(columns, X.shape[1])] for r in spans(rows, X.shape[0])]
    )


def hide_row_counts(array):
    return array[da.ones(array.shape[0], dtype=bool, chunks=array.chunks[:1])]


def make_uncomputable_array(shape, chunks):
    def refuse():
        raise AssertionError("a block was computed")

    block = da.from_delayed(dask.delayed(refuse)(), shape, dtype=np.float64)
    return block.rechunk(chunks)


def write_shards(directory, X, edges, suffix="npy"):
    directory.mkdir(exist_ok=True)
    for number, part in enumerate(np.split(X, edges)):
        path = directory / f"part{number}.{suffix}"
        if suffix == "npy":
            np.save(path, part)
        else:
            header = ",".join(f"x{j}" for j in range(X.shape[1]))
            np.savetxt(path, part, delimiter=",", header=header, comments="")
    return directory


def make_executor(source, device=None, memory=None, progress=False):
    return create_executor(source, device, memory, progress, flops_per_row=0)
