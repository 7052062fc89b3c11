"""`gpupca doctor`: devices, versions, what is missing, and a quick check of each device against an SVD."""

from __future__ import annotations

import platform
from importlib import metadata
from typing import Any

import numpy as np

from gpupca import __version__
from gpupca.backends.cuda.inventory import collect_inventory
from gpupca.backends.threads import get_thread_count
from gpupca.fitting import fit_transform
from gpupca.util.extras import format_install_hint
from gpupca.util.limits import get_total_memory
from gpupca.util.sizes import format_bytes

_LIBRARIES = ("numpy", "scipy", "scikit-learn", "pyarrow")
_EXTRAS = {
    "files": ("anndata", "aiohttp", "fsspec", "h5py", "hdf5plugin", "python-calamine", "zarr"),
    "report": ("jinja2", "matplotlib"),
    "dask": ("dask", "distributed"),
}
_COMPONENT_COUNT = 5


def diagnose_installation() -> dict[str, Any]:
    """A JSON-ready report. "ok" is False if a check failed. Lacking a GPU or an extra is not a failure."""
    cuda = collect_inventory()
    working = [device for device in cuda["devices"] if not device["problem"]]
    checks = _run_checks(["cpu", *(device["device"] for device in working)])
    strategies_agree = all(all(device["routes"].values()) for device in working)
    return {
        "ok": all(check["ok"] for check in checks) and strategies_agree and working == cuda["devices"],
        "versions": {"gpupca": __version__, "python": platform.python_version()}
        | {name: _get_version(name) for name in _LIBRARIES},
        "cpu": {"threads": get_thread_count(), "total_bytes": get_total_memory()},
        "cuda": cuda,
        "missing": {
            extra: absent
            for extra, names in _EXTRAS.items()
            if (absent := [name for name in names if not _get_version(name)])
        },
        "checks": checks,
    }


def _get_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _run_checks(devices: list[str]) -> list[dict[str, Any]]:
    rng, checks = np.random.default_rng(0), []
    for shape, dtype, bound in (((5000, 12), "float64", 1e-9), ((1500, 200), "float32", 1e-5)):
        data = (rng.standard_normal(shape) / np.arange(1, shape[1] + 1) + 100).astype(dtype)
        centred = data - data.mean(axis=0, dtype=np.float64)
        left, singular, _ = np.linalg.svd(centred, full_matrices=False)
        score_magnitudes = np.abs(left * singular)[:, :_COMPONENT_COUNT]
        variances = singular[:_COMPONENT_COUNT] ** 2 / (len(data) - 1)
        for device in devices:
            check: dict[str, Any] = {"device": device, "data": f"{shape[0]} x {shape[1]} {dtype}"}
            try:
                model, scores = fit_transform(data, _COMPONENT_COUNT, device=device)
            except Exception as failure:  # any failure belongs in the report
                checks.append(check | {"ok": False, "problem": f"{type(failure).__name__}: {failure}"})
                continue
            error = float(np.abs(model.explained_variance / variances - 1).max())
            ok = error <= bound and np.allclose(np.abs(scores), score_magnitudes, rtol=0, atol=100 * bound)
            checks.append(check | {"ok": bool(ok), "problem": None, "variance_error": error})
    return checks


def format_diagnosis(report: dict[str, Any]) -> str:
    """The report of `diagnose_installation`, as text."""
    cpu, cuda = report["cpu"], report["cuda"]
    lines = [
        ", ".join(f"{name} {version or 'missing'}" for name, version in report["versions"].items()),
        f"CPU: {cpu['threads']} thread(s), {format_bytes(cpu['total_bytes'])}",
        f"GPU: none. {cuda['problem']}"
        if cuda["problem"]
        else f"CuPy {cuda['cupy']}, CUDA runtime {cuda['runtime']}, driver for CUDA {cuda['driver']}",
        *map(_format_device, cuda["devices"]),
    ]
    for extra, absent in report["missing"].items():
        lines.append(f"Optional, not installed: {', '.join(absent)}; {format_install_hint(extra, absent)}.")
    for check in report["checks"]:
        outcome = check["problem"] or f"variances within {check['variance_error']:.0e} of an SVD"
        lines.append(f"{'ok' if check['ok'] else 'FAILED'}: {check['data']} on {check['device']}: {outcome}")
    return "\n".join([*lines, "All checks passed." if report["ok"] else "A check FAILED; see above."])


def _format_device(device: dict[str, Any]) -> str:
    head = f"{device['device']}: {device['name']}, compute capability {device['capability']}"
    if device["problem"]:
        return f"{head}. FAILED: {device['problem']}"
    memory = f"{format_bytes(device['free_bytes'])} of {format_bytes(device['total_bytes'])} free"
    strategies = ", ".join(
        f"{name} {'ok' if passed else 'FAILED'}" for name, passed in device["routes"].items()
    )
    return f"{head}, {memory}, {'fast' if device['fast_float64'] else 'slow'} float64; kernel strategies: {strategies}"
