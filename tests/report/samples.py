"""Data and page readers that the report's tests share."""

import re
from html.parser import HTMLParser

import pandas as pd

import gpupca
from gpupca.report import write_report
from tests.reference import make_decaying

# As stored, and as a reader must see it.
SPECIAL_TEXT = {
    "<script>f()</script>": "<script>f()</script>",
    "</svg><img src=x>": "</svg><img src=x>",
    '" id="x" &amp; {{7}}': '" id="x" &amp; {{7}}',
    r"$\frac{a$ to $b$": r"$\frac{a$ to $b$",
    "_hidden": "_hidden",
    "a\0b\x1b\nc": r"a\x00b\x1b\nc",
    "体重と身長の比率": "体重と身長の比率",
    "\u202eright": r"\u202eright",
}


def make_special_text_frame():
    """Special characters as the features' names, the groups, the name of their column and the rows' names."""
    names = list(SPECIAL_TEXT)
    frame = pd.DataFrame(make_decaying(64, len(names)), columns=names)
    frame.index = pd.Index([f"<b>${i}$" for i in range(64)], name="<i>")
    model = gpupca.fit(frame, 2)
    frame["<u>$group$"] = names * 8
    return model, frame


class Page(HTMLParser):
    """A report's tags, its text outside the figures, its table rows and the texts of each figure."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self.figures, self._texts, self._open_tag = set(), [], [], [], None
        self.feed(html)
        self.size = len(html.encode())
        self.text = re.sub(r"\s+", " ", "".join(self._texts))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "svg":
            self.figures.append([])
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
        if tag in ("svg", "table", "head"):
            self._open_tag = tag

    def handle_endtag(self, tag):
        if tag == self._open_tag:
            self._open_tag = None

    def handle_data(self, data):
        if self._open_tag == "svg":
            self.figures[-1].append(data)
        elif self._open_tag is None:
            self._texts.append(data)
        elif self._open_tag == "table" and self.rows and self.rows[-1]:
            self.rows[-1][-1] += data.strip()

    def find_figure(self, expected_text):
        """The text of the first figure that contains `expected_text`."""
        return next(texts for texts in self.figures if any(expected_text in text for text in texts))


def render_page(directory, model, data=None, **options):
    write_report(directory / "report.html", model, data, **options)
    return Page((directory / "report.html").read_text("utf-8"))
