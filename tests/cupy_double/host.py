"""Compiles a kernel's own text for the host, behind `host.hpp`, and runs it."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

COMPILER = shutil.which("g++")
_FAULTS = {1: "goes out of bounds", 2: "makes a misaligned access", 4: "has a barrier that some threads miss"}


@functools.cache
def _compile_kernel(code, name, parameters):
    code = re.sub(r"((?:const )?\w+)\* __restrict__ ", r"Pointer<\1> ", code)
    code = code.replace('extern "C" __global__ void', "static Thread").replace("return;", "co_return;")
    arguments = ", ".join(f"a[{i}]" if "*" in p else f"a[{i}].value" for i, p in enumerate(parameters))
    text = f"""{Path(__file__).with_suffix(".hpp").read_text()}
        {code.rstrip().removesuffix("}")} co_return; }}
        extern "C" int run(int blocks, int threads, const Argument* a) {{
            return run_grid(blocks, threads, [a] {{ return {name}({arguments}); }});
        }}"""
    with tempfile.TemporaryDirectory() as directory:
        options = [
            "-std=c++20",
            "-ffp-contract=off",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            "-fvisibility-inlines-hidden",
        ]
        library = f"{directory}/{name}.so"
        done = subprocess.run(
            [COMPILER, *options, "-xc++", "-", "-o", library], input=text, text=True, capture_output=True
        )
        assert not done.returncode, done.stderr
        return ctypes.CDLL(library).run


def run_text(code, name, parameters, blocks, threads, values):
    def describe_argument(value):
        return (
            (value.ctypes.data, *byte_bounds(value)) if isinstance(value, np.ndarray) else (value or 0, 0, 0)
        )

    arguments = np.array([describe_argument(value) for value in values], np.int64)
    run = _compile_kernel(code, name, tuple(parameters))
    faults = run(blocks, threads, ctypes.c_void_p(arguments.ctypes.data))
    assert not faults, f"Kernel {name} " + " and ".join(text for bit, text in _FAULTS.items() if faults & bit)
