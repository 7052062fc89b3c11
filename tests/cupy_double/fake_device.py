"""The simulated GPUs: memory pools, streams and events, with counters and a detector for races.

Work runs at once, but each stream has a vector clock that says what it is known to follow. Touching memory
that another stream may still be using fails, as does changing the source of an upload before waiting for it.
"""

import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np

GPU_MODELS = {
    "H100": {"memory": 80 << 30, "processors": 132, "capability": "90", "ratio": 2},
    "T4": {"memory": 15 << 30, "processors": 40, "capability": "75", "ratio": 32},
}


class RaceError(AssertionError):
    """On a real GPU the result would depend on timing."""


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes).")


class Machine:
    """Two devices of one kind. `count` has "uploaded" and "downloaded" bytes, "waits" and calls by name."""

    current = None

    def __init__(self, gpu_model="H100", *, kernel_text=False, flush_to_zero=False, rmm=False, **properties):
        self.gpu_model = SimpleNamespace(name=gpu_model, **GPU_MODELS[gpu_model] | properties)
        self.kernel_text, self.flush_to_zero = kernel_text, flush_to_zero
        self.count, self.lock = Counter(), threading.RLock()
        self.default_pool, self.foreign_allocator = MemoryPool(), object() if rmm else None
        self.pools = [Pool(self), Pool(self)]
        self.addressed = weakref.WeakSet()  # allocations whose raw pointer was taken
        self.host_clock, self.pending, self.pinned = {}, [], []
        self.thread = _ThreadState()
        self.default_streams = [Stream(machine=self, device=0), Stream(machine=self, device=1)]

    @property
    def stream(self):
        return self.thread.streams.get(self.thread.device) or self.default_streams[self.thread.device]

    @property
    def pool(self):
        return self.pools[self.thread.device]

    def reset_counters(self):
        self.count.clear()
        for pool in self.pools:
            pool.peak = pool.used

    def run(self, reads=(), writes=(), stream=None):
        """Note one operation on a stream."""
        stream = stream or self.stream
        with self.lock:
            tick = stream.tick()
            for memories, writing in ((reads, False), (writes, True)):
                for memory in memories:
                    if memory.device != stream.device_id:
                        raise ValueError(f"An array on device {memory.device} is used on {stream.device_id}.")
                    for earlier in (memory.written, memory.read) if writing else (memory.written,):
                        if any(
                            max(stream.clock.get(s, 0), self.host_clock.get(s, 0)) < t
                            for s, t in earlier.items()
                        ):
                            raise RaceError("Two streams use one array with no event between them.")
                    (memory.written if writing else memory.read)[stream] = tick
        return tick

    def defer(self, stream, action):
        """Do `action` once the host has waited for what is now on `stream`."""
        with self.lock:
            self.pending.append((stream, stream.clock[stream], action))

    def wait(self, clock):
        with self.lock:
            self.count["waits"] += 1
            _advance(self.host_clock, clock)
            waiting, self.pending = self.pending, []
            for entry in waiting:
                if self.host_clock.get(entry[0], 0) >= entry[1]:
                    entry[2]()
                else:
                    self.pending.append(entry)

    def is_pinned(self, array):
        return any(np.may_share_memory(array, buffer) for ref in self.pinned if (buffer := ref()) is not None)


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.devices, self.streams, self.outer, self.linalg = 0, [], {}, [], "ignore"


def _advance(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Pool:
    def __init__(self, machine):
        self.machine, self.used, self.peak, self.limit = machine, 0, 0, 0

    def check_capacity(self, size):
        if self.used + size > (self.limit or self.machine.gpu_model.memory):
            if self.machine.foreign_allocator:
                raise MemoryError("std::bad_alloc: out_of_memory: RMM failure: Maximum pool size exceeded")
            raise OutOfMemoryError(size, self.used, self.limit)

    def reserve_bytes(self, size):
        self.check_capacity(size)
        self.used += size
        self.peak = max(self.peak, self.used)


class MemoryPool:
    """Like CuPy's, it acts on the current device."""

    def malloc(self, size):
        raise NotImplementedError("The double allocates through arrays only.")

    def used_bytes(self):
        return 0 if Machine.current.foreign_allocator else Machine.current.pool.used

    total_bytes = used_bytes

    def free_bytes(self):
        return 0

    def get_limit(self):
        return Machine.current.pool.limit

    def set_limit(self, size=None):
        Machine.current.pool.limit = size or 0

    def free_all_blocks(self):
        Machine.current.count["free_all_blocks"] += 1


class Memory:
    """One allocation. The pool may have recycled it, so it starts out as written by the current stream."""

    size = 0

    def __init__(self, buffer):
        machine = Machine.current
        self.buffer, self.pool, self.device = buffer, machine.pool, machine.thread.device
        size = -(-buffer.nbytes // 512) * 512
        self.pool.reserve_bytes(size)
        self.size, self.read, self.written = size, {}, {}
        machine.run(writes=[self])

    def __del__(self):
        self.pool.used -= self.size


class Event:
    def __init__(self):
        self._clock = {}

    def synchronize(self):
        Machine.current.wait(self._clock)


class Stream:
    def __init__(self, non_blocking=False, *, machine=None, device=None):
        self._machine = machine or Machine.current
        self.device_id = self._machine.thread.device if device is None else device
        self.clock = {self: 0}

    def tick(self):
        self.clock[self] += 1
        return self.clock[self]

    def record(self):
        event = Event()
        event._clock = dict(self.clock)
        return event

    def wait_event(self, event):
        _advance(self.clock, event._clock)

    def synchronize(self):
        self._machine.wait(self.clock)

    def __enter__(self):
        thread = self._machine.thread
        assert thread.device == self.device_id
        thread.outer.append(thread.streams)
        thread.streams = thread.streams | {self.device_id: self}
        return self

    def __exit__(self, *error):
        self._machine.thread.streams = self._machine.thread.outer.pop()


class Device:
    def __init__(self, device=None):
        self.id = Machine.current.thread.device if device is None else int(device)

    def __enter__(self):
        thread = Machine.current.thread
        thread.devices.append(thread.device)
        thread.device = self.id
        return self

    def __exit__(self, *error):
        thread = Machine.current.thread
        thread.device = thread.devices.pop()

    def synchronize(self):
        with self:
            Machine.current.stream.synchronize()

    @property
    def cublas_handle(self):
        return 1 + self.id

    @property
    def compute_capability(self):
        return Machine.current.gpu_model.capability

    @property
    def mem_info(self):
        machine = Machine.current
        if machine.foreign_allocator:  # its pool has reserved nearly everything
            return machine.gpu_model.memory // 100, machine.gpu_model.memory
        return machine.gpu_model.memory - machine.pools[self.id].used, machine.gpu_model.memory

    @property
    def attributes(self):
        gpu_model = Machine.current.gpu_model
        return {
            "MultiProcessorCount": gpu_model.processors,
            "SingleToDoublePrecisionPerfRatio": gpu_model.ratio,
        }
