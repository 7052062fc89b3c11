"""Types, layouts, array libraries and sparse formats; and that the caller's data never changes."""

import contextlib

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca.backends import CPU
from gpupca.sources import open_source
from tests.core.fit_methods import FIT_METHODS, SOLVERS, fit_with_method, limit_rows_for_gram
from tests.hard_inputs import B, make_duplicate_entries, make_full_column, make_sparse, replace_cell
from tests.memory import copy_buffers
from tests.reference import assert_matches, compute_reference, make_gaussian, to_numpy

pytestmark = pytest.mark.usefixtures("eager_float32")

TYPES = {
    "uint8": np.random.default_rng(0).integers(0, 256, (2000, 5)).astype("u1") >> np.arange(5, dtype="u1"),
    "int8": (B * 8).clip(-128, 127).astype("i1"),
    "int16": (B * 1500).astype("i2"),
    "int32": (B * 1e8).astype("i4"),
    "uint64": (np.rint(B) + 100).astype("u8") + np.uint64(2**64 - 200),
    "int64, full range": (B * 4e17).astype("i8"),
    "bool": B > 2,
    "float16": (B * 100).astype("f2"),
    "longdouble": B.astype(np.longdouble),
}


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize("name", TYPES)
def test_every_real_type(name, fit_method, device):
    X = limit_rows_for_gram(fit_method, TYPES[name])
    model = fit_with_method(fit_method, X, device=device)
    assert_matches(model, X)
    scores, expected = model.transform(X, device=device), compute_reference(X).compute_scores()
    assert scores.dtype == (np.float32 if name == "float16" else np.float64)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("kept", ["finite", "all"])
def test_every_float16_is_widened_exactly(kept):
    values = np.arange(1 << 16, dtype="u2").view("f2")
    values = (values[np.isfinite(values)] if kept == "finite" else values).reshape(-1, 64)
    with CPU.open_scope():
        widened = CPU.subtract_shift(values, None, np.empty(values.shape, "f4"))
        np.testing.assert_array_equal(widened, values.astype("f4"))


@pytest.mark.parametrize("d", [2, 3, 7, 8])
@pytest.mark.parametrize("layout", ["C", "F", "rows of F", "every other column"])
def test_the_product_of_few_columns_is_the_plain_one(layout, d):
    whole = np.asarray(make_gaussian(256, 2 * d), order="C" if layout in ("C", "every other column") else "F")
    block = {"rows of F": whole[64:192, :d], "every other column": whole[:, ::2]}.get(layout)
    block = whole[:, :d].copy(layout) if block is None else block
    np.testing.assert_allclose(CPU.multiply_transposed(block), block.T @ block, atol=1e-12)


def test_bfloat16(device):
    X = B.astype(pytest.importorskip("ml_dtypes").bfloat16)
    model = gpupca.fit(X, device=device)
    assert_matches(model, X.astype("f4"))
    np.testing.assert_allclose(
        model.transform(X, device=device), compute_reference(X.astype("f4")).compute_scores(), atol=1e-3
    )


@pytest.mark.parametrize(
    "X", [B.astype(complex), B.astype(str), B.astype("m8[s]")], ids=lambda X: X.dtype.kind
)
def test_other_types_are_named(X):
    with pytest.raises(ValueError) as error:
        gpupca.fit(X)
    assert str(X.dtype) in str(error.value)


@pytest.mark.parametrize("data", [None, 3.0, {"a": 1}, [[1, 2], [3]], [], iter([])])
def test_objects_that_are_not_tables_are_refused(data):
    with pytest.raises((gpupca.GpupcaError, TypeError)):
        gpupca.fit(data)


def test_the_keys_of_a_dict_are_not_taken_for_paths():
    with pytest.raises(gpupca.GpupcaError, match=r"\(dict\) is not a table"):
        gpupca.fit({"a": B[:, 0], "b": B[:, 1]})


@pytest.mark.parametrize("weighted", [False, True])
def test_extreme_sparse_values_are_inspected_without_densifying(weighted, monkeypatch):
    S, kept = make_full_column(3, np.float64), slice(int(weighted), None)
    expected = compute_reference(S[kept]).variance[:3]
    weights = np.r_[0.0, np.ones(1999)] if weighted else None
    monkeypatch.setattr(CPU.__class__, "densify_block", None)
    model = gpupca.fit(S * 1e-170, 3, solver="krylov", sample_weight=weights, device="cpu")
    np.testing.assert_allclose((model.stretch * 1e170) ** 2, expected, rtol=1e-9)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1],
    "strided": lambda X: X[::2, ::2],
    "big-endian": lambda X: X.astype(X.dtype.newbyteorder(">")),
    "matrix": lambda X: X.view(np.matrix),
    "broadcast": lambda X: np.broadcast_to(X[:, :1], X.shape),
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout, dtype, solver, device):
    X = LAYOUTS[layout](limit_rows_for_gram(solver, (B + 50).astype(dtype)))
    plain = np.ascontiguousarray(X, dtype)
    model, scores = gpupca.fit_transform(X, 1, solver=solver, device=device)
    assert_matches(model, plain)
    assert type(scores) is np.ndarray
    np.testing.assert_allclose(
        scores, compute_reference(plain).compute_scores(1), atol=1e-3 if dtype == "f4" else 1e-8
    )


def test_nested_lists():
    assert_matches(gpupca.fit(B[:50].tolist()), B[:50])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("make", [lambda: B + 9, make_sparse], ids=["dense", "sparse"])
