import resource

import h5py
import hdf5plugin
import numpy as np
import pytest
from support import on_ranks, write_h5

from loaderspec import DataError, Loader
from loaderspec._formats import hdf5 as _hdf5_arrays
from loaderspec.datasets import hdf5

LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (3, 4, 2)},
    "gzip rows": {"chunks": (1, 4, 2), "compression": "gzip"},
    "gzip blocks": {"chunks": (7, 4, 2), "compression": "gzip", "shuffle": True},
    "gzip tiles": {"chunks": (7, 3, 1), "compression": "gzip"},
    "checksummed": {"chunks": (2, 4, 2), "compression": "gzip", "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "zstd": {"chunks": (5, 4, 2), **hdf5plugin.Zstd()},
    "resizable": {"chunks": (1, 4, 2), "maxshape": (None, 4, 2), "compression": "gzip"},
}


def assert_reads_like_h5py(path, key="x"):
    loader = Loader(hdf5.spec(path, keys=[key], drop_last=False), 6)
    with h5py.File(path) as file:
        expected = file[key][:][list(loader.sampler)]
    batches = [batch[key] for batch in loader]
    for name in expected.dtype.names or [None]:
        wanted = expected[name] if name else expected
        found = np.concatenate([np.asarray(batch[name] if name else batch) for batch in batches])
        assert found.tolist() == wanted.tolist()
        assert wanted.dtype.kind in "OS" or found.dtype == wanted.dtype.newbyteorder("=")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["<u2", ">i4", ">f8", "f2", "?"])
@pytest.mark.parametrize("userblock", [0, 512])
@pytest.mark.parametrize("written", [20, 9, 0])
def test_every_layout_reads_as_in_h5py(tmp_path, layout, dtype, userblock, written):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock) as file:
        dataset = file.create_dataset("x", (20, 4, 2), dtype, fillvalue=1, **LAYOUTS[layout])
        if written:
            dataset[:written] = np.arange(written * 8).reshape(-1, 4, 2).astype(dtype)
    assert_reads_like_h5py(tmp_path / "a.h5")


def test_virtual_external_and_unusual_datasets(tmp_path):
    write_h5(tmp_path / "source.h5", x=np.arange(24).reshape(8, 3))
    layout = h5py.VirtualLayout((12, 3), "i8")
    layout[2:10] = h5py.VirtualSource(str(tmp_path / "source.h5"), "x", (8, 3))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
        file["linked"] = h5py.ExternalLink(str(tmp_path / "source.h5"), "x")
        file.create_dataset("outside", data=np.arange(9), external=[(str(tmp_path / "raw"), 0, 72)])
        file["group/text"] = ["a", "bcd", "é"]
        file.create_dataset("arrays", (5,), np.dtype(("i4", (2,))))[...] = np.arange(10).reshape(5, 2)
        skipping = file.create_dataset("skipping", (2, 4), "u1", chunks=(1, 4), compression="gzip")
        skipping.id.write_direct_chunk((1, 0), b"abcd", filter_mask=1)
    for key in "virtual", "linked", "outside", "group/text", "arrays", "skipping":
        assert_reads_like_h5py(tmp_path / "a.h5", key)


def test_real_files_read_as_in_h5py(real_data):
    read = 0
    for name in "blosc_bigendian.h5", "matlab_file.mat", "smpl_compound_chunked.h5", "smpl_i32be.h5":
        with h5py.File(real_data / "hdf5" / name) as file:
            keys = [key for key in file if isinstance(file[key], h5py.Dataset)]
        for key in keys:
            assert_reads_like_h5py(real_data / "hdf5" / name, key)
            read += 1
    assert read >= 7


def test_chunks_read_the_same_before_and_after_they_are_indexed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (3000, 2), "i4", chunks=(1, 2), compression="gzip")[:2500] = np.arange(2500)[:, None]
    assert_reads_like_h5py(tmp_path / "a.h5")


@pytest.mark.parametrize("cache", [256 << 20, 1000])
def test_a_large_chunk_is_decoded_about_once(tmp_path, monkeypatch, cache):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(20_000), chunks=(100,), compression="gzip")
    calls, inflate = [], _hdf5_arrays._inflate
    monkeypatch.setattr(_hdf5_arrays, "_inflate", lambda *given: calls.append(1) or inflate(*given))
    monkeypatch.setattr(_hdf5_arrays, "_SHUFFLED_IN_CACHE_BYTES", cache)
    # On one thread: with chunks this small, two can be several windows apart, by an amount that the scheduler decides.
    rows = np.concatenate([batch["x"] for batch in Loader(hdf5.spec(tmp_path, keys="x"), 32, num_workers=1)])
    assert np.array_equal(np.sort(rows), np.arange(20_000))
    assert 200 <= len(calls) <= 220


@pytest.mark.slow
def test_2000_files_need_few_descriptors(tmp_path):
    kinds = [{}, {"compression": "gzip", "chunks": (1,)}, {"compression": "lzf"}]
    for index in range(2000):
        with h5py.File(tmp_path / f"{index:04}.h5", "w") as file:
            file.create_dataset("x", data=[2 * index, 2 * index + 1], **kinds[index % 3])

    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        loader = Loader(hdf5.spec(tmp_path, keys="x"), 500)
        return sorted(row for batch in loader.epochs(2) for row in batch["x"].tolist()), loader.state_dict()

    assert on_ranks(1, main)[0][0] == sorted([*range(4000)] * 2)


def test_bad_files_are_named(tmp_path):
    good = write_h5(tmp_path / "good.h5", x=np.zeros((900, 3)), y=np.zeros(4), scalar=1)
    (tmp_path / "cut.h5").write_bytes(good.read_bytes()[:5000])
    (tmp_path / "text.h5").write_text("hello")
    (tmp_path / "empty").mkdir()
    wide = write_h5(tmp_path / "wide.h5", x=np.zeros((9, 4)))
    for path, keys, message in [
        (tmp_path / "gone.h5", "x", "gone.h5: no such file"),
        (tmp_path / "cut.h5", "x", "cut.h5 is truncated"),
        (tmp_path / "text.h5", "x", "text.h5 is not an HDF5 file"),
        (tmp_path / "empty", "x", "empty has no data files"),
        (good, "z", "good.h5 has no array 'z'. Its keys are: scalar, x, y"),
        (good, "scalar", "is a scalar"),
        (good, ["x", "y"], "differ in their rows"),
        ([good, wide], "x", r"good.h5 .*\(900, 3\).*wide.h5 .*\(9, 4\)"),
        ([good, good], "x", "named twice"),
    ]:
        with pytest.raises(DataError, match=message):
            hdf5.spec(path, keys=keys)


def test_a_corrupt_chunk_is_named_by_row_and_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=np.ones((9, 50)), chunks=(1, 50), compression="gzip")
        dataset.id.write_direct_chunk((6, 0), b"not deflate")
    with pytest.raises(DataError, match=r"Row 6 \(.*a.h5, row 6\) could not be read"):
        list(Loader(hdf5.spec(tmp_path, keys="x"), 3))
