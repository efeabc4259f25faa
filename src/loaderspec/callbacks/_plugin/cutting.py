"""Counting a batch's rows, and cutting it into microbatches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import (
    ARRAYS,
    Batch,
    PaddedFields,
    count_rows,
    even_bounds,
    leaves,
    map_leaves,
    marked,
    row_lists_of,
    split_at,
    split_batch,
    unmarked,
    unmarked_unless_misread,
)
from loaderspec.specs._contract import Counter, Step

_NO_ROWS = (
    "The collate_fn left none of a rank's rows, but every rank must run the model in every step. For a row that "
    "cannot be read, raise an error in __getitem__ and set max_bad_rows, which puts another in its place."
)


class _ReshapedError(DataError):
    """A collate_fn has made the first axis count something other than rows."""


@dataclass
class Cutter:
    """Cuts the batch of one step. It takes batches whose per-row lists are marked, and gives unmarked pieces."""

    spec: DataloaderSpec
    padding: PaddedFields
    row_counter: Counter | None
    step: Step
    is_weighed_by_rows: bool
    # In a replay, the run's own number of ranks. No piece spans two of their shares, so each draws as it did.
    replayed_ranks: int | None = None

    def rows_in(self, batch: Batch, expected: int) -> int:
        if self.row_counter is not None:
            return int(self.row_counter(unmarked(batch)))
        rows = count_rows(batch, expected)
        if self.step.is_reshaped and rows != expected:
            raise _ReshapedError(
                f"The collate_fn made a batch whose first axis has {rows} entries out of {expected} rows, so it cannot "
                "be cut or weighed by rows. Give the dataset a count_rows(batch) method and, unless that counts the "
                "first axis, give the spec a split_fn."
            )
        return rows

    def cut(self, batch: Batch, expected: int, size: int) -> tuple[list[Batch], list[int]]:
        """Returns pieces of at most `size` rows, and the rows in each. `expected` rows went into the batch."""
        if batch is None:
            raise DataError(_NO_ROWS)
        try:
            rows = self.rows_in(batch, expected)
        except DataError as error:
            # Whether the loss averages over the rows or over that axis matters only beside other pieces.
            has_other_pieces = expected < self.step.stop - self.step.start
            if expected > size or (isinstance(error, _ReshapedError) and self.is_weighed_by_rows and has_other_pieces):
                raise
            return [unmarked(batch)], [expected]
        split_fn = self._split_fn
        padding = split_fn if isinstance(split_fn, PaddedFields) else None
        if not self.cuts_first_axis:
            return self._cut_by_split_fn(batch, rows, expected, size)
        if self.row_counter is not None and rows > size:
            _check_first_axes(batch, rows)
        bounds = self._bounds(rows, size)
        batch = padding.with_stated_sizes(batch) if padding else batch
        pieces = list(map(unmarked, split_at(batch, bounds) if len(bounds) > 2 else [batch]))
        counts = [stop - start for start, stop in pairwise(bounds)]
        return list(map(padding.trim_padding, pieces)) if padding else pieces, counts

    def _bounds(self, rows: int, size: int) -> list[int]:
        shares = even_bounds(self.step.stop - self.step.start, self.replayed_ranks) if self.replayed_ranks else ()
        within = sorted({0, *(slot - self.step.first for slot in shares if 0 < slot - self.step.first < rows)})
        return [*(at for start, stop in pairwise([*within, max(rows, 1)]) for at in range(start, stop, size)), rows]

    def _cut_by_split_fn(self, batch: Batch, rows: int, expected: int, size: int) -> tuple[list[Batch], list[int]]:
        if not rows:
            raise DataError(_NO_ROWS)
        lists = row_lists_of(batch)
        pieces = list(self._split_fn(unmarked_unless_misread(batch), -(-rows // size)))
        counts = [self.rows_in(marked(piece, lists, any_length=True), expected) for piece in pieces]
        if sum(counts) != rows:
            raise DataError(
                f"split_fn turned {rows} rows into pieces of {counts}, which would lose or repeat rows. "
                "Make it keep every row exactly once."
            )
        return [unmarked(piece) for piece, count in zip(pieces, counts) if count], [count for count in counts if count]

    @property
    def cuts_first_axis(self) -> bool:
        """Whether batches are cut along their first axis, and not by a `split_fn` of the user's."""
        return self._split_fn is split_batch or isinstance(self._split_fn, PaddedFields)

    @property
    def _split_fn(self) -> Callable[[Batch, int], Sequence[Batch]]:
        """The spec's `split_fn`. Under torch's wrappers, the dataset within trims the padding that it has added."""
        spec = self.spec
        is_left_to_it = isinstance(spec.dataset, (Subset, ConcatDataset)) and spec.collate_fn is None
        return self.padding if self.padding.groups and is_left_to_it and spec.split_fn is split_batch else spec.split_fn


def _check_first_axes(batch: Batch, rows: int) -> None:
    """Refuses a batch whose `rows`, as the dataset counts them, are not along the axis that is cut."""
    arrays = map_leaves(lambda leaf: leaf if isinstance(leaf, ARRAYS) else None, batch)
    if any(isinstance(leaf, ARRAYS) and leaf.ndim for _, leaf in leaves(arrays)) and count_rows(arrays, rows) != rows:
        raise DataError(
            f"The dataset's count_rows gives {rows}, but that is not the length of the batch's first axis, along which "
            "it would be cut. Give the spec a split_fn."
        )
