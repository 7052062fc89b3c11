"""Whole fits: which strategy they take, and that they keep the contract on it."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca.backends.base import FLOAT32
from gpupca.backends.cuda import blas, strategy_selection, tuning
from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.cuda.slices import Slices
from tests import hard_inputs
from tests.cupy_double import cublas, pretend_gpu
from tests.devices import copy_to_gpu
from tests.reference import assert_matches, make_decaying, make_gaussian

pytestmark = [pytest.mark.usefixtures("low_thresholds"), pytest.mark.filterwarnings("error")]


def data(d, dtype, n=5000):
    X = make_decaying(n, d)
    return (X * 12 + 90 if dtype == "uint8" else X).astype(dtype)


CASES = [
    ("H100", 12, "float32", "narrow"),
    ("H100", 66, "float32", "gemmStridedBatchedEx"),
    ("H100", 66, "uint8", "cut"),
    ("H100", 80, "float16", "cut"),
    ("H100", 80, "float32", "cut"),
    ("T4", 100, "float64", "dsyrk"),
    ("T4", 12, "float32", "narrow"),
    ("T4", 66, "float32", "gemmStridedBatchedEx"),
    ("T4", 80, "float32", "cut"),
]


@pytest.mark.parametrize(("gpu_model", "d", "dtype", "call"), CASES)
def test_easy_data_takes_one_pass_on_its_strategy(monkeypatch, gpu_model, d, dtype, call):
    monkeypatch.setattr(tuning, "SPLIT_UP_TO", 90)
    X = data(d, dtype)
    with pretend_gpu(gpu_model) as machine:
        gpupca.fit(X, 4, device="cuda")
        machine.reset_counters()
        model = gpupca.fit(X, 4, device="cuda")
    assert machine.count[call] and model.plan.passes == 1
    assert np.all(assert_matches(model, X) <= model.error_estimate[:4] + 1e-14)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("d", "dtype"), sorted({case[1:3] for case in CASES}))
def test_each_strategy_keeps_the_contract_and_reruns_to_the_bit(gpu, d, dtype, resident):
    X = data(d, dtype)
    first, second = (gpupca.fit(copy_to_gpu(X) if resident else X, 4, device=gpu) for _ in range(2))
    assert_matches(first, X)
    assert np.array_equal(first.components, second.components)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_sparse_fits_keep_the_contract_and_rerun_to_the_bit(gpu, solver):
    X = make_decaying(500, 200) * (make_gaussian(500, 200) > 1)
    X[:, 7] += 1e4
    S = copy_to_gpu(scipy.sparse.csr_matrix(X))
    first, second = (gpupca.fit(S, 3, solver=solver) for _ in range(2))
    assert_matches(first, X)
    assert np.array_equal(first.components, second.components)


def test_wide_and_weighted_fits_use_the_slices_too(gpu, monkeypatch):
    added, add = [], Slices.add_block
    monkeypatch.setattr(
        Slices, "add_block", lambda self, block: added.append(block.values.shape[1]) or add(self, block)
    )
    wide, tall, weights = data(4000, "float32", 90), data(80, "float32"), np.arange(5000) % 3
    assert_matches(gpupca.fit(wide, 3, device=gpu), wide)
    assert_matches(gpupca.fit(tall, 3, device=gpu, sample_weight=weights), tall.repeat(weights, axis=0))
    assert {90, 80} <= set(added)


@pytest.mark.parametrize("gpu_model", ["H100", "T4"])
@pytest.mark.parametrize("d", [66, 80])
def test_an_outlier_hands_over_to_float64(gpu_model, d):
    X = data(d, "float32")
    X[0] = 1e5
    with pretend_gpu(gpu_model):
        model = gpupca.fit(X, 4, device="cuda")
    assert_matches(model, X)
    assert model.plan.precision.startswith("float64") or (gpu_model, d) == ("H100", 66)


@pytest.mark.usefixtures("eager_float32")
@pytest.mark.parametrize("strategy", ["split32", "slices"])
@pytest.mark.parametrize("case", sorted(hard_inputs.CASES.keys() - {"many float32 rows", "flat spectrum"}))
def test_strategies_that_round_keep_the_contract_on_hard_inputs(gpu, monkeypatch, case, strategy):
    choose_strategy = strategy_selection.choose_strategy
    monkeypatch.setattr(CudaBackend, "choose_first_precision", lambda self, features: FLOAT32)
    monkeypatch.setattr(
        strategy_selection,
        "choose_strategy",
        lambda config, is_bytes: strategy if config.dtype == FLOAT32 else choose_strategy(config, is_bytes),
    )
    make, k = hard_inputs.CASES[case]
    X = make()
    assert_matches(gpupca.fit(X, k, device=gpu, solver="covariance"), X)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("columns", [slice(None), slice(1)], ids=["all", "one"])
def test_subnormal_values_survive_flush_to_zero(solver, columns):
    X = make_decaying(300, 280, mean=0)
    X[:, columns] *= 1e-39
    X = X.astype(np.float32)
    with pretend_gpu("T4", flush_to_zero=True):
        model = gpupca.fit(copy_to_gpu(X), 3, scale=True, solver=solver)
    assert_matches(model, X, scale=True)


def test_plans_count_the_hosts_share_of_krylov(machine):
    def solver(n, d):
        return gpupca.plan(np.broadcast_to(np.float32(0), (n, d)), 20, device="cuda").solver

    assert solver(2000, 500_000) == "gram"  # the random start alone would take longer
    assert solver(1_000_000, 8000) == "krylov"
    assert solver(4_000_000, 8000) == "covariance"  # too large to keep, so each pass would upload it again


def test_tf32_is_kept_out(machine, monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    X = data(4000, "float32", 90)
    model, scores = gpupca.fit_transform(X, 3, device="cuda")
    assert model.plan.precision == "float64"
    assert np.array_equal(scores, model.transform(X.astype(np.float64)).astype(np.float32))


def _refuse(*args):
    raise cublas.CUBLASError("CUBLAS_STATUS_NOT_SUPPORTED")


@pytest.mark.parametrize(("fault", "words"), [(_refuse, "NOT_SUPPORTED"), (lambda *args: None, "differs")])
@pytest.mark.parametrize(("d", "strategy"), [(66, "split"), (80, "slices")])
def test_a_faulty_strategy_warns_once_and_is_not_used(machine, monkeypatch, fault, words, d, strategy):
    monkeypatch.setattr(blas, "multiply_batched", fault)
    X = data(d, "float32")
    with pytest.warns(UserWarning, match=f"{strategy} strategy failed its check.*{words}"):
        gpupca.fit(X, 4, device="cuda")
    assert_matches(gpupca.fit(X, 4, device="cuda"), X)


def test_eigh_moves_to_the_host_when_its_workspace_does_not_fit(machine, monkeypatch):
    import cupy

    X = make_decaying(400, 300)
    gpupca.fit(X[:, :2], device="cuda")
    monkeypatch.setattr(cupy.linalg, "eigh", lambda matrix: cupy.empty(1 << 50))
    assert_matches(gpupca.fit(X, device="cuda"), X)
