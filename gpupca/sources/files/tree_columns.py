"""One-dimensional data in HDF5, netCDF or Zarr, read as pyarrow arrays: labels, names and masks."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.sources.conversion import get_packing


def is_array(node: Any) -> bool:
    return hasattr(node, "shape")


@dataclass(frozen=True)
class Column:
    """A plain, categorical or nullable column, in any of the layouts that anndata has used."""

    path: str
    field: str | None = None  # of a record array, which is how anndata stored tables before 0.7
    axis: int = 0  # the sample axis along which it runs

    def open_reader(self, root: Any, sample_shape: tuple[int, ...] | None = None) -> Callable[[slice], Any]:
        """A function that reads a range of samples. With a `sample_shape`, values repeat along the other axes."""
        read = self._open_values(root)
        if sample_shape is None:
            return read
        from gpupca.sources.files.arrow import from_numpy

        values = read(slice(None))
        return lambda span: values.take(
            from_numpy(np.unravel_index(np.arange(span.start, span.stop), sample_shape)[self.axis])
        )

    def read_all(self, root: Any) -> Any:
        return self._open_values(root)(slice(None))

    def read_strings(self, root: Any) -> list[str]:
        return list(map(str, self.read_all(root).to_pylist()))

    def _open_values(self, root: Any) -> Callable[[slice], Any]:
        import pyarrow as pa

        from gpupca.sources.files.arrow import from_numpy

        node = root[self.path]
        if not is_array(node) and "mask" in node:
            return lambda span: from_numpy(node["values"][span], ~node["mask"][span])
        stored = node if is_array(node) else node["codes"]

        def read_stored(span: slice) -> np.ndarray:
            return stored[span][self.field] if self.field else stored[span]

        categories_path = self._find_categories(root, node)
        if categories_path is None:
            packing = (
                get_packing(node) if "scale_factor" in node.attrs or "add_offset" in node.attrs else None
            )
            if packing:
                return lambda span: from_numpy(packing.unpack_block(read_stored(span)[:, None])[:, 0])
            return lambda span: from_numpy(read_stored(span))
        categories = Column(categories_path).read_all(root)
        ordered = bool(node.attrs.get("ordered", root[categories_path].attrs.get("ordered", False)))

        def read_categorical(span: slice) -> Any:
            codes = read_stored(span).astype(np.int32)
            return pa.DictionaryArray.from_arrays(from_numpy(codes, codes >= 0), categories, ordered=ordered)

        return read_categorical

    def _find_categories(self, root: Any, node: Any) -> str | None:
        if not is_array(node):
            return f"{self.path}/categories"
        if self.field:
            path = f"uns/{self.field}_categories"
            return path if node.dtype[self.field].kind == "i" and path in root else None
        reference = node.attrs.get("categories")  # anndata 0.7: a relative path in Zarr, a reference in HDF5
        if isinstance(reference, str):
            path = posixpath.join(posixpath.dirname(self.path), reference)
            return path if path in root else None
        return root[reference].name if type(reference).__name__ == "Reference" else None
