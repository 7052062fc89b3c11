"""Each strategy against long double arithmetic: host-compiled kernels, reference kernels and a real GPU."""

import numpy as np
import pytest
import scipy.sparse

from gpupca.backends import Centring
from gpupca.backends.base import FLOAT64
from gpupca.backends.cuda import strategy_selection, tuning
from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.cuda.device import open_usable_device
from gpupca.backends.cuda.launch import C_TYPES, CentredBlock
from gpupca.backends.cuda.strategies import Diagonal, ScatterConfig
from tests.cupy_double import pretend_gpu
from tests.cupy_double.host import COMPILER
from tests.reference import make_decaying, make_gaussian

STRATEGIES = strategy_selection.STRATEGIES | {"diagonal": (Diagonal, FLOAT64)}
LAYOUTS = {
    "C": lambda X, xp: xp.asarray(X),
    "F": lambda X, xp: xp.asarray(np.asfortranarray(X)),
    "strided": lambda X, xp: xp.asarray(X[::-1].repeat(2, axis=1))[::-1, ::2],
}


def run_strategy(
    cuda_device, name, X, centring, *, layout="C", cuts=(), available_bytes=1 << 20, weights=None
):
    (strategy_class, dtype), xp = STRATEGIES[name], cuda_device.xp
    strategy = strategy_class(ScatterConfig(cuda_device, X.shape, dtype, available_bytes))
    data, parts = LAYOUTS[layout](X, xp), (centring.shift, centring.gain, centring.offset)
    parts = [None if part is None else xp.asarray(part) for part in parts]
    for start, stop in zip((0, *cuts), (*cuts, len(X)), strict=True):
        roots = None if weights is None else xp.asarray(np.sqrt(weights[start:stop]))
        strategy.add_block(CentredBlock(data[start:stop], *parts, roots, fill=centring.missing != "error"))
    sums = strategy.compute_sums()
    return sums._replace(sums=sums.sums.get(), products=sums.products.get(), noise=sums.noise.get())


def compute_exact_sums(X, centring):
    b = X.astype(np.longdouble) - centring.shift
    b = b * (1 if centring.gain is None else centring.gain) - (
        0 if centring.offset is None else centring.offset
    )
    return b.sum(axis=0), b.T @ b


def check_sums(found, X, centring, bound):
    """Within `bound`, relative to the columns' sizes, and within the strategy's own estimate."""
    sums, products = compute_exact_sums(X, centring)
    sizes = np.sqrt(products.diagonal())
    assert found.count == found.rows == len(X)
    assert np.all(np.abs(found.sums - sums) <= bound * sizes * np.sqrt(len(X)))
    if found.products.ndim == 1:
        assert np.all(np.abs(found.products - sizes**2) <= np.minimum(bound * sizes**2, found.noise))
        return
    errors = np.abs(found.products - products)
    assert np.array_equal(found.products, found.products.T)
    assert np.all(errors <= bound * np.outer(sizes, sizes))
    assert np.all(errors <= 2 * np.sqrt(np.outer(found.noise, found.noise)))


