"""Choosing the strategy for a pass. Each is used only after it has matched NumPy on this device."""

from __future__ import annotations

import warnings

import numpy as np

from gpupca.backends.cuda import tuning
from gpupca.backends.cuda.device import CudaDevice
from gpupca.backends.cuda.launch import CentredBlock
from gpupca.backends.cuda.slices import Bytes, Slices
from gpupca.backends.cuda.strategies import Narrow, Plain, ScatterConfig, ScatterStrategy, Split
from gpupca.backends.dtypes import FLOAT32, FLOAT64

STRATEGIES: dict[str, tuple[type[ScatterStrategy], np.dtype]] = {
    "plain": (Plain, FLOAT64),
    "narrow": (Narrow, FLOAT64),
    "split": (Split, FLOAT64),
    "split32": (Split, FLOAT32),
    "slices": (Slices, FLOAT32),
    "bytes": (Bytes, FLOAT32),
}


def choose_first_precision(device: CudaDevice, features: int) -> np.dtype:
    """float32 wherever `choose_strategy` might round, or use the int8 tensor cores, if that is allowed."""
    if device.fast_float64:
        return FLOAT32 if features >= min(tuning.BYTES_FROM, tuning.SLICES_FROM) else FLOAT64
    return FLOAT32 if features > tuning.NARROW_UP_TO_SLOW else FLOAT64


def choose_strategy(config: ScatterConfig, is_bytes: bool) -> str:
    """The name of the fastest strategy. `is_bytes` means unweighted 8-bit data with features in columns."""
    device, (n, d) = config.device, config.shape
    if config.dtype == FLOAT32 and 2 * n * d * d >= tuning.EXACT_SECONDS * device.flops:
        if device.int8_tensor_cores and is_bytes and d >= tuning.BYTES_FROM:
            return "bytes"
        if device.int8_tensor_cores and d >= tuning.SLICES_FROM:
            return "slices"
        if not device.fast_float64 and d > tuning.NARROW_UP_TO_SLOW:
            return "split32"
    if d <= min(tuning.NARROW_UP_TO, Narrow.WIDEST):
        return "narrow"
    return "split" if d <= tuning.SPLIT_UP_TO else "plain"


def create_strategy(config: ScatterConfig, is_bytes: bool = False) -> ScatterStrategy:
    name = choose_strategy(config, is_bytes)
    strategy, dtype = STRATEGIES[name if is_verified(config.device, name) else "plain"]
    return strategy(config._replace(dtype=dtype))


def is_verified(device: CudaDevice, name: str) -> bool:
    """Checks a strategy on its first use, and warns once if it fails."""
    if name != "plain" and name not in device.verified:
        try:
            error_text = None if _matches_numpy(device, name) else "its result differs"
        except MemoryError:
            raise
        except Exception as error:  # CuPy's compiler and cuBLAS errors share no narrower base
            error_text = f"{type(error).__name__}: {error}"
        if error_text:
            warnings.warn(
                f"The {name} strategy failed its check on GPU {device.index} ({error_text}), so the slower plain "
                "strategy is used. Results are unaffected; please report this with the output of `gpupca doctor`.",
                stacklevel=2,
            )
        device.verified[name] = error_text is None
    return device.verified.get(name, True)


def _matches_numpy(device: CudaDevice, name: str) -> bool:
    """On a ragged block of several runs and tiles."""
    (strategy_class, dtype), xp = STRATEGIES[name], device.xp
    values = (
        np.random.default_rng(0).uniform(0, 120, (601, 67)).astype(np.uint8 if name == "bytes" else FLOAT32)
    )
    shift = values[0].astype(FLOAT64)
    strategy = strategy_class(ScatterConfig(device, values.shape, dtype, 1 << 17))
    strategy.add_block(CentredBlock(xp.asarray(values), xp.asarray(shift)))
    sums, centred = strategy.compute_sums(), values - shift
    expected = np.vstack([centred.T @ centred, centred.sum(axis=0)])
    sizes = np.sqrt(np.append(expected.diagonal(), len(values)))
    bound = (1e-5 if dtype == FLOAT32 else 1e-12) * sizes[:, None] * sizes[:-1]
    return bool(np.all(np.abs(np.vstack([sums.products.get(), sums.sums.get()]) - expected) <= bound))
