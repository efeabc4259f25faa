"""`arrays` gives the values that xarray, zarr and NumPy give, from files that they wrote."""

import pickle
import shutil

import h5py
import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support import global_batches, no_warnings, whole, write_h5

from loaderspec import DataError, Loader
from loaderspec.datasets import arrays, hdf5
from loaderspec.extend import check_contract

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore:numpy.ndarray size changed")

DIMENSIONS = "time", "lat", "lon"
shapes = st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 5))
ENCODINGS = [
    {},
    {"dtype": "float32", "_FillValue": -999.0},
    {"dtype": "int16", "_FillValue": -32767, "scale_factor": 0.01, "add_offset": 3.0},
    {"dtype": "int16", "_FillValue": -32767, "scale_factor": np.float32(0.01), "add_offset": np.float32(3)},
    {"dtype": "uint8", "_FillValue": 255, "scale_factor": 0.1},
    {"dtype": "int32", "_FillValue": -1},
]


def assert_same(found, expected):
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def write_with_xarray(dataset, path, kind, chunks, encoding):
    if kind == "netcdf":
        storage = {"chunksizes": chunks, "zlib": True} if chunks else {}
        dataset.to_netcdf(path.with_suffix(".nc"), encoding={"heat": encoding | storage})
        return xarray.load_dataset(path.with_suffix(".nc"))
    storage = {"chunks": chunks} if chunks else {}
    storage |= {"shards": tuple(2 * size for size in chunks)} if chunks and kind == "sharded" else {}
    version = 2 if kind == "zarr 2" else 3
    dataset.to_zarr(path.with_suffix(".zarr"), zarr_format=version, encoding={"heat": encoding | storage})
    return xarray.load_dataset(path.with_suffix(".zarr"), engine="zarr")


@settings(max_examples=50)
@given(
    kind=st.sampled_from(["netcdf", "zarr 2", "zarr 3", "sharded"]),
    shape=shapes,
    chunks=st.none() | shapes,
    encodings=st.lists(st.sampled_from(ENCODINGS), min_size=1, max_size=2),
    axis=st.integers(0, 2),
    by_name=st.booleans(),
)
def test_values_are_xarrays_file_by_file(tmp_path_factory, kind, shape, chunks, encodings, axis, by_name):
    folder, random, truth = tmp_path_factory.mktemp("grids"), np.random.default_rng(0), []
    chunks = chunks and tuple(map(min, chunks, shape))
    for number, encoding in zip((2, 10), encodings):
        heat = np.where(random.random(shape) < 0.2, np.nan, 20 * random.random(shape))
        dataset = xarray.Dataset({"heat": (DIMENSIONS, heat), "wet": (DIMENSIONS, heat > 9)})
        truth.append(write_with_xarray(dataset, folder / f"part-{number}", kind, chunks, encoding))
    found = whole(arrays.spec(folder, axis=DIMENSIONS[axis] if by_name else axis))
    assert found.keys() == {"heat", "wet"}
    for key, values in found.items():
        assert_same(values, np.concatenate([np.moveaxis(each[key].values, axis, 0) for each in truth]))


@settings(max_examples=80)
@given(
    shape=shapes,
    chunks=shapes,
    dtype=st.sampled_from(["<f4", ">f8", "<i2", ">i4", "u1", "bool", "<c8"]),
    storage=st.sampled_from(
        [
            {"zarr_format": 2},
            {"zarr_format": 2, "order": "F", "compressors": {"id": "blosc"}},
            {"zarr_format": 2, "compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
            {"zarr_format": 2, "compressors": {"id": "zlib"}, "filters": [numcodecs.Shuffle(1)]},
            {"compressors": [zarr.codecs.BloscCodec(), zarr.codecs.Crc32cCodec()]},
            {"compressors": zarr.codecs.GzipCodec(), "serializer": zarr.codecs.BytesCodec(endian="big")},
            {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))]},
            {"index_location": "start"},
            {"index_location": "end"},
        ]
    ),
    written=st.integers(0, 9),
    axis=st.integers(-3, 2),
)
def test_values_are_zarrs_and_unwritten_chunks_are_its_fill(
    tmp_path_factory, shape, chunks, dtype, storage, written, axis
):
    path = tmp_path_factory.mktemp("zarr") / "x.zarr"
    if "index_location" in storage:
        storage = {"shards": {"shape": tuple(2 * size for size in chunks), **storage}}
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype, fill_value=1, **storage)
    array[:written] = np.random.default_rng(0).integers(0, 99, shape)[:written].astype(dtype)
    expected = np.moveaxis(zarr.open_array(path)[:], axis, 0)
    assert_same(whole(arrays.spec(path, axis=axis))["x"], expected.astype(expected.dtype.newbyteorder("=")))


