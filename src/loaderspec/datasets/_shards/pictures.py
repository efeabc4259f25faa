"""Cropping and normalising the pictures among a row's columns, as `imagefolder` does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from loaderspec._errors import DataError, listing, refuse_idle_options
from loaderspec._pictures import IMAGENET_MEAN, IMAGENET_STD, Decoding, PixelNormalizer, ResizeAndCrop, channels_first
from loaderspec.datasets._shards.masks import (
    cropped_mask,
    is_mask_column,
    masks_in,
    refuse_possible_masks,
    upright_size,
)


class PictureOptions(NamedTuple):
    crop_size: int | None
    train: bool
    augment: bool | None
    resize_size: int | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    decoding: Decoding
    mask_cols: Sequence[str] | None

    def cropping(self) -> "Cropping | None":
        if self.crop_size is None:
            options = {"resize_size": self.resize_size, "mean": self.mean, "std": self.std}
            options |= {"pixel_range": self.decoding.pixel_range}
            given = {name: value is not None for name, value in options.items()}
            refuse_idle_options("without crop_size", augment=self.augment, alpha=self.decoding.alpha, **given)
            return None
        crop = ResizeAndCrop.of(self.crop_size, self.resize_size, self.train if self.augment is None else self.augment)
        normalize = PixelNormalizer.of(
            IMAGENET_MEAN if self.mean is None else self.mean,
            IMAGENET_STD if self.std is None else self.std,
            is_chosen=self.mean is not None or self.std is not None,
            is_deep=self.decoding.pixel_range is not None,
        )
        return Cropping(crop, normalize, self.decoding, self.mask_cols)


class Cropping(NamedTuple):
    crop: ResizeAndCrop
    normalize: PixelNormalizer
    decoding: Decoding
    mask_cols: Sequence[str] | None

    def pictures_in(self, row: dict[str, Any], is_picture: Callable[[str], bool]) -> tuple[list[str], list[str]]:
        """Returns the names of all the pictures to crop, and of those among them that are no masks."""
        if not (names := list(filter(is_picture, row))):
            raise DataError(f"it has no picture to crop among {listing(row)}, and image_cols names none")
        return names, [name for name in names if not is_mask_column(name, self.mask_cols)]

    def upright(self, row: dict[str, Any], name: str) -> Image.Image:
        return self.decoding.upright_rgb(row[name], f"A picture in {name!r}")

    def cropped(self, row: dict[str, Any], key: int, is_picture: Callable[[str], bool]) -> tuple[list[str], list[str]]:
        """Crops a row's photographs and masks in place, and returns the names of each."""
        _, names = self.pictures_in(row, is_picture)
        size = upright_size(row[names[0]]) if names else None
        masks = masks_in(row, self.mask_cols, size)
        if size is not None and self.mask_cols is None:
            # The only photograph may well be grey.
            known = [*masks, *(names if len(names) == 1 else ())]
            refuse_possible_masks({name: row[name] for name in row if name not in known}, size)
        row |= {name: self.crop(self.upright(row, name), key) for name in names}
        row |= {name: cropped_mask(row[name], name, self.crop, key, size) for name in masks}
        return names, masks

    def normalized(self, picture: Image.Image) -> torch.Tensor:
        return self.normalize.scaled(channels_first(picture)[None])[0]
