import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import NotFittedError

from gpupca import PCA
from gpupca.errors import BudgetError, InputError
from gpupca.estimator import state
from tests.estimator.inputs import take_snapshot
from tests.hard_inputs import B, replace_cell
from tests.reference import assert_matches, make_gaussian


def fit_chunks(pca, chunks):
    for chunk in chunks:
        pca.partial_fit(chunk)
    return pca


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.usefixtures("any_buffering")
def test_any_order_and_kind_of_chunk(device, to_device, order, mixed):
    X = make_gaussian(2000, 50)
    kinds = itertools.cycle([np.asarray, scipy.sparse.csr_matrix, to_device] if mixed else [np.asarray])
    chunks = [next(kinds)(chunk) for chunk in np.split(X, 20)[::order]]
    assert_matches(fit_chunks(PCA(5, device=device), chunks).model_, X)


@pytest.mark.parametrize("cuts", [[2, 1999], 2000, [0, 700, 700]], ids=["uneven", "row by row", "empty"])
@pytest.mark.usefixtures("any_buffering")
def test_chunks_smaller_than_k(device, cuts):
    pca = fit_chunks(PCA(3, device=device), np.split(B, cuts))
    assert pca.n_samples_ == 2000
    assert_matches(pca.model_, B)


@pytest.mark.usefixtures("any_buffering")
def test_chunks_of_every_size_of_drifting_data(device, to_device):
    X = (np.tile(B, (8, 1)) + np.linspace(0, 1e4, 16000)[:, None]).astype(np.float32)
    pca = fit_chunks(PCA(device=device), map(to_device, np.split(X, [10, 5000, 8000, 11000])))
    assert pca.components_.dtype == np.float32
    assert_matches(pca.model_, X)


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_too_few_rows_so_far(rows):
    pca = PCA(3).partial_fit(B[:rows])
    assert not hasattr(pca, "components_")
    with pytest.raises(NotFittedError, match="so far are not enough"):
        pca.transform(B)
    assert_matches(pca.partial_fit(B[rows:]).model_, B)


@pytest.mark.parametrize("repeats", [1, 50], ids=["small", "large"])
@pytest.mark.usefixtures("any_buffering")
def test_a_bad_late_chunk(device, repeats):
    pca = fit_chunks(PCA(device=device), np.split(B[:1900], 19))
    before = pickle.dumps(pca)
    with pytest.raises(InputError, match="row 1934, column 3"):
        pca.partial_fit(np.tile(replace_cell(B, 1934, 3)[1900:], (repeats, 1)))
    with pytest.raises(InputError, match="X has 4 features"):
        pca.partial_fit(B[:, :4])
    assert pickle.dumps(pca) == before
    assert_matches(pca.model_, B[:1900])
    assert_matches(pca.partial_fit(B[1900:]).model_, B)


def test_a_refused_first_chunk_leaves_it_unfitted():
    pca = PCA(3)
    for bad in (replace_cell(B, 0, 0), B[:, :2]):
        with pytest.raises(InputError):
            pca.partial_fit(bad)
    assert vars(pca) == vars(PCA(3))


def test_solves_once_and_only_when_asked(monkeypatch):
    solves, solve = [], state.fit_accumulator
    monkeypatch.setattr(state, "fit_accumulator", lambda *args: solves.append(1) or solve(*args))
    pca = fit_chunks(PCA(2), np.split(B, 20))
    assert not solves
    take_snapshot(pca, B)
    assert len(solves) == 1


def test_reading_or_pickling_in_mid_stream_changes_nothing():
    chunks = np.split(B, 20)
    pca = fit_chunks(PCA(2), chunks[:7])
    pca.transform(B)
    assert take_snapshot(fit_chunks(pickle.loads(pickle.dumps(pca)), chunks[7:]), B) == take_snapshot(
        fit_chunks(PCA(2), chunks), B
    )


@pytest.mark.usefixtures("any_buffering")
def test_a_reused_buffer():
    pca, buffer = PCA(), np.empty((100, 5))
    for chunk in np.split(B, 20):
        buffer[:] = chunk
        pca.partial_fit(buffer)
    assert_matches(pca.model_, B)


@pytest.mark.parametrize("size", [100, 5000])
@pytest.mark.usefixtures("any_buffering")
def test_weights_with_a_chunk_of_zeros(device, size):
    X, weights = make_gaussian(4 * size, 5) * [5, 4, 3, 2, 1], np.repeat([0, 2, 0, 3], size)
    pca = PCA(scale=True, device=device)
    for chunk, part in zip(np.split(X, 4), np.split(weights, 4), strict=True):
        pca.partial_fit(chunk, sample_weight=part)
    assert_matches(pca.model_, X.repeat(weights, axis=0), scale=True)


@pytest.mark.usefixtures("any_buffering")
def test_missing_may_be_relaxed_but_not_changed():
    X = replace_cell(B, 1934, 3)
    pca = PCA().partial_fit(X[:1900]).set_params(missing="mean").partial_fit(X[1900:])
    assert_matches(pca.model_, replace_cell(B, 1934, 3, np.nanmean(X[:, 3])))
    with pytest.raises(InputError, match='read with missing="mean"'):
        pca.set_params(missing="drop").partial_fit(B)


def test_too_wide_a_stream_is_refused_up_front():
    with pytest.raises(BudgetError, match="needs about"):
        PCA(2, memory="100MB").partial_fit(np.zeros((2, 5000)))


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("rows", [3, 1000])
def test_continues_a_fit_that_kept_everything(device, scale, rows):
    X = B + 1.7e9
    pca = PCA(scale=scale, device=device).fit(X[:rows])
    with pytest.raises(InputError, match="row 1934, column 3"):
        pca.partial_fit(replace_cell(X, 1934, 3)[rows:])
    assert pca.partial_fit(X[rows:]).n_samples_ == 2000
    assert_matches(pca.model_, X, scale=scale)


@pytest.mark.parametrize("options", [{"n_components": 2}, {"center": False}, {"missing": "mean"}], ids=str)
def test_refuses_to_continue_a_fit_that_discarded_something(options):
    pca = PCA(**options).fit(B)
    before = take_snapshot(pca, B)
    with pytest.raises(InputError, match="partial_fit cannot add to this fit"):
        pca.partial_fit(B)
    assert take_snapshot(pca, B) == before


def test_fit_forgets_the_stream():
    assert take_snapshot(PCA(2).partial_fit(B + 1).fit(B), B) == take_snapshot(PCA(2).fit(B), B)
