"""Data on a GPU stays there. The CuPy double counts transfers, waits and decompositions."""

import sys
from pathlib import Path

import numpy as np
import pytest

import gpupca
from gpupca.backends import CPU
from gpupca.backends.cpu import NumpyBackend
from gpupca.backends.cuda import tuning
from gpupca.solvers.subspace import iterate_subspace
from tests.core.fit_methods import split_rows
from tests.cupy_double import pretend_gpu
from tests.devices import copy_to_gpu
from tests.reference import assert_matches, make_decaying, make_gaussian

D = 400
X = make_decaying(2400, D, np.float32, power=0.5)
MATRIX_BYTES = 8 * D * D


@pytest.fixture
def count_calls():
    """Runs a call twice, and gives the second result and the double's counters for it."""

    def run_twice(call):
        call()
        machine.reset_counters()
        result = call()
        return result, machine.count.copy()

    with pretend_gpu() as machine:
        yield run_twice


def count_moved_bytes(count):
    return count["uploaded"] + count["downloaded"]


def test_a_repeated_transform_uploads_nothing(count_calls):
    model, row = gpupca.fit(X, 16, device="cpu"), copy_to_gpu(X[:1])
    _, count = count_calls(lambda: model.transform(row))
    assert count["uploaded"] == 0
    assert count["waits"] <= 1


@pytest.mark.parametrize("buffer_bytes", [0, tuning.STREAM_BUFFER_BYTES])
@pytest.mark.parametrize("rows", [100, 1200])
def test_partial_fit_moves_no_rows_and_no_matrix(count_calls, monkeypatch, rows, buffer_bytes):
    monkeypatch.setattr(tuning, "STREAM_BUFFER_BYTES", buffer_bytes)
    batches = [copy_to_gpu(batch) for batch in split_rows(X, rows)]

    def feed_batches():
        pca = gpupca.PCA(8)
        for batch in batches:
            pca.partial_fit(batch)
        return pca

    pca, count = count_calls(feed_batches)
    assert count_moved_bytes(count) < MATRIX_BYTES / 8
    assert_matches(pca.model_, X)


def test_a_list_of_batches_costs_what_one_array_does(count_calls):
    whole, batches = copy_to_gpu(X), [copy_to_gpu(batch) for batch in split_rows(X, 30)]
    _, expected = count_calls(lambda: gpupca.fit(whole, 8))
    model, count = count_calls(lambda: gpupca.fit(batches, 8))
    assert count["waits"] <= expected["waits"]
    assert count_moved_bytes(count) <= count_moved_bytes(expected) < MATRIX_BYTES / 2
    assert_matches(model, X)


def test_eigh_moves_no_matrix(count_calls):
    matrix = copy_to_gpu(np.cov(X.T))
    _, count = count_calls(lambda: gpupca.eigh(matrix))
    assert count_moved_bytes(count) < MATRIX_BYTES / 20


def test_wide_data_downloads_its_components_once(count_calls):
    wide = make_decaying(150, 6000, np.float32, power=0.5)
    resident = copy_to_gpu(wide)
    model, count = count_calls(lambda: gpupca.fit(resident, 60))
    assert count["downloaded"] < 1.5 * model.components.nbytes
    assert count["uploaded"] < 0.3 * model.components.nbytes
    assert_matches(model, wide)


def test_few_components_take_no_full_eigh(count_calls, monkeypatch):
    data, sizes, eigh = make_decaying(1500, 768, np.float32, power=0.5), [], NumpyBackend.eigh
    monkeypatch.setattr(
        NumpyBackend, "eigh", lambda self, matrix: sizes.append(len(matrix)) or eigh(self, matrix)
    )
    resident = copy_to_gpu(data)
    model, count = count_calls(lambda: gpupca.fit(resident, 32, solver="covariance"))
    assert count["eigh"] == 0
    assert count["waits"] <= 20
    assert len(sizes) <= 2 * 3 and max(sizes) < 100
    assert_matches(model, data)


INDICES = np.arange(1, 301.0)
SPECTRA = {
    "1/i": (1 / INDICES, True),
    "steep": (0.5**INDICES, True),
    "one dominant value": (np.r_[1e4, 1 / INDICES[1:]], True),
    "a tie at k inside the block": (np.r_[1 / INDICES[:5], np.full(10, 0.1), 0.5 / INDICES[15:]], True),
    "rank between k and the block": (np.r_[1 / INDICES[:14], np.zeros(286)], True),
    "a tie at k beyond the block": (np.r_[1 / INDICES[:5], np.full(100, 0.1), 1 / INDICES[105:]], None),
    "flat": (1 - INDICES / 3000, False),
    "rank below k": (np.r_[1 / INDICES[:6], np.zeros(294)], False),
}


@pytest.mark.parametrize(("values", "converges"), SPECTRA.values(), ids=SPECTRA)
def test_subspace_iteration_is_accurate_or_returns_none(values, converges):
    basis = np.linalg.qr(make_gaussian(300, 300))[0]
    matrix = basis * values @ basis.T
    result = iterate_subspace(matrix, 10, 1e-6, CPU, 60)
    assert converges in (None, result is not None)
    if result:
        found, vectors, residuals = result
        assert np.all(np.abs(found - values[:10]) <= residuals + 1e-15 * values[0])
        assert np.all(np.linalg.norm(vectors @ matrix - found[:, None] * vectors, axis=1) <= 1.01e-6 * found)
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(10), atol=1e-11)


def test_a_small_fit_has_a_short_call_graph():
    data, package = make_gaussian(1000, 10), str(Path(gpupca.__file__).parent)
    gpupca.fit(data, 2)
    functions, depth, max_depth = set(), 0, 0

    def trace_call(frame, event, _):
        nonlocal depth, max_depth
        if frame.f_code.co_filename.startswith(package) and event in ("call", "return"):
            functions.add(frame.f_code)
            depth += 1 if event == "call" else -1
            max_depth = max(max_depth, depth)

    sys.setprofile(trace_call)
    try:
        gpupca.fit(data, 2)
    finally:
        sys.setprofile(None)
    assert max_depth <= 12
    assert len(functions) <= 75, sorted(code.co_qualname for code in functions)
