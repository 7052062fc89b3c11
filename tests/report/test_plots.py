"""The figures on a caller's axes: what they draw, and what they refuse."""

import io
import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import gpupca
from gpupca import plot
from gpupca.diagnostics import survey
from gpupca.errors import InputError
from tests.hard_inputs import replace_cell
from tests.reference import compute_reference, make_decaying
from tests.report.samples import SPECIAL_TEXT, make_special_text_frame

X = make_decaying(100, 6)
MODEL, EXPECTED = gpupca.fit(X, 3), compute_reference(X)


@pytest.fixture
def ax():
    return Figure().add_subplot()


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_scree(ax):
    assert plot.scree(MODEL, ax, X=X) is ax
    fractions = EXPECTED.variance / EXPECTED.variance.sum()
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], fractions)
    np.testing.assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), fractions.cumsum())
    assert [bar.get_facecolor() == ax.patches[0].get_facecolor() for bar in ax.patches] == [1, 1, 1, 0, 0, 0]


def test_loadings(ax):
    plot.loadings(MODEL, 1, ax, top=3)
    order = np.argsort(-np.abs(EXPECTED.components[1]))[:3]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], EXPECTED.components[1, order])
    assert [label.get_text() for label in ax.get_yticklabels()] == [f"feature {j}" for j in order]


def test_biplot_points_are_the_scores_in_their_groups_colours(ax):
    scores = EXPECTED.compute_scores(2)
    plot.biplot(MODEL, X, ax, color=np.where(scores[:, 0] > 0, "right", "left"))
    points = np.asarray(ax.collections[0].get_offsets())
    np.testing.assert_allclose(points[points[:, 0].argsort()], scores[scores[:, 0].argsort()])
    key = dict(
        zip(get_legend_texts(ax), (line.get_color() for line in ax.get_legend().legend_handles), strict=True)
    )
    drawn = [matplotlib.colors.to_hex(color) for color in ax.collections[0].get_facecolors()]
    assert drawn == [key["right" if x > 0 else "left"] for x in points[:, 0]]


@pytest.mark.parametrize(
    ("color", "expected_text"),
    [
        (np.arange(100), ["0 to 20", "20 to 40", "40 to 60", "60 to 80", "80 to 99"]),
        ([10, 9, np.nan, 9] * 25, ["9", "10", "missing"]),
        (list("abcdefghij") * 9 + list("klmnopqrst"), [*"abcdefghij", "others"]),
    ],
)
def test_legends(ax, color, expected_text):
    assert get_legend_texts(plot.biplot(MODEL, X, ax, color=color)) == expected_text


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("letter", "iW重")
def test_a_long_name_keeps_its_ends_and_leaves_space_for_the_bars(letter):
    model = gpupca.fit(pd.DataFrame(X[:, :2], columns=["a" + letter * 500 + "z", "b"]))
    ax = plot.loadings(model, 0, Figure((3.5, 2), layout="constrained").add_subplot())
    ax.figure.draw_without_rendering()
    assert any(re.fullmatch(f"a{letter}+…{letter}+z", label.get_text()) for label in ax.get_yticklabels())
    assert ax.get_position().width > 0.3


def test_a_far_outlier_is_named_and_makes_the_axes_logarithmic(ax):
    plot.outliers(MODEL, replace_cell(X, 42, 0, 1e5), ax)
    assert "row 42" in [text.get_text() for text in ax.texts]
    assert ax.get_xscale() == ax.get_yscale() == "symlog"
    assert ax.get_xlim()[1] > max(each.get_offsets()[:, 0].max() for each in ax.collections)


def test_the_ellipse_is_at_two_standard_deviations(ax):
    data = X[:, :2]
    panels = plot.geometry(gpupca.fit(data), data, ax)
    ellipse = panels[2].lines[0].get_xydata() - data.mean(axis=0)
    np.testing.assert_allclose((ellipse * np.linalg.solve(np.cov(data.T), ellipse.T).T).sum(axis=1), 4)


def test_without_an_axis_a_figure_is_made():
    pyplot.switch_backend("agg")
    figure = plot.neighbours(MODEL, X).figure
    assert pyplot.fignum_exists(figure.number)
    pyplot.close(figure)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_special_text_is_drawn_under_the_callers_own_settings(ax):
    model, frame = make_special_text_frame()
    plot.biplot(model, frame, ax).figure.savefig(io.BytesIO(), format="png")
    assert set(get_legend_texts(ax)) == set(SPECIAL_TEXT.values())


def test_save_geometry(tmp_path):
    model, frame = make_special_text_frame()
    plot.save_geometry(tmp_path / "g.SVG", model, frame)
    assert (
        len(set(ElementTree.parse(tmp_path / "g.SVG").getroot().itertext()) & set(SPECIAL_TEXT.values())) == 2
    )
    plot.save_geometry(tmp_path / "g.png", model)
    assert (tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: plot.loadings(MODEL, 3, ax), "PC4 needs 4"),
        (lambda ax: plot.loadings(MODEL, -1, ax), "0 or more"),
        (lambda ax: plot.correlation_circle(gpupca.fit(X, 1), ax), "needs 2"),
        (lambda ax: plot.geometry(gpupca.fit(X, 1), X, ax), "two components"),
        (lambda ax: plot.geometry(MODEL, X, [ax, ax]), "one or three"),
        (lambda ax: plot.neighbours(MODEL, X[:5], ax), "needs 20 rows"),
        (lambda ax: plot.biplot(gpupca.fit(X), survey(MODEL, X), ax), "its own model"),
        (lambda ax: plot.neighbours(MODEL, survey(MODEL, X), ax, metric="cosine"), "color and metric"),
        (lambda ax: plot.save_geometry("g.txt", MODEL), r"\.png, \.svg, \.pdf"),
    ],
)
def test_invalid_arguments(ax, draw, message):
    with pytest.raises(InputError, match=message):
        draw(ax)
