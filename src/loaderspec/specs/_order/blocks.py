"""An order for storage that decodes in large blocks, such as row groups and compressed chunks.

The rows, rotated by a random amount, are cut into equal lanes. Each lane visits its blocks in shuffled order and
shuffles within each; every batch draws evenly from all lanes, arranged lane by lane. So only one block a lane is in
use at a time, a rank's slice touches only its own lanes, and each batch samples the whole length of a sorted file.
The price: rows of one block arrive within a stretch of the epoch rather than all over it.
"""

import weakref
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loaderspec.specs._batch import even_bounds, offsets_of
from loaderspec.specs._order.base import Order, OrderName, OrderRequest, Share
from loaderspec.specs._order.permutation import permuted_range, sorted_permutation
from loaderspec.specs._order.rows import Piece, PieceRows, Rows, Stretch, group_by, part_of

# A lane with this many whole blocks is staggered.
_STAGGERED_FROM = 6
# In the last eighth of a piece, the next one of its lane is announced.
_ANNOUNCED_WITHIN = 8

_Span = tuple[int, int]


class Blocks(NamedTuple):
    """Rows that decode together: block i is rows `bounds[i]` to `bounds[i + 1]`. `window` of them fit in memory.

    Attributes:
        keeps_lanes: Mixtures and the like give each rank its own lanes too. Release 0.1's orders do not.
        is_spread: For `SpreadOrder`, in place of `BlockOrder`.
    """

    bounds: np.ndarray
    window: int
    keeps_lanes: bool = False
    is_spread: bool = False

    @property
    def number(self) -> int:
        return len(self.bounds) - 1

    def among(self, rows: np.ndarray) -> "Blocks":
        """The blocks of a dataset that consists of `rows`, which ascend."""
        return self._replace(bounds=np.unique(rows.searchsorted(self.bounds)))

    def within(self, kept: Sequence[range]) -> "Blocks":
        """The same for ranges of rows."""
        return self._replace(bounds=np.unique(sum(np.clip(self.bounds - part.start, 0, len(part)) for part in kept)))


class _Layout(NamedTuple):
    """An epoch's pieces, lane after lane, in the order that they are visited. A `place` counts along all of them."""

    first_rows: np.ndarray
    sizes: np.ndarray
    first_places: np.ndarray


