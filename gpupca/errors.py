"""The errors gpupca raises on purpose. Each message names the cause, its location and a fix."""


class GpupcaError(Exception):
    """Base class. The command line prints these without a traceback."""


class InputError(GpupcaError, ValueError):
    """The data, a file or an option cannot be used as given."""


class InputTypeError(InputError, TypeError):
    """The data holds objects that are not numbers."""


class BudgetError(GpupcaError, MemoryError):
    """The job cannot be done in the memory it may use."""


class DeviceError(GpupcaError, RuntimeError):
    """The requested device or cluster cannot be used."""


class SolverError(GpupcaError, RuntimeError):
    """A solver failed, so there is no result that meets the accuracy contract."""


class MissingExtraError(GpupcaError, ImportError):
    """An optional dependency is not installed."""
