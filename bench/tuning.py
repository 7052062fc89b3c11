"""`python -m bench.tuning`: the GPU measurements from which gpupca/backends/cuda/tuning.py is set."""

from __future__ import annotations

import argparse
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from bench.datasets import Synthetic
from bench.report import format_seconds, format_table
from gpupca.backends.base import FLOAT32
from gpupca.backends.centring import Centring
from gpupca.backends.cuda import blas, strategy_selection
from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.cuda.device import CudaDevice, open_usable_device
from gpupca.backends.cuda.strategies import Narrow, ScatterConfig

WIDTHS = (8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096)
type Row = list[str]


def time_call(device: CudaDevice, call: Callable[[], Any]) -> float:
    """The best of three runs after a warm-up, in seconds."""
    durations = []
    for _ in range(4):
        device.handle.synchronize()
        start = time.perf_counter()
        call()
        device.handle.synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations[1:])


def measure_ceilings(device: CudaDevice, value_count: int) -> Iterator[Row]:
    """Rates of the link, the memory and the products. A product counts 2 m n k operations."""
    xp, backend, side = device.xp, CudaBackend(device), int(value_count**0.5) // 64 * 16
    pageable = np.ones((value_count // 256, 256), np.float32)
    pinned, resident = device.cupyx.empty_pinned(pageable.shape, np.float32), xp.asarray(pageable)
    block_rows = backend.choose_block_rows(pageable, FLOAT32)
    transfers = {
        "upload, pinned": partial(resident.set, pinned),
        "download, pinned": partial(resident.get, out=pinned),
        "upload, pageable": partial(resident.set, pageable),
        "upload, by gpupca": lambda: deque(backend.iter_blocks(pageable, block_rows), maxlen=0),
        "copy on the device": resident.copy,
    }
    for name, call in transfers.items():
        yield [name, f"{pageable.nbytes / time_call(device, call) / 1e9:.1f} GB/s"]
    values = Synthetic(side, side).generate(xp)[None]
    for dtype, result_dtype in (("float32", "float32"), ("float64", "float64"), ("int8", "int32")):
        operand = (values * 30).clip(-127, 127).astype(dtype)
        call = partial(blas.multiply_batched, device, operand, operand, xp.empty(operand.shape, result_dtype))
        yield [f"{dtype} product", f"{2 * side**3 / time_call(device, call) / 1e12:.1f} Top/s"]


def measure_eigh(device: CudaDevice, widths: list[int]) -> Iterator[Row]:
    for d in widths:
        rows = Synthetic(2 * d, d, "float64").generate(device.xp)
        matrix = rows.T @ rows
        on_host = time_call(device, partial(np.linalg.eigh, matrix.get())) if d <= 1024 else None
        on_device = time_call(device, partial(device.xp.linalg.eigh, matrix))
        yield [str(d), format_seconds(on_device), format_seconds(on_host)]


def measure_strategies(device: CudaDevice, dataset: Synthetic) -> Row:
    """Each strategy's time and its largest error against the plain one, relative to the columns' norms."""
    backend, X = CudaBackend(device), dataset.generate(device.xp)
    centring, is_bytes = Centring(np.sort(X[:15].get(), axis=0)[7].astype(np.float64)), X.itemsize == 1
    config = ScatterConfig(device, X.shape, backend.choose_first_precision(dataset.d), 0)
    row, expected = [f"{dataset.n:,} x {dataset.d} {dataset.dtype}"], None
    for name, (_, dtype) in strategy_selection.STRATEGIES.items():
        if (name == "bytes" and not is_bytes) or (name == "narrow" and dataset.d > Narrow.WIDEST):
            row.append("")
            continue
        call = partial(backend.compute_scatter, X, centring, None, dtype)
        with mock.patch.object(strategy_selection, "choose_strategy", return_value=name):
            seconds, products = time_call(device, call), call().products
        expected = products if expected is None else expected
        norms = device.xp.sqrt(expected.diagonal())
        error = float((abs(products - expected) / norms / norms[:, None]).max())
        row.append(f"{format_seconds(seconds)} ({error:.0e})")
    return [*row, strategy_selection.choose_strategy(config, is_bytes)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tuning", description=__doc__)
    parser.add_argument("--values", type=int, default=1 << 28, help="the size of each input")
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, help="the feature counts")
    arguments, device = parser.parse_args(argv), open_usable_device()
    print(format_table(["Ceiling", "Rate"], measure_ceilings(device, arguments.values)), end="\n\n")
    print(
        format_table(["Size", "eigh on the device", "on the host"], measure_eigh(device, arguments.widths)),
        end="\n\n",
    )
    datasets = [
        Synthetic(min(arguments.values // d, 1 << 22), d, dtype)
        for dtype in ("float32", "uint8")
        for d in arguments.widths
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The .* strategy failed")  # the plain one would be timed instead
        rows = [measure_strategies(device, dataset) for dataset in datasets]
    print(format_table(["Data", *strategy_selection.STRATEGIES, "Chosen"], rows))


if __name__ == "__main__":
    main()
