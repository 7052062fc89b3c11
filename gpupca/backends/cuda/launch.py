"""Compiling and launching the kernels in `kernels/`. CuPy checks none of their arguments, so this does."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Mapping
from importlib import resources
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpupca.backends.centring import Array

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "Half",
    "float32": "float",
    "float64": "double",
}
_BY_DTYPE = {np.dtype(name): c_type for name, c_type in C_TYPES.items()}
_STORAGE_TYPES = {
    "Bytes16": "signed char",
    "BFloat16": "unsigned short",
}  # structs, as their arrays hold them
_TEMPLATES = ("In", "Work", "Index")  # type names that the arguments of a launch define
_DEFAULT_THREADS = 256
_BLOCK_PARAMETERS = """
    const In* __restrict__ x, long long rows, long long d, long long row_step, long long column_step,
    const double* __restrict__ shift, const double* __restrict__ gain, const double* __restrict__ offset,
    const double* __restrict__ roots"""


class CentredBlock(NamedTuple):
    """Dense device `values` and their map `((x - shift) * gain - offset) * root`, which kernels apply as they read.

    It is the struct `Block` of `common.cuh`. The parts are contiguous float64 device arrays, or None.
    """

    values: Array
    shift: Array = None
    gain: Array = None
    offset: Array = None
    roots: Array = None  # the square roots of the samples' weights
    fill: bool = False  # NaN maps to 0
    is_transposed: bool = False  # features are rows, and samples are columns
    is_bfloat16: bool = False  # `values` holds the bits as uint16

    def transpose(self) -> CentredBlock:
        return self._replace(values=self.values.T, is_transposed=not self.is_transposed)


class Parameter(NamedTuple):
    type: str
    is_pointer: bool
    name: str


@functools.cache
def _read_source(file_name: str) -> str:
    text = resources.files(__package__).joinpath("kernels", file_name).read_text(encoding="utf-8")
    text = re.sub(r'#include "(.*)"', lambda match: _read_source(match[1]), text)
    return text.replace("BLOCK_PARAMETERS,", _BLOCK_PARAMETERS + ",")


@functools.cache
def parse_parameters(name: str) -> list[Parameter]:
    declared = re.findall(rf"__global__ .*? {name}\((.*?)\)", _read_source(f"{name}.cu"), re.S)[0]
    pattern = r"(?:const )?(\w[\w ]*?)(\* __restrict__)? (\w+)(?:,|$)"
    return [Parameter(kind, bool(star), label) for kind, star, label in re.findall(pattern, declared)]


def build_source(name: str, definitions: Mapping[str, str | int]) -> str:
    """A kernel's whole text, for the given template types and constants."""
    lines = [f"#define {key} {value}\n" for key, value in sorted(definitions.items())]
    return _read_source("common.cuh") + "".join(lines) + _read_source(f"{name}.cu")


def is_column_major(block: Array) -> bool:
    """True if adjacent values in memory share a column."""
    return min(block.shape) > 1 and abs(block.strides[0]) < abs(block.strides[1])


def _expand_block(block: CentredBlock, definitions: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments for `BLOCK_PARAMETERS`. Adds the constants of `DECLARE_BLOCK` to `definitions`."""
    values, shift, gain, offset, roots, fill, is_transposed, is_bfloat16 = block
    parts = (shift, gain, offset, roots)
    definitions["CENTRING"] = 16 * fill + sum(1 << bit for bit, part in enumerate(parts) if part is not None)
    definitions["TRANSPOSED"], definitions["COLUMN_MAJOR"] = int(is_transposed), int(is_column_major(values))
    if is_bfloat16:
        definitions["In"] = "BFloat16"
    steps = (stride // values.itemsize for stride in values.strides)
    return values, *values.shape, *steps, shift, gain, offset, roots


class KernelDevice(Protocol):
    """What a launch needs of a device: CuPy, and the kernels compiled so far."""

    kernels: dict[Hashable, Any]

    @property
    def xp(self) -> Any: ...


def launch_kernel(device: KernelDevice, name: str, thread_count: int, *args: Any, **constants: int) -> None:
    """Run at least `thread_count` threads on the current stream, in blocks of the constant `THREADS`, if any."""
    definitions: dict[str, Any] = dict(constants)
    if isinstance(args[0], CentredBlock):
        args = _expand_block(args[0], definitions) + args[1:]
    values = []
    for (kind, is_pointer, label), arg in zip(parse_parameters(name), args, strict=True):
        if is_pointer and arg is not None:
            given = _BY_DTYPE[arg.dtype]
            expected = definitions.setdefault(kind, given) if kind in _TEMPLATES else kind
            if given != _STORAGE_TYPES.get(expected, expected):
                raise TypeError(f"Kernel {name} takes {expected} for {label}, not {given}.")
            flags = arg.flags
            if label != "x" and not (flags.c_contiguous or (name == "centre" and flags.f_contiguous)):
                raise TypeError(f"Kernel {name} needs {label} to be contiguous.")
        values.append(arg if is_pointer else int(arg))  # every scalar is a long long, as CuPy passes an int
    key = (name, *definitions.items())
    if key not in device.kernels:
        device.kernels[key] = device.xp.RawKernel(build_source(name, definitions), name)
    block_size = constants.get("THREADS", _DEFAULT_THREADS)
    if thread_count:
        device.kernels[key]((-(-int(thread_count) // block_size),), (block_size,), tuple(values))
