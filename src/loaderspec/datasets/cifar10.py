"""CIFAR-10, from its Python batches."""

import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10
from torchvision.datasets.utils import download_and_extract_archive

from loaderspec._errors import DataError
from loaderspec._pictures import CropAndFlip, MemoryImages, PixelNormalizer, Treatment
from loaderspec._storage import File, Folder, fetch, find_published, missing
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

_NORMALIZE = PixelNormalizer((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261))


@compared_on_resume(but=("download", "data_subset"))
def spec(
    path: str | os.PathLike[str],
    *,
    train: bool = True,
    download: bool = False,
    augment: bool | None = None,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Returns a spec of `(images, labels)`: normalised float32 [B, 3, 32, 32] after `prefetch_fn`, and int64.

    Args:
        path: torchvision's root, or the folder `cifar-10-batches-py`.
        train, download: Whether to read the training set or the test set, and to download it if it is missing.
        augment: Pad by 4, crop and flip. By default, on the training set when there is no `transform`.
        data_subset: Fractions of the rows to keep, such as "0.0-0.9".
        transform: Takes each Pillow image. Floats that it returns are not normalised again.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    batches, root, folders = [], Folder(path), [CIFAR10.base_folder, "."]
    for name, _ in CIFAR10.train_list if train else CIFAR10.test_list:
        if download and find_published(root, folders, [name]) is None:
            fetch([CIFAR10.url], root, partial(download_and_extract_archive, md5=CIFAR10.tgz_md5))
        if (file := find_published(root, folders, [name])) is None:
            raise missing(root, f"{CIFAR10.base_folder}/{name}")
        batches.append(_read_batch(file))
    images, labels = map(np.concatenate, zip(*batches))
    augments = (train and transform is None) if augment is None else augment
    treatment = Treatment(data_subset, CropAndFlip(4, True) if augments else None, transform, _NORMALIZE)
    dataset = MemoryImages(str(path), images, labels, treatment)
    drop_last = train if drop_last is None else drop_last
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=_NORMALIZE)


class _Inert:
    """Records how a pickle would build an array or a dtype. NumPy's own builders are not safe on hostile input."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def as_array(self) -> np.ndarray:
        if self.state is None:
            data, dtype, shape, order = self.arguments[:4]
        else:
            _, shape, dtype, is_fortran, data = self.state
            order = "F" if is_fortran else "C"
        data = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(data, np.dtype(dtype.arguments[0])).reshape(shape, order=order)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only arrays are loaded")


def _read_batch(file: File) -> tuple[np.ndarray, np.ndarray]:
    try:
        with file.open() as stream:
            loaded = _ArraysOnly(stream, encoding="latin1").load()
        fields = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
        images, labels = fields["data"].as_array(), fields["labels"]
        labels = labels.as_array() if isinstance(labels, _Inert) else np.array(labels)
        if images.dtype != np.uint8 or images.shape != (len(labels), 3072) or labels.dtype.kind not in "iu":
            raise ValueError(f"it holds {images.dtype} {images.shape} and {len(labels)} labels")
    except Exception as error:
        raise DataError(f"{file} is not a CIFAR-10 batch: {error}. Fetch it again.") from error
    return images.reshape(-1, 3, 32, 32), labels
