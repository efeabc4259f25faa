"""Counting, slicing and splitting batches of any nesting, keeping their types."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch

from loaderspec._errors import DataError, check_count
from loaderspec.specs._batch.row_sizes import is_not_by_row, sizes_of, with_sizes

# Whatever a collate_fn returns, and whatever a dataset's `__getitem__` does.
Batch: TypeAlias = Any
Sample: TypeAlias = Any

ARRAYS = (torch.Tensor, np.ndarray)
_PLAIN = (str, bytes, int, float, np.generic)
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_FIX = "Give the spec a split_fn, and its dataset a count_rows(batch) method."


class RowList(list[Any]):
    """A list that is known to hold one item a row. Shapes cannot tell: three RGB images look like three fields."""


class RowTuple(tuple[Any, ...]):
    """A tuple that is known to hold one item a row."""


ROW_LISTS = (RowList, RowTuple)


def children(node: Any) -> dict[Any, Any] | None:
    """Returns the parts of a container by key, index or field name, and None for anything that is no container."""
    if isinstance(node, ARRAYS):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node))
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    """Returns a container of the same type as `node` that holds `parts`."""
    if type(node) is dict:
        return parts
    if isinstance(node, MutableMapping):
        clone = copy.copy(node)
        for key, part in parts.items():
            clone[key] = part
        return clone
    if isinstance(node, Mapping):
        return type(node)(parts)  # type: ignore[call-arg]
    if isinstance(node, (tuple, list)):
        return type(node)(*parts.values()) if hasattr(node, "_fields") else type(node)(parts.values())
    clone = copy.copy(node)
    for name, part in parts.items():
        object.__setattr__(clone, name, part)
    return clone


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    parts = children(node)
    if parts is None:
        return function(node)
    return rebuild(node, {key: map_leaves(function, part) for key, part in parts.items()})


def map_fields(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Returns a batch of the same form, with `function` of each tensor, array, list of one item a row, or None."""
    parts = children(batch)
    if parts is None or is_plain_list(batch) or isinstance(batch, ROW_LISTS):
        return function(batch)
    return rebuild(batch, {key: map_fields(function, part) for key, part in parts.items()})


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], batch: Batch) -> Batch:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, batch)


def copied(node: Any) -> Any:
    """Returns a copy that a function may change in place. `deepcopy` would copy the whole tensor behind a view."""

    def copy_of(leaf: Any, with_attributes: bool = True) -> Any:
        if isinstance(leaf, ARRAYS):
            return with_sizes(leaf.clone(), sizes_of(leaf)) if isinstance(leaf, torch.Tensor) else leaf.copy("K")
        if with_attributes and hasattr(leaf, "__dict__"):
            with suppress(Exception):
                clone = copy.copy(leaf)
                if clone is not leaf:
                    clone.__dict__ = {name: copy_of(part, False) for name, part in vars(clone).items()}
                return clone
        return leaf

    return map_leaves(copy_of, node)


def first_axis(array: torch.Tensor | np.ndarray) -> int:
    """Returns the length of the first axis, also of a nested tensor, on which `len` fails."""
    return array.size(0) if isinstance(array, torch.Tensor) else len(array)


def shape_of(leaf: Any) -> tuple[int | None, ...]:
    """Returns an array's shape, with None where a nested tensor's rows may differ. Anything else has no axes."""
    if isinstance(leaf, torch.Tensor) and leaf.is_nested:
        return leaf.size(0), *[None] * (leaf.ndim - 1)
    return tuple(leaf.shape) if isinstance(leaf, ARRAYS) else ()


def _sliced(array: Any, start: int, stop: int) -> Any:
    if isinstance(array, torch.Tensor) and array.is_nested:
        return torch.nested.as_nested_tensor(array.unbind()[start:stop], layout=array.layout)
    if isinstance(array, torch.Tensor) and array.layout != torch.strided:
        rows = torch.arange(len(array), device=array.device)[start:stop]
        piece = array.to_sparse_coo().index_select(0, rows).coalesce()
        if array.layout not in (torch.sparse_bsr, torch.sparse_bsc):
            return piece.to_sparse(layout=array.layout)
        height, width = array.values().shape[1:3]
        return piece.to_sparse(layout=array.layout, blocksize=(math.gcd(height, len(rows)), width))
    sizes = sizes_of(array)
    return with_sizes(array[start:stop], sizes and sizes.of_rows(start, stop))


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every field of a batch with its dotted name. A list of strings or numbers is one field."""
    parts = children(node)
    if parts is None or is_plain_list(node):
        yield path, node
        return
    for key, part in parts.items():
        yield from leaves(part, f"{path}.{key}" if path else str(key))


def is_plain_list(node: Any) -> bool:
    """Returns whether a value is a list or tuple of strings or numbers. Some of them, but not all, may be None."""
    if type(node) not in (list, tuple) or not all(item is None or isinstance(item, _PLAIN) for item in node):
        return False
    return not node or any(item is not None for item in node)


def ragged_pairs(parts: dict[Any, Any]) -> dict[str, str]:
    """Returns the key of each ragged column's values, by the key of its offsets."""
    pairs = {}
    for key, part in parts.items():
        if isinstance(key, str) and (key == "offsets" or key.endswith("__offsets")) and isinstance(part, ARRAYS):
            values = key.removesuffix("offsets") + "values"
            if values in parts and part.ndim == 1:
                pairs[key] = values
    return pairs


