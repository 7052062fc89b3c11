"""Neighbour recall against an exact search with SciPy's distances."""

import numpy as np
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import gpupca
from gpupca import plot
from gpupca.diagnostics import survey
from tests.reference import compute_reference, make_decaying, make_gaussian
from tests.report.samples import render_page

METRICS = ["euclidean", "cosine", "inner-product"]
X = make_gaussian(150, 30) * np.linspace(2, 0.5, 30) + 0.6


def find_neighbours(rows, metric):
    values = -rows @ rows.T if metric == "inner-product" else cdist(rows, rows, metric)
    np.fill_diagonal(values, np.inf)
    return values.argsort(axis=1)[:, :10]


def compute_recall(original, reduced, metric):
    pairs = zip(find_neighbours(original, metric), find_neighbours(reduced, metric), strict=True)
    return np.mean([len(set(a) & set(b)) for a, b in pairs]) / 10


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_recall_matches_an_exact_search(kind, options, metric):
    expected, original = (
        compute_reference(X, **options),
        X / X.std(axis=0, ddof=1) if "scale" in options else X,
    )
    by_count, after_centring = survey(gpupca.fit(X, 26, **options), kind(X), metric=metric).recall
    assert list(by_count) == [1, 2, 4, 8, 16, 24, 26]
    for k in list(by_count)[metric == "cosine" :]:  # in one dimension, cosines are ties
        assert by_count[k] == pytest.approx(compute_recall(original, expected.compute_scores(k), metric))
    if metric == "euclidean" or "center" in options:
        assert after_centring is None
    else:
        assert after_centring == pytest.approx(compute_recall(original, expected.centred, metric))
        assert after_centring < 0.9


@pytest.mark.parametrize("metric", METRICS)
def test_duplicate_and_zero_rows_lose_no_recall_to_ties(metric, device, to_device):
    data = np.r_[np.repeat(make_decaying(8, 7), 7, axis=0), np.zeros((3, 7))]
    model = gpupca.fit(data, center=False, device="cpu")
    assert survey(model, to_device(data), metric=metric, device=device).recall.by_count[7] == 1


def test_the_plot_shows_the_recall_and_the_cost_of_centring():
    ax = plot.neighbours(gpupca.fit(X, 4), X, Figure().add_subplot(), metric="inner-product")
    curve, centring = ax.lines
    assert curve.get_ydata()[-1] == pytest.approx(
        compute_recall(X, compute_reference(X).compute_scores(4), "inner-product")
    )
    assert centring.get_ydata()[0] == pytest.approx(compute_recall(X, X - X.mean(axis=0), "inner-product"))


def test_the_page_of_sentence_vectors_gives_k_for_search(tmp_path, shared_data):
    data = np.load(shared_data / "formats/object_vectors.npy").astype(float)
    page = render_page(tmp_path, gpupca.fit(data), data, metric="cosine")
    centred = data - data.mean(axis=0)
    assert f"Centring alone gives a recall of {compute_recall(data, centred, 'cosine'):.2f}" in page.text
    recalls = {
        k: compute_recall(data, compute_reference(data).compute_scores(k), "cosine")
        for k in (2, 4, 8, 16, 24, 32, 48)
    }
    assert f" {min(k for k in recalls if recalls[k] >= 0.8)} for recall 0.80" in page.text
    assert "– for recall 0.95" in page.text and "cosine similarity" in page.text
