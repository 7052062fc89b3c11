"""Optional dependencies, imported on first use."""

import importlib
import sys
from types import ModuleType

from gpupca.errors import MissingExtraError

# The files extra omits these on this Python: h5py has no wheel for 3.15, and the others need h5py.
UNAVAILABLE_MODULES = ("anndata", "h5py", "hdf5plugin") if sys.version_info >= (3, 15) else ()


def format_install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in a gpupca checkout'


def format_install_hint(extra: str, packages: list[str]) -> str:
    """How to get the missing `packages` of `extra`."""
    if set(packages) <= set(UNAVAILABLE_MODULES):
        return (
            f"run pip install {' '.join(packages)}, or use Python 3.14 if h5py has no wheel for this version"
        )
    return f"run {format_install_command(extra)}"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra provides it. `purpose` reads like "Reading HDF5"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        hint = format_install_hint(extra, [module.partition(".")[0]])
        raise MissingExtraError(f"{purpose} needs {module}, which is not installed; {hint}.") from error
