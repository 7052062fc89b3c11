"""`cupyx.scipy.sparse`. It has no products: cuSPARSE's use atomics, so reruns would differ."""

import numpy as np
import scipy.sparse

from tests.cupy_double.array import allocate, ndarray, upload
from tests.cupy_double.fake_device import Machine


class spmatrix:
    ndim = 2
    _parts = ("data", "indices", "indptr")

    def __init__(self, arg1, shape=None):
        if scipy.sparse.issparse(arg1):
            self._adopt(arg1.asformat(self.format), lambda part: upload(part.copy()))
        else:
            if not all(isinstance(part, ndarray) and part.ndim == 1 for part in arg1):
                raise ValueError("data, indices, and indptr must be 1-D cupy arrays")
            (self.data, self.indices, self.indptr), self.shape = arg1, tuple(shape)
            assert int(self.indptr[0]) == 0
        if self.dtype.char not in "?fd":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    def _adopt(self, matrix, place):
        self.shape = matrix.shape
        for name in self._parts:
            setattr(self, name, place(getattr(matrix, name)))
        return self

    def _scipy(self, read=None):
        """A copy for SciPy to work on. Nearly all of CuPy's sparse operations wait for the GPU."""
        parts = [getattr(self, name) for name in self._parts]
        Machine.current.run([part._memory for part in parts])
        Machine.current.stream.synchronize()
        data, *index = (read(part) if read else part._values.copy() for part in parts)
        arg = (data, tuple(index)) if self.format == "coo" else (data, *index)
        return getattr(scipy.sparse, f"{self.format}_matrix")(arg, shape=self.shape)

    @property
    def dtype(self):
        return self.data.dtype

    @property
    def nnz(self):
        return self.data.size

    size = nnz

    @property
    def has_canonical_format(self):
        return self._scipy().has_canonical_format

    @property
    def T(self):
        return _on_device(self._scipy().T)

    def get(self):
        with self.data.device:  # the one method that also works from another gpu_model
            return self._scipy(ndarray.get)

    def copy(self):
        return _on_device(self._scipy())

    def astype(self, dtype):
        return _on_device(self._scipy().astype(dtype))

    def tocsr(self, copy=False):
        return self if self.format == "csr" and not copy else _on_device(self._scipy().tocsr())

    def tocsc(self, copy=False):
        return self if self.format == "csc" and not copy else _on_device(self._scipy().tocsc())

    def toarray(self):
        return allocate(self._scipy().toarray(order="C"))

    def sum_duplicates(self):
        matrix = self._scipy()
        matrix.sum_duplicates()
        self._adopt(matrix, allocate)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(part._values if isinstance(part, ndarray) else part for part in parts)
        return _on_device(self._scipy()[parts if len(parts) > 1 else parts[0]])

    def __sub__(self, other):
        return _on_device(self._scipy() - other._scipy())


class csr_matrix(spmatrix):
    format = "csr"


class csc_matrix(spmatrix):
    format = "csc"


class coo_matrix(spmatrix):
    format = "coo"
    _parts = ("data", "row", "col")


def _on_device(matrix):
    kind = {"csr": csr_matrix, "csc": csc_matrix, "coo": coo_matrix}[matrix.format]
    return object.__new__(kind)._adopt(matrix, lambda part: allocate(np.array(part)))


def issparse(x):
    return isinstance(x, spmatrix)
