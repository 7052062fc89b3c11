"""`RawKernel`. It runs the kernel's own text if the machine asks for that, else its NumPy reference."""

import re

import numpy as np

from tests.cupy_double import reference_kernels
from tests.cupy_double.array import ndarray
from tests.cupy_double.fake_device import Machine
from tests.cupy_double.host import run_text


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name
        declared = re.search(rf"void(?: __launch_bounds__\(.*?\))? {name}\((.*?)\)", code, re.S)[1]
        self._parameters = [" ".join(parameter.split()) for parameter in declared.split(",")]
        self._constants = {
            key: int(value) if value.isdigit() else value
            for key, value in re.findall(r"^#define (\w+) (.+)$", code, re.M)
        }

    def __call__(self, grid, block, args):
        machine, (blocks,), (threads,) = Machine.current, grid, block
        assert type(args) is tuple and type(blocks) is type(threads) is int
        assert 0 < blocks < 2**31 and 0 < threads <= 1024
        reads, writes = [], []
        for parameter, arg in zip(self._parameters, args, strict=True):
            if "*" not in parameter:
                assert type(arg) is int and parameter.startswith("long long "), parameter
            elif arg is not None:
                assert isinstance(arg, ndarray), parameter
                (reads if parameter.startswith("const ") else writes).append(arg._memory)
        machine.run(reads, writes)
        machine.count[self.name] += 1
        values = [arg._values if isinstance(arg, ndarray) else arg for arg in args]
        if machine.kernel_text:
            run_text(self.code, self.name, self._parameters, blocks, threads, values)
            return
        with np.errstate(all="ignore"):
            getattr(reference_kernels, self.name)(self._constants, *values)
