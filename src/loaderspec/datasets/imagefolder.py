"""Image files in a folder for each class, as ImageNet is laid out."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from loaderspec._errors import DataError, check_count
from loaderspec._storage.finding import fingerprint_files
from loaderspec.datasets._labels import LabelNames, number_labels
from loaderspec.datasets._vision.augment import Normalize, ResizeAndCrop
from loaderspec.datasets._vision.dataset import Images
from loaderspec.datasets._vision.index import index_images
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract.fingerprint import digest

__all__ = ["spec"]


def spec(
    path: str | os.PathLike[str],
    *,
    train: bool = True,
    crop_size: int = 224,
    resize_size: int | None = None,
    augment: bool | None = None,
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    label_names: LabelNames = None,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `(images, labels)`: normalised float32 [B, 3, crop, crop] after `prefetch_fn`, and int64.

    Args:
        path: Holds `train/` and `val/`, or is itself a folder of classes.
        resize_size: The shorter side is resized to this first; 0 or less, never. By default only for a centre crop,
            to 8/7 of `crop_size`.
        augment: A random resized crop and flip, or else a centre crop. Defaults to `train`; with a `transform`,
            to neither.
        label_names: The class folders in order, or a JSON file of them. Defaults to this split's, sorted.
        transform: Takes each Pillow image. Floats that it returns are not normalised again.
    """
    root = Path(path).expanduser().absolute()
    is_random = train if augment is None else augment
    if resize_size is None and not is_random:
        resize_size = round(crop_size * 8 / 7)
    crop = ResizeAndCrop(
        resize_size if (resize_size or 0) > 0 else None, check_count("crop_size", crop_size), is_random
    )
    crops = transform is None or augment is not None
    dataset = _Folder(_split_folder(root, train), label_names, data_subset, crop if crops else None, transform)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=Normalize(tuple(mean), tuple(std)))


def _split_folder(root: Path, train: bool) -> Path:
    """A split holds class folders, which tells it from a class that is called "train"."""
    folders = {folder.name.lower(): folder for folder in (root.iterdir() if root.is_dir() else ()) if folder.is_dir()}
    splits = {
        name: folders[name]
        for name in ("train", "training", "val", "valid", "validation", "test", "testing")
        if name in folders and any(item.is_dir() and not item.name.startswith(".") for item in folders[name].iterdir())
    }
    chosen = [folder for name, folder in splits.items() if name.startswith("train") == train]
    if splits and not chosen:
        raise DataError(f"{root} has no {'train' if train else 'val'} folder. Check the path and the train option.")
    return chosen[0] if chosen else root


class _Folder(Images):
    most_threads = 32

    def __init__(self, root: Path, label_names: LabelNames, *options: Any) -> None:
        self.index = index_images(root)
        found = self.index.facts["classes"]
        ids, names = number_labels(
            {name: str(root / name) for name in found}, found if label_names is None else label_names
        )
        self.label_names = names or []
        self.learned = {"label_names": names}
        super().__init__(str(root), ids[self.index["folder"].values], len(self.label_names), *options)

    def _path(self, stored: int) -> str:
        paths = self.index["path"]
        return os.path.join(
            self.root, os.fsdecode(paths.values[paths.offsets[stored] : paths.offsets[stored + 1]].tobytes())
        )

    def pictures(self, stored: np.ndarray) -> Iterator[Image.Image]:
        return (_decode(self._path(row)) for row in stored.tolist())

    def content(self) -> str:
        sampled = [Path(self._path(row)) for row in range(0, len(self.labels), max(1, len(self.labels) // 64))]
        return digest([self.index["path"].values, fingerprint_files(sampled)])

    def locate(self, index: int) -> str:
        return self._path(int(self.kept.stored(np.array([index]))[0]))


def _decode(path: str) -> Image.Image:
    """Upright and in RGB."""
    with open(path, "rb") as file:
        picture: Image.Image = Image.open(file)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
