"""Every example in the README and the docs runs, and the target of every link between them exists."""

import pkgutil
import re
import shlex
from pathlib import Path

import pytest

from gpupca.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "bench/README.md"]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?^ *```(\w*)\n((?s:.*?))^ *```", re.MULTILINE)


def get_page_name(page):
    return str(page.relative_to(ROOT))


def iter_examples(page):
    """Each Python block, and each gpupca command of a shell block, in order."""
    for skipped, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python" and not skipped:
            yield text
        elif language == "sh" and not skipped:
            for line in text.replace("\\\n", " ").splitlines():
                if line.startswith("gpupca "):
                    yield shlex.split(line, comments=True)[1:]


@pytest.mark.parametrize("page", [page for page in PAGES if any(iter_examples(page))], ids=get_page_name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in iter_examples(page):
        if isinstance(example, str):
            exec(compile(example, get_page_name(page), "exec"), namespace)
        else:
            assert main(example) == 0, shlex.join(example)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_documented_fit_steps_exist():
    page = (ROOT / "docs/development.md").read_text(encoding="utf-8")
    steps = re.findall(r"\| `([\w.]+)` \| `([\w.]+)` \|", page)
    assert steps
    for name, module in steps:
        assert callable(pkgutil.resolve_name(f"gpupca.{module}:{name}"))
