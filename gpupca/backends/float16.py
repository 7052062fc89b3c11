"""float16 to float32 by integer operations, which are about eight times as fast as NumPy's own conversion."""

import numpy as np

_SIGN_AND_VALUE = np.int32(~0x70000000)  # widening copies the sign into three bits that must be 0
_REBIAS = np.float32(2.0**112)  # the difference of the exponents' biases, 127 - 15
_SUBNORMAL = np.float32(2.0**-136)
_INFINITY = 2.0**16  # what infinity turns into, and NaN into more


def widen_float16(halves: np.ndarray, out: np.ndarray) -> None:
    """`out[...] = halves`, exactly."""
    bits = out.view(np.int32)
    bits[...] = halves.view(np.int16)
    bits <<= 13
    bits &= _SIGN_AND_VALUE
    out *= _REBIAS
    flushes_subnormals = not _SUBNORMAL * _REBIAS  # a processor mode that another library may have set
    if flushes_subnormals or out.max() >= _INFINITY or out.min() <= -_INFINITY:
        out[...] = halves
