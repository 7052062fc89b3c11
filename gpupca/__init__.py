"""Fast, exact principal component analysis on NumPy and CuPy.

Names are imported on first use, so `import gpupca` loads neither NumPy, CuPy nor scikit-learn.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpupca import pp
    from gpupca.errors import GpupcaError
    from gpupca.estimator import PCA, IncrementalPCA, TruncatedSVD
    from gpupca.fitting import accumulate, fit, fit_transform, plan
    from gpupca.loading import load
    from gpupca.model import Model, Plan
    from gpupca.sources.files import open_files
    from gpupca.stats.statistics import Statistics
    from gpupca.steps import center, covariance, eigh

__version__ = "0.1.0"

__all__ = [
    "PCA",
    "GpupcaError",
    "IncrementalPCA",
    "Model",
    "Plan",
    "Statistics",
    "TruncatedSVD",
    "accumulate",
    "center",
    "covariance",
    "eigh",
    "fit",
    "fit_transform",
    "load",
    "open_files",
    "plan",
    "pp",
]

_MODULES = {
    "errors": ["GpupcaError"],
    "estimator": ["PCA", "IncrementalPCA", "TruncatedSVD"],
    "fitting": ["accumulate", "fit", "fit_transform", "plan"],
    "loading": ["load"],
    "model": ["Model", "Plan"],
    "sources.files": ["open_files"],
    "stats.statistics": ["Statistics"],
    "steps": ["center", "covariance", "eigh"],
}


def __getattr__(name: str) -> Any:
    if name in ("errors", "plot", "pp"):
        return importlib.import_module(f"gpupca.{name}")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"gpupca.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'gpupca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
