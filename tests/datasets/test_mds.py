"""MDS, against Streaming's own writer and reader."""

import io
import json
import os
import re
from decimal import Decimal

import numpy as np
import pytest
import torch
from cases import pixels
from PIL import Image
from support import global_batches, invoke, no_warnings, on_ranks, whole
from writers import numbered_ids, plain, write_mds, write_mds_tokens

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import imagefolder, mds, mixture, split, tokens

NUMBERS = [
    f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64) if kind[0] + str(bits) != "f8"
]


def pictures(count):
    return [Image.fromarray(pixels(8, 8 + width, 3)) for width in range(count)]


def as_jpeg(picture):
    picture.save(stream := io.BytesIO(), "JPEG")
    return bytearray(stream.getvalue())


VALUES = {
    "bytes": lambda row: b"\0\xff" * row,
    "str": lambda row: "é\n" * row,
    "json": lambda row: {"a": [row, None]},
    "int": lambda row: -(2**40) + row,
    "str_int": lambda row: 10**12 + row,
    "str_float": lambda row: row / 7,
    "str_decimal": lambda row: Decimal(row) / 8,
    "ndarray": lambda row: np.arange(300 * row + 2, dtype=NUMBERS[row]).reshape(2, -1),
    "ndarray:int16": lambda row: np.arange(row + 1, dtype=np.int16),
    "ndarray:float32:2,3": lambda row: np.full((2, 3), row, np.float32),
    "pil": lambda row: Image.fromarray(pixels(3, 2 + row)),
    "png": lambda row: Image.fromarray(pixels(3, 2 + row, 4)),
    "jpeg": lambda row: Image.fromarray(pixels(9, 2 + row, 3)),
    **dict.fromkeys(("list[pil]", "list[png]", "list[jpeg]"), lambda row: pictures(1 + row % 3)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), lambda row: list(map(as_jpeg, pictures(1 + row % 3)))),
    "pkl": lambda row: {row, "a"},
    **{name: lambda row, name=name: np.dtype(name).type(row + 100) for name in NUMBERS},
}


def rows_seen(path, **options):
    seen = []
    whole(mds.spec(path, transform=lambda row: seen.append(row) or 0, **options))
    return seen


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def test_every_encoding_reads_as_streaming_reads_it(tmp_path):
    from streaming import LocalDataset
    from streaming.base.format.mds.encodings import get_mds_encodings

    assert get_mds_encodings() <= VALUES.keys()
    rows = [{name: value(row) for name, value in VALUES.items()} for row in range(11)]
    write_mds(tmp_path, {name: name for name in VALUES}, rows, size_limit=40_000)
    theirs = LocalDataset(str(tmp_path))
    for number, ours in enumerate(rows_seen(tmp_path, allow_pickle=True)):
        expected = {**theirs[number], "int": np.int64(theirs[number]["int"])}
        assert {name: plain(value) for name, value in ours.items()} == {n: plain(v) for n, v in expected.items()}
    assert number == 10


def test_a_batch_stacks_what_it_can(tmp_path):
    columns = {name: name for name in ("int", "str", "json", "ndarray:float32:2,3", *NUMBERS)}
    write_mds(tmp_path, columns, [{name: VALUES[name](row) for name in columns} for row in range(3)])
    batch = whole(mds.spec(tmp_path))
    assert (batch["int"].dtype, batch["ndarray:float32:2,3"].shape) == (torch.int64, (3, 2, 3))
    assert (batch["str"], batch["json"]) == (["", "é\n", "é\né\n"], [{"a": [row, None]} for row in range(3)])
    assert all(batch[name].tolist() == [100, 101, 102] for name in NUMBERS)
    assert list(whole(mds.spec(tmp_path, columns="str"))) == ["str"]
    with pytest.raises(DataError, match="no column 'jsn'. Did you mean 'json'"):
        mds.spec(tmp_path, columns=["jsn"])


@pytest.mark.parametrize("compression", [None, "zstd", "zstd:12", "gz", "br", "bz2", "snappy"])
@pytest.mark.parametrize("order", ["full", "blocks"])
def test_every_compression(tmp_path, compression, order):
    ids = numbered_ids(50, 7)
    write_mds_tokens(tmp_path, ids, size_limit=600, compression=compression, hashes=["sha1", "xxh64"])
    assert whole(mds.spec(tmp_path, order=order))["tokens"].tolist() == ids.tolist()
    shuffled = global_batches(tokens.spec(tmp_path, order=order), 10)
    assert sorted(row[1] for batch in shuffled for row in batch) == ids.tolist()


