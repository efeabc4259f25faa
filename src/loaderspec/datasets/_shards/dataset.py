"""Datasets whose rows are decoded one by one into a dict by column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import VisionDataset

from loaderspec._errors import DataError, NotTheRowsFaultError, listing, refuse_idle_options, suggest
from loaderspec._formats import MdsRows, TarRows
from loaderspec._labels import LABEL_FIELDS, NO_LABEL
from loaderspec._pictures import Transform, as_pixels, channels_first, stacked, transformed
from loaderspec.datasets._shards.collating import ColumnCollate, with_tensors
from loaderspec.datasets._shards.masks import is_marked, is_mask_column, mark, masks_in
from loaderspec.datasets._shards.pictures import Cropping, PictureOptions
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Batch, Sample, stack
from loaderspec.specs._contract import Dataset, Traits
from loaderspec.specs._order import Plan, Rows, draw


class RowDecoder:
    """Decodes a format's rows into dicts by column. `is_listed` must be equal for datasets that can be mixed."""

    rows: MdsRows | TarRows
    # The columns that are decoded as pictures, whether or not `is_picture` has them cropped.
    pictures: Sequence[str]
    is_picture: Callable[[str], bool]
    is_listed: Callable[[str], bool]

    def decoded(self, indices: np.ndarray) -> Iterable[dict[str, Any]]:
        raise NotImplementedError

    def conformed(self, row: dict[str, Any]) -> dict[str, Any]:
        """Returns a row with exactly the columns that every batch has."""
        return row

    def values_of(self, name: str) -> np.ndarray | None:
        """Returns a whole column if it can be had without decoding the others."""
        return None


def as_names(given: str | Sequence[str] | None) -> Sequence[str] | None:
    return [given] if isinstance(given, str) else given


def spec_of_columns(
    columns: RowDecoder,
    pictures: PictureOptions,
    label_col: str | None,
    labelled: bool,
    transform: Transform | None,
    shuffle: bool,
    drop_last: bool | None,
) -> DataloaderSpec:
    drop_last = pictures.train if drop_last is None else drop_last
    cropping = pictures.cropping()
    if label_col is None:
        return _ColumnRows(columns, cropping, transform, pictures.mask_cols).as_spec(
            shuffle=shuffle, drop_last=drop_last
        )
    if cropping is None:
        raise DataError("label_col gives (images, labels), whose pictures need one size. Set crop_size.")
    refuse_idle_options("with label_col, whose batches hold no masks", mask_cols=pictures.mask_cols)
    dataset = _LabelledPictures(columns, cropping, transform, label_col if labelled else None)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=cropping.normalize)


class _ShardRows(Dataset):
    def __init__(self, columns: RowDecoder, cropping: Cropping | None, transform: Transform | None) -> None:
        self.columns, self.cropping, self.transform = columns, cropping, transform
        self.stored_in = columns.rows
        # Decoding pictures lets go of the GIL, and little else does.
        self.most_threads = 2 if cropping is None else 32
        self.options = {"order": columns.rows.ordering.order, "augment": cropping and vars(cropping.crop)}
        self.is_augmented = cropping is not None and cropping.crop.is_random

    def __len__(self) -> int:
        return len(self.columns.rows)

    def _decoded(self, rows: Rows) -> Iterator[tuple[dict[str, Any], int, int, int]]:
        """Yields each row with its index, its key, and the seed for a transform."""
        seeds = draw(rows.keys, 1 << 32).tolist()
        return zip(self.columns.decoded(rows.indices), rows.indices.tolist(), rows.keys.tolist(), seeds)

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None

    @property
    def traits(self) -> Traits:
        meanings = self.cropping.normalize.meanings if self.cropping and self.transform is None else None
        options = self.cropping.normalize.for_a_model(self.transform) if self.cropping else {}
        return Traits(
            plan=lambda: Plan(len(self), blocks=self.columns.rows.blocks), meanings=meanings, model_options=options.copy
        )

    def fingerprint(self) -> dict[str, Any]:
        units = {} if self.cropping is None else self.cropping.normalize.fingerprint()
        return {"content": self.columns.rows.fingerprint, **units}


