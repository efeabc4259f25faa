"""Blocks that must be decoded whole before any of their rows can be read, such as Parquet's row groups.

In a block order, a piece of a block is shuffled once, when it is decoded, so that a batch is only slices of pieces.
The data is kept with the piece, and so is freed once its last batch has been read. Other reads share small caches.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np

from loaderspec._errors import DataError, NotTheRowsFaultError
from loaderspec._formats.blocks import SHUFFLED_FULLY_UP_TO, BlockReader, Ordering
from loaderspec._formats.budget import HeldBlock, SpilledBlock, is_over_budget, room_ahead_unheld, within_budget
from loaderspec._formats.columns import Columns, Shuffled, batch_of, joined, shuffled, taken
from loaderspec._storage import Memo, Range, fetched_together, in_parallel
from loaderspec.specs._contract import Fetch
from loaderspec.specs._order import Piece, PieceRows, Plan, Rows, part_of
from loaderspec.specs._runtime import run_in_background, usable_cores

# Threads that read in order are a few blocks apart, or more if those are small.
_BLOCKS_KEPT_IN_ORDER, _ROWS_KEPT_IN_ORDER = 4, 1 << 19
_Value = TypeVar("_Value")


class _Lazy(Generic[_Value]):
    """A value that is computed once, by whichever thread first needs it."""

    def __init__(self, compute: Callable[[], _Value]) -> None:
        self._compute: Callable[[], _Value] | None = compute
        self._lock, self._is_started = threading.Lock(), False

    def get(self) -> _Value:
        with self._lock:
            if self._compute is not None:
                self._is_started = True
                self._value, self._compute = self._compute(), None
        return self._value

    def start(self) -> None:
        """Begin in the background. An error comes again to whoever calls `get`."""
        if not self._is_started:
            self._is_started, wanted = True, weakref.ref(self)
            run_in_background(lambda: (lazy := wanted()) is None or lazy.get())


class DecodedBlocks(BlockReader[HeldBlock | SpilledBlock]):
    """Blocks that are decoded into columns.

    Args:
        decode: Makes the columns of the block with this number.
        ranges_of: The bytes that `decode` reads for a block, if they must be fetched.
        size: About how many bytes all the decoded blocks have. With `ordering`, it decides the order.
    """

    def __init__(
        self,
        bounds: np.ndarray,
        decode: Callable[[int], Columns],
        ranges_of: Callable[[int], Iterable[Range]] | None,
        ordering: Ordering,
        size: int,
    ) -> None:
        self.decode, self._ranges_of, self.is_fetched = decode, ranges_of, ranges_of is not None
        # A window that is asked for is one of blocks, however small the data.
        has_window = ordering.window is not None
        self.ordering = ordering._replace(order=ordering.order or ("blocks" if has_window else None)).decided(size)
        self.blocks = self.ordering.blocks(bounds, "group")
        window = self.blocks.window if self.ordering.is_by_blocks else self.blocks.number
        super().__init__(bounds, partial(_decoded, decode), Memo(2 * window + 2), np.ones(len(bounds), np.int64))
        # Small data is made one block as soon as a shuffled read needs several.
        self._size, self._whole = size, Memo(1)
        self._in_order = Memo(max(_BLOCKS_KEPT_IN_ORDER, _ROWS_KEPT_IN_ORDER // int(np.diff(bounds).max())))
        # Blocks that a piece is still waiting for, which a neighbouring piece can share.
        self._awaited: weakref.WeakValueDictionary[int, _Lazy[Columns]] = weakref.WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_awaited": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _awaited=weakref.WeakValueDictionary())

    def plan(self) -> Plan:
        plan = Plan(int(self.bounds[-1]), unused_blocks=self.blocks if self.ordering.is_default else None)
        return Plan(plan.size, blocks=self.blocks) if self.ordering.is_by_blocks else plan

    def _fetches_of(self, blocks: list[int]) -> Iterator[Fetch]:
        assert self._ranges_of is not None
        room = room_ahead_unheld()
        for wanted in chain.from_iterable(map(self._ranges_of, blocks)):
            yield Fetch(wanted, wanted.stop - wanted.start, room, fetched_together)

    def gather(self, rows: Rows) -> Columns:
        """The columns of these rows, in their order."""
        if isinstance(rows, PieceRows):
            return self._from_pieces(rows)
        indices = rows.indices
        is_scattered = not rows.in_order and np.ptp(part_of(self.bounds, [indices.min(), indices.max()]))
        whole = self._whole.get("all", self._join) if is_scattered else None
        return self._from_blocks(rows) if whole is None else whole.take(indices)

    def runs(self, starts: np.ndarray, length: int) -> Columns | None:
        """The `length` rows from each of `starts`, along a second axis. None if on disk, or ragged."""
        whole = self._whole.get("all", self._join)
        if not isinstance(whole, HeldBlock):
            return None
        columns = {name: column for name, column in whole.columns.items() if isinstance(column, np.ndarray)}
        if len(columns) < len(whole.columns):
            return None
        return {name: _runs_of(column, starts, length) for name, column in columns.items()}

    def _from_pieces(self, rows: PieceRows) -> Columns:
        pieces = [self._shuffled(stretch.piece) for stretch in rows.stretches]
        for lazy in [*pieces[1:], *map(self._shuffled, rows.upcoming)]:
            lazy.start()
        return batch_of([lazy.get() for lazy in pieces], rows.stretches, len(rows))

    def _shuffled(self, piece: Piece) -> _Lazy[Shuffled]:
        def make() -> _Lazy[Shuffled]:
            block, find_indices = int(part_of(self.bounds, piece.first)), piece.find_indices
            decoded = self._awaited.setdefault(block, _Lazy(partial(self.decode, block)))
            return _Lazy(lambda: shuffled(decoded.get(), find_indices() - self.bounds[block]))

        return piece.keep(self, make)

    def _join(self) -> HeldBlock | SpilledBlock | None:
        """Returns all the blocks as one, or None if they are too large, or one has a fault for its reads to name."""
        if self.ordering.is_by_blocks or self._size > SHUFFLED_FULLY_UP_TO or is_over_budget(self._size, self.decode):
            return None
        try:
            blocks = list(in_parallel(self.decode, range(len(self.bounds) - 1), usable_cores()))
        except NotTheRowsFaultError:
            raise
        except DataError:
            return None
        sizes = np.diff(self.bounds).tolist()
        whole = {
            name: joined([(own.pop(name), 0, size) for own, size in zip(blocks, sizes)]) for name in list(blocks[0])
        }
        return within_budget(whole, self.decode)

    def _from_blocks(self, rows: Rows) -> Columns:
        places = self.places(rows.indices)
        if not rows.in_order:
            # One at a time, since a read may touch more blocks than can be held.
            parts = [self.several([block])[block].take(within) for block, _, within in places]
        else:
            if (following := places[-1][0] + 1) < len(self.bounds) - 1:
                self._next_in_order(following).start()
            if (np.diff(rows.indices) == 1).all():
                return _joined([(self._next_in_order(at).get(), own[0], own[-1] + 1) for at, _, own in places])
            parts = [taken(self._next_in_order(block).get(), within) for block, _, within in places]
        if len(parts) == 1:
            return parts[0]
        whole = _joined([(columns, 0, len(within)) for columns, (_, _, within) in zip(parts, places)])
        return taken(whole, np.concatenate([slots for _, slots, _ in places]).argsort())

    def _next_in_order(self, block: int) -> _Lazy[Columns]:
        return self._in_order.get(block, lambda: _Lazy(partial(self.decode, block)))


def _decoded(decode: Callable[[int], Columns], blocks: list[int]) -> list[HeldBlock | SpilledBlock]:
    return [within_budget(decode(block), decode) for block in blocks]


def _runs_of(column: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Returns the column's `length` rows from each of `starts`."""
    # With each run as one item, NumPy gathers twice as fast as with an axis for it.
    row_bytes = column.strides[0]
    run = np.dtype(f"V{length * row_bytes}")
    every_run: np.ndarray = np.ndarray(len(column) - length + 1, run, column, strides=(row_bytes,))
    return every_run[starts].view(column.dtype).reshape(len(starts), length, *column.shape[1:])


def _joined(stretches: list[tuple[Columns, int, int]]) -> Columns:
    return {name: joined([(columns[name], a, b) for columns, a, b in stretches]) for name in stretches[0][0]}
