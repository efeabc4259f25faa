"""Running a user's transform, and making tensors of what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaderspec._errors import DataError, FunctionError, NotTheRowsFaultError, listing, shortage
from loaderspec.specs._batch import stack
from loaderspec.specs._contract import Dataset, seed_host

Transform = Callable[[Any], Any]
# A picture, or several views of it.
Pixels = torch.Tensor | list[torch.Tensor]

_MOST_COLOURS = 4


class TransformError(FunctionError, NotTheRowsFaultError):
    """A transform is at fault, so `max_bad_rows` does not replace the row."""


def transformed(transform: Transform, value: Any, seed: int, dataset: Dataset, index: int) -> Any:
    """Seeds and runs a transform on a row's value. The transform may raise a `DataError` to call the row bad."""
    seed_host(seed, transform)
    try:
        result = transform(value)
    except Exception as error:
        if isinstance(error, DataError) or shortage(error):
            raise
        raise TransformError(
            f"Row {index} ({dataset.locate(index)}) was read, but the transform raised {type(error).__name__}: "
            f"{str(error).rstrip('.')}. Mend that function; or if the row is bad, make it raise a DataError."
        ) from error
    if result is None:
        raise TransformError("The transform returned None. To drop rows, use filtered.spec.")
    return result


def as_pixels(result: Any, given: Image.Image) -> Pixels:
    """Returns what a transform made of the picture `given` as one tensor or several, with channels first."""
    if isinstance(result, (list, tuple)) and result:
        return [_as_tensor(view, given) for view in result]
    return _as_tensor(result, given)


def _as_tensor(result: Any, given: Image.Image) -> torch.Tensor:
    if isinstance(result, Image.Image):
        # A palette's indices and single bits are not brightnesses, so they are converted first.
        mode = {"P": "RGB", "1": "L"}.get(result.mode)
        return channels_first(result if mode is None else result.convert(mode))
    if isinstance(result, torch.Tensor):
        tensor = result.as_subclass(torch.Tensor)
        # A tensor of floats is left as its model wants it, but bytes must still be normalised by channel.
        is_turned = tensor.dtype == torch.uint8 and tensor.ndim > 2 and _has_channels_last(tensor.shape, given)
        return tensor.movedim(-1, -3) if is_turned else tensor
    if not isinstance(result, np.ndarray) or result.dtype.kind not in "biuf":
        keys = f" with the keys {listing(result)}" if isinstance(result, Mapping) else ""
        raise TransformError(
            f"The transform returned a value of type {type(result).__name__}{keys}. Make it return the picture alone, "
            "as a Pillow image, an array or a tensor; or a list of those."
        )
    tensor = torch.from_numpy(result.astype(result.dtype.newbyteorder("=")))
    if tensor.ndim < 3:
        return tensor[None] if tensor.ndim == 2 else tensor
    if (is_last := _has_channels_last(tensor.shape, given)) is None:
        raise TransformError(
            f"The transform returned an array of shape {result.shape}, whose channels may be first or last. Make it "
            "return a tensor with its channels first."
        )
    return tensor.movedim(-1, -3) if is_last else tensor


def _has_channels_last(shape: Sequence[int], given: Image.Image) -> bool | None:
    """Tries several signs of where the channels are, and goes by the first that is clear. None means that none is."""
    (first, middle, last), bands, size = shape[-3:], len(given.getbands()), (given.height, given.width)
    signs = [
        (first == bands, last == bands),
        ((middle, last) == size != (first, middle), (first, middle) == size),
        (first <= _MOST_COLOURS, last <= _MOST_COLOURS),
        (first < middle == last, first == middle > last),
    ]
    return next((for_last for for_first, for_last in signs if for_first != for_last), None)


def channels_first(picture: Image.Image | np.ndarray) -> torch.Tensor:
    """Returns a picture, or an array of [height, width, bands], as a tensor of [bands, height, width]."""
    values = np.atleast_3d(np.asarray(picture))
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("=")).transpose(2, 0, 1))


def stacked(rows: Sequence[Pixels]) -> Pixels:
    """Stacks what a transform gave into a batch. With several views of each row, it returns a batch of each."""
    if len(forms := set(map(_form, rows))) > 1:
        raise TransformError(
            f"The transform gave images of different shapes or types, {' and '.join(sorted(forms)[:2])}. Make it "
            "resize them all alike."
        )
    return stack(rows)


def _form(pixels: Pixels) -> str:
    if isinstance(pixels, list):
        return f"[{', '.join(map(_form, pixels))}]"
    return f"{str(pixels.dtype).removeprefix('torch.')} {tuple(pixels.shape)}"
