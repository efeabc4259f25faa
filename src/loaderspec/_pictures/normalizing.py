"""Turning bytes into normalised floats, for a whole batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, NotTheRowsFaultError
from loaderspec.specs._batch import empty

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_PIXELS_SCALED_AT_ONCE = 1 << 17
# A std this large must be meant for pixels that go up to 255.
_LEAST_STD_OF_BYTES = 10
_NOT_IMAGES = (
    "An image spec's prefetch_fn normalises batches of (images, labels), and a transform or a collate_fn gave this "
    "batch another form. Scale the pixels yourself, and use spec._replace(prefetch_fn=None)."
)


@dataclass(frozen=True)
class PixelNormalizer:
    """A `prefetch_fn` that turns bytes into normalised floats. Floats, from a user's transform, pass as they are.

    Attributes:
        mean, std: The values for pixels that go from 0 to 1.
        is_chosen: Whether the user gave them, and so must be told if they are not applied.
        was_in_bytes: Whether the user gave them for pixels that go from 0 to 255.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    is_chosen: bool = field(default=False, compare=False)
    was_in_bytes: bool = field(default=False, compare=False)

    @classmethod
    def of(
        cls, mean: Sequence[float], std: Sequence[float], is_chosen: bool, is_deep: bool = False
    ) -> "PixelNormalizer":
        """Takes `mean` and `std` for pixels up to 1 or up to 255. `is_deep` says that stored pixels exceed 8 bits."""
        mean, std = (np.ravel(values).tolist() for values in (mean, std))
        if not all(std):
            raise DataError(f"std is {std}, and nothing can be divided by 0. To scale by nothing, give 1.")
        if max(mean) <= 1 and max(std) < _LEAST_STD_OF_BYTES:
            return cls(tuple(mean), tuple(std), is_chosen)
        if is_deep or max(mean) > 255 or min(std) < 1 or 0 < max(mean) <= 1:
            raise DataError(
                f"mean is {mean} and std is {std}, whose units are in doubt. Give both for pixels that go from 0 "
                "(black) to 1 (white)."
            )
        return cls(tuple(value / 255 for value in mean), tuple(value / 255 for value in std), is_chosen, True)

    def meanings(self) -> dict[str, Any]:
        """Returns what two datasets must agree on, for a normalised pixel to mean the same in both."""
        # One value stands for every channel.
        each = [values[:1] if len(set(values)) == 1 else values for values in (self.mean, self.std)]
        return {"mean and std": str([[round(value, 3) for value in values] for values in each])}

    def for_a_model(self, transform: Any) -> dict[str, Any]:
        """Returns the options that tell a model how pixels are normalised. After a transform, that is not known."""
        mean, std = (self.mean, self.std) if transform is None else ((), ())
        return {"pixel_mean": mean, "pixel_std": std}

    def fingerprint(self) -> dict[str, Any]:
        return {"mean_units": 255} if self.was_in_bytes else {}

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            raise DataError(_NOT_IMAGES)
        images, labels = batch
        if not isinstance(images, (tuple, list)):
            return self.scaled(images), labels
        if len({view.shape[-3:-2] for view in images if getattr(view, "dtype", None) == torch.uint8}) > 1:
            # Views with different numbers of channels may be a picture and its mask, which must not be scaled.
            raise DataError(_NOT_IMAGES)
        return list(map(self.scaled, images)), labels

    def scaled(self, images: Any) -> torch.Tensor:
        if not torch.is_tensor(images) or (images.dtype == torch.uint8 and images.ndim < 3):
            raise DataError(_NOT_IMAGES)
        if images.dtype != torch.uint8:
            self.refuse_if_chosen(f"gave {str(images.dtype).removeprefix('torch.')} values")
            return images
        channels = images.shape[-3] if images.ndim > 3 else 1
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise NotTheRowsFaultError(
                f"mean and std need one value, or one for each of the {channels} channels that the pictures have, "
                "after any transform."
            )
        mean, std = (255 * torch.tensor(values, device="cpu").view(-1, 1, 1) for values in (self.mean, self.std))
        if images.is_cpu:
            return torch.from_numpy(_scaled(images.numpy(), mean.numpy(), std.numpy()))
        mean, std = (values.to(images.device, non_blocking=True) for values in (mean, std))
        return images.float().sub_(mean).div_(std)

    def refuse_if_chosen(self, fault: str) -> None:
        """Refuses a `mean` and `std` that the user gave. `fault` says what a transform did to make them idle."""
        if self.is_chosen:
            raise NotTheRowsFaultError(
                f"mean and std do nothing, since the transform {fault}, which are not normalised. Make it return "
                "Pillow images; or normalise within it, and leave mean and std out."
            )


def _scaled(images: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Normalises a few images at a time, so that they stay in the processor's cache."""
    scaled, step = empty(images.shape, np.float32), max(1, _PIXELS_SCALED_AT_ONCE // max(1, images[:1].size))
    for start in range(0, len(images), step):
        part = scaled[start : start + step]
        part[...] = images[start : start + step]
        part -= mean
        part /= std
    return scaled
