"""A user's dataset, in the form that built-in ones have."""

import inspect
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from loaderspec._errors import DataError
from loaderspec.specs._batch import Sample
from loaderspec.specs._contract.dataset import Collate, Dataset
from loaderspec.specs._contract.faults import RowFault
from loaderspec.specs._contract.seeding import borrowed_generators, mark_of_host, next_draws, owned_by, seed_host
from loaderspec.specs._contract.traits import Traits, traits_of
from loaderspec.specs._order import Rows

_CONTAINERS = (list, tuple, range, torch.Tensor, np.ndarray, np.memmap)


def name_row(dataset: Dataset, index: int) -> str:
    place = dataset.locate(index)
    return f"Row {index}{f' ({place})' if place else ''}"


class OwnDataset(Dataset):
    """Reads `dataset[index]`, with the global generators and its own seeded by the row's key.

    A `__getitems__` reads a batch instead, until it is seen to draw: a row's draws must not depend on its neighbours.
    One that says it draws nothing is not seeded until it is seen to, since seeding costs more than a light row does.
    """

    reads_batches = keeps_tuples = False
    runs_user_code = True
    collate_fn = None

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._has_getitem = _definer(dataset, "__getitem__") not in (None, torch.utils.data.Dataset)
        self._reads_at_once = _has_own_getitems(dataset)
        self._draws = not _draws_nothing(dataset, takes_its_word=True)
        self._cannot_draw = _draws_nothing(dataset, takes_its_word=False)
        self._has_been_watched = False

    def __repr__(self) -> str:
        return f"<{type(self.dataset).__name__}: {len(self):,} rows>"

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def is_random(self) -> bool:
        return self._draws

    @property
    def traits(self) -> Traits:
        return traits_of(self.dataset)

    @property
    def seeds_generators(self) -> bool:
        return self._draws or self._reads_at_once

    @property
    def makes_batches(self) -> bool:
        """Whether `to_collate` may give something other than samples."""
        return self._reads_at_once and not self._getitems_gives_samples

    def to_collate(self, rows: Rows, collate_fn: Collate | None) -> list[Sample]:
        """Returns whatever `__getitems__` does, as torch would give it to a collate_fn. It may be a finished batch."""
        found = None if collate_fn is None else self._at_once(rows)
        return self.samples(rows) if found is None else found

    def samples(self, rows: Rows) -> list[Sample]:
        found = self._at_once(rows) if self._reads_at_once and self._getitems_gives_samples else None
        if found is not None and len(found) == len(rows):
            return list(found)
        if self._draws or self._cannot_draw:
            return self._one_by_one(rows)
        # A dataset that is wrong about itself nearly always draws at once, which then leaves the program's draws alone.
        with nullcontext() if self._has_been_watched else borrowed_generators():
            self._has_been_watched, marks = True, (mark_of_host(), self._own_marks(rows))
            samples = self._one_by_one(rows)
            if marks == (mark_of_host(), self._own_marks(rows)):
                return samples
        self._draws = True
        with borrowed_generators():
            return self._one_by_one(rows)

    def _one_by_one(self, rows: Rows) -> list[Sample]:
        read, indices = self.dataset.__getitem__ if self._has_getitem else self._only_item, rows.indices.tolist()
        samples: list[Sample] = []
        try:
            if self._draws:
                for index, key, owner in zip(indices, rows.keys.tolist(), _owners(self.dataset, indices)):
                    seed_host(key, owner)
                    samples.append(read(index))
            else:
                for index in indices:
                    samples.append(read(index))
        except Exception as error:
            raise RowFault(name_row(self, indices[len(samples)]), error, is_users_code=True).error() from error
        return samples

    def _at_once(self, rows: Rows) -> Any:
        """Calls `__getitems__`. Returns None if that draws or fails, so that the rows are read one by one."""
        if self._reads_at_once:
            seed_host(0)
            marks = self._own_marks(rows)
            with suppress(Exception):
                found = self.dataset.__getitems__(rows.indices.tolist())
                self._reads_at_once = next_draws() == next_draws(after_seed=0) and marks == self._own_marks(rows)
                return found if self._reads_at_once else None
        return None

    def _own_marks(self, rows: Rows) -> list[str]:
        """Returns hashes that change when the dataset draws from a generator of its own to read these rows."""
        with suppress(IndexError):
            each = list(_owners(self.dataset, rows.indices.tolist()))
            owners = dict(zip(map(id, each), each))
            return [owned.mark() for owned in map(owned_by, owners.values()) if owned is not None]
        return []

    @cached_property
    def _getitems_gives_samples(self) -> bool:
        with suppress(Exception):
            return _is_one_sample(self.dataset.__getitems__([0]))
        return False

    def _only_item(self, index: int) -> Sample:
        if not _is_one_sample(found := self.dataset.__getitems__([index])):
            raise DataError(
                "its __getitems__ returns a finished batch, but rows are needed one by one here: to seed their draws, "
                "to collate them, or for another spec. Add a __getitem__"
            )
        return found[0]

    def locate(self, index: int) -> str | None:
        return _locate(self.dataset, index)


