"""The command line, called in this process or as a real one."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpupca.cli import main
from tests.reference import compute_reference, make_gaussian

B = make_gaussian(2000, 5) * [5, 4, 3, 2, 1]
EXPECTED = compute_reference(B)


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _split_arguments(parts):
    """Text is split at spaces; a path, or a list of words, is taken as it is."""
    split = (
        part.split() if isinstance(part, str) else part if isinstance(part, list) else [part]
        for part in parts
    )
    return [str(word) for words in split for word in words]


def run_command(*parts):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(_split_arguments(parts))
    return status, out.getvalue(), err.getvalue()


def expect_success(*parts):
    """The JSON summary, with standard error under "stderr"."""
    status, out, err = run_command(*parts, "--json")
    assert status == 0, err
    return json.loads(out) | {"stderr": err}


def snapshot_files():
    """Everything in the working directory, but for a checkpoint in ck."""
    paths = (path for path in Path().rglob("*") if path.parts[0] != "ck")
    return {str(path): path.is_file() and path.read_bytes() for path in paths}


def expect_failure(*parts):
    """The one error message of a run that fails and changes no file."""
    before = snapshot_files()
    status, out, err = run_command(*parts)
    assert status != 0 and not out
    assert err.count("gpupca: error: ") == 1 and "Traceback" not in err
    assert "Unexpected" not in err and snapshot_files() == before
    return err.partition("gpupca: error: ")[2]


def run_subprocess(*parts, prelude=""):
    """A real process, which runs the code in `prelude` first."""
    code = f"import sys\n{prelude}\nfrom gpupca.cli import main\nsys.exit(main())"
    return subprocess.run(
        [sys.executable, "-c", code, *_split_arguments(parts)], capture_output=True, text=True, timeout=120
    )


def save_shards(data=B, cuts=(700, 1400), directory="in"):
    Path(directory).mkdir(exist_ok=True)
    for number, part in enumerate(np.split(data, cuts)):
        np.save(f"{directory}/part{number}.npy", part)
