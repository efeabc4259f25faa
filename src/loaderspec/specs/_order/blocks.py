"""An order for data that is read in blocks, such as row groups, shards and ranges of a file in a bucket.

The rows, rotated by a random amount, are cut into equal lanes. Each lane visits its blocks in shuffled order and
shuffles within each, and every batch draws evenly from all lanes. So only one block a lane is in use at a time.

Lanes that lie half the data apart make a pair, whose rows alternate in a batch, and neighbouring pairs lie far apart
too. So any slice of a batch comes from distant parts of the data, and yet keeps to its own lanes.
The price: rows of one block arrive within a stretch of the epoch rather than all over it.
"""

import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from loaderspec.specs._batch import even_bounds, offsets_of
from loaderspec.specs._order.base import GOLDEN_STEP, Order, OrderName, OrderRequest, Share
from loaderspec.specs._order.permutation import permuted_range, sorted_permutation
from loaderspec.specs._order.rows import Piece, PieceRows, Rows, Stretch, group_by, part_of
from loaderspec.specs._order.seating import InTurns, spread_turns

# What a block is: any run of rows, a whole file, or rows that are decoded together.
Unit = Literal["run", "shard", "group"]
# Where some rows start and stop.
Span = tuple[int, int]

# A smaller window that was asked for is taken to be one lane for each machine, which pairs would halve.
_PAIRED_FROM = 16
# In the last eighth of a piece, the next one of its lane is announced.
_ANNOUNCED_WITHIN = 8


class Blocks(NamedTuple):
    """Block i is rows `bounds[i]` to `bounds[i + 1]`. `window` of them are read at a time.

    Attributes:
        is_default: The window was not asked for.
        order: The class to use in place of `BlockOrder`, for a run that began in another order.
    """

    bounds: np.ndarray
    window: int
    unit: Unit = "run"
    is_default: bool = False
    order: "type[BlockOrder] | None" = None

    @property
    def number(self) -> int:
        return len(self.bounds) - 1

    def ordered(self, request: OrderRequest) -> "BlockOrder":
        return (self.order or BlockOrder)(self, request)

    def among(self, rows: np.ndarray) -> "Blocks":
        """Returns the blocks of a dataset that consists of `rows`, which ascend."""
        return self._replace(bounds=np.unique(rows.searchsorted(self.bounds)))

    def within(self, kept: Sequence[range]) -> "Blocks":
        """Returns the blocks of a dataset that consists of these ranges of rows."""
        return self._replace(bounds=np.unique(sum(np.clip(self.bounds - part.start, 0, len(part)) for part in kept)))


class _Layout(NamedTuple):
    """An epoch's pieces, lane after lane, in the order that they are visited. A `place` counts along all of them."""

    first_rows: np.ndarray
    sizes: np.ndarray
    first_places: np.ndarray


