"""Arrays that say how their numbers are to be read. The values and types expected here are those that xarray gives."""

import h5py
import numpy as np
import pytest
from support import global_batches, no_warnings, whole

from loaderspec import DataError, Loader
from loaderspec.datasets import concat, hdf5

NAN = np.nan


def write(path, values, dtype="i2", layout=None, **attributes):
    """As NetCDF's library does, which stores a number as an array of one, and text as bytes."""
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", data=np.array(values, dtype), **layout or {})
        for name, value in attributes.items():
            array.attrs[name] = np.bytes_(value) if isinstance(value, str) else np.atleast_1d(value)
    return path


def read(path, **options):
    with no_warnings():
        return whole(hdf5.spec(path, keys="x", **options))["x"].numpy()


@pytest.mark.parametrize(
    ("stored", "dtype", "attributes", "values", "decoded"),
    [
        ([4, -9], "i2", {"scale_factor": 0.5, "add_offset": 1.0, "_FillValue": np.int16(-9)}, [3, NAN], "f8"),
        ([4, 6], ">i2", {"scale_factor": np.float32(0.5), "add_offset": np.float32(1)}, [3, 4], "f4"),
        ([4, 6], "i4", {"scale_factor": np.float32(0.5), "add_offset": np.float32(1)}, [3, 4], "f8"),
        ([4, 6], "u1", {"scale_factor": np.float32(0.5)}, [2, 3], "f4"),
        ([4, 6], "i2", {"add_offset": np.float32(1)}, [5, 7], "f8"),
        ([4, -8, -9], "i2", {"missing_value": np.int16([-8, -9])}, [4, NAN, NAN], "f4"),
        ([4, -9], "i4", {"_FillValue": np.int32(-9)}, [4, NAN], "f8"),
        ([4, 1e20], "f4", {"missing_value": np.float32(1e20)}, [4, NAN], "f4"),
        ([4, -2], "i1", {"_Unsigned": "true"}, [4, 254], "u1"),
        ([-2, -1], "i2", {"_Unsigned": "true", "_FillValue": np.int16(-1)}, [65534, NAN], "f4"),
        ([4, 254], "u1", {"_Unsigned": "false"}, [4, -2], "i1"),
    ],
)
def test_values_are_decoded(tmp_path, stored, dtype, attributes, values, decoded):
    path = write(tmp_path / "a.nc", stored, dtype, **attributes)
    np.testing.assert_array_equal(read(path), np.array(values, decoded), strict=True)
    np.testing.assert_array_equal(read(path, decode=False), np.array(stored, dtype))


@pytest.mark.parametrize("layout", [{}, {"chunks": (3, 2), "compression": "gzip"}, {"compression": "lzf"}])
def test_each_file_is_decoded_by_its_own_numbers_in_an_unchanged_order(tmp_path, bucket, layout):
    stored = np.arange(40).reshape(20, 2)
    write(tmp_path / "2000.nc", stored, "i2", layout, scale_factor=0.5, add_offset=100.0)
    write(tmp_path / "2001.nc", stored, "i2", layout, scale_factor=2.0)
    write(tmp_path / "2002.nc", stored, "i2", layout)
    expected = np.vstack([stored * 0.5 + 100, stored * 2, stored])
    assert read(tmp_path).tolist() == expected.tolist()
    order = list(Loader(hdf5.spec(tmp_path, keys="x", order="blocks", decode=False), 6, seed=5).sampler)
    batches = global_batches(hdf5.spec(bucket.upload(tmp_path), keys="x", order="blocks"), 6)
    assert [row for batch in batches for [row] in batch] == expected[order].tolist()


def test_only_values_that_change_alter_the_fingerprint(tmp_path):
    plain = write(tmp_path / "a.nc", [1, NAN], "f4", _FillValue=np.float32(NAN), units="K")
    assert "decoded" not in hdf5.spec(plain, keys="x").dataset.fingerprint()
    packed = write(tmp_path / "b.nc", [1], scale_factor=2.0)
    assert hdf5.spec(packed, keys="x").dataset.fingerprint()["decoded"] == {"x": ["scale_factor"]}


@pytest.mark.parametrize(
    ("first", "second", "calendar", "value"),
    [
        ("hours since 2000-01-01", "hours since 2001-01-01 00:00:00.0", "gregorian", 366 * 24 + 6),
        ("hours since 2000-01-01", "days since 2000-1-2T06:00:00Z", "standard", 24 + 6 + 6 * 24),
        ("days since 2000-01-01", "hours since 2000-01-01 12:00 -6:00", "standard", 1),
        ("days since 2000-01-01", "days since 2001-03-01", "noleap", 365 + 59 + 6),
        ("days since 2000-01-01", "days since 2001-03-01", "360_day", 360 + 60 + 6),
        ("hours", "minutes", "", 0.1),
        ("m s**-1", "m/s", "", 6),
        ("K", "Kelvin", "", 6),
    ],
)
def test_times_come_in_the_first_files_units(tmp_path, first, second, calendar, value):
    for name, units in ("a.nc", first), ("b.nc", second):
        write(tmp_path / name, [6], units=units, calendar=calendar)
    assert read(tmp_path).tolist() == [6, value]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"units": "K"}, {"units": "degC"}),
        ({"units": "months since 2000-01-01"}, {"units": "months since 2001-01-01"}),
        ({"units": "days since 1-1-1"}, {"units": "days since 2000-01-01"}),
        ({"units": "days since 2000-01-01"}, {"units": "days since 2000-01-01", "calendar": "noleap"}),
    ],
)
def test_units_that_cannot_be_converted_are_refused_until_confirmed(tmp_path, first, second):
    write(tmp_path / "a.nc", [1], **first)
    write(tmp_path / "b.nc", [2], **second)
    with pytest.raises(DataError, match=r"b.nc has 'x' in .*a.nc has it in .*units={'x': None}"):
        read(tmp_path)
    assert read(tmp_path, units={"x": None}).tolist() == [1, 2]


def test_other_data_takes_the_training_datas_units(tmp_path):
    training = hdf5.spec(write(tmp_path / "a.nc", [1], "i8", units="days since 2000-01-01"), keys="x")
    later = write(tmp_path / "b.nc", [1], "i8", units="days since 2000-02-01")
    with pytest.raises(DataError, match="differ in units"):
        concat.spec([training, hdf5.spec(later, keys="x")])
    both = concat.spec([training, hdf5.spec(later, keys="x", **training.dataset.learned)])
    assert whole(both)["x"].tolist() == [1, 32]


def test_netcdf_3_is_named(tmp_path):
    (tmp_path / "a.nc").write_bytes(b"CDF\x01" + bytes(28))
    with pytest.raises(DataError, match="is NetCDF-3.*nccopy"):
        read(tmp_path)
