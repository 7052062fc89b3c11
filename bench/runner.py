"""Runs workloads under pytest-benchmark in a worker process, which is replaced if it hangs or crashes.

Each implementation has up to three stages. "first" is one call, which is verified. "warm" follows at once.
"final" comes after all other implementations, for those that decide a ratio. The best round counts.
"""

import contextlib
import faulthandler
import gc
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from bench import probes
from bench.cases import ROOT, Case
from bench.implementations import Implementation, list_implementations
from bench.inputs import Inputs
from bench.report import format_progress
from bench.results import Record, get_seconds, load_results, rank_peers, save_results
from bench.workloads import Workload

_PYTEST_OPTIONS = (
    f"-c {os.devnull} --noconftest --disable-plugin-autoload -p pytest_benchmark.plugin -p no:cacheprovider "
    "-p no:faulthandler -p no:warnings -s -qq --no-header --no-summary --assert=plain --benchmark-quiet "
    "--benchmark-timer=bench.probes.read_clock -o console_output_style=classic"
)
_MAX_ROUNDS = 200
_SPIN_SECONDS = 0.1  # for which the previous library's idle threads may busy-wait


@dataclass(frozen=True)
class Settings:
    results_path: Path
    cache_directory: Path
    run_id: str
    deadline: float = float("inf")  # as `time.time()`
    timeout: float = 120  # seconds, for one stage of one implementation
    stage_seconds: float = 0.3  # that the rounds of the final stage fill
    gpupca_only: bool = False
    all_peers: bool = False
    checkout: Path | None = None  # whose gpupca is timed in place of this one
    prepare_only: bool = False


