"""The modules that stand in for CuPy's. Calls must also fit the signatures of the installed CuPy."""

import contextlib
import functools
import importlib.machinery
import inspect
import sys
import weakref
from types import ModuleType

import numpy as np
import pytest

from tests.cupy_double import cublas, sparse
from tests.cupy_double.array import allocate, call, check_dtype, ndarray, poison, upload
from tests.cupy_double.fake_device import Device, Event, Machine, MemoryPool, OutOfMemoryError, Stream
from tests.cupy_double.launch import RawKernel

try:
    import cupy as installed
except ImportError:
    installed = None

# CuPy is a development dependency on Linux, where a test that cannot import it must fail.
needs_cupy = pytest.mark.skipif(installed is None and sys.platform != "linux", reason="CuPy is not installed")

UFUNCS = """abs absolute add subtract multiply divide true_divide negative sqrt square reciprocal power exp
    exp2 log log1p log2 log10 maximum minimum fmax fmin sign copysign floor ceil rint hypot frexp ldexp isnan
    isinf isfinite logical_and logical_or logical_not equal not_equal less greater less_equal greater_equal
    sin cos"""
ARITHMETIC = """matmul dot vdot outer where sum prod mean var std max min amax amin nanmax nanmin nansum
    nanmean median any all argmax argmin cumsum count_nonzero trace clip searchsorted sort argsort
    nan_to_num diff isclose allclose array_equal"""
MOVES = """zeros ones full eye identity arange linspace zeros_like ones_like full_like concatenate stack
    hstack vstack column_stack tile repeat take take_along_axis diag diagonal tril triu flip transpose
    reshape ravel broadcast_to einsum ascontiguousarray asfortranarray copy"""
WAITING = "nonzero flatnonzero argwhere unique bincount"
HOST = """bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 dtype finfo iinfo
    nan inf pi newaxis promote_types"""
FACTORISATIONS = "eigh eigvalsh cholesky qr svd solve inv"
_ORDERED = {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "asfortranarray", "copy"}
_SEQUENCES = {"concatenate", "stack", "hstack", "vstack", "column_stack"}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


@functools.cache
def _check_call(path, count, keywords):
    if installed is not None:
        real = functools.reduce(getattr, path.split("."), installed)
        if inspect.isfunction(real):
            inspect.signature(real).bind(*range(count), **dict.fromkeys(keywords))
    if set(keywords) & {"initial", "like", "subok"} or ("where" in keywords and path != "copyto"):
        raise TypeError(f"Wrong arguments {keywords} for cupy.{path}")


def _function(path, *, waits=False, **options):
    function = functools.reduce(getattr, path.split("."), np)

    def wrapper(*args, **kwargs):
        _check_call(path, len(args), tuple(kwargs))
        if isinstance(function, np.ufunc) and (len(args) > function.nin or "order" in kwargs):
            raise TypeError("Pass `out` by name, and no `order`")
        if path in _SEQUENCES and not all(isinstance(part, ndarray) for part in args[0]):
            raise TypeError("Only cupy arrays can be concatenated")
        if waits:
            Machine.current.stream.synchronize()
        return call(function, args, kwargs, keep_order=path in _ORDERED, **options)

    return wrapper


def _factorisation(name):
    run = _function(f"linalg.{name}", waits=True, arithmetic=True)

    def wrapper(matrix, *args, **kwargs):
        Machine.current.count[name] += 1
        try:
            return run(matrix, *args, **kwargs)
        except np.linalg.LinAlgError:
            if Machine.current.thread.linalg == "raise":
                raise
        results = run(allocate(np.eye(*matrix.shape, dtype=matrix.dtype)), *args, **kwargs)
        return tuple(part * np.nan for part in results) if isinstance(results, tuple) else results * np.nan

    return wrapper


def empty(shape, dtype=float, order="C"):
    dtype, machine = check_dtype(dtype), Machine.current
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    machine.pool.check_capacity(size)
    return allocate(poison(np.empty(shape, dtype, order)))


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, dtype or prototype.dtype)


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        return a.astype(dtype or a.dtype, order=order or "K", copy=False)
    host = np.asarray(a, dtype)
    return upload(np.array(host, host.dtype.newbyteorder("="), order=order or "A"))


