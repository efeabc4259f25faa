"""WebDataset's tars, as they are."""

import io
import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import numpy as np
import pyarrow
import torch
from braceexpand import braceexpand

from loaderspec._errors import DataError, listing, warn
from loaderspec._formats import KEY, TAR_SUFFIXES, Ordering, TarRows, refusal_of_pickles
from loaderspec._pictures import Decoding
from loaderspec._storage import File, Location, Paths, entries_of, find_files, natural
from loaderspec.datasets._shards import OneOf, PictureOptions, RowDecoder, as_names, spec_of_columns
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

_MOST_TARS = 1_000_000
_LARGEST_UNPACKED = 1 << 30
# As fields, the shorter of Pillow's suffixes, such as "im" or "cur", are as likely to name something else.
_PICTURES = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "jp2", "j2k", "gif", "bmp", "tif", "tiff", "tga"),
    *("ppm", "pgm", "pbm", "pnm", "qoi", "pcx", "img", "image"),
)
# What the writers of tars leave beside them.
_NOTES = (".json", ".jsonl", ".parquet", ".csv", ".tsv", ".txt", ".md", ".idx", ".log", ".crc", ".md5", ".yaml", "")
_PICKLES = ("pyd", "pkl", "pickle")


@compared_on_resume(but=("labelled", "train", "resize_size", "window", "allow_pickle"))
def spec(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    transform: Callable[[Any], Any] | None = None,
    image_cols: str | Sequence[str] | None = None,
    mask_cols: str | Sequence[str] | None = None,
    label_col: str | None = None,
    train: bool = True,
    augment: bool | None = None,
    crop_size: int | None = None,
    resize_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pixel_range: Sequence[float] | None = None,
    alpha: Literal["white", "black", "drop"] | None = None,
    frame: int | None = None,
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
        columns: The fields to give, such as `["jpg", "cls"]`; "jpg;png" is whichever a sample has. Defaults to
            those of the first sample.
        image_cols: The pictures to crop. Defaults to all fields with a picture's suffix.
        label_col: It works as in `mds`. `json.label` names a key of a JSON field.
        allow_pickle: Load fields of `pyd`, `pkl` and `pickle`, which can run any code.
        transform, mask_cols, crop_size, labelled, drop_last: These and the pictures' other options work as in `mds`.
        order, window: These work as in `mds`, with each tar as a block.
    """
    columns, image_cols, mask_cols = map(as_names, (columns, image_cols, mask_cols))
    decoding = Decoding(pixel_range, alpha, frame)
    pictures = PictureOptions(crop_size, train, augment, resize_size, mean, std, decoding, mask_cols)
    columns = columns if labelled or columns is None else [name for name in columns if name != label_col]
    decoded = _Tars(TarRows(_tars_of(path), Ordering(order, window)), columns, image_cols, pictures, allow_pickle)
    return spec_of_columns(decoded, pictures, label_col, labelled, transform, shuffle, drop_last)


def _tars_of(path: Paths) -> list[File]:
    """Returns the tars or indexes that `path` names, less the notes that a glob has matched beside tars."""
    entries = [name for entry in entries_of(path) for name in _expanded(entry)]
    files, named = find_files(entries, TAR_SUFFIXES, key=natural), {File(entry).absolute() for entry in entries}
    has_tars = any(file.name.lower().endswith(TAR_SUFFIXES) for file in files)
    return [file for file in files if not has_tars or file in named or file.suffix not in _NOTES]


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
    """Returns the suffix that says how a field is decoded. Among choices such as "jpg;png", the first decides."""
    return field.partition(";")[0].removesuffix(".gz").rpartition(".")[2]


def _stem(field: str) -> str:
    return field.removesuffix(".gz").rpartition(".")[0]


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
    **dict.fromkeys(_PICKLES, pickle.loads),
    "pth": lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=True),
}


def _unpacked(data: bytes) -> bytes:
    unpacked = io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.BufferReader(data), "gzip"))
    pieces = list(islice(iter(lambda: unpacked.read(1 << 20), b""), (_LARGEST_UNPACKED >> 20) + 1))
    if sum(map(len, pieces)) > _LARGEST_UNPACKED:
        raise DataError("a field unpacks to more than 1 GiB")
    return b"".join(pieces)


class _Tars(RowDecoder):
    rows: TarRows

    def __init__(
        self,
        rows: TarRows,
        columns: Sequence[str] | None,
        image_cols: Sequence[str] | None,
        options: PictureOptions,
        allow_pickle: bool,
    ) -> None:
        self.rows, self.columns, self.image_cols, self.allow_pickle = rows, columns, image_cols or (), allow_pickle
        self.is_picture = _is_picture if image_cols is None else OneOf(image_cols)
        self.is_listed = _is_listed
        self._open_picture = options.decoding.open
        self._wanted = None if columns is None else [field for name in columns for field in name.split(";")]
        self._named = [*(columns or ()), *self.image_cols, *(options.mask_cols or ())]

    @cached_property
    def _names(self) -> list[str]:
        """The columns of every batch."""
        return list(self.columns or [KEY, *self._by_column(self.rows.first_fields())])

    @property
    def pictures(self) -> list[str]:  # type: ignore[override]
        return [name for name in self._names if _is_picture(name) or name in self.image_cols]

    def _by_column(self, fields: Iterable[str]) -> dict[str, str]:
        """Returns a sample's fields by the names of their columns, which differ where the user has given choices."""
        found = {field: field for field in fields}
        for name in (name for name in self._named if ";" in name and name not in found):
            if field := next(filter(found.get, name.split(";")), None):
                found[name] = found.pop(field)
        return found

    def _as_in_first_sample(self, found: dict[str, str]) -> dict[str, str]:
        """Names a picture as the first sample names its own, so that a jpg and a png are of one column."""
        for name in (name for name in found.copy() if _is_picture(name) and name not in (*self._named, *self._names)):
            vacant = (own for own in self._names if own not in found and _is_picture(own) and _stem(own) == _stem(name))
            if own := next(vacant, None):
                found[own] = found.pop(name)
        return found

    def decoded(self, indices: np.ndarray) -> Iterator[dict[str, Any]]:
        for index, fields in zip(indices.tolist(), self.rows.take(indices, self._wanted)):
            found = self._by_column(fields) if self.columns else self._as_in_first_sample(self._by_column(fields))
            if lacking := [name for name in self._named if name not in found]:
                [every] = self.rows.take(np.array([index]), None)
                raise DataError(
                    f"{fields[KEY].decode()!r} has the fields {listing(every)}, and no {lacking[0]!r} is read. Check "
                    "its spelling in columns, image_cols and mask_cols, where 'jpg;png' names either field"
                )
            yield {name: self._value(name, found[name], fields[found[name]]) for name in self.columns or found}

    def conformed(self, row: dict[str, Any]) -> dict[str, Any]:
        if lacking := [name for name in self._names if name not in row]:
            raise DataError(
                f"{row[KEY]!r} has no {lacking[0]!r}, as the first sample has. Name the fields that all samples have "
                "in columns, or fill in the others with a transform"
            )
        if len(row) > len(self._names):
            extra = listing(name for name in row if name not in self._names)
            warn(f"{self.rows.place}: only some samples have {extra}, which is left out. Give columns to confirm.")
        return {name: row[name] for name in self._names}

    def _value(self, name: str, field: str, data: bytes) -> Any:
        if _suffix(field) in _PICKLES and not self.allow_pickle:
            raise refusal_of_pickles(f"{self.rows.place}: the field {field!r}")
        is_picture = _is_picture(field) or name in self.image_cols
        decode = self._open_picture if is_picture else _DECODERS.get(_suffix(field), bytes)
        return decode(_unpacked(data) if field.endswith(".gz") else data)
