"""Classic netCDF through SciPy, behind the part of h5py's interface that `TreeShard` uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.io import netcdf_file

from gpupca.errors import InputError
from gpupca.sources.conversion import NETCDF_DEFAULT_FILLS
from gpupca.sources.files.paths import File


class _Variable:
    """Maps the file only during a read, so that resident memory does not grow with the file."""

    chunks = None

    def __init__(self, path: str, name: str, variable: Any) -> None:
        self._path, self._name, self.shape, self.dtype = path, name, variable.shape, variable.data.dtype
        self.attrs = variable._attributes | {"_ARRAY_DIMENSIONS": variable.dimensions}
        self.fillvalue = NETCDF_DEFAULT_FILLS.get(self.dtype.str[1:])

    def __getitem__(self, selection: Any) -> np.ndarray:
        with netcdf_file(self._path) as dataset:
            return dataset.variables[self._name].data[selection].copy()


@contextmanager
def open_root(file: File) -> Iterator[dict[str, _Variable]]:
    path = file.fetch_local_path()
    with open(path, "rb") as handle:
        if handle.read(4) == b"CDF\x05":
            raise InputError(f"{file} is in netCDF's CDF-5 format; convert it with nccopy -k nc4.")
    with netcdf_file(path) as dataset:
        variables = {name: _Variable(path, name, variable) for name, variable in dataset.variables.items()}
    yield variables
