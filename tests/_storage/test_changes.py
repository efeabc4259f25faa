"""Files that change or are damaged, and machines that run out."""

import os
import pickle
import resource
import shutil
import time

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cases import pairs_file, write_lines, write_pictures
from support import Noisy, global_batches, invoke, no_warnings, on_ranks, spec_of, whole, write_h5
from writers import write_tars

from loaderspec import DataError, DataWarning, Loader
from loaderspec._formats import budget
from loaderspec._storage import File, fingerprint, inputs
from loaderspec.datasets import hdf5, imagefolder, mapped, tabular, tokens, translation, webdataset


def write_chunks(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=values, chunks=(1,), compression="gzip")


FORMATS = {
    "a.npy": (np.save, lambda path: tokens.spec(path, max_seq_len=2)),
    "a.bin": (lambda path, values: values.tofile(path), lambda path: tokens.spec(path, max_seq_len=2)),
    "a.h5": (lambda path, values: write_h5(path, data=values), lambda path: hdf5.spec(path, keys="data")),
    "chunks.h5": (write_chunks, lambda path: hdf5.spec(path, keys="data")),
    "a.parquet": (lambda path, values: pq.write_table(pa.table({"x": values}), path, row_group_size=4), tabular.spec),
}


@pytest.mark.parametrize("change", ["replaced", "cut short", "deleted"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_changes_during_a_run_is_named_and_is_no_bad_row(tmp_path, name, change):
    (write, make), path = FORMATS[name], tmp_path / name
    write(path, np.arange(200, dtype="u2"))
    batches = iter(Loader(make(path)._replace(shuffle=False), 2, prefetch_factor=0, max_bad_rows=1000))
    next(batches)
    if change == "replaced":
        write(tmp_path / f"new-{name}", np.arange(300, dtype="u4"))
        (tmp_path / f"new-{name}").replace(path)
    else:
        path.unlink() if change == "deleted" else os.truncate(path, 10)
    with pytest.raises(DataError, match=f"{name} was {'deleted' if change == 'deleted' else 'replaced'}") as caught:
        list(batches)
    assert "Repair" not in str(caught.value)


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_bytes_written_again_are_no_change(tmp_path, name):
    (write, make), path = FORMATS[name], tmp_path / name
    write(path, np.arange(200, dtype="u2"))
    spec, data = make(path), path.read_bytes()
    expected = global_batches(spec, 8)
    os.utime(path, (0, 1))
    assert global_batches(spec, 8) == expected
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(DataError, match="was replaced or changed"):
        global_batches(spec, 8)


def rewrite_unnoticed(path, data):
    """In place, with the size and the date kept. It waits out a coarse clock's tick."""
    before = path.stat()
    assert len(data) == before.st_size
    time.sleep(0.02)
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_tars_index_does_not_outlive_it(tmp_path):
    texts = {"old": ["cat", "a long one"], "new": ["a longer one", "dog"]}
    old, new = (write_tars(tmp_path / name, [{"txt": text} for text in texts[name]], 2) / "00.tar" for name in texts)
    assert whole(webdataset.spec(old))["txt"] == texts["old"]
    rewrite_unnoticed(old, new.read_bytes())
    assert whole(webdataset.spec(old))["txt"] == texts["new"]


def test_what_is_prepared_of_a_large_file_does_not_outlive_an_edit_between_its_probes(tmp_path, monkeypatch):
    for module in fingerprint, inputs:
        monkeypatch.setattr(module, "HASHED_WHOLE_BYTES", 100)
    path = write_lines(tmp_path / "a.csv", ["x", *["1"] * 9000, "2", *["1"] * 9000])
    assert whole(tabular.spec(path))[0]["x"].max() == 2
    rewrite_unnoticed(path, path.read_bytes().replace(b"2", b"3"))
    assert whole(tabular.spec(path))[0]["x"].max() == 3


def test_a_folders_list_does_not_outlive_it(tmp_path):
    before = len(imagefolder.spec(write_pictures(tmp_path, 4)).dataset)
    picture = min((tmp_path / "train").rglob("*.jpg"))
    status = picture.parent.stat()
    time.sleep(0.02)
    picture.with_stem("another").write_bytes(picture.read_bytes())
    os.utime(picture.parent, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(imagefolder.spec(tmp_path).dataset) == before + 1


def test_a_file_in_use_whose_date_is_kept_is_still_watched(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(b"old")
    small, large = File(path).pinned(), File(path).pinned()
    small.note_bytes()
    path.chmod(0o700)
    with no_warnings():
        assert small.read() == large.read() == b"old"
    rewrite_unnoticed(path, b"new")
    with pytest.raises(DataError, match="was replaced or changed"):
        small.read()
    with pytest.warns(DataWarning, match="was touched while it was in use"):
        large.read()
    time.sleep(0.02)
    shutil.copy2(path, tmp_path / "copy").replace(path)
    with pytest.raises(DataError, match="was replaced or changed"):
        large.read()


def cached_specs(folder):
    table = write_lines(folder / "a.csv", ["city,x", "Oslo,1", "Lima,2"])
    transforms = [tabular.Categorify(), tabular.Normalize("x")]
    pictures = imagefolder.spec(folder / "pictures", crop_size=2, train=False)
    return [translation.spec(pairs_file(folder)), tabular.spec(table, transforms=transforms), pictures]


@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted"])
def test_any_damaged_file_in_the_cache_is_made_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("LOADERSPEC_CACHE", str(tmp_path / "cache"))
    write_pictures(tmp_path / "pictures", 2)
    expected = repr(list(map(whole, cached_specs(tmp_path))))
    paths = sorted(tmp_path.glob("cache/*/*"))
    assert len(paths) > 15
    for path in paths:
        content = path.read_bytes()
        path.unlink()
        if damage != "deleted":
            path.write_bytes(
                content[: len(content) // 2] if damage == "cut" else content[:-1] + bytes([content[-1] ^ 1])
            )
        with pytest.warns(UserWarning, match="in the cache, is damaged"):
            assert repr(list(map(whole, cached_specs(tmp_path)))) == expected
    with no_warnings():
        cached_specs(tmp_path)


@pytest.mark.parametrize("which", [0, 1], ids=["text", "table"])
def test_clearing_the_cache_under_a_run_is_named(tmp_path, monkeypatch, which):
    monkeypatch.setenv("LOADERSPEC_CACHE", str(tmp_path / "cache"))
    write_pictures(tmp_path / "pictures", 2)
    sent_to_a_worker = pickle.dumps(cached_specs(tmp_path)[which])
    invoke("cache", "--clear")
    with pytest.raises(DataError, match="was cleared from the cache while it was in use. Run again"):
        list(Loader(pickle.loads(sent_to_a_worker), 1, max_bad_rows=1000))


def test_more_files_than_may_be_mapped_are_all_read(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_MOST_MAPPED_FILES", len(budget._mapped_files) + 5)
    for number in range(40):
        np.full(4, number, "u2").tofile(tmp_path / f"{number:02}.bin")
    spec = tokens.spec(tmp_path, max_seq_len=4)
    assert whole(spec)["input_ids"][:, 0].tolist() == list(range(39))
    with open("/proc/self/maps") as mappings:
        assert mappings.read().count(str(tmp_path)) < 20


@pytest.mark.parametrize("kind", ["pictures", *FORMATS])
def test_a_lack_of_descriptors_is_not_blamed_on_the_data(tmp_path, kind):
    def main():
        if kind == "pictures":
            spec = imagefolder.spec(write_pictures(tmp_path))
        else:
            FORMATS[kind][0](tmp_path / kind, np.arange(200, dtype="u2"))
            spec = FORMATS[kind][1](tmp_path / kind)
        loader = Loader(spec, 2, prefetch_factor=0, max_bad_rows=1000)
        len(loader)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            loader.peek()
        except DataError as error:
            return str(error)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    [message] = on_ranks(1, main)
    assert "ulimit -n" in message
    assert "Repair" not in message


def test_a_full_disk_is_named_and_leaves_nothing_in_the_cache(tmp_path):
    path = pairs_file(tmp_path)

    def main():
        os.environ["LOADERSPEC_CACHE"] = str(tmp_path / "cache")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        for make in translation.spec, lambda path: tabular.spec(path, transforms=[tabular.Categorify()]):
            with pytest.raises(DataError, match="Cannot write .*LOADERSPEC_CACHE.*File too large"):
                make(path)

    on_ranks(1, main)
    assert not list(tmp_path.glob("cache/*/*"))


def fail(_):
    raise KeyError("oops")


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: imagefolder.spec(write_pictures(folder), transform=fail),
        lambda folder: tabular.spec(pa.table({"x": [1, 2]}), transforms=[fail]),
        lambda folder: mapped.spec(spec_of(Noisy(2)), function=fail),
    ],
)
def test_a_users_function_is_blamed_for_its_own_error(tmp_path, make):
    with pytest.raises(DataError, match="Row .* raised KeyError: 'oops'. Mend that function"):
        whole(make(tmp_path))
