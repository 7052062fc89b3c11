"""Fixtures that run one test on each backend: the CPU, the CuPy double and a real GPU, if there is one."""

import contextlib
import importlib

import numpy as np
import pytest
import scipy.sparse

from gpupca.backends.cuda.device import open_usable_device
from gpupca.errors import DeviceError
from tests.cupy_double import pretend_gpu


def _find_gpu_error():
    try:
        open_usable_device()
    except DeviceError as error:
        return str(error)
    return None


GPU_ERROR = _find_gpu_error()
GPUS = ["double"] if GPU_ERROR else ["double", "hardware"]  # so `-k hardware` selects the tests on a real GPU


def require_gpu():
    if GPU_ERROR:
        raise pytest.UsageError(f"--require-gpu: {GPU_ERROR}")


def _iter_device_context(kind):
    with pretend_gpu() if kind == "double" else contextlib.nullcontext():
        yield "cpu" if kind == "cpu" else "cuda"


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    """The value to pass as `device=`. While it is "cuda", `import cupy` gives the matching CuPy."""
    yield from _iter_device_context(request.param)


@pytest.fixture(params=GPUS)
def gpu(request):
    """Like `device`, without the CPU."""
    yield from _iter_device_context(request.param)


def copy_to_gpu(matrix):
    """A copy of a dense or sparse host matrix on the current GPU. CuPy has no sparse integers."""
    if not scipy.sparse.issparse(matrix):
        return importlib.import_module("cupy").asarray(matrix)
    matrix = matrix.astype(np.float64) if matrix.dtype.kind in "iu" else matrix
    kind = matrix.format if matrix.format in ("csr", "csc", "coo") else "csr"
    return getattr(importlib.import_module("cupyx.scipy.sparse"), f"{kind}_matrix")(matrix)


@pytest.fixture
def to_device(request):
    """Puts a dense or sparse host matrix on the test's `gpu` if it has one, else on its `device`."""
    name = (
        request.getfixturevalue("gpu") if "gpu" in request.fixturenames else request.getfixturevalue("device")
    )
    return copy_to_gpu if name == "cuda" else lambda matrix: matrix