def _row_counts(node: Any, nested: bool) -> list[int] | None:
    """Returns the row counts that `node` could have, likeliest first, or None if it fits any count."""
    if isinstance(node, ARRAYS):
        if is_not_by_row(node):
            return []
        return [first_axis(node)] if node.ndim else None
    if isinstance(node, ROW_LISTS):
        return [len(node)]
    parts = children(node)
    if parts is None:
        return None if node is None or isinstance(node, _PLAIN) else []
    if is_plain_list(node):
        return [len(node)]
    pairs = ragged_pairs(parts)
    agreed = None
    for key, part in parts.items():
        if key in pairs.values():
            continue
        counts = [len(part) - 1] if key in pairs else _row_counts(part, nested=True)
        if counts is not None:
            agreed = counts if agreed is None else [count for count in agreed if count in counts]
    # An inner list may instead hold one item a row, such as each image's boxes.
    if nested and type(node) in (list, tuple) and agreed is not None:
        return [*agreed, len(node)]
    return agreed


def could_be_fields(items: Sequence[Any], rows: int) -> bool:
    counts = _row_counts(list(items), nested=False)
    return counts is not None and rows in counts


def count_rows(batch: Any, expected: int | None = None) -> int:
    """Returns a batch's number of rows. Where it could be read in two ways, `expected` decides."""
    if (rows := rows_if_clear(batch, expected)) is None:
        for name, leaf in leaves(batch):
            refuse_if_not_by_row(leaf, name)
        found = ", ".join(
            f"{name or 'the batch'}: {shape_of(leaf) if isinstance(leaf, ARRAYS) else type(leaf).__name__}"
            for name, leaf in list(leaves(batch))[:12]
        )
        raise DataError(f"Cannot tell this batch's rows: its fields do not share a first axis ({found}). {_FIX}")
    return rows


def refuse_if_not_by_row(leaf: Any, name: str) -> None:
    if is_not_by_row(leaf):
        raise DataError(
            f"The first axis of {f'field {name!r}' if name else 'the batch'}, {shape_of(leaf)}, only happens to be as "
            f"long as the batch: it stays so with other numbers of rows. Put the rows first. Or: {_FIX}"
        )


def rows_if_clear(batch: Any, expected: int | None = None) -> int | None:
    """Returns what `count_rows` does, or None where that would refuse the batch."""
    counts = _row_counts(batch, nested=False)
    if not counts:
        return None
    return expected if expected in counts else counts[0]


def slice_rows(batch: Any, start: int, stop: int, total: int) -> Any:
    """Returns rows `start` to `stop` of a batch of `total` rows, as views. Scalars and None pass through."""
    if isinstance(batch, ARRAYS):
        return _sliced(batch, start, stop) if batch.ndim else batch
    if isinstance(batch, ROW_LISTS):
        return type(batch)(batch[start:stop])
    parts = children(batch)
    if parts is None:
        return batch
    has_an_item_a_row = type(batch) in (list, tuple) and len(batch) == total
    if has_an_item_a_row and (is_plain_list(batch) or not could_be_fields(batch, total)):
        return batch[start:stop]
    ragged = {}
    for offsets_key, values_key in ragged_pairs(parts).items():
        offsets = parts[offsets_key][start : stop + 1]
        ragged[values_key] = parts[values_key][int(offsets[0]) : int(offsets[-1])]
        ragged[offsets_key] = offsets - offsets[0]
    sliced = {
        key: ragged[key] if key in ragged else slice_rows(part, start, stop, total) for key, part in parts.items()
    }
    piece = rebuild(batch, sliced)
    # A fast tokenizer's BatchEncoding keeps one Encoding a row beside its tensors.
    if getattr(piece, "_encodings", None) is not None:
        piece._encodings = piece._encodings[start:stop]
    return piece


def even_bounds(total: int, pieces: int) -> list[int]:
    """Returns the bounds of contiguous pieces of `total` whose sizes differ by at most one, the larger first."""
    size, extra = divmod(total, pieces)
    return [piece * size + min(piece, extra) for piece in range(pieces + 1)]


def split_at(batch: Any, bounds: Sequence[int]) -> list[Any]:
    return [slice_rows(batch, start, stop, bounds[-1]) for start, stop in pairwise(bounds)]


def split_batch(batch: Any, n_microbatches: int) -> list[Any]:
    """Splits a batch into contiguous pieces of near-equal size, and returns a list of them.

    `name__values` with `name__offsets` (or `values` with `offsets`) is a ragged column, whose offsets start at 0 in
    every piece. None and scalars go to every piece. A Loader knows which lists of its batches hold one item a row. In
    any other batch, a list holds fields if its items share the batch's first axis.

    Args:
        batch: Tensors, arrays or lists of strings, in any nesting of tuples, named tuples, lists, mappings and
            dataclasses. The pieces keep those types.
        n_microbatches: The number of pieces. A batch with fewer rows gives one piece for each row.
    """
    check_count("n_microbatches", n_microbatches)
    rows = count_rows(batch)
    return split_at(batch, even_bounds(rows, max(1, min(n_microbatches, rows))))


def row_of(batch: Batch, row: int) -> Sample:
    """Returns one row of a batch as a sample. Of a ragged column, a sample has the values alone."""
    if isinstance(batch, ARRAYS):
        if isinstance(batch, torch.Tensor) and batch.layout in _COMPRESSED:
            return batch.to_sparse_coo()[row]
        return batch[row] if batch.ndim else batch
    if is_plain_list(batch) or isinstance(batch, ROW_LISTS):
        return batch[row]
    parts = children(batch)
    if parts is None:
        return batch
    if not (pairs := ragged_pairs(parts)):
        return rebuild(batch, {key: row_of(part, row) for key, part in parts.items()})
    ragged = {values: parts[values][parts[key][row] : parts[key][row + 1]] for key, values in pairs.items()}
    return {key: ragged[key] if key in ragged else row_of(parts[key], row) for key in parts if key not in pairs}
