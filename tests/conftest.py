import os
import re
from pathlib import Path

import pytest

from gpupca.util.extras import UNAVAILABLE_MODULES
from tests.core.fit_methods import any_buffering, eager_float32  # noqa: F401
from tests.devices import device, gpu, require_gpu, to_device  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a GPU")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    if config.getoption("--require-gpu"):
        require_gpu()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="slow; run with --slow"))


def skip_if_module_is_unavailable(report):
    """A failure for lack of a library that has no build for this Python becomes a skip."""
    for module in UNAVAILABLE_MODULES if report.failed else ():
        if re.search(rf"^E .*(No module named '|needs ){module}\b", str(report.longrepr), re.MULTILINE):
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {module} (Python 3.14)")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_module_is_unavailable((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_module_is_unavailable((yield))


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public data files, which are not part of the project."""
    if not os.environ.get("GPUPCA_TEST_DATA"):
        pytest.skip("GPUPCA_TEST_DATA is not set")
    return Path(os.environ["GPUPCA_TEST_DATA"])