def test_merged_indexes_and_globs(tmp_path):
    from streaming.base.util import merge_index

    ids = numbered_ids(36, 3)
    for number, part in enumerate(np.split(ids, 12)):
        write_mds_tokens(tmp_path / f"part{number}", part, compression="zstd" if number % 2 else None)
    assert whole(tokens.spec(tmp_path / "part*"))["input_ids"].tolist() == ids.tolist()
    with pytest.raises(DataError, match="has no index.json"):
        mds.spec(tmp_path)
    merge_index([str(tmp_path / f"part{number}/index.json") for number in range(11, -1, -1)], str(tmp_path))
    assert whole(tokens.spec(tmp_path))["input_ids"].tolist() == np.vstack(np.split(ids, 12)[::-1]).tolist()
    for path in tmp_path / "*", tmp_path / "**/index.json", [tmp_path, tmp_path / "part3"]:
        with pytest.raises(DataError, match="listed twice"):
            mds.spec(path)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_wrong_hash_is_named_and_is_no_bad_row(tmp_path, compression):
    write_mds_tokens(tmp_path, numbered_ids(50, 7), size_limit=600, hashes=["md5"], compression=compression)
    [shard] = tmp_path.glob("shard.00001.*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    with pytest.raises(DataError, match=r"shard.00001.mds\S* has the md5 hash \w+, but its index says"):
        list(Loader(tokens.spec(tmp_path), 5, max_bad_rows=100))
    if compression is None:
        assert len(whole(tokens.spec(tmp_path, check_hashes=False))["input_ids"]) == 50


def test_an_unknown_hash_is_refused_only_if_it_is_needed(tmp_path):
    write_mds_tokens(tmp_path, numbered_ids(50, 7), hashes=["md5"])
    edit_index(tmp_path, lambda index: index["shards"][0]["raw_data"]["hashes"].update(xxh9="0"))
    assert len(whole(tokens.spec(tmp_path))["input_ids"]) == 50
    edit_index(tmp_path, lambda index: index["shards"][0]["raw_data"]["hashes"].pop("md5"))
    with pytest.raises(DataError, match="'xxh9', which is not known. Set check_hashes=False"):
        whole(tokens.spec(tmp_path))
    assert len(whole(tokens.spec(tmp_path, check_hashes=False))["input_ids"]) == 50


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "shard.00001.mds").unlink(), "shard.00001.mds does not exist, but its index lists"),
        (lambda folder: os.truncate(folder / "shard.00001.mds", 99), "shard.00001.mds is truncated.*99 bytes"),
        (lambda folder: edit_index(folder, lambda index: index["shards"][0].update(samples=3)), "its index says 3"),
        (lambda folder: edit_index(folder, lambda index: index.update(version=3)), "version 3"),
        (lambda folder: edit_index(folder, lambda index: index["shards"].append(index["shards"][0])), "twice"),
        (lambda folder: edit_index(folder, lambda index: index["shards"][0].pop("raw_data")), "not an index of MDS"),
        (lambda folder: edit_index(folder, lambda index: index["shards"][1].update(column_names=["x"])), "columns"),
        (
            lambda folder: edit_index(folder, lambda index: index["shards"][0]["raw_data"].update(basename="../x")),
            "must lie within its folder",
        ),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    damage(write_mds_tokens(tmp_path, numbered_ids(50, 7), size_limit=600))
    with pytest.raises(DataError, match=message):
        list(Loader(mds.spec(tmp_path), 5, max_bad_rows=100))


def test_pickles_are_refused_unless_allowed_or_left_out(tmp_path):
    write_mds(tmp_path, {"a": "int", "b": "pkl"}, [{"a": 1, "b": {2}}])
    with pytest.raises(DataError, match="column 'b' holds pickles.*allow_pickle=True"):
        mds.spec(tmp_path)
    assert whole(mds.spec(tmp_path, columns=["a"]))["a"].tolist() == [1]
    assert whole(mds.spec(tmp_path, allow_pickle=True))["b"] == [{2}]


