"""Crops, flips and normalising, for a whole batch at once and keyed by row."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from loaderspec._errors import DataError, check_count, warn
from loaderspec.specs._batch import empty
from loaderspec.specs._order import below, uniform

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_TRIES = 10
_PIXELS_SCALED_AT_ONCE = 1 << 17
_NOT_IMAGES = (
    "An image spec's prefetch_fn normalises batches of (images, labels), and this batch has another form. Scale the "
    "pixels yourself, and use spec._replace(prefetch_fn=None)."
)


def flips(keys: np.ndarray) -> np.ndarray:
    return uniform(keys, 0) < 0.5


def crop_offsets(keys: np.ndarray, padding: int) -> np.ndarray:
    """Each row's top and left in the padded image."""
    return below(keys[:, None], np.arange(1, 3), 2 * padding + 1)


@dataclass(frozen=True)
class CropAndFlip:
    """Pads with zeros, crops back to size at a random place, and mirrors half the images."""

    padding: int
    flip: bool

    def __call__(self, images: np.ndarray, keys: np.ndarray) -> np.ndarray:
        count, channels, height, width = images.shape
        if pad := self.padding:
            padded = np.zeros((count, channels, height + 2 * pad, width + 2 * pad), images.dtype)
            padded[:, :, pad:-pad, pad:-pad] = images
            top, left = crop_offsets(keys, pad).T
            images = sliding_window_view(padded, (1, 1, height, width))[np.arange(count), :, top, left, 0, 0]
        if self.flip:
            images, chosen = np.ascontiguousarray(images), flips(keys)
            # Swapping the bytes of eight pixels at a time is far quicker than a reversed copy of single bytes.
            words = images.view(np.uint64) if width % 8 == 0 else images
            words[chosen] = words[chosen][..., ::-1].byteswap()
        return images


def random_box(key: int, width: int, height: int) -> tuple[int, int, int, int]:
    """(left, top, right, bottom) for a random resized crop: 8 to 100 % of the area, at an aspect of 3/4 to 4/3."""
    *tries, (across, down) = uniform(key, np.arange(1, 2 * _TRIES + 3)).reshape(-1, 2).tolist()
    for share, lean in tries:
        area, aspect = width * height * (0.08 + 0.92 * share), (4 / 3) ** (2 * lean - 1)
        wide, tall = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < tall <= height:
            left, top = int(across * (width - wide + 1)), int(down * (height - tall + 1))
            return left, top, left + wide, top + tall
    wide, tall = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - wide) // 2, (height - tall) // 2, (width + wide) // 2, (height + tall) // 2


@dataclass(frozen=True)
class ResizeAndCrop:
    """A random resized crop and flip, or else a centre crop, after resizing the shorter side to `resize`."""

    resize: int | None
    size: int
    is_random: bool

    @classmethod
    def of(cls, crop_size: int, resize_size: int | None, is_random: bool) -> "ResizeAndCrop":
        """By default only a centre crop is resized first, to 8/7 of its size. At 0 or less, nothing is."""
        if resize_size is None and not is_random:
            resize_size = round(check_count("crop_size", crop_size) * 8 / 7)
        return cls(resize_size if (resize_size or 0) > 0 else None, check_count("crop_size", crop_size), is_random)

    def __call__(self, picture: Image.Image, key: int) -> Image.Image:
        if self.resize is not None:
            short = min(picture.size)
            width, height = (self.resize if side == short else int(self.resize * side / short) for side in picture.size)
            picture = picture.resize((width, height), Image.Resampling.BILINEAR)
        if not self.is_random:
            left, top = (
                round((side - self.size) / 2) if side >= self.size else -((self.size - side) // 2)
                for side in picture.size
            )
            return picture.crop((left, top, left + self.size, top + self.size))
        picture = picture.crop(random_box(key, *picture.size)).resize((self.size, self.size), Image.Resampling.BILINEAR)
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips(np.array([key], np.uint64))[0] else picture


def quickly_resized_crops(images: Iterable[np.ndarray], keys: np.ndarray, size: int) -> np.ndarray:
    """`ResizeAndCrop`'s random crops, to within a grey level. torch resizes three times as fast.

    The `images` have four bytes a pixel, as its kernel takes them.
    """
    crops = empty((len(keys), 3, size, size), np.uint8)
    for out, image, key, is_flipped in zip(crops, images, keys.tolist(), flips(keys).tolist()):
        left, top, right, bottom = random_box(key, image.shape[1], image.shape[0])
        pixels = torch.from_numpy(image[None, top:bottom, left:right].copy()).permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True).numpy()[0, :3]
        out[...] = resized[..., ::-1] if is_flipped else resized
    return crops


@dataclass(frozen=True)
class Normalize:
    """A `prefetch_fn` that turns bytes into normalised floats. Floats, from a user's transform, pass as they are."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        if not all(self.std):
            raise DataError(f"std is {list(self.std)}, and nothing can be divided by 0. To scale by nothing, give 1.")
        if max(self.mean, default=0) > 1:
            warn(f"mean is {list(self.mean)}, but pixels go from 0 to 1. Divide mean and std by 255.")

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (tuple, list)) or len(batch) != 2 or not torch.is_tensor(batch[0]):
            raise DataError(_NOT_IMAGES)
        images, labels = batch
        if images.dtype != torch.uint8:
            return images, labels
        if images.ndim < 3:
            raise DataError(_NOT_IMAGES)
        if {len(self.mean), len(self.std)} - {1, images.shape[1]}:
            raise DataError(f"mean and std need one value, or one for each of the {images.shape[1]} channels.")
        mean, std = (255 * torch.tensor(values, device="cpu").view(-1, 1, 1) for values in (self.mean, self.std))
        if images.is_cpu:
            return torch.from_numpy(_scaled(images.numpy(), mean.numpy(), std.numpy())), labels
        mean, std = (values.to(images.device, non_blocking=True) for values in (mean, std))
        return images.float().sub_(mean).div_(std), labels


def _scaled(images: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """A few images at a time, which then stay in the processor's cache."""
    scaled, step = empty(images.shape, np.float32), max(1, _PIXELS_SCALED_AT_ONCE // max(1, images[:1].size))
    for start in range(0, len(images), step):
        part = scaled[start : start + step]
        part[...] = images[start : start + step]
        part -= mean
        part /= std
    return scaled
