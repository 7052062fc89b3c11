"""A strict stand-in for CuPy, built on NumPy, which lets the real CUDA backend run without a GPU."""

import contextlib
import sys

import pytest

from gpupca.backends.cuda import device
from tests.cupy_double.fake_device import Machine, RaceError
from tests.cupy_double.namespace import modules

__all__ = ["Machine", "RaceError", "pretend_gpu"]


@contextlib.contextmanager
def pretend_gpu(*args, **kwargs):
    """Within the block, `import cupy` gives the double, on a fresh `Machine(*args, **kwargs)`."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules().items():
            patch.setitem(sys.modules, name, module)
        patch.setattr(device, "process", device.ProcessState())
        patch.setattr(Machine, "current", Machine(*args, **kwargs))
        yield Machine.current
        for stream, _, _ in list(Machine.current.pending):
            stream.synchronize()
