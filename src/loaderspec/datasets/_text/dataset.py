"""The base of datasets whose rows differ in length."""

from typing import Any

import numpy as np
import torch

from loaderspec._errors import check_count
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch.padding import Group, PadCollate, Padding
from loaderspec.specs._batch.trees import row_of, slice_rows
from loaderspec.specs._contract.dataset import BatchDataset
from loaderspec.specs._order.base import Order, OrderRequest, Rows
from loaderspec.specs._order.lengths import Lengths, length_order


class TextDataset(BatchDataset):
    # Most of a read is short NumPy calls, for which further threads would only queue for the GIL.
    most_threads = 1

    def set_batching(self, groups: list[Group], bucket: bool, max_tokens: int | None) -> None:
        """With no `groups`, rows have a fixed width."""
        self.padding = Padding(tuple(groups))
        self.pad_values, self.collate_fn = self.padding.pad_values, PadCollate(self.padding)
        self.bucket = bucket
        self.max_tokens = None if max_tokens is None else check_count("max_tokens", max_tokens)
        if groups:
            self.count_tokens = self.padding.count_tokens

    def row_lengths(self) -> Lengths:
        raise NotImplementedError

    def make_order(self, request: OrderRequest) -> Order:
        if self.max_tokens is None and not (self.bucket and request.shuffle):
            return Order(len(self), request)
        return length_order(self.row_lengths(), self.max_tokens, request)

    def samples(self, rows: Rows) -> list[Any]:
        batch, count = self.read(rows), len(rows)
        return [row_of(self.padding.trim_padding(slice_rows(batch, at, at + 1, count)), 0) for at in range(count)]

    def as_spec(self, *, shuffle: bool, drop_last: bool, **fields: Any) -> DataloaderSpec:
        return super().as_spec(shuffle=shuffle, drop_last=drop_last, **{"split_fn": self.padding, **fields})


def tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
