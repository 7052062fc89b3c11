"""Time gpupca beside its peers, and verify every result. README.md has the method."""

import argparse
import contextlib
import fnmatch
import os
import platform
import re
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

import gpupca
from bench import report
from bench.cases import ROOT
from bench.datasets import Loaded, load_file
from bench.results import find_failure, load_results, save_results
from bench.runner import Settings, run_workloads
from bench.workloads import CPU_SUITES, GPU_SUITES, Workload, list_cpu_workloads, list_gpu_workloads

_PACKAGES = (
    "numpy scipy scikit-learn scikit-learn-intelex faiss-cpu torch pandas pyarrow scanpy eofs dask dask-ml"
)
_GPU_PACKAGES = "numpy scipy scikit-learn torch pyarrow cupy-cuda12x cupy-cuda13x cuml-cu12 cuml-cu13"


def _read_output(*command: object) -> str:
    """Return the first line that `command` prints, or "" if it fails."""
    try:
        output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
    return output.partition("\n")[0]


def _describe_machine(checkout: Path, gpu_name: str) -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[1]
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    gigabytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    parts = [gpu_name, processor, f"{core_count} cores", f"{gigabytes:.0f} GB", platform.system()]
    commit = _read_output("git", "-C", checkout, "describe", "--always", "--dirty")
    parts += [f"gpupca {commit or gpupca.__version__}", f"Python {platform.python_version()}"]
    for package in (_GPU_PACKAGES if gpu_name else _PACKAGES).split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    parts += sorted(
        {f"{p['internal_api']} ({p.get('architecture')}, {p['num_threads']} threads)" for p in pools}
    )
    return ", ".join(filter(None, parts)) + "."


def _create_parser(use_gpu: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench" + ".gpu" * use_gpu, description=__doc__)
    add = parser.add_argument
    suites, default = (GPU_SUITES, "all") if use_gpu else (CPU_SUITES, "large everyday")
    add("names", nargs="*", help=f"suites ({', '.join(suites)}), rows or patterns; default: {default}")
    add("--list", action="store_true", help="print the selected rows and exit")
    add("--quick", action="store_true", help="use small data and few rounds")
    add("--max-values", type=float, help="shrink synthetic data to about this many values")
    add("--only-gpupca", action="store_true", help="time gpupca alone, against the peers' saved results")
    add("--all-peers", action="store_true", help="also run the settings that are unsuited to a shape")
    add("--checkout", type=Path, help="time only the gpupca in this directory, as a further column")
    add("--seconds", type=float, default=270 if use_gpu else float("inf"), help="limit of the whole run")
    add("--timeout", type=float, default=75 if use_gpu else 300, help="limit of one measurement, in seconds")
    add("--out", type=Path, default=ROOT / "bench/out", help="directory of the results")
    add("--cache", type=Path, default=ROOT / "bench/out/cache", help="directory of data and references")
    add("--prepare", action="store_true", help="fill the cache and time nothing")
    if not use_gpu:
        add("--seed", type=int, default=0, help="of the random suite")
        add("--file", type=Path, help="run on this file, which must fit in memory")
        add("-k", type=int, help="number of components for --file; default: all")
    return parser


def _select_workloads(arguments: argparse.Namespace, use_gpu: bool) -> list[Workload]:
    if path := getattr(arguments, "file", None):
        dataset = Loaded(load_file, (path.resolve(), path.stat().st_mtime_ns))
        return [Workload(path.name, dataset, arguments.k, suite="own-file")]
    workloads = list_gpu_workloads() if use_gpu else list_cpu_workloads(arguments.seed)
    patterns = arguments.names or (["*"] if use_gpu else ["large", "everyday"])

    def matches(workload: Workload, pattern: str) -> bool:
        return workload.suite == pattern or fnmatch.fnmatchcase(workload.name, pattern)

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in workloads):
            raise ValueError(f"{pattern!r} matches no suite or row; --list '*' prints them.")
    max_values = arguments.max_values or ((1e8 if use_gpu else 2e6) if arguments.quick else None)
    selected = [workload for workload in workloads if any(matches(workload, pattern) for pattern in patterns)]
    return [workload.shrink(max_values) for workload in selected] if max_values else selected


def main(argv: list[str] | None = None, *, use_gpu: bool = False) -> int:
    """Return 1 if gpupca failed or was inaccurate in a selected row. A slow result is no failure."""
    start_time, parser = time.time(), _create_parser(use_gpu)
    arguments = parser.parse_args(argv)
    try:
        workloads = _select_workloads(arguments, use_gpu)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if arguments.list:
        print(*(f"{workload.suite}: {workload.name}" for workload in workloads), sep="\n")
        return 0
    if arguments.checkout and not (arguments.checkout / "gpupca").is_dir():
        parser.error(f"--checkout {arguments.checkout} has no gpupca directory.")
    gpu_name = _read_output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader") if use_gpu else ""
    if use_gpu and not gpu_name:
        parser.error("nvidia-smi found no GPU; `gpupca doctor` checks the installation.")
    is_shrunk = arguments.quick or arguments.max_values
    stem = ("gpu" if use_gpu else "cpu") + ("-quick" if is_shrunk else "")
    settings = Settings(
        results_path=arguments.out.resolve() / f"{stem}.json",
        cache_directory=arguments.cache.resolve(),
        run_id=f"{start_time:.3f}",
        deadline=start_time + arguments.seconds,
        timeout=arguments.timeout,
        stage_seconds=0.05 if is_shrunk else 0.1 if use_gpu else 0.3,
        gpupca_only=arguments.only_gpupca,
        all_peers=arguments.all_peers,
        checkout=arguments.checkout and arguments.checkout.resolve(),
        prepare_only=arguments.prepare,
    )
    for directory in (arguments.out, arguments.cache):
        directory.mkdir(parents=True, exist_ok=True)
    results = load_results(settings.results_path)
    results["runs"][settings.run_id] = _describe_machine(settings.checkout or ROOT, gpu_name)
    save_results(settings.results_path, results)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker is stopped too
    try:
        unfinished = run_workloads(workloads, settings)
    except KeyboardInterrupt:
        return 130  # the finished rows are in the JSON file
    results = load_results(settings.results_path)
    page = f"{report.format_report(results, results['rows'])}\n\n{report.format_details(results)}\n"
    settings.results_path.with_suffix(".md").write_text(page, encoding="utf-8")
    report.draw_chart(results, settings.results_path.with_suffix(".png"))
    names = [workload.name for workload in workloads if workload not in unfinished]
    print(f"\n{report.format_report(results, names)}\n")
    if unfinished:
        print("Not finished:", *(workload.name for workload in unfinished))
    print(f"Finished in {time.time() - start_time:.0f} s; see {settings.results_path.with_suffix('.md')}")
    return int(not names or any(find_failure(results["rows"][name]) for name in names))
