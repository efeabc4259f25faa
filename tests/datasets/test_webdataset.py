"""WebDataset's tars, against its own writer and reader."""

import hashlib
import io
import json
import os
import tarfile

import numpy as np
import pytest
from cases import pixels
from PIL import Image
from support import global_batches, no_warnings, whole
from writers import plain, write_tars

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import webdataset
from loaderspec.models.classifiers import mnist_classifier


def labelled(count):
    return [{"cls": row, "txt": f"row {row}"} for row in range(count)]


def write_tar(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(name)
            archive.addfile(member, io.BytesIO(name.encode()))
    return path


def write_index(folder, **changes):
    shards = [
        {"url": tar.name, "nsamples": 4, "filesize": len(data), "md5sum": hashlib.md5(data).hexdigest(), **changes}
        for tar in sorted(folder.glob("*.tar"))
        for data in [tar.read_bytes()]
    ]
    (folder / "index.json").write_text(json.dumps({"wids_version": 1, "shardlist": shards}))
    return folder / "index.json"


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_fields_read_as_webdataset_reads_them(tmp_path, suffix):
    from webdataset import WebDataset

    rows = [
        {
            **{"cls": row, "txt": "é" * row, "json": {"a": [row]}, "npy": np.arange(row), "pyd": {row}},
            **dict.fromkeys(("jpg", "mask.png"), Image.fromarray(pixels(9, 9 + row, 3))),
            **{"txt.gz": "packed", "bin": b"\xff"},
        }
        for row in range(7)
    ]
    pattern, seen = f"{write_tars(tmp_path, rows, 3, suffix)}/{{00..02}}{suffix}", []
    whole(webdataset.spec(pattern, allow_pickle=True, transform=lambda row: seen.append(row) or 0))
    for ours, theirs in zip(seen, WebDataset(pattern, shardshuffle=False).decode("pil"), strict=True):
        assert ours.keys() == {"__key__", *rows[0]}
        assert {name: plain(value) for name, value in ours.items()} == {name: plain(theirs[name]) for name in ours}


def test_braces_lists_globs_and_folders(tmp_path):
    write_tars(tmp_path, labelled(24), a_tar=2)
    for path, tars in [
        (tmp_path, range(12)),
        (f"{tmp_path}/{{08..10}}.tar", [8, 9, 10]),
        (f"{tmp_path}/0{{3,1}}.tar::{tmp_path}/11.tar", [3, 1, 11]),
        ([tmp_path / "1*.tar", f"{tmp_path}/00.tar"], [10, 11, 0]),
    ]:
        assert whole(webdataset.spec(path))["cls"].tolist() == [2 * tar + row for tar in tars for row in (0, 1)]
    for path, message in [
        (f"{tmp_path}/{{10..12}}.tar", "12.tar: no such file"),
        (f"{tmp_path}/{{00..01.tar", "braces do not match"),
        ("{0..9999}{0..9999}.tar", "names more than"),
        ("pipe:curl x", "none is run"),
    ]:
        with pytest.raises(DataError, match=message):
            webdataset.spec(path)


def test_a_key_ends_at_the_first_dot_of_the_name(tmp_path):
    names = ["./v1.2/a.TXT", "./v1.2/._a.TXT", "./v1.2/a.b.txt", "README", "__meta__/x.txt", "c.txt", "c.b.txt"]
    batch = whole(webdataset.spec(write_tar(tmp_path / "a.tar", names)))
    assert batch == {"__key__": ["./v1.2/a", "c"], "txt": [names[0], "c.txt"], "b.txt": [names[2], "c.b.txt"]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.txt", "a.txt"], "a.txt comes twice"),
        (["a.txt", "b.txt", "a.cls", "b.cls"], "the files of 'a' are not side by side"),
        (["README"], "holds no samples"),
        (["a.pkl"], "the field 'pkl' holds pickles"),
    ],
)
def test_tars_that_would_be_misread_are_refused(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        list(Loader(webdataset.spec(write_tar(tmp_path / "a.tar", names)), 1, max_bad_rows=9))


@pytest.mark.parametrize("size", [100, 1024, 2048, 2060])
def test_a_tar_that_was_cut_is_refused(tmp_path, size):
    os.truncate(write_tar(tmp_path / "a.tar", ["a.txt", "b.txt", "c.txt"]), size)
    with pytest.raises(DataError, match="a.tar: it is truncated"):
        webdataset.spec(tmp_path / "a.tar")


def test_a_sample_that_lacks_a_field_is_a_bad_row(tmp_path):
    write_tars(tmp_path, [*labelled(5), {"txt": "alone"}], a_tar=4)
    spec = webdataset.spec(tmp_path, columns=["cls"])
    with pytest.raises(DataError, match="01.tar, sample 1.*'00005' has the fields __key__, txt, and no 'cls'"):
        whole(spec)
    with pytest.warns(DataWarning):
        assert len(next(iter(Loader(spec, 6, max_bad_rows=1)))["cls"]) == 6


def test_an_index_is_held_against_the_tars(tmp_path):
    write_tars(tmp_path, labelled(12), a_tar=4)
    assert global_batches(webdataset.spec(write_index(tmp_path)), 4) == global_batches(webdataset.spec(tmp_path), 4)
    for change, message in [
        ({"nsamples": 5}, "has 4 samples, but its index says 5"),
        ({"nsamples": -4}, "-4 is no count"),
        ({"nsamples": float("inf")}, "inf is no count"),
        ({"filesize": 9}, "bytes, but its index says 9"),
        ({"md5sum": "00"}, "has the md5 hash"),
        ({"url": "gone.tar"}, "gone.tar"),
    ]:
        with pytest.raises(DataError, match=message):
            whole(webdataset.spec(write_index(tmp_path, **change)))


def test_remote_tars_are_counted_once_and_the_index_can_be_uploaded(tmp_path, bucket, new_cache):
    url = bucket.upload(write_tars(tmp_path, labelled(40), a_tar=4))
    with pytest.warns(DataWarning, match="every tar was downloaded") as caught:
        expected = global_batches(webdataset.spec(url, order="blocks"), 4)
    assert expected == global_batches(webdataset.spec(tmp_path, order="blocks"), 4)
    with open(str(caught[0].message).partition("upload ")[2].split()[0], "rb") as index:
        index_url = bucket.put("data/index.json", index.read())
    new_cache()
    bucket.relay.set()
    with no_warnings():
        spec = webdataset.spec(index_url, order="blocks")
    assert not [request for request in bucket.relay.requests() if ".tar" in request["path"]]
    assert global_batches(spec, 4) == expected


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "jpg"),
        ({"transform": dict}, "jpg"),
        ({"columns": "png;jpg"}, "png;jpg"),
        ({"image_cols": "png;jpg"}, "png;jpg"),
    ],
)
def test_pictures_of_several_kinds_are_one_column_in_every_batch(tmp_path, options, name):
    rows = [{kind: Image.new("L", (5, 5), 100 * row), "cls": row} for row, kind in enumerate(("jpg", "png", "png"))]
    write_tars(tmp_path, rows, a_tar=2)
    plain = {"crop_size": 4, "mean": [0], "std": [1 / 255], "shuffle": False, "drop_last": False}
    batches = Loader(webdataset.spec(tmp_path, **plain, **options), 2)
    assert [batch[name][:, 0, 0, 0].round().tolist() for batch in batches] == [[0, 100], [200]]
    images, labels = whole(webdataset.spec(tmp_path, crop_size=4, label_col="cls"))
    assert (images.shape, labels.tolist()) == ((3, 3, 4, 4), [0, 1, 2])
    with pytest.raises(DataError, match="no picture to crop among cls"):
        whole(webdataset.spec(tmp_path, crop_size=4, columns="cls"))


