"""Datasets with a picture's file for each row, which are decoded and cropped on threads."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from loaderspec._errors import DataError, NotTheRowsFaultError, refuse_idle_options
from loaderspec._formats import read_picture, upright, upright_size
from loaderspec._pictures.augment import ResizeAndCrop, quickly_resized_crops
from loaderspec._pictures.dataset import Images, Treatment
from loaderspec._pictures.decoding import Alpha, Decoding
from loaderspec._pictures.normalizing import IMAGENET_MEAN, IMAGENET_STD, PixelNormalizer
from loaderspec._storage import File

_Decoded = TypeVar("_Decoded")


@dataclass(frozen=True)
class PictureSettings:
    """The options of `imagefolder.spec` that say how a picture becomes a tensor."""

    train: bool = True
    crop_size: int = 224
    resize_size: int | None = None
    augment: bool | None = None
    quick_resize: bool = False
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    pixel_range: Sequence[float] | None = None
    alpha: Alpha | None = None
    frame: int | None = None
    data_subset: str | None = None
    transform: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        # So that a slip is refused before any file is listed.
        self.treatment()
        self.decoding()

    def treatment(self) -> Treatment:
        crops = self.transform is None or self.augment is not None
        if not crops:
            given = {
                "crop_size": self.crop_size != 224,
                "resize_size": self.resize_size,
                "quick_resize": self.quick_resize,
            }
            refuse_idle_options("with a transform, unless augment is set", **given)
        crop = ResizeAndCrop.of(self.crop_size, self.resize_size, self.train if self.augment is None else self.augment)
        refuse_idle_options("with resize_size", quick_resize=self.quick_resize and crop.is_random and crop.resize)
        is_chosen = self.mean is not IMAGENET_MEAN or self.std is not IMAGENET_STD
        normalize = PixelNormalizer.of(self.mean, self.std, is_chosen, is_deep=self.pixel_range is not None)
        return Treatment(self.data_subset, crop if crops else None, self.transform, normalize)

    def decoding(self) -> Decoding:
        return Decoding(self.pixel_range, self.alpha, self.frame)


class PictureFiles(Images):
    """Gives `(images, labels)`. A subclass defines `file` and `content`, and gives `normalize` as the `prefetch_fn`.

    Args:
        place: What errors call the data.
        labels: An array with a number, or a row of them, for each picture.
        classes: The number of classes, for a YAML's model.
        groups: Each row's class, if `data_subset` is to cut each class alike.
    """

    most_threads = 32

    def __init__(
        self, place: str, labels: np.ndarray, classes: int, settings: PictureSettings, groups: np.ndarray | None = None
    ) -> None:
        super().__init__(place, labels, classes, settings.treatment(), groups)
        self.decoding, self._resizes_quickly = settings.decoding(), settings.quick_resize and self.is_augmented

    def file(self, stored: int) -> File:
        """Returns the picture of one of the `stored_rows`."""
        raise NotImplementedError

    def _decoded(self, stored: np.ndarray, decode: Callable[[File], _Decoded]) -> Iterator[_Decoded]:
        """Decodes a picture once for all the rows in a run that ask for it."""
        for row, run in groupby(stored.tolist()):
            decoded = decode(self.file(row))
            # A transform may edit what it is given.
            yield from (decoded if self.transform is None else copy(decoded) for _ in list(run)[1:])
            yield decoded

    def pictures(self, stored: np.ndarray) -> Iterator[Image.Image]:
        return self._decoded(stored, self.decoding.read)

    def pixels(self, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if self._resizes_quickly and isinstance(self.augment, ResizeAndCrop):
            return quickly_resized_crops(self._decoded(stored, self.decoding.reducible), keys, self.augment.size)
        return super().pixels(stored, keys)

    def cropped_mask(self, stored: int, mask: File, key: int) -> np.ndarray:
        """Returns the ids in a mask's file, with the crop and the flip that its picture gets under this key."""
        if self.transform is not None or not isinstance(crop := self.augment, ResizeAndCrop):
            raise NotTheRowsFaultError(
                "A transform, or an algorithm such as RandAugment, could move a picture and not its mask. Leave it "
                "out, and change both with mapped.spec."
            )
        with self.file(stored).open() as stream:
            size = upright_size(Image.open(stream))
        if (ids := _ids_in(mask)).shape != size[::-1]:
            raise DataError(f"its mask {mask} is {ids.shape}, but its picture's height and width are {size[::-1]}")
        if not crop.is_random and (crop.resize or min(size)) < crop.size:
            raise NotTheRowsFaultError(
                f"A crop of {crop.size} reaches beyond {mask}. Set resize_size to at least that."
            )
        return np.asarray(crop(Image.fromarray(ids), key, is_mask=True))


def _ids_in(file: File) -> np.ndarray:
    with file.open() as stream:
        mask = read_picture(stream)
        if getattr(mask, "format", None) == "JPEG":
            raise DataError(f"its mask {file} is a JPEG, which blurs ids into others. Save the masks as PNG")
        values = np.atleast_3d(mask if isinstance(mask, np.ndarray) else np.asarray(upright(mask)))
    # Any alpha is passed over.
    colours = values[..., :3] if values.shape[2] > 2 else values[..., :1]
    if (colours != colours[..., :1]).any() or (values.dtype.kind == "f" and (values % 1).any()):
        raise DataError(f"its mask {file} holds colours or fractions, and not ids. Save it with a palette, or as grey")
    return colours[..., 0].astype(np.uint8 if values.dtype.itemsize == 1 else np.int32)
