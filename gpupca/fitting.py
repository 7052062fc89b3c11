"""`fit`, `fit_transform`, `plan` and `accumulate`.

The pipeline is: open, plan, centre and multiply, `eigh`, build the model.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.errors import InputError
from gpupca.execution import Executor
from gpupca.model import Model, Plan
from gpupca.model.builder import build_model
from gpupca.model.shapes import check_detached
from gpupca.options import Options, show_options
from gpupca.planning import ExecutionPlan, plan_accumulation, plan_fit, plan_statistics_fit
from gpupca.solvers.covariance import solve_covariance, solve_statistics
from gpupca.solvers.gram import solve_gram
from gpupca.solvers.krylov import solve_krylov
from gpupca.solvers.precision import Attempt, compute_statistics, start_attempts
from gpupca.solvers.problem import Problem
from gpupca.sources import ArraySource, Source, is_single_pass, open_source
from gpupca.sources.description import describe_input, preprocess_source
from gpupca.stats.inspection import check_finite
from gpupca.stats.numerics import estimate_eigh_flops
from gpupca.stats.observed import Fill, compute_observed_means, merge_observed_means
from gpupca.stats.statistics import Statistics
from gpupca.stats.streaming import Accumulator, accumulate_source
from gpupca.validation import check_sample_weight

_SOLVERS = {"covariance": solve_covariance, "gram": solve_gram, "krylov": solve_krylov}


@show_options()
def fit(data: Any, n_components: Any = None, *, sample_weight: Any = None, **keywords: Any) -> Model:
    """Principal component analysis of `data`, which is never changed.

    data: a NumPy, CuPy or DLPack array, a memory map, a sparse matrix, a data frame, AnnData, a path, glob or
        list of paths, an iterable of row blocks, a Dask array, or `Statistics`.
    n_components: a count, a fraction of the variance in (0, 1) to exceed, "mle", or None for all.
    sample_weight: frequency weights; 2 means the row twice.
    center: subtract each feature's mean.
    scale: divide each feature by its standard deviation (over n - 1).
    missing: what a NaN means: "error", "mean" (of the feature's observed values) or "drop" (the row).
    features: "columns" for n x d data, or "rows" for d x n. The model takes and returns that layout.
    device: "auto", "cpu", "cuda" or "cuda:N". None means `GPUPCA_DEVICE`, or else "auto".
    solver: "auto", "covariance", "gram" or "krylov".
    memory: a budget for working memory, such as "2GB". None means half of the machine's or container's.
    progress: show a bar on standard error during long passes over chunked data.
    whiten, normalize_scores: make `transform` scale each score to variance 1, and each row of scores to norm 1.
    preprocess: "l2" (each row to norm 1), "log1p", or "lognorm" (each row to a sum of 10,000, then log1p).
    feature_weight: each centred and scaled feature is multiplied by the square root of its weight.
    n_feature_axes: for data of 3 or more axes, how many trailing ones are features.
    mask: the features to fit: booleans, a column of AnnData's `var`, or "none".
    """
    options = Options.from_keywords("fit", {"n_components": n_components, **keywords})
    if isinstance(data, Statistics):
        if "features" not in keywords:  # the model takes the layout that was accumulated
            options = replace(options, features=(data.input_options or {}).get("features", "columns"))
        return fit_statistics(data, _plan_statistics(data, options, sample_weight))
    source = open_input(data, options, sample_weight)
    return execute_plan(source, plan_fit(source, options))


def execute_plan(source: Source, execution: ExecutionPlan) -> Model:
    executor, plan, backend = execution.executor, execution.plan, execution.executor.backend
    with backend.open_scope(), backend.limit_blas_threads(execution.algebra_flops):
        if not source.rereadable:
            accumulator, _ = Accumulator(execution.options.missing).add_source(
                source, executor, is_whole_stream=True
            )
            return fit_accumulator(accumulator, execution.options, execution)
        problem = _define_problem(source, execution, plan.solver)
        attempt = start_attempts(problem, plan.solver, plan.precision)
        while True:
            statistics = compute_statistics(problem, executor, attempt)  # centre and multiply
            outcome = _SOLVERS[attempt.solver](problem, statistics, executor, attempt)  # eigh
            if not isinstance(outcome, Attempt):  # a spectrum that meets the accuracy contract
                break
            if outcome.solver != attempt.solver:
                reason = f"krylov had not converged after {executor.pass_count} passes"
                plan = replace(plan, solver=outcome.solver, solver_reason=reason)
                problem = replace(problem, source=_load_source(problem.source, execution, outcome.solver))
            attempt = outcome
        plan = replace(plan, passes=executor.pass_count, key=source.key)
        return build_model(outcome, execution.request, execution.options, plan, describe_input(source))


@show_options()
def fit_transform(
    data: Any, n_components: Any = None, *, sample_weight: Any = None, **keywords: Any
) -> tuple[Model, Any]:
    """`fit`, and the scores of `data`. Host data that fits on the GPU is uploaded once for both."""
    options = Options.from_keywords("fit_transform", {"n_components": n_components, **keywords})
    check_rereadable("fit_transform reads the data twice", data)
    source = open_input(data, options, sample_weight)
    check_detached(source)
    execution = plan_fit(source, options)
    with execution.executor.backend.open_scope():
        source = source.cache_on_device(execution.executor.backend)
        model = execute_plan(source, execution)
        return model, model.apply_method("transform", source.raw, execution.executor)


@show_options()
def plan(data: Any, n_components: Any = None, *, sample_weight: Any = None, **keywords: Any) -> Plan:
    """What `fit` would do with the same arguments, and why. Reads headers at most."""
    options = Options.from_keywords("plan", {"n_components": n_components, **keywords})
    if isinstance(data, Statistics):
        return _plan_statistics(data, options, sample_weight).plan
    check_rereadable("plan would consume the first block", data)
    return plan_fit(open_input(data, options, sample_weight), options).plan


@show_options(reads_only=True)
def accumulate(data: Any, *, sample_weight: Any = None, **keywords: Any) -> Statistics:
    """Read `data` once, into statistics that can be merged, saved, and fitted with any k and scaling."""
    options = Options.from_keywords("accumulate", keywords, reads_only=True)
    source = open_input(data, options, sample_weight)
    return execute_accumulation(source, plan_accumulation(source, options))


def execute_accumulation(source: Source, execution: ExecutionPlan) -> Statistics:
    source.raw.check_rounded_constants(lambda _: False)
    with execution.executor.backend.open_scope():
        stats = accumulate_source(source, execution.executor, execution.options.missing)
    if execution.options.features == "columns":
        return stats
    return replace(stats, input_options={**(stats.input_options or {}), "features": "rows"})


def open_input(data: Any, options: Options, sample_weight: Any = None) -> Source:
    """The validated data, with its layout, weights, preprocessing and mask."""
    source = open_source(
        data,
        features=options.features,
        n_feature_axes=options.n_feature_axes,
        mask=options.mask,
        memory=options.memory,
    )
    if sample_weight is not None:
        source = source.attach_weights(check_sample_weight(sample_weight))
    columns = None if source.feature_mask is None else np.flatnonzero(source.feature_mask)
    return preprocess_source(source, options.preprocess, columns)


def fit_statistics(stats: Statistics, execution: ExecutionPlan) -> Model:
    backend, plan = execution.executor.backend, replace(execution.plan, key=stats.source_key)
    with backend.open_scope(), backend.limit_blas_threads(estimate_eigh_flops(stats.n_features)):
        spectrum = solve_statistics(stats.remove_indicators(), execution.request, backend)
        return build_model(spectrum, execution.request, execution.options, plan, describe_input(stats))


def fit_accumulator(
    accumulator: Accumulator, options: Options, execution: ExecutionPlan | None = None
) -> Model:
    """The model of a stream so far. While all its rows are still buffered, they are fitted as one array."""
    stats = accumulator.merged
    if accumulator.waiting:
        rows = accumulator.join_buffered_chunks()
        source = ArraySource(rows.data, names=rows.names)
        vars(source).update(describe_input(accumulator), weights=rows.weights)
        if stats is None:
            return execute_plan(source, plan_fit(source, options))
        executor = (execution or plan_accumulation(source, options)).executor
        with executor.backend.open_scope():
            stats = accumulator.compute_statistics(executor.backend)
    assert stats is not None
    model = fit_statistics(stats, execution or plan_statistics_fit(stats, options))
    if accumulator.inherited_error:
        model = replace(
            model, error_estimate=model.error_estimate + accumulator.inherited_error * (model.stretch > 0)
        )
    return model


def _plan_statistics(stats: Statistics, options: Options, sample_weight: Any) -> ExecutionPlan:
    if sample_weight is not None:
        raise InputError("Statistics input requires sample_weight=None; give the weights to accumulate.")
    if not (
        options.mask is None
        or (isinstance(options.mask, str) and options.mask == (stats.mask_name or "none"))
    ):
        raise InputError("Statistics input requires mask=None; give the mask to accumulate.")
    if options.n_feature_axes not in (None, len(stats.feature_shape or (0,))):
        raise InputError("Statistics input requires n_feature_axes=None; give it to accumulate.")
    return plan_statistics_fit(stats, options)


def check_rereadable(reason: str, data: Any) -> None:
    if is_single_pass(data) or (isinstance(data, Source) and not data.rereadable):
        raise InputError(f"{reason}, which a stream does not allow; pass a list of blocks.")


def _define_problem(source: Source, execution: ExecutionPlan, solver: str) -> Problem:
    """Under `missing="mean"`, a first pass finds the values to fill in."""
    missing, fill, absent = execution.options.missing, None, None
    if execution.plan.passes > 1:
        source = _load_source(source, execution, solver)
    if missing == "mean":
        step = functools.partial(compute_observed_means)
        count, shift, mean = execution.executor.reduce_blocks(source, step, merge_observed_means)
        fill, absent = Fill(shift, mean), None if count.all() else count == 0
    return Problem(
        source, execution.request, missing, fill, absent, execution.pass_limit, execution.fallback_solver
    )


def _load_source(source: Source, execution: ExecutionPlan, solver: str) -> Source:
    """The source as the solver's passes read it fastest. The Gram solver needs all rows in memory."""
    executor: Executor = execution.executor
    # A mask that keeps few features is applied once, rather than in each of many passes.
    selected_bytes = (source.expected_rows or 0) * source.n_features * 12 * (source.density or 1)
    is_small_selection = (
        2 * source.n_features <= source.raw.n_features and 8 * selected_bytes <= executor.budget
    )
    if not source.in_memory and (
        solver == "gram" or (solver == "krylov" and is_small_selection and not source.reads_storage)
    ):
        source = executor.gather_source(
            source, functools.partial(check_finite, missing=execution.options.missing)
        )
    return source.cache_on_device(executor.backend)
