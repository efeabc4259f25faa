"""Running a `collate_fn`, and finding out where it has put the rows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from loaderspec._errors import DataError, FunctionError, shortage
from loaderspec.specs._batch import (
    ARRAYS,
    Batch,
    PaddedFields,
    RowListFinder,
    Sample,
    copied,
    first_axis,
    leaves,
    note_sizes,
    rows_if_clear,
    stack,
)
from loaderspec.specs._contract.dataset import Collate

# What a collate_fn would be given for other slots of the same batch.
Pick = Callable[[Sequence[int]], Any]


class Collator:
    """Runs a `collate_fn`, or torch's default for None, and marks each list that holds one item a row.

    Fields that the function pads just as `padding` says get their rows' sizes, so that microbatches can be trimmed.
    """

    def __init__(self, collate_fn: Collate | None, padding: PaddedFields | None = None) -> None:
        self._padding = padding or PaddedFields()
        self._collate_fn = None if collate_fn is default_collate else collate_fn
        self._finder = RowListFinder("The collate_fn")
        self._drops_rows: bool | None = None
        self._has_run = False

    def __call__(self, samples: list[Sample], rows: int, pick: Pick | None = None) -> Batch:
        """Collates `samples`. If they are a batch that `__getitems__` made, `pick` makes one of other slots."""
        if (collate := self._collate_fn) is None:
            return stack(samples)
        # A collate_fn may use up its samples, and nearly all questions are asked of the first batch.
        spare, self._has_run = samples if self._has_run else copied(samples), True
        chosen = pick or (lambda slots: [spare[slot] for slot in slots])
        try:
            batch = collate(samples)
        except Exception as error:
            if isinstance(error, DataError) or shortage(error):
                raise
            # Beneath an operation it runs within a read, whose errors are otherwise laid to the data.
            raise FunctionError(f"The collate_fn raised {type(error).__name__}: {error}") from error
        note_sizes(batch, samples, self._padding)

        def rerun(slots: Sequence[int]) -> Batch:
            return collate(copied(chosen(slots)))

        batch = self._finder.marked(batch, rows, rerun, partial(_could_be_kept_rows, spare))
        fields = len(list(leaves(spare[0]))) if isinstance(spare, list) and spare else 0
        return self._finder.with_axes_checked(batch, rows, rerun, None, fields)

    def has_reshaped(self, samples: list[Sample], batch: Batch, rows: int) -> bool:
        """Whether the batch's first axis counts something other than the rows that were kept, such as tokens."""
        found = None if self._collate_fn is None else rows_if_clear(batch, rows)
        if found is None or found == rows:
            return False
        if found < rows and self._drops_rows is None:
            self._drops_rows = sum(map(self._keeps, samples)) == found
        return found > rows or not self._drops_rows

    def _keeps(self, sample: Sample) -> bool:
        # A function that drops rows often fails when it is left with none.
        with suppress(Exception):
            return rows_if_clear(self([copied(sample)], 1), 1) == 1
        return False


def _could_be_kept_rows(samples: list[Sample], items: Sequence[Any]) -> bool:
    """Whether a list that is shorter than the batch may hold the rows that were not dropped."""
    return any(sample is None for sample in samples) or bool(_first_axes(items[0]) & _first_axes(samples))


def _first_axes(node: Any) -> set[tuple[int, int]]:
    arrays = (leaf for _, leaf in leaves(node) if isinstance(leaf, ARRAYS))
    return {(array.ndim, first_axis(array)) for array in arrays if array.ndim}
