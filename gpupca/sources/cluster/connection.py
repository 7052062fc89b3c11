"""Connecting to a scheduler, and converting a cluster's failures to gpupca's errors."""

from __future__ import annotations

import functools
import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from gpupca import __version__
from gpupca.errors import DeviceError
from gpupca.util.extras import format_install_command, import_extra

if TYPE_CHECKING:
    from distributed import Client

CONNECT_TIMEOUT = 5.0  # seconds
WORKER_TIMEOUT = 30.0  # seconds without any worker; they may be starting or restarting


@contextmanager
def connect(address: str) -> Iterator[Client]:
    """A client of the scheduler at `address`, once it has a worker and the whole cluster has this gpupca."""
    distributed = import_extra("distributed", "dask", "Using a scheduler")
    hint = "start one with `dask scheduler`, and give the address that it prints, such as tcp://HOST:8786"
    if not address:  # without one, Dask would start a cluster of its own
        raise DeviceError(f"The scheduler's address is empty; {hint}.")
    client = distributed.Client.__new__(distributed.Client)
    try:
        client.__init__(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        # The garbage collector could close it while Dask holds the lock that closing takes.
        with suppress(AttributeError):  # it failed before it had anything to close
            _close_client(client)
        raise DeviceError(f"Cannot reach a Dask scheduler at {address} ({error}); {hint}.") from error
    try:
        with wrap_cluster_errors(client):
            wait_for_worker(client)
            _check_versions(client)
        yield client
    finally:
        _close_client(client)


def wait_for_worker(client: Client) -> None:
    """Return at once if the cluster has a worker. Raise if it has none for `WORKER_TIMEOUT`."""
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
    except TimeoutError as error:
        address = client.scheduler.address
        raise DeviceError(
            f"The scheduler at {address} has had no worker for {WORKER_TIMEOUT:g} seconds; "
            f"start some with `dask worker {address}`, and run again."
        ) from error


def _close_client(client: Client) -> None:
    """A client that is closed while it reconnects logs a traceback, which would hide gpupca's message."""
    logger = logging.getLogger("distributed.client")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        client.close()
    finally:
        logger.disabled = was_disabled


def _check_versions(client: Client) -> None:
    """The scheduler needs gpupca too, since it unpickles the tasks."""
    get_version = functools.partial(pkgutil.resolve_name, "gpupca:__version__")  # unpickles without gpupca
    versions = {"The scheduler": None}
    with suppress(ImportError):
        versions["The scheduler"] = client.run_on_scheduler(get_version)
    for address, result in client.run(get_version, on_error="return").items():
        versions[f"Worker {address}"] = None if isinstance(result, Exception) else result
    for member, version in versions.items():
        if version != __version__:
            raise DeviceError(
                f"{member} has {f'gpupca {version}' if version else 'no gpupca'}, and this machine has "
                f"{__version__}; run {format_install_command('all')} there, and restart it."
            )


@contextmanager
def wrap_cluster_errors(client: Client) -> Iterator[None]:
    """Around waits for a cluster. Errors raised by the tasks themselves pass through."""
    from distributed import KilledWorker
    from distributed.client import FutureCancelledError
    from distributed.comm import CommClosedError

    try:
        yield
    except KilledWorker as error:
        raise DeviceError(
            f"A task was running each time that a worker died, last on {error.last_worker.address}, most "
            "likely for lack of memory; see the workers' logs, and give them more or use smaller blocks."
        ) from error
    except Exception as error:
        if client.status == "running" and not isinstance(error, FutureCancelledError | CommClosedError):
            raise
        raise DeviceError(
            "The Dask scheduler was lost, or the work was cancelled; check that it is up, and run again."
        ) from error
