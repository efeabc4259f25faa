"""Image files in a folder for each class, as ImageNet is laid out."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from loaderspec._errors import DataError, MissingFileError, listing, refuse_idle_options, warn
from loaderspec._formats import room_ahead_unheld
from loaderspec._storage import (
    HELD_OUT_NAMES,
    TRAINING_NAMES,
    File,
    Folder,
    fetch_for_reading,
    fingerprint_files,
    refuse_mixed_splits,
)
from loaderspec.datasets._labels import NO_LABEL, LabelNames, distinct_labels, number_labels, refuse_like_labels
from loaderspec.datasets._vision import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Images,
    Normalize,
    ResizeAndCrop,
    Treatment,
    check_pixel_range,
    class_names,
    decode,
    decode_rgbx,
    index_images,
    quickly_resized_crops,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Fetch, Traits, compared_on_resume, digest, spread

__all__ = ["spec"]


@compared_on_resume(but=("labelled", "resize_size", "label_names", "data_subset"))
def spec(
    path: str | os.PathLike[str],
    *,
    train: bool = True,
    crop_size: int = 224,
    resize_size: int | None = None,
    augment: bool | None = None,
    quick_resize: bool = False,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    pixel_range: Sequence[float] | None = None,
    label_names: LabelNames = None,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Batches of `(images, labels)`: normalised float32 [B, 3, crop, crop] after `prefetch_fn`, and int64.

    Args:
        path: Holds `train/` and `val/`, or is itself a folder of classes.
        resize_size: The shorter side is resized to this first; 0 or less, never. By default only for a centre crop,
            to 8/7 of `crop_size`.
        augment: A random resized crop and flip, or else a centre crop. Defaults to `train`; with a `transform`,
            to neither.
        quick_resize: Decode and resize random crops with quicker tools than Pillow. A pixel may differ by a grey level.
        pixel_range: The values of black and white in pictures of 16 or 32 bits. Those of 32 need it.
        label_names: The class folders in order, or a JSON file of them. Defaults to those of `train/`, sorted.
        transform: Takes each Pillow image. Floats that it returns are not normalised again.
        labelled: False, for predicting, takes the images in any layout, and gives each the label -1.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    root = Folder(path).absolute()
    crops = transform is None or augment is not None
    if not crops:
        refuse_idle_options(
            "with a transform, unless augment is set", crop_size=crop_size != 224, resize_size=resize_size
        )
    check_pixel_range(pixel_range)
    crop = ResizeAndCrop.of(crop_size, resize_size, is_random=train if augment is None else augment)
    treatment = Treatment(data_subset, crop if crops else None, transform)
    folder = _split_folder(root, train, labelled)
    label_names = _classes_of(folder, root) if label_names is None and labelled else label_names
    dataset = _ImageFolder(folder, label_names, labelled, treatment, pixel_range)
    dataset.resizes_quickly = quick_resize and crops and crop.is_random and crop.resize is None
    refuse_idle_options("with resize_size", quick_resize=quick_resize and crop.is_random and crop.resize)
    if labelled and len(dataset) < len(dataset.labels) and len(dataset.label_names) > 1:
        warn(
            f"{root}: data_subset={data_subset!r} cuts a list of images that is sorted by class, so it keeps some "
            "classes and loses others. For a part of every class, use split.spec with stratify='labels'."
        )
    drop_last = train if drop_last is None else drop_last
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=Normalize(tuple(mean), tuple(std)))


def _splits(root: Folder, train: bool) -> list[Folder]:
    folders = {folder.name.lower(): folder for folder in (root.folders() if root.exists() else ())}
    return [folders[name] for name in (TRAINING_NAMES if train else HELD_OUT_NAMES) if name in folders]


def _has_classes(folder: Folder) -> bool:
    """That tells a split from a class that is called "train"."""
    return any(not inner.name.startswith(".") for inner in folder.folders())


def _split_folder(root: Folder, train: bool, labelled: bool) -> Folder:
    named = _splits(root, train)
    if chosen := next(filter(_has_classes, named), None):
        if chosen != named[0]:
            warn(f"{named[0]} has no class folders, so {chosen} is read in its place.")
        return chosen
    if not any(map(_has_classes, _splits(root, not train))):
        return root
    if named and not labelled:
        return named[0]
    if named:
        raise DataError(f"{named[0]} has no class folders. Lay its images out as {named[0]}/<class>/<image>.jpg.")
    raise DataError(f"{root} has no {'train' if train else 'val'} folder. Check the path and the train option.")


def _classes_of(folder: Folder, root: Folder) -> list[str] | None:
    """For a held-out split, the training set's classes. None leaves a folder its own."""
    training = next(filter(_has_classes, _splits(root, train=True)), folder)
    if training == folder or (own := class_names(folder)) == (theirs := class_names(training)):
        return None
    if strange := sorted(set(own) - set(theirs)):
        warn(
            f"{folder} has classes that {training} lacks ({listing(strange, 3)}), so the same label means different "
            "classes in the two. Lay both out as <class>/<image>.jpg, or give label_names to confirm."
        )
        return None
    lacking = listing(sorted(set(theirs) - set(own)), 3)
    warn(f"{folder} has no images of {lacking}. Its classes are numbered as in {training}.")
    return theirs


