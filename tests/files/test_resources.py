"""Resident memory and imports, each result in a fresh process."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.files.helpers import format_table, make_list_array, write_content, write_format

PROBE = """
import json, re, sys
from gpupca.sources.files import open_files

def read_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

small, large, max_bytes = sys.argv[1:]
list(open_files(small).iter_chunks(int(max_bytes)))  # loads the libraries
source, before, rows = open_files(large), read_status_bytes("VmRSS"), 0
for chunk in source.iter_chunks(int(max_bytes)):
    chunk.data.max()
    rows += chunk.data.shape[0]
print(json.dumps({"growth": read_status_bytes("VmHWM") - before, "rows": rows, "modules": list(sys.modules)}))
"""
MAX_BYTES = 8 << 20
slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_probe(small, large):
    command = [sys.executable, "-c", PROBE, small, large, str(MAX_BYTES)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.mark.parametrize(
    "name",
    ["c.npy", "fortran.npy", "list.parquet", "columns.parquet", "csc.h5ad", "a.csv"]
    + [pytest.param(name, marks=slow) for name in ("a.safetensors", "packed.hdf5", "a.zarr", "csr.h5ad")]
    + [pytest.param(name, marks=slow) for name in ("groups.parquet", "sparse.mtx", "a.tsv.gz")]
    + [pytest.param(name, marks=slow) for name in ("file.arrow", "stream.arrow", "a.nc", "classic.nc")],
)
def test_memory_follows_the_chunk_size_not_the_file(tmp_path, name):
    data = np.random.default_rng(0).integers(0, 8, (2000, 128)).astype(np.float32)
    (tmp_path / "small").mkdir()
    small, rows = write_format(tmp_path / "small", name, data), 200_000  # twelve chunks or more
    if name == "a.csv":
        large = write_content(
            tmp_path / name, format_table(data, names=range(128)) + format_table(data, names=[]) * 99
        )
    else:
        large = write_format(tmp_path, name, np.tile(data, (100, 1)))
    result = run_probe(small, large)
    assert result["rows"] == rows
    assert result["growth"] < 5 * MAX_BYTES
    unexpected = {"pandas", "anndata", "fsspec", "sklearn"} - ({"fsspec"} if name == "a.zarr" else set())
    unexpected |= {"pyarrow"} if name.endswith(".npy") else set()
    unexpected |= set() if name.endswith((".h5ad", ".mtx", "classic.nc")) else {"scipy"}
    assert not unexpected.intersection(result["modules"])


def test_repeated_parquet_labels_do_not_raise_memory(tmp_path):
    """240 MB of labels, stored in a few kilobytes."""
    for name, row_count in {"small.parquet": 300, "large.parquet": 60_000}.items():
        text = pa.DictionaryArray.from_arrays(np.arange(row_count) % 2, ["x" * 4000, "y" * 4000])
        table = pa.table({"text": text, "v": make_list_array(np.ones((row_count, 4), np.float32))})
        pq.write_table(table, tmp_path / name, store_schema=False)  # so the labels are read as plain text
    result = run_probe(tmp_path / "small.parquet", tmp_path / "large.parquet")
    assert result["rows"] == 60_000 and result["growth"] < 8 * MAX_BYTES
