"""`gpupca demo`: a real data set, and the geometry on data whose rotation and stretch are known."""

from __future__ import annotations

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from gpupca.cli.console import Console
from gpupca.cli.summary import Summary
from gpupca.errors import MissingExtraError
from gpupca.fitting import fit, fit_transform
from gpupca.sources.files import FileSource, open_files

_PIXEL_COUNT, _COMPONENT_COUNT = 64, 10
_DEGREES, _STRETCH, _MEAN, _POINT_COUNT = 30.0, (3.0, 0.5), (10.0, -4.0), 2000


def run_demo(args: Namespace, console: Console) -> None:
    model, scores = fit_transform(_open_digits(), _COMPONENT_COUNT, device=args.device)
    summary = Summary().add_model(model).add_plan(model.plan)

    angle = np.radians(_DEGREES)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    noise = np.random.default_rng(0).standard_normal((_POINT_COUNT, 2))
    white = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(_POINT_COUNT - 1)
    points = (white * _STRETCH) @ rotation.T + _MEAN
    recovered = fit(points, device=args.device)
    degrees = float(np.degrees(np.arctan2(recovered.rotation[1, 0], recovered.rotation[0, 0])))

    lines = [
        "Handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, 1998), as scikit-learn ships them",
        "",
        str(summary),
        "",
        f"Each image is now {scores.shape[1]} numbers rather than {model.n_features}.",
        "",
        f"White 2-D data D, stretched and rotated: X = R S D + mean, with {_POINT_COUNT:,} points",
        "",
        f"{'':<12} {'rotation':>18} {'stretch':>26}",
        _format_row("true", _DEGREES, np.array(_STRETCH)),
        _format_row("recovered", degrees, recovered.stretch),
    ]
    if args.plot:
        from gpupca.plot import save_geometry

        save_geometry(args.plot, recovered, points)
        lines += ["", f"Drew the geometry in {args.plot}."]
    geometry = {
        "true": {"degrees": _DEGREES, "stretch": _STRETCH},
        "recovered": {"degrees": degrees, "stretch": recovered.stretch.tolist()},
    }
    console.print_result(summary.fields | {"geometry": geometry}, "\n".join(lines))


def _format_row(name: str, degrees: float, stretch: np.ndarray) -> str:
    return f"{name:<12} {f'{degrees:.6f} degrees':>18} {f'{stretch[0]:.6f}, {stretch[1]:.6f}':>26}"


def _open_digits() -> FileSource:
    """scikit-learn's file, found without importing it. The last column is the digit."""
    package = find_spec("sklearn")
    if package is None or package.origin is None:
        raise MissingExtraError("The demo's data comes with scikit-learn; run pip install scikit-learn.")
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    return open_files(path, header=False, exclude=[str(_PIXEL_COUNT)])