class _ColumnRows(_ShardRows):
    """Gives dicts by column. Pictures are normalised row by row, since a transform or wrapper may move them."""

    def __init__(
        self,
        columns: RowDecoder,
        cropping: Cropping | None,
        transform: Transform | None,
        mask_cols: Sequence[str] | None,
    ) -> None:
        super().__init__(columns, cropping, transform)
        self.mask_cols, self._collation = mask_cols, ColumnCollate(columns.is_listed)
        self.collate_fn = self._collation

    def read(self, rows: Rows) -> Batch:
        samples = self.samples(rows)
        return self._collation(samples if self.runs_user_code else list(map(self.columns.conformed, samples)))

    def samples(self, rows: Rows) -> list[Sample]:
        samples = []
        for row, index, key, seed in self._decoded(rows):
            photographs: list[str] = []
            if self.cropping is None:
                masks = masks_in(row, self.mask_cols, None)
            else:
                photographs, masks = self.cropping.cropped(row, key, self.columns.is_picture)
            for name in masks:
                mark(row[name])
            if self.transform is None:
                samples.append({name: self._stored(name, value, name in photographs) for name, value in row.items()})
            else:
                samples.append(self._returned(transformed(self.transform, row, seed, self, index), masks))
        return samples

    def _as_stored(self, picture: Image.Image) -> torch.Tensor:
        if is_marked(picture) or picture.mode != "P":
            return channels_first(picture)
        if self.mask_cols is None or not picture.getpalette():
            raise NotTheRowsFaultError(
                "A picture with a palette may stand for its indices or for its colours. For the indices, name its "
                "column in mask_cols; for the colours, if they were stored, set mask_cols=[] or crop_size."
            )
        return channels_first(picture.convert("RGBA" if picture.has_transparency_data else "RGB"))

    def _stored(self, name: str, value: Any, is_cropped: bool) -> Any:
        if is_cropped and self.cropping is not None:
            return self.cropping.normalized(value)
        is_deep_colour = isinstance(value, np.ndarray) and self.columns.is_picture(name)
        return channels_first(value) if is_deep_colour else with_tensors(value, self._as_stored)

    def _returned(self, result: Any, masks: list[str]) -> Sample:
        """Converts a transform's result to tensors. After a crop, it normalises each RGB picture that is no mask."""
        normalized = []

        def finish(picture: Image.Image) -> torch.Tensor:
            if self.cropping is None or picture.mode != "RGB" or is_marked(picture):
                return self._as_stored(picture)
            normalized.append(picture)
            return self.cropping.normalized(picture)

        # A mask that the transform has made anew is known by its name.
        for name in masks if isinstance(result, dict) else ():
            mark(result.get(name))
        sample = with_tensors(result, finish)
        if self.cropping is not None and not normalized:
            self.cropping.normalize.refuse_if_chosen("gave only arrays, tensors or pictures that are not RGB")
        return sample

    def fingerprint(self) -> dict[str, Any]:
        masks = [
            name for name in (self.columns.pictures if self.cropping else ()) if is_mask_column(name, self.mask_cols)
        ]
        return super().fingerprint() | ({"masks": masks} if masks else {})

    @property
    def traits(self) -> Traits:
        return replace(super().traits, values_of=None if self.runs_user_code else self.columns.values_of)


class _LabelledPictures(_ShardRows, VisionDataset):
    """Gives `(images, labels)`. It is a VisionDataset, whose `transform` RandAugment, AugMix and ColOut edit."""

    def __init__(
        self, columns: RowDecoder, cropping: Cropping, transform: Transform | None, label_col: str | None
    ) -> None:
        VisionDataset.__init__(self, columns.rows.place)
        _ShardRows.__init__(self, columns, cropping, transform)
        self.label_col = label_col

    def samples(self, rows: Rows) -> list[Sample]:
        assert self.cropping is not None
        samples = []
        for row, index, key, seed in self._decoded(rows):
            pictures, photographs = self.cropping.pictures_in(row, self.columns.is_picture)
            if len(names := photographs or pictures) > 1:
                raise NotTheRowsFaultError(f"{self.root} has the pictures {listing(names)}. Name one in image_cols.")
            label, picture = self._label_of(row), self.cropping.crop(self.cropping.upright(row, names[0]), key)
            result = picture if self.transform is None else transformed(self.transform, picture, seed, self, index)
            samples.append((as_pixels(result, picture), torch.tensor(label)))
        return samples

    def _label_of(self, row: dict[str, Any]) -> int:
        if self.label_col is None:
            return NO_LABEL
        outer = self.label_col.rpartition(".")[0]
        if self.label_col not in row and isinstance(row.get(outer), dict):
            row = {f"{outer}.{name}": value for name, value in row[outer].items()}
        if self.label_col not in row:
            raise DataError(f"it has no {self.label_col!r}, which label_col names. {suggest(self.label_col, row)}")
        if not isinstance(label := row[self.label_col], Integral):
            raise DataError(f"its label is {label!r:.40}, not an integer. Without label_col, a transform can map it")
        if int(label) < 0:
            raise DataError(
                f"its label is {label}, which is no class. Leave such rows out with filtered.spec, or read all without "
                "labels with labelled=False"
            )
        return int(label)

    def read(self, rows: Rows) -> Batch:
        images, labels = zip(*self.samples(rows))
        return stacked(images), stack(labels)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, values_of=self._values_of)

    def _values_of(self, name: str) -> np.ndarray | None:
        return self.columns.values_of(self.label_col if self.label_col and name in (*LABEL_FIELDS, "1") else name)
