"""NumPy and CuPy behind one interface. Nothing above this layer asks which one it has."""

from gpupca.backends.base import Backend, Sums
from gpupca.backends.centring import AffineMap, Array, Blocks, Centring, is_sparse
from gpupca.backends.cpu import CPU
from gpupca.backends.select import get_array_backend, select_backend

__all__ = [
    "CPU",
    "AffineMap",
    "Array",
    "Backend",
    "Blocks",
    "Centring",
    "Sums",
    "get_array_backend",
    "is_sparse",
    "select_backend",
]
