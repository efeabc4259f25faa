"""`images` reads the pictures that a table lists, with their labels, masks and views."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from cases import write_lines
from PIL import Image
from support import global_batches, no_warnings, whole

from loaderspec import DataError, Loader
from loaderspec.datasets import imagefolder, images, split
from loaderspec.extend import check_contract
from loaderspec.models.classifiers import resnet18


def write_pictures(folder, count=3):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (20, 24, 3), np.uint8)).save(
            folder / f"{number}.png"
        )


def listed(folder, header, cells, **options):
    write_pictures(folder, len(cells))
    lines = [f"image,{header}", *(f"{number}.png,{cell}" for number, cell in enumerate(cells))]
    return images.spec(write_lines(folder / "a.csv", lines), image_col="image", **{"crop_size": 8, **options})


@pytest.mark.parametrize("options", [{}, {"train": False}, {"quick_resize": True}])
def test_a_table_gives_what_class_folders_give(tmp_path, options):
    for name in "cat", "dog":
        write_pictures(tmp_path / "pets" / name)
    lines = ["id,pet", *(f"{name}\\{number},{name}" for name in ("cat", "dog") for number in range(3))]
    table, options = write_lines(tmp_path / "a.csv", lines), {"crop_size": 8, **options}
    with no_warnings():
        ours = images.spec(table, image_col="id", label_cols="pet", root=tmp_path / "pets", suffix=".png", **options)
    assert global_batches(ours, 2) == global_batches(imagefolder.spec(tmp_path / "pets", **options), 2)


SEVERAL = [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("header", "cells", "options", "expected", "names"),
    [
        ("y", ["dog", "cat", "dog"], {}, [1, 0, 1], ["cat", "dog"]),
        ("y", ["dog", "cat", "dog"], {"label_names": ["dog", "cat"]}, [0, 1, 0], ["dog", "cat"]),
        ("y", [10, 2, 0], {}, [10, 2, 0], None),
        ("y", [0.5, 2, 0], {}, [0.5, 2.0, 0.0], None),
        ("y", ["a|c", "b", ""], {"label_separator": "|"}, SEVERAL, list("abc")),
        ("y", ["0 2", "1", ""], {"label_separator": " "}, SEVERAL, list("012")),
        ("y", ["\"['a', 'c']\"", "['b']", "[]"], {}, SEVERAL, list("abc")),
        ("y", ['"[1, 0, 1]"', '"[0, 1, 0]"', '"[0, 0, 0]"'], {}, SEVERAL, list("012")),
        ("a,b,c", ["1,0,True", "0,1.0,False", "0,0,False"], {}, SEVERAL, list("abc")),
    ],
)
def test_labels_are_read_as_people_write_them(tmp_path, header, cells, options, expected, names):
    spec = listed(tmp_path, header, cells, label_cols=header.split(","), **options)
    labels = whole(spec)[1]
    assert (labels.tolist(), spec.dataset.label_names) == (expected, names)
    assert labels.dtype == (torch.int64 if isinstance(expected[0], int) else torch.float32)


def test_a_list_column_of_parquet_is_several_labels(tmp_path):
    write_pictures(tmp_path)
    table = pyarrow.table({"image": ["0.png", "1.png", "2.png"], "tags": [["a", "c"], ["b"], []]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert whole(images.spec(tmp_path / "a.parquet", image_col="image", label_cols="tags"))[1].tolist() == SEVERAL


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("y", ["a|b", "c"], "may be several labels.*label_separator='\\|'"),
        ("y", ["haze primary", "haze", "primary"], "label_separator=' '"),
        ("y", ["cat", "", "dog"], "a.csv, line 3 has no label"),
        ("a,b", ["1,0", "1,"], "a.csv, line 3: 'b' is ''"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, header, cells, message):
    with pytest.raises(DataError, match=message):
        listed(tmp_path, header, cells, label_cols=header.split(","))


def test_missing_pictures_are_named_and_columns_can_group_a_split(tmp_path):
    spec = listed(tmp_path, "y,patient", [f"{row},{row % 4}" for row in range(12)], label_cols="y")
    rows = whole(split.spec(spec, fractions=[0.75, 0.25], part=1, groups="patient"))[1]
    assert (len(rows), len((rows % 4).unique())) == (3, 1)
    with pytest.raises(DataError, match="do not exist, such as .*elsewhere/0.png. Give root"):
        images.spec(tmp_path / "a.csv", image_col="image", root=tmp_path / "elsewhere")
    (tmp_path / "5.png").unlink()
    with pytest.raises(DataError, match="5.png"):
        whole(images.spec(tmp_path / "a.csv", image_col="image"))


def write_masked(folder, mode="P", ending=""):
    """Blocks of three ids, which a picture shows as red, green and blue."""
    ids = np.array([0, 7, 1000 if mode == "I;16" else 255])
    for name in "images", "masks":
        (folder / name).mkdir()
    for number in range(6):
        blocks = np.random.default_rng(number).integers(0, 3, (3, 4)).repeat(20, 0).repeat(20, 1)
        Image.fromarray(255 * np.eye(3, dtype=np.uint8)[blocks]).save(folder / f"images/{number}.png")
        mask = Image.fromarray(ids[blocks].astype(np.uint16 if mode == "I;16" else np.uint8))
        if mode == "P":
            mask.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
        (mask.convert("RGB") if mode == "RGB" else mask).save(folder / f"masks/{number}{ending}.png")
    return torch.from_numpy(ids)


def masked(folder, **options):
    return images.spec(folder, image_col="images", mask_col="masks", crop_size=48, **options)._replace(prefetch_fn=None)


@pytest.mark.parametrize("options", [{}, {"quick_resize": True}, {"resize_size": 56}, {"train": False}, {"views": 2}])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_a_mask_gets_its_pictures_crop_and_flip_and_keeps_its_ids(tmp_path, mode, options):
    ids = write_masked(tmp_path, mode, ending="_mask" * (mode == "L"))
    for batch in Loader(masked(tmp_path, **options), 6).epochs(3):
        for pictures, masks in zip(*batch) if "views" in options else [batch]:
            assert masks.dtype == torch.int64
            assert set(masks.unique().tolist()) == set(ids.tolist())
            # They may differ along the blocks' edges, which are blurred in a picture.
            is_pure = pictures.max(dim=1).values > 230
            assert is_pure.float().mean() > 0.7
            assert (ids[pictures.argmax(dim=1)] == masks)[is_pure].all()


def test_views_are_different_crops_and_keep_the_contract(tmp_path):
    (first, second, third), labels = next(iter(Loader(listed(tmp_path, "y", range(4), label_cols="y", views=3), 4)))
    assert sorted(labels.tolist()) == [0, 1, 2, 3]
    assert all(not torch.equal(a, b) for views in ((first, second), (second, third)) for a, b in zip(*views))
    write_masked(tmp_path)
    check_contract(lambda: masked(tmp_path, views=2))


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [
        (np.zeros((60, 80), np.uint8), "0.jpg", "is a JPEG"),
        (np.zeros((30, 40), np.uint8), "0.png", r"is \(30, 40\), but its picture's"),
        (np.tile(np.uint8([255, 0, 0]), (60, 80, 1)), "0.png", "holds colours"),
        (np.zeros((60, 80), np.uint8), "9.png", "0.png has no partner"),
    ],
)
def test_a_mask_that_cannot_be_trusted_is_named(tmp_path, mask, name, message):
    write_masked(tmp_path)
    (tmp_path / "masks/0.png").unlink()
    Image.fromarray(mask).save(tmp_path / "masks" / name)
    with pytest.raises(DataError, match=message):
        whole(masked(tmp_path))


def test_pictures_and_masks_are_never_taken_for_two_classes(tmp_path):
    write_masked(tmp_path)
    with pytest.raises(DataError, match="images.spec"):
        imagefolder.spec(tmp_path)


def test_columns_with_minus_one_are_not_taken_for_amounts(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    table = write_lines(tmp_path / "a.csv", ["image,ill,old", "a.jpg,-1,1", "a.jpg,1,0"])
    options = images.spec(table, image_col="image", label_cols=["ill", "old"]).dataset.traits.model_options()
    with pytest.raises(DataError, match="may mean no or unsure"):
        resnet18(task=options["task"])
