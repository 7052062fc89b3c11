"""Truncated and corrupted text files end in a result or in an error that gpupca raised on purpose."""

import io
import random

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from gpupca.errors import GpupcaError
from gpupca.sources.files import open_files
from tests.files.helpers import X, write_content
from tests.files.test_table_layouts import LAYOUTS, VECTORS, WORDS, format_rows
from tests.files.test_tables import SAVED_AS

TOKENS = [
    b"\0",
    b"\xff",
    b'"',
    b"\n",
    b"\r",
    b",",
    b";",
    b"\t",
    b" ",
    b"#",
    b"%",
    b"-",
    b"e999",
    b"9" * 25,
    b"nan",
]


def format_matrix_market(matrix, **options):
    scipy.io.mmwrite(stream := io.BytesIO(), matrix, **options)
    return stream.getvalue()


TABLES = [*SAVED_AS.values(), *LAYOUTS.values(), "12 30\n" + format_rows("{} ", VECTORS, " ", WORDS)]
SEED_FILES = {
    "t.csv": [text.encode()[-2000:] for text in TABLES],
    "t.mtx": [
        format_matrix_market(container(X[:6] + X[:6].T).astype(dtype), symmetry=symmetry)
        for container in (scipy.sparse.coo_array, np.asarray)
        for dtype in (float, int)
        for symmetry in ("general", "symmetric")
    ],
}


def corrupt_bytes(content, generator):
    for _ in range(generator.choice([1, 1, 2, 5])):
        start = generator.randrange(len(content) + 1)
        stop = start + generator.choice([0, 1, 1, 10, len(content)])
        inserted = generator.choice([b"", generator.choice(TOKENS), generator.randbytes(1), content[:stop]])
        content = content[:start] + inserted + content[stop:]
    return content


def check_corrupted_file(path, seed):
    generator = random.Random(seed)
    write_content(path, corrupt_bytes(generator.choice(SEED_FILES[path.name]), generator))
    try:
        source = open_files(path, features=generator.choice(["columns", "columns", "rows"]), memory="50MB")
        chunks = list(source.iter_chunks(generator.choice([300, 1 << 20])))
    except GpupcaError as error:
        # Any other cause is an exception of the parser's that was only wrapped.
        assert error.__cause__ is None or isinstance(error.__cause__, UnicodeError), seed
        assert len(str(error)) < 1000 + len(str(path)), seed
    else:
        assert source.n_rows == sum(chunk.data.shape[0] for chunk in chunks), seed
        assert all(chunk.data.shape[1] == source.n_features for chunk in chunks), seed


@pytest.mark.parametrize("name", SEED_FILES)
def test_corrupted_files_give_a_result_or_an_error(tmp_path, name):
    for seed in range(250):
        check_corrupted_file(tmp_path / name, seed)
