"""What the page says, for ordinary and for degenerate models."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import gpupca
from gpupca.errors import InputError, MissingExtraError
from gpupca.report import check_libraries, write_report
from tests.hard_inputs import replace_cell
from tests.reference import compute_reference, make_decaying, make_gaussian
from tests.report.samples import SPECIAL_TEXT, make_special_text_frame, render_page

X = make_decaying(80, 5)


def test_fractions_and_counts_cover_the_components_that_were_not_kept(tmp_path):
    data = make_decaying(120, 20)
    page = render_page(tmp_path, gpupca.fit(data, 2), data, notes=["Left out <z>."], seconds=1.5)
    fractions = compute_reference(data).variance / compute_reference(data).variance.sum()
    table = [row[2:] for row in page.rows if row[0].startswith("PC")]
    assert table == [
        [f"{100 * a:.1f}%", f"{100 * b:.1f}%"] for a, b in zip(fractions, fractions.cumsum(), strict=True)
    ]
    for percent in (80, 90, 95, 99):
        assert f" {1 + np.argmax(fractions.cumsum() > percent / 100)} for {percent}%" in page.text
    for expected_text in (
        "Left out <z>.",
        "1.5 s",
        "cpu",
        "covariance in float64",
        "The sample is all 120 rows",
    ):
        assert expected_text in page.text


def test_special_text_stays_text(tmp_path):
    page = render_page(tmp_path, *make_special_text_frame())
    assert not page.tags & {"script", "img", "i", "u"}
    seen = set(SPECIAL_TEXT.values())
    assert seen <= {row[0] for row in page.rows}
    assert seen <= set(page.find_figure("Loading")) and seen <= set(page.find_figure("Correlation with"))
    outlier_texts = page.find_figure("Hotelling")
    assert seen | {"<u>$group$"} <= set(outlier_texts)
    assert any(text.startswith("<b>$") for text in outlier_texts)
    assert sum(row[0].startswith("<b>$") for row in page.rows) == 20


def test_a_stream_is_read_once_and_the_page_does_not_grow_with_it(tmp_path):
    def iter_blocks(count):
        return (make_gaussian(5000, 3, seed) * [3, 2, 1] for seed in range(count))

    small, large = (
        render_page(tmp_path, gpupca.fit(iter_blocks(count), 1), iter_blocks(count)) for count in (1, 100)
    )
    assert "A random 3,000 of 500,000 rows" in large.text and "3 for 99%" in large.text
    assert large.size < 1.05 * small.size < 2e6


def test_thousands_of_features(tmp_path):
    data = make_decaying(30, 12_000, np.float32)
    data = pd.DataFrame(data).add_prefix("gene")
    page = render_page(tmp_path, gpupca.fit(data, 2), data)
    assert "9,990 more features, of 12,000 in all" in page.text and page.size < 3e6


def test_unnamed_features_are_omitted_and_outliers_show_their_text(tmp_path):
    frame = pd.DataFrame(replace_cell(X, 41, slice(None), 9.0))
    model = gpupca.fit(frame.to_numpy(), 2)
    frame["id"], frame["text"] = [f"doc{i}" for i in range(80)], [f"Passage {i}." for i in range(80)]
    frame.loc[41, "text"] = "A <b>strange</b>\npassage, " + "and more " * 100
    page = render_page(tmp_path, model, frame)
    assert not re.search(r"feature \d|Loading|Contribution|Top feature", str([page.rows, page.figures]))
    first = next(row[0] for row in page.rows if row[0].startswith("doc41"))
    assert first.startswith("doc41A <b>strange</b> passage, and more") and len(first) < 200


def test_a_colour_column_is_listed_as_a_label_only_if_it_is_not_analysed(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "quality": np.arange(80) % 4})
    label = render_page(tmp_path, gpupca.fit(frame[["a", "b"]], 1), frame, color="quality").text
    feature = render_page(tmp_path, gpupca.fit(frame, 1), frame, color="quality").text
    assert "quality (not analysed)" in label and "also an analysed feature" not in label
    assert "quality, which is also an analysed feature" in feature and "not analysed" not in feature


def test_a_saved_model_without_data(tmp_path):
    gpupca.fit(X, 2).save(tmp_path / "m.npz")
    page = render_page(tmp_path, gpupca.load(tmp_path / "m.npz"))
    assert "The model alone" in page.text and "> 2 for 99%" in page.text
    assert "Outliers" not in page.text and page.find_figure("Rotated")


@pytest.mark.parametrize(
    ("data", "options", "expected_text"),
    [
        (X, {"n_components": 1}, "its score on the only component"),
        (X[:, :1], {}, "no reconstruction error"),
        (X[:2], {}, "1 null direction"),
        (np.ones((5, 3)), {}, "every feature is constant"),
        (X, {"n_components": 0}, "keeps no components"),
        (X.T, {"n_components": 1, "features": "rows", "center": False}, "Each point is a column"),
        (X[:, :3] * 1e150, {"n_components": 2}, "80 samples"),
        (X[:, :2] * 1e-150, {"sample_weight": np.full(80, 0.5)}, "40 samples"),
        (X[:, :2] * [1e3, 1] + 1e15, {}, "fit again with --scale"),
    ],
    ids=[
        "one component",
        "one feature",
        "two rows",
        "constant",
        "none",
        "transposed",
        "huge",
        "tiny",
        "offset",
    ],
)
def test_degenerate_models(tmp_path, data, options, expected_text):
    page = render_page(tmp_path, gpupca.fit(data, **options), data)
    assert expected_text in page.text
    assert not {"nan", "inf", "nan%"} & {*page.text.split(), *(cell for row in page.rows for cell in row)}


def test_the_same_input_gives_the_same_bytes(tmp_path):
    for name in "ab":
        write_report(tmp_path / name, gpupca.fit(X, 1), X)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_failure_leaves_the_earlier_page(tmp_path):
    path, model = tmp_path / "report.html", gpupca.fit(X)
    path.write_text("earlier")
    for arguments, options, message in [
        ((model, X[:, :2]), {}, "has 2 columns"),
        ((model,), {"color": "kind"}, "give the data too"),
        ((model,), {"metric": "cosine"}, "give the data too"),
        ((model, X), {"metric": "l2"}, "one of 'euclidean', 'cosine', 'inner-product'"),
        ((gpupca.accumulate(X),), {}, "needs a Model"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(path, *arguments, **options)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


@pytest.mark.parametrize("module", ["jinja2", "matplotlib"])
def test_a_missing_library_gives_the_install_command(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[report\]"'):
        check_libraries()


def test_importing_needs_no_extra():
    code = "import sys, gpupca.report; assert not {'matplotlib', 'jinja2', 'sklearn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_penguins(tmp_path, shared_data):
    path = shared_data / "tables/penguins.csv"
    model = gpupca.fit(gpupca.open_files(path, exclude=["year"]), 2, scale=True, missing="drop")
    page = render_page(tmp_path, model, path, color="island")
    assert [row[2] for row in page.rows[1:5]] == ["68.8%", "19.3%", "9.1%", "2.7%"]
    assert {"Biscoe", "Dream", "Torgersen", "bill_depth_mm"} <= set(page.find_figure("island"))
    assert "2 rows dropped" in page.text and "species, island, sex, year" in page.text


def test_a_model_prints_as_a_short_table():
    model = gpupca.fit(np.array([[3.0, 0], [-3, 0], [0, 1], [0, -1], [0, 0]]))
    assert repr(model).splitlines() == [
        "PCA model: 2 of 2 dimensions, fitted on 5 samples",
        "component      std dev     variance     fraction   cumulative",
        "PC1            2.12132          4.5        90.0%        90.0%",
        "PC2           0.707107          0.5        10.0%       100.0%",
    ]
    assert "<td>PC2</td><td>0.707107</td><td>0.5</td><td>10.0%</td><td>100.0%</td>" in model._repr_html_()
    lines = repr(gpupca.fit(make_gaussian(50, 40))).splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["PC8", "...", "PC40"] and len(lines) == 12
