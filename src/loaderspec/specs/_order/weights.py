"""Drawing rows by weight.

An epoch first decides how often each row comes, which is its expected number rounded up or down. Those copies, in
stored order, are then shuffled as any dataset's rows are. So a block is still decoded once an epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from loaderspec.specs._order.base import GOLDEN_STEP, Order, OrderName, OrderRequest, Share
from loaderspec.specs._order.blocks import Blocks
from loaderspec.specs._order.hashing import uniform
from loaderspec.specs._order.permutation import sorted_permutation
from loaderspec.specs._order.plan import Draws, Plan, RowWeights
from loaderspec.specs._order.rows import Rows, group_by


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

    def __init__(self, counts: np.ndarray, blocks: Blocks | None, request: OrderRequest) -> None:
        self.ends = np.cumsum(counts)
        self.order = Plan(int(self.ends[-1]), blocks=blocks and self._blocks_of_copies(blocks)).order(request)

    def _blocks_of_copies(self, blocks: Blocks) -> Blocks:
        """A block whose rows are drawn many times over is cut up, or its copies would not fit in the window."""
        bounds, most = np.unique(np.append(0, self.ends[blocks.bounds[1:] - 1])), 2 * np.diff(blocks.bounds).max()
        cuts = [np.arange(start, stop, most) for start, stop in pairwise(bounds) if stop - start > most]
        return blocks._replace(bounds=np.unique(np.concatenate([bounds, *cuts])))

    def rows_of(self, copies: np.ndarray) -> np.ndarray:
        # Sought among the ends that they span, which for a block's copies stay in the processor's cache.
        low, high = self.ends.searchsorted([copies.min(), copies.max()], "right")
        return low + self.ends[low:high].searchsorted(copies, "right")


class _WeightedOrder(Order):
    """Lays the rows along a line, each as long as its weight, and draws those under evenly spaced marks."""

    def __init__(self, plan: Plan, rows: RowWeights, request: OrderRequest) -> None:
        super().__init__(plan.epoch_size, request)
        weights, self.blocks = rows.balanced(), plan.blocks
        # Shuffled, so that no pattern in the file beats against the marks; by class, so that each gets its exact share.
        line = sorted_permutation(plan.size, self.key("line"))
        self.line = line[(weights if rows.classes is None else rows.classes)[line].argsort(kind="stable")]
        ends = np.cumsum(weights[self.line])
        self.ends = ends / ends[-1] * self.size
        self._copies = lru_cache(maxsize=2)(self._draw)
        self.has_lanes = request.shuffle and self.blocks is not None and self.blocks.keeps_lanes

    @property
    def name(self) -> OrderName:
        blocks = f" in a window of {self.blocks.window}" if self.blocks and self.request.shuffle else ""
        return OrderName(f"{super().name} by weight{blocks}, {self.size} rows an epoch")

    def _draw(self, epoch: int) -> _Copies:
        # So a row that is drawn in few epochs comes at even intervals.
        offset = (uniform(self.key("marks"), 0)[0] + epoch * GOLDEN_STEP) % 1
        marks_passed = np.minimum((self.ends + offset).astype(np.int64), self.size)
        counts = np.empty(len(self.line), np.int64)
        counts[self.line] = np.diff(marks_passed, prepend=0)
        return _Copies(counts, self.blocks, self.request)

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        copies = self._copies(epoch)
        return copies.rows_of(copies.order.rows_at(epoch, positions))

    def lanes_at(self, draws: np.ndarray) -> np.ndarray:
        lanes = np.empty(len(draws))
        for epoch, slots in group_by(draws // self.size):
            lanes[slots] = self._copies(epoch).order.lanes_at(draws[slots])
        return lanes

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        copies = self._copies(epoch)
        return [rows.renumbered(copies.rows_of) for rows in copies.order.select(epoch, shares)]
