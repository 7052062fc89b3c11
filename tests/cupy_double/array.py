"""A device array: NumPy inside, but at least as unforgiving as CuPy."""

import operator
import weakref
from types import SimpleNamespace

import numpy as np

from tests.cupy_double.fake_device import Device, Machine, Memory, RaceError

_SCALARS = (bool, int, float, np.generic, str, type, np.dtype, type(None), type(...), slice)


def check_dtype(dtype):
    dtype = np.dtype(dtype)
    known = dtype.kind in "biuf" or dtype.name == "bfloat16"
    if not known or dtype.itemsize > 8 or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


def poison(buffer):
    """Fill a contiguous array with what reads as NaN or a large integer."""
    buffer.reshape(-1, order="A").view(np.uint8).fill(1 if buffer.dtype == bool else 0xFF)
    return buffer


def allocate(buffer):
    """A device array that owns `buffer`."""
    check_dtype(buffer.dtype)
    return ndarray(buffer, Memory(buffer))


def flushed(values):
    """CuPy compiles with -ftz=true. Modelled only on request, since it takes a pass over every operand."""
    if Machine.current.flush_to_zero and getattr(values, "dtype", None) == np.float32:
        return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.float32(0), values)
    return values


def _unwrap(value, seen):
    if isinstance(value, ndarray):
        seen.append(value)
        return value._values
    if isinstance(value, tuple | list):
        return type(value)(_unwrap(item, seen) for item in value)
    if isinstance(value, _SCALARS):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def _wrap(result, inputs, keep_order):
    if isinstance(result, tuple | list):
        return tuple(_wrap(item, inputs, keep_order) for item in result)
    result = np.asarray(result)
    for array in inputs:
        if result is array._values:
            return array
        if result.base is not None and (not result.size or np.may_share_memory(result, array._values)):
            return ndarray(result, array._memory)
    return allocate(result if keep_order else np.asarray(result, order="C"))


def call(function, args, kwargs, *, keep_order=False, arithmetic=False, mutates=False):
    """Run a NumPy function on device operands. New results are C-ordered, as those of CuPy's kernels are."""
    inputs, outputs = [], []
    if arithmetic and any(isinstance(arg, list | tuple) for arg in args):
        raise TypeError("Unsupported type: a list or tuple as an operand")
    args = _unwrap(args, inputs)
    kwargs = {key: _unwrap(value, outputs if key == "out" else inputs) for key, value in kwargs.items()}
    if arithmetic:
        args = [flushed(arg) for arg in args]
    with np.errstate(all="ignore"):
        result = function(*args, **kwargs)
    if mutates or outputs:
        result, outputs = (None, inputs[:1]) if mutates else (outputs[0], outputs)
    else:
        result = _wrap(result, inputs, keep_order)
        if inputs and getattr(result, "_memory", None) is inputs[0]._memory:
            return result  # making a view touches no memory
    Machine.current.run([array._memory for array in inputs], [array._memory for array in outputs])
    return result


def _is_basic(index):
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, int | np.integer | slice | type(None) | type(...)) for part in parts)


