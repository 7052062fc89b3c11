"""Executors run passes over a source: in this process, or on a Dask cluster."""

from __future__ import annotations

from gpupca.backends import select_backend
from gpupca.backends.cpu import NumpyBackend
from gpupca.execution.local import Executor
from gpupca.sources import Source
from gpupca.util.limits import resolve_budget

__all__ = ["Executor", "create_executor"]


def create_executor(
    source: Source, device: str | None, memory: int | str | None, progress: bool, *, flops_per_row: float
) -> Executor:
    """The executor for passes over `source`, on the device that suits their cost."""
    budget = resolve_budget(memory)
    if source.distributed:
        from gpupca.execution.cluster import ClusterExecutor

        select_backend("cpu" if str(device).startswith("cuda") else device, budget=budget)  # validates it
        backend, _ = select_backend("cpu", budget=budget)
        return ClusterExecutor(backend, device, budget, progress, "each worker chooses its own")
    row_count, raw = (
        source.n_rows or source.expected_rows or 0,
        source.raw if source.preprocessing else source,
    )
    backend, reason = select_backend(
        device,
        budget=budget,
        data_backend=source.data_backend,
        nbytes=row_count * raw.n_features * raw.dtype.itemsize * (raw.density or 1),
        flops=row_count * flops_per_row,
    )
    if source.reads_storage and backend.name == "cpu":
        backend = NumpyBackend(budget, is_single_fit=True)
    return Executor(backend, device, budget, progress, reason)
