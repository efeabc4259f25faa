"""Telling masks from photographs among a row's columns, and giving them their photograph's crop."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaderspec._errors import DataError, NotTheRowsFaultError, suggest
from loaderspec._formats import Picture, upright
from loaderspec._pictures import ResizeAndCrop
from loaderspec.datasets._picture_folders import is_named_as_mask
from loaderspec.specs._batch import ARRAYS

# An array of "labels" may as well hold boxes.
_SURELY_MASK = re.compile(r"^(mask|seg|segmap)s?(\.|$)", re.IGNORECASE)
# A key of a picture's `info`, which Pillow passes on to whatever a transform makes of that picture.
_MARK = "loaderspec.is_mask"

# A width and a height.
Size = tuple[int, int]


def upright_size(picture: Picture) -> Size:
    return upright(picture).size if isinstance(picture, Image.Image) else (picture.shape[1], picture.shape[0])


def is_mask_column(name: str, mask_cols: Sequence[str] | None) -> bool:
    """Whether a picture in the column of this name is a mask."""
    return is_named_as_mask(name) if mask_cols is None else name in mask_cols


def masks_in(row: dict[str, Any], mask_cols: Sequence[str] | None, size: Size | None) -> list[str]:
    """Names a row's masks: `mask_cols`, or by default pictures and arrays of that `size` with a mask's name."""
    if mask_cols is None:
        named = filter(is_named_as_mask, row)
        return [name for name in named if _pictures_in(row[name]) or _axis_of(row[name], size) is not None]
    for name in (name for name in mask_cols if name not in row):
        raise DataError(f"it has no {name!r}, which mask_cols names. {suggest(name, row)}")
    return list(mask_cols)


def refuse_possible_masks(others: dict[str, Any], size: Size) -> None:
    """Refuses a value that may be the mask of a photograph of that size, and would be blended or left uncropped."""
    for name, value in others.items():
        is_plain = isinstance(value, Image.Image) and len(value.getbands()) == 1 and value.format != "JPEG"
        is_undecoded = isinstance(value, bytes) and value.startswith(b"\x89PNG") and is_named_as_mask(name)
        is_other_size = isinstance(value, ARRAYS) and value.ndim > 1 and _SURELY_MASK.search(name)
        if is_plain or is_undecoded or is_other_size or _holds_array_of(value, size):
            raise NotTheRowsFaultError(
                f"{name!r} may be a mask of the picture beside it. To give it the same crop and keep its values, set "
                f"mask_cols=[{name!r}]; if the rows have no mask, set mask_cols=[]."
            )


def mark(mask: Any) -> None:
    for picture in _pictures_in(mask):
        picture.info[_MARK] = True


def is_marked(picture: Image.Image) -> bool:
    return _MARK in picture.info


def cropped_mask(mask: Any, name: str, crop: ResizeAndCrop, key: int, size: Size | None) -> Any:
    """Crops a picture, an array or a list of pictures as their photograph is cropped, whose `size` they must have."""
    if isinstance(mask, list):
        return [cropped_mask(each, name, crop, key, size) for each in mask]
    if isinstance(mask, Image.Image):
        mask = upright(mask)
        if mask.size == (size or mask.size):
            _refuse_padding(name, crop, mask.size)
            return crop(mask, key, is_mask=True)
    elif size is not None and (axis := _axis_of(mask, size)) is not None:
        _refuse_padding(name, crop, size)
        # Pillow takes few kinds of array, so it crops the pixels' numbers in their place.
        numbers = Image.fromarray(np.arange(size[0] * size[1], dtype=np.int32).reshape(size[::-1]))
        rows, columns = np.divmod(np.asarray(crop(numbers, key, is_mask=True)), size[0])
        cropped = mask[(*[slice(None)] * axis, rows, columns)]
        return cropped.contiguous() if torch.is_tensor(cropped) else np.ascontiguousarray(cropped)
    found = mask.size[::-1] if isinstance(mask, Image.Image) else getattr(mask, "shape", type(mask).__name__)
    raise DataError(
        f"its mask {name!r} is {found}, but its picture's height and width are {size and size[::-1]}, so one crop "
        "cannot fit both. If that is no mask, leave it out of mask_cols, which may be []"
    )


def _refuse_padding(name: str, crop: ResizeAndCrop, size: Size) -> None:
    if not crop.is_random and (crop.resize or min(size)) < crop.size:
        raise NotTheRowsFaultError(
            f"A crop of {crop.size} reaches beyond the mask {name!r}, which has no values there. Set resize_size to "
            "at least crop_size."
        )


def _pictures_in(value: Any) -> list[Image.Image]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Image.Image)]


def _holds_array_of(value: Any, size: Size) -> bool:
    """Whether it has that height and width: as an array, as lists of lists, or as one of a mapping's values."""
    if isinstance(value, Mapping):
        return any(_holds_array_of(part, size) for part in value.values())
    if isinstance(value, list) and len(value) == size[1]:
        return all(isinstance(row, list) and len(row) == size[0] for row in value)
    return _axis_of(value, size) is not None


def _axis_of(value: Any, size: Size | None) -> int | None:
    """Returns the axis of an array's height if it has this height and width, and otherwise None."""
    if size is None or not isinstance(value, ARRAYS):
        return None
    return next((axis for axis in (0, 1) if value.shape[axis : axis + 2] == size[::-1]), None)
