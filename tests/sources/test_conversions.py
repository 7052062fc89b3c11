"""No conversion changes a value silently: masks, objects, extended precision and packed variables."""

import numpy as np
import pytest

import gpupca
from gpupca.errors import InputError
from tests.hard_inputs import B
from tests.reference import assert_matches

X = B[:200]
IS_MISSING = np.zeros(X.shape, bool)
IS_MISSING[[3, 150], [1, 4]] = True
IS_COMPLETE = ~IS_MISSING.any(axis=1)
HAS_EXTENDED_PRECISION = np.finfo(np.longdouble).eps < np.finfo(np.float64).eps


@pytest.mark.parametrize("container", [lambda rows: rows, list, tuple, lambda rows: np.split(rows, 4)])
@pytest.mark.parametrize("dtype", ["f8", "i2"])
def test_masks_mean_missing_values(dtype, container):
    values = (X * 100).astype(dtype)
    masked = np.ma.masked_equal(np.where(IS_MISSING, -9999, values).astype(dtype), -9999)
    assert_matches(gpupca.fit(container(masked), missing="drop"), values[IS_COMPLETE])
    with pytest.raises(InputError, match="row 3, column 1"):
        gpupca.fit(container(masked))


@pytest.mark.parametrize("marker", ["None", "NA", "masked"])
def test_missing_objects_are_missing_values(marker):
    objects = X.astype(object)
    value = pytest.importorskip("pandas").NA if marker == "NA" else getattr(np.ma, marker, None)
    for index in zip(*np.nonzero(IS_MISSING), strict=True):
        objects[index] = value
    assert_matches(gpupca.fit(objects, missing="drop"), X[IS_COMPLETE])


@pytest.mark.parametrize(
    "value",
    [np.datetime64("NaT", "s"), np.datetime64("2020"), np.timedelta64(3, "s"), np.complex128(1j)],
    ids=repr,
)
def test_objects_that_are_not_real_numbers_are_located(value):
    objects = X.astype(object)
    objects[7, 2] = value
    with pytest.raises(InputError, match=r"at index \(7, 2\)"):
        gpupca.fit(objects)


def test_huge_python_integers_are_exact_or_refused():
    integers = np.rint(X * 9).astype("i8") + 2**60
    assert_matches(gpupca.fit(integers.astype(object)), integers)
    rows = [[int(a), float(b)] for a, b in zip(integers[:, 0], X[:, 1], strict=True)]
    for data in rows, np.array(rows, object), [integers[0].astype("f8"), *integers[1:]]:
        with pytest.raises(InputError, match=r"Column 0 .* subtract"):
            gpupca.fit(data)
    with pytest.raises(InputError, match=r"Column 0 .* subtract"):
        gpupca.fit(np.array(rows, object).T, features="rows")


@pytest.mark.skipif(not HAS_EXTENDED_PRECISION, reason="longdouble is float64 on this platform")
def test_extended_precision_is_exact_or_refused():
    for data in X.astype(np.longdouble) + 1e15, X.astype(np.longdouble) * np.longdouble("1e-400"):
        for container in data, list(data), np.split(data, 2):
            with pytest.raises(InputError, match="Column 0"):
                gpupca.fit(container)
    assert_matches(gpupca.fit((X + 1e15).astype(np.longdouble)), X + 1e15)


@pytest.mark.parametrize("container", [list, iter, lambda blocks: [row for block in blocks for row in block]])
@pytest.mark.parametrize("solver", ["auto", "gram"])
def test_bytes_beside_float16_blocks_keep_their_variance(solver, container):
    counts = (200 + (np.arange(600).reshape(300, 2) % 101 == 0)).astype("u1")
    blocks = [counts, np.full((20, 2), 200, "f2")]
    model = gpupca.fit(container(blocks), solver="auto" if container is iter else solver)
    assert_matches(model, np.vstack(blocks).astype("f4"))


def test_huge_integer_blocks_beside_float_blocks_are_refused():
    integers = np.rint(X * 9).astype("i8") + 2**60
    with pytest.raises(InputError, match="subtract"):
        gpupca.fit([integers, integers.astype("f8")])


PACKINGS = {
    "packed": ("i2", {"scale_factor": 0.01, "add_offset": 290.0, "_FillValue": np.int16(-32768)}),
    "fill value": ("f4", {"_FillValue": np.float32(1e20)}),
    "missing value": ("f4", {"missing_value": -999.0}),
}


def make_variable(library, stored, attributes, directory):
    if library.startswith("xarray"):
        variable = pytest.importorskip("xarray").DataArray(stored, attrs=attributes)
        return variable.chunk() if library == "xarray on Dask" else variable
    if library == "netCDF4":
        dataset = pytest.importorskip("netCDF4").Dataset(directory / "a.nc", "w", diskless=True)
        dimensions = [
            dataset.createDimension(name, size) for name, size in zip("tx", stored.shape, strict=True)
        ]
        variable = dataset.createVariable(
            "v", stored.dtype, dimensions, fill_value=attributes.get("_FillValue")
        )
        variable[:] = stored
        variable.setncatts({name: value for name, value in attributes.items() if name != "_FillValue"})
        return variable
    if library == "h5py":
        variable = pytest.importorskip("h5py").File(directory / "a.h5", "w").create_dataset("v", data=stored)
    else:
        variable = pytest.importorskip("zarr").create_array({}, data=stored)
        attributes = {name: np.asarray(value).item() for name, value in attributes.items()}
    variable.attrs.update(attributes)
    return variable


@pytest.mark.parametrize("library", ["h5py", "zarr", "netCDF4", "xarray", "xarray on Dask"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_variables_are_unpacked_by_the_cf_conventions(packing, library, tmp_path):
    dtype, attributes = PACKINGS[packing]
    stored = (X * 100).astype(dtype)
    expected = stored * attributes.get("scale_factor", 1) + attributes.get("add_offset", 0)
    stored[IS_MISSING] = attributes.get("_FillValue", attributes.get("missing_value"))
    variable = make_variable(library, stored, attributes, tmp_path)
    assert_matches(gpupca.fit(variable, missing="drop"), expected[IS_COMPLETE])


class EndlessSequence:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        raise AssertionError("an object that is not data must not be indexed")


@pytest.mark.parametrize("data", [EndlessSequence(), [EndlessSequence()], object(), gpupca.fit], ids=type)
def test_objects_that_are_not_data_are_refused_at_once(data):
    with pytest.raises(InputError, match="is not a table of numbers"):
        gpupca.fit(data)
