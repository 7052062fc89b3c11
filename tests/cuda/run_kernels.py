"""Launches every kernel on small ragged inputs, for `compute-sanitizer python -m tests.cuda.run_kernels`."""

from importlib import resources

import numpy as np
import scipy.sparse

from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.cuda.device import open_device
from gpupca.backends.cuda.launch import CentredBlock, launch_kernel
from gpupca.backends.cuda.strategies import Diagonal, ScatterConfig
from gpupca.backends.cuda.strategy_selection import STRATEGIES

_FILES = resources.files("gpupca.backends.cuda").joinpath("kernels").iterdir()
KERNELS = sorted(file.name.removesuffix(".cu") for file in _FILES if file.name.endswith(".cu"))


def run_kernels(device):
    """Returns the names of the kernels that were launched."""
    xp, rng = device.xp, np.random.default_rng(0)
    for (rows, d), order in (
        ((4301, 9), "C"),
        ((333, 29), "F"),
        ((517, 50), "C"),
        ((301, 89), "C"),
        ((301, 89), "F"),
    ):
        values = xp.asarray(np.asarray(rng.random((rows, d)) ** 9 * 100, np.float32, order=order))
        shift, roots = xp.ones(d), xp.ones(rows)
        block = CentredBlock(values, shift, shift, shift, roots, fill=True)
        for name, (strategy_class, dtype) in (STRATEGIES | {"diagonal": (Diagonal, np.dtype(float))}).items():
            given = CentredBlock(values.astype(np.uint8), shift) if name == "bytes" else block
            for operand in (given, given.transpose()) if name == "slices" and rows < 400 else (given,):
                strategy = strategy_class(ScatterConfig(device, operand.values.shape, dtype, 1 << 20))
                strategy.add_block(operand)
                assert np.isfinite(strategy.compute_sums().products.get()).all()
        launch_kernel(device, "drop_rows", 7 * d, block, 7, None, roots)
    matrix = scipy.sparse.random_array((301, 70), density=0.2, format="csr", rng=rng)
    for _, block in CudaBackend(device).iter_blocks(matrix, 200):
        assert np.isfinite((block.T @ block.toarray()).get()).all()
    return {key[0] for key in device.kernels}


if __name__ == "__main__":
    import cupy

    cupy.cuda.set_allocator(None)  # within CuPy's pool, memcheck could not see the end of an array
    print("Launched:", *sorted(run_kernels(open_device())))
