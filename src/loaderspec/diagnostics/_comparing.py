"""Comparing batches, other than in the width of their padding. A field may be any tensor, array or user's object."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec.specs._batch import (
    ARRAYS,
    ROW_LISTS,
    children,
    count_rows,
    is_dense,
    is_plain_list,
    leaves,
    rebuild,
    row_lists_of,
    slice_rows,
)
from loaderspec.specs._contract import digest

# An object's attributes may lead on to a whole dataset, or back to the object.
_DEEPEST_OBJECT = 3


def as_array(value: Any) -> np.ndarray:
    """Returns a NumPy array with the same rows. Where NumPy cannot hold a row's values, the row is their hash."""
    if not torch.is_tensor(value):
        array = np.asarray(value)
        if not array.dtype.hasobject:
            return array
        return np.array(list(map(hash_of, array.ravel())), "U16").reshape(array.shape)
    value = value.detach().cpu()
    if value.is_nested:
        return np.array(list(map(hash_of, value.unbind())), "U16")
    return _dense(value) if is_dense(value) else _sparse_rows(value)


def _dense(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    try:
        return tensor.numpy(force=True)
    except TypeError:
        # NumPy lacks bfloat16 and the narrower types.
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy()


def _sparse_rows(tensor: torch.Tensor) -> np.ndarray:
    """Hashes each row's non-zero cells, without making the tensor dense, for which memory might not suffice."""
    tensor = tensor.to_sparse_coo().coalesce()
    if not tensor.sparse_dim():
        return _dense(tensor.to_dense())
    places, values = tensor.indices().numpy(), _dense(tensor.values())
    is_set = values.any(axis=tuple(range(1, values.ndim)))
    places, values = places[:, is_set], values[is_set]
    starts = places[0].searchsorted(np.arange(len(tensor) + 1))
    return np.array([digest([places[1:, a:b], values[a:b]]) for a, b in zip(starts, starts[1:])], "U16")


def hash_of(value: Any) -> str:
    """Returns a hash that is equal for values with equal content, NaN included, in any process."""
    return digest(_content(value, _DEEPEST_OBJECT))


def _content(value: Any, depth: int) -> Any:
    if isinstance(value, ARRAYS):
        return as_array(value)
    if value is None or isinstance(value, (str, bytes, int, float, np.generic)):
        return value
    if (parts := children(value)) is not None:
        return {key: _content(part, depth) for key, part in parts.items()}
    if isinstance(value, Set):
        return sorted(digest(_content(item, depth)) for item in value)
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        with suppress(Exception):
            return as_array(value)
    if type(value).__repr__ is not object.__repr__ and not hasattr(value, "__dict__"):
        return re.sub(r" at 0x\w+", "", repr(value))
    with suppress(Exception):
        return [type(value).__name__, _content(value.__getstate__(), depth - 1) if depth else None]
    return type(value).__name__


class Difference(NamedTuple):
    slot: int
    field: str


def _same(first: Any, second: Any) -> bool:
    if not (isinstance(first, ARRAYS) and isinstance(second, ARRAYS)):
        return hash_of(first) == hash_of(second)
    first, second = as_array(first), as_array(second)
    if first.dtype != second.dtype or first.ndim != second.ndim or first.shape[:1] != second.shape[:1]:
        return False
    if first.shape == second.shape:
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "fcmM")
    for place in _at_either_end(list(map(min, first.shape, second.shape))):
        if _same(first[place], second[place]) and _is_padding(first, place) and _is_padding(second, place):
            return True
    return False


def _is_padding(array: np.ndarray, place: tuple[slice, ...]) -> bool:
    beyond = np.ones(array.shape, bool)
    beyond[place] = False
    return len(np.unique(array[beyond])) <= 1


def differing_field(expected: Any, found: Any) -> str | None:
    first, second = dict(leaves(expected)), dict(leaves(found))
    for name in {**first, **second}:
        if name not in first or name not in second or not _same(first[name], second[name]):
            return name or "(the batch)"
    return None


def first_difference(expected: Any, found: Any, rows: int | None) -> Difference | None:
    """Returns the first row and field that differ, if any. `rows` is None if the batches cannot be cut into rows."""
    if (field := differing_field(expected, found)) is None:
        return None
    for slot in range(rows := rows or 0):
        if name := differing_field(*(slice_rows(batch, slot, slot + 1, rows) for batch in (expected, found))):
            return Difference(slot, name)
    return Difference(0, field)


def _without_row_lists(node: Any) -> Any:
    if isinstance(node, ROW_LISTS):
        return None
    parts = None if is_plain_list(node) else children(node)
    return node if parts is None else rebuild(node, {key: _without_row_lists(part) for key, part in parts.items()})


def missing_row(batch: Any, pieces: Sequence[Any]) -> Difference | None:
    """Finds a row that the batch holds more often than its pieces do, in whatever order they are."""
    for path, items in row_lists_of(batch).items():
        in_pieces = (hash_of(item) for piece in pieces for item in row_lists_of(piece).get(path, ()))
        if (slot := _first_unmatched(map(hash_of, items), in_pieces)) is not None:
            return Difference(slot, ".".join(map(str, path)) or "(the batch)")
    by_field = [dict(leaves(_without_row_lists(part))) for part in (batch, *pieces)]
    for name, whole in by_field[0].items():
        parts = [fields.get(name) for fields in by_field[1:]]
        has_rows = is_plain_list(whole) or (isinstance(whole, ARRAYS) and whole.ndim)
        if name.endswith(("__values", "__offsets")) or not has_rows or len(as_array(whole)) != count_rows(batch):
            continue
        if any(part is None for part in parts):
            return Difference(0, name)
        # Pieces may be trimmed on either side, so rows are compared by the cells that all of them have.
        arrays = [as_array(part) for part in (whole, *parts)]
        common = np.min([array.shape[1:] for array in arrays], axis=0).tolist()
        slots = []
        for place in _at_either_end(common):
            marks = [[repr(row[place].tolist()) for row in map(np.asarray, array)] for array in arrays]
            slots.append(_first_unmatched(marks[0], chain(*marks[1:])))
        if None not in slots:
            return Difference(slots[0] or 0, name or "(the batch)")
    return None


def _first_unmatched(wanted: Iterable[str], found: Iterable[str]) -> int | None:
    """Returns the position of the first item of `wanted` for which no equal one is left in `found`."""
    left = Counter(found)
    for slot, item in enumerate(wanted):
        if not left[item]:
            return slot
        left[item] -= 1
    return None


def _at_either_end(shape: Sequence[int]) -> list[tuple[slice, ...]]:
    """Returns the indices of the first and of the last cells of a larger array that make up this shape."""
    return [tuple(slice(size) for size in shape), tuple(slice(-size, None) for size in shape)]
