"""Finding where the rows are in a model's outputs and in its batch, by running it on another number of rows."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from loaderspec.specs._batch import ARRAYS, children, is_dense, is_plain_list, ragged_pairs, rebuild

# The keys that lead to a field.
Path = tuple[Any, ...]


class Kind(Enum):
    """What a field is, if it is not an array with a row axis."""

    LIST = "a list with an item for each row"
    SHARED = "the same for any rows"
    VALUES = "a ragged column's values"
    OFFSETS = "a ragged column's offsets"
    MIXED = "made from several rows at once"


# A layout gives each field's kind, or the axis that its rows are on.
Layout = Mapping[Path, int | Kind]


def layout_of(first: Any, second: Any, rows: tuple[int, int], path: Path = ()) -> dict[Path, int | Kind]:
    """Finds each field's rows by comparing one thing made for two numbers of rows. Unsettled fields are left out."""
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)) and (len(first), len(second)) == rows:
        return {path: Kind.LIST}
    if _is_array(first) and _is_array(second) and first.ndim == second.ndim:
        axes = [axis for axis, sizes in enumerate(zip(first.shape, second.shape)) if sizes == rows]
        if len(axes) == 1:
            return {path: axes[0]}
        return {path: Kind.SHARED if are_alike(first, second) else Kind.MIXED}
    ours, theirs = children(first) or {}, children(second) or {}
    layouts = (layout_of(ours[key], theirs[key], rows, (*path, key)) for key in ours.keys() & theirs.keys())
    return {field: kind for layout in layouts for field, kind in layout.items()}


def are_alike(first: Any, second: Any) -> bool:
    """Returns whether two arrays are the same, to the rounding of a kernel that is not deterministic."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if torch.is_tensor(first):
        return torch.allclose(first, second.to(first.device), atol=0, equal_nan=True)
    return np.array_equal(first, second)


def fields_of(node: Any, rows: int, layout: Layout, path: Path = ()) -> Iterator[tuple[Path, int | Kind, Any]]:
    """Yields each field of something with `rows` rows, and its kind. One that the layout lacks goes by its size."""
    kind, parts = layout.get(path), children(node)
    if parts is None or kind is Kind.LIST or is_plain_list(node):
        yield path, _by_size(node, rows) if kind is None else kind, node
        return
    pairs = ragged_pairs(parts)
    ragged = dict.fromkeys(pairs, Kind.OFFSETS) | dict.fromkeys(pairs.values(), Kind.VALUES)
    for key, part in parts.items():
        if key in ragged:
            yield (*path, key), ragged[key], part
        else:
            yield from fields_of(part, rows, layout, (*path, key))


def with_fields(node: Any, fields: Mapping[Path, Any], path: Path = ()) -> Any:
    """Returns containers of the same types as `node`'s, which hold these fields."""
    if path in fields:
        return fields[path]
    return rebuild(node, {key: with_fields(part, fields, (*path, key)) for key, part in (children(node) or {}).items()})


def _by_size(field: Any, rows: int) -> int | Kind:
    if isinstance(field, (list, tuple)):
        return Kind.LIST if len(field) == rows else Kind.SHARED
    return 0 if _is_array(field) and field.ndim and len(field) == rows else Kind.SHARED


def _is_array(field: Any) -> bool:
    return is_dense(field) or (isinstance(field, ARRAYS) and not torch.is_tensor(field))