class BlockOrder(Order):
    def __init__(self, blocks: Blocks, request: OrderRequest) -> None:
        super().__init__(int(blocks.bounds[-1]), request)
        self.bounds = np.unique(blocks.bounds)
        self.lanes = min(blocks.window, len(self.bounds) - 1)
        self.lane_bounds = np.array(even_bounds(self.size, self.lanes))
        # The lane of each of `lanes` positions in a row.
        self.turns: np.ndarray = np.arange(self.lanes)
        self.has_lanes = blocks.keeps_lanes
        self._layout = lru_cache(maxsize=2)(self._lay_out)
        self._shuffle = lru_cache(maxsize=2 * self.lanes)(self._shuffled)
        self._pieces: weakref.WeakValueDictionary[tuple[int, int], Piece] = weakref.WeakValueDictionary()

    @property
    def name(self) -> OrderName:
        return OrderName(f"{len(self.bounds) - 1} blocks in {self.lanes} lanes")

    def _lay_out(self, epoch: int) -> _Layout:
        """Rotate the rows to begin at a random block, cut them at blocks and lanes, and route each lane."""
        rotation = int(self.bounds[self.key("rotation", epoch) % (len(self.bounds) - 1)])
        cuts = np.union1d((self.bounds - rotation) % self.size, self.lane_bounds)
        lane_cuts = np.searchsorted(cuts, self.lane_bounds)
        splits_a_block = ~np.isin((self.lane_bounds + rotation) % self.size, self.bounds)
        route: list[_Span] = []
        for lane in range(self.lanes):
            pieces = list(pairwise(cuts[lane_cuts[lane] : lane_cuts[lane + 1] + 1].tolist()))
            route += self._route(epoch, lane, pieces, splits_a_block[lane], splits_a_block[lane + 1])
        starts, stops = np.array(route).T
        sizes = stops - starts
        return _Layout((starts + rotation) % self.size, sizes, np.cumsum(sizes) - sizes)

    def _route(self, epoch: int, lane: int, pieces: list[_Span], shares_first: bool, shares_last: bool) -> list[_Span]:
        """The order in which a lane visits its pieces.

        A piece of a block that it shares with a neighbour stays at its end of the lane, and neighbours run in
        opposite directions, so both need that block at the same time and it is decoded once.
        """
        head = [pieces.pop(0)] if shares_first else []
        tail = [pieces.pop()] if shares_last and pieces else []
        whole = [pieces[at] for at in permuted_range(len(pieces), self.key("blocks", epoch, lane)).tolist()]
        route = head + self._staggered(lane, whole) + tail
        return route if lane % 2 else route[::-1]

    def _staggered(self, lane: int, blocks: list[_Span]) -> list[_Span]:
        """Leave a part of the first block for last, a different part in each lane.

        Lanes that all changed blocks in the same step would stall it, and hold two windows at once.
        """
        if len(blocks) < _STAGGERED_FROM:
            return blocks
        (start, stop), *others = blocks
        middle = start + (stop - start) * lane // self.lanes
        return [(a, b) for a, b in [(start, middle), *others, (middle, stop)] if a < b]

    def _shuffled(self, epoch: int, piece: int) -> np.ndarray:
        first, size, _ = (int(column[piece]) for column in self._layout(epoch))
        return first + sorted_permutation(size, self.key("piece", epoch, first))

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        depths, turns = np.divmod(positions, self.lanes)
        places, first_places = self.lane_bounds[self.turns[turns]] + depths, self._layout(epoch).first_places
        pieces, rows = part_of(first_places, places), np.empty(len(places), np.int64)
        within = places - first_places[pieces]
        for piece, slots in group_by(pieces):
            rows[slots] = self._shuffle(epoch, piece)[within[slots]]
        return rows

    def lanes_at(self, draws: np.ndarray) -> np.ndarray:
        return (self.turns[draws % self.size % self.lanes] + 0.5) / self.lanes

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        keys, batches = self._keys(epoch, self._positions(shares)), self._slices(shares)
        return [self._piece_rows(epoch, share, keys[batch]) for share, batch in zip(shares, batches)]

    def _piece_rows(self, epoch: int, share: Share, keys: np.ndarray) -> PieceRows:
        layout, rows = self._layout(epoch), PieceRows([], [], keys)
        for start, stop, lane_end in self._places(share):
            at = int(part_of(layout.first_places, start))
            while start < stop:
                first_place, size = int(layout.first_places[at]), int(layout.sizes[at])
                piece_end = first_place + size
                end = min(stop, piece_end)
                rows.stretches.append(Stretch(self._piece(epoch, at), start - first_place, end - first_place))
                start, at = end, at + 1
            if _ANNOUNCED_WITHIN * (piece_end - stop) < size and piece_end < lane_end:
                rows.upcoming.append(self._piece(epoch, at))
        return rows

    def _places(self, share: Share) -> Iterator[tuple[int, int, int]]:
        """For each lane that fills some of a share's slots: from which place, to which, and where the lane ends."""
        slot = 0
        for lane, (lane_start, lane_end) in enumerate(pairwise(self.lane_bounds.tolist())):
            # Positions are dealt to the lanes in turn; this lane has had `before` of them, and then has `after`.
            before, after = (-(-(position - lane) // self.lanes) for position in (share.start, share.stop))
            low, high = max(share.first - slot, 0), min(share.last - slot, after - before)
            if low < high:
                yield lane_start + before + low, lane_start + before + high, lane_end
            slot += after - before

    def _piece(self, epoch: int, at: int) -> Piece:
        """The same object for as long as any planned batch holds it."""
        piece = self._pieces.get((epoch, at))
        if piece is None:
            first, size, _ = (int(column[at]) for column in self._layout(epoch))
            key = self.key("piece", epoch, first)
            piece = self._pieces[epoch, at] = Piece(first, lambda: first + sorted_permutation(size, key))
        return piece


class SpreadOrder(BlockOrder):
    """Lanes take their turns as 0, 4, 2, 6, 1, 5, 3, 7, so that any run of positions is spread evenly over them.

    Then a rank's slice keeps to the same lanes at any batch size, and among a mixture's other sources. No lane comes
    back to a block, which might have to be fetched again.
    """

    def __init__(self, blocks: Blocks, request: OrderRequest) -> None:
        super().__init__(blocks, request)
        reversed_bits = [f"{turn:032b}"[::-1] for turn in range(self.lanes)]
        self.turns, sizes = np.argsort(reversed_bits).argsort(), np.empty(self.lanes, np.int64)
        sizes[self.turns] = np.diff(self.lane_bounds)
        self.lane_bounds = offsets_of(sizes)

    @property
    def name(self) -> OrderName:
        return OrderName(f"{len(self.bounds) - 1} blocks in {self.lanes} spread lanes")

    def _staggered(self, lane: int, blocks: list[_Span]) -> list[_Span]:
        return blocks

    select = Order.select
