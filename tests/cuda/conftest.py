import contextlib

import pytest

from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.device import open_usable_device
from tests.cupy_double import pretend_gpu
from tests.cupy_double.host import COMPILER
from tests.devices import GPUS


@pytest.fixture
def machine():
    """The double alone, for tests that read its counters."""
    with pretend_gpu() as machine:
        yield machine


@pytest.fixture(params=["text", *GPUS])
def cuda_device(request):
    """A device whose kernels run as host-compiled source, as NumPy reference kernels, or on a real GPU."""
    text = request.param == "text"
    if text and not COMPILER:
        pytest.skip("running kernel text on the host needs g++")
    # With one multiprocessor, the kernels' loops go round more than once even on small inputs.
    place = pretend_gpu(kernel_text=text, processors=1)
    with contextlib.nullcontext() if request.param == "hardware" else place:
        yield open_usable_device()


@pytest.fixture
def low_thresholds(monkeypatch):
    """Small jobs take the strategies and transfers that large ones would."""
    small = {"EXACT_SECONDS": 0, "BYTES_FROM": 20, "SLICES_FROM": 70, "MIN_COPY_BYTES": 1 << 12}
    small |= {"PINNED_BYTES": 1 << 15, "DIRECT_BYTES": 1 << 12, "HOST_BLOCK_BYTES": 1 << 17}
    for name, value in small.items():
        monkeypatch.setattr(tuning, name, value)
