"""Reading any indexed dataset as a built-in one: a user's own, or torch's `Subset` and `ConcatDataset` of ours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError, warn
from loaderspec.specs._batch import ARRAYS, Batch
from loaderspec.specs._contract.collating import Collator
from loaderspec.specs._contract.dataset import Collate, Dataset, draw_item_key
from loaderspec.specs._contract.fingerprint import fingerprint_of
from loaderspec.specs._contract.own_arrays import OwnArrays, layout_of
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._contract.reading import Reader
from loaderspec.specs._contract.traits import FIELD_READERS, Traits, plan_of
from loaderspec.specs._contract.view import View
from loaderspec.specs._order import Plan, Rows, draw


def reader_of(dataset: Any, collate_fn: Collate | None = None) -> Reader:
    if isinstance(dataset, Dataset):
        return Reader(dataset, collate_fn)
    if type(dataset) in (Subset, ConcatDataset) and _holds_built_in(dataset):
        return Reader(_TorchWrapper(dataset, collate_fn), collate_fn)
    return Reader((OwnDataset if layout_of(dataset) is None else OwnArrays)(dataset), collate_fn)


def _wrapped(dataset: Subset[Any] | ConcatDataset[Any]) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    # `dataset + other`, done in a loop, nests as deep as there are parts.
    return [leaf for part in dataset.datasets for leaf in (_wrapped(part) if type(part) is ConcatDataset else [part])]


def _holds_built_in(dataset: Any) -> bool:
    if type(dataset) in (Subset, ConcatDataset):
        return any(map(_holds_built_in, _wrapped(dataset)))
    return isinstance(dataset, Dataset)


class ItemView(View):
    """A view whose batches are what `dataset[index]` and a collate_fn would make of a seeded row, but read at once.

    The draws of wrappers that index their source are a stored format, and they differ from those of a plain `View`.
    """

    def __init__(self, datasets: Sequence[Any], collate_fn: Collate | None, kept: np.ndarray | None = None) -> None:
        readers = [reader_of(dataset, collate_fn) for dataset in datasets]
        super().__init__(
            [
                Reader(OwnDataset(dataset), reader.collate_fn) if reader.dataset.runs_user_code else reader
                for dataset, reader in zip(datasets, readers)
            ],
            kept,
        )
        self._has_torchs_collate = collate_fn is None
        self._has_other_collate = any(reader.dataset.reads_batches and not reader.keeps_collate for reader in readers)

    @property
    def given_datasets(self) -> list[Any]:
        """The sources as a user's code knows them, without the adapters that read them."""
        return [_unwrapped(source.dataset) for source in self.sources]

    def _by_source(self, rows: Rows) -> list[tuple[Reader, np.ndarray | slice, Rows]]:
        return [(source, slots, _item_rows(source.dataset, own)) for source, slots, own in super()._by_source(rows)]

    def read(self, rows: Rows) -> Batch:
        return self._as_collated(super().read(rows))

    def read_many(self, batches: Sequence[Rows]) -> Sequence[Batch]:
        return list(map(self._as_collated, super().read_many(batches)))

    def _as_collated(self, batch: Batch) -> Batch:
        return list(batch) if self._has_torchs_collate and type(batch) is tuple else batch


def _unwrapped(dataset: Dataset) -> Any:
    if isinstance(dataset, _TorchWrapper):
        return dataset.wrapper
    return dataset.dataset if isinstance(dataset, OwnDataset) else dataset


def _item_rows(dataset: Dataset, rows: Rows) -> Rows:
    """With the keys that `dataset[index]` would draw for itself, once torch was seeded by each row's key."""
    if isinstance(dataset, (OwnDataset, ItemView)) or not dataset.is_random:
        return rows
    generator = torch.Generator()
    drawn = [draw_item_key(generator.manual_seed(key)) for key in rows.keys.tolist()]
    return Rows(rows.indices, draw(np.array(drawn, np.uint64), 0), rows.in_order)


class _TorchWrapper(ItemView):
    """It has every trait of its sources but their plan: its order, a plain shuffle, is a stored format."""

    def __init__(self, wrapper: Subset[Any] | ConcatDataset[Any], collate_fn: Collate | None) -> None:
        self.wrapper = wrapper
        super().__init__(_wrapped(wrapper), collate_fn, _indices_of(wrapper) if isinstance(wrapper, Subset) else None)
        plans = [plan_of(source.dataset) for source in self.sources]
        if any(plan.bucket or plan.max_tokens or not plan.sees_each_once or _has_blocks(plan) for plan in plans):
            better = "split.spec or filtered.spec" if isinstance(wrapper, Subset) else "concat.spec"
            warn(
                f"torch's {type(wrapper).__name__} is ordered as a plain dataset, without its source's bucketing, "
                f"max_tokens, weights or blocks. To keep those, use {better}."
            )

    @property
    def traits(self) -> Traits:
        # What another collate_fn makes of the samples may lack the fields that the source's counters look for.
        unknown: dict[str, Any] = dict.fromkeys(FIELD_READERS if self._has_other_collate else ())
        return replace(super().traits, **unknown)

    def _source_rows(self, indices: Any) -> Any:
        """A Subset's are looked up at each read, because programs change them between epochs."""
        if not isinstance(self.wrapper, Subset):
            return indices
        chosen = self.wrapper.indices
        found = chosen[indices] if isinstance(chosen, ARRAYS) else [chosen[at] for at in np.ravel(indices).tolist()]
        return np.asarray(found, np.int64).reshape(np.shape(indices)) % self.bounds[-1]

    def plan(self) -> Plan:
        return Plan(len(self))

    def read(self, rows: Rows) -> Batch:
        try:
            return super().read(rows)
        except DataError:
            if len(self.sources) == 1:
                raise
            # Batches of different dtypes are not joined, but torch's collate widens their samples.
            return Collator(self.collate_fn, self.padding)(list(self.samples(rows)), len(rows))

    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_of(self.wrapper)


def _has_blocks(plan: Plan) -> bool:
    return plan.blocks is not None and plan.blocks.number > plan.blocks.window


def _indices_of(subset: Subset[Any]) -> np.ndarray:
    indices, size = np.asarray(subset.indices), len(subset.dataset)  # type: ignore[arg-type]
    if len(indices) and (indices.dtype.kind not in "iu" or indices.min() < -size or indices.max() >= size):
        raise DataError(f"A Subset's indices must be whole numbers below {size}, its dataset's length. Check them.")
    return indices.astype(np.int64) % max(1, size)
