"""The page in a real browser."""

import os
import shutil

import pytest

import gpupca
from gpupca.report import write_report
from tests.reference import make_decaying
from tests.report.samples import SPECIAL_TEXT, make_special_text_frame

NAMES = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]

# Text in a figure that is drawn beyond the window.
FIND_CLIPPED_TEXT = """() => [...document.querySelectorAll("svg text")].filter(text => {
    const box = text.getBoundingClientRect();
    return box.left < 0 || box.right > innerWidth;
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    unavailable = pytest.fail if os.environ.get("CI") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("Playwright is not installed")
    program = next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        unavailable(f"none of {', '.join(NAMES)} is on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)
        yield browser
        browser.close()


def make_embeddings():
    data = make_decaying(90, 200)
    return gpupca.fit(data, 3), data


@pytest.mark.parametrize(
    ("make", "figures", "names"),
    [(make_special_text_frame, 9, SPECIAL_TEXT.values()), (make_embeddings, 7, [])],
    ids=["special text", "embeddings"],
)
def test_the_page_opens_offline_without_errors_at_both_widths(browser, tmp_path, make, figures, names):
    path = tmp_path / "report.html"
    write_report(path, *make())
    with browser.new_context(offline=True) as context:
        page, problems, requests = context.new_page(), [], []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        for summary in page.locator("summary").all():
            summary.click()
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(FIND_CLIPPED_TEXT) == []
        assert page.locator("figure > svg:visible").count() == figures
        assert page.locator("script, img").count() == 0
        assert set(names) <= set(page.locator(".heat th").all_inner_texts())
    assert problems == [] and requests == [path.as_uri()]
