"""Datasets whose rows are decoded one by one into a dict by column."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import torch
from torchvision.datasets import VisionDataset

from loaderspec._errors import DataError, FunctionError, NotTheRowsFaultError, calling, listing, suggest
from loaderspec._formats import MdsRows, TarRows
from loaderspec.datasets._labels import LABEL_FIELDS, NO_LABEL
from loaderspec.datasets._shards.collating import Collation, with_tensors
from loaderspec.datasets._shards.pictures import Cropping, PictureOptions, as_stored
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Batch, Sample, stack
from loaderspec.specs._contract import BatchDataset, Fetch, Traits, seed_host
from loaderspec.specs._order import Plan, Rows, draw

Transform = Callable[[Any], Any]


class Columns(Protocol):
    """A format's rows, decoded. `is_listed` is equal for datasets that can be mixed."""

    @property
    def rows(self) -> MdsRows | TarRows: ...

    is_picture: Callable[[str], bool]
    is_listed: Callable[[str], bool]

    def decoded(self, indices: np.ndarray) -> Iterable[dict[str, Any]]: ...

    def values_of(self, name: str) -> np.ndarray | None:
        """A whole column, if it can be had without decoding the others."""


def spec_of_columns(
    columns: Columns,
    pictures: PictureOptions,
    label_col: str | None,
    labelled: bool,
    transform: Transform | None,
    **fields: bool,
) -> DataloaderSpec:
    cropping = pictures.cropping()
    if label_col is None:
        return _ColumnRows(columns, cropping, transform).as_spec(**fields)
    if cropping is None:
        raise DataError("label_col gives (images, labels), whose pictures need one size. Set crop_size.")
    dataset = _LabelledPictures(columns, cropping, transform, label_col if labelled else None)
    return dataset.as_spec(**fields, prefetch_fn=cropping.normalize)


class _ShardRows(BatchDataset):
    def __init__(self, columns: Columns, cropping: Cropping | None, transform: Transform | None) -> None:
        self.columns, self.cropping, self.transform = columns, cropping, transform
        # Decoding pictures lets go of the GIL, and little else does.
        self.most_threads = 2 if cropping is None else 32
        self.options = {"order": columns.rows.ordering.order, "augment": cropping and vars(cropping.crop)}
        self.is_augmented = cropping is not None and cropping.crop.is_random

    def __len__(self) -> int:
        return len(self.columns.rows)

    def _cropped(self, rows: Rows) -> Iterator[tuple[dict[str, Any], list[str], int]]:
        """Each row, the names of its cropped pictures, and the seed for a transform."""
        seeds = draw(rows.keys, 1 << 32).tolist()
        for row, key, seed in zip(self.columns.decoded(rows.indices), rows.keys.tolist(), seeds):
            names: list[str] = []
            if self.cropping is not None:
                if not (names := list(filter(self.columns.is_picture, row))):
                    raise DataError(f"it has no picture to crop among {listing(row)}, and image_cols names none")
                row |= {name: self.cropping.cropped(row[name], key, name) for name in names}
            yield row, names, seed

    def _transformed(self, value: Any, seed: int) -> Any:
        if self.transform is None:
            return value
        seed_host(seed)
        with calling("The transform"):
            result = self.transform(value)
        if result is None:
            raise FunctionError("The transform returned None. To drop rows, use filtered.spec")
        return result

    def read(self, rows: Rows) -> Batch:
        return (self.collate_fn or stack)(list(self.samples(rows)))

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None

    @property
    def is_random(self) -> bool:
        return self.runs_user_code or self.is_augmented

    @property
    def is_fetched(self) -> bool:
        return self.columns.rows.is_fetched

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return self.columns.rows.fetches(indices)

    @property
    def traits(self) -> Traits:
        return Traits(plan=lambda: Plan(len(self), blocks=self.columns.rows.blocks))

    def fingerprint(self) -> dict[str, Any]:
        return {"content": self.columns.rows.fingerprint}

    def locate(self, index: int) -> str:
        return self.columns.rows.locate(index)


class _ColumnRows(_ShardRows):
    """Its pictures are normalised row by row, since a transform or a wrapper may put them anywhere."""

    def __init__(self, columns: Columns, cropping: Cropping | None, transform: Transform | None) -> None:
        super().__init__(columns, cropping, transform)
        self.collate_fn = Collation(columns.is_listed)

    def samples(self, rows: Rows) -> list[Sample]:
        finish = as_stored if self.cropping is None else self.cropping.normalized
        if self.transform is not None:
            return [with_tensors(self._transformed(row, seed), finish) for row, _, seed in self._cropped(rows)]
        return [
            {name: with_tensors(value, finish if name in pictures else as_stored) for name, value in row.items()}
            for row, pictures, _ in self._cropped(rows)
        ]

    @property
    def traits(self) -> Traits:
        return replace(super().traits, values_of=None if self.runs_user_code else self.columns.values_of)


class _LabelledPictures(_ShardRows, VisionDataset):
    """A VisionDataset, because Composer's RandAugment, AugMix and ColOut work by editing one's `transform`."""

    def __init__(
        self, columns: Columns, cropping: Cropping, transform: Transform | None, label_col: str | None
    ) -> None:
        VisionDataset.__init__(self, columns.rows.place)
        _ShardRows.__init__(self, columns, cropping, transform)
        self.label_col = label_col

    def samples(self, rows: Rows) -> list[Sample]:
        samples = []
        for row, pictures, seed in self._cropped(rows):
            if len(pictures) > 1:
                raise NotTheRowsFaultError(f"{self.root} has the pictures {listing(pictures)}. Name one in image_cols.")
            label = self._label_of(row)
            samples.append((with_tensors(self._transformed(row[pictures[0]], seed), as_stored), torch.tensor(label)))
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
        return int(label)

    def read(self, rows: Rows) -> Batch:
        return tuple(super().read(rows))

    @property
    def traits(self) -> Traits:
        return replace(super().traits, values_of=self._values_of)

    def _values_of(self, name: str) -> np.ndarray | None:
        return self.columns.values_of(self.label_col if self.label_col and name in (*LABEL_FIELDS, "1") else name)
