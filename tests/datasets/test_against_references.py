"""Drawn layouts, schemas and modes read as h5py, pyarrow and Pillow read them."""

import itertools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import rows_of, whole

from loaderspec import DataError, Loader
from loaderspec.datasets import hdf5, huggingface, imagefolder, tabular


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return lambda: tmp_path_factory.mktemp("drawn")


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple))
    options = {"shape": shape, "dtype": draw(st.sampled_from(["u1", "<i2", ">i4", "<f2", ">f8", "?", "<i8"]))}
    if draw(st.integers(0, 5)):
        is_by_rows = draw(st.integers(0, 3))
        options["chunks"] = tuple(
            size if at and is_by_rows else draw(st.integers(1, size)) for at, size in enumerate(shape)
        )
        options["maxshape"] = tuple(draw(st.sampled_from([size, None, size + 3])) for size in shape)
        options["compression"] = draw(st.sampled_from([None, "gzip", "gzip", "lzf"]))
        options |= {"shuffle": draw(st.booleans()), "fletcher32": not draw(st.integers(0, 5))}
    return options | {"fillvalue": draw(st.sampled_from([None, 1]))}


@settings(max_examples=300)
@given(
    layout=layouts(),
    libver=st.sampled_from(["earliest", "latest"]),
    userblock=st.sampled_from([None, None, 512]),
    unwritten=st.sampled_from([0, 0, 2, 9]),
    size=st.integers(1, 5),
)
@pytest.mark.slow
def test_hdf5_layouts_read_as_in_h5py(fresh, layout, libver, userblock, unwritten, size):
    path, shape = fresh() / "a.h5", layout["shape"]
    values = np.random.default_rng(0).integers(0, 2 if layout["dtype"] == "?" else 200, shape)
    with h5py.File(path, "w", libver=libver, userblock_size=userblock) as file:
        array = file.create_dataset("x", **layout)
        for row in reversed(range(unwritten, shape[0])):
            array[row] = values[row].astype(layout["dtype"])
    with h5py.File(path) as file:
        expected = file["x"][:]
    loader = Loader(hdf5.spec(path, keys="x", drop_last=False), size)
    indices = list(loader.sampler)
    assert [row for batch in loader for row in batch["x"].tolist()] == expected[indices].tolist()


FAMILIES = {
    "whole": ([pa.int8(), pa.uint8(), pa.int32(), pa.int64(), pa.float64(), pa.null()], st.integers(0, 100)),
    "fractions": ([pa.float32(), pa.float64(), pa.null()], st.integers(-40, 40).map(lambda number: number / 4)),
    "text": (
        [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string()), pa.null()],
        st.sampled_from("abc"),
    ),
    "lists": (
        [pa.list_(pa.int16()), pa.large_list(pa.int64()), pa.list_(pa.float64())],
        st.lists(st.integers(1, 9), max_size=3),
    ),
    "pairs": ([pa.list_(pa.int16(), 2), pa.list_(pa.int64(), 2)], st.lists(st.integers(1, 9), min_size=2, max_size=2)),
}


@st.composite
def shards(draw):
    """Files that store the same columns in other types, in another order and in other row groups."""
    names, tables = draw(st.lists(st.sampled_from(list(FAMILIES)), min_size=1, unique=True)), []
    for number in range(draw(st.integers(1, 3))):
        rows, columns = draw(st.integers(int(number == 1), 6)) or int(number == 0), {}
        for name in draw(st.permutations(names)):
            kinds, cells = FAMILIES[name]
            kind = draw(st.sampled_from(kinds))
            cells = st.none() if kind == pa.null() else cells if name == "pairs" else cells | st.none()
            columns[name] = pa.array(draw(st.lists(cells, min_size=rows, max_size=rows)), kind)
        tables.append(
            (pa.table(columns), {"row_group_size": draw(st.integers(1, 4)), "use_dictionary": draw(st.booleans())})
        )
    return tables


@settings(max_examples=200)
@given(tables=shards(), size=st.integers(1, 7))
@pytest.mark.slow
def test_parquet_schemas_read_as_in_pyarrow(fresh, tables, size):
    folder = fresh()
    for number, (table, options) in enumerate(tables):
        pq.write_table(table, folder / f"{number}.parquet", **options)
    stored = [row for path in sorted(folder.iterdir()) for row in pq.read_table(path).to_pylist()]
    words = sorted({row.get("text") for row in stored} - {None})
    expected_for = {"text": lambda cell: 1 if cell is None else 3 + words.index(cell), "lists": lambda cell: cell or []}
    names = sorted(stored[0])
    expected = [tuple(expected_for.get(name, lambda cell: cell or 0)(row[name]) for name in names) for row in stored]
    steps = [tabular.Categorify(name) if name == "text" else tabular.FillNull(0, name) for name in names]
    loader = Loader(tabular.spec(folder, transforms=steps, window=2, drop_last=False), size)
    indices, batches = list(loader.sampler), [features for features, _ in loader]
    assert [row for batch in batches for row in rows_of(batch)] == [expected[index] for index in indices]
    assert len({str({name: column.dtype for name, column in batch.items()}) for batch in batches}) == 1