def test_a_shards_index_may_be_big_endian(tmp_path):
    values = np.arange(24).reshape(8, 3)
    sharding = zarr.codecs.ShardingCodec(chunk_shape=(2, 3), index_codecs=[zarr.codecs.BytesCodec(endian="big")])
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(4, 3), serializer=sharding, compressors=None)
    assert_same(whole(arrays.spec(tmp_path / "x.zarr"))["x"], values)


@settings(max_examples=40)
@given(
    shape=shapes,
    dtype=st.sampled_from(["<f4", ">i4", "bool", "f2"]),
    save=st.sampled_from([np.save, np.savez, np.savez_compressed]),
    order=st.sampled_from("CF"),
    axis=st.integers(0, 2),
)
def test_values_are_numpys(tmp_path_factory, shape, dtype, save, order, axis):
    folder = tmp_path_factory.mktemp("numpy")
    parts = [np.array(np.random.default_rng(seed).integers(0, 3, shape), dtype, order=order) for seed in range(2)]
    for number, part in zip((2, 10), parts):
        np.save(folder / f"x_{number}", part) if save is np.save else save(folder / f"part{number}", x=part)
    assert_same(whole(arrays.spec(folder, axis=axis))["x"], np.concatenate([np.moveaxis(x, axis, 0) for x in parts]))


def test_bare_arrays_are_keyed_by_their_files_names(tmp_path):
    np.save(tmp_path / "images", np.arange(12).reshape(6, 2))
    np.save(tmp_path / "labels", np.arange(6))
    assert {key: values.tolist()[-1] for key, values in whole(arrays.spec(tmp_path)).items()} == {
        "images": [10, 11],
        "labels": 5,
    }


def test_hdf5_is_a_case_of_arrays(tmp_path):
    path = write_h5(tmp_path / "a.h5", x=np.arange(40.0).reshape(20, 2), y=np.arange(20))
    assert global_batches(arrays.spec(path), 4) == global_batches(hdf5.spec(path, keys=["x", "y"]), 4)


def write_weather(path, steps=12, latitudes=(0, 1, 2, 3, 4), dimensions=DIMENSIONS):
    heat = np.arange(steps * 30.0).reshape(steps, 5, 6)
    times = np.datetime64("2020-01-01") + np.arange(steps) * np.timedelta64(6, "h")
    fields = {"heat": (DIMENSIONS, heat), "land": (DIMENSIONS[1:], heat[0])}
    dataset = xarray.Dataset(fields, {"time": times, "lat": list(latitudes)}).transpose(*dimensions)
    write_with_xarray(dataset, path, "netcdf" if path.suffix == ".nc" else "zarr 3", (2, 2, 4), {})
    return path


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_by_default_the_keys_are_those_with_the_rows_dimension(tmp_path, name):
    path = write_weather(tmp_path / name)
    with no_warnings():
        found = whole(arrays.spec(path))
    assert {key: list(values.shape) for key, values in found.items()} == {"heat": [12, 5, 6], "time": [12]}


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"latitudes": (4, 3, 2, 1, 0)}, "lat runs the other way"),
        ({"dimensions": ("time", "lon", "lat")}, "dimensions"),
    ],
)
def test_files_whose_cells_are_other_places_are_refused(tmp_path, suffix, change, cause):
    write_weather(tmp_path / f"a{suffix}")
    write_weather(tmp_path / f"b{suffix}", **change)
    with pytest.raises(DataError, match=f"disagree on 'heat': .*{cause}"):
        arrays.spec(tmp_path, keys="heat")


