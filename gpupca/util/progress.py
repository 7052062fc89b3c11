"""A progress bar on standard error that shows only on long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_DELAY_SECONDS = 1.0  # shorter work does not even import tqdm
_LOG_INTERVAL_SECONDS = 30.0  # between updates, where standard error is not a terminal


@contextmanager
def show_progress(label: str, rows: int | None, show: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each further number of rows done."""
    start, done, bar = time.monotonic(), 0, None

    def add_rows(row_count: int) -> None:
        nonlocal done, bar
        done += row_count
        if bar is not None:
            bar.update(row_count)
        elif show and time.monotonic() - start >= _DELAY_SECONDS:
            from tqdm import tqdm

            bar = tqdm(
                desc=label,
                total=rows,
                initial=done,
                unit=" rows",
                unit_scale=True,
                leave=False,
                mininterval=0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS,
            )
            stack.enter_context(bar)

    with ExitStack() as stack:
        yield add_rows