def test_every_batch_has_the_first_samples_fields(tmp_path):
    write_tars(tmp_path, [*labelled(2), {"cls": 2, "txt": "", "json": {}}, {"cls": 3}], a_tar=1)
    with pytest.warns(DataWarning, match="only some samples have json"):
        batches = list(Loader(webdataset.spec(f"{tmp_path}/0{{0..2}}.tar", shuffle=False), 1))
    assert [sorted(batch) for batch in batches] == [["__key__", "cls", "txt"]] * 3
    with pytest.raises(DataError, match="'00000' has no 'txt', as the first sample has"):
        list(Loader(webdataset.spec([tmp_path / "00.tar", write_tars(tmp_path / "more", [{"cls": 3}], 1)]), 1))


def test_notes_that_a_glob_matches_beside_tars_are_passed_over(tmp_path):
    write_tars(tmp_path, labelled(4), a_tar=2)
    for name in "_SUCCESS", ".00.tar.crc", "00_stats.json", "00.parquet":
        (tmp_path / name).write_text("{}")
    with no_warnings():
        assert whole(webdataset.spec(tmp_path / "*"))["cls"].tolist() == [0, 1, 2, 3]


def test_a_label_may_be_a_key_of_a_json_field(tmp_path):
    write_tars(tmp_path, [{"png": Image.fromarray(pixels(5, 5, 3)), "json": {"label": n}} for n in (3, 1)], a_tar=2)
    assert whole(webdataset.spec(tmp_path, crop_size=4, label_col="json.label"))[1].tolist() == [3, 1]
    with pytest.raises(DataError, match="Set the dataset's label_col"):
        mnist_classifier().forward(whole(webdataset.spec(tmp_path, crop_size=4)))
