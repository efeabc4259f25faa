"""The base of built-in datasets, which read a whole batch in one call."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from loaderspec.specs._batch.trees import row_of, split_batch
from loaderspec.specs._contract.seeding import borrowed_generators
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._order.base import Order, OrderRequest, Rows

# The label that losses and metrics pass over.
IGNORED = -100


class Deferred(partial[Any]):
    """The last, quick step in making a batch, left to the thread that uses it so that the result is in its cache."""


def finish(batch: Any) -> Any:
    return batch() if isinstance(batch, Deferred) else batch


class BatchDataset(Dataset[Any]):
    """Subclasses define `__len__` and `read`; `read` must be safe to call from several threads."""

    # Makes of this dataset's samples what `read` returns. None is torch's default.
    collate_fn: Callable[[list[Any]], Any] | None = None
    # Whether `read` uses the rows' keys.
    is_random = False
    # The prefetch threads that are worth starting, if there are cores for them.
    most_threads = 8

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, rows: Rows) -> Any:
        raise NotImplementedError

    @property
    def runs_user_code(self) -> bool:
        """If so, `read` seeds the global generators, and so never runs on a prefetch thread."""
        return False

    def samples(self, rows: Rows) -> list[Any]:
        """The rows one by one, for another `collate_fn`."""
        batch = self.read(rows)
        return [row_of(batch, row) for row in range(len(rows))]

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        size = len(self)
        chosen = np.array([operator.index(index) for index in indices], dtype=np.int64)
        if ((chosen < -size) | (chosen >= size)).any():
            raise IndexError(f"Rows {indices} are not all within this dataset of {size} rows.")
        # Outside a Loader there is no position to key by, so augmentation follows torch's generator.
        key = int(torch.randint(2**62, ())) if self.is_random else 0
        with borrowed_generators() if self.runs_user_code else nullcontext():
            return self.samples(Rows(chosen % size, np.arange(len(chosen)), key))

    def make_order(self, request: OrderRequest) -> Order:
        return Order(len(self), request)

    def fingerprint(self) -> dict[str, Any]:
        """Small, JSON-safe facts that change with the data or with what is made of it, but not with its path."""
        return {}

    def locate(self, index: int) -> str | None:
        """Where a row is stored."""
        return None

    def model_options(self) -> dict[str, Any]:
        """Sizes that a YAML's model takes from the data unless it sets them."""
        return {}

    def as_spec(self, *, shuffle: bool, drop_last: bool, **fields: Any) -> DataloaderSpec:
        fields = {"collate_fn": self.collate_fn, "split_fn": split_batch, **fields}
        return DataloaderSpec(dataset=self, drop_last=drop_last, shuffle=shuffle, **fields)


def order_of(dataset: Any, request: OrderRequest) -> Order:
    return dataset.make_order(request) if hasattr(dataset, "make_order") else Order(len(dataset), request)
