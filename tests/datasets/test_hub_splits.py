"""Which split of a Hugging Face dataset is trained on, and which is scored."""

import json

import pytest
from cases import write_lines
from datasets import Dataset, DatasetDict
from PIL import Image
from support import whole

from loaderspec import DataError
from loaderspec._errors import NoHeldOutSplitError
from loaderspec.datasets import huggingface


def numbers(source, **options):
    return whole(huggingface.spec(source, **options))["x"].tolist()


def folder_of(folder, *names, unlabelled=()):
    """Each file has one row, whose x is the file's place among `names`."""
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        row = {"x": number} | ({} if name in unlabelled else {"label": 0})
        write_lines(path, [",".join(row), ",".join(map(str, row.values()))] if ".csv" in name else [json.dumps(row)])
    return folder


def splits(**labels):
    rows = ({"x": [at], "label": [label]} for at, label in enumerate(labels.values()))
    return DatasetDict(zip(labels, map(Dataset.from_dict, rows)))


def test_evaluation_takes_the_validation_split_or_a_labelled_test_split(tmp_path):
    splits(train=0, test=0, validation=0).save_to_disk(tmp_path)
    assert [numbers(tmp_path, train=train) for train in (True, False)] == [[0], [2]]
    assert numbers(tmp_path, train=False, split="train") == [0]
    assert numbers(splits(train=0, test=0, dev=0), train=False) == [2]
    assert numbers(splits(train_sft=0, test_sft=0), train=False) == [1]
    assert numbers(splits(train=0)["train"], train=False) == [0]
    for data in splits(train=0), splits(train=0, test=-1), splits(train=0, unsupervised=0):
        with pytest.raises(NoHeldOutSplitError, match="no validation split"):
            numbers(data, train=False)
    assert numbers(splits(train=0, test=-1), train=False, labelled=False) == [1]
    with pytest.raises(DataError, match="validation_a, validation_b. Set split"):
        numbers(splits(train=0, validation_a=0, validation_b=0), train=False)


@pytest.mark.parametrize(
    ("names", "training", "held_out"),
    [
        (["train.csv", "test.csv", "dev.csv"], [0], [2]),
        (["train_test_split/train.jsonl", "train_test_split/test.jsonl"], [0], [1]),
        (["train/a.jsonl", "train/more/b.jsonl", "val/a.jsonl"], [0, 1], [2]),
        (["trainSet.jsonl", "holdout.jsonl"], [0], [1]),
        (["a.jsonl", "b.jsonl"], [0, 1], [0, 1]),
    ],
)
def test_a_folders_files_are_told_apart_by_name(tmp_path, names, training, held_out):
    folder_of(tmp_path, *names)
    assert numbers(tmp_path) == numbers(tmp_path, split="train") == training
    assert numbers(tmp_path, train=False) == held_out


def test_a_folder_without_labelled_held_out_files_is_not_scored(tmp_path):
    for folder in (
        folder_of(tmp_path / "a", "train.csv"),
        folder_of(tmp_path / "b", "train.csv", "test.csv", unlabelled=["test.csv"]),
    ):
        with pytest.raises(NoHeldOutSplitError):
            numbers(folder, train=False)
    assert numbers(tmp_path / "a/train.csv", train=False) == [0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["data.jsonl", "holdout.jsonl"], "holdout.jsonl beside data.jsonl"),
        (["holdout.jsonl"], "no file named for the split 'train'"),
        (["train.jsonl", "extra.jsonl", "test.jsonl"], "extra.jsonl beside train.jsonl"),
        (["train/a.jsonl", "train/test.jsonl", "val/a.jsonl"], "train/test.jsonl beside train/a.jsonl"),
        (["train_1.jsonl", "train_2.csv"], "several formats"),
    ],
)
def test_the_training_split_takes_no_held_out_file_and_passes_over_no_other(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        numbers(folder_of(tmp_path, *names), split="train")


def test_a_named_file_has_no_splits(tmp_path):
    folder_of(tmp_path, "train.jsonl", "test.jsonl")
    with pytest.raises(DataError, match="is read whole, so split='test' cannot apply"):
        numbers(tmp_path / "test.jsonl", split="test")
    with pytest.raises(DataError, match="several splits"):
        numbers([tmp_path / "train.jsonl", tmp_path / "test.jsonl"], split="train")


def test_a_folder_of_pictures_is_not_read_for_its_notes(tmp_path):
    for name in "train/cat/1.png", "train/dog/1.png", "train/dog/2.png", "val/cat/1.png", "val/dog/1.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(tmp_path / name)
    write_lines(tmp_path / "notes.txt", ["Taken in May."])
    specs = (huggingface.spec(tmp_path, train=train, columns=["label"]) for train in (True, False))
    assert [whole(spec)["labels"].tolist() for spec in specs] == [[0, 1, 1], [0, 1]]


def test_the_hubs_layouts_and_slices_are_read(tmp_path):
    names = [f"data/{name}-00000-of-00001.jsonl" for name in ("train", "unsupervised", "test")]
    folder = folder_of(tmp_path / "shards", *names)
    assert [numbers(folder, split=split) for split in (None, "unsupervised", "test[:1]")] == [[0], [1], [2]]
    folder = folder_of(tmp_path / "card", "a.jsonl", "b.jsonl")
    files = [{"split": "train", "path": "b.jsonl"}, {"split": "validation", "path": "a.jsonl"}]
    write_lines(folder / "README.md", ["---", f"configs: {[{'config_name': 'default', 'data_files': files}]}", "---"])
    assert [numbers(folder, train=train) for train in (True, False)] == [[1], [0]]
    for name, data in splits(train=0, val=0).items():
        data.save_to_disk(tmp_path / "saved" / name)
    assert numbers(tmp_path / "saved", train=False) == [1]
