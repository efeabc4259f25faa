"""Checksums of a step's rows that are sums over the rows, and so do not depend on which rank has which."""

import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from loaderspec.specs._batch import (
    ROW_LISTS,
    Batch,
    PadCollate,
    PaddedFields,
    children,
    collate_ragged,
    is_dense,
    is_plain_list,
    ragged_pairs,
)
from loaderspec.specs._contract import Reader, Selection, Step, View
from loaderspec.specs._order import draw, make_key, part_of
from loaderspec.specs._runtime.microbatches import Microbatches

# Of a larger row that is not padded, such as a picture, about this many evenly spaced cells are taken.
_MOST_CELLS = 1 << 13
_ONE = np.uint64(1)


def is_our_collate(collate_fn: Any) -> bool:
    return collate_fn is None or collate_fn is collate_ragged or isinstance(collate_fn, PadCollate)


def has_known_rows(reader: Reader) -> bool:
    """Whether a row is known to be the same in any batch. A user's function may pad by what else a rank has."""
    dataset = reader.dataset
    if not (reader.batched or is_our_collate(reader.collate_fn)) or dataset.traits.count_rows is not None:
        return False
    if not isinstance(dataset, View):
        return True
    may_touch_padding = not isinstance(dataset, Selection) and (dataset.is_extension or dataset.runs_user_code)
    if may_touch_padding and any(source.dataset.padding.groups for source in dataset.sources):
        return False
    return all(map(has_known_rows, dataset.sources))


def checksums_of(
    step: Step, batch: Batch, bounds: np.ndarray | None, padding: PaddedFields | None
) -> tuple[int, int | None]:
    """Returns a rank's terms of the checksums of a step's row numbers and of its values.

    Args:
        bounds: Where each source's rows begin, since a row is known by its number within its source.
        padding: The batch's padded fields, or None to leave the values out.
    """
    numbers = values = 0
    for own, part in zip(step.microbatches, batch) if isinstance(batch, Microbatches) else [(step, batch)]:
        if not own.count:
            continue
        slots = np.arange(own.first, own.first + own.count)
        rows = own.start + slots if own.rows is None else own.rows.indices[: own.count]
        numbers += _sum_over_rows(rows if bounds is None else rows - bounds[part_of(bounds, rows)], slots)
        if padding is not None:
            values += _sum_over_rows(
                sum(_by_field(part, "", own.count, padding), np.zeros(own.count, np.uint64)), slots
            )
    return numbers % 2**32, None if padding is None else values % 2**32


def _sum_over_rows(hashes: np.ndarray, slots: np.ndarray) -> int:
    return int((draw(hashes.astype(np.uint64), slots) >> np.uint64(32)).sum())


@lru_cache(maxsize=4096)
def _factors(name: str, axis: int, size: int) -> np.ndarray:
    """Returns odd numbers, so that a change to any one cell changes the sum of the products."""
    return draw(make_key(f"checksum of {name}", axis), np.arange(size)) | _ONE


def _by_field(node: Any, name: str, rows: int, padding: PaddedFields) -> Iterator[np.ndarray]:
    """Yields a hash of each row for each field. Lists of tensors, and sparse tensors, are left out."""
    if is_dense(node) or isinstance(node, np.ndarray):
        if node.ndim and len(node) == rows and (cells := _as_integers(node)) is not None:
            yield _of_array(cells, node, name, padding)
    elif is_plain_list(node) or isinstance(node, ROW_LISTS):
        if len(node) == rows and all(isinstance(item, (str, bytes, int, float)) for item in node):
            yield np.array([zlib.crc32(ascii(item).encode()) for item in node], np.uint64) * _factors(name, 0, 1)
    elif (parts := children(node)) is not None:
        pairs = ragged_pairs(parts)
        for offsets, values in pairs.items():
            if parts[values].ndim == 1 and (cells := _as_integers(parts[values])) is not None:
                totals = np.append(np.uint64(0), draw(cells.astype(np.uint64), 0).cumsum())
                yield np.diff(totals[np.asarray(parts[offsets])]) * _factors(f"{name}.{values}", 0, 1)
        for key in parts.keys() - pairs.keys() - set(pairs.values()):
            yield from _by_field(parts[key], f"{name}.{key}" if name else str(key), rows, padding)


def _as_integers(array: Any) -> np.ndarray | None:
    """Returns the bits of an array's cells, or None if they are no plain numbers on the host."""
    if isinstance(array, np.ndarray):
        return array.view(f"i{array.itemsize}") if array.dtype.kind in "biuf" and array.itemsize <= 8 else None
    if not array.is_cpu or array.is_complex() or array.is_quantized:
        return None
    return array.detach().view(getattr(torch, f"int{8 * array.element_size()}")).numpy()


def _of_array(cells: np.ndarray, field: Any, name: str, padding: PaddedFields) -> np.ndarray:
    if (pad := padding.pad_values.get(name)) is None:
        flat = cells.reshape(len(cells), -1)
        # The stride is odd, so that it does not keep to one column of a picture.
        cells = flat[:, :: flat.shape[1] // _MOST_CELLS | 1].astype(np.uint64)
    else:
        # Padding becomes 0, and so counts for nothing.
        blank = field.new_full([1], pad) if torch.is_tensor(field) else np.full(1, pad, field.dtype)
        cells = cells.astype(np.uint64) - np.asarray(_as_integers(blank)).astype(np.uint64)
    for axis in range(cells.ndim - 1, 0, -1):
        factors = _factors(name, axis, 1 << cells.shape[axis].bit_length())[: cells.shape[axis]]
        cells = cells @ (factors[::-1] if padding.is_left(name) else factors)
    return cells
