"""The decoded blocks behind a table's batches.

In a block order, a piece of a block is shuffled once, when it is decoded, so that a batch is only slices of pieces.
The data is kept with the piece, and so is freed once its last batch has been read. Other reads share small caches.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from loaderspec._storage import Memo
from loaderspec.datasets._tables.budget import HeldBlock, SpilledBlock, within_budget
from loaderspec.datasets._tables.columns import Columns, joined, narrowed, take
from loaderspec.specs._order import Piece, PieceRows, Rows, group_by, part_of
from loaderspec.specs._runtime import run_in_background

# Threads that read in order are a few blocks apart, or more if those are small.
_BLOCKS_KEPT_IN_ORDER, _ROWS_KEPT_IN_ORDER = 4, 1 << 19
# A lane comes back to its first block. One this small costs less to remember than to decode again.
_SMALL_BLOCK_ROWS = 8192


class _Lazy:
    """Columns that are computed once, by whichever thread first needs them."""

    def __init__(self, compute: Callable[[], Columns]) -> None:
        self._compute: Callable[[], Columns] | None = compute
        self._lock, self._is_started = threading.Lock(), False

    def get(self) -> Columns:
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


class Window:
    def __init__(self, bounds: np.ndarray, decode: Callable[[int], Columns], size: int) -> None:
        self.bounds, self.decode, self.size = bounds, decode, size
        self._in_order = Memo(max(_BLOCKS_KEPT_IN_ORDER, _ROWS_KEPT_IN_ORDER // int(np.diff(bounds).max())))
        self._scattered, self._small = Memo(2 * size + 2), Memo(2 * size + 2)
        # Blocks that a piece is still waiting for, which a neighbouring piece can share.
        self._awaited: weakref.WeakValueDictionary[int, _Lazy] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Window, (self.bounds, self.decode, self.size)

    def gather(self, rows: Rows) -> Columns:
        return self._from_pieces(rows) if isinstance(rows, PieceRows) else self._from_blocks(rows)

    def _from_pieces(self, rows: PieceRows) -> Columns:
        stretches = [(self._shuffled(piece), start, stop) for piece, start, stop in rows.stretches]
        for lazy in [lazy for lazy, _, _ in stretches[1:]] + list(map(self._shuffled, rows.upcoming)):
            lazy.start()
        return _joined([(lazy.get(), start, stop) for lazy, start, stop in stretches])

    def _shuffled(self, piece: Piece) -> _Lazy:
        def make() -> _Lazy:
            block, find_indices = int(part_of(self.bounds, piece.first)), piece.find_indices
            fresh = _Lazy(partial(self._narrowed, block))
            is_small = self.bounds[block + 1] - self.bounds[block] <= _SMALL_BLOCK_ROWS
            decoded = self._small.get(block, lambda: fresh) if is_small else self._awaited.setdefault(block, fresh)
            return _Lazy(lambda: _taken(decoded.get(), find_indices() - self.bounds[block]))

        return piece.keep(self, make)

    def _narrowed(self, block: int) -> dict[str, Any]:
        return {name: narrowed(column) for name, column in self.decode(block).items()}

    def _from_blocks(self, rows: Rows) -> Columns:
        indices = rows.indices
        groups = group_by(part_of(self.bounds, indices))
        parts = [(block, indices[slots] - self.bounds[block]) for block, slots in groups]
        if not rows.in_order:
            taken = [self._budgeted(block).take(within) for block, within in parts]
        else:
            if (following := groups[-1][0] + 1) < len(self.bounds) - 1:
                self._next_in_order(following).start()
            if (np.diff(indices) == 1).all():
                return _joined([(self._next_in_order(at).get(), within[0], within[-1] + 1) for at, within in parts])
            taken = [_taken(self._next_in_order(block).get(), within) for block, within in parts]
        if len(taken) == 1:
            return taken[0]
        whole = _joined([(columns, 0, len(within)) for columns, (_, within) in zip(taken, parts)])
        return _taken(whole, np.concatenate([slots for _, slots in groups]).argsort())

    def _next_in_order(self, block: int) -> _Lazy:
        return self._in_order.get(block, lambda: _Lazy(partial(self.decode, block)))

    def _budgeted(self, block: int) -> HeldBlock | SpilledBlock:
        return self._scattered.get(block, lambda: within_budget(self.decode(block), self))


def _taken(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}


def _joined(stretches: list[tuple[Columns, int, int]]) -> Columns:
    return {name: joined([(columns[name], a, b) for columns, a, b in stretches]) for name in stretches[0][0]}
