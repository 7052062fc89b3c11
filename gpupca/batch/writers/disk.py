"""Early write-back of output files."""

import os
from typing import IO


def start_flush(file: IO[bytes]) -> None:
    """Start writing the file's cached pages to the disk without waiting, so that the final `fsync` is short."""
    if hasattr(os, "posix_fadvise"):
        file.flush()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