def centre_at_median(X):
    return Centring(np.sort(X, axis=0)[len(X) // 2].astype(np.float64))


def make_sample(name, n, d):
    X = make_decaying(n, d, np.float32, mean=100) * (1 + np.arange(d, dtype=np.float32) % 5)
    return (X * 50 % 256).astype(np.uint8) if name == "bytes" else X


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("n", "d", "cuts"), [(2203, 19, (2100, 2101)), (37, 1, ()), (1, 3, ()), (700, 63, (33,))]
)
@pytest.mark.parametrize("name", STRATEGIES)
def test_ragged_blocks_in_any_layout(cuda_device, name, n, d, cuts, layout):
    X = make_sample(name, n, d)
    centring = Centring(centre_at_median(X).shift, 2.0 ** -(np.arange(d) % 3), np.full(d, 0.375))
    bound = 4e-6 if name in ("split32", "slices") else 1e-14
    check_sums(run_strategy(cuda_device, name, X, centring, layout=layout, cuts=cuts), X, centring, bound)


@pytest.mark.parametrize("name", ["split", "slices", "narrow"])
def test_little_memory(cuda_device, name):
    X = make_sample(name, 2500, 18)
    check_sums(
        run_strategy(cuda_device, name, X, centre_at_median(X), available_bytes=1),
        X,
        centre_at_median(X),
        4e-6 if name == "slices" else 1e-14,
    )


@pytest.mark.parametrize(("d", "layout"), [(7, "C"), (90, "C"), (70, "F")])
@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "bytes"])
def test_weights_and_missing_values_are_applied_in_the_kernel(cuda_device, name, d, layout):
    X, weights = make_sample(name, 333, d), np.arange(333) % 4 * 0.7
    centring = Centring(centre_at_median(X).shift, np.full(d, 0.5), np.full(d, 0.375), "mean")
    X[::7, ::3] = np.nan
    found = run_strategy(cuda_device, name, X, centring, layout=layout, cuts=(100,), weights=weights)
    centred = np.nan_to_num((X - centring.shift) * 0.5 - 0.375)
    products, tolerance = centred.T * weights @ centred, 4e-6 if name in ("split32", "slices") else 1e-14
    sizes = np.sqrt(products.diagonal())
    expected, scale = (sizes**2, sizes**2) if name == "diagonal" else (products, np.outer(sizes, sizes))
    assert np.all(np.abs(found.products - expected) <= tolerance * scale)
    assert np.all(np.abs(found.sums - weights @ centred) <= 1e-13 * sizes * np.sqrt(weights.sum()))


@pytest.mark.parametrize("spike", [0, 1e3])
def test_slices_convert_a_long_run_again_if_its_sample_missed_the_range(cuda_device, spike):
    X = make_gaussian(4500, 18).astype(np.float32)
    X[1, 17] += spike
    found = run_strategy(cuda_device, "slices", X, centre_at_median(X), available_bytes=1)
    check_sums(found, X, centre_at_median(X), 4e-6)


def test_slices_in_several_bands(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "BAND_ROWS", 128)
    X = make_sample("slices", 300, 390)
    check_sums(
        run_strategy(open_usable_device(), "slices", X, centre_at_median(X)), X, centre_at_median(X), 4e-6
    )


@pytest.mark.parametrize("dtype", C_TYPES)
def test_every_stored_type(cuda_device, dtype):
    X = make_gaussian(300, 3) * 40
    X = (X > 0 if dtype == "bool" else np.abs(X) if dtype[0] == "u" else X.clip(-128, 127)).astype(dtype)
    if dtype == "float16":
        X[:3, 0] = 65504, 6e-8, -0.0
    check_sums(run_strategy(cuda_device, "plain", X, centre_at_median(X)), X, centre_at_median(X), 1e-14)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
def test_bytes_are_exact(cuda_device, dtype):
    X = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (1500, 21)).astype(dtype)
    sums, products = compute_exact_sums(X, centre_at_median(X))
    found = run_strategy(cuda_device, "bytes", X, centre_at_median(X))
    assert np.array_equal(found.products, products) and np.array_equal(found.sums, sums)


def test_long_runs_of_the_largest_digit_do_not_overflow(gpu):
    X = np.zeros((140_000, 2), np.uint8)  # 0 is the digit -128
    X[0] = 1
    found = run_strategy(open_usable_device(), "bytes", X, Centring(np.zeros(2)), available_bytes=1)
    assert np.array_equal(found.products, np.ones((2, 2)))


@pytest.mark.parametrize("name", STRATEGIES)
def test_constant_columns_stay_zero(cuda_device, name):
    X = make_sample(name, 600, 18)
    X[:, 5] = 200 if name == "bytes" else 100000.1
    found = run_strategy(cuda_device, name, X, centre_at_median(X))
    assert found.sums[5] == found.noise[5] == 0
    assert not found.products[5].any() and not found.products[..., 5].any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "bytes"])
