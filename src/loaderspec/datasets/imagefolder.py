"""Image files in a folder for each class, as ImageNet is laid out."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from loaderspec._errors import DataError, check_count
from loaderspec._storage import HELD_OUT_NAMES, TRAINING_NAMES, File, Folder, fingerprint_files
from loaderspec.datasets._labels import LabelNames, number_labels
from loaderspec.datasets._vision import Images, Normalize, ResizeAndCrop, Treatment, index_images
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Traits, compared_on_resume, digest

__all__ = ["spec"]


@compared_on_resume(but=("resize_size", "label_names", "data_subset"))
def spec(
    path: str | os.PathLike[str],
    *,
    train: bool = True,
    crop_size: int = 224,
    resize_size: int | None = None,
    augment: bool | None = None,
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    label_names: LabelNames = None,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `(images, labels)`: normalised float32 [B, 3, crop, crop] after `prefetch_fn`, and int64.

    Args:
        path: Holds `train/` and `val/`, or is itself a folder of classes.
        resize_size: The shorter side is resized to this first; 0 or less, never. By default only for a centre crop,
            to 8/7 of `crop_size`.
        augment: A random resized crop and flip, or else a centre crop. Defaults to `train`; with a `transform`,
            to neither.
        label_names: The class folders in order, or a JSON file of them. Defaults to this split's, sorted.
        transform: Takes each Pillow image. Floats that it returns are not normalised again.
    """
    root = Folder(path).absolute()
    is_random = train if augment is None else augment
    if resize_size is None and not is_random:
        resize_size = round(crop_size * 8 / 7)
    crop = ResizeAndCrop(
        resize_size if (resize_size or 0) > 0 else None, check_count("crop_size", crop_size), is_random
    )
    crops = transform is None or augment is not None
    treatment = Treatment(data_subset, crop if crops else None, transform)
    dataset = _ImageFolder(_split_folder(root, train), label_names, treatment)
    if len(dataset) < len(dataset.labels) and len(dataset.label_names) > 1:
        warnings.warn(
            f"{root}: data_subset={data_subset!r} cuts a list of images that is sorted by class, so it keeps some "
            "classes and loses others. For a part of every class, use split.spec with stratify='labels'.",
            stacklevel=3,
        )
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=Normalize(tuple(mean), tuple(std)))


def _split_folder(root: Folder, train: bool) -> Folder:
    """A split holds class folders, which tells it from a class that is called "train"."""
    folders = {folder.name.lower(): folder for folder in (root.folders() if root.exists() else ())}
    splits = {
        name: folders[name]
        for name in (*TRAINING_NAMES, *HELD_OUT_NAMES)
        if name in folders and any(not inner.name.startswith(".") for inner in folders[name].folders())
    }
    chosen = [folder for name, folder in splits.items() if (name in TRAINING_NAMES) == train]
    if splits and not chosen:
        raise DataError(f"{root} has no {'train' if train else 'val'} folder. Check the path and the train option.")
    return chosen[0] if chosen else root


class _ImageFolder(Images):
    most_threads = 32

    def __init__(self, folder: Folder, label_names: LabelNames, treatment: Treatment) -> None:
        self.folder, self.index = folder, index_images(folder)
        found = self.index.facts["classes"]
        places = {name: str(folder.folder(name)) for name in found}
        ids, names = number_labels(places, found if label_names is None else label_names)
        self.label_names = names or []
        super().__init__(str(folder), ids[self.index["folder"].values], len(self.label_names), treatment)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, learned={"label_names": self.label_names})

    def _file(self, stored: int) -> File:
        return self.folder.file(os.fsdecode(self.index["path"][stored].tobytes()))

    def pictures(self, stored: np.ndarray) -> Iterator[Image.Image]:
        return (_decode(self._file(row)) for row in stored.tolist())

    def content(self) -> str:
        sampled = [self._file(row) for row in range(0, len(self.labels), max(1, len(self.labels) // 64))]
        return digest([self.index["path"].values, fingerprint_files(sampled)])

    def locate(self, index: int) -> str:
        return str(self._file(int(self.kept.stored(np.array([index]))[0])))


def _decode(file: File) -> Image.Image:
    """Upright and in RGB."""
    with file.open() as stream:
        picture: Image.Image = Image.open(stream)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