def test_tokens_as_bytes_need_their_type(tmp_path):
    ids = numbered_ids(9, 8)
    for dtype in "int64", "uint16":
        write_mds(tmp_path / dtype, {"tokens": "bytes"}, [{"tokens": row.astype(dtype).tobytes()} for row in ids])
    with no_warnings():
        assert whole(tokens.spec(tmp_path / "int64"))["input_ids"].tolist() == ids.tolist()
        assert whole(tokens.spec(tmp_path / "uint16", dtype="uint16"))["input_ids"].tolist() == ids.tolist()
    with pytest.raises(DataError, match="not tokens of int64. Set dtype"):
        whole(tokens.spec(tmp_path / "uint16"))


def test_rows_of_tokens_are_padded_or_cut(tmp_path):
    rows = [{"tokens": np.arange(1, length + 1, dtype=np.uint16), "id": "x" * length} for length in (2, 3, 4)]
    write_mds(tmp_path, {"tokens": "ndarray:uint16", "id": "str"}, rows)
    batch = whole(tokens.spec(tmp_path, max_seq_len=3, truncate=True))
    assert batch["labels"].tolist() == [[1, 2, -100], [1, 2, 3], [1, 2, 3]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1], [1, 1, 1]]
    with pytest.raises(DataError, match="differ in length.*Set max_seq_len"):
        whole(tokens.spec(tmp_path))


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("encoding", ["png", "bytes"])
def test_pictures_are_treated_as_in_a_folder(tmp_path, encoding, train):
    rows = []
    for number, picture in enumerate(map(Image.fromarray, pixels(6, 20, 30, 3))):
        for name in "train", "val":
            (path := tmp_path / f"folder/{name}/{number // 3}/{number}.png").parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
        rows.append({"x": picture if encoding == "png" else path.read_bytes(), "y": number // 3})
    write_mds(tmp_path / "mds", {"x": encoding, "y": "int"}, rows)
    folder, options = imagefolder.spec(tmp_path / "folder", crop_size=8, train=train), {"crop_size": 8, "train": train}
    for more in {}, {"label_col": "y"}, {"transform": lambda row: {"a": row["x"], "b": row["y"]}}:
        assert global_batches(mds.spec(tmp_path / "mds", image_cols="x", **options, **more), 3) == global_batches(
            folder, 3
        )
    labelled = mds.spec(tmp_path / "mds", image_cols="x", label_col="y", **options)
    images, labels = next(iter(Loader(mixture.spec([labelled, folder], weights=[1, 1]), 12)))
    assert (images.dtype, sorted(labels.tolist())) == (torch.float32, [0] * 6 + [1] * 6)


def test_a_classifier_trains_from_a_yaml_with_randaugment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"x": Image.fromarray(picture), "y": row % 2} for row, picture in enumerate(pixels(4, 20, 30, 3))]
    write_mds(tmp_path / "mds", {"x": "jpeg", "y": "int"}, rows)
    (tmp_path / "run.yaml").write_text(
        "{max_duration: 1ba, global_train_batch_size: 4, seed: 1, model: {name: resnet56_cifar10, num_classes: 2},"
        "optimizer: {name: sgd, lr: 0.1}, train_loader: {name: mds, dataset: {path: mds, crop_size: 8, label_col: y}}}"
    )

    def train(*overrides):
        result = invoke("train", "run.yaml", "progress_bar=false", *overrides)
        assert result.exit_code == 0, (result.output, result.exception)
        return re.search(r"weights hash: \w+", result.output)[0]

    assert on_ranks(1, train) != on_ranks(1, train, "algorithms.randaugment={}")


def test_unlike_pictures_ask_for_a_crop(tmp_path):
    write_mds(tmp_path, {"photo": "png"}, [{"photo": Image.fromarray(pixels(4, width, 3))} for width in (5, 6)])
    with pytest.raises(DataError, match="shape of 'photo'.*set crop_size"):
        whole(mds.spec(tmp_path))
    with pytest.raises(DataError, match="augment does nothing"):
        mds.spec(tmp_path, augment=True)


