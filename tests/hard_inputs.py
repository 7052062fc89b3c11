"""Inputs on which PCA tools go wrong. The tests and the benchmark's accuracy table both use them."""

import numpy as np
import scipy.sparse

from tests.reference import make_gaussian


def make_read_only(array):
    """Read-only, so that a write to the caller's data fails the test."""
    array.flags.writeable = False
    return array


def to_float32(X):
    return X.astype(np.float32)


B = make_read_only(make_gaussian(2000, 5) * [5, 4, 3, 2, 1])


def make_sparse():
    return scipy.sparse.random(2000, 20, density=0.1, format="csr", random_state=0)


def replace_cell(X, row, column, value=np.nan):
    X = X.copy()
    X[row, column] = value
    return X


def make_outlier_data(row=0):
    return replace_cell(to_float32(B), row, slice(None), 1e5)


def make_drifting_data():
    return to_float32(B + np.linspace(0, 1e4, 2000)[:, None])


def make_ill_conditioned(decades):
    return (make_gaussian(2000, 5) * np.logspace(0, -decades, 5)) @ np.linalg.qr(make_gaussian(5, 5, 1))[0]


def make_duplicate_entries():
    S = make_sparse()
    return scipy.sparse.csr_matrix(
        (np.repeat(S.data / 2, 2), np.repeat(S.indices, 2), S.indptr * 2), shape=S.shape
    )


def make_full_column(mean, dtype):
    return scipy.sparse.csr_matrix(
        np.c_[make_sparse().toarray(), mean + make_gaussian(2000, 1)].astype(dtype)
    )


CASES = {
    "float32 with an offset": (lambda: to_float32(B + 1e4), None),
    "timestamps": (lambda: B + 1.7e9, None),
    "many float32 rows": (lambda: to_float32(make_gaussian(10**6, 5) * [5, 4, 3, 2, 1] + 100), None),
    "outlier in the first row": (make_outlier_data, None),
    "drift": (make_drifting_data, None),
    "ill-conditioned float32": (lambda: to_float32(make_ill_conditioned(4)), None),
    "ill-conditioned float64": (lambda: make_ill_conditioned(8), None),
    "squares overflow float32": (lambda: to_float32(B * 1e18), None),
    "squares underflow float32": (lambda: to_float32(B * 1e-25), None),
    "flat spectrum": (lambda: make_gaussian(1000, 600), 10),
    "constant column": (lambda: to_float32(np.c_[B, np.full(2000, 100000.1)]), 5),
    "huge integers": (lambda: np.rint(B).astype("i8") + 2**60, None),
    "sparse with duplicate entries": (make_duplicate_entries, 3),
    "sparse with a full column": (lambda: make_full_column(1e6, np.float32), 3),
}