def array(obj, dtype=None, order="K"):
    return asarray(obj, dtype, order).copy("K")


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def from_dlpack(array):
    if array.__dlpack_device__()[0] not in (2, 13):
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    return array.__dlpack__(stream=1)[...]


class RandomState:
    def __init__(self, seed=None):
        self._generator = np.random.default_rng(seed)

    def standard_normal(self, size=None, dtype=float):
        return allocate(self._generator.standard_normal(size, dtype))


def empty_pinned(shape, dtype=float):
    machine, buffer = Machine.current, poison(np.empty(shape, dtype))
    machine.pinned = [ref for ref in machine.pinned if ref() is not None] + [weakref.ref(buffer)]
    machine.count["pinned"] += buffer.nbytes
    return buffer


@contextlib.contextmanager
def errstate(*, linalg):
    thread = Machine.current.thread
    before, thread.linalg = thread.linalg, linalg
    try:
        yield
    finally:
        thread.linalg = before


def modules():
    """Each stand-in module by the name that it is imported as."""
    contents = {
        "cupy": {
            **{name: _function(name, arithmetic=True) for name in f"{UFUNCS} {ARITHMETIC}".split()},
            **{name: _function(name) for name in MOVES.split()},
            **{name: _function(name, waits=True) for name in WAITING.split()},
            **{name: _function(name, mutates=True) for name in ("copyto", "fill_diagonal")},
            **{name: getattr(np, name) for name in HOST.split()},
            **{
                item.__name__: item
                for item in (ndarray, RawKernel, empty, empty_like, asarray, array, asnumpy)
            },
            "from_dlpack": from_dlpack,
            "get_default_memory_pool": lambda: Machine.current.default_pool,
            "__version__": "14.2.0",
        },
        "cupy.linalg": {
            **{name: _factorisation(name) for name in FACTORISATIONS.split()},
            "norm": _function("linalg.norm", arithmetic=True),
            "LinAlgError": np.linalg.LinAlgError,
        },
        "cupy.random": {"RandomState": RandomState},
        "cupy.cuda": {
            "Device": Device,
            "Event": Event,
            "MemoryPool": MemoryPool,
            "Stream": Stream,
            "get_allocator": lambda: Machine.current.foreign_allocator or Machine.current.default_pool.malloc,
            "get_current_stream": lambda: Machine.current.stream,
        },
        "cupy.cuda.memory": {"OutOfMemoryError": OutOfMemoryError},
        "cupy.cuda.runtime": {
            "CUDARuntimeError": CUDARuntimeError,
            "getDevice": lambda: Machine.current.thread.device,
            "getDeviceCount": lambda: len(Machine.current.pools),
            "getDeviceProperties": lambda device: {
                "name": f"Pretend {Machine.current.gpu_model.name}".encode()
            },
            "hostRegister": lambda ptr, size, flags: None,
            "hostUnregister": lambda ptr: None,
            "driverGetVersion": lambda: 13000,
            "runtimeGetVersion": lambda: 13000,
        },
        "cupyx": {"empty_pinned": empty_pinned, "errstate": errstate},
        "cupyx.scipy": {},
        "cupyx.scipy.sparse": {
            name: getattr(sparse, name)
            for name in ["spmatrix", "csr_matrix", "csc_matrix", "coo_matrix", "issparse"]
        },
        "cupy_backends": {},
        "cupy_backends.cuda": {},
        "cupy_backends.cuda.libs": {},
        "cupy_backends.cuda.libs.cublas": {
            name: value
            for name, value in vars(cublas).items()
            if name.startswith(("CUBLAS", "dsyrk", "gemm"))
        },
    }
    made = {}
    for name, names in contents.items():
        made[name] = module = ModuleType(name)
        vars(module).update(names, __spec__=importlib.machinery.ModuleSpec(name, None))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(made[parent], child, module)
    return made
