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
    if not step.count:
        return 0, None if padding is None else 0
    slots, rows = step.slots, step.indices
    hashes = np.zeros((2, step.count), np.uint64)
    hashes[0] = step.start + slots if rows is None or bounds is None else rows - bounds[part_of(bounds, rows)]
    if padding is not None:
        each = zip(step.microbatches, batch) if isinstance(batch, Microbatches) else [(step, batch)]
        for parts in zip(*(_fields(part, "", own.count) for own, part in each if own.count)):
            hashes[1] += _of_field([array for _, array in parts], parts[0][0], padding)
    numbers, values = ((draw(hashes, slots) >> np.uint64(32)).sum(axis=1) % 2**32).tolist()
    return numbers, None if padding is None else values


@lru_cache(maxsize=4096)
def _factors(name: str, axis: int, size: int) -> np.ndarray:
    """Returns odd numbers, so that a change to any one cell changes the sum of the products."""
    return draw(make_key(f"checksum of {name}", axis), np.arange(size)) | _ONE


def _fields(node: Any, name: str, rows: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each field as an array with an entry a row. Lists of tensors, and sparse tensors, are left out."""
    if is_dense(node) or isinstance(node, np.ndarray):
        if node.ndim and node.shape[0] == rows and (cells := _as_array(node)) is not None:
            yield name, cells
    elif is_plain_list(node) or isinstance(node, ROW_LISTS):
        if len(node) == rows:
            plain = (item if isinstance(item, (str, bytes, int, float)) else None for item in node)
            yield name, np.array([0 if item is None else zlib.crc32(ascii(item).encode()) for item in plain])
    elif (parts := children(node)) is not None:
        pairs = ragged_pairs(parts)
        for key, part in parts.items():
            if key in pairs and (cells := _as_array(parts[pairs[key]])) is not None and cells.ndim == 1:
                totals = np.append(np.uint64(0), draw(_bits(cells), 0).cumsum())
                yield f"{name}.{key}", np.diff(totals[np.asarray(part)])
            elif key not in pairs and key not in pairs.values():
                yield from _fields(part, f"{name}.{key}" if name else str(key), rows)


def _as_array(field: Any) -> np.ndarray | None:
    """Returns a field's cells, or None if they are no plain numbers on the host."""
    if isinstance(field, torch.Tensor):
        if not field.is_cpu or field.is_quantized:
            return None
        is_numpys = not field.is_floating_point() or field.dtype in (torch.float16, torch.float32, torch.float64)
        field = (field if is_numpys else field.float()).numpy(force=True)
    return field if field.dtype.kind in "biuf" and field.itemsize <= 8 else None


def _bits(cells: np.ndarray) -> np.ndarray:
    return cells.view(f"u{cells.itemsize}").astype(np.uint64, copy=False)


def _of_field(parts: list[np.ndarray], name: str, padding: PaddedFields) -> np.ndarray:
    """Returns a hash of each row of a field, which is given microbatch by microbatch."""
    if (pad := padding.pad_values.get(name)) is None:
        flat = [part.reshape(len(part), -1) for part in parts]
        # The stride is odd, so that it does not keep to one column of a picture.
        parts = [part[:, :: part.shape[1] // _MOST_CELLS | 1] for part in flat]
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        return np.concatenate([_of_field([part], name, padding) for part in parts])
    cells = _bits(np.concatenate(parts))
    if pad is not None:
        # Padding becomes 0, and so counts for nothing.
        cells = cells - _bits(np.array([pad]).astype(parts[0].dtype))
    for axis in range(cells.ndim - 1, 0, -1):
        factors = _factors(name, axis, 1 << cells.shape[axis].bit_length())[: cells.shape[axis]]
        cells = cells @ (factors[::-1] if pad is not None and padding.is_left(name) else factors)
    return cells
