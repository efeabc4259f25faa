"""Cropping and normalising the pictures among a row's columns, as `imagefolder` does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image

from loaderspec._errors import refuse_idle_options, warn
from loaderspec.datasets._vision import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Normalize,
    ResizeAndCrop,
    channels_first,
    check_pixel_range,
    upright_rgb,
)


class PictureOptions(NamedTuple):
    crop_size: int | None
    train: bool
    augment: bool | None
    resize_size: int | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    pixel_range: Sequence[float] | None

    def cropping(self) -> "Cropping | None":
        if self.crop_size is None:
            given = {name: getattr(self, name) is not None for name in ("resize_size", "mean", "std", "pixel_range")}
            refuse_idle_options("without crop_size", augment=self.augment, **given)
            return None
        check_pixel_range(self.pixel_range)
        crop = ResizeAndCrop.of(self.crop_size, self.resize_size, self.train if self.augment is None else self.augment)
        normalize = Normalize(tuple(self.mean or IMAGENET_MEAN), tuple(self.std or IMAGENET_STD))
        return Cropping(crop, normalize, self.pixel_range)


class Cropping(NamedTuple):
    crop: ResizeAndCrop
    normalize: Normalize
    pixel_range: Sequence[float] | None

    def cropped(self, picture: Image.Image, key: int, column: str) -> Image.Image:
        return self.crop(upright_rgb(picture, f"A picture in {column!r}", self.pixel_range), key)

    def normalized(self, picture: Image.Image) -> torch.Tensor:
        """Only a colour picture is: another may be a mask."""
        pixels = as_stored(picture)
        return self.normalize((pixels[None], None))[0][0] if picture.mode == "RGB" else pixels


def as_stored(picture: Image.Image) -> torch.Tensor:
    """[channels, height, width]."""
    if picture.mode == "P":
        warn(
            "A picture with a palette comes as its indices, which suits a mask. For its colours, set crop_size; to "
            "confirm the indices, return np.array(picture) from a transform."
        )
    return channels_first(picture)
