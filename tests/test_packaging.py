"""The files that describe the environment agree with each other."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def test_docker_image_follows_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{version}-slim" in (ROOT / "Dockerfile").read_text()


def test_lock_satisfies_the_declared_dependencies():
    lock, config = (ROOT / "requirements.lock").read_text(), (ROOT / "pyproject.toml").read_text()
    assert "://" not in lock
    versions = dict(re.findall(r"^(\S+)==(\S+)", lock, re.MULTILINE))
    config = tomllib.loads(config)
    extras = config["project"]["optional-dependencies"]
    declared = config["project"]["dependencies"] + config["dependency-groups"]["dev"]
    for requirement in map(Requirement, declared + extras["files"] + extras["report"] + extras["dask"]):
        version = versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement} is not locked; run make lock"
