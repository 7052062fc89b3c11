"""Truncated and corrupted files end in a result or in a gpupca error."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpupca.errors import GpupcaError
from gpupca.sources.files import open_files
from gpupca.sources.files.parquet_pages import find_page_runs
from tests.files.helpers import X, make_list_array, write_format

REPLACEMENTS = [
    b"\0",
    b"\xff",
    b"-1",
    b"0",
    b"9" * 12,
    b"1e9",
    b"[",
    b'"',
    b",",
    b"\xff\xff\xff\x7f",
    b"null",
]


def corrupt_bytes(content, generator):
    """Most edits fall in the header."""
    content = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        index = generator.randrange(min(len(content), generator.choice([8, 128, 128, 10**6])) or 1)
        replacement = generator.choice([*REPLACEMENTS, generator.randbytes(1), b""])
        removed = generator.choice([0, 1, len(replacement), len(replacement), len(replacement), len(content)])
        content[index : index + removed] = replacement
    return bytes(content)


@pytest.mark.filterwarnings("ignore:Reading `.npy`", "ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("trial_count", [150, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["c.npy", "fortran.npy", "a.fvecs", "a.bvecs", "a.safetensors"])
def test_corrupted_copies(tmp_path, name, trial_count):
    content = write_format(tmp_path, name.replace("bvecs", "fvecs"), X[:10]).read_bytes()
    content = b"\6\0\0\0abcdef" * 10 if name == "a.bvecs" else content
    generator, error_count = random.Random(0), 0
    for _ in range(trial_count):
        (tmp_path / name).write_bytes(corrupt_bytes(content, generator))
        try:
            source = open_files(tmp_path / name, memory="100MB")
            assert (
                sum(chunk.data.size for chunk in source.iter_chunks(100)) == source.n_rows * source.n_features
            )
        except GpupcaError as error:
            assert name in str(error) and len(str(error)) < 800
            error_count += 1
    assert error_count > trial_count // 2


def test_corrupted_parquet_page_headers(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(
        pa.table({"v": make_list_array(X)}),
        path,
        data_page_size=200,
        write_batch_size=60,
        use_dictionary=False,
    )
    content, chunk = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0)
    assert len(find_page_runs(path, chunk, 6, 1)) > 10
    generator = random.Random(0)
    for _ in range(300):
        path.write_bytes(corrupt_bytes(content, generator))
        assert sum(run.row_count for run in find_page_runs(path, chunk, 6, 1)) in (0, 300)


def test_a_corrupt_arrow_buffer_size_is_an_input_error(tmp_path):
    content = write_format(tmp_path, "file.arrow").read_bytes()
    size = X[:64].nbytes.to_bytes(8, "little")  # uncompressed, before each compressed buffer
    (tmp_path / "file.arrow").write_bytes(content.replace(size, size[:7] + b"\x7f"))
    with pytest.raises(GpupcaError, match="cannot be allocated"):
        open_files(tmp_path / "file.arrow")
