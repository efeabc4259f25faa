"""A user's tensors and arrays, bare or in torch's wrappers, read a batch at once."""

from array import array
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from loaderspec.specs._batch import Batch, stack
from loaderspec.specs._contract.own_dataset import OwnDataset
from loaderspec.specs._order import Rows


def layout_of(dataset: Any) -> Any:
    """Returns each field's dtype and shape, or None unless the dataset holds only arrays and is no subclass."""
    kind = type(dataset)
    if kind is torch.Tensor:
        is_plain = dataset.is_cpu and dataset.layout == torch.strided and not dataset.is_nested
        return (dataset.dtype, dataset.shape[1:]) if is_plain and dataset.ndim and not dataset.requires_grad else None
    if kind in (np.ndarray, np.memmap):
        is_plain = dataset.dtype.kind in "biufc" and dataset.dtype.isnative
        return (dataset.dtype, dataset.shape[1:]) if is_plain and dataset.ndim else None
    if kind is Subset:
        return layout_of(dataset.dataset)
    if kind is ConcatDataset:
        first, *others = map(layout_of, dataset.datasets)
        return first if all(other == first for other in others) else None
    if kind not in (TensorDataset, StackDataset):
        return None
    fields = dataset.tensors if kind is TensorDataset else dataset.datasets
    named = fields.items() if isinstance(fields, dict) else enumerate(fields)
    layouts = {name: layout_of(field) for name, field in named}
    return layouts if layouts and None not in layouts.values() else None


class OwnArrays(OwnDataset):
    """Reads a batch of a user's arrays in one gather, with the result that torch's default collation would give."""

    reads_batches = True
    runs_user_code = False
    # Nothing is read ahead, so a program that writes to its arrays sees that in the next batch.
    most_threads = 0

    def read(self, rows: Rows) -> Batch:
        # If this fails, reading row by row raises the error again and names its row.
        with suppress(IndexError, RuntimeError, TypeError):
            return _gathered(self.dataset, rows.indices)
        return stack(self.samples(rows))


def _gathered(dataset: Any, indices: np.ndarray) -> Batch:
    kind = type(dataset)
    if kind is TensorDataset:
        chosen = torch.from_numpy(indices)
        return [torch.index_select(field, 0, chosen) for field in dataset.tensors]
    if kind is torch.Tensor:
        return torch.index_select(dataset, 0, torch.from_numpy(indices))
    if kind is Subset:
        chosen = dataset.indices
        found = chosen[indices] if hasattr(chosen, "ndim") else array("q", [chosen[at] for at in indices.tolist()])
        return _gathered(dataset.dataset, np.asarray(found).astype(np.int64, casting="same_kind", copy=False))
    if kind is ConcatDataset:
        return _from_parts(dataset, indices)
    if kind is not StackDataset:
        return torch.from_numpy(np.ascontiguousarray(dataset[indices]))
    if isinstance(dataset.datasets, dict):
        return {name: _gathered(field, indices) for name, field in dataset.datasets.items()}
    return [_gathered(field, indices) for field in dataset.datasets]


def _from_parts(dataset: ConcatDataset[Any], indices: np.ndarray) -> Batch:
    order = indices.argsort()
    ascending, starts = indices[order], [0, *dataset.cumulative_sizes]
    cuts = ascending.searchsorted(starts).tolist()
    if cuts[0] or cuts[-1] < len(indices):
        raise IndexError
    stretches = zip(dataset.datasets, starts, cuts, cuts[1:])
    parts = [_gathered(part, ascending[first:last] - start) for part, start, first, last in stretches if first < last]
    slots = np.empty_like(order)
    slots[order] = np.arange(len(order))
    return _joined(parts, torch.from_numpy(slots))


def _joined(parts: list[Any], slots: torch.Tensor) -> Batch:
    if isinstance(parts[0], dict):
        return {name: _joined([part[name] for part in parts], slots) for name in parts[0]}
    if isinstance(parts[0], list):
        return [_joined(list(fields), slots) for fields in zip(*parts)]
    return torch.cat(parts).index_select(0, slots)
