"""Small blocks are coalesced into chunks."""

import collections

import numpy as np
import pytest

import gpupca
from gpupca.errors import InputError
from gpupca.sources import is_single_pass
from tests.cupy_double import pretend_gpu
from tests.devices import copy_to_gpu
from tests.hard_inputs import B, make_sparse, replace_cell
from tests.reference import assert_matches, make_decaying, to_numpy
from tests.sources.memory import read_chunks


@pytest.mark.parametrize("container", [list, iter])
def test_small_blocks_become_few_chunks_on_their_device(container, device, to_device):
    blocks = [to_device(block) for block in np.split(B, 100)]
    chunks = list(read_chunks(container(blocks), B.nbytes // 4))
    assert [chunk.start for chunk in chunks] == [0, 500, 1000, 1500]
    assert {type(chunk.data) for chunk in chunks} == {type(blocks[0])}
    np.testing.assert_array_equal(np.vstack([to_numpy(chunk.data) for chunk in chunks]), B)


@pytest.mark.parametrize("container", [list, iter])
def test_coalescing_on_a_gpu_neither_waits_nor_transfers(container):
    with pretend_gpu() as machine:
        blocks = list(map(copy_to_gpu, np.split(B, 100)))
        machine.reset_counters()
        assert len(list(read_chunks(container(blocks), 1 << 20))) == 1
        assert machine.count["waits"] == machine.count["uploaded"] == machine.count["downloaded"] == 0


def test_an_open_file_source_takes_the_layout_of_the_call(tmp_path):
    np.save(tmp_path / "wide.npy", B.T)
    assert_matches(gpupca.fit(gpupca.open_files(tmp_path / "wide.npy"), features="rows"), B)


def test_a_small_list_is_planned_as_one_array():
    X = make_decaying(1500, 1000, "f4")
    assert gpupca.plan(np.split(X, 30), 5) == gpupca.plan(X, 5)


def test_large_blocks_are_not_copied():
    blocks = [B[:10], B[10:20], B[20:1990], B[1990:]]
    chunks = list(read_chunks(blocks, B.nbytes))
    assert [chunk.start for chunk in chunks] == [0, 20, 1990]
    assert chunks[1].data is blocks[2]


def test_sparse_blocks_are_coalesced_though_the_producer_overwrites_them():
    matrix = make_sparse()

    def produce_blocks():
        for start in range(0, 2000, 100):
            block = matrix[start : start + 100]
            yield block
            block.data[:] = 0

    (chunk,) = read_chunks(produce_blocks(), 1 << 24)
    np.testing.assert_array_equal(chunk.data.toarray(), matrix.toarray())


@pytest.mark.parametrize("container", [list, iter])
def test_errors_locate_cells_in_coalesced_blocks(container):
    X = replace_cell(B, 1934, 3, np.inf)
    with pytest.raises(InputError, match="row 1934, column 3"):
        gpupca.fit(container(np.split(X, 50)))
    with pytest.raises(InputError, match="column 1934, row 3"):
        gpupca.fit(container(np.split(X.T, 50, axis=1)), features="rows")


def test_single_pass_data_is_recognised_without_consuming_it():
    blocks = iter([B, B])
    assert is_single_pass(blocks)
    assert is_single_pass([blocks])
    for function in gpupca.plan, gpupca.fit_transform, gpupca.center:
        with pytest.raises(InputError, match="pass a list of blocks"):
            function(blocks)
    assert len(list(blocks)) == 2
    assert not any(map(is_single_pass, [B, [B], "a.csv", make_sparse(), collections.deque([B])]))
