"""Folders of pictures that cannot be what was meant are refused, and ordinary ones are read."""

import unicodedata

import numpy as np
import pytest
from PIL import Image, features
from support import no_warnings, whole, write_h5

from loaderspec import DataError, DataWarning, Loader
from loaderspec._data_subset import is_stored_by_class
from loaderspec.datasets import filtered, hdf5_images, imagefolder


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(folder / name)
    return folder


def read(path, **options):
    """Each row's file, from the folder above it, and its label."""
    with no_warnings():
        spec = imagefolder.spec(path, crop_size=4, **options)
    names = ["/".join(spec.dataset.locate(row).split("/")[-2:]) for row in range(len(spec.dataset))]
    return list(zip(names, whole(spec)[1].tolist()))


TRAINING = "train/cat/1.png", "train/dog/1.png"
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "éland") for form in ("NFC", "NFD"))


@pytest.mark.parametrize("path", [".", "val"])
def test_validation_images_are_numbered_as_the_training_set_is(tmp_path, path):
    (tmp_path / "train/ant").mkdir(parents=True)
    pictures(tmp_path, *TRAINING, f"train/{COMPOSED}/1.png", "val/dog/1.png", f"val/{DECOMPOSED}/1.png")
    assert read(tmp_path / path, train=False) == [("dog/1.png", 1), (f"{DECOMPOSED}/1.png", 2)]


@pytest.mark.parametrize(
    ("names", "message", "remedy", "labels"),
    [
        ([*TRAINING, "val/dog/1.png", "val/elk/1.png"], r"that .*train lacks \(elk\)", {"exclude": "elk"}, [1]),
        ([*TRAINING, "val/1.png", "test/cat/1.png"], "val has no class folders", {"labelled": False}, [-1]),
        (["train/1.png", "val/1.png"], "several splits", {"label_names": ["val", "train"]}, [1, 0]),
        (["cat/1.png", "Cat/1.png"], "differ only in case", {"label_names": ["Cat", "cat"]}, [0, 1]),
        (["cat/1.png", "2.png"], r"no class's folder.*exclude=\['2.png'\]", {"exclude": ["2.png"]}, [0]),
        (["1.png"], "no images in class folders", {"labelled": False}, [-1]),
        (["a/train/1.png", "a/test/1.png", "b/train/1.png"], "several splits", {"exclude": "*/test"}, [0, 1]),
        (["all/a/1.png", "all/b/1.png"], "only the class all", {"label_names": ["all"]}, [0, 0]),
        (["all/x/a/1.png", "all/x/b/1.png"], "lie in all/x/a, all/x/b", {"label_names": ["all"]}, [0, 0]),
        (["fold1/a/1.png", "fold2/b/1.png"], "classes fold1, fold2", {"label_names": ["fold1", "fold2"]}, [0, 1]),
        (["images/1.png", "masks/1.png"], r"exclude=\['masks'\]", {"exclude": "masks"}, [0]),
        (["a/images/1.png", "a/masks/1.png", "b/1.png"], r"\['\*/masks'\]", {"exclude": "*/masks"}, [0, 1]),
        (["a/1.png", "a/1_mask_2.png"], r"exclude=\['\*_mask\*'\]", {"exclude": "*_mask*"}, [0]),
    ],
)
def test_what_may_be_no_class_is_refused_with_a_remedy(tmp_path, names, message, remedy, labels):
    with pytest.raises(DataError, match=message):
        imagefolder.spec(pictures(tmp_path, *names), train=False)
    assert [label for _, label in read(tmp_path, train=False, **remedy)] == labels


@pytest.mark.parametrize(
    "names",
    [
        ["train/1.png", "tram/1.png"],
        ["mask/1.png", "no_mask/1_mask.png"],
        ["n01/images/1.png", "n02/images/1.png"],
        ["cat/day/1.png", "dog/night/1.png"],
    ],
)
def test_ordinary_folders_of_classes_are_read_for_training_and_evaluation(tmp_path, names):
    pictures(tmp_path, *names)
    for note in "README", "labels.csv", f"{names[0]}.txt", f"{names[0]}.xml", ".DS_Store":
        (tmp_path / note).write_text("a note")
    for train in True, False:
        assert [label for _, label in read(tmp_path, train=train)] == [0, 1]


def test_a_folder_called_train_beside_others_may_be_a_class(tmp_path):
    pictures(tmp_path, "train/steam/1.png", "bus/1.png")
    with pytest.raises(DataError, match="may be a split, or a class beside bus"):
        imagefolder.spec(tmp_path)
    assert read(tmp_path, label_names=["bus", "train"]) == [("bus/1.png", 0), ("steam/1.png", 1)]
    assert read(tmp_path / "train") == [("steam/1.png", 0)]


def test_splits_without_labels_stay_apart(tmp_path):
    pictures(tmp_path, "a/train/1.png", "a/test/1.png", "b/x_train/1.png", "b/x_test/1.png")
    assert read(tmp_path / "a", labelled=False) == [("train/1.png", -1)]
    assert read(tmp_path / "a", labelled=False, train=False) == [("test/1.png", -1)]
    with pytest.raises(DataError, match="several splits"):
        imagefolder.spec(tmp_path / "b", labelled=False)


