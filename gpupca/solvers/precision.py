"""The precision sequence: float32, float64, and float64 refined by a second pass.

A solver returns either a `Spectrum` that meets the accuracy contract, or the `Attempt` to make next.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np

from gpupca.backends import CPU, Array, Backend
from gpupca.backends.dtypes import FLOAT32, FLOAT64, is_low_precision
from gpupca.execution import Executor
from gpupca.solvers.problem import Problem, Request
from gpupca.sources import Chunk, Source
from gpupca.stats.chunk_statistics import compute_chunk_statistics
from gpupca.stats.inspection import sample_rows
from gpupca.stats.refinement import refine_statistics
from gpupca.stats.statistics import Statistics, add_statistics

REFINED = "float64, refined"
SMALL_JOB_FLOPS = 2e7  # below this, float32 and managing threads save less than they cost


@dataclass(frozen=True, eq=False)
class Attempt:
    solver: str
    precision: str
    statistics: Statistics | None = None  # from the attempt before
    warm_start: Array = None  # whatever else the solver can reuse from that attempt

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32 if self.precision == "float32" else FLOAT64

    def escalate(self, statistics: Statistics, used_precision: str, warm_start: Array = None) -> Attempt:
        """The attempt that follows a failure in `used_precision`."""
        if used_precision == "float64":
            return Attempt(self.solver, REFINED, statistics, warm_start)
        reusable = statistics if statistics.precision == "float64" else None
        return Attempt(self.solver, "float64", reusable, warm_start)


def choose_first_precision(source: Source, n: int, k: int, request: Request, backend: Backend) -> str:
    """From the shape alone. Small variances often need float64, so start there if a failure would be costly."""
    d, side = source.n_features, min(n, source.n_features)
    if not is_low_precision(source.dtype) or n * d * side <= SMALL_JOB_FLOPS:
        return "float64"
    repeats_slow_read = k >= side and source.reads_storage
    repeats_large_eigh = 4 * k > side and max(n, d) < 20 * side
    if request.fraction is None and (repeats_slow_read or repeats_large_eigh):
        return "float64"
    return backend.choose_first_precision(side).name


def start_attempts(problem: Problem, solver: str, precision: str) -> Attempt:
    """The first attempt. Where all components are requested, a sample avoids a float32 pass that would fail."""
    source, request, d = problem.source, problem.request, problem.source.n_features
    sample_size = max(8 * d, 256)
    requests_all = solver == "covariance" and request.fraction is None and (request.count or d) >= d
    if (
        precision == "float32"
        and requests_all
        and source.in_memory
        and (source.n_rows or 0) >= 32 * sample_size
    ):
        (chunk,) = source.iter_chunks(0)
        sample = np.nan_to_num(sample_rows(chunk, sample_size), posinf=0, neginf=0).astype(FLOAT64)
        stats = compute_chunk_statistics(Chunk(sample), CPU)
        # A quarter of the real error, since the smallest variance of so few rows comes out too low.
        if not replace(stats, noise=np.finfo(FLOAT32).eps / 4 * stats.squares, dtype=FLOAT32).is_sufficient():
            precision = "float64"
    return Attempt(solver, precision)


def compute_statistics(problem: Problem, executor: Executor, attempt: Attempt) -> Statistics:
    """Centre and multiply: the d x d scatter for the covariance solver, and its diagonal for the others."""
    source, request, diagonal = problem.source, problem.request, attempt.solver != "covariance"
    if (stats := attempt.statistics) is not None:
        if diagonal or attempt.precision != REFINED:
            return stats
        if stats.is_sufficient():
            return stats.to_factor()
        refined = refine_statistics(stats, lambda step: executor.reduce_blocks(source, step, operator.add))
        return replace(refined, precision=REFINED)
    # Errors in a mean that is subtracted are of second order. Those in a scale, or in a mean that stays, are not.
    dtype = FLOAT64 if diagonal and (request.scale or not request.center) else attempt.dtype
    step = functools.partial(
        compute_chunk_statistics,
        precision=dtype,
        missing=problem.missing,
        diagonal=diagonal,
        fill=problem.fill,
    )
    stats = executor.reduce_blocks(source, step, add_statistics)
    return (
        stats if problem.absent_features is None else replace(stats, absent_features=problem.absent_features)
    )