def test_bad_values_show(cuda_device, name, bad):
    X = make_sample(name, 600, 18)
    centring, X[-1, -1] = centre_at_median(X), bad
    found = run_strategy(cuda_device, name, X, centring, cuts=(300,))
    assert not np.isfinite(found.sums[-1]) and not np.isfinite(found.products.ravel()[-1])


def _add_outlier(X):
    X[5] = 3e3
    return X


HARD = {
    "outlier": _add_outlier,
    "two values": lambda X: np.where(X > 0.3, 0.7, 0.1),
    "rare spikes": lambda X: np.where(X > 3.4, 1000, np.where(X > 0, 0.1, 0)),
    "heavy tails": lambda X: np.exp(3 * X),
    "drift": lambda X: X + np.linspace(0, 1e4, len(X))[:, None],
    "units": lambda X: X * np.logspace(-12, 12, X.shape[1]),
    "top of the range": lambda X: np.sign(X) * (2 - 2.0**-23),
}


@pytest.mark.parametrize("kind", HARD)
def test_the_slices_report_their_error(cuda_device, kind):
    X = HARD[kind](make_gaussian(2300, 17)).astype(np.float32)
    centring = Centring(np.zeros(17)) if kind == "top of the range" else centre_at_median(X)
    check_sums(run_strategy(cuda_device, "slices", X, centring), X, centring, 1e-5)


def test_the_slices_of_half_precision(cuda_device):
    X = make_decaying(1200, 17, np.float16)
    check_sums(run_strategy(cuda_device, "slices", X, centre_at_median(X)), X, centre_at_median(X), 1e-6)


@pytest.mark.parametrize("name", ["plain", "narrow", "diagonal"])
def test_subnormal_floats_are_widened_not_flushed(cuda_device, name):
    X = (make_gaussian(200, 3) * 1e-40).astype(np.float32)
    check_sums(run_strategy(cuda_device, name, X, centre_at_median(X)), X, centre_at_median(X), 1e-14)


@pytest.mark.skipif(not COMPILER, reason="running kernel text on the host needs g++")
def test_the_slices_source_and_reference_agree_to_the_bit():
    X, found = make_sample("slices", 4500, 19), []
    X[:, :5] = np.where(X[:, :5] > X[0, :5], 0.7, 0.1)
    for text in (False, True):
        with pretend_gpu(kernel_text=text, processors=1):
            found.append(
                run_strategy(
                    open_usable_device(), "slices", X, centre_at_median(X), cuts=(100,), available_bytes=1
                ).products
            )
    assert np.array_equal(*found)


@pytest.mark.parametrize(("index", "dtype"), [(np.int32, np.float32), (np.int64, np.int16)])
def test_sparse_blocks(cuda_device, index, dtype):
    dense = (make_gaussian(301, 70) * 9 * (make_gaussian(301, 70, 1) > 0.5)).astype(dtype)
    dense[100:200], dense[7], dense[:, 3] = 0, 1, 0
    S = scipy.sparse.csr_array(dense)
    S.indices, S.indptr = S.indices.astype(index), S.indptr.astype(index)
    backend, V = CudaBackend(cuda_device), make_gaussian(301, 3, 2)
    for span, block in backend.iter_blocks(S, 100):
        part, right, left = dense[span], V[:70], V[span]
        assert np.array_equal(block.toarray().get(), part) and np.array_equal(block.T.toarray().get(), part.T)
        np.testing.assert_allclose((block @ backend.asarray(right)).get(), part @ right, atol=1e-12)
        np.testing.assert_allclose((block.T @ backend.asarray(left)).get(), part.T @ left, atol=1e-12)
        np.testing.assert_allclose(
            (block.T @ backend.asarray(left)[:, 1]).get(), part.T @ left[:, 1], atol=1e-12
        )
