"""The estimator with named columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import gpupca
from gpupca import PCA
from gpupca.errors import InputError
from tests.hard_inputs import B
from tests.reference import assert_matches, compute_reference

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
FRAME = pd.DataFrame(B, columns=list("abcde"))


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_frames_are_never_scored_by_position(device, library):
    frame = library.DataFrame(FRAME.to_dict("list"))
    pca, reordered = PCA(device=device).fit(frame), frame[list("bacde")]
    assert_array_equal(pca.feature_names_in_, list("abcde"))
    for method in (pca.transform, pca.score, pca.partial_fit):
        with pytest.raises(ValueError, match="must be in the same order"):
            method(reordered)
        with pytest.raises(ValueError, match="now missing:\n- d"):
            method(frame[list("abce")])
    assert_allclose(pca.model_.transform(reordered), pca.transform(frame), atol=1e-12)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        pca.transform(B)


def test_files_streams_and_statistics(tmp_path):
    FRAME.to_csv(tmp_path / "b.csv", index=False)
    FRAME[list("bacde")].to_csv(tmp_path / "reordered.csv", index=False)
    for data in (iter(np.split(B, 4)), np.split(B, 4), gpupca.accumulate(B), tmp_path / "b.csv"):
        pca = PCA(3).fit(data)
        assert_matches(pca.model_, B)
    assert_array_equal(pca.feature_names_in_, list("abcde"))
    assert_allclose(
        pca.transform(tmp_path / "reordered.csv"), compute_reference(B).compute_scores(3), atol=1e-9
    )


def test_grid_search_in_a_pipeline_with_frames():
    X, y = load_iris(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(scale=True), LogisticRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 3]}, cv=3).fit(X, y)
    assert search.best_params_ == {"pca__n_components": 3}
    assert list(search.best_estimator_[0].transform(X).columns) == ["pca0", "pca1", "pca2"]
    assert "PCA" in search.best_estimator_._repr_html_()


def test_names_outlast_a_chunk_without_them():
    pca = PCA().partial_fit(pd.DataFrame(B[:1000], columns=list("abcde")))
    with pytest.warns(UserWarning, match="feature names"):
        pca.partial_fit(B[1000:])
    assert pca.model_.feature_names == tuple(pca.feature_names_in_) == tuple("abcde")


def test_names_come_from_the_last_fit_that_succeeded():
    pca = PCA(3).fit(B)
    with pytest.raises(InputError):
        pca.fit(FRAME.iloc[:, :2])
    assert not hasattr(pca, "feature_names_in_")
    assert hasattr(pca.fit(FRAME), "feature_names_in_")
    assert not hasattr(pca.fit(B), "feature_names_in_")
