"""Fits by each solver and from blocks, so that one test can cover every fit method."""

import contextlib

import pytest

import gpupca
from gpupca.solvers import precision

SOLVERS = ["covariance", "gram", "krylov"]
FIT_METHODS = [*SOLVERS, "blocks", "stream"]
_BUFFER_THRESHOLDS = (
    "sources.stream._LARGE_BLOCK_BYTES",
    "sources.stream._LARGE_BLOCK_ASPECT",
    "stats.streaming._SHORT_STREAM_BYTES",
    "backends.base.Backend.stream_buffer_bytes",
    "backends.cuda.tuning.STREAM_BUFFER_BYTES",
)


def split_rows(X, rows):
    return [X[start : start + rows] for start in range(0, X.shape[0], rows)]


@contextlib.contextmanager
def disable_buffering():
    """Small blocks are summarised separately and merged, as large ones are."""
    with pytest.MonkeyPatch.context() as patch:
        for threshold in _BUFFER_THRESHOLDS:
            patch.setattr(f"gpupca.{threshold}", 0)
        yield


@pytest.fixture(params=["buffered", "unbuffered"])
def any_buffering(request):
    with disable_buffering() if request.param == "unbuffered" else contextlib.nullcontext():
        yield


def fit_with_method(fit_method, X, k=None, *, block_rows=None, **options):
    """A forced solver, a list of blocks that can be read again, or a stream that cannot."""
    if fit_method in SOLVERS:
        return gpupca.fit(X, k, solver=fit_method, **options)
    blocks = split_rows(X, block_rows or max(1, X.shape[0] * 3 // 10))
    with disable_buffering():
        return gpupca.fit(blocks if fit_method == "blocks" else iter(blocks), k, **options)


def limit_rows_for_gram(fit_method, X, rows=250):
    """Fewer rows for the solver whose cost is cubic in them."""
    return X[:: max(1, X.shape[0] // rows)] if fit_method == "gram" else X


@pytest.fixture
def eager_float32(monkeypatch):
    """Small jobs try float32 first, as large ones do."""
    monkeypatch.setattr(precision, "SMALL_JOB_FLOPS", 0)
