"""MNIST, and its look-alikes, from idx files."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torchvision.datasets import MNIST
from torchvision.datasets.utils import download_url

from loaderspec._errors import DataError
from loaderspec._pictures import MemoryImages, PixelNormalizer, Treatment
from loaderspec._storage import File, Folder, fetch, find_published, missing
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

_LARGEST_FILE = 8 << 30


@compared_on_resume(but=("download", "data_subset"))
def spec(
    path: str | os.PathLike[str],
    *,
    train: bool = True,
    download: bool = False,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Returns a spec of `(images, labels)`: float32 [B, 1, 28, 28] from 0 to 1 after `prefetch_fn`, and int64.

    Args:
        path: torchvision's root, or the folder of the idx files, gzipped or not.
        train, download: Whether to read the training set or the test set, and to download it if it is missing.
        data_subset: Fractions of the rows to keep, such as "0.0-0.8".
        transform: Takes each Pillow image. Floats that it returns are not scaled again.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    arrays, root = [], Folder(path)
    for kind, axes in ("images", 3), ("labels", 1):
        name = f"{'train' if train else 't10k'}-{kind}-idx{axes}-ubyte"
        names, folders = [name, f"{name}.gz", name.replace("-idx", ".idx")], ["MNIST/raw", "raw", "."]
        if download and find_published(root, folders, names) is None:
            urls = [f"{mirror}{name}.gz" for mirror in MNIST.mirrors]
            fetch(urls, root.folder(folders[0]), partial(download_url, md5=dict(MNIST.resources)[f"{name}.gz"]))
        if (file := find_published(root, folders, names)) is None:
            raise missing(root, f"MNIST/raw/{name}")
        arrays.append(_read_idx(file, axes))
    treatment = Treatment(data_subset, None, transform, PixelNormalizer())
    dataset = MemoryImages(str(path), arrays[0][:, None], arrays[1], treatment)
    drop_last = train if drop_last is None else drop_last
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=treatment.normalize)


def _read_idx(file: File, axes: int) -> np.ndarray:
    with file.stream() as (stream, _):
        header = stream.read(4 + 4 * axes)
        if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
            raise DataError(f"{file} is not an idx file of bytes with {axes} axes. Fetch it again.")
        shape = np.frombuffer(header[4:], ">u4").tolist()
        if math.prod(shape) > _LARGEST_FILE:
            raise DataError(f"{file} claims the shape {shape}, which is over 8 GiB. Fetch it again.")
        data = stream.read(math.prod(shape) + 1)
    if len(data) != math.prod(shape):
        raise DataError(f"{file} is truncated or overlong for its shape, {shape}. Fetch it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)
