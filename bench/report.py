"""The results as Markdown tables and as a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from bench import results as ranking
from bench.results import Record, compute_ratio, divide_times, find_by_role, find_failure
from bench.workloads import CPU_SUITES, GPU_SUITES


def _format_quantity(value: float | None, units: dict[str, float]) -> str:
    if value is None:
        return ""
    value = float(f"{value:.3g}")
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    return f"{value / units[unit]:.4g} {unit}"


def format_seconds(seconds: float | None) -> str:
    return _format_quantity(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def format_bytes(byte_count: float | None) -> str:
    return _format_quantity(byte_count, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def _format_number(value: float | None, specification: str = ".2f") -> str:
    return "" if value is None else format(value, specification)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table without the columns that are empty in every row."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in rows]
    columns = [index for index in range(len(header)) if any(row[index] for row in cells)]
    lines = [header, ["---"] * len(header), *cells]
    return "\n".join("| " + " | ".join(line[index] for index in columns) + " |" for line in lines)


def _format_measurement(measurement: Record) -> list[str]:
    duration = "failed" if "failure" in measurement else format_seconds(measurement.get("seconds"))
    error = _format_number(measurement.get("error"), ".0e")
    return [duration, error, format_bytes(measurement.get("memory"))]


def _format_row(name: str, row: Record) -> dict[str, str]:
    own = find_by_role(row, "gpupca") or {}
    peer_name, peer = next(iter(ranking.rank_peers(row)), ("", {}))
    counters = own.get("counters")
    cells = {"Row": name, "Work": row["work"]}
    cells |= zip(("gpupca", "Error", "Memory"), _format_measurement(own), strict=True)
    cells["Fastest peer"] = peer_name + " (earlier run)" * bool(peer and own and peer["run"] != own["run"])
    cells |= zip(("Peer time", "Peer error", "Peer memory"), _format_measurement(peer), strict=True)
    cells["Ratio"] = _format_number(compute_ratio(row))
    if row["suite"] in ("large", "everyday", "random", "own-file"):
        cells["Ratio to scikit-learn"] = _format_number(compute_ratio(row, "scikit-learn"))
    cells["Floor"] = _format_number(divide_times(own, find_by_role(row, "floor")))
    cells["Other checkout / gpupca"] = _format_number(divide_times(find_by_role(row, "checkout"), own))
    if counters is not None:
        cells |= {"Waits": str(counters.get("waits", 0)), "GPU eigh calls": str(counters.get("eigh", 0))}
        cells |= {key.title(): format_bytes(counters.get(key, 0)) for key in ("uploaded", "downloaded")}
    return cells | {"Note": f"FAILED: {failure}" if (failure := find_failure(row)) else own.get("note", "")}


def format_progress(name: str, row: Record) -> str:
    return "; ".join(f"{key}: {cell}" for key, cell in _format_row(name, row).items() if cell)


def _format_speed_suite(rows: dict[str, Record]) -> list[str]:
    table = [_format_row(name, row) for name, row in rows.items()]
    header = list(max(table, key=len))
    sections = [format_table(header, ([cells.get(key, "") for key in header] for cells in table))]
    for name_prefix in ("", "scikit-learn", "cuML"):
        label = name_prefix or "the fastest peer"
        if ratios := [ratio for row in rows.values() if (ratio := compute_ratio(row, name_prefix))]:
            mean, loss_count = geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
            sections.append(
                f"Against {label}, the geometric mean over {len(ratios)} of {len(rows)} rows is **{mean:.2f}**. "
                f"The lowest ratio is {min(ratios):.2f}. Rows below 1: {loss_count}."
            )
    absent = {
        f"{name} (failed)" if "failure" in each else f"{name.split()[0]} (not installed)"
        for row in rows.values()
        for name, each in row["measurements"].items()
        if each["role"] == "peer" and ("failure" in each or each.get("skipped") == "not installed")
    }
    return sections + [f"Not ranked in some rows: {', '.join(sorted(absent))}."] * bool(absent)


def _format_accuracy_suite(rows: dict[str, Record]) -> list[str]:
    def format_cells(measurement: Record) -> list[str]:
        if not ranking.get_seconds(measurement):
            return ["raises " + measurement["failure"].partition(":")[0] if measurement else "", ""]
        note = f" ({measurement['note']})" if measurement["note"] else ""
        return [f"{measurement['error']:.1e}{note}", f"{measurement['degrees']:.2g}°"]

    names = list(dict.fromkeys(name for row in rows.values() for name in row["measurements"]))
    header = ["Input", "Shape", *(cell for name in names for cell in (f"{name}: error", "angle"))]
    lines = [[name, row["work"]] for name, row in rows.items()]
    for line, row in zip(lines, rows.values(), strict=True):
        line += [cell for name in names for cell in format_cells(row["measurements"].get(name, {}))]
    return [format_table(header, lines)]


def _format_profiles(rows: dict[str, Record]) -> list[str]:
    sections = []
    for name, row in rows.items():
        kernels = (find_by_role(row, "gpupca") or {}).get("kernels", [])
        total = format_seconds(sum(kernel[2] for kernel in kernels))
        sections.append(f"**{name}** ({row['work']}): {find_failure(row) or f'{total} on the GPU'}")
        lines = [[f"`{key[:70]}`", count, format_seconds(seconds)] for key, count, seconds in kernels[:10]]
        sections += [format_table(["Kernel", "Launches", "Time"], lines)] if lines else []
    return sections


def format_report(results: Record, names: Iterable[str]) -> str:
    """Return a section for each suite among the rows `names`, then their hardware and versions."""
    selected, sections = {name: results["rows"][name] for name in names}, []
    formatters = {"accuracy": _format_accuracy_suite, "profile": _format_profiles}
    for suite, (title, goal) in (CPU_SUITES | GPU_SUITES).items():
        if rows := {name: row for name, row in selected.items() if row["suite"] == suite}:
            sections += [f"## {title}", *formatters.get(suite, _format_speed_suite)(rows)]
            sections += [f"Goal: {goal}."] if goal else []
    machines = {
        results["runs"][each["run"]] for row in selected.values() for each in row["measurements"].values()
    }
    return "\n\n".join([*sections, "## Hardware and versions", *sorted(machines)])


def format_details(results: Record) -> str:
    """Return every implementation's time and error, or the reason that it has none."""
    lines = [
        [name, implementation, *_format_measurement(each), each.get("failure") or each.get("skipped", "")]
        for name, row in results["rows"].items()
        for implementation, each in row["measurements"].items()
        if each.get("skipped") != "not needed"
    ]
    header = ["Row", "Implementation", "Time", "Error", "Memory", "Note"]
    return f"## Every measurement\n\n{format_table(header, lines)}"


def draw_chart(results: Record, path: Path) -> None:
    """Draw bars from 1 on a logarithmic axis, so that a loss is as long as the same win."""
    ratios = {name: ratio for name, row in results["rows"].items() if (ratio := compute_ratio(row))}
    if not ratios:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{results['rows'][name]['suite']}: {name}  {ratio:.2f}" for name, ratio in ratios.items()]
    colors = ["#2a6fbb" if ratio >= 1 else "#c8442f" for ratio in ratios.values()]
    axes.barh(labels, [ratio - 1 for ratio in ratios.values()], left=1, color=colors)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="time of the fastest accurate peer / time of gpupca", ylim=(len(labels), -1))
    figure.savefig(path, dpi=120)