def test_types_that_cannot_be_joined_are_named(tmp_path):
    for name, (first, second), message in [
        ("kinds", ([1], ["a"]), "int64 in .*0.parquet, but string in .*1.parquet"),
        ("rounded", ([0.5], [2**53 + 1]), "1.parquet: column 'x' is int64, and cannot become the double"),
        ("nulls", ([1], [None]), "'x' has nulls.*FillNull"),
    ]:
        (tmp_path / name).mkdir()
        for number, cells in enumerate([first, second]):
            pq.write_table(pa.table({"x": cells}), tmp_path / f"{name}/{number}.parquet")
        with pytest.raises(DataError, match=message):
            (whole if name == "rounded" else len)(tabular.spec(tmp_path / name))


def test_other_readers_widen_types_too(tmp_path):
    for number, kind in enumerate(["i1", "i8"]):
        values = np.array([1000 * number], kind)
        pq.write_table(pa.table({"x": values}), tmp_path / f"{number}.parquet")
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["x"] = values
    assert whole(hdf5.spec(tmp_path / "*.h5", keys="x"))["x"].tolist() == [0, 1000]
    assert whole(huggingface.spec(str(tmp_path / "*.parquet")))["x"].tolist() == [0, 1000]


MODES = {
    "png": ["1", "L", "LA", "P", "RGB", "RGBA"],
    "tiff": ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr"],
    "jpg": ["L", "RGB", "CMYK"],
    "webp": ["RGB", "RGBA"],
    "bmp": ["1", "L", "P", "RGB"],
    "gif": ["L", "P"],
    "ppm": ["1", "L", "RGB"],
}


def save_alone(folder, picture, suffix, **options):
    (folder / "class").mkdir()
    picture.save(folder / f"class/a.{suffix}", **options)
    return folder / f"class/a.{suffix}"


def loaded(folder, **options):
    spec = imagefolder.spec(folder, transform=np.array, **options)._replace(prefetch_fn=None)
    return whole(spec)[0][0].permute(1, 2, 0).numpy()


@settings(max_examples=200)
@given(
    form=st.sampled_from([(suffix, mode) for suffix, modes in MODES.items() for mode in modes]),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    orientation=st.integers(0, 9),
)
def test_image_modes_read_as_in_pillow(fresh, form, size, orientation):
    (suffix, mode), folder, exif = form, fresh(), Image.Exif()
    exif[0x112] = min(8, max(1, orientation)) if suffix == "tiff" else orientation
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).convert(mode)
    with save_alone(folder, picture, suffix, exif=exif).open("rb") as stream:
        try:
            expected = np.array(ImageOps.exif_transpose(Image.open(stream)).convert("RGB"))
        except OSError:
            with pytest.raises(DataError, match="a.tiff"):
                loaded(folder)
            return
    assert np.array_equal(loaded(folder), expected)


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(("suffix", "dtype"), [*itertools.product(["png", "tif"], ["<u2", ">u2"]), ("pgm", "<u2")])
def test_16_bits_of_grey_become_8(tmp_path, suffix, dtype):
    save_alone(tmp_path, Image.fromarray((RAMP * 257).astype(dtype)), suffix)
    assert np.array_equal(loaded(tmp_path)[..., 0], RAMP)


@pytest.mark.parametrize(("dtype", "black", "white"), [("i4", 0, 255), ("i4", -1020, 1020), ("f4", 0, 1)])
def test_32_bits_of_grey_need_their_range(tmp_path, dtype, black, white):
    save_alone(tmp_path, Image.fromarray((black + RAMP * (white - black) / 255).astype(dtype)), "tif")
    with pytest.raises(DataError, match=f"a.tif holds .* from {black} to {white}.* pixel_range.$"):
        loaded(tmp_path)
    assert np.array_equal(loaded(tmp_path, pixel_range=(black, white))[..., 0], RAMP)


def test_16_bits_that_would_be_black_are_refused(tmp_path):
    save_alone(tmp_path, Image.fromarray(RAMP.astype("u2")), "png")
    with pytest.raises(DataError, match=f"{tmp_path}.* uses only 8 of its 16 bits"):
        loaded(tmp_path)
    assert np.array_equal(loaded(tmp_path, pixel_range=(0, 255))[..., 0], RAMP)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@settings(max_examples=150)
@given(suffix=st.sampled_from(["png", "jpg", "webp"]), at=st.integers(6, 60), byte=st.integers(0, 255))
def test_damaged_exif_never_stops_whole_pixels(fresh, suffix, at, byte):
    exif, folder = Image.Exif(), fresh()
    exif.update({0x112: 6, 0x11A: 72.0, 0x10F: "maker"})
    block = bytearray(exif.tobytes())
    block[at % len(block)] = byte
    save_alone(folder, Image.new("RGB", (4, 6), "white"), suffix, exif=bytes(block))
    assert loaded(folder).min() > 250
