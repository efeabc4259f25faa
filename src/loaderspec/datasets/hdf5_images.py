"""Images of one size held in HDF5, with the same augmentations as the other image datasets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from loaderspec._errors import DataError, check_count
from loaderspec._formats import HDF5_SUFFIXES, ArrayRows, Hdf5Reader, Ordering, bring_to_hand
from loaderspec._storage import Paths, find_files, name_files
from loaderspec.datasets._labels import NO_LABEL
from loaderspec.datasets._vision import ArrayImages, CropAndFlip, Normalize, ResizeAndCrop, Treatment
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Fetch, Traits, compared_on_resume
from loaderspec.specs._order import Plan

__all__ = ["spec"]


@compared_on_resume(but=("labelled", "data_subset", "window"))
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
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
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
        crop_padding, flip: As for CIFAR: pad and crop back at a random place, and mirror half the images.
        crop_size, resize_size: Instead, as for `imagefolder`: a random resized crop and flip, or a centre crop.
        transform: Then takes each Pillow image. Floats that it returns are not normalised again.
        order: "blocks" shuffles `window` blocks together, so that each machine reads only its share.
        labelled: False, for predicting, reads no labels, and gives each image -1.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    is_random = train if augment is None else augment
    crop: CropAndFlip | ResizeAndCrop | None = None
    if crop_size is not None:
        if crop_padding or flip:
            raise DataError("crop_size has its own crop and flip. Leave out crop_padding and flip.")
        crop = ResizeAndCrop(resize_size, check_count("crop_size", crop_size), is_random)
    elif resize_size is not None:
        raise DataError("resize_size comes before a crop. Give crop_size too.")
    elif is_random and (crop_padding or flip):
        crop = CropAndFlip(check_count("crop_padding", crop_padding, least=0), flip)
    dataset = _Hdf5Images(
        path,
        images,
        labels if labelled else None,
        Treatment(data_subset, crop, transform),
        Ordering(order, window).decided(),
    )
    drop_last = train if drop_last is None else drop_last
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=Normalize(tuple(mean), tuple(std)))


class _Hdf5Images(ArrayImages):
    def __init__(self, path: Paths, images: str, labels: str | None, treatment: Treatment, ordering: Ordering) -> None:
        files = find_files(path, HDF5_SUFFIXES)
        bring_to_hand(files, ordering)
        arrays, place = Hdf5Reader().open(files, [images] if labels is None else [images, labels]), name_files(files)
        self.array, shape = arrays[images], arrays[images].shape
        self.channels_last = len(shape) == 4 and shape[3] in (1, 3, 4)
        if self.array.dtype != np.uint8 or not (
            len(shape) == 3 or self.channels_last or shape[1:-2] in ((1,), (3,), (4,))
        ):
            raise DataError(
                f"{place}: {images!r} is {self.array.dtype} {shape}, not uint8 images. Use the hdf5 dataset."
            )
        values = np.full(shape[0], NO_LABEL)
        if labels is not None:
            if arrays[labels].dtype.kind not in "iub" or arrays[labels].shape[1:] not in ((), (1,)) or not shape[0]:
                raise DataError(f"{place}: {labels!r} must hold one integer for each of one or more images.")
            values = arrays[labels].span(0, shape[0]).astype(np.int64).ravel()
        super().__init__(place, values, int(values.max(initial=NO_LABEL)) + 1, treatment)
        self.rows = ArrayRows(files, {"": self.array}, ordering)
        self.options = {**self.options, "order": ordering.order}

    def take(self, stored: np.ndarray) -> np.ndarray:
        pixels = self.rows.take("", stored)
        return pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2) if self.channels_last else pixels

    @property
    def traits(self) -> Traits:
        return replace(super().traits, plan=lambda: Plan(len(self), blocks=self.rows.blocks(self.kept.ranges)))

    def content(self) -> str:
        return self.rows.fingerprint()

    @property
    def is_fetched(self) -> bool:
        return self.rows.is_fetched

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return self.rows.fetches(self.kept.stored(indices))

    def locate(self, index: int) -> str:
        return self.array.locate(int(self.kept.stored(np.array([index]))[0]))
