"""The data and jobs behind the samples in v1/. Changing an existing case invalidates its sample."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

SAMPLES = Path(__file__).parent / "v1"
FEATURE_NAMES = ["a", "b", "c"]


def make_rows(row_count):
    return (np.arange(3.0 * row_count).reshape(-1, 3) ** 2 % 37) * [4, 2, 1]


def make_ill_conditioned(rows):
    """The last column is nearly the sum of the others, so a float64 scatter is not accurate enough."""
    return np.c_[rows[:, :2], rows[:, :2].sum(axis=1) + rows[:, 2] / 2**20]


def insert_missing_values(rows):
    return np.where(np.arange(rows.size).reshape(rows.shape) % 7 == 3, np.nan, rows)


DATA = make_rows(30)
LONG_DATA = make_rows(4200)


class EstimatorCase(NamedTuple):
    """An estimator is pickled after `calls`: pairs of a method and the row at which its batch stops."""

    data: np.ndarray
    calls: tuple[tuple[str, int], ...]
    parameters: dict = {}  # noqa: RUF012
    weighted: bool = False  # and with feature names

    @property
    def weights(self):
        return np.arange(len(self.data)) % 3 + 1 if self.weighted else None

    def get_batch(self, start, stop):
        """The keywords of `fit` and `partial_fit` for these rows."""
        rows = self.data[start:stop]
        if not self.weighted:
            return {"X": rows}
        return {"X": pd.DataFrame(rows, columns=FEATURE_NAMES), "sample_weight": self.weights[start:stop]}


# `partial_fit` buffers batches of these data until it has 4096 rows.
_BUFFERED = (("partial_fit", 8), ("partial_fit", 20))
_MERGED = (("partial_fit", 4100), ("partial_fit", 4110))
ESTIMATOR_CASES = {
    "fitted": EstimatorCase(DATA, (("fit", 20),)),
    "fitted-truncated": EstimatorCase(
        DATA, (("fit", 30),), {"n_components": 2, "scale": True, "whiten": True}
    ),
    "fitted-float32": EstimatorCase(DATA.astype(np.float32), (("fit", 30),), {"n_components": 2}, True),
    "fitted-then-partial-fit": EstimatorCase(DATA, (("fit", 10), ("partial_fit", 20))),
    "buffered": EstimatorCase(DATA, _BUFFERED, {"n_components": 2}),
    "buffered-missing": EstimatorCase(insert_missing_values(DATA), _BUFFERED, {"missing": "mean"}),
    "buffered-weighted": EstimatorCase(DATA, _BUFFERED, {"scale": True}, True),
    "merged-scatter": EstimatorCase(LONG_DATA, _MERGED, {"n_components": 2}),
    "merged-factor": EstimatorCase(make_ill_conditioned(LONG_DATA), _MERGED),
    "merged-missing": EstimatorCase(insert_missing_values(LONG_DATA), _MERGED, {"missing": "mean"}),
    "merged-weighted": EstimatorCase(LONG_DATA, _MERGED, {"center": False}, True),
}

# A checkpoint hashes the absolute paths of its inputs. This one is the same in every working directory.
INPUT_DIRECTORY = "/proc/self/cwd/in"
_MODIFIED_NS = 10**18
_NPY_WIDTH = 30_000  # a checkpoint hashes samples of a file this large, and none covers row 1


class CheckpointCase(NamedTuple):
    """A job over three shards of 10 rows, stopped once `record` is saved for the second shard."""

    arguments: str
    data: np.ndarray
    record: str
    suffix: str = "npy"

    @property
    def command(self):
        columns = f"--columns {','.join(map(str, range(self.data.shape[1])))}" if self.suffix == "npy" else ""
        return f"{self.arguments} {INPUT_DIRECTORY} {columns} --checkpoint ck --device cpu"

    def write_inputs(self, data):
        Path("in").mkdir(exist_ok=True)
        for index, rows in enumerate(np.split(data, 3)):
            path = Path(f"in/{index}.{self.suffix}")
            if self.suffix == "npy":
                np.save(path, np.pad(rows, ((0, 0), (0, _NPY_WIDTH - rows.shape[1]))))
            else:
                lines = (f"r{10 * index + row},{a},{b},{c}\n" for row, (a, b, c) in enumerate(rows))
                path.write_text("id,a,b,c\n" + "".join(lines))
            os.utime(path, ns=(_MODIFIED_NS, _MODIFIED_NS))


_FIT, _REDUCE = "fit -o model.npz", "reduce --model model.npz -k 2"
CHECKPOINT_CASES = {
    "measure": CheckpointCase(_FIT, DATA, "pass1"),
    "measure-csv": CheckpointCase(f"{_FIT} --scale", DATA, "pass1", "csv"),
    "observe": CheckpointCase(f"{_FIT} --missing mean", insert_missing_values(DATA), "pass1"),
    "measure-imputed": CheckpointCase(f"{_FIT} --missing mean", insert_missing_values(DATA), "pass2"),
    "summarise": CheckpointCase("accumulate -o statistics.npz", DATA, "pass1"),
    # The keys of later passes hash computed values. With so few features, no BLAS changes those.
    "rotated-totals": CheckpointCase(_FIT, DATA[:, :1] + DATA[:, 1:2] * [0, 2**-20], "pass2"),
    "measure-diagonal": CheckpointCase(f"{_FIT} -k 1 --solver krylov", DATA, "pass1"),
    "normal-product": CheckpointCase(f"{_FIT} -k 1 --solver krylov", DATA[:, :1], "pass2"),
    "fitted": CheckpointCase(f"{_REDUCE} -o scores.npy", DATA, "fit"),
    "write": CheckpointCase(f"{_REDUCE} -o scores.npy", DATA, "write"),
    "write-whitened-shards": CheckpointCase(f"{_REDUCE} --whiten -o scores/", DATA, "write"),
    "write-csv": CheckpointCase(f"{_REDUCE} -o scores.csv", DATA, "write", "csv"),
}
