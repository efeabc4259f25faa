"""The base of image datasets."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import VisionDataset

from loaderspec._data_subset import DataSubset, is_stored_by_class
from loaderspec._errors import DataError
from loaderspec._labels import LABEL_FIELDS
from loaderspec._pictures.augment import CropAndFlip, ResizeAndCrop
from loaderspec._pictures.normalizing import PixelNormalizer
from loaderspec._pictures.transforming import Pixels, as_pixels, stacked, transformed
from loaderspec.specs._batch import Sample, empty
from loaderspec.specs._contract import Dataset, Traits, digest, spread
from loaderspec.specs._order import Rows, draw


class Treatment(NamedTuple):
    """The options that every image dataset has."""

    data_subset: str | None
    augment: CropAndFlip | ResizeAndCrop | None
    transform: Callable[[Image.Image], Any] | None
    normalize: PixelNormalizer


class Images(Dataset, VisionDataset):
    """A dataset of images. It is a VisionDataset since Composer's RandAugment, AugMix and ColOut edit `transform`."""

    def __init__(
        self, root: str, labels: np.ndarray, classes: int, treatment: Treatment, groups: np.ndarray | None
    ) -> None:
        """`groups` are the rows' classes, if rows are stored by class. `data_subset` then cuts each class alike."""
        VisionDataset.__init__(self, root, transform=treatment.transform)
        self.labels, self.num_classes, self.augment = labels, classes, treatment.augment
        self.kept, self.normalize = DataSubset(treatment.data_subset, len(labels), root, groups), treatment.normalize
        self.options = {"augment": self.augment and vars(self.augment)}
        self.is_augmented = isinstance(self.augment, CropAndFlip) or bool(self.augment and self.augment.is_random)

    @property
    def traits(self) -> Traits:
        return Traits(
            model_options=lambda: {"num_classes": self.num_classes, **self.normalize.for_a_model(self.transform)},
            values_of=self._values_of,
            # A transform may normalise by itself.
            meanings=self.normalize.meanings if self.transform is None else None,
        )

    def _values_of(self, name: str) -> np.ndarray | None:
        return self.labels[self.kept.stored(np.arange(len(self)))] if name in (*LABEL_FIELDS, "1") else None

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.kept.stored(indices)

    def pictures(self, stored: np.ndarray) -> Iterable[Image.Image]:
        raise NotImplementedError

    def pixels(self, stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Returns the augmented images as bytes of shape [rows, channels, height, width]."""
        assert isinstance(self.augment, ResizeAndCrop)
        out = None
        for slot, picture in enumerate(map(self.augment, self.pictures(stored), keys.tolist())):
            bands = picture.split()
            out = empty((len(stored), len(bands), *picture.size[::-1]), np.uint8) if out is None else out
            for plane, band in zip(out[slot], bands):
                plane[...] = np.asarray(band)
        assert out is not None
        return out

    def _transformed(self, rows: Rows) -> list[Pixels]:
        assert self.transform is not None
        stored = self.kept.stored(rows.indices)
        pictures = self.pictures(stored) if self.augment is None else map(to_picture, self.pixels(stored, rows.keys))
        return [
            as_pixels(transformed(self.transform, picture, seed, self, index), picture)
            for picture, seed, index in zip(pictures, draw(rows.keys, 1 << 32).tolist(), rows.indices.tolist())
        ]

    def labels_of(self, stored: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.labels[stored])

    def read(self, rows: Rows) -> tuple[Pixels, torch.Tensor]:
        stored = self.kept.stored(rows.indices)
        if self.transform is None:
            return torch.from_numpy(self.pixels(stored, rows.keys)), self.labels_of(stored)
        return stacked(self._transformed(rows)), self.labels_of(stored)

    def samples(self, rows: Rows) -> Iterable[Sample]:
        if self.transform is None:
            return super().samples(rows)
        return list(zip(self._transformed(rows), self.labels_of(self.kept.stored(rows.indices))))

    def content(self) -> str:
        raise NotImplementedError

    def fingerprint(self) -> dict[str, Any]:
        facts = {"content": self.content(), "labels": digest(self.labels), "data_subset": self.kept.to_json()}
        return facts | self.normalize.fingerprint() | ({"subset_by_class": True} if self.kept.is_by_class else {})


def to_picture(pixels: np.ndarray) -> Image.Image:
    """Makes a picture of [bands, height, width]. A fourth band is not alpha, by which resizing would weigh the rest."""
    if len(pixels) == 4:
        return Image.frombytes("RGBX", pixels.shape[:0:-1], pixels.transpose(1, 2, 0).tobytes())
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def classes_to_cut(labels: np.ndarray, treatment: Treatment) -> np.ndarray | None:
    """Returns the labels if `data_subset` must cut each class by itself so as to lose none, and otherwise None."""
    return labels if treatment.data_subset is not None and is_stored_by_class(labels) else None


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
        if (labels < 0).any():
            raise DataError(f"{root}: row {labels.argmin()} has the label {labels.min()}. Fetch the files again.")
        labels, classes = labels.astype(np.int64), max(10, int(labels.max(initial=0)) + 1)
        super().__init__(root, labels, classes, treatment, classes_to_cut(labels, treatment))
        self.images = images

    def take(self, stored: np.ndarray) -> np.ndarray:
        return self.images[stored]

    def content(self) -> str:
        return digest(spread(self.images))

    def locate(self, index: int) -> str:
        return self.root