class _RowPlugin:
    """The pytest plugin that measures one workload."""

    def __init__(self, inputs: Inputs, settings: Settings, results: Record) -> None:
        self.inputs, self.settings, self.results = inputs, settings, results
        self.row = results["rows"][inputs.workload.name]
        self.implementations = list_implementations(inputs)
        if settings.checkout:
            self.implementations = [replace(self.implementations[0], name="other checkout", role="checkout")]
        elif settings.gpupca_only:
            del self.implementations[1:]
        self.cases: dict[str, Case] = {}
        self.on_gpu = inputs.workload.device in ("cuda", "auto")

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        stages = [(each, stage) for each in self.implementations for stage in ("first", "warm")]
        stages += [(each, "final") for each in self.implementations]
        metafunc.parametrize(("plugin", "implementation", "stage"), [(self, *stage) for stage in stages])

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> Record:
        return {}  # the default takes a second, and the results already describe the machine

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        return "", "", ""

    def run_stage(self, benchmark: Any, implementation: Implementation, stage: str) -> None:
        measurements = self.row["measurements"]
        if stage == "first":
            measurements[implementation.name] = {"role": implementation.role, "run": self.settings.run_id}
            if reason := self._find_skip_reason(implementation):
                measurements[implementation.name]["skipped"] = reason
        measurement = measurements[implementation.name]
        if "skipped" in measurement or "failure" in measurement:
            return
        if not (round_count := 1 if stage == "first" else self._count_rounds(measurement, stage)):
            return
        # This stays in the file if the process ends here.
        measurement["failure"] = "timed out or crashed"
        save_results(self.settings.results_path, self.results)
        _start_watchdog(self.settings, self.inputs.workload)
        try:
            self._measure(benchmark, implementation, stage, round_count)
            del measurement["failure"]
        except Exception as error:
            measurement["failure"] = _describe_error(error)
            if implementation.role == "gpupca":
                traceback.print_exc()
            if self.on_gpu and not _is_device_usable(self.inputs.xp):
                save_results(self.settings.results_path, self.results)
                os._exit(1)

    def _find_skip_reason(self, implementation: Implementation) -> str | None:
        if not importlib.util.find_spec(implementation.module):
            return "not installed"
        if not self.settings.all_peers and not implementation.is_viable(self.inputs):
            return "unsuited to the shape"
        if implementation.fallback_for:
            cheaper, peers = self.row["measurements"][implementation.fallback_for], rank_peers(self.row)
            is_inaccurate = get_seconds(cheaper) and cheaper["error"] > self.row["peer_tolerance"]
            if not is_inaccurate or (peers and cheaper["seconds"] > peers[0][1]["seconds"]):
                return "not needed"
        return None

    def _count_rounds(self, measurement: Record, stage: str) -> int:
        """Return 0 where further rounds cannot change a ratio, or would take too long."""
        seconds, workload = measurement["seconds"], self.inputs.workload
        if workload.task in ("accuracy", "profile", "pytest") or (self.on_gpu and workload.is_command):
            return 0
        if self.inputs.fake_device:  # `seconds` excludes the double, which takes far longer
            return 2 if stage == "warm" else 0
        peers = [peer for _, peer in rank_peers(self.row)]
        is_decisive = measurement["role"] in ("gpupca", "checkout", "floor") or any(
            peer is measurement and seconds < 2 * peers[0]["seconds"] for peer in peers
        )
        round_count = min(_MAX_ROUNDS, int(self.settings.stage_seconds / seconds))
        if stage == "warm":  # a first call may include lazy initialisation and kernel compilation
            is_needed = self.on_gpu or seconds < 0.4 or (is_decisive and seconds < 15)
            return max(1, round_count // 4) if is_needed else 0
        is_needed = is_decisive and seconds < (0.5 if self.on_gpu else 3)
        return max(2 if seconds < 1 else 1, round_count) if is_needed else 0

    def _measure(self, benchmark: Any, implementation: Implementation, stage: str, round_count: int) -> None:
        inputs, measurement = self.inputs, self.row["measurements"][implementation.name]
        if stage == "first":
            importlib.import_module(implementation.module)  # before the timer starts
            self.cases[implementation.name] = implementation.prepare(inputs)
        case, outputs = self.cases[implementation.name], []

        def prepare_round() -> None:
            outputs.clear()
            if inputs.fake_device:
                inputs.fake_device.reset_counters()

        def run_round() -> None:
            outputs.append(case.call())
            if self.on_gpu:
                inputs.xp.cuda.Device().synchronize()

        if self.on_gpu:
            read_peak = probes.track_device_memory(inputs.xp) if stage == "first" else None
            inputs.xp.cuda.Device().synchronize()
        else:
            time.sleep(min(_SPIN_SECONDS, self.settings.stage_seconds / 3) * (stage == "final"))
            read_peak = None if inputs.fake_device else probes.track_host_memory()
        benchmark.pedantic(run_round, setup=prepare_round, rounds=round_count)
        measurement["seconds"] = min(benchmark.stats.stats.min, measurement.get("seconds", float("inf")))
        measurement["rounds"] = round_count + measurement.get("rounds", 0)
        if read_peak and not inputs.workload.is_command and not inputs.workload.worker_count:
            measurement["memory"] = min(read_peak(), measurement.get("memory", float("inf")))
        if inputs.fake_device:
            measurement["counters"] = dict(inputs.fake_device.count)
        if stage == "first":
            measurement.update(case.verify(outputs[0]))
            if implementation.role in ("gpupca", "checkout") and inputs.workload.task != "accuracy":
                _check_contract(measurement.get("error", 0), inputs)


def test_stage(benchmark: Any, plugin: _RowPlugin, implementation: Implementation, stage: str) -> None:
    plugin.run_stage(benchmark, implementation, stage)


def _check_contract(error: float, inputs: Inputs) -> None:
    is_narrow = error and (inputs.matrix.dtype.itemsize <= 2 or inputs.matrix.dtype == "float32")
    bound = 1e-5 if is_narrow else 1e-9
    if not error <= bound:
        raise ArithmeticError(f"variance error {error:.1e} exceeds the contract's {bound:.0e}")


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _is_device_usable(cupy: Any) -> bool:
    """An illegal memory access leaves CUDA unusable until the process ends."""
    try:
        cupy.cuda.Device().synchronize()
    except RuntimeError:
        return False
    return True


def _start_watchdog(settings: Settings, workload: Workload) -> None:
    """End the process with a traceback at the timeout, even inside a C call."""
    remaining = settings.deadline - time.time()
    # The parity tests come first, and must leave time for the benchmark.
    seconds = min(settings.timeout, remaining / 2 if workload.suite == "parity" else remaining)
    faulthandler.dump_traceback_later(max(0.01, seconds), exit=True)


def _measure_row(workload: Workload, settings: Settings) -> None:
    results = load_results(settings.results_path)
    row = results["rows"].setdefault(workload.name, {"work": "", "measurements": {}})
    row.update(suite=workload.suite, peer_tolerance=workload.peer_tolerance, failure="timed out or crashed")
    save_results(settings.results_path, results)
    _start_watchdog(settings, workload)
    try:
        with Inputs(workload, settings.cache_directory, settings.results_path.parent) as inputs:
            work = inputs.describe_work() if workload.dataset else ""
            keeps_peers = settings.gpupca_only or settings.checkout or settings.prepare_only
            if work != row["work"] or not keeps_peers:
                row.update(work=work, measurements={})
            if workload.dataset and workload.task != "accuracy":
                _ = inputs.expected, inputs.data
            del row["failure"]
            if not settings.prepare_only:
                options = [__file__, f"--rootdir={ROOT}", *_PYTEST_OPTIONS.split()]
                if status := pytest.main(options, [_RowPlugin(inputs, settings, results)]):
                    raise SystemExit(status)
    except Exception as error:
        row.update(failure=_describe_error(error), measurements={})
    save_results(settings.results_path, results)
    print(format_progress(workload.name, row), flush=True)


def run_worker(queue_path: str) -> None:
    """Measure the workloads in `queue_path`, removing each from the file before it starts."""
    settings, workloads = pickle.loads(Path(queue_path).read_bytes())
    while workloads and time.time() < settings.deadline:
        workload = workloads.pop(0)
        Path(queue_path).write_bytes(pickle.dumps((settings, workloads)))
        _measure_row(workload, settings)
        gc.collect()


def run_workloads(workloads: list[Workload], settings: Settings) -> list[Workload]:
    """Measure `workloads` into `settings.results_path`, and return those that the deadline left unfinished."""
    # gpupca is imported first, from the checkout under test, and this package from here.
    script = (
        "import sys; sys.path.insert(0, sys.argv[1]); import gpupca; sys.path[0] = sys.argv[2]; "
        "import bench.runner as runner; sys.path[0] = sys.argv[1]; runner.run_worker(sys.argv[3])"
    )
    # Whole processes are timed with cached bytecode, as an installed package has. pytest-benchmark turns itself
    # off in a process that it takes for an xdist worker.
    excluded = ("PYTHONDONTWRITEBYTECODE", "PYTEST_XDIST_WORKER")
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    if settings.checkout:
        environment["PYTHONPYCACHEPREFIX"] = str(settings.cache_directory / "bytecode")
    if any(workload.device == "cuda" for workload in workloads):
        environment["SCIPY_ARRAY_API"] = "1"  # for scikit-learn on torch tensors
    with TemporaryDirectory() as directory:
        queue_path = Path(directory, "queue")
        while workloads and time.time() < settings.deadline:
            queue_path.write_bytes(pickle.dumps((settings, workloads)))
            command = [sys.executable, "-Wignore", "-c", script, settings.checkout or ROOT, ROOT, queue_path]
            worker = subprocess.Popen(command, env=environment, process_group=0)
            try:
                worker.wait()
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.pid, signal.SIGKILL)  # and the processes that it started
            previous, workloads = workloads, pickle.loads(queue_path.read_bytes())[1]
            if len(workloads) == len(previous):
                break
            if worker.returncode and time.time() >= settings.deadline:
                return previous[-len(workloads) - 1 :]
    return workloads
