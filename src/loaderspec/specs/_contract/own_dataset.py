"""A user's dataset, in the form that built-in ones have."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from loaderspec._errors import DataError
from loaderspec.specs._batch import Sample
from loaderspec.specs._contract.dataset import Collate, Dataset
from loaderspec.specs._contract.faults import RowFault
from loaderspec.specs._contract.row_seeder import RowSeeder
from loaderspec.specs._contract.seeding import Owned, Seeder, next_draws, owned_by, seed_host
from loaderspec.specs._contract.traits import Traits, traits_of
from loaderspec.specs._order import Rows

_CONTAINERS = (list, tuple, range, torch.Tensor, np.ndarray, np.memmap)


def name_row(dataset: Dataset, index: int) -> str:
    place = dataset.locate(index)
    return f"Row {index}{f' ({place})' if place else ''}"


class OwnDataset(Dataset):
    """Reads `dataset[index]`, with the global generators and its own seeded by the row's key.

    A `__getitems__` reads a batch instead, until it is seen to draw: a row's draws must not depend on its neighbours.
    """

    reads_batches = keeps_tuples = False
    runs_user_code = True
    collate_fn = None

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._has_getitem = _definer(dataset, "__getitem__") not in (None, torch.utils.data.Dataset)
        self._reads_at_once = _has_own_getitems(dataset)
        self._may_draw = not _is_plain_data(dataset)
        self._seeder = RowSeeder()

    def __repr__(self) -> str:
        return f"<{type(self.dataset).__name__}: {len(self):,} rows>"

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def is_random(self) -> bool:
        return self._may_draw

    @property
    def traits(self) -> Traits:
        return traits_of(self.dataset)

    @property
    def seeds_generators(self) -> bool:
        return self._may_draw or self._reads_at_once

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
        if not self._may_draw:
            return self._one_by_one(rows, (), {})
        owners = self._owned_generators(rows)
        # Outside a Loader's reads, nothing is known of what the dataset holds.
        if any(owned is None or owned.takes_torchs_generator for owned in owners.values()):
            self._seeder.used.add("torch")
        with_own = {key: owned for key, owned in owners.items() if owned is not None and owned.generators}
        return self._seeder.read(partial(self._one_by_one, with_own=with_own), rows)

    def _one_by_one(self, rows: Rows, seeders: Sequence[Seeder], with_own: Mapping[int, Owned]) -> list[Sample]:
        """Reads each row after seeding it. `with_own` has the generators of the datasets that own any, by their ids."""
        read, indices = self.dataset.__getitem__ if self._has_getitem else self._only_item, rows.indices.tolist()
        samples: list[Sample] = []
        try:
            if seeders or with_own:
                for index, key in zip(indices, rows.keys.tolist()):
                    if with_own and (owned := with_own.get(id(_owner(self.dataset, index)))):
                        owned.seed(key)
                    for seed in seeders:
                        seed(key)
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
        return [owned.mark() for owned in self._owned_generators(rows).values() if owned is not None]

    def _owned_generators(self, rows: Rows) -> dict[int, Owned | None]:
        """Returns the generators of each dataset within torch's wrappers that reads these rows, by that one's id."""
        inner = self.dataset
        while type(inner) is Subset:
            inner = inner.dataset
        owners = {id(inner): inner}
        if type(inner) is ConcatDataset:
            # A row that is not there is named when it is read.
            with suppress(IndexError):
                each = list(map(partial(_owner, self.dataset), rows.indices.tolist()))
                owners = dict(zip(map(id, each), each))
        return {key: owned_by(owner) for key, owner in owners.items()}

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


def _is_plain_data(dataset: Any) -> bool:
    """Whether it is a list or an array, bare or in torch's wrappers, and so runs no code that could draw."""
    kind = type(dataset)
    if kind is Subset:
        return _is_plain_data(dataset.dataset)
    if kind in (ConcatDataset, StackDataset, TensorDataset):
        parts = dataset.tensors if kind is TensorDataset else dataset.datasets
        return all(map(_is_plain_data, parts.values() if isinstance(parts, dict) else parts))
    return kind in _CONTAINERS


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