def volumes(folder, kind):
    """Three volumes of different sizes, in which a voxel's value says where it is."""
    for number, size in enumerate([(6, 7, 8), (9, 5, 6), (4, 4, 5)]):
        mask = 1000 * number + np.tensordot([100, 10, 1], np.indices(size), 1)
        fields = {"image": np.stack([mask, -mask]).astype(np.float32), "mask": mask}
        if kind == "npz":
            np.savez(folder / f"{number}.npz", **fields)
        elif kind == "zarr":
            group = zarr.open_group(folder / f"{number}.zarr", mode="w")
            for key, values in fields.items():
                group.create_array(key, data=values, chunks=(2, 3, 2, 3)[-values.ndim :])
        else:
            with h5py.File(folder / f"{number}.h5", "w") as file:
                for key, values in fields.items():
                    file.create_dataset(key, data=values, compression="gzip" if kind == "gzip" else None)
    return folder


@pytest.mark.parametrize("kind", ["npz", "zarr", "hdf5", "gzip"])
def test_a_patch_is_the_same_box_of_every_key_and_may_lie_anywhere(tmp_path, kind):
    spec, corners = arrays.spec(volumes(tmp_path, kind), axis=None, patch=[4, 4, 4]), set()
    box = np.tensordot([100, 10, 1], np.indices((4, 4, 4)), 1)
    for batch in Loader(spec, 3).epochs(60):
        for image, mask in zip(batch["image"].numpy(), batch["mask"].numpy()):
            assert (mask - mask[0, 0, 0] == box).all()
            assert (image == [mask, -mask]).all()
            corners.add(int(mask[0, 0, 0]))
    assert {corner // 100 for corner in corners} == {0, 1, 2, *range(10, 16), 20}
    assert {corner for corner in corners if corner >= 2000} == {2000, 2001}
    middle = whole(arrays.spec(tmp_path, axis=None, patch=[4, 4, 4], augment=False))
    assert middle["mask"][:, 0, 0, 0].tolist() == [112, 1201, 2000]


def test_patches_of_maps_are_cut_by_name_and_keep_the_contract(tmp_path):
    path = write_weather(tmp_path / "a.zarr")
    assert list(whole(arrays.spec(path, axis="time", patch={"lon": 3}))["heat"].shape) == [12, 5, 3]
    check_contract(lambda: arrays.spec(path, axis="time", patch={"lon": 3, "lat": 2}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": "tim"}, "no dimension 'tim'.*Did you mean 'time'"),
        ({"keys": "heet"}, "no array 'heet'.*Did you mean 'heat'"),
        ({"keys": ["heat", "land"], "axis": "time"}, "'land' has the dimensions .* no axis 'time'"),
        ({"keys": ["heat", "land"]}, "differ in their rows"),
        ({"patch": [9, 9]}, "at least 9"),
        ({"patch": {"level": 2}}, "'level', which no array"),
        ({"patch": 3}, "a size for each axis"),
    ],
)
def test_a_slip_in_the_options_is_named(tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        arrays.spec(write_weather(tmp_path / "a.zarr"), **options)


def test_a_damaged_chunk_is_named(tmp_path):
    chunk = write_weather(tmp_path / "a.zarr") / "heat/c/1/0/1"
    chunk.write_bytes(chunk.read_bytes()[:-5])
    with pytest.raises(DataError, match="heat/c/1/0/1 is damaged or cut short"):
        list(Loader(arrays.spec(tmp_path / "a.zarr"), 12))


def test_a_store_that_is_moved_away_does_not_read_as_fill_values(tmp_path):
    spec = pickle.loads(pickle.dumps(arrays.spec(write_weather(tmp_path / "a.zarr"))))
    shutil.rmtree(tmp_path / "a.zarr")
    with pytest.raises(DataError, match="a.zarr"):
        list(Loader(spec, 12))


def test_a_resume_on_a_rewritten_store_is_refused(tmp_path):
    state = Loader(arrays.spec(write_weather(tmp_path / "a.zarr")), 4).state_dict()
    zarr.open_array(tmp_path / "a.zarr/heat")[:] += 1
    with pytest.raises(DataError, match="content"):
        Loader(arrays.spec(tmp_path / "a.zarr"), 4).load_state_dict(state)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_numpys_files_are_refused_if_pickled_or_cut_short(tmp_path, name):
    save = np.save if name == "a.npy" else np.savez
    save(tmp_path / name, np.array([{}, {}]))
    with pytest.raises(DataError, match="pickled"):
        arrays.spec(tmp_path / name)
    save(tmp_path / name, np.arange(99))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(DataError, match="truncated"):
        arrays.spec(tmp_path / name)