def test_every_format_that_pillow_opens_is_read_whatever_its_name(tmp_path):
    suffixes = ["jfif", "jpe", "tga", "pcx", "pnm", "sgi", "dib", "im"]
    suffixes += [suffix for suffix, codec in (("avif", "avif"), ("jp2", "jpg_2000")) if features.check(codec)]
    pictures(tmp_path, *(f"a/1.{suffix}" for suffix in suffixes))
    for name in "2", "2.jpg_large":
        (tmp_path / "a" / name).write_bytes((tmp_path / "a/1.jpe").read_bytes())
    spec = imagefolder.spec(tmp_path, crop_size=4)
    images, _ = whole(spec._replace(prefetch_fn=None))
    assert np.allclose(images[:, :, 0, 0], [[255, 0, 0]] * (len(suffixes) + 2), atol=3)
    assert "tga" in spec.dataset.fingerprint()["other_suffixes"]


@pytest.mark.parametrize(("name", "data"), [("2.HEIC", b""), ("2.nii.gz", b""), ("IM2", bytes(128) + b"DICM")])
def test_a_picture_that_cannot_be_opened_is_refused(tmp_path, name, data):
    (pictures(tmp_path, "a/1.png") / "a" / name).write_bytes(data)
    with pytest.raises(DataError, match=f"{name} is a picture.*Pillow cannot open") as caught:
        imagefolder.spec(tmp_path)
    assert read(tmp_path, exclude=str(caught.value).split("'")[-2]) == [("a/1.png", 0)]


def test_a_file_of_unknown_kind_is_warned_of(tmp_path):
    (pictures(tmp_path, "a/1.png") / "a/2.npy").write_bytes(b"")
    with pytest.warns(DataWarning, match=r"passed over.*exclude=\['\*.npy'\]"):
        imagefolder.spec(tmp_path)
    assert read(tmp_path, exclude="*.npy") == [("a/1.png", 0)]


def test_links_are_followed_but_neither_lose_nor_repeat_pictures(tmp_path):
    root = pictures(tmp_path, "root/cat/1.png", "elsewhere/1.png") / "root"
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    assert read(root) == [("cat/1.png", 0), ("dog/1.png", 1)]
    for link, target, message in ("cat/up", root, "are one folder"), ("elk", tmp_path / "gone", "link to nothing"):
        (root / link).symlink_to(target)
        with pytest.raises(DataError, match=message):
            imagefolder.spec(root)
        (root / link).unlink()


def stored_rows(spec):
    return spec.dataset.stored_rows(np.arange(len(spec.dataset))).tolist()


@pytest.mark.parametrize("labelled", [True, False])
def test_data_subset_cuts_each_class_of_a_folder(tmp_path, labelled):
    sizes = {"a": 10, "b": 2, "c": 1, "d": 5}
    pictures(tmp_path, *(f"{name}/{row}.png" for name, size in sizes.items() for row in range(size)))
    first, rest = (imagefolder.spec(tmp_path, data_subset=cut, labelled=labelled) for cut in ("0-0.8", "0.8-1"))
    assert stored_rows(rest) == [8, 9, 11, 17]
    assert sorted(stored_rows(first) + stored_rows(rest)) == list(range(18))


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("labels", "held_out"),
    [
        (np.arange(20) // 10, [8, 9, 18, 19]),
        (np.arange(200) % 100 // 10, [row for row in range(100, 200) if row % 10 > 5]),
        (np.arange(20) % 3, [16, 17, 18, 19]),
        (np.arange(400) // 4 % 2, list(range(320, 400))),
        (np.arange(20), [16, 17, 18, 19]),
    ],
)
def test_data_subset_cuts_arrays_by_class_only_if_they_are_stored_so(tmp_path, labels, held_out, labelled):
    path = write_h5(tmp_path / "a.h5", images=np.zeros((len(labels), 2, 2), np.uint8), labels=labels)
    first, rest = (hdf5_images.spec(path, data_subset=cut, labelled=labelled) for cut in ("0-0.8", "0.8-1"))
    assert stored_rows(rest) == held_out
    assert sorted(stored_rows(first) + held_out) == list(range(len(labels)))


def test_a_class_added_at_the_end_counts_as_stored_by_class():
    shuffled = np.random.default_rng(0).integers(10, size=2000)
    assert not is_stored_by_class(shuffled)
    assert is_stored_by_class(np.append(shuffled, [10] * 30))


def test_a_negative_label_is_never_trained_on(tmp_path):
    labels = np.array([0, 1, -1, 1])
    spec = hdf5_images.spec(write_h5(tmp_path / "a.h5", images=np.zeros((4, 2, 2), np.uint8), labels=labels))
    with pytest.raises(DataError, match="Row 2 .*its label is -1.*filtered.spec"):
        list(Loader(spec, 2))
    assert whole(filtered.spec(spec, keep=labels >= 0))[1].tolist() == [0, 1, 1]
