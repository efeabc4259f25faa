"""Where two batches first differ, allowing for the width of their padding."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loaderspec.diagnostics._values import as_array, hash_of
from loaderspec.specs._batch import (
    ARRAYS,
    ROW_LISTS,
    children,
    count_rows,
    is_plain_list,
    leaves,
    rebuild,
    row_lists_of,
    slice_rows,
)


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
    common = list(map(min, first.shape, second.shape))
    for place in tuple(slice(size) for size in common), tuple(slice(-size, None) for size in common):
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
    """`rows` is None for batches that cannot be cut into rows."""
    if (field := differing_field(expected, found)) is None:
        return None
    for slot in range(rows or 0):
        if name := differing_field(
            slice_rows(expected, slot, slot + 1, rows or 0), slice_rows(found, slot, slot + 1, rows or 0)
        ):
            return Difference(slot, name)
    return Difference(0, field)


def _without_row_lists(node: Any) -> Any:
    if isinstance(node, ROW_LISTS):
        return None
    parts = None if is_plain_list(node) else children(node)
    return node if parts is None else rebuild(node, {key: _without_row_lists(part) for key, part in parts.items()})


def missing_row(batch: Any, pieces: Sequence[Any]) -> Difference | None:
    """A row of the batch that the pieces, in whatever order, do not hold as often."""
    for path, items in row_lists_of(batch).items():
        left = Counter(hash_of(item) for piece in pieces for item in row_lists_of(piece).get(path, ()))
        for slot, item in enumerate(items):
            left[hash_of(item)] -= 1
            if left[hash_of(item)] < 0:
                return Difference(slot, ".".join(map(str, path)) or "(the batch)")
    by_field = [dict(leaves(_without_row_lists(part))) for part in (batch, *pieces)]
    for name, whole in by_field[0].items():
        parts = [fields.get(name) for fields in by_field[1:]]
        if name.endswith(("__values", "__offsets")) or not (
            is_plain_list(whole) or (isinstance(whole, ARRAYS) and whole.ndim)
        ):
            continue
        if len(as_array(whole)) != count_rows(batch):
            continue
        if any(part is None for part in parts):
            return Difference(0, name)
        # Pieces may be trimmed, on either side, so rows are told by the part that all have.
        arrays = [as_array(part) for part in (whole, *parts)]
        common = np.min([array.shape[1:] for array in arrays], axis=0).tolist()
        slots = []
        for place in tuple(slice(size) for size in common), tuple(slice(-size, None) for size in common):
            marks = [[repr(row[place].tolist()) for row in map(np.asarray, array)] for array in arrays]
            left = Counter(mark for part in marks[1:] for mark in part)
            slots.append(
                next((slot for slot, mark in enumerate(marks[0]) if left.subtract([mark]) or left[mark] < 0), None)
            )
        if None not in slots:
            return Difference(slots[0] or 0, name or "(the batch)")
    return None