class _ImageFolder(Images):
    most_threads = 32
    resizes_quickly = False

    def __init__(
        self,
        folder: Folder,
        label_names: LabelNames,
        labelled: bool,
        treatment: Treatment,
        pixel_range: Sequence[float] | None,
    ) -> None:
        self.folder, self.index, self.pixel_range = folder, index_images(folder, labelled), pixel_range
        if not labelled:
            self.label_names = number_labels({}, label_names or [])[1] or []
            super().__init__(str(folder), np.full(len(self.index), NO_LABEL), len(self.label_names), treatment)
            return
        found = self.index.facts["classes"]
        places = {name: str(folder.folder(name)) for name in found}
        if label_names is None:
            refuse_like_labels(places)
            remedy = "Each is taken for a class. Name one split's folder, or give label_names to confirm"
            refuse_mixed_splits(folder, found, remedy, needs_training_name=True)
            self._warn_of_inner_folders(len(found))
        ids, names = number_labels(places, distinct_labels(found) if label_names is None else label_names)
        self.label_names = names or []
        super().__init__(str(folder), ids[self.index["folder"].values], len(self.label_names), treatment)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, learned={"label_names": self.label_names})

    def _warn_of_inner_folders(self, classes: int) -> None:
        paths = map(self._file, spread(range(len(self.index))))
        inner = {parts[1] for path in paths if len(parts := path.parts_below(self.folder) or ()) > 2}
        refuse_mixed_splits(self.folder, inner, "Lay them out as <split>/<class>/", needs_training_name=True)
        if classes == 1 and len(inner) > 1:
            warn(
                f"{self.folder} has one class, which holds the folders {listing(sorted(inner), 3)}. If those are the "
                "classes, name their folder. To confirm, give label_names."
            )

    def _file(self, stored: int) -> File:
        return self.folder.file(os.fsdecode(self.index["path"][stored].tobytes()))

    def pictures(self, stored: np.ndarray) -> Iterator[Image.Image]:
        return (decode(self._file(row), self.pixel_range) for row in stored.tolist())

    def pixels(self, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if self.resizes_quickly and isinstance(self.augment, ResizeAndCrop):
            images = (decode_rgbx(self._file(row), self.pixel_range) for row in stored.tolist())
            return quickly_resized_crops(images, keys, self.augment.size)
        return super().pixels(stored, keys)

    @property
    def is_fetched(self) -> bool:
        return self.folder.is_remote

    def fetches(self, indices: np.ndarray) -> Iterator[Fetch]:
        """Each image by itself, so a machine fetches only its own, in any order."""
        room = room_ahead_unheld()
        for file in map(self._file, self.kept.stored(indices).tolist() if self.is_fetched else ()):
            with suppress(MissingFileError):
                yield Fetch(file, file.size, room, fetch_for_reading)

    def content(self) -> str:
        sampled = [self._file(row) for row in range(0, len(self.labels), max(1, len(self.labels) // 64))]
        return digest([self.index["path"].values, fingerprint_files(sampled)])

    def locate(self, index: int) -> str:
        return str(self._file(int(self.kept.stored(np.array([index]))[0])))
