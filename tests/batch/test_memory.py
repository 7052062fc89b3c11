"""Peak resident memory, mapped pages included, on input ten times the budget."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from tests.cli.helpers import run_subprocess
from tests.files.helpers import format_table, make_list_array, write_content, write_h5ad
from tests.reference import compute_reference, make_decaying

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

BUDGET = 24_000_000
BLOCK = make_decaying(2000, 64, np.float32).round(2)
PRINT_PEAK_MEMORY = (
    "import atexit; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr))"
)


def save_input(kind, copies):
    path = Path(f"{copies}.{kind}")
    if kind == "npy":
        np.save(path, np.tile(BLOCK, (copies, 1)))
    elif kind == "csv":
        text = format_table(BLOCK.astype(float).round(2), names=[])
        write_content(path, format_table(BLOCK[:0], names=range(64)) + text * copies)
    else:
        table = pa.table({"id": [f"row{i}" for i in range(len(BLOCK))], "v": make_list_array(BLOCK)})
        pq.write_table(
            pa.concat_tables([table] * copies), path, 50_000, use_dictionary=False, compression=None
        )
    return path


def measure_peak_memory(*command):
    result = run_subprocess(*command, f"--memory {BUDGET} --device cpu --json", prelude=PRINT_PEAK_MEMORY)
    assert result.returncode == 0, result.stderr
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", result.stderr)[1]), json.loads(result.stdout)


@pytest.fixture(autouse=True)
def _remove_files(tmp_path):
    yield
    for path in tmp_path.glob("*.*"):
        path.unlink()


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("npy", "out.npy --checkpoint ck"),
        ("parquet", "out.parquet"),
        pytest.param("csv", "out.csv", marks=pytest.mark.slow),
    ],
)
def test_reduce_stays_within_the_budget(kind, output):
    copies = 10 * BUDGET // (BLOCK.nbytes * (2 if kind == "csv" else 1)) + 1  # text is read as float64
    baseline, _ = measure_peak_memory("reduce", save_input(kind, 2), "-k 8 -o", output)
    peak, summary = measure_peak_memory("reduce", save_input(kind, copies), "-k 8 -o", output)
    assert peak - baseline < BUDGET
    n = copies * len(BLOCK)
    expected = compute_reference(BLOCK).variance[:8] * (len(BLOCK) - 1) * copies / (n - 1)
    assert summary["n_samples"] == n
    np.testing.assert_allclose(summary["explained_variance"], expected, rtol=1e-5)


def test_a_parquet_file_of_many_columns_stays_within_the_budget():
    block = make_decaying(1000, 128, np.float32)
    for name, copies in (("small.npy", 1), ("large.npy", 250)):
        np.save(name, np.tile(block, (copies, 1)))
    baseline, _ = measure_peak_memory("reduce small.npy -o out.parquet")
    assert measure_peak_memory("reduce large.npy -o out.parquet")[0] - baseline < BUDGET


def test_a_dense_result_of_sparse_input_stays_within_the_budget():
    block = scipy.sparse.random(1000, 400, 0.01, "csr", np.float32, 0)
    for name, copies in (("small.h5ad", 1), ("large.h5ad", 151)):
        write_h5ad(name, scipy.sparse.vstack([block] * copies))
    baseline, _ = measure_peak_memory("denoise small.h5ad -k 2 -o out.npy")
    peak, _ = measure_peak_memory("denoise large.h5ad -k 2 -o out.npy")
    assert peak - baseline < BUDGET and Path("out.npy").stat().st_size > 10 * BUDGET