def _device_index(index):
    """CuPy uploads lists and host arrays that are used as indices, and waits to count a mask."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(upload(np.array(part)) if isinstance(part, list | np.ndarray) else part for part in parts)
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        Machine.current.stream.synchronize()
    return parts


def upload(host):
    Machine.current.count["uploaded"] += host.nbytes
    return allocate(host)


class ndarray:
    __array_ufunc__ = None  # so NumPy scalars defer to this class, and NumPy arrays end up refused
    __hash__ = None

    def __init__(self, values, memory):
        self._values, self._memory = values, memory

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __repr__(self):
        return f"device({self._values!r})"

    @property
    def device(self):
        return Device(self._memory.device)

    @property
    def data(self):
        Machine.current.addressed.add(self._memory)
        return SimpleNamespace(ptr=self._values.ctypes.data)

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def T(self):
        return ndarray(self._values.T, self._memory)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        if _is_basic(index):
            parts = index if isinstance(index, tuple) else (index,)
            return ndarray(self._values[parts if ... in parts else (*parts, ...)], self._memory)
        return call(operator.getitem, (self, _device_index(index)), {})

    def __setitem__(self, index, value):
        if isinstance(value, list | tuple):
            raise TypeError("Unsupported type: a list or tuple as a value")
        if isinstance(value, ndarray) and value.dtype != self.dtype:
            value = ndarray(flushed(value._values), value._memory)
        call(operator.setitem, (self, _device_index(index), value), {}, mutates=True)

    def astype(self, dtype, order="K", copy=True):
        dtype = check_dtype(dtype)
        if dtype.kind in "iu" and self.dtype.kind == "f" and self.size:
            limits = np.iinfo(dtype)
            assert limits.min <= self._values.min() <= self._values.max() <= limits.max, "cast out of range"
        convert = lambda values: values.astype(dtype, order=order, copy=copy)  # noqa: E731
        return call(convert, (self,), {}, keep_order=True, arithmetic=dtype != self.dtype)

    def copy(self, order="C"):
        return call(np.copy, (self, order), {}, keep_order=True)

    def view(self, dtype):
        return ndarray(self._values.view(dtype), self._memory)

    def fill(self, value):
        call(np.ndarray.fill, (self, value), {}, mutates=True)

    def set(self, arr, stream=None):
        machine, target = Machine.current, self._values
        stream = stream or machine.stream
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("Only a NumPy array of the same dtype can be set")
        if arr.shape != self.shape:
            raise ValueError("Shape mismatch")
        if not (target.flags.c_contiguous or target.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        machine.run(writes=[self._memory], stream=stream)
        target[...] = arr
        machine.count["uploaded"] += arr.nbytes
        in_order = arr.flags.c_contiguous if target.flags.c_contiguous else arr.flags.f_contiguous
        if not (in_order and machine.is_pinned(arr)):
            machine.count["pageable copies"] += 1
            return
        sent, owner = arr.tobytes(), weakref.ref(arr.base if arr.base is not None else arr)
        place = SimpleNamespace(__array_interface__=arr.__array_interface__)  # does not keep the buffer alive

        def read_source():
            if owner() is None or np.asarray(place).tobytes() != sent:
                raise RaceError("A pinned buffer was refilled or freed before its upload was waited for.")

        machine.defer(stream, read_source)

    def get(self, stream=None, order="C", out=None, blocking=True):
        machine = Machine.current
        stream = stream or machine.stream
        if stream in machine.default_streams:  # the null stream belongs to whichever device has the array
            stream = machine.default_streams[self._memory.device]
        machine.run(reads=[self._memory], stream=stream)
        values = self._values.copy(order=order)
        machine.count["downloaded"] += values.nbytes
        if out is not None:
            if out.dtype != self.dtype or out.shape != self.shape or not out.flags.c_contiguous:
                raise TypeError("`out` must be contiguous, with the array's dtype and shape")
            machine.count["pageable copies"] += not machine.is_pinned(out)
            poison(out)
            machine.defer(stream, lambda: np.copyto(out, values))
        if blocking:
            stream.synchronize()
        return values if out is None else out

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __dlpack_device__(self):
        return 2, self._memory.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self  # stands for the capsule


def _method(name, **options):
    def method(self, *args, **kwargs):
        if kwargs.keys() & {"where", "initial"}:
            raise TypeError(f"{name}() got an unexpected keyword argument")
        if options.get("arithmetic"):
            self = ndarray(flushed(self._values), self._memory)
        return call(getattr(np.ndarray, name), (self, *args), kwargs)

    return method


def _operator(ufunc, *, swap=False, in_place=False):
    def method(self, *other):
        args = (*other, self) if swap else (self, *other)
        return call(ufunc, args, {"out": self} if in_place else {}, arithmetic=True)

    return method


for _name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
_MOVES = "reshape ravel flatten transpose swapaxes squeeze diagonal take repeat"
_ARITHMETIC = "sum mean var std prod min max any all argmin argmax argsort cumsum trace dot clip round"
for _name in f"{_MOVES} {_ARITHMETIC}".split():
    setattr(ndarray, _name, _method(_name, arithmetic=_name not in _MOVES.split()))
for _name, _ufunc in {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}.items():  # fmt: skip
    setattr(ndarray, f"__{_name}__", _operator(_ufunc))
    setattr(ndarray, f"__r{_name}__", _operator(_ufunc, swap=True))
    setattr(ndarray, f"__i{_name}__", _operator(_ufunc, in_place=True))
for _name, _ufunc in {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "neg": np.negative, "abs": np.absolute, "invert": np.invert,
}.items():  # fmt: skip
    setattr(ndarray, f"__{_name}__", _operator(_ufunc))
