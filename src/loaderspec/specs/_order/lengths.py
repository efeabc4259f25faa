"""Orders that regroup another's rows by length, so that little of a batch is padding."""

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec.specs._batch import offsets_of
from loaderspec.specs._order.base import Order, OrderName
from loaderspec.specs._order.hashing import draw
from loaderspec.specs._order.permutation import permuted_range
from loaderspec.specs._order.rows import group_by

# Wider windows pad less, but leave a row fewer different neighbours.
_WINDOW_BATCHES = 256
_MOST_WINDOW_ROWS = 1 << 20


class Lengths(NamedTuple):
    """Each row's length, and optionally what sorts rows of equal length."""

    lengths: np.ndarray
    ties: np.ndarray | None = None

    @staticmethod
    def joined(parts: Sequence["Lengths"]) -> "Lengths":
        ties = [np.zeros_like(part.lengths) if part.ties is None else part.ties for part in parts]
        return Lengths(np.concatenate([part.lengths for part in parts]), np.concatenate(ties))

    def take(self, rows: np.ndarray) -> "Lengths":
        return Lengths(self.lengths[rows], None if self.ties is None else self.ties[rows])

    def sort_keys(self) -> np.ndarray:
        return self.lengths if self.ties is None else self.lengths * (int(np.ptp(self.ties)) + 1) + self.ties


@lru_cache(maxsize=1024)
def _interleave(size: int) -> np.ndarray:
    """Spreads a sorted batch so that any contiguous slice has short and long rows alike."""
    return np.argsort(np.arange(size) * 40503 % 65536, kind="stable")


def _of(inner: Order) -> str:
    """Returns the words that name `inner` in another order's name. The plain order has none."""
    return "" if type(inner) is Order else f" of {inner.name}"


