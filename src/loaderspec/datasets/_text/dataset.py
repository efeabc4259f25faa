"""The base of datasets whose rows differ in length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loaderspec._errors import check_count
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Group, PadCollate, PaddedFields
from loaderspec.specs._contract import Dataset, Traits
from loaderspec.specs._order import Lengths, Plan


class TextDataset(Dataset):
    """A subclass also defines `row_lengths`, and adds its own traits to these. With no `groups`, widths are fixed."""

    # Most of a read is short NumPy calls, for which further threads would only queue for the GIL.
    most_threads = 1

    def __init__(self, groups: Sequence[Group], bucket: bool, max_tokens: int | None) -> None:
        self.padding = PaddedFields(tuple(groups))
        self.collate_fn = PadCollate(self.padding)
        self.bucket = bucket
        self.max_tokens = None if max_tokens is None else check_count("max_tokens", max_tokens)

    def stored_files(self) -> Sequence[Any]:
        return getattr(getattr(self, "store", None), "files", ())

    def row_lengths(self) -> Lengths:
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return Traits(
            padding=self.padding,
            count_tokens=self.padding.count_tokens if self.padding.groups else None,
            plan=lambda: Plan(len(self), lengths=self.row_lengths, bucket=self.bucket, max_tokens=self.max_tokens),
        )

    def as_spec(self, *, shuffle: bool, drop_last: bool, **fields: Any) -> DataloaderSpec:
        return super().as_spec(shuffle=shuffle, drop_last=drop_last, **{"split_fn": self.padding, **fields})


def tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
