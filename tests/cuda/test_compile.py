"""NVRTC compiles every kernel, with the options that CuPy adds. It needs no GPU."""

import re

import pytest

from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.launch import C_TYPES, build_source, parse_parameters
from gpupca.backends.cuda.strategies import Narrow
from tests.cuda.run_kernels import KERNELS
from tests.cupy_double.namespace import needs_cupy

pytestmark = needs_cupy
DEFAULTS = {"In": "float", "Work": "double", "Index": "int", "SLICES": 3}
DEFAULTS |= {"CENTRING": 1, "TRANSPOSED": 0, "COLUMN_MAJOR": 0}
TILINGS = {
    "narrow": {"GROUPS": tuning.NARROW_UP_TO // 4, "THREADS": Narrow.THREADS},
    "cut": tuning.get_cut_constants(is_column_major=False),
}


def compile_kernel(name, architecture, *, allow_spills=False, **definitions):
    """The PTX, after checking that the kernel keeps its arrays in registers."""
    from cupy_backends.cuda.libs import nvrtc

    source = build_source(name, DEFAULTS | TILINGS.get(name, {}) | definitions)
    assert source.isascii(), "CuPy writes the source to a file in the locale's encoding"
    program = nvrtc.createProgram(source, f"{name}.cu", [], [])
    options = [f"-arch=sm_{architecture}", "-ftz=true", "--std=c++17", "--ptxas-options=-v"]
    options.append("--device-as-default-execution-space")
    try:
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        log = nvrtc.getProgramLog(program)
        assert nvrtc.getCUBIN(program) and "warning" not in log, log
        assert allow_spills or "0 bytes stack frame, 0 bytes spill stores" in log, log
        return nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_on_each_architecture(name, architecture):
    ptx = compile_kernel(name, architecture)
    assert re.findall(rf"\.param (\S+)[^,]* {name}_param", ptx) == [".u64"] * len(parse_parameters(name))
    assert not re.search(r"\b(atom|red)\.", ptx), "atomics would make reruns differ"
    assert "cvt.ftz.f64.f32" not in ptx, "widening would flush subnormal floats to 0"


@pytest.mark.parametrize(("index", "stored"), list(enumerate([*C_TYPES.values(), "BFloat16"])))
def test_each_stored_type_with_every_part_of_the_centring(index, stored):
    layout = {"CENTRING": 31, "TRANSPOSED": index % 2, "COLUMN_MAJOR": index // 2 % 2}
    names = ["centre", "moments", "drop_rows", "densify", "sparse_product"]
    for name in (
        [*names, *TILINGS] if stored in ("Half", "BFloat16", "unsigned char") else names[:1] + names[3:]
    ):
        compile_kernel(name, 90, allow_spills=True, In=stored, Index="long long", Work="float", **layout)
