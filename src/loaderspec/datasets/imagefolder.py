"""Image files in a folder for each class, as ImageNet is laid out."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from loaderspec._errors import MissingFileError
from loaderspec._formats import room_ahead_unheld
from loaderspec._labels import NO_LABEL, LabelNames, distinct_labels, number_labels
from loaderspec._pictures import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    PictureFiles,
    PictureSettings,
)
from loaderspec._storage import File, Folder, fetch_for_reading, fingerprint_files, refuse_mixed_splits
from loaderspec.datasets._picture_folders import (
    PictureFolder,
    folder_to_read,
    index_images,
    refuse_doubtful_classes,
    refuse_pictures_without_class,
    training_classes,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Fetch, Traits, compared_on_resume, digest

__all__ = ["spec"]


@compared_on_resume(but=("labelled", "resize_size", "label_names", "data_subset", "exclude"))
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
    alpha: Literal["white", "black", "drop"] | None = None,
    frame: int | None = None,
    exclude: str | Sequence[str] = (),
    label_names: LabelNames = None,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Returns a spec of `(images, labels)`: normalised float32 [B, 3, crop, crop] after `prefetch_fn`, and int64.

    Args:
        path: A folder that holds `train/` and `val/`, or that itself holds a folder for each class.
        train: Whether to read the training split, or else the held-out one.
        crop_size: The height and width of the images in a batch.
        resize_size: The shorter side is resized to this first, unless it is 0 or less. By default that is done only
            for a centre crop, to 8/7 of `crop_size`.
        augment: True takes a random resized crop and flip, and False a centre crop. It defaults to `train`. With a
            `transform`, by default nothing is cropped.
        quick_resize: Make random crops with quicker tools than Pillow, and decode large JPEGs at a smaller scale.
            Pixels move a little.
        mean, std: What each channel is normalised by, for pixels that go from 0 to 1 or from 0 to 255.
        pixel_range: The values of black and white in pictures of 16 or 32 bits. Those that use all 16 need none.
        alpha: The colour that transparent pictures are laid on, or "drop" to leave a fourth band out. By default they
            are laid on white, and refused where that would hide them.
        frame: The page or frame to read of each file, from 0. Without it, a file that has several is refused.
        exclude: Patterns of the files and folders to leave out, such as "*_mask.png", by their paths from the folder
            that holds the classes.
        label_names: The class folders in order, or a JSON file of them. Defaults to those of `train/`, sorted.
        data_subset: Fractions of each class's rows to keep, such as "0.0-0.8".
        transform: Takes each Pillow image, and returns a picture or a list of views. Floats are not normalised again.
        labelled: False, for predicting, takes the images in any layout, and gives each the label -1.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    settings = PictureSettings(
        train,
        crop_size,
        resize_size,
        augment,
        quick_resize,
        mean,
        std,
        pixel_range,
        alpha,
        frame,
        data_subset,
        transform,
    )
    exclude = [exclude] if isinstance(exclude, str) else exclude
    names = None if label_names is None else number_labels({}, label_names)[1]
    folder = folder_to_read(Folder(path).absolute(), train, labelled, exclude, names or ())
    if names is None and labelled and not train:
        names = training_classes(folder, exclude)
    dataset = _ImageFolder(PictureFolder(folder, exclude), names, labelled, settings)
    drop_last = train if drop_last is None else drop_last
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=dataset.normalize)


class _ImageFolder(PictureFiles):
    is_folder_of_classes = True

    def __init__(
        self, listing: PictureFolder, label_names: list[str] | None, labelled: bool, settings: PictureSettings
    ) -> None:
        self.folder, self.index = listing.root, index_images(listing)
        tops, facts = self.index["folder"].values, self.index.facts
        labels = np.full(len(tops), NO_LABEL)
        if labelled:
            refuse_pictures_without_class(self.folder, facts, self.file(0).name)
            if label_names is None:
                refuse_doubtful_classes(self.folder, facts)
                label_names = distinct_labels(facts["tops"])
            places = {name: str(self.folder.folder(name)) for name in facts["tops"]}
            labels = number_labels(places, label_names)[0][tops]
        else:
            remedy = "Name one split's folder, or leave the others out with exclude"
            others = [name for name in facts["tops"] if name not in (label_names or ())]
            refuse_mixed_splits(self.folder, others, remedy, needs_training_name=True)
        self.label_names = label_names or []
        super().__init__(str(self.folder), labels, len(self.label_names), settings, groups=tops)
        self.options = {**self.options, "formats": sorted(facts["formats"])}

    @property
    def traits(self) -> Traits:
        return replace(super().traits, learned={"label_names": self.label_names})

    def file(self, stored: int) -> File:
        return self.folder.file(os.fsdecode(self.index["path"][stored].tobytes()))

    @property
    def is_fetched(self) -> bool:
        return self.folder.is_remote

    def fetches(self, indices: np.ndarray) -> Iterator[Fetch]:
        """Yields a fetch for each image by itself, so that a machine downloads only its own, in any order."""
        room = room_ahead_unheld()
        for file in map(self.file, self.kept.stored(indices).tolist() if self.is_fetched else ()):
            with suppress(MissingFileError):
                yield Fetch(file, file.size, room, fetch_for_reading)

    def content(self) -> str:
        sampled = [self.file(row) for row in range(0, len(self.labels), max(1, len(self.labels) // 64))]
        return digest([self.index["path"].values, fingerprint_files(sampled)])

    def fingerprint(self) -> dict[str, Any]:
        suffixes = sorted(self.index.facts["odd_suffixes"])
        return super().fingerprint() | ({"other_suffixes": suffixes} if suffixes else {})

    def locate(self, index: int) -> str:
        return str(self.file(int(self.kept.stored(np.array([index]))[0])))
