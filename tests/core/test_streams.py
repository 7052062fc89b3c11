"""Blocks, merges and saved statistics give the whole-data answer."""

import functools

import numpy as np
import pytest

import gpupca
from tests.core.fit_methods import disable_buffering, split_rows
from tests.hard_inputs import (
    B,
    make_drifting_data,
    make_ill_conditioned,
    make_outlier_data,
    make_sparse,
    replace_cell,
)
from tests.reference import assert_matches, compute_reference, make_gaussian


def merge_statistics(parts, **options):
    return functools.reduce(gpupca.Statistics.merge, (gpupca.accumulate(part, **options) for part in parts))


@pytest.mark.parametrize(
    "X",
    [make_gaussian(2000, 50), make_drifting_data(), make_outlier_data(), make_ill_conditioned(9), B + 1.7e9],
    ids=range(5),
)
@pytest.mark.parametrize("rows", [30, 100, 1999])
def test_any_split_and_order_matches_the_whole(X, rows, device):
    for parts in split_rows(X, rows), split_rows(X, rows)[::-1]:
        assert_matches(gpupca.fit(iter(parts), 5, device=device), X)
        with disable_buffering():
            assert_matches(gpupca.fit(iter(parts), 5, device=device), X)
        assert_matches(gpupca.fit(merge_statistics(parts, device=device), 5, device=device), X)


@pytest.mark.usefixtures("any_buffering")
def test_dense_and_sparse_blocks_mix(device):
    parts = [part if i % 2 else part.toarray() for i, part in enumerate(split_rows(make_sparse(), 100))]
    for data in parts, iter(parts), merge_statistics(parts):
        assert_matches(gpupca.fit(data, 5, device=device), make_sparse())
    for solver in "gram", "krylov":
        assert_matches(gpupca.fit(parts[1:4], 5, solver=solver, device=device), make_sparse()[100:400])


@pytest.mark.parametrize(
    "parts", [[B[:2], B[2:1999], B[1999:]], split_rows(B, 1), [B[:0], B[:900], B[:0], B[900:]]], ids=range(3)
)
@pytest.mark.usefixtures("any_buffering")
def test_blocks_smaller_than_k(parts, device):
    model = gpupca.fit(iter(parts), 3, device=device)
    assert model.n_samples == 2000
    assert_matches(model, B)


@pytest.mark.usefixtures("any_buffering")
def test_a_producer_may_reuse_its_buffer():
    def iter_blocks(buffer):
        for part in split_rows(B, 50):
            buffer[:] = part
            yield buffer

    model = gpupca.fit(iter_blocks(np.empty((50, 5))))
    assert_matches(model, B)
    np.testing.assert_allclose(
        model.transform(iter_blocks(np.empty((50, 5)))), compute_reference(B).compute_scores(), atol=1e-9
    )


@pytest.mark.usefixtures("any_buffering")
def test_a_bad_late_block_is_named(device):
    with pytest.raises(ValueError, match="row 1934, column 3"):
        gpupca.fit(iter(split_rows(replace_cell(B, 1934, 3, np.nan), 100)), device=device)
    with pytest.raises(ValueError, match="Block 1 has 4 features and the first has 5"):
        gpupca.fit(iter([B, B[:, :4]]), device=device)


def test_two_well_conditioned_parts_can_make_an_ill_conditioned_whole():
    parts = B[:1000], B[1000:] + 1e9
    assert all(gpupca.accumulate(part).factor is None for part in parts)
    assert merge_statistics(parts).factor is not None
    assert_matches(gpupca.fit(merge_statistics(parts)), np.vstack(parts))


@pytest.mark.parametrize(
    "X", [B, make_ill_conditioned(9), make_gaussian(4, 30)], ids=["scatter", "factor", "few rows"]
)
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
def test_saved_statistics_fit_with_any_option(options, X, tmp_path):
    gpupca.accumulate(X[::2]).save(tmp_path / "half.npz")
    stats = gpupca.load(tmp_path / "half.npz").merge(gpupca.accumulate(X[1::2]))
    assert stats.n_samples == len(X)
    assert_matches(gpupca.fit(stats, **options), X, **options)


def test_merging_changes_neither_side():
    a, b = gpupca.accumulate(B[:900]), gpupca.accumulate(B[900:])
    a.merge(b)
    assert_matches(gpupca.fit(a), B[:900])
    assert_matches(gpupca.fit(b), B[900:])


@pytest.mark.usefixtures("any_buffering")
def test_statistics_are_merged_by_name():
    frame = pytest.importorskip("pandas").DataFrame(B, columns=list("abcde"))
    parts = [frame[:900], frame[900:][list("edcba")]]
    for data in merge_statistics(parts), iter(parts), parts:
        assert_matches(gpupca.fit(data), B)
    with pytest.raises(ValueError, match="lacks the column"):
        merge_statistics([frame, frame.rename(columns={"a": "z"})])
    with pytest.raises(ValueError, match="5 and 4 features"):
        merge_statistics([B, B[:, :4]])


def test_a_stream_too_wide_is_refused_up_front():
    def iter_blocks():
        yield np.zeros((2, 200_000))
        raise AssertionError("only the first block may be read")

    with pytest.raises(MemoryError, match=r"2\.56 TB.*list of blocks"):
        gpupca.fit(iter_blocks(), 2)


@pytest.mark.usefixtures("any_buffering")
def test_a_later_block_is_not_rounded_to_the_first_one_s_type(device):
    X = B + 1e6
    scores = gpupca.fit(X, 2).transform(iter([X[:5].astype("f4"), X[5:]]), device=device)
    np.testing.assert_allclose(scores[5:], compute_reference(X).compute_scores(2)[5:], atol=1e-5)
