"""The plan's choices, and what is particular to each solver."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca.backends import CPU
from gpupca.solvers import krylov
from gpupca.solvers.eigen import compute_leading_eigenpairs
from gpupca.sources import Chunk
from gpupca.stats.chunk_statistics import compute_chunk_statistics
from gpupca.stats.operator import compute_normal_product
from gpupca.stats.standardization import Standardization
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian


def make_placeholder(n, d, dtype="f4"):
    return np.broadcast_to(np.zeros((), dtype), (n, d))


def make_data_with_spectrum(stretch, n, d, seed=0):
    """Data whose centred singular values are exactly proportional to `stretch`."""
    left = make_gaussian(n, len(stretch), seed)
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    return left * stretch @ np.linalg.qr(make_gaussian(d, len(stretch), seed + 1))[0].T


@pytest.mark.parametrize(
    ("data", "k", "solver"),
    [
        (make_placeholder(10**6, 128), 16, "covariance"),
        (make_placeholder(300, 10**6), 20, "gram"),
        (make_placeholder(20_000, 8000), 20, "krylov"),
        (make_placeholder(20_000, 8000), 0.9, "covariance"),
        (scipy.sparse.eye_array(30_000, 20_000), 50, "krylov"),
    ],
)
def test_the_plan_picks_the_solver_from_the_shape(data, k, solver):
    assert gpupca.plan(data, k, device="cpu", memory="8GB").solver == solver


def test_plan_formatting():
    assert str(gpupca.plan(make_placeholder(10**6, 128), 16, device="cpu", memory="8GB")).splitlines() == [
        "data         1,000,000 rows x 128 features, float32",
        "device       cpu (as requested)",
        "solver       covariance (one pass gives the d x d matrix)",
        "precision    float32",
        "passes       1",
        "peak memory  about 67.8 MB",
    ]


def test_the_plan_respects_the_budget():
    data = make_placeholder(10**6, 3000)
    assert gpupca.plan(data, 200, device="cpu").solver == "covariance"
    plan = gpupca.plan(data, 200, device="cpu", memory="200MB")
    assert plan.solver == "krylov"
    assert "covariance needs" in plan.solver_reason
    with pytest.raises(MemoryError, match=r"needs about .* and 10 MB is free"):
        gpupca.fit(data, 200, device="cpu", memory="10MB")


@pytest.mark.parametrize(
    "options",
    [{"n_components": k} for k in (-1, 1.0, 2.5, True, "all", [1])]
    + [
        {"missing": "skip"},
        {"features": "cols"},
        {"solver": "svd"},
        {"device": "gpu"},
        {"memory": "lots"},
        {"scale": "no"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gpupca.fit(make_gaussian(10, 3), **options)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("as_sparse", [False, True])
def test_krylov_finds_more_copies_of_a_value_than_its_block_holds(as_sparse, dtype, device):
    X = make_data_with_spectrum(np.r_[np.full(40, 3.0), np.linspace(2, 0.1, 460)], 600, 500).astype(dtype)
    model = gpupca.fit(scipy.sparse.csr_array(X) if as_sparse else X, 45, solver="krylov", device=device)
    assert model.plan.solver == "krylov"
    assert_matches(model, X)
    top = compute_reference(X).components[:40]
    np.testing.assert_allclose(np.linalg.norm(model.components[:40] @ top.T, axis=1), 1, atol=1e-7)


@pytest.mark.parametrize(
    "stretch",
    [np.logspace(0, -12, 24), np.r_[1e9, 1e5, np.linspace(2, 1, 300)], np.r_[3.0, 2, 1], np.ones(300)],
    ids=["steep", "two dominant", "low rank", "all tied"],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("solver", ["krylov", "gram", "covariance"])
def test_large_and_ill_conditioned(solver, dtype, stretch, device):
    X = make_data_with_spectrum(stretch, 500, 400).astype(dtype)
    model = gpupca.fit(X, 12, solver=solver, device=device)
    assert model.plan.solver == solver
    assert_matches(model, X)


@pytest.mark.parametrize("solver", ["krylov", "gram", "covariance"])
def test_a_fraction_must_be_strictly_exceeded(solver, device):
    X = make_decaying(700, 600, power=0.4)
    fractions = np.cumsum(compute_reference(X).variance) / compute_reference(X).variance.sum()
    assert gpupca.fit(X, fractions[39] + 1e-7, solver=solver, device=device).n_components == 41
    assert gpupca.fit(X, fractions[39] - 1e-7, solver=solver, device=device).n_components == 40


def test_a_slow_iteration_switches_to_a_direct_solver():
    X = make_gaussian(1500, 1400)
    assert gpupca.plan(X, 2, device="cpu").solver == "krylov"
    model = gpupca.fit(X, 2, device="cpu")
    assert "krylov had not converged" in model.plan.solver_reason
    np.testing.assert_allclose(model.explained_variance, np.linalg.eigvalsh(np.cov(X.T))[:-3:-1], rtol=1e-9)


def test_an_unconverged_iteration_is_an_error(monkeypatch):
    monkeypatch.setattr(krylov, "_MAX_PASSES", 4)
    with pytest.raises(gpupca.errors.SolverError, match="did not converge in 4 passes"):
        gpupca.fit(make_gaussian(700, 600), 2, device="cpu", memory="8MB")


@pytest.mark.parametrize("power", [0.01, 1])
def test_few_eigenpairs_of_a_large_matrix(power):
    values = np.arange(1, 1201.0) ** -power
    basis = np.linalg.qr(make_gaussian(1200, 1200))[0]
    found, vectors, errors = compute_leading_eigenpairs(basis * values @ basis.T, 6, 1e-9, CPU)
    assert np.all(np.abs(found - values[:6]) <= errors)
    assert np.all(errors <= 1e-9 * found)
    np.testing.assert_allclose(np.abs(vectors.T), np.abs(basis[:, :6]), atol=1e-7)


@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
def test_the_operators_agree_with_the_explicit_matrix(make):
    X, weights = (
        make_gaussian(60, 9) * (make_gaussian(60, 9, 1) > 0) + np.r_[50, np.zeros(8)],
        np.arange(60) % 3.0,
    )
    chunk = Chunk(make(X), weights=weights)
    standardization = Standardization(
        compute_chunk_statistics(chunk, CPU, diagonal=True), center=True, scale=True
    )
    repeated = np.repeat(X, weights.astype(int), axis=0)
    A = np.sqrt(weights)[:, None] * (X - repeated.mean(axis=0)) / repeated.std(axis=0, ddof=1)
    dtype, left, right = np.dtype("f8"), make_gaussian(60, 3), make_gaussian(3, 9)
    centring = standardization.make_implicit_centring(dtype, sparse=make is not np.asarray)
    np.testing.assert_allclose(
        compute_normal_product(chunk, CPU, centring=centring, vectors=right, dtype=dtype), right @ A.T @ A
    )
    data, centring = (
        chunk.data.T.tocsr().T if make is not np.asarray else X,
        standardization.stats.make_centring(dtype, standardization.gain),
    )
    np.testing.assert_allclose(CPU.compute_gram(data, centring, weights, dtype).products, A @ A.T, atol=1e-12)
    np.testing.assert_allclose(
        CPU.multiply_centred_transposed(data, centring, weights, left, dtype), A.T @ left
    )


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_a_fraction_stays_within_the_budget(solver):
    X = make_gaussian(300, 12_000).astype("f4") * np.r_[np.full(40, 30, "f4"), np.ones(11_960, "f4")]
    budget = "30MB" if solver == "gram" else "140MB"
    expected = np.cumsum(compute_reference(X).variance)
    model = gpupca.fit(X, 0.7, solver=solver, memory=budget, device="cpu")
    assert model.n_components == np.searchsorted(expected, 0.7 * expected[-1]) + 1
    with pytest.raises(gpupca.errors.BudgetError, match=r"fraction of 0\.99 takes at least"):
        gpupca.fit(X, 0.99, solver=solver, memory=budget, device="cpu")


def test_sparse_float32_means_and_ratios_are_not_biased(device):
    rng = np.random.default_rng(0)
    smooth = rng.random((20_000, 3)) * (rng.random((20_000, 3)) < 0.02) * [2, 1.6, 1.2]
    X = np.c_[smooth, 0.1 * (rng.random((20_000, 61)) < 0.4)].astype("f4")
    model = gpupca.fit(scipy.sparse.csr_matrix(X), 3, solver="krylov", device=device)
    variance = compute_reference(X).variance
    np.testing.assert_allclose(model.mean, X.mean(axis=0, dtype="f8"), rtol=1e-6)
    np.testing.assert_allclose(model.explained_variance_ratio, variance[:3] / variance.sum(), rtol=1e-5)
