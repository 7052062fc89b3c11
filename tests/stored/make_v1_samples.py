"""Writes v1/pickles/ and v1/checkpoints/. It runs only under commit b2119d1, which defines version 1:

    git worktree add ../v1 b2119d1 && PYTHONPATH=../v1 python tests/stored/make_v1_samples.py

Existing samples are kept.
"""

import contextlib
import pickle
import shutil
import tempfile
from unittest import mock

import pandas as pd
from cases import CHECKPOINT_CASES, DATA, ESTIMATOR_CASES, FEATURE_NAMES, SAMPLES

import gpupca
from gpupca.batch.checkpoint import Checkpoint
from gpupca.cli import main


def write_pickle(name, value):
    path = SAMPLES / "pickles" / f"{name}.pickle"
    path.parent.mkdir(exist_ok=True)
    if not path.exists():
        path.write_bytes(pickle.dumps(value))


def write_estimator(name, case):
    estimator, start = gpupca.PCA(**case.parameters), 0
    for method, stop in case.calls:
        getattr(estimator, method)(**case.get_batch(start, stop))
        start = stop
    write_pickle(name, estimator)


def write_checkpoint(name, case):
    save = Checkpoint.save

    def save_then_interrupt(checkpoint, record, key, members):
        save(checkpoint, record, key, members)
        if record == case.record and (record == "fit" or members["position"].done == 20):
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        case.write_inputs(case.data)
        with mock.patch.object(Checkpoint, "save", save_then_interrupt):
            assert main(case.command.split()) == 130
        shutil.copytree("ck", SAMPLES / "checkpoints" / name, ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    frame = pd.DataFrame(DATA, columns=FEATURE_NAMES)
    write_pickle("model", gpupca.fit(frame, 2, scale=True))
    write_pickle("plan", gpupca.plan(frame, 2))
    write_pickle("statistics", gpupca.accumulate(frame[:20]))
    for name, case in ESTIMATOR_CASES.items():
        write_estimator(name, case)
    for name, case in CHECKPOINT_CASES.items():
        if not (SAMPLES / "checkpoints" / name).exists():
            write_checkpoint(name, case)
