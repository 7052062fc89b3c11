"""The writing phase's progress, kept in a checkpoint.

Finished output files stay in the checkpoint until all are done. Parquet and HDF5 cannot be appended to after a
kill, so the rows of the file in progress are also logged, and a resumed job writes them again from the log.
"""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca.batch.checkpoint import Checkpoint
from gpupca.batch.content import OutputContent
from gpupca.batch.destination import Destination
from gpupca.batch.fingerprint import compute_model_digest
from gpupca.batch.position import Position
from gpupca.batch.results import Result
from gpupca.batch.row_totals import RowTotals
from gpupca.batch.storage import wrap_write_errors
from gpupca.util.atomic import sync_file

_RECORD_NAME = "write"


class _Record(NamedTuple):
    position: Position
    totals: RowTotals
    file_sizes: list[int]  # of the finished outputs
    log_bytes: int  # the valid part of the log


class Journal:
    def __init__(self, checkpoint: Checkpoint, content: OutputContent, destination: Destination) -> None:
        options = content.options
        method = "whiten" if content.holds_scores and content.model.whiten_scores else options.method
        self.checkpoint, self._directory = checkpoint, checkpoint.directory / ".checkpoint.written"
        self._log_path, self._has_labels = self._directory / "rows", bool(content.source.label_names)
        self._key = checkpoint.compute_key(
            compute_model_digest(content.model),
            (method, options.vector_column, content.source.label_names),
            (destination.suffix, len(destination.files)),
            *filter(
                None, [options.dtype, options.trims_obs]
            ),  # absent by default, so that earlier keys stay valid
        )
        record = checkpoint.load_record(_RECORD_NAME, self._key, _parse_record)
        if record and self._matches_files(record):
            checkpoint.report_resumption(f"{record.position.total_rows:,} rows are written")
        else:
            record = _Record(Position(), RowTotals(), [], 0)
            self.discard()
        self.position, self.totals, self._file_sizes, self._log_bytes = record
        with wrap_write_errors(checkpoint.directory):
            self._directory.mkdir(exist_ok=True)
            self._log_path.touch()
            os.truncate(self._log_path, self._log_bytes)

    @property
    def finished_count(self) -> int:
        return len(self._file_sizes)

    def get_output_path(self, index: int) -> Path:
        return self._directory / f"output{index}"

    def replay_and_record(self, results: Iterator[Result], *, is_single_shard: bool) -> Iterator[Result]:
        """The logged results of the file in progress, and then `results`, each logged once it is written."""
        with self.checkpoint.wrap_read_errors(), self._log_path.open("rb") as log:
            while log.tell() < self._log_bytes:
                values = np.load(log, allow_pickle=False)
                labels = _decode_labels(np.load(log, allow_pickle=False)) if self._has_labels else None
                yield Result(values, labels, RowTotals())
        for result in results:
            yield result
            self.position, self.totals = result.position or self.position, self.totals.merge(result.totals)
            if not (result.ends_shard and is_single_shard):  # or else `finish_file` follows at once
                self._append_to_log(result)

    def finish_file(self) -> None:
        path = self.get_output_path(self.finished_count)
        self._file_sizes.append(path.stat().st_size)
        self._save_record(path, 0)
        os.truncate(self._log_path, 0)

    def link_output(self, index: int, path: Path) -> None:
        """The finished file stays in the checkpoint too, in case the job stops before its commit."""
        try:
            os.link(self.get_output_path(index), path)
        except OSError:  # another file system, or one without hard links
            shutil.copyfile(self.get_output_path(index), path)

    def discard(self) -> None:
        self.checkpoint.get_record_path(_RECORD_NAME).unlink(missing_ok=True)
        if self._directory.exists():
            shutil.rmtree(self._directory)

    def _matches_files(self, record: _Record) -> bool:
        paths = [*map(self.get_output_path, range(len(record.file_sizes))), self._log_path]
        *file_sizes, log_bytes = (path.stat().st_size if path.exists() else -1 for path in paths)
        return file_sizes == record.file_sizes and log_bytes >= record.log_bytes

    def _append_to_log(self, result: Result) -> None:
        with self._log_path.open("ab") as log:
            np.save(log, result.values)
            if self._has_labels:
                np.save(log, _encode_labels(result.labels))
        if result.ends_shard or (result.position and self.checkpoint.is_save_due()):
            self._save_record(self._log_path, self._log_path.stat().st_size)

    def _save_record(self, changed_path: Path, log_bytes: int) -> None:
        with wrap_write_errors(self.checkpoint.directory):
            sync_file(changed_path)
        self._log_bytes = log_bytes
        members = {
            "position": self.position,
            "sizes": np.array(self._file_sizes, np.int64),
            "logged": log_bytes,
        }
        self.checkpoint.save_record(
            _RECORD_NAME, self._key, members | {"totals": json.dumps(self.totals._asdict())}
        )


def _parse_record(members: dict[str, np.ndarray]) -> _Record:
    position = Position(*members["position"].tolist())
    totals = (
        RowTotals(**json.loads(str(members["totals"])))
        if "totals" in members
        else RowTotals(position.total_rows, math.nan)
    )
    return _Record(position, totals, members["sizes"].tolist(), int(members["logged"]))


def _encode_labels(labels: Any) -> np.ndarray:
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, labels.schema) as stream:
        stream.write_table(labels)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _decode_labels(encoded: np.ndarray) -> Any:
    import pyarrow as pa

    return pa.ipc.open_stream(pa.py_buffer(encoded)).read_all()
