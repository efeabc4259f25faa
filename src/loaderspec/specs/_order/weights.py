"""Drawing rows by weight.

An epoch first decides how often each row comes, which is its expected number rounded up or down. Those copies, in
stored order, are then shuffled as any dataset's rows are. So a block is still decoded once an epoch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from loaderspec.specs._batch import even_bounds
from loaderspec.specs._order.base import GOLDEN_STEP, Order, OrderName, OrderRequest, Share
from loaderspec.specs._order.blocks import Blocks
from loaderspec.specs._order.hashing import uniform
from loaderspec.specs._order.permutation import in_chunks, lined_up
from loaderspec.specs._order.plan import Draws, Plan, RowWeights
from loaderspec.specs._order.rows import Rows


def with_weights(plan: Plan, weights: RowWeights) -> Plan:
    draws = Weighted(weights) if plan.draws is None else plan.draws.weighed(weights)
    return replace(plan, draws=draws, epoch_rows=None if plan.epoch_size == plan.size else plan.epoch_size)


@dataclass(frozen=True)
class Weighted:
    rows: RowWeights

    @property
    def epoch_size(self) -> int:
        return len(self.rows.weights)

    @property
    def has_rows_to_draw(self) -> bool:
        return bool(self.rows.weights.any())

    def order(self, plan: Plan, request: OrderRequest) -> Order:
        return _WeightedOrder(plan, self.rows, request)

    def among(self, rows: np.ndarray) -> Draws:
        return Weighted(self.rows.take(rows))

    taking = among

    def chances(self) -> np.ndarray:
        return self.rows.balanced()

    def weighed(self, weights: RowWeights) -> Draws:
        return Weighted(weights._replace(weights=weights.weights * self.rows.balanced()))

    def stand_in(self, row: int, chance: float, allowed: np.ndarray | None) -> int:
        weights = self.rows.balanced() * (1 if allowed is None else allowed)
        if self.rows.classes is not None:
            weights *= self.rows.classes == self.rows.classes[row]
        ends = np.cumsum(weights)
        return int((ends / ends[-1]).searchsorted(chance, "right"))


class _Copies:
    """An epoch's rows, each as often as it is drawn, and the order in which the copies come."""

    def __init__(self, ends: np.ndarray, blocks: Blocks | None, request: OrderRequest) -> None:
        # For each row, the number of copies of it and of all rows before it.
        self.ends = ends
        self.order = Plan(int(self.ends[-1]), blocks=blocks and self._blocks_of_copies(blocks)).order(request)

    def _blocks_of_copies(self, blocks: Blocks) -> Blocks:
        """Cuts up a block whose rows are drawn many times over, or its copies would not fit in the window."""
        bounds, most = np.unique(np.append(0, self.ends[blocks.bounds[1:] - 1])), 2 * np.diff(blocks.bounds).max()
        cuts = [np.arange(start, stop, most) for start, stop in pairwise(bounds) if stop - start > most]
        return blocks._replace(bounds=np.unique(np.concatenate([bounds, *cuts])))

    def rows_of(self, copies: np.ndarray) -> np.ndarray:
        # With another dtype than theirs, NumPy would convert all the ends.
        copies = copies.astype(self.ends.dtype, copy=False)
        # Only the ends that the copies span are searched, which for one block stay in the processor's cache.
        low, high = self.ends.searchsorted(np.array([copies.min(), copies.max()]), "right")
        return low + self.ends[low:high].searchsorted(copies, "right")


class _WeightedOrder(Order):
    """Lays the rows along a line, each as long as its weight, and draws those under evenly spaced marks."""

    def __init__(self, plan: Plan, rows: RowWeights, request: OrderRequest) -> None:
        super().__init__(plan.epoch_size, request)
        self.rows, self.blocks, self._length = rows, plan.blocks, 0.0
        self._copies = lru_cache(maxsize=2)(self._draw)
        # Each epoch's copies have blocks of their own, but as a rule the same lanes as these.
        evenly = self.blocks and self.blocks._replace(bounds=np.array(even_bounds(self.size, self.blocks.number)))
        self._lanes = evenly.ordered(request) if evenly and request.shuffle else None
        self.seating = self._lanes.seating if self._lanes else None

    @property
    def name(self) -> OrderName:
        blocks = f" in {self._lanes.window_name}" if self._lanes else ""
        return OrderName(f"{super().name} by weight{blocks}, {self.size} rows an epoch")

    @cached_property
    def _line(self) -> np.ndarray:
        """The rows in shuffled order, so that no pattern in the file beats against the marks.

        They are then sorted by class or by weight, so that each class gets its exact share.
        """
        rows, key, size = self.rows, self.key("line"), len(self.rows.weights)
        ranks = _ranks_of(rows.weights) if rows.classes is None else rows.classes
        return rows.share(["line", key, ranks], size, np.uint32, lambda: lined_up(size, key, ranks))

    def _along_the_line(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the line in parts: their rows, and how far along the line each row ends."""
        totals, reached = self.rows.class_totals(), 0.0
        for part in in_chunks(len(self._line)):
            lengths = self.rows.balanced_at(self._line[part], totals)
            lengths[0] += reached
            ends = np.cumsum(lengths)
            reached = ends[-1]
            yield self._line[part], ends

    def _draw(self, epoch: int) -> _Copies:
        # The marks move on by a step each epoch, so a row that is drawn in few epochs comes at even intervals.
        offset = (uniform(self.key("marks"), 0)[0] + epoch * GOLDEN_STEP) % 1
        rows, dtype = self.rows, np.uint32 if self.size < 1 << 32 else np.int64

        def count() -> np.ndarray:
            counts, passed = np.empty_like(self._line, dtype), 0
            self._length = self._length or max(ends[-1] for _, ends in self._along_the_line())
            for some, ends in self._along_the_line():
                marks = np.minimum((ends / self._length * self.size + offset).astype(np.int64), self.size)
                counts[some], passed = np.diff(marks, prepend=passed), marks[-1]
            return np.cumsum(counts, dtype=dtype, out=counts)

        key = ["copies", self.key("line"), offset, self.size, rows.weights, rows.classes]
        return _Copies(rows.share(key, len(rows.weights), dtype, count), self.blocks, self.request)

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        copies = self._copies(epoch)
        return copies.rows_of(copies.order.rows_at(epoch, positions))

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        copies = self._copies(epoch)
        return [rows.renumbered(copies.rows_of) for rows in copies.order.select(epoch, shares)]


def _ranks_of(weights: np.ndarray) -> np.ndarray:
    """Returns whole numbers that sort as the weights do. The bits of a float32 without a sign already do."""
    are_bits = weights.dtype == np.float32 and not np.signbit(weights).any()
    return weights.view(np.uint32) if are_bits else np.unique(weights, return_inverse=True)[1]
