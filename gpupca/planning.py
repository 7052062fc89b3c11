"""Choosing the device, solver and first precision: a function of shape, dtype, k and memory alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpupca.backends import select_backend
from gpupca.backends.dtypes import get_tolerance
from gpupca.errors import BudgetError, InputError
from gpupca.execution import Executor, create_executor
from gpupca.model import Plan
from gpupca.options import Options
from gpupca.solvers import lanczos
from gpupca.solvers.eigen import estimate_eigenpair_seconds
from gpupca.solvers.krylov import choose_block_size, estimate_working_bytes
from gpupca.solvers.precision import SMALL_JOB_FLOPS, choose_first_precision
from gpupca.solvers.problem import Request, estimate_result_bytes
from gpupca.sources import Source
from gpupca.sources.chunk import choose_chunk_bytes
from gpupca.stats.numerics import estimate_eigh_flops
from gpupca.stats.standardization import check_sample_count
from gpupca.stats.statistics import Statistics
from gpupca.util.limits import resolve_budget
from gpupca.util.sizes import format_bytes
from gpupca.validation import check_component_count, resolve_feature_weight

_FILE_RATE = 1e9  # bytes a second for a pass over files
_CONVERSION_RATE = 3e9  # the same for data in memory that must be converted or preprocessed
_RANDOM_RATE = 1e8  # values a second for Krylov's start block, which the host draws
_VALUE_FLOPS = 40  # reading and centring one value takes as long as this many flops
_ENTRY_FLOPS = 700  # and mirroring, adding up and centring one entry of the product
_FEATURE_BYTES = 80  # the float64 vectors with one entry for each feature
_FEW_FEATURES = 64  # no other solver can be cheaper than the covariance of so few
_SOLVER_REASONS = {
    "covariance": "one pass gives the d x d matrix",
    "gram": "the n x n matrix is the smaller one",
    "krylov": "few components of a large matrix",
}


class _Cost(NamedTuple):
    seconds: float
    memory: int
    passes: int
    algebra_flops: float  # of the dense algebra that follows a pass


@dataclass(frozen=True)
class ExecutionPlan:
    """A `Plan`, with what is needed to execute it."""

    plan: Plan
    options: Options
    request: Request
    executor: Executor
    algebra_flops: float = np.inf  # infinite where the job is too small for BLAS threads to matter
    fallback_solver: str | None = None  # the direct solver that takes over from a slow Krylov iteration ...
    pass_limit: int | None = None  # ... after this many passes


def plan_fit(source: Source, options: Options) -> ExecutionPlan:
    n, d, row_count = source.n_rows or source.expected_rows, source.n_features, source.n_rows
    if source.weights is not None:
        check_sample_count(weight_sum := float(source.weights.sum(dtype=np.float64)), d, is_weighted=True)
        row_count = max(int(np.count_nonzero(source.weights)), int(weight_sum))
    elif row_count is not None:
        check_sample_count(row_count, d)
    k = min(check_component_count(options.n_components, row_count, d), n or d)
    if not source.rereadable:
        return plan_accumulation(source, options)
    assert n is not None
    side, request = min(n, d), _make_request(options, source, d)
    flops_per_row = d * min(side, 40 * k + 400) + 10 * side**3 / max(n, 1)
    executor = create_executor(
        source, options.device, options.memory, options.progress, flops_per_row=flops_per_row
    )
    precision = choose_first_precision(source, n, k, request, executor.backend)
    capacity = executor.backend.get_capacity(executor.budget)
    buffers = min(executor.budget // 8, 16 * n * d, 64 << 20) + _FEATURE_BYTES * d
    if not source.in_memory:
        buffers += min(4 * choose_chunk_bytes(executor.budget, d), int(n * d * 12 * (source.density or 1)))
    buffers = buffers * min(capacity, executor.budget) // executor.budget  # blocks shrink to suit a small GPU
    solver, reason = "covariance", _SOLVER_REASONS["covariance"]
    costs = {solver: _Cost(0, 40 * d * d + buffers, 1, estimate_eigh_flops(d))}
    if options.solver != "auto" or d > min(n, _FEW_FEATURES):
        if options.n_components != "mle":
            costs = _estimate_costs(
                source, n, max(k, 1), request, precision, executor, costs[solver], buffers
            )
        solver, reason = _choose_solver(options.solver, costs, capacity)
    cost = costs[solver]
    if cost.memory > capacity:
        raise BudgetError(
            f"The {solver} solver needs about {format_bytes(cost.memory)} for {k} components of data of shape "
            f"({n}, {d}), and {format_bytes(capacity)} is free to use on {executor.backend.name}; "
            "ask for fewer components or raise memory."
        )
    passes = cost.passes + (options.missing == "mean")
    device = (executor.device_name, executor.device_reason)
    plan = Plan(n, d, source.dtype.name, *device, solver, reason, precision, passes, cost.memory)
    algebra_flops = cost.algebra_flops if n * d * side > SMALL_JOB_FLOPS else np.inf
    direct = {
        name: each.seconds for name, each in costs.items() if name != "krylov" and each.memory <= capacity
    }
    if solver != "krylov" or not direct:
        return ExecutionPlan(plan, options, request, executor, algebra_flops)
    fallback = min(direct, key=direct.__getitem__)
    # Giving up once the iteration has cost as much as the fallback would at most doubles the best time.
    limit = max(
        passes + 2, int(direct[fallback] / cost.seconds * cost.passes), 300 * (options.solver != "auto")
    )
    return ExecutionPlan(plan, options, request, executor, cost.algebra_flops, fallback, limit)


def plan_accumulation(source: Source, options: Options) -> ExecutionPlan:
    """For data that is summarised in one pass, whatever is requested of it later."""
    if options.solver not in ("auto", "covariance"):
        raise InputError(
            f'solver="{options.solver}" reads the data more than once, which a stream does not allow; '
            'use solver="auto", or pass an array, files or a list of blocks.'
        )
    d = source.n_features
    executor = create_executor(source, options.device, options.memory, options.progress, flops_per_row=d * d)
    memory = 64 * (2 * d if options.missing == "mean" else d) ** 2
    if memory > executor.budget:
        raise BudgetError(
            f"Summarising {d} features in one pass needs about {format_bytes(memory)} for its d x d matrices, and "
            f"the budget is {format_bytes(executor.budget)}; raise memory, or call fit on an array, files or a "
            "list of blocks, which can be read more than once."
        )
    device, solver = (
        (executor.device_name, executor.device_reason),
        ("covariance", "the data is read once"),
    )
    plan = Plan(source.expected_rows, d, source.dtype.name, *device, *solver, "float64", 1, memory)
    return ExecutionPlan(plan, options, _make_request(options, source, d), executor)


def plan_statistics_fit(stats: Statistics, options: Options) -> ExecutionPlan:
    if options.solver not in ("auto", "covariance"):
        raise InputError("Statistics input requires solver 'auto' or 'covariance'.")
    for name, default in (("missing", "error"), ("preprocess", None)):
        requested, accumulated = getattr(options, name), getattr(stats, name)
        if requested not in (default, accumulated) and accumulated != "error":
            raise InputError(
                f"These statistics were accumulated with {name}={accumulated!r}; fit them the same way."
            )
    d, budget = stats.n_features, resolve_budget(options.memory)
    backend, reason = select_backend(
        options.device, budget=budget, data_backend=stats.backend, nbytes=8 * d * d, flops=10 * d**3
    )
    memory = 40 * d * (d if stats.factor is None else min(d, len(stats.factor) + 1))
    if memory > (capacity := backend.get_capacity(budget)):
        raise BudgetError(
            f"Fitting statistics of {d} features needs about {format_bytes(memory)}, and {format_bytes(capacity)} "
            f"is free to use on {backend.name}; raise memory."
        )
    solver = ("covariance", "the statistics hold the d x d matrix")
    plan = Plan(stats.rows, d, stats.dtype.name, backend.name, reason, *solver, "float64", 0, memory)
    executor = Executor(backend, options.device, budget)
    return ExecutionPlan(plan, options, _make_request(options, stats, d), executor)


def _make_request(options: Options, origin: Statistics | Source, d: int) -> Request:
    weights = options.feature_weight
    feature_weight = None if weights is None else resolve_feature_weight(weights, origin, d)
    return Request(options.center, options.scale, options.count, options.fraction, feature_weight)


def _choose_solver(requested: str, costs: dict[str, _Cost], capacity: int) -> tuple[str, str]:
    """The solver, and the reason in words."""
    if requested != "auto":
        if requested not in costs:
            raise InputError(f'solver="{requested}" cannot take this job; use {" or ".join(costs)}.')
        return requested, "as requested"
    fastest = min(costs, key=costs.__getitem__)
    affordable = {name: cost.seconds for name, cost in costs.items() if cost.memory <= capacity}
    if fastest in affordable:
        return fastest, _SOLVER_REASONS[fastest]
    solver = min(affordable or costs, key=lambda name: affordable.get(name, costs[name].memory))
    return solver, f"{fastest} needs {format_bytes(costs[fastest].memory)}"


def _estimate_costs(
    source: Source,
    n: int,
    k: int,
    request: Request,
    precision: str,
    executor: Executor,
    covariance: _Cost,
    buffers: int,
) -> dict[str, _Cost]:
    """Approximate time and memory of each solver that can take the job."""
    backend, budget, d, sparse = (
        executor.backend,
        executor.budget,
        source.n_features,
        source.density is not None,
    )
    speedup, tolerance = 2 if precision == "float32" else 1, get_tolerance(source.dtype)
    rate, value_count = backend.flops * speedup, n * d * (1 if source.density is None else source.density)
    nbytes = value_count * (source.dtype.itemsize + 4 * sparse)
    read_seconds = (
        0 if source.in_memory else nbytes / (_FILE_RATE if source.reads_storage else _CONVERSION_RATE)
    )
    if source.data_backend.name != backend.name and nbytes > backend.get_capacity(
        budget
    ):  # each pass uploads the data again
        read_seconds += nbytes / backend.link_rate
    centre_seconds = n * d * _VALUE_FLOPS / backend.flops
    moment_seconds = 2 * value_count * _VALUE_FLOPS / backend.flops + read_seconds
    result_bytes = estimate_result_bytes(k, d) if request.fraction is None else 0

    def estimate_direct_seconds(side: int, other: int) -> float:
        product_seconds = side * side * (other / rate + _ENTRY_FLOPS / backend.flops)
        return (
            product_seconds
            + centre_seconds
            + estimate_eigenpair_seconds(side, min(k, side), tolerance, backend)
        )

    seconds = estimate_direct_seconds(d, n)
    if sparse and backend.sparse_pair_rate and source.weights is None:
        pair_count = 1.5 * value_count**2 / n + 2 * d * d * (1 + n / 16384)  # rows differ in length
        seconds = min(
            seconds,
            pair_count / backend.sparse_pair_rate + estimate_direct_seconds(d, 0) - centre_seconds,
        )
    costs = {"covariance": covariance._replace(seconds=seconds + read_seconds)}
    if not source.distributed:
        seconds = (
            estimate_direct_seconds(n, d) + moment_seconds + centre_seconds + (2 * n + 4 * k) * d * k / rate
        )
        copy_bytes = int(nbytes * ((0 if source.in_memory else 2) + sparse))
        costs["gram"] = _Cost(
            seconds + 2 * read_seconds * source.in_memory,
            40 * n * n + buffers + result_bytes + copy_bytes,
            3,
            estimate_eigh_flops(n) + 6 * d * k * k,
        )
    guess = k if request.fraction is None else min(k, 100)
    block = choose_block_size(guess, source, backend)
    passes = round(lanczos.estimate_step_count(guess, block, tolerance, sparse=sparse))
    basis = min(lanczos.get_basis_size(guess, block), d)
    step_seconds = 3 * value_count * (block + 6) / (backend.sparse_flops * speedup if sparse else 0.7 * rate)
    step_seconds += (moment_seconds + read_seconds) / 2 + lanczos.estimate_step_seconds(
        d, guess, block, backend
    )
    uncertainty = 1 if request.fraction is None else 1000  # the number of components is not known
    costs["krylov"] = _Cost(
        (moment_seconds + d * block / _RANDOM_RATE + passes * step_seconds) * uncertainty,
        estimate_working_bytes(guess, source, backend) + result_bytes + buffers,
        passes + 1,
        8 * d * basis * block + estimate_eigh_flops(basis),
    )
    return costs
