"""Mosaic Streaming's MDS shards, as they are."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from loaderspec._errors import DataError, MissingFileError, listing, suggest, warn
from loaderspec._formats import IMAGE_ENCODINGS, MdsRows, Ordering, RowLayout, decoder_of, find_indexes
from loaderspec._pictures import Decoding
from loaderspec._storage import Paths, matches_of
from loaderspec.datasets._shards import OneOf, PictureOptions, RowDecoder, as_names, spec_of_columns
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

# Encodings whose values are not stacked.
_LISTED = ("json", "pkl", "str_decimal", "list[", "jpeg_array", "jpegarray")
_ROWS_SCANNED_AT_ONCE = 1024


@compared_on_resume(but=("labelled", "train", "resize_size", "window", "check_hashes", "allow_pickle"))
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
    check_hashes: bool = True,
    order: Literal["full", "blocks"] | None = None,
    window: int | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Batches that map each column to its rows: numbers, arrays and pictures as tensors, and the rest as lists.

    Args:
        path: A folder with an `index.json`, or a glob or list of them.
        columns: Defaults to all that every shard has.
        transform: Takes each row as a dict, with Pillow images, and returns any sample.
        image_cols: The pictures, which may also be columns of bytes. Defaults to those of `jpeg`, `png` and `pil`.
        mask_cols: Pictures or arrays that get the crop and flip, but keep their values. Defaults to those with a word
            such as "mask", "seg" or "label" in their names.
        label_col: With it, batches are `imagefolder`'s `(images, labels)`, and `transform` takes the image alone.
        crop_size: With it, the pictures are cropped and normalised as in `imagefolder`, whose options these are too:
            `train`, `augment`, `resize_size`, `mean`, `std`, `pixel_range`, `alpha` and `frame`.
        allow_pickle: Load columns of `pkl`, which can run any code.
        check_hashes: If the index has hashes, hold each shard against its own. Shards are then fetched whole.
        order: "blocks" shuffles `window` blocks together, so that each machine reads only its share. By default it is
            "full" up to 256 MiB.
        labelled: False, for predicting, leaves `label_col` unread, and gives each image -1.
        drop_last: Defaults to `train`, so that held-out data keeps its last batch.
    """
    if not (indexes := find_indexes(path)):
        raise MissingFileError(
            f"{listing(matches_of(path), 3)} has no index.json that lists MDS shards. Give the folder that has one; "
            "for the folders within it, a glob such as data/train/*."
        )
    rows = MdsRows(indexes, Ordering(order, window), check_hashes)
    columns, image_cols, mask_cols = map(as_names, (columns, image_cols, mask_cols))
    decoding = Decoding(pixel_range, alpha, frame)
    pictures = PictureOptions(crop_size, train, augment, resize_size, mean, std, decoding, mask_cols)
    columns = columns if labelled or columns is None else [name for name in columns if name != label_col]
    decoded = _Mds(rows, columns, image_cols, pictures, allow_pickle)
    rows.refuse_unshared([*(mask_cols or ()), *([label_col] if labelled and label_col else ())])
    if columns is None and label_col is None and rows.unshared:
        warn(f"{listing(rows.unshared.values(), 3)}. Such columns are left out; name the others in columns to confirm.")
    if crop_size is not None and not any(map(decoded.is_picture, decoded.decoders)):
        raise DataError(f"{rows.place} has no pictures among {listing(decoded.decoders)}. Name them in image_cols.")
    if labelled and label_col is not None and label_col not in decoded.decoders:
        raise DataError(f"{rows.place}: no column {label_col!r} is read. {suggest(label_col, decoded.decoders)}")
    return spec_of_columns(decoded, pictures, label_col, labelled, transform, shuffle, drop_last)


class _Mds(RowDecoder):
    rows: MdsRows

    def __init__(
        self,
        rows: MdsRows,
        columns: Sequence[str] | None,
        image_cols: Sequence[str] | None,
        options: PictureOptions,
        allow_pickle: bool,
    ) -> None:
        self.rows = rows
        rows.refuse_unshared([*(columns or sorted(rows.common_names)), *(image_cols or ())])
        self.layout, self.stored = RowLayout(rows.columns), {column.name: column for column in rows.columns}
        names = list(self.stored if columns is None else columns)
        for name in [name for name in names if name not in self.stored] or ([] if names else [""]):
            raise DataError(f"{rows.place} has no column {name!r}. {suggest(name, self.stored)}")
        self.decoders = {name: decoder_of(self.stored[name], rows.place, allow_pickle) for name in names}
        encodings = {name: self.stored[name].encoding for name in names}
        if image_cols is None:
            image_cols = [name for name in names if encodings[name] in IMAGE_ENCODINGS]
        for name in image_cols:
            if encodings.get(name) not in ("bytes", *IMAGE_ENCODINGS):
                raise DataError(
                    f"image_cols names {name!r}, which is not among the columns of pictures or bytes that are read."
                )
        masks = [name for name in options.mask_cols or () if encodings.get(name) in ("bytes", *IMAGE_ENCODINGS)]
        for name in (name for name in (*image_cols, *masks) if encodings[name] != "pil"):
            self.decoders[name] = options.decoding.open
        self.pictures = [name for name in names if name in (*image_cols, *masks) or encodings[name] in IMAGE_ENCODINGS]
        self.is_picture = OneOf(image_cols)
        self.is_listed = OneOf(name for name in names if encodings[name].startswith(_LISTED))

    def decoded(self, indices: np.ndarray) -> Iterator[dict[str, Any]]:
        return self._decoded(indices, self.decoders)

    def _decoded(self, indices: np.ndarray, decoders: dict[str, Callable[[bytes], Any]]) -> Iterator[dict[str, Any]]:
        for row in map(bytes, self.rows.take(indices)):
            bounds = self.layout.bounds(row)
            yield {name: decode(row[slice(*bounds[name])]) for name, decode in decoders.items()}

    def values_of(self, name: str) -> np.ndarray | None:
        """Returns a column of numbers or text, even one that batches leave out. It reads every shard."""
        is_plain = name in self.stored and self.stored[name].encoding.startswith(("str", "int", "uint", "float"))
        if not is_plain:
            return None
        decoders = {name: decoder_of(self.stored[name], self.rows.place, allow_pickle=False)}
        runs = np.split(np.arange(len(self.rows)), range(_ROWS_SCANNED_AT_ONCE, len(self.rows), _ROWS_SCANNED_AT_ONCE))
        return np.array([row[name] for run in runs for row in self._decoded(run, decoders)])