def test_a_negative_label_is_never_trained_on(tmp_path):
    write_mds(tmp_path, {"x": "png", "y": "int"}, [{"x": pictures(1)[0], "y": label} for label in (0, -1)])
    with pytest.raises(DataError, match="Row 1 .*its label is -1"):
        whole(mds.spec(tmp_path, crop_size=4, label_col="y"))


@pytest.mark.parametrize("order", ["full", "blocks"])
def test_folders_may_differ_in_their_other_columns(tmp_path, order):
    ids, extras = numbered_ids(3, 4), [{"a": ("str", "one")}, {"z": ("int", 7), "a": ("int", 1)}, {"a": ("str", "")}]
    for number, extra in enumerate(extras):
        row = {"tokens": ("ndarray:int32", ids[number]), "n": ("int", number), **extra}
        write_mds(tmp_path / str(number), {name: row[name][0] for name in row}, [{name: row[name][1] for name in row}])
    with no_warnings():
        batch = whole(mds.spec(tmp_path / "*", columns=["n", "tokens"], order=order))
        assert whole(tokens.spec(tmp_path / "*", order=order))["input_ids"].tolist() == ids.tolist()
    assert (batch["n"].tolist(), batch["tokens"].tolist()) == ([0, 1, 2], ids.tolist())
    for columns, message in (["z"], "the column 'z', which .* lacks"), (None, "the column 'a' as (int|str), and"):
        with pytest.raises(DataError, match=message):
            mds.spec(tmp_path / "*", columns=columns)


def test_an_extra_column_is_left_out_and_columns_may_come_in_any_order(tmp_path):
    write_mds(tmp_path / "0", {"a": "int", "b": "int", "c": "str"}, [{"a": 1, "b": 2, "c": "more"}])
    write_mds(tmp_path / "1", {"a": "int", "b": "int"}, [{"a": 4, "b": 3}])
    edit_index(tmp_path / "1", lambda index: index["shards"][0].update(column_names=["b", "a"]))
    with pytest.warns(DataWarning, match="the column 'c'.*left out"):
        batch = whole(mds.spec(tmp_path / "*"))
    assert {name: values.tolist() for name, values in batch.items()} == {"a": [1, 3], "b": [2, 4]}


def test_markers_under_a_glob_are_passed_over_and_shards_in_a_subfolder_are_not(tmp_path):
    for name in "0", "1", "0/later", "1/val":
        write_mds_tokens(tmp_path / name, numbered_ids(3, 3))
    (tmp_path / "_temporary").mkdir()
    for name in "_SUCCESS", ".DS_Store", "0_stats.json":
        (tmp_path / name).write_text("{}")
    with pytest.raises(DataError, match="later holds shards that .*index.json does not list"):
        mds.spec(tmp_path / "*")
    with no_warnings():
        assert len(mds.spec([tmp_path / "*", tmp_path / "0/later"]).dataset) == 9
        assert len(mds.spec(tmp_path / "0/index.json").dataset) == 3


def test_a_glob_that_would_misread_says_so(tmp_path):
    for name in "train", "val":
        write_mds_tokens(tmp_path / name, numbered_ids(3, 3))
    with pytest.raises(DataError, match="several splits: val/index.json beside train"):
        mds.spec(tmp_path / "*")
    (tmp_path / "val/index.json").unlink()
    with pytest.raises(DataError, match="val has no index.json of MDS shards, as .*train has"):
        tokens.spec(tmp_path / "*")
    with pytest.raises(DataError, match="typo: no such file or folder"):
        mds.spec(tmp_path / "typo")


def test_another_tools_index_beside_token_files_is_passed_over(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    (tmp_path / "index.json").write_text('{"shards": ["a.npy"]}')
    assert whole(tokens.spec(tmp_path, max_seq_len=2))["input_ids"].tolist() == [[0, 1], [2, 3]]


def test_a_split_is_stratified_without_decoding_pictures(tmp_path):
    write_mds(tmp_path, {"x": "bytes", "y": "int"}, [{"x": b"no picture", "y": row % 4} for row in range(40)])
    part = split.spec(mds.spec(tmp_path, image_cols="x"), fractions=[0.5, 0.5], part=0, stratify="y")
    assert len(part.dataset) == 20
    part = split.spec(mds.spec(tmp_path, columns="y"), fractions=[0.5, 0.5], part=0, stratify="y")
    assert np.bincount(whole(part)["y"]).tolist() == [5] * 4
