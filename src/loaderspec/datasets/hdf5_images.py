"""Images of one size held in HDF5, with the same augmentations as the other image datasets."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, check_count
from loaderspec._formats import (
    HDF5_SUFFIXES,
    ArrayRows,
    Hdf5Reader,
    JoinedArray,
    Ordering,
    bring_to_hand,
    find_array_files,
)
from loaderspec._labels import NO_LABEL
from loaderspec._pictures import ArrayImages, CropAndFlip, PixelNormalizer, ResizeAndCrop, Treatment, classes_to_cut
from loaderspec._storage import File, Paths, name_files
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Traits, compared_on_resume

__all__ = ["spec"]

_NO_MEAN, _NO_STD = (0.0,), (1.0,)


@compared_on_resume(but=("labelled", "data_subset", "resize_size", "window"))
def spec(
    path: Paths,
    *,
    images: str = "images",
    labels: str = "labels",
    train: bool = True,
    augment: bool | None = None,
    crop_padding: int = 0,
    flip: bool = False,
    crop_size: int | None = None,
    resize_size: int | None = None,
    mean: Sequence[float] = _NO_MEAN,
    std: Sequence[float] = _NO_STD,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    order: Literal["full", "blocks"] | None = None,
    window: int | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Batches of `(images, labels)`: normalised float32 [B, C, H, W] after `prefetch_fn`, and int64.

    Args:
        images, labels: The arrays' keys. Images are uint8, with 1, 3 or 4 channels first or last, or with no such axis.
        train, augment: False turns off all that is random. `augment` defaults to `train`.
        crop_padding, flip: Pad and crop back at a random place, and mirror half the images, as `cifar10` does.
        crop_size, resize_size: Crop as `imagefolder` does instead: at random with a flip, or at the centre.
        mean, std: They normalise the pixels, and may be on the scale of 0 to 1 or of 0 to 255.
        data_subset: Fractions of the rows to keep, such as "0.0-0.8"; of each class, if they are stored by class.
        transform: Takes each Pillow image after any crop. Floats that it returns are not normalised again.
        order: "blocks" shuffles `window` blocks together, so that each machine reads only its share.
        labelled: False, for predicting, needs no labels, and gives each image -1.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    (files, as_text), ordering = find_array_files(path, HDF5_SUFFIXES), Ordering(order, window).decided()
    bring_to_hand(files, ordering)
    stored = _Stored(files, images, labels, labelled, needs_classes=data_subset is not None)
    is_random = train if augment is None else augment
    crop: CropAndFlip | ResizeAndCrop | None = None
    if crop_size is not None:
        if crop_padding or flip:
            raise DataError("crop_size has its own crop and flip. Leave out crop_padding and flip.")
        crop = ResizeAndCrop.of(crop_size, resize_size, is_random)
        # Pictures that were stored at about the crop's size are ready for it.
        if resize_size is None and crop.size <= stored.shorter_side <= (crop.resize or 0):
            crop = replace(crop, resize=None)
    elif resize_size is not None:
        raise DataError("resize_size comes before a crop. Give crop_size too.")
    elif is_random and (crop_padding or flip):
        crop = CropAndFlip(check_count("crop_padding", crop_padding, least=0), flip)
    normalize = PixelNormalizer.of(mean, std, is_chosen=mean is not _NO_MEAN or std is not _NO_STD)
    rows = ArrayRows(files, {"": stored.images}, ordering, files_as_text=as_text)
    dataset = _Hdf5Images(stored, rows, labelled, Treatment(data_subset, crop, transform, normalize))
    dataset.options = {**dataset.options, "order": ordering.order}
    drop_last = train if drop_last is None else drop_last
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=normalize)


class _Stored:
    """Opens and checks the arrays. With `needs_classes`, any labels are read even if they are not `labelled`."""

    def __init__(self, files: list[File], images: str, labels: str, labelled: bool, needs_classes: bool) -> None:
        self.place = name_files(files)
        arrays = Hdf5Reader().open(files, [images, labels] if labelled else [images])
        self.images, shape = arrays[images], arrays[images].shape
        self.channels_last = len(shape) == 4 and shape[3] in (1, 3, 4)
        is_shaped = len(shape) == 3 or self.channels_last or shape[1:-2] in ((1,), (3,), (4,))
        if self.images.dtype != np.uint8 or not is_shaped:
            raise DataError(
                f"{self.place}: {images!r} is {self.images.dtype} {shape}, not uint8 images of 1, 3 or 4 bands. The "
                "hdf5 dataset gives any array as it is."
            )
        self.bands = 1 if len(shape) == 3 else shape[3 if self.channels_last else 1]
        self.shorter_side = min(shape[1:3] if self.channels_last else shape[-2:])
        self.classes = np.full(shape[0], NO_LABEL)
        if labelled:
            self.classes = self._classes_in(arrays[labels], labels)
        elif needs_classes:
            with suppress(DataError):
                self.classes = self._classes_in(Hdf5Reader().open(files, [images, labels])[labels], labels)

    def _classes_in(self, array: JoinedArray, key: str) -> np.ndarray:
        if array.dtype.kind not in "iub" or array.shape[1:] not in ((), (1,)) or not len(array):
            raise DataError(
                f"{self.place}: {key!r} is {array.dtype} {array.shape}, and must hold one integer for each of one or "
                "more images. The hdf5 dataset gives masks and other targets as they are."
            )
        return array.span(0, len(array)).astype(np.int64).ravel()


class _Hdf5Images(ArrayImages):
    def __init__(self, stored: _Stored, rows: ArrayRows, labelled: bool, treatment: Treatment) -> None:
        labels = stored.classes if labelled else np.full(len(stored.classes), NO_LABEL)
        classes = int(labels.max(initial=NO_LABEL)) + 1
        super().__init__(stored.place, labels, classes, treatment, classes_to_cut(stored.classes, treatment))
        self.array, self.channels_last, self.bands = stored.images, stored.channels_last, stored.bands
        self.rows, self.stored_in, self.labelled = rows, rows, labelled

    def labels_of(self, stored: np.ndarray) -> torch.Tensor:
        if self.labelled and (least := self.labels[stored].min(initial=0)) < 0:
            raise DataError(
                f"its label is {least}, which is no class. Leave such rows out with filtered.spec(spec, "
                "keep=labels >= 0), or read all without labels with labelled=False"
            )
        return super().labels_of(stored)

    def fingerprint(self) -> dict[str, Any]:
        is_resampled = self.bands == 4 and (self.runs_user_code or isinstance(self.augment, ResizeAndCrop))
        return super().fingerprint() | ({"fourth_band": "not alpha"} if is_resampled else {})

    def take(self, stored: np.ndarray) -> np.ndarray:
        pixels = self.rows.take("", stored)
        return pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2) if self.channels_last else pixels

    @property
    def traits(self) -> Traits:
        return replace(super().traits, plan=lambda: self.rows.plan(self.kept.ranges))

    def source_records(self) -> np.ndarray | None:
        return self.rows.records() if len(self) == len(self.array) else None

    def content(self) -> str:
        return self.rows.fingerprint()
