"""Keeping each row's own size with the tensor that it was padded into.

The sizes are an attribute of the tensor, so a batch's type, keys and values stay as they are. A tensor that is computed
from it has none, and is therefore never trimmed by sizes that may have become untrue.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

_ATTRIBUTE = "_loaderspec_row_sizes"


class RowSizes(NamedTuple):
    """Where a tensor's rows end. The default says that the tensor has no padding.

    Attributes:
        by_axis: For the second axis, the third and so on, a list of every row's size. Later axes are not padded.
        pad: The value in the padding, which shows whether it has since been edited. None if it may hold anything.
        left: Whether the padding comes before the values.
        has_rows_first: False if the first axis only happens to be as long as the batch.
    """

    by_axis: tuple[list[int], ...] = ()
    pad: float | None = None
    left: bool = False
    has_rows_first: bool = True

    def of_rows(self, start: int, stop: int) -> "RowSizes":
        return RowSizes(tuple(sizes[start:stop] for sizes in self.by_axis), self.pad, self.left, self.has_rows_first)

    def count_real_cells(self, shape: Sequence[int]) -> int:
        rows = sum(map(math.prod, zip(*self.by_axis))) if self.by_axis else shape[0]
        return rows * math.prod(shape[1 + len(self.by_axis) :])


def with_sizes(tensor: torch.Tensor, sizes: RowSizes | None) -> torch.Tensor:
    """Returns the same tensor, which from now on knows these sizes."""
    if sizes is not None:
        # They are kept as a plain tuple, so that a batch which a user saves loads without this package.
        setattr(tensor, _ATTRIBUTE, tuple(sizes))
    return tensor


def sizes_of(leaf: Any) -> RowSizes | None:
    """Returns a tensor's row sizes, or None if it has none or has since been reshaped in place."""
    if not isinstance(leaf, torch.Tensor) or (noted := getattr(leaf, _ATTRIBUTE, None)) is None:
        return None
    sizes = RowSizes(*noted)
    fits = len(sizes.by_axis) < leaf.ndim and all(len(each) == leaf.shape[0] for each in sizes.by_axis)
    return sizes if fits else None


class _NotByRow(np.ndarray):
    """An array whose first axis does not count rows. Its class says so, since a NumPy array takes no attribute."""


def as_not_by_row(array: Any) -> Any:
    """Notes that an array's first axis is as long as the batch, but would not be for another number of rows."""
    return with_sizes(array, RowSizes(has_rows_first=False)) if torch.is_tensor(array) else array.view(_NotByRow)


def is_not_by_row(leaf: Any) -> bool:
    return isinstance(leaf, _NotByRow) or ((sizes := sizes_of(leaf)) is not None and not sizes.has_rows_first)


def is_pad(cells: torch.Tensor, pad: float) -> torch.Tensor:
    return cells.isnan() if math.isnan(pad) else cells == pad


def keep_sizes(before: torch.Tensor, after: Any) -> None:
    """Passes sizes on to what a user's function made of a tensor, if that has the pad value in the very same cells."""
    sizes = sizes_of(before)
    if sizes is None or not is_dense(after) or after.shape != before.shape or sizes_of(after) is not None:
        return
    if not sizes.has_rows_first and after.stride() != before.stride():
        # The function has moved the axes.
        return
    if sizes.pad is None or torch.equal(is_pad(before, sizes.pad).to(after.device), is_pad(after, sizes.pad)):
        with_sizes(after, sizes)


def is_dense(leaf: Any) -> TypeGuard[torch.Tensor]:
    """Returns whether a value is an ordinary tensor, and neither sparse nor nested."""
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def reduce_with_sizes(value: Any) -> Any:
    """Pickles a tensor with its row sizes, which torch's pickler between processes would leave behind."""
    sizes = sizes_of(value)
    return NotImplemented if sizes is None else (with_sizes, (value.detach(), sizes))
