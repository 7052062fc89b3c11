"""The double is as strict as it claims, and offers nothing that the installed CuPy lacks."""

import ast
import functools
import importlib.util
import inspect
import re
import types
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import blas as fortran

import gpupca
from gpupca.backends.cuda import blas, launch
from gpupca.backends.cuda.device import open_usable_device
from tests.cuda.run_kernels import KERNELS, run_kernels
from tests.cupy_double import RaceError, cublas, pretend_gpu
from tests.cupy_double.host import COMPILER
from tests.cupy_double.namespace import modules, needs_cupy
from tests.reference import make_gaussian

CUBLAS = "cupy_backends.cuda.libs.cublas"


def list_public_names(thing):
    return [name for name in vars(thing) if not name.startswith("_")]


@needs_cupy
def test_every_name_of_the_double_is_in_cupy():
    own = {"Stream.tick", *(f"{kind}.format" for kind in ("csr_matrix", "csc_matrix", "coo_matrix"))}
    absent = []
    for path, module in modules().items():
        if path == CUBLAS:
            continue
        real = importlib.import_module(path)
        for name in list_public_names(module):
            value = getattr(module, name)
            if isinstance(value, types.ModuleType):
                continue
            absent += [] if hasattr(real, name) else [f"{path}.{name}"]
            if isinstance(value, type) and value.__module__.startswith("tests."):
                kind = real.csr_matrix if name == "spmatrix" else getattr(real, name)
                absent += [
                    f"{name}.{member}" for member in list_public_names(value) if not hasattr(kind, member)
                ]
    assert set(absent) <= own


def test_every_xp_name_in_the_package_is_in_the_double():
    """With the test above, this covers branches that no test reaches."""
    cupy, used = modules()["cupy"], set()
    package = Path(gpupca.__file__).parent
    for file in [*package.rglob("*.py"), *package.parent.glob("bench/tuning.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                used |= set(re.findall(r"^(?:[\w.]+\.)?(?:xp|cupy)\.([\w.]+)$", ast.unparse(node)))
    assert len(used) > 20
    for name in used:
        functools.reduce(getattr, name.split("."), cupy)


@needs_cupy
def test_the_cublas_stand_in_has_the_installed_signatures():
    """The binding cannot be imported without cuBLAS, so its docstrings are read from the file."""
    binary = Path(importlib.util.find_spec(CUBLAS).origin).read_bytes()
    for name in list_public_names(modules()[CUBLAS]):
        assert name.encode() in binary
        if inspect.isfunction(function := getattr(cublas, name)):
            declared = re.search(rb"\0" + name.encode() + rb"\((intptr_t handle.*?)\)", binary)[1].decode()
            assert [part.split()[-1] for part in declared.split(",")] == [
                *inspect.signature(function).parameters
            ]


@needs_cupy
def test_data_types_and_attributes_are_cudas(machine):
    from cuda.pathfinder import find_nvidia_header_directory

    header = Path(find_nvidia_header_directory("cudart"), "library_types.h").read_text()
    for name, label in {"float32": "32F", "float64": "64F", "int8": "8I", "int32": "32I"}.items():
        assert int(re.search(rf"CUDA_R_{label} *= *(\d+)", header)[1]) == blas.DATA_TYPES[name]
    real = importlib.import_module("cupy_backends.cuda.api.runtime")
    assert all(hasattr(real, f"cudaDevAttr{name}") for name in open_usable_device().handle.attributes)


def test_the_stand_in_reads_pointers_as_fortran_blas_does(machine):
    cuda_device, block = open_usable_device(), make_gaussian(9, 4)
    out = cuda_device.xp.zeros((4, 4))
    blas.compute_lower_product(cuda_device, cuda_device.xp.asarray(block), out)
    np.testing.assert_allclose(out.get().T, fortran.dsyrk(1.0, block.T, trans=0, lower=0))
    with pytest.raises(AssertionError, match="out of bounds"):
        blas.compute_lower_product(cuda_device, cuda_device.xp.asarray(block), cuda_device.xp.zeros((3, 4)))


def test_host_operands_are_refused(machine):
    import cupy

    device, host = cupy.ones(3), np.ones(3)
    for mistake in (
        lambda: np.asarray(device),
        lambda: device + host,
        lambda: host * device,
        lambda: cupy.maximum(device, [1, 2, 3]),
        lambda: device.__setitem__(..., host),
        lambda: device.astype("f4", casting="unsafe"),
        lambda: cupy.sqrt(device, where=True),
    ):
        with pytest.raises(TypeError):
            mistake()
    assert np.isnan(cupy.empty(2).get()).all() and isinstance(device.sum(), cupy.ndarray)


def test_races_are_caught(machine):
    import cupy
    import cupyx

    side, device, pinned = cupy.cuda.Stream(), cupy.empty(4), cupyx.empty_pinned(4)
    with pytest.raises(RaceError, match="no event"):
        device.set(pinned, stream=side)  # the pool may have recycled that memory
    side.wait_event(cupy.cuda.get_current_stream().record())
    device.set(pinned, stream=side)
    with pytest.raises(RaceError, match="no event"):
        device.sum()
    pinned[:] = 1
    with pytest.raises(RaceError, match="refilled"):
        side.synchronize()
    device.fill(2)
    device.get(out=pinned, blocking=False)
    assert np.isnan(pinned).all()
    cupy.cuda.get_current_stream().synchronize()
    assert (pinned == 2).all()


def test_launches_check_their_arguments(machine):
    device = open_usable_device()
    with pytest.raises(TypeError, match="takes double for total, not float"):
        launch.launch_kernel(device, "mirror", 4, device.xp.zeros((2, 2), "f4"), 2)
    with pytest.raises(TypeError, match="contiguous"):
        launch.launch_kernel(device, "mirror", 4, device.xp.zeros((2, 4))[:, :2], 2)
    with pytest.raises(ValueError, match="shorter"):
        launch.launch_kernel(device, "mirror", 4, device.xp.zeros((2, 2)))


@pytest.mark.skipif(not COMPILER, reason="running kernel source on the host needs g++")
def test_faults_in_kernel_source_are_caught(monkeypatch):
    build_source = launch.build_source
    monkeypatch.setattr(
        launch, "build_source", lambda *args: build_source(*args).replace("__syncthreads();", ";", 1)
    )
    with pretend_gpu(kernel_text=True):
        device = open_usable_device()
        with pytest.raises(AssertionError, match="out of bounds"):
            launch.launch_kernel(device, "mirror", 9, device.xp.zeros((2, 2)), 3)
        with pytest.warns(UserWarning, match="narrow strategy failed its check"):
            gpupca.fit(make_gaussian(50, 3), device="cuda")


def test_the_sanitizer_script_launches_every_kernel(gpu):
    assert run_kernels(open_usable_device()) == set(KERNELS)
