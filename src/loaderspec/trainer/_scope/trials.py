"""Choosing the rows on which a loss is tried: a few small groups, each whole and in two halves."""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._batch import Batch, copied, is_dense, join_batches, leaves, slice_rows, unmarked
from loaderspec.specs._runtime import to_device

_GROUPS = 4
_MOST_ROWS_A_GROUP = 16


class Trial(NamedTuple):
    whole: Batch
    # Each piece comes with its number of rows.
    pieces: list[tuple[Batch, int]]


def group_size(microbatch_size: int) -> int:
    """Returns the rows in a trial: a microbatch's, or more if halves would have one row and the run's never do."""
    return min(_MOST_ROWS_A_GROUP, max(microbatch_size, 4 if microbatch_size > 1 else 2))


def trials_of(data: LoaderData, batch: Batch, size: int) -> list[Trial]:
    """Returns the same trials on every rank, each of which gives its `batch`. None are made of unjoinable rows."""
    parts = data.parts_of(batch)
    if data.cutter.cuts_first_axis:
        offered = _shared(_unlike(_rows_of(data, parts), _quota(size)))
        # Ranks may have padded their rows to different widths, with a value that is not known.
        for rows in [row for theirs in offered for row in theirs], offered[0]:
            with suppress(DataError):
                if trials := _joined_trials(data, _unlike(rows, _GROUPS * size), size):
                    return trials
    return _shared(_cut_trials(data, parts, size) if dist.get_global_rank() == 0 else [])[0]


def _quota(size: int) -> int:
    """Returns how many rows this rank offers for the trials."""
    wanted = _GROUPS * size
    return max(2, -(-wanted // dist.get_world_size())) if dist.get_global_rank() < wanted else 0


def _shared(own: list[Any]) -> list[list[Any]]:
    """Returns every rank's list. One that cannot be pickled arrives empty."""
    if dist.get_world_size() == 1:
        return [own]
    sent = pickle.dumps([])
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        sent = pickle.dumps(copied(to_device(own, torch.device("cpu"))))
    return list(map(pickle.loads, dist.all_gather_object(sent)))


def _rows_of(data: LoaderData, parts: list[tuple[Batch, int]]) -> list[Batch]:
    """Returns each row as a batch of one, or nothing if the parts cannot be cut."""
    try:
        counted = [(part, data.cutter.rows_in(part, expected)) for part, expected in parts]
        return [slice_rows(part, at, at + 1, rows) for part, rows in counted for at in range(rows)]
    except DataError:
        return []


def _unlike(rows: list[Batch], count: int) -> list[Batch]:
    """Picks rows evenly in the order of their labels, ends included: a loss's weights show only in unlike rows."""
    ordered = sorted(rows, key=_label_of)
    return [ordered[at] for at in np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def _label_of(row: Batch) -> float:
    """Guesses a row's label as the sum of its smallest tensor. This only decides which rows are tried."""
    tensors = [leaf for _, leaf in leaves(row) if is_dense(leaf) and leaf.ndim]
    return float(min(reversed(tensors), key=torch.numel).sum().real) if tensors else 0


def _joined_trials(data: LoaderData, rows: list[Batch], size: int) -> list[Trial]:
    trials, count = [], -(-len(rows) // size)
    for group in (rows[first::count] for first in range(count)):
        if len(group) > 1:
            whole, half = join_batches(group, np.arange(len(group)), data.padding), len(group) // 2
            halves = [(0, half), (half, len(group))]
            pieces = [(unmarked(slice_rows(whole, start, stop, len(group))), stop - start) for start, stop in halves]
            trials.append(Trial(unmarked(whole), pieces))
    return trials


def _cut_trials(data: LoaderData, parts: list[tuple[Batch, int]], size: int) -> list[Trial]:
    """Makes trials by cutting alone, for batches that only their `split_fn` understands."""
    trials = []
    with suppress(DataError):
        groups = [group for part, rows in parts[:_GROUPS] for group in zip(*data.cutter.cut(copied(part), rows, size))]
        for whole, rows in groups[:_GROUPS]:
            pieces = list(zip(*data.cutter.cut(data.marked(copied(whole)), rows, -(-rows // 2))))
            trials += [Trial(whole, pieces)] if len(pieces) > 1 else []
    return trials
