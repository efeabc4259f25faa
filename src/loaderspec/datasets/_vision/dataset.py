"""The base of image datasets."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import VisionDataset

from loaderspec._errors import DataError, calling
from loaderspec.datasets._data_subset import DataSubset
from loaderspec.datasets._labels import LABEL_FIELDS
from loaderspec.datasets._vision.augment import CropAndFlip, ResizeAndCrop
from loaderspec.specs._batch import Sample, empty
from loaderspec.specs._contract import BatchDataset, Traits, digest, seed_host, spread
from loaderspec.specs._order import Rows, draw


class Treatment(NamedTuple):
    """What every image dataset lets its user choose."""

    data_subset: str | None
    augment: CropAndFlip | ResizeAndCrop | None
    transform: Callable[[Image.Image], Any] | None


class Images(BatchDataset, VisionDataset):
    """A VisionDataset, because Composer's RandAugment, AugMix and ColOut work by editing one's `transform`."""

    def __init__(self, root: str, labels: np.ndarray, classes: int, treatment: Treatment) -> None:
        VisionDataset.__init__(self, root, transform=treatment.transform)
        self.labels, self.num_classes, self.augment = labels, classes, treatment.augment
        self.kept = DataSubset(treatment.data_subset, len(labels), root)
        self.options = {"augment": self.augment and vars(self.augment)}
        self.is_augmented = isinstance(self.augment, CropAndFlip) or bool(self.augment and self.augment.is_random)

    @property
    def traits(self) -> Traits:
        return Traits(model_options=lambda: {"num_classes": self.num_classes}, values_of=self._values_of)

    def _values_of(self, name: str) -> np.ndarray | None:
        return self.labels[self.kept.stored(np.arange(len(self)))] if name in (*LABEL_FIELDS, "1") else None

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None

    @property
    def is_random(self) -> bool:
        return self.runs_user_code or self.is_augmented

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.kept.stored(indices)

    def pictures(self, stored: np.ndarray) -> Iterable[Image.Image]:
        raise NotImplementedError

    def pixels(self, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The augmented images as [rows, channels, height, width]."""
        assert isinstance(self.augment, ResizeAndCrop)
        out = None
        for slot, picture in enumerate(map(self.augment, self.pictures(stored), keys.tolist())):
            bands = picture.split()
            out = empty((len(stored), len(bands), *picture.size[::-1]), np.uint8) if out is None else out
            for plane, band in zip(out[slot], bands):
                plane[...] = np.asarray(band)
        assert out is not None
        return out

    def _transformed(self, stored: np.ndarray, keys: np.ndarray) -> list[torch.Tensor]:
        pictures = self.pictures(stored) if self.augment is None else map(to_picture, self.pixels(stored, keys))
        images: list[Any] = []
        for picture, key in zip(pictures, draw(keys, 1 << 32).tolist()):
            seed_host(key)
            with calling("The transform"):
                image = picture if self.transform is None else self.transform(picture)
            images.append(image if isinstance(image, torch.Tensor) else channels_first(image))
        return images

    def read(self, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        stored = self.kept.stored(rows.indices)
        if self.transform is None:
            images = torch.from_numpy(self.pixels(stored, rows.keys))
        else:
            each = self._transformed(stored, rows.keys)
            if len(shapes := {tuple(image.shape) for image in each}) > 1:
                raise DataError(
                    f"The transform gave images of different shapes, {sorted(shapes)[:2]}. Make it resize them."
                )
            images = torch.stack(each).as_subclass(torch.Tensor)
        return images, torch.from_numpy(self.labels[stored])

    def samples(self, rows: Rows) -> Iterable[Sample]:
        if self.transform is None:
            return super().samples(rows)
        stored = self.kept.stored(rows.indices)
        return list(zip(self._transformed(stored, rows.keys), torch.from_numpy(self.labels[stored])))

    def content(self) -> str:
        raise NotImplementedError

    def fingerprint(self) -> dict[str, Any]:
        return {"content": self.content(), "labels": digest(self.labels), "data_subset": self.kept.to_json()}


def channels_first(picture: Image.Image | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(picture)).transpose(2, 0, 1))


def to_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


class ArrayImages(Images):
    """Images of one size, which `take` gives as [rows, channels, height, width]."""

    most_threads = 4

    def take(self, stored: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def pictures(self, stored: np.ndarray) -> Iterable[Image.Image]:
        return map(to_picture, self.take(stored))

    def pixels(self, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if isinstance(self.augment, ResizeAndCrop):
            return super().pixels(stored, keys)
        images = self.take(stored)
        return np.ascontiguousarray(images if self.augment is None else self.augment(images, keys))


class MemoryImages(ArrayImages):
    def __init__(self, root: str, images: np.ndarray, labels: np.ndarray, treatment: Treatment) -> None:
        if len(images) != len(labels):
            raise DataError(f"{root} has {len(images)} images but {len(labels)} labels. Fetch the files again.")
        super().__init__(root, labels.astype(np.int64), max(10, int(labels.max(initial=0)) + 1), treatment)
        self.images = images

    def take(self, stored: np.ndarray) -> np.ndarray:
        return self.images[stored]

    def content(self) -> str:
        return digest(spread(self.images))

    def locate(self, index: int) -> str:
        return self.root
