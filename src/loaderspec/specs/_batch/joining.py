"""Merging samples, or batches of the same structure, into one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from loaderspec._errors import DataError
from loaderspec.specs._batch.padding import PaddedFields
from loaderspec.specs._batch.ragged import ragged_places
from loaderspec.specs._batch.row_sizes import RowSizes, is_dense, sizes_of, with_sizes
from loaderspec.specs._batch.stacking import pad_alike
from loaderspec.specs._batch.trees import (
    ARRAYS,
    ROW_LISTS,
    Batch,
    Sample,
    children,
    is_plain_list,
    ragged_pairs,
    rebuild,
    refuse_if_not_by_row,
)


def collate_ragged(samples: Sequence[Sample]) -> Batch:
    """Undoes `row_of`: like torch's collate, but it keeps tuples, None and unlike shapes, and joins `name__values`."""
    first = samples[0]
    if first is None:
        return None
    if type(first) is tuple:
        return tuple(map(collate_ragged, zip(*samples)))
    if len({getattr(sample, "shape", None) for sample in samples}) > 1:
        return list(samples)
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
    """Joins batches end to end, and makes row `order[i]` of that the result's row i. Padded widths may differ."""
    first = batches[0]
    if all(isinstance(batch, ARRAYS) for batch in batches):
        if not first.ndim:
            return first
        for batch in batches:
            refuse_if_not_by_row(batch, path)
        return with_sizes(_taken(_joined(batches, padding, path), order), _joined_sizes(batches, order, padding, path))
    if all(is_plain_list(batch) or isinstance(batch, ROW_LISTS) for batch in batches):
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
        lengths = np.concatenate([np.diff(part[offsets_key].tolist()) for part in parts])
        places, offsets = ragged_places((np.cumsum(lengths) - lengths)[order], lengths[order])
        joined[values_key] = _taken(_joined([part[values_key] for part in parts], PaddedFields(), values_key), places)
        joined[offsets_key] = (
            torch.from_numpy(offsets).to(like.device) if torch.is_tensor(like := parts[0][offsets_key]) else offsets
        )
    for key in parts[0].keys() - joined.keys():
        joined[key] = join_batches([part[key] for part in parts], order, padding, f"{path}.{key}".lstrip("."))
    return rebuild(first, {key: joined[key] for key in parts[0]})


def _taken(array: Any, rows: np.ndarray) -> Any:
    # torch cannot index these types.
    is_unsigned = torch.is_tensor(array) and array.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return torch.from_numpy(array.numpy()[rows]) if is_unsigned else array[rows]


def _joined(arrays: Sequence[Any], padding: PaddedFields, path: str) -> Any:
    pad_value = padding.pad_values.get(path)
    if pad_value is not None and torch.is_tensor(arrays[0]) and len({array.ndim for array in arrays}) == 1:
        arrays = pad_alike(arrays, pad_value, padding.is_left(path), from_axis=1)
    if len({(str(array.dtype), tuple(array.shape[1:])) for array in arrays}) > 1:
        raise _mismatch(path, " and ".join(f"{array.dtype} {tuple(array.shape[1:])}" for array in arrays))
    return torch.cat(list(arrays)) if torch.is_tensor(arrays[0]) else np.concatenate(arrays)


def _joined_sizes(arrays: Sequence[Any], order: np.ndarray, padding: PaddedFields, path: str) -> RowSizes | None:
    """Returns the joined rows' sizes, or None unless all are known. A batch of one row has no padding to know of."""
    each = [sizes_of(array) or (RowSizes() if is_dense(array) and len(array) == 1 else None) for array in arrays]
    known = [sizes for sizes in each if sizes is not None]
    if len(known) < len(each):
        return None
    if path not in padding.pad_values:
        return None if any(sizes.by_axis for sizes in known) else RowSizes()
    by_axis = []
    for at in range(arrays[0].ndim - 1):
        parts = [
            sizes.by_axis[at] if at < len(sizes.by_axis) else [array.shape[1 + at]] * len(array)
            for array, sizes in zip(arrays, known)
        ]
        by_axis.append(np.concatenate(parts)[order].tolist())
    return RowSizes(tuple(by_axis), padding.pad_values[path], padding.is_left(path))


def _mismatch(path: str, found: str) -> DataError:
    return DataError(
        f"The sources disagree on {f'field {path!r}' if path else 'the form of a batch'}: {found}. "
        "Give them the same fields, dtypes and shapes."
    )
