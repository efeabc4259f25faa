"""WebDataset's tars, as they are."""

import io
import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np
import pyarrow
import torch
from braceexpand import braceexpand

from loaderspec._errors import DataError, listing
from loaderspec._formats import KEY, TAR_SUFFIXES, Ordering, TarRows, open_picture, refusal_of_pickles
from loaderspec._storage import Location, Paths, entries_of, find_files, natural
from loaderspec.datasets._shards import OneOf, PictureOptions, spec_of_columns
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

_MOST_TARS = 1_000_000
_LARGEST_UNPACKED = 1 << 30
_PICTURES = ("jpg", "jpeg", "png", "webp", "ppm", "pgm", "pbm", "bmp", "tif", "tiff", "gif", "img", "image")
_PICKLES = ("pyd", "pkl", "pickle")


@compared_on_resume(but=("labelled", "train", "resize_size", "window", "allow_pickle"))
def spec(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    transform: Callable[[Any], Any] | None = None,
    image_cols: str | Sequence[str] | None = None,
    label_col: str | None = None,
    train: bool = True,
    augment: bool | None = None,
    crop_size: int | None = None,
    resize_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pixel_range: Sequence[float] | None = None,
    allow_pickle: bool = False,
    order: Literal["full", "blocks"] | None = None,
    window: int | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Batches that map each field, and `__key__`, to its rows. A field is decoded by its suffix, or else stays bytes.

    Args:
        path: Tars, with brace lists such as `train-{000..146}.tar`; or a wids index, which spares counting them.
        columns: The fields to give, such as `["jpg", "cls"]`. Defaults to all.
        transform: Takes each row as a dict, with Pillow images, and returns any sample.
        image_cols: The pictures to crop. Defaults to all fields with a picture's suffix.
        label_col: With it, batches are `imagefolder`'s `(images, labels)`, and `transform` takes the image alone.
            `json.label` names a key of a JSON field.
        crop_size: With it, the pictures are cropped and normalised as in `imagefolder`, whose options these are too:
            `train`, `augment`, `resize_size`, `mean`, `std` and `pixel_range`.
        allow_pickle: Load fields of `pyd`, `pkl` and `pickle`, which can run any code.
        order: "blocks" shuffles `window` tars together, so that each machine reads only its share. By default it is
            "full" up to 256 MiB.
        labelled: False, for predicting, leaves `label_col` unread, and gives each image -1.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    files = find_files([name for entry in entries_of(path) for name in _expanded(entry)], TAR_SUFFIXES, key=natural)
    pictures = PictureOptions(crop_size, train, augment, resize_size, mean, std, pixel_range)
    columns, image_cols = ([names] if isinstance(names, str) else names for names in (columns, image_cols))
    columns = columns if labelled or columns is None else [name for name in columns if name != label_col]
    decoded = _Tars(TarRows(files, Ordering(order, window)), columns, image_cols, allow_pickle)
    drop_last = train if drop_last is None else drop_last
    return spec_of_columns(decoded, pictures, label_col, labelled, transform, shuffle=shuffle, drop_last=drop_last)


def _expanded(entry: Location) -> list[Location]:
    if not isinstance(entry, str):
        return [entry]
    if entry.startswith("pipe:"):
        raise DataError("A pipe: path is a command, and none is run. Give the URL that it reads.")
    try:
        names = list(islice((name for part in entry.split("::") for name in braceexpand(part)), _MOST_TARS + 1))
    except ValueError as error:
        raise DataError(f"{entry}: its braces do not match. Write a list as {{000..146}} or {{a,b}}.") from error
    if len(names) > _MOST_TARS:
        raise DataError(f"{entry} names more than {_MOST_TARS} tars. Check its braces.")
    return list(names)


def _suffix(field: str) -> str:
    return field.removesuffix(".gz").rpartition(".")[2]


def _is_picture(field: str) -> bool:
    return _suffix(field) in _PICTURES


def _is_listed(field: str) -> bool:
    return _suffix(field) in ("json", "jsn", "npz", "pth", *_PICKLES)


def _array(data: bytes) -> Any:
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys((KEY, "txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("npy", "npz"), _array),
    **dict.fromkeys(_PICTURES, open_picture),
    **dict.fromkeys(_PICKLES, pickle.loads),
    "pth": lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=True),
}


def _unpacked(data: bytes) -> bytes:
    unpacked = io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.BufferReader(data), "gzip"))
    pieces = list(islice(iter(lambda: unpacked.read(1 << 20), b""), (_LARGEST_UNPACKED >> 20) + 1))
    if sum(map(len, pieces)) > _LARGEST_UNPACKED:
        raise DataError("a field unpacks to more than 1 GiB")
    return b"".join(pieces)


class _Tars:
    def __init__(
        self, rows: TarRows, columns: Sequence[str] | None, image_cols: Sequence[str] | None, allow_pickle: bool
    ) -> None:
        self.rows, self.columns, self.image_cols, self.allow_pickle = rows, columns, image_cols or (), allow_pickle
        self.is_picture: Callable[[str], bool] = _is_picture if image_cols is None else OneOf(frozenset(image_cols))
        self.is_listed: Callable[[str], bool] = _is_listed

    def values_of(self, name: str) -> None:
        """Any sample may lack a field."""

    def decoded(self, indices: np.ndarray) -> Iterator[dict[str, Any]]:
        for index, fields in zip(indices.tolist(), self.rows.take(indices, self.columns)):
            if lacking := [name for name in (*(self.columns or ()), *self.image_cols) if name not in fields]:
                [every] = self.rows.take(np.array([index]), None)
                raise DataError(
                    f"{fields[KEY].decode()!r} has the fields {listing(every)}, and no {lacking[0]!r} is read. Check "
                    "its spelling in columns and image_cols"
                )
            yield {name: self._value(name, fields[name]) for name in self.columns or fields}

    def _value(self, field: str, data: bytes) -> Any:
        if _suffix(field) in _PICKLES and not self.allow_pickle:
            raise refusal_of_pickles(f"{self.rows.place}: the field {field!r}")
        decode = open_picture if field in self.image_cols else _DECODERS.get(_suffix(field), bytes)
        return decode(_unpacked(data) if field.endswith(".gz") else data)
