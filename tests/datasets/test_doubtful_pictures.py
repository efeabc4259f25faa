"""Folders of pictures that cannot be what was meant are refused, and ordinary ones are read."""

import pytest
from PIL import Image
from support import no_warnings, whole

from loaderspec import DataError
from loaderspec.datasets import imagefolder


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / name)
    return folder


TRAINING = "train/cat/1.png", "train/dog/1.png"


def test_validation_images_are_numbered_as_the_training_set_is(tmp_path):
    (tmp_path / "train/ant").mkdir(parents=True)
    with pytest.warns(UserWarning, match="has no images of cat"):
        spec = imagefolder.spec(pictures(tmp_path, *TRAINING, "val/dog/1.png"), train=False)
    assert whole(spec)[1].tolist() == [1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*TRAINING, "val/images/1.png"], r"has classes that .*train lacks \(images\)"),
        ([*TRAINING, "val/1.png", "test/cat/1.png", "test/dog/1.png"], "val has no class folders, so .*test is read"),
        (["train/1.png", "val/1.png"], "several splits.*Each is taken for a class"),
        (["cat/1.png", "Cat/1.png"], "differ only in case"),
        (["cat/1.png", "2.png"], "1 images in .* itself"),
    ],
)
def test_image_folders_that_are_not_classes_warn(tmp_path, names, message):
    with pytest.warns(UserWarning, match=message):
        imagefolder.spec(pictures(tmp_path, *names), train=False)


def test_a_validation_folder_without_classes_is_refused_and_a_class_may_be_called_train(tmp_path):
    with pytest.raises(DataError, match="val has no class folders"):
        imagefolder.spec(pictures(tmp_path / "a", *TRAINING, "val/1.png"), train=False)
    with no_warnings():
        assert imagefolder.spec(pictures(tmp_path / "b", "train/1.png", "tram/1.png")).dataset.label_names == [
            "train",
            "tram",
        ]


@pytest.mark.parametrize(
    ("folders", "doubt"),
    [(["cat/train", "cat/test", "dog/train"], "several splits"), (["all/a", "all/b"], "one class")],
)
def test_folders_within_a_class_are_noticed(tmp_path, folders, doubt):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / folder / "a.png")
    with pytest.warns(UserWarning, match=doubt):
        imagefolder.spec(tmp_path)
