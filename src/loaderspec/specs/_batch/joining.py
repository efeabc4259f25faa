"""Merging batches of the same structure into one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.specs._batch.trees import ARRAYS, children, is_plain_list, ragged_pairs, rebuild


def ragged_places(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices that gather runs of `lengths` from `starts`, and the runs' offsets in the result."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]), offsets


def join_batches(batches: Sequence[Any], order: np.ndarray, pad_values: Mapping[str, Any], path: str = "") -> Any:
    """Row i of the result is row `order[i]` of the batches end to end. Fields in `pad_values` may differ in width."""
    first = batches[0]
    if all(isinstance(batch, ARRAYS) for batch in batches):
        return _joined(batches, pad_values.get(path), path)[order] if first.ndim else first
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
        joined[values_key] = _joined([part[values_key] for part in parts], None, values_key)[places]
        joined[offsets_key] = torch.from_numpy(offsets) if torch.is_tensor(parts[0][offsets_key]) else offsets
    for key in parts[0].keys() - joined.keys():
        joined[key] = join_batches([part[key] for part in parts], order, pad_values, f"{path}.{key}".lstrip("."))
    return rebuild(first, {key: joined[key] for key in parts[0]})


def _joined(arrays: Sequence[Any], pad_value: Any, path: str) -> Any:
    free_axes = 1 if pad_value is None else 2
    if len({(str(array.dtype), array.ndim, tuple(array.shape[free_axes:])) for array in arrays}) > 1:
        raise _mismatch(path, " and ".join(f"{array.dtype} {tuple(array.shape[1:])}" for array in arrays))
    if not torch.is_tensor(arrays[0]):
        return np.concatenate(arrays)
    if pad_value is not None:
        width, inner = max(array.shape[1] for array in arrays), (0, 0) * (arrays[0].ndim - 2)
        arrays = [
            torch.nn.functional.pad(array, (*inner, 0, width - array.shape[1]), value=pad_value) for array in arrays
        ]
    return torch.cat(list(arrays))


def _mismatch(path: str, found: str) -> DataError:
    return DataError(
        f"The mixture's sources disagree on {f'field {path!r}' if path else 'the form of a batch'}: {found}. "
        "Give them the same fields, dtypes and shapes."
    )