def _draws_nothing(dataset: Any, takes_its_word: bool) -> bool:
    """Judges by a dataset's type or its `is_random`. Watching cannot tell: code may put the generators back."""
    kind = type(dataset)
    if kind is Subset:
        return _draws_nothing(dataset.dataset, takes_its_word)
    if kind in (ConcatDataset, StackDataset, TensorDataset):
        parts = dataset.tensors if kind is TensorDataset else dataset.datasets
        return all(
            _draws_nothing(part, takes_its_word) for part in (parts.values() if isinstance(parts, dict) else parts)
        )
    # Looked for without `__getattr__`, through which a wrapper that draws might pass on its source's word.
    return kind in _CONTAINERS or (takes_its_word and inspect.getattr_static(dataset, "is_random", None) is False)


def _owners(dataset: Any, indices: list[int]) -> Iterable[Any]:
    """Gives the dataset within torch's wrappers that reads each row. Only that one needs seeding for the row."""
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    return map(partial(_owner, dataset), indices) if type(inner) is ConcatDataset else [inner] * len(indices)


def _owner(dataset: Any, index: int) -> Any:
    while type(dataset) in (Subset, ConcatDataset):
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            ends, index = dataset.cumulative_sizes, index + len(dataset) if index < 0 else index
            part = bisect_right(ends, index)
            dataset, index = dataset.datasets[part], index - (ends[part - 1] if part else 0)
    return dataset


def _is_one_sample(found: Any) -> bool:
    return isinstance(found, Sequence) and len(found) == 1


def _definer(dataset: Any, method: str) -> type | None:
    return next((kind for kind in type(dataset).__mro__ if method in vars(kind)), None)


def _has_own_getitems(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that is neither inherited past a `__getitem__` nor from `__getattr__`."""
    many, one = _definer(dataset, "__getitems__"), _definer(dataset, "__getitem__")
    if many is None or isinstance(dataset, Dataset) or not issubclass(many, one or object):
        return False
    if many is Subset:
        return _has_own_getitems(dataset.dataset)
    if many is StackDataset:
        parts = dataset.datasets
        return all(map(_has_own_getitems, parts.values() if isinstance(parts, dict) else parts))
    return True


def _locate(dataset: Any, index: int) -> str | None:
    if callable(getattr(dataset, "locate", None)):
        return dataset.locate(index)
    if isinstance(dataset, Subset):
        return _locate(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            if index < len(part):  # type: ignore[arg-type]
                return _locate(part, index)
            index -= len(part)  # type: ignore[arg-type]
    # torchvision's folder datasets list (path, label) pairs.
    if hasattr(dataset, "root") and isinstance(getattr(dataset, "samples", None), list):
        return str(dataset.samples[index][0])
    return None