def test_results_stay_where_the_input_is(make, solver, device, to_device):
    X = limit_rows_for_gram(solver, make())
    data = to_device(X)
    model = gpupca.fit(data, 3, solver=solver)
    assert model.plan.device.startswith(device)
    assert type(model.components) is np.ndarray
    assert_matches(model, X)
    for compute_device in None, "cpu":
        scores = model.transform(data, device=compute_device)
        assert type(scores) is type(to_device(B))
        np.testing.assert_allclose(to_numpy(scores), compute_reference(X).compute_scores(3), atol=1e-8)
    assert_matches(gpupca.fit(data, 3, solver=solver, device="cpu"), X)


def from_dlpack(array):
    """With `Tensor`, this module stands for an array library that gpupca knows only through DLPack."""
    return Tensor(np.from_dlpack(array))


class Tensor:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return __import__(__name__, fromlist=["from_dlpack"])


def test_dlpack_arrays_come_back_in_their_library():
    model, scores = gpupca.fit_transform(Tensor(B.copy()), 2)
    assert_matches(model, B)
    np.testing.assert_allclose(scores.array, compute_reference(B).compute_scores(2), atol=1e-9)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    for dtype in torch.float32, torch.bfloat16:
        X = torch.tensor(B, dtype=dtype)
        model, scores = gpupca.fit_transform(X, 2)
        assert_matches(model, X.float().numpy())
        assert scores.dtype == torch.float32
        (chunk,) = open_source(X).iter_chunks(1)
        assert chunk.data.ctypes.data == X.data_ptr()
        assert_matches(gpupca.fit(list(X.split(50))), X.float().numpy())
        assert_matches(gpupca.fit(X.requires_grad_()), X.detach().float().numpy())
        for fitted in model, gpupca.PCA(2).fit(X):
            with pytest.raises(gpupca.errors.InputError, match=r"detach\(\)"):
                fitted.transform(X)
        with torch.no_grad():
            assert torch.equal(model.transform(X), scores)


def test_torch_tensors_that_hold_no_plain_values():
    torch = pytest.importorskip("torch")
    X = torch.tensor(B + 3)
    np.testing.assert_allclose(gpupca.fit(torch.complex(X, X).conj().imag).mean, -(B + 3).mean(axis=0))
    with pytest.raises(gpupca.errors.InputError, match="Cannot read the tensor"):
        gpupca.fit(X.to("meta"))


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_array", "lil_matrix"])
@pytest.mark.parametrize("k", [None, 0.9, 20, "mle"])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_sparse_input_has_every_option(options, k, form, device):
    X = getattr(scipy.sparse, form)(make_sparse())
    model = gpupca.fit(X, k, device=device, **options)
    assert model.n_components == gpupca.fit(X.toarray(), k, **options).n_components
    assert_matches(model, X, **options)
    expected = compute_reference(X, **options).compute_scores(model.n_components)
    np.testing.assert_allclose(model.transform(X, device=device), expected, atol=1e-8)


def make_unsorted_with_zeros():
    S = make_sparse()
    for row in range(2000):
        span = slice(*S.indptr[row : row + 2])
        S.indices[span], S.data[span] = S.indices[span][::-1].copy(), S.data[span][::-1].copy()
    S.data[::7] = 0
    return scipy.sparse.csr_matrix((S.data, S.indices, S.indptr), shape=S.shape)


@pytest.mark.parametrize("fit_method", FIT_METHODS)
@pytest.mark.parametrize(
    "make",
    [
        make_unsorted_with_zeros,
        lambda: make_full_column(1.7e9, "f8"),
        lambda: (make_sparse() * 9).astype("i8"),
        lambda: make_sparse() > 0.5,
    ],
)
def test_unusual_sparse_matrices(make, fit_method, device):
    X = limit_rows_for_gram(fit_method, make())
    model = fit_with_method(fit_method, X, 3, scale=True, device=device)
    assert_matches(model, X, scale=True)
    np.testing.assert_allclose(
        model.transform(X, device=device), compute_reference(X, scale=True).compute_scores(3), atol=1e-3
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_gaussian(40, 5),
        lambda: make_gaussian(40, 5).astype("f4") + 100,
        lambda: replace_cell(make_gaussian(40, 5), 3, 3, np.nan),
        make_duplicate_entries,
        make_unsorted_with_zeros,
        lambda: make_duplicate_entries().tocoo(),
        lambda: scipy.sparse.csr_matrix(replace_cell(make_gaussian(40, 5), 3, 3, np.nan)),
    ],
)
@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
def test_the_caller_s_data_never_changes(missing, make, device, to_device):
    for X in make(), to_device(make()):
        before, (n, d) = copy_buffers(X), X.shape
        model = gpupca.fit(make_gaussian(50, d), missing=missing)
        weights = np.full(n, 2.0)
        calls = [model.transform, model.whiten, model.denoise, model.color, gpupca.center, gpupca.covariance]
        calls += [lambda X, device: gpupca.accumulate(X, missing=missing, device=device)]
        calls += [
            lambda X, device, s=s, w=weights: gpupca.fit(
                X, scale=True, missing=missing, sample_weight=w, solver=s, device=device
            )
            for s in SOLVERS[:: 1 if n < 100 else 2]
        ]
        for call in calls:
            with contextlib.suppress(gpupca.errors.InputError):
                call(X, device=device)
            assert copy_buffers(X) == before
        assert np.all(weights == 2)
