"""Detection of a feature or a row that has most of the variance."""

import numpy as np
import pytest

import gpupca
from gpupca.diagnostics import find_dominant_feature, find_dominant_row
from tests.hard_inputs import replace_cell
from tests.reference import make_gaussian
from tests.report.samples import render_page

X = make_gaussian(200, 6)
WITH_RECORD_NUMBER = np.c_[np.arange(200) + 10_000_000, X]
WITH_EXTREME_ROW = replace_cell(X, 17, slice(None), 60)


def test_a_record_number_is_the_dominant_feature():
    variances = WITH_RECORD_NUMBER.var(axis=0)
    model = gpupca.fit(WITH_RECORD_NUMBER, 2)
    assert find_dominant_feature(model) == (0, pytest.approx(variances[0] / variances.sum()))
    assert find_dominant_row(model, model.transform(WITH_RECORD_NUMBER)[:, 0], whitened=False) is None
    assert find_dominant_feature(gpupca.fit(WITH_RECORD_NUMBER, 2, scale=True)) is None


@pytest.mark.parametrize("whitened", [False, True])
def test_a_dominant_row_is_found_in_any_block_of_scores(whitened):
    data = replace_cell(WITH_EXTREME_ROW, 12, 0, np.nan)
    model = gpupca.fit(data, 2, missing="drop")
    scores = (model.whiten if whitened else model.transform)(data)[:, 0]
    complete = np.delete(data, 12, axis=0)
    squares = ((complete - complete.mean(axis=0)) ** 2).sum(axis=1)
    expected = (7, pytest.approx(squares.max() / squares.sum(), rel=1e-3))
    assert find_dominant_row(model, scores[10:50], whitened=whitened) == expected
    assert find_dominant_row(model, scores[50:], whitened=whitened) is None
    assert find_dominant_feature(model) is None


@pytest.mark.parametrize(
    "data", [X, X[:2], X[:, :1], np.ones((5, 3))], ids=["noise", "two rows", "one feature", "constant"]
)
def test_ordinary_data_has_nothing_dominant(data):
    model = gpupca.fit(data)
    assert find_dominant_feature(model) is None
    assert find_dominant_row(model, model.transform(data)[:, 0], whitened=False) is None


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        (WITH_EXTREME_ROW, "row 17 alone has 9"),
        (replace_cell(X, 3, 4, 1e4), "mostly from one value, in row 3"),
    ],
    ids=["row", "cell"],
)
def test_the_page_names_a_dominant_row(tmp_path, data, expected_text):
    page = render_page(tmp_path, gpupca.fit(data, 1), data)
    assert expected_text in page.text and "--scale" not in page.text
