"""Cropping and flipping a whole batch at once, with each row's randomness drawn from its key."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from loaderspec._errors import check_count
from loaderspec.specs._batch import empty
from loaderspec.specs._order import below, uniform

_TRIES = 10
_MOST_ENLARGED_PIXELS = 4 << 20
# A reduced picture keeps twice the crop's size, and at least this, so that the crop's edges hardly move.
_LEAST_REDUCED_SIDE = 256


def flips(keys: np.ndarray) -> np.ndarray:
    return uniform(keys, 0) < 0.5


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
            top, left = below(keys[:, None], np.arange(1, 3), 2 * pad + 1).T
            images = sliding_window_view(padded, (1, 1, height, width))[np.arange(count), :, top, left, 0, 0]
        if self.flip:
            images, chosen = np.ascontiguousarray(images), flips(keys)
            # Swapping the bytes of eight pixels at a time is far quicker than a reversed copy of single bytes.
            words = images.view(np.uint64) if width % 8 == 0 else images
            words[chosen] = words[chosen][..., ::-1].byteswap()
        return images


def random_box(key: int, width: int, height: int) -> tuple[int, int, int, int]:
    """Draws a crop's (left, top, right, bottom), with 8 to 100 % of the area and an aspect of 3/4 to 4/3."""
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
    """Resizes a picture's shorter side to `resize`, and then takes a random resized crop and flip, or its centre."""

    resize: int | None
    size: int
    is_random: bool

    @classmethod
    def of(cls, crop_size: int, resize_size: int | None, is_random: bool) -> "ResizeAndCrop":
        """By default resizes only for a centre crop, to 8/7 of it. A `resize_size` of 0 or less never resizes."""
        if resize_size is None and not is_random:
            resize_size = round(check_count("crop_size", crop_size) * 8 / 7)
        return cls(resize_size if (resize_size or 0) > 0 else None, check_count("crop_size", crop_size), is_random)

    def __call__(self, picture: Image.Image, key: int, is_mask: bool = False) -> Image.Image:
        """Returns the picture's crop. A mask is resized without blending its values."""
        resampling = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
        width, height = picture.size
        if self.resize is not None:
            short = min(picture.size)
            width, height = (self.resize if side == short else int(self.resize * side / short) for side in picture.size)
        if self.is_random:
            box = random_box(key, width, height)
        else:
            left, top = (
                round((side - self.size) / 2) if side >= self.size else -((self.size - side) // 2)
                for side in (width, height)
            )
            box = left, top, left + self.size, top + self.size
        picture = _part_of_resized(picture, (width, height), box, resampling)
        if not self.is_random:
            return picture
        picture = picture.resize((self.size, self.size), resampling)
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips(np.array([key], np.uint64))[0] else picture


def _part_of_resized(
    picture: Image.Image, size: tuple[int, int], box: tuple[int, int, int, int], resampling: Image.Resampling
) -> Image.Image:
    """Resizes a picture to `size` and returns its `box`. If it would grow huge, only that part is resized."""
    if size == picture.size or size[0] * size[1] <= max(_MOST_ENLARGED_PIXELS, picture.width * picture.height):
        return (picture if size == picture.size else picture.resize(size, resampling)).crop(box)
    left, top, right, bottom = (min(max(edge, 0), side) for edge, side in zip(box, size * 2))
    within = tuple(edge * old / new for edge, old, new in zip((left, top, right, bottom), picture.size * 2, size * 2))
    part = picture.resize((right - left, bottom - top), resampling, within)  # type: ignore[arg-type]
    return part.crop((box[0] - left, box[1] - top, box[2] - left, box[3] - top))


class Reducible(NamedTuple):
    """A picture whose decoder may be able to scale it down, which is quicker than decoding all of it.

    Attributes:
        size: Its full width and height.
        decode: Given 1, 2, 4 or 8, returns it at that fraction of its size, or else in full. The array is of
            [height, width, 4], with an unused fourth byte, which is what torch's kernel takes.
    """

    size: tuple[int, ...]
    decode: Callable[[int], np.ndarray]

    def crop(self, box: tuple[int, int, int, int], least: int) -> np.ndarray:
        """Returns the pixels in a box, at the smallest scale that leaves `least` of them on either side."""
        left, top, right, bottom = box
        shorter = min(right - left, bottom - top)
        image = self.decode(next((reduction for reduction in (8, 4, 2) if shorter >= least * reduction), 1))
        across, down = image.shape[1] / self.size[0], image.shape[0] / self.size[1]
        return image[round(top * down) : round(bottom * down), round(left * across) : round(right * across)]


def quickly_resized_crops(pictures: Iterable[Reducible], keys: np.ndarray, size: int) -> np.ndarray:
    """Makes `ResizeAndCrop`'s random crops with torch, which resizes three times as fast.

    They are within a grey level of Pillow's, unless a JPEG's crop is large enough to be decoded at a smaller scale.
    """
    crops = empty((len(keys), 3, size, size), np.uint8)
    for out, picture, key, is_flipped in zip(crops, pictures, keys.tolist(), flips(keys).tolist()):
        part = picture.crop(random_box(key, *picture.size), least=max(2 * size, _LEAST_REDUCED_SIDE))
        pixels = torch.from_numpy(part[None].copy()).permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True).numpy()[0, :3]
        out[...] = resized[..., ::-1] if is_flipped else resized
    return crops
