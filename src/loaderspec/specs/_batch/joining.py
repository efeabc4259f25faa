"""Merging samples, or batches of the same structure, into one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import default_collate

from loaderspec._errors import DataError
from loaderspec.specs._batch.padding import PaddedFields
from loaderspec.specs._batch.ragged import ragged_places
from loaderspec.specs._batch.trees import ARRAYS, Batch, Sample, children, is_plain_list, ragged_pairs, rebuild


def collate_ragged(samples: Sequence[Sample]) -> Batch:
    """Undoes `row_of`: like torch's collate, but it keeps tuples and None, and joins each `name__values`."""
    first = samples[0]
    if first is None:
        return None
    if type(first) is tuple:
        return tuple(map(collate_ragged, zip(*samples)))
    if not isinstance(first, dict):
        return default_collate(list(samples))
    batch = {}
    for name in first:
        cells = [sample[name] for sample in samples]
        if str(name).endswith("__values"):
            batch[name] = torch.cat(cells)
            batch[name.removesuffix("values") + "offsets"] = torch.tensor([0, *map(len, cells)]).cumsum(0)
        else:
            batch[name] = collate_ragged(cells)
    return batch


def join_batches(batches: Sequence[Batch], order: np.ndarray, padding: PaddedFields, path: str = "") -> Batch:
    """Row i of the result is row `order[i]` of the batches end to end. Padded fields may differ in width."""
    first = batches[0]
    if all(isinstance(batch, ARRAYS) for batch in batches):
        return _joined(batches, padding, path)[order] if first.ndim else first
    if all(map(is_plain_list, batches)):
        rows = [row for batch in batches for row in batch]
        return type(first)(rows[index] for index in order.tolist())
    nodes = [children(batch) for batch in batches]
    if all(node is None and type(batch) is type(first) and batch == first for node, batch in zip(nodes, batches)):
        return first
    parts = [node for node in nodes if node is not None and node.keys() == (nodes[0] or {}).keys()]
    if len(parts) < len(nodes):
        found = " and ".join(str(list(node) if node else type(batch).__name__) for node, batch in zip(nodes, batches))
        raise _mismatch(path, found)
    joined = {}
    for offsets_key, values_key in ragged_pairs(parts[0]).items():
        lengths = np.concatenate([np.diff(np.asarray(part[offsets_key])) for part in parts])
        places, offsets = ragged_places((np.cumsum(lengths) - lengths)[order], lengths[order])
        joined[values_key] = _joined([part[values_key] for part in parts], PaddedFields(), values_key)[places]
        joined[offsets_key] = torch.from_numpy(offsets) if torch.is_tensor(parts[0][offsets_key]) else offsets
    for key in parts[0].keys() - joined.keys():
        joined[key] = join_batches([part[key] for part in parts], order, padding, f"{path}.{key}".lstrip("."))
    return rebuild(first, {key: joined[key] for key in parts[0]})


def _joined(arrays: Sequence[Any], padding: PaddedFields, path: str) -> Any:
    pad_value = padding.pad_values.get(path)
    free_axes = 1 if pad_value is None else 2
    if len({(str(array.dtype), array.ndim, tuple(array.shape[free_axes:])) for array in arrays}) > 1:
        raise _mismatch(path, " and ".join(f"{array.dtype} {tuple(array.shape[1:])}" for array in arrays))
    if not torch.is_tensor(arrays[0]):
        return np.concatenate(arrays)
    if pad_value is not None:
        width, inner = max(array.shape[1] for array in arrays), (0, 0) * (arrays[0].ndim - 2)
        lacking = [width - array.shape[1] for array in arrays]
        sides = [(count, 0) if padding.is_left(path) else (0, count) for count in lacking]
        arrays = [pad(array, (*inner, *side), value=pad_value) for array, side in zip(arrays, sides)]
    return torch.cat(list(arrays))


def _mismatch(path: str, found: str) -> DataError:
    return DataError(
        f"The sources disagree on {f'field {path!r}' if path else 'the form of a batch'}: {found}. "
        "Give them the same fields, dtypes and shapes."
    )