class BucketOrder(Order):
    """Sorts within a window of the shuffled order, cuts it into batches, and shuffles those."""

    def __init__(self, inner: Order, rows: Lengths) -> None:
        super().__init__(inner.size, inner.request)
        self.inner, self.sort_keys = inner, rows.sort_keys()
        self.window_rows = self.batch_size * max(1, min(_WINDOW_BATCHES, _MOST_WINDOW_ROWS // self.batch_size))
        self._window = lru_cache(maxsize=2)(self._arrange)

    @property
    def name(self) -> OrderName:
        return OrderName(f"bucketed{_of(self.inner)}", f"a batch size of {self.batch_size}")

    @property
    def unsorted(self) -> Order:
        return self.inner

    def drawn_by(self, epoch: int, position: int) -> int:
        return super().drawn_by(epoch, min(self.size, position + -position % self.window_rows))

    def _arrange(self, epoch: int, window: int) -> np.ndarray:
        start, size = window * self.window_rows, self.batch_size
        rows = self.inner.rows_at(epoch, np.arange(start, min(start + self.window_rows, self.size)))
        # The short last batch is left unsorted, so that drop_last does not always lose the longest rows.
        whole = rows[: len(rows) // size * size]
        batches = whole[self.sort_keys[whole].argsort(kind="stable")].reshape(-1, size)
        visits = permuted_range(len(batches), self.key("batches", epoch, window))
        whole[:] = batches[visits][:, _interleave(size)].ravel()
        return rows

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        windows, places = np.divmod(positions, self.window_rows)
        rows = np.empty(len(positions), np.int64)
        for window, slots in group_by(windows):
            rows[slots] = self._window(epoch, window)[places[slots]]
        return rows


class BudgetOrder(Order):
    """Batches of at most `max_tokens`, counting padding. Ties and the batches' order are reshuffled each epoch.

    The sorted lengths are cut once, so every epoch has the same steps.
    """

    def __init__(self, inner: Order, rows: Lengths, max_tokens: int) -> None:
        super().__init__(inner.size, inner.request)
        if rows.lengths.max(initial=0) > max_tokens:
            raise DataError(
                f"Row {rows.lengths.argmax()} has {rows.lengths.max()} tokens, more than max_tokens={max_tokens}. "
                "Raise that, or lower max_seq_len."
            )
        self.inner, self.lengths, self.sort_keys, self.max_tokens = inner, rows.lengths, rows.sort_keys(), max_tokens
        self.cuts, self.window_rows = self._cut_epoch(0), self.size
        self._epoch = lru_cache(maxsize=1)(self._arrange)

    @property
    def name(self) -> OrderName:
        limits = f"{self.max_tokens} tokens and {self.batch_size} rows a batch"
        return OrderName(f"{super().name} by tokens{_of(self.inner)}", limits)

    @property
    def steps(self) -> int:
        return len(self.cuts) - 1

    @property
    def unsorted(self) -> Order:
        return self.inner

    def drawn_by(self, epoch: int, position: int) -> int:
        return (epoch + bool(position)) * self.size

    def _drawn(self, epoch: int) -> np.ndarray:
        return np.arange(self.size)

    def _cuts_for(self, rows: np.ndarray, stage_bounds: list[int]) -> np.ndarray:
        return self.cuts

    def _cut_epoch(self, epoch: int) -> np.ndarray:
        lengths = self.lengths[self._drawn(epoch)]
        return self._cut(np.sort(lengths) if self.request.shuffle else lengths)

    def _cut(self, lengths: np.ndarray) -> np.ndarray:
        """Returns where batches begin, if each takes as many of the next rows as fit."""
        cuts = [0]
        while cuts[-1] < len(lengths):
            most = min(self.batch_size, self.max_tokens // max(1, int(lengths[cuts[-1]])))
            widths = np.maximum.accumulate(lengths[cuts[-1] : cuts[-1] + most])
            cuts.append(cuts[-1] + int(np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= self.max_tokens)))
        return np.array(cuts)

    def _arrange(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns an epoch's rows, and the position of each step."""
        rows = self._drawn(epoch)
        if not self.request.shuffle:
            return rows, self._cuts_for(rows, [0, self.size])[: self.steps + 1]
        # Neither the sorting nor the shuffle may move a row out of its stage.
        stages = np.searchsorted(self.inner.stage_starts, epoch * self.size + np.arange(self.size), "right")
        keys = draw(self.key("ties", epoch), np.arange(self.size)), self.sort_keys[rows]
        rows = rows[np.lexsort((*keys, stages) if stages[0] < stages[-1] else keys)]
        cuts = self._cuts_for(rows, [0, *(1 + np.flatnonzero(np.diff(stages))).tolist(), self.size])
        visits = permuted_range(len(cuts) - 1, self.key("batches", epoch))[: self.steps]
        visits = visits[stages[cuts[visits]].argsort(kind="stable")]
        sizes = np.diff(cuts)[visits]
        places = [start + _interleave(size) for start, size in zip(cuts[visits].tolist(), sizes.tolist())]
        return rows[np.concatenate(places)], offsets_of(sizes)

    def start_of(self, epoch: int, step: int, start: int = 0) -> int:
        return int(self._epoch(epoch)[1][min(self.steps, self.step_at(epoch, start) + step)]) if step else start

    def step_at(self, epoch: int, position: int, start: int = 0) -> int:
        return 0 if position == start else int(np.diff(self._epoch(epoch)[1].searchsorted([start, position]))[0])

    def steps_left(self, epoch: int, start: int) -> int:
        return max(0, self.steps - self.step_at(epoch, start))

    def stop_of(self, epoch: int, start: int) -> int | None:
        starts = self._epoch(epoch)[1]
        return int(starts[starts.searchsorted(start, "right")]) if start < starts[-1] else None

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._epoch(epoch)[0][positions]


class DrawnBudgetOrder(BudgetOrder):
    """A token budget over epochs that draw different rows.

    Trainers need every epoch to have the same steps. So all have as many as the most demanding stage needs, plus room
    for chance, and halve their largest batches to reach that number. One that needs still more leaves batches out.
    """

    def __init__(self, inner: Order, rows: Lengths, max_tokens: int) -> None:
        super().__init__(inner, rows, max_tokens)
        starts = inner.stage_starts
        epochs = {epoch for start in starts for epoch in (start // self.size, -(-start // self.size))}
        # Each stage that starts within an epoch may leave a batch short.
        self._splits = sum(start % self.size > 0 for start in starts) if self.request.shuffle else 0
        needed = max(len(self._cut_epoch(epoch)) - 1 for epoch in epochs) + self._splits
        self._steps = min(self.size, needed + math.isqrt(needed))

    @property
    def name(self) -> OrderName:
        kind, detail = super().name
        return OrderName(kind, f"{detail}, in {self.steps} steps{', stage by stage' if self._splits else ''}")

    @property
    def steps(self) -> int:
        return self._steps

    def _drawn(self, epoch: int) -> np.ndarray:
        return self.inner.rows_at(epoch, np.arange(self.size))

    def _cuts_for(self, rows: np.ndarray, stage_bounds: list[int]) -> np.ndarray:
        cuts = (first + self._cut(self.lengths[rows[first:last]]) for first, last in pairwise(stage_bounds))
        largest_first = [(start - stop, start, stop) for each in cuts for start, stop in pairwise(each.tolist())]
        if len(largest_first) > self.steps:
            warn(
                f"Under max_tokens this epoch's draws need {len(largest_first)} steps, but every epoch has "
                f"{self.steps}, so the other batches are left out. Use bucketing without max_tokens to keep them."
            )
        heapq.heapify(largest_first)
        while len(largest_first) < self.steps:
            _, start, stop = heapq.heappop(largest_first)
            middle = (start + stop) // 2
            heapq.heappush(largest_first, (start - middle, start, middle))
            heapq.heappush(largest_first, (middle - stop, middle, stop))
        return np.array([0, *sorted(stop for _, _, stop in largest_first)])
