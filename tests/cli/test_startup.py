"""A command imports only what it uses, since users time the whole process."""

import subprocess
import sys

import pandas as pd
import pytest

import gpupca
from tests.cli.helpers import B, run_subprocess, save_shards

LIST_MODULES = "import atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
HEAVY_MODULES = {"sklearn", "pandas", "scipy", "cupy", "matplotlib", "dask", "h5py", "fsspec"}


def list_imported_modules(*parts):
    result = run_subprocess(*parts, prelude=LIST_MODULES)
    assert result.returncode == 0, result.stderr
    return set(result.stderr.split())


def test_help_imports_no_numpy():
    assert not list_imported_modules("--help") & (HEAVY_MODULES | {"numpy", "pyarrow", "tqdm"})


def test_npy_needs_only_numpy():
    save_shards()
    assert not list_imported_modules("reduce in -k 2 -o out/ --checkpoint ck") & (HEAVY_MODULES | {"pyarrow"})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_tables_need_only_pyarrow(suffix):
    frame = pd.DataFrame(B, columns=list("abcde")).assign(name="=sum")
    getattr(frame, f"to_{suffix}")(f"t.{suffix}")
    assert not list_imported_modules(f"reduce t.{suffix} -k 2 -o out.{suffix}") & HEAVY_MODULES


def test_python_m():
    result = subprocess.run([sys.executable, "-m", "gpupca", "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"gpupca {gpupca.__version__}\n")