class BlockOrder(Order):
    """The order that this module describes. `in_turns` says where in a batch each lane's rows sit."""

    may_pair = True

    def __init__(self, blocks: Blocks, request: OrderRequest) -> None:
        super().__init__(int(blocks.bounds[-1]), request)
        self.bounds, self.window, self._unit = np.unique(blocks.bounds), blocks.window, blocks.unit
        self.lanes = min(blocks.window, len(self.bounds) - 1)
        if is_paired := self.may_pair and self.lanes > 1 and (blocks.is_default or blocks.window >= _PAIRED_FROM):
            self.lanes -= self.lanes % 2
        self.turns, seating = self.take_turns(is_paired)
        self.seating = self.in_turns = seating.restarting(self.size)
        # The lanes that come first in each turn have a row more.
        sizes = np.empty(self.lanes, np.int64)
        sizes[self.turns] = np.diff(even_bounds(self.size, self.lanes))
        self.lane_bounds = offsets_of(sizes)
        self._layout = lru_cache(maxsize=2)(self._lay_out)
        self._shuffle = lru_cache(maxsize=2 * self.lanes)(self._shuffled)
        self._pieces: weakref.WeakValueDictionary[tuple[int, int], Piece] = weakref.WeakValueDictionary()

    @property
    def name(self) -> OrderName:
        return OrderName(f"{len(self.bounds) - 1} blocks in {self.lanes} distant lanes")

    @property
    def window_name(self) -> str:
        """The words for this order in the name of a weighted one, whose blocks change with each epoch."""
        return f"a window of {self.window} distant lanes"

    def take_turns(self, is_paired: bool) -> tuple[np.ndarray, InTurns]:
        """Returns the lanes in the order of their turns, and where each turn's rows sit in a batch."""
        half = -(-self.lanes // 2)
        by_place = [list(range(first, self.lanes, half)) for first in np.argsort(np.arange(half) * GOLDEN_STEP % 1)]
        seats = {lane: seat for seat, lane in enumerate(lane for pair in by_place for lane in pair)}
        pairs = [by_place[place] for place in spread_turns(half)]
        turns = [pair[0] for pair in pairs] + [pair[1] for pair in pairs if len(pair) == 2]
        benches = pairs if is_paired else [[lane] for lane in turns]
        places = np.array([seats[bench[0]] + len(bench) / 2 for bench in benches]) / self.lanes
        return np.array(turns), InTurns(places, np.array(list(map(len, benches))))

    def _lay_out(self, epoch: int) -> _Layout:
        """Rotates the rows to begin at a random block, cuts them at blocks and lanes, and routes each lane.

        A piece of a block that a lane shares with a neighbour stays at its end of the lane, and neighbours run in
        opposite directions, so both need that block at the same time and it is decoded once.
        """
        rotation = int(self.bounds[self.key("rotation", epoch) % (len(self.bounds) - 1)])
        cuts = np.union1d((self.bounds - rotation) % self.size, self.lane_bounds)
        lane_cuts = np.searchsorted(cuts, self.lane_bounds)
        splits_a_block = ~np.isin((self.lane_bounds + rotation) % self.size, self.bounds)
        routes: list[Span] = []
        for lane in range(self.lanes):
            pieces = list(pairwise(cuts[lane_cuts[lane] : lane_cuts[lane + 1] + 1].tolist()))
            head = [pieces.pop(0)] if splits_a_block[lane] else []
            tail = [pieces.pop()] if splits_a_block[lane + 1] and pieces else []
            route = head + self.visits(epoch, lane, pieces) + tail
            routes += route if lane % 2 else route[::-1]
        starts, stops = np.array(routes).T
        sizes = stops - starts
        return _Layout((starts + rotation) % self.size, sizes, np.cumsum(sizes) - sizes)

    def visits(self, epoch: int, lane: int, blocks: list[Span]) -> list[Span]:
        """Shuffles a lane's whole blocks. Its partner's are shuffled alike, so the two stay equally far apart."""
        key = self.key("blocks", epoch, lane % -(-self.lanes // 2))
        return [blocks[at] for at in permuted_range(len(blocks), key).tolist()]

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

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        """Rows that are decoded together come as stretches, so that a block can be shuffled once and then sliced."""
        if self._unit != "group":
            return super().select(epoch, shares)
        keys, batches = self._keys(epoch, self._positions(shares)), self._slices(shares)
        return [self._piece_rows(epoch, share, keys[batch]) for share, batch in zip(shares, batches)]

    def _piece_rows(self, epoch: int, share: Share, keys: np.ndarray) -> PieceRows:
        layout, rows = self._layout(epoch), PieceRows([], [], keys)
        for turn, depth, slots in self.in_turns.runs(*share):
            lane = self.turns[turn]
            start, lane_end = int(self.lane_bounds[lane]) + depth, self.lane_bounds[lane + 1]
            at = int(part_of(layout.first_places, start))
            while slots:
                within, size = start - int(layout.first_places[at]), int(layout.sizes[at])
                taken, slots = slots[: size - within], slots[size - within :]
                as_slice = slice(taken.start, taken.stop, taken.step)
                rows.stretches.append(Stretch(self._piece(epoch, at), within, within + len(taken), as_slice))
                start, at, left = start + len(taken), at + 1, size - within - len(taken)
            if _ANNOUNCED_WITHIN * left < size and start + left < lane_end:
                rows.upcoming.append(self._piece(epoch, at))
        return rows

    def _piece(self, epoch: int, at: int) -> Piece:
        """Returns a piece, which stays the same object for as long as any planned batch holds it."""
        piece = self._pieces.get((epoch, at))
        if piece is None:
            first = int(self._layout(epoch).first_rows[at])
            piece = self._pieces[epoch, at] = Piece(first, partial(self._shuffled, epoch, at))
        return piece
