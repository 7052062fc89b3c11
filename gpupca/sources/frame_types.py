"""Recognizing a data frame, without importing a library that it does not come from."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from gpupca.sources.frame import Frame


def is_frame(data: Any) -> bool:
    libraries = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    is_arrow = not libraries.isdisjoint(("polars", "pyarrow")) and isinstance(data, Sized)
    return hasattr(type(data), "iloc") or (is_arrow and hasattr(data, "slice") and hasattr(data, "__array__"))


def wrap_frame(data: Any) -> Frame | None:
    """A frame or series of pandas, Polars or pyarrow behind one interface, or None for other data."""
    if not is_frame(data):
        return None
    if hasattr(data, "iloc"):
        from gpupca.sources.pandas_frame import PandasFrame

        return PandasFrame(data)
    if hasattr(data, "to_arrow"):
        from gpupca.sources.polars_frame import PolarsFrame

        return PolarsFrame(data)
    from gpupca.sources.arrow_frame import ArrowFrame

    return ArrowFrame(data)
