"""Arrays of three or more axes."""

import numpy as np
import pytest

import gpupca
from gpupca.errors import InputError
from gpupca.sources import open_source
from tests.reference import make_gaussian, to_numpy
from tests.sources.memory import measure_pass_memory, read_chunks

FIELD = make_gaussian(6 * 7, 4 * 5).reshape(6, 7, 4, 5)
CONTAINERS = {
    "contiguous": lambda field: field,
    "Fortran": np.asfortranarray,
    "strided": lambda field: np.repeat(field, 2, axis=2)[:, :, ::2],
    "masked": lambda field: np.ma.masked_greater(np.concatenate([field, field + 99]), 50)[:6],
    "list": list,
    "zarr": lambda field: pytest.importorskip("zarr").create_array({}, data=field),
    "xarray": lambda field: pytest.importorskip("xarray").DataArray(field),
    "Dask": lambda field: pytest.importorskip("dask.array").from_array(field, chunks=(3, -1, -1, -1)),
}


@pytest.mark.parametrize("n_feature_axes", [1, 2, 3])
@pytest.mark.parametrize("container", CONTAINERS)
def test_axes_are_flattened_in_c_order(container, n_feature_axes):
    source = open_source(CONTAINERS[container](FIELD), n_feature_axes=n_feature_axes, memory=40_000)
    expected = FIELD.reshape(-1, np.prod(FIELD.shape[-n_feature_axes:]))
    assert (source.n_rows, source.n_features) == expected.shape
    assert source.feature_shape == (FIELD.shape[-n_feature_axes:] if n_feature_axes > 1 else None)
    if (
        container != "list" or n_feature_axes == 3
    ):  # the items of a list are otherwise blocks, joined end to end
        assert source.sample_shape == (FIELD.shape[:-n_feature_axes] if n_feature_axes < 3 else None)
    np.testing.assert_array_equal(np.vstack([chunk.data for chunk in source.iter_chunks(2500)]), expected)


def test_a_strided_array_stays_on_its_device(device, to_device):
    field = to_device(FIELD).transpose(1, 0, 3, 2)
    chunks = [chunk.data for chunk in read_chunks(field, 2500, n_feature_axes=2)]
    assert {type(chunk) for chunk in chunks} == {type(field)}
    np.testing.assert_array_equal(np.vstack(list(map(to_numpy, chunks))), to_numpy(field).reshape(42, 20))


def test_a_strided_array_is_not_copied_whole():
    field = np.zeros((50, 60, 200)).transpose(2, 1, 0)
    assert measure_pass_memory(field, 100_000, n_feature_axes=2) < field.nbytes / 8


def test_without_n_feature_axes_the_error_shows_both_readings():
    readings = (
        "n_feature_axes=2 for 7 samples of 20 features, or n_feature_axes=1 for 28 samples of 5 features"
    )
    with pytest.raises(InputError, match=readings):
        gpupca.fit(FIELD[0])


@pytest.mark.parametrize("n_feature_axes", [0, 4, -1, 1.5, True])
def test_n_feature_axes_must_leave_a_sample_axis(n_feature_axes):
    with pytest.raises(InputError, match="must be an integer from 1 to 3"):
        open_source(FIELD, n_feature_axes=n_feature_axes)
