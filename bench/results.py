"""The JSON file of results, and the ranking rule that the runner and the report share.

"rows" maps a workload's name to its "suite", "work", "peer_tolerance" and "measurements". The latter maps
an implementation's name to its "role" and "run", and to "seconds", "error" and "memory", or a "failure",
or why it was "skipped". "runs" maps a run's start time to its hardware and versions.
"""

import json
from pathlib import Path
from typing import Any

type Record = dict[str, Any]


def load_results(path: Path) -> Record:
    return json.loads(path.read_text()) if path.exists() else {"runs": {}, "rows": {}}


def save_results(path: Path, results: Record) -> None:
    path.with_suffix(".part").write_text(json.dumps(results, indent=1))
    path.with_suffix(".part").replace(path)


def get_seconds(measurement: Record | None) -> float | None:
    """Return the best time, or None if the implementation failed or did not run."""
    return None if not measurement or "failure" in measurement else measurement.get("seconds")


def find_by_role(row: Record, role: str) -> Record | None:
    return next(
        (measurement for measurement in row["measurements"].values() if measurement["role"] == role), None
    )


def rank_peers(row: Record) -> list[tuple[str, Record]]:
    """Return the peers within the row's tolerance, fastest first."""
    peers = [
        (name, measurement)
        for name, measurement in row["measurements"].items()
        if measurement["role"] == "peer"
        and get_seconds(measurement)
        and measurement["error"] <= row["peer_tolerance"]
    ]
    return sorted(peers, key=lambda peer: peer[1]["seconds"])


def divide_times(numerator: Record | None, denominator: Record | None) -> float | None:
    times = get_seconds(numerator), get_seconds(denominator)
    return times[0] / times[1] if all(times) else None


def compute_ratio(row: Record, name_prefix: str = "") -> float | None:
    """Return the time of the fastest accurate peer whose name has `name_prefix`, divided by gpupca's."""
    peer = next((peer for name, peer in rank_peers(row) if name.startswith(name_prefix)), None)
    return None if "failure" in row else divide_times(peer, find_by_role(row, "gpupca"))


def find_failure(row: Record) -> str | None:
    """Return why gpupca has no valid result in `row`, if so."""
    return row.get("failure") or (find_by_role(row, "gpupca") or {}).get("failure")
