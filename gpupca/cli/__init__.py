"""The `gpupca` command. Nothing heavy is imported until a command needs it."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext

from gpupca.batch.signals import handle_stop_signals
from gpupca.cli.console import Console, replace_keywords
from gpupca.cli.parser import parse_arguments
from gpupca.errors import GpupcaError
from gpupca.util.watchdog import run_watchdog


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for a failure, 2 for wrong usage, or 128 plus a signal's number.

    Without `argv`, the arguments are `sys.argv`, and the command may configure the whole process.
    """
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    console, signal_numbers, has_watchdog = Console(args.json, args.quiet), list[int](), False

    def interrupt_job(number: int) -> None:
        """SIGTERM cleans up as SIGINT does. The watchdog handles further signals, so cleanup continues."""
        signal_numbers.append(number)
        if len(signal_numbers) == 1 or not has_watchdog:
            raise KeyboardInterrupt(number)

    try:
        with (
            handle_stop_signals(interrupt_job),
            run_watchdog() if argv is None else nullcontext(False) as has_watchdog,
        ):
            return _run_command(args, console, owns_process=argv is None)
    except (KeyboardInterrupt, Exception) as error:
        if isinstance(error, KeyboardInterrupt):
            signal_numbers += [*error.args[:1], signal.SIGINT]
        if signal_numbers:  # a library may have turned the interrupt into an error of its own
            hint = " Run the same command to resume." if args.checkpoint else ""
            console.print_error(f"Stopped; no partial output is left.{hint}")
            return 128 + signal_numbers[0]
        _report_error(error, console)
        return 1


def _run_command(args: Namespace, console: Console, *, owns_process: bool) -> int:
    if owns_process:
        from gpupca.cli.process_settings import configure_process

        configure_process(args.memory)
    module, function = args.handler
    status = getattr(importlib.import_module(f"{__name__}.{module}"), function)(args, console)
    sys.stdout.flush()
    return status or 0


def _report_error(error: BaseException, console: Console) -> None:
    match error:
        case BrokenPipeError():  # as with `| head`; Python would report it again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        case GpupcaError():
            console.print_error(replace_keywords(str(error)))
        case MemoryError():
            console.print_error(f"Out of memory ({error}); set --memory to what is free.")
        case OSError():
            console.print_error(f"{error}; check the path, its permissions and the free space.")
        case _:  # a defect, or a library's own exception; the console removes the secrets from it
            import traceback

            details = "".join(traceback.format_exception(error)) if os.environ.get("GPUPCA_TRACEBACK") else ""
            console.print_error(
                f"Unexpected {type(error).__name__}: {str(error)[:500]}\n"
                + (details or "Set GPUPCA_TRACEBACK=1 to see where it was raised.")
            )
