"""Images of one size held in HDF5, with the same augmentations as the other image datasets."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loaderspec._errors import DataError, check_count
from loaderspec._formats.hdf5 import SUFFIXES, Hdf5Reader
from loaderspec._storage.finding import Paths, find_files, fingerprint_files, name_files
from loaderspec.datasets._vision.augment import CropAndFlip, Normalize, ResizeAndCrop
from loaderspec.datasets._vision.dataset import ArrayImages
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._order.base import Order, OrderRequest

__all__ = ["spec"]


def spec(
    path: Paths,
    *,
    images: str = "images",
    labels: str = "labels",
    train: bool = True,
    crop_padding: int = 0,
    flip: bool = False,
    crop_size: int | None = None,
    resize_size: int | None = None,
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `(images, labels)`: normalised float32 [B, C, H, W] after `prefetch_fn`, and int64.

    Args:
        images, labels: The arrays' keys. Images are uint8, with 1, 3 or 4 channels first or last, or with no such axis.
        train: False turns off all that is random.
        crop_padding, flip: As for CIFAR: pad and crop back at a random place, and mirror half the images.
        crop_size, resize_size: Instead, as for `imagefolder`: a random resized crop and flip, or a centre crop.
        transform: Then takes each Pillow image. Floats that it returns are not normalised again.
    """
    augment: Any = None
    if crop_size is not None:
        if crop_padding or flip:
            raise DataError("crop_size has its own crop and flip. Leave out crop_padding and flip.")
        augment = ResizeAndCrop(resize_size, check_count("crop_size", crop_size), train)
    elif resize_size is not None:
        raise DataError("resize_size comes before a crop. Give crop_size too.")
    elif train and (crop_padding or flip):
        augment = CropAndFlip(check_count("crop_padding", crop_padding, least=0), flip)
    dataset = _Hdf5Images(path, images, labels, data_subset, augment, transform)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=Normalize(tuple(mean), tuple(std)))


class _Hdf5Images(ArrayImages):
    def __init__(self, path: Paths, images: str, labels: str, *options: Any) -> None:
        self.files, self.reader = find_files(path, SUFFIXES), Hdf5Reader()
        arrays, place = self.reader.open(self.files, [images, labels]), name_files(self.files)
        self.array, shape = arrays[images], arrays[images].shape
        self.channels_last = len(shape) == 4 and shape[3] in (1, 3, 4)
        if self.array.dtype != np.uint8 or not (
            len(shape) == 3 or self.channels_last or shape[1:-2] in ((1,), (3,), (4,))
        ):
            raise DataError(
                f"{place}: {images!r} is {self.array.dtype} {shape}, not uint8 images. Use the hdf5 dataset."
            )
        if arrays[labels].dtype.kind not in "iub" or arrays[labels].shape[1:] not in ((), (1,)) or not shape[0]:
            raise DataError(f"{place}: {labels!r} must hold one integer for each of one or more images.")
        values = arrays[labels].span(0, shape[0]).astype(np.int64).ravel()
        super().__init__(place, values, int(values.max()) + 1, *options)

    def take(self, stored: np.ndarray) -> np.ndarray:  # type: ignore[override]
        pixels = self.array.take(stored)
        return pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2) if self.channels_last else pixels

    def make_order(self, request: OrderRequest) -> Order:
        return self.reader.order([self.array], self.kept.ranges, request)

    def content(self) -> str:
        return fingerprint_files(self.files)

    def locate(self, index: int) -> str:
        return self.array.locate(int(self.kept.stored(np.array([index]))[0]))
