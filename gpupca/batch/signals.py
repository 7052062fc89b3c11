"""Handlers for SIGINT and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gpupca.util.watchdog import STOP_SIGNALS


@contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Within the block, call `handler` with the signal's number. Has no effect outside the main thread."""
    with ExitStack() as restore:
        for number in _get_handled_signals():
            restore.callback(signal.signal, number, signal.getsignal(number))
            signal.signal(number, lambda number, frame: handler(number))
        yield


def ignore_stop_signals() -> None:
    """Until the enclosing `handle_stop_signals` ends. Unlike with `SIG_IGN`, the watchdog still sees them."""
    for number in _get_handled_signals():
        signal.signal(number, lambda number, frame: None)


def _get_handled_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    return [number for number in STOP_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
