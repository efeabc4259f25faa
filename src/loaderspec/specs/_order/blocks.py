"""An order for storage that decodes in large blocks, such as row groups and compressed chunks.

The rows, rotated by a random amount, are cut into equal lanes. Each lane visits its blocks in shuffled order and
shuffles within each; every batch draws evenly from all lanes, arranged lane by lane. So only one block a lane is in
use at a time, a rank's slice touches only its own lanes, and each batch samples the whole length of a sorted file.
The price: rows of one block arrive within a stretch of the epoch rather than all over it.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loaderspec.specs._batch.trees import even_bounds
from loaderspec.specs._order.base import Order, OrderRequest, Rows, Share
from loaderspec.specs._order.permutation import permutation, sorted_permutation

_STAGGERED_FROM = 6


class _Layout(NamedTuple):
    """An epoch's pieces (blocks, cut at lane boundaries), lane after lane, in the order that they are visited."""

    first_rows: np.ndarray
    sizes: np.ndarray
    starts: np.ndarray


class BlockOrder(Order):
    def __init__(self, bounds: np.ndarray, lanes: int, request: OrderRequest) -> None:
        super().__init__(int(bounds[-1]), request)
        self.bounds = np.unique(bounds)
        self.lanes = min(lanes, len(self.bounds) - 1)
        self.lane_bounds = np.array(even_bounds(self.size, self.lanes))
        self._layout = lru_cache(maxsize=2)(self._lay_out)
        self._shuffle = lru_cache(maxsize=2 * self.lanes)(sorted_permutation)

    @property
    def name(self) -> str:
        return f"{len(self.bounds) - 1} blocks in {self.lanes} lanes"

    def _lay_out(self, epoch: int) -> _Layout:
        turn = int(self.bounds[self.key("rotation", epoch) % (len(self.bounds) - 1)])
        cuts = np.union1d((self.bounds - turn) % self.size, self.lane_bounds)
        edges = np.searchsorted(cuts, self.lane_bounds)
        shared = ~np.isin((self.lane_bounds + turn) % self.size, self.bounds)
        visits = []
        for lane in range(self.lanes):
            pieces = list(pairwise(cuts[edges[lane] : edges[lane + 1] + 1].tolist()))
            left = int(shared[lane])
            right = max(left, len(pieces) - int(shared[lane + 1]))
            inner = [pieces[left + at] for at in permutation(right - left, self.key("blocks", epoch, lane)).tolist()]
            if len(inner) >= _STAGGERED_FROM:
                # Lanes that all changed blocks in the same step would stall it, and hold two windows at once.
                start, stop = inner[0]
                middle = start + (stop - start) * lane // self.lanes
                inner = [(start, middle), *inner[1:], (middle, stop)]
            # Neighbouring lanes run in opposite directions, so a block that two share is needed at one time.
            visit = [piece for piece in pieces[:left] + inner + pieces[right:] if piece[0] < piece[1]]
            visits += visit if lane % 2 else visit[::-1]
        starts, stops = np.array(visits).T
        return _Layout((starts + turn) % self.size, stops - starts, np.cumsum(stops - starts) - (stops - starts))

    def _rows_along(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """The rows at `places` along the lanes laid end to end."""
        layout = self._layout(epoch)
        pieces = np.searchsorted(layout.starts, places, side="right") - 1
        rows = np.empty(len(places), np.int64)
        for piece in np.unique(pieces).tolist():
            chosen = pieces == piece
            first, size = int(layout.first_rows[piece]), int(layout.sizes[piece])
            rows[chosen] = (
                first + self._shuffle(size, self.key("piece", epoch, first))[places[chosen] - layout.starts[piece]]
            )
        return rows

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        depth, lane = np.divmod(positions, self.lanes)
        return self._rows_along(epoch, self.lane_bounds[lane] + depth)

    def _stretches(self, share: Share) -> list[tuple[int, int]]:
        """The stretches of the lanes that fill a share's slots."""
        stretches, slot = [], 0
        for lane, base in enumerate(self.lane_bounds[:-1].tolist()):
            begin, end = (-(-(position - lane) // self.lanes) for position in (share.start, share.stop))
            low, high = max(share.first - slot, 0), min(share.last - slot, end - begin)
            if low < high:
                stretches.append((base + begin + low, base + begin + high))
            slot += end - begin
        return stretches

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        places = [np.arange(*stretch) for share in shares for stretch in self._stretches(share)]
        return self.deal(epoch, shares, self._rows_along(epoch, np.concatenate(places)))
