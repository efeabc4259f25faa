"""The window of row groups behind a shuffled table.

A piece of a row group is shuffled once, when it is decoded, so that a batch is only slices of pieces. Planned steps
hold their pieces, and nothing else does: a piece is freed as soon as its last batch has been read.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from loaderspec.datasets._tables.columns import take
from loaderspec.specs._order.base import OrderRequest, Rows, Share
from loaderspec.specs._order.blocks import BlockOrder
from loaderspec.specs._order.permutation import sorted_permutation
from loaderspec.specs._runtime.threads import run_in_background


class Lazy:
    """A value that is computed once, by whichever thread first needs it."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute: Callable[[], Any] | None = compute
        self._lock, self._is_started = threading.Lock(), False

    def get(self) -> Any:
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


class PieceRows(Rows):
    """Rows given as stretches of pieces. Their indices are worked out only if asked for."""

    def __init__(self, order: "WindowOrder", epoch: int, share: Share) -> None:
        self.order, self.epoch, self.share = order, epoch, share
        self.positions, self.epoch_key = share.positions, order.key("rows", epoch)
        self.stretches: list[tuple[Lazy, int, int]] = []
        self.upcoming: list[Lazy] = []

    @cached_property
    def indices(self) -> np.ndarray:  # type: ignore[override]
        return BlockOrder.select(self.order, self.epoch, [self.share])[0].indices

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.indices, self.positions, self.epoch_key)


class WindowOrder(BlockOrder):
    def __init__(self, bounds: np.ndarray, lanes: int, request: OrderRequest, decode: Callable[[int], Any]) -> None:
        super().__init__(bounds, lanes, request)
        self._decode = decode
        self._live: weakref.WeakValueDictionary[Any, Lazy] = weakref.WeakValueDictionary()

    def _lazy(self, name: Any, make: Callable[[], Callable[[], Any]]) -> Lazy:
        lazy = self._live.get(name)
        if lazy is None:
            lazy = self._live[name] = Lazy(make())
        return lazy

    def _piece(self, epoch: int, first: int, size: int) -> Lazy:
        def make() -> Callable[[], Any]:
            block = int(self.bounds.searchsorted(first, "right")) - 1
            decoded = self._lazy(block, lambda: partial(self._decode, block))
            return partial(_shuffled, decoded, first - int(self.bounds[block]), size, self.key("piece", epoch, first))

        return self._lazy((epoch, first), make)

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        layout, selected = self._layout(epoch), []
        for share in shares:
            rows = PieceRows(self, epoch, share)
            for start, stop in self._stretches(share):
                at = int(layout.starts.searchsorted(start, "right")) - 1
                while start < stop:
                    first, size, base = (int(column[at]) for column in layout)
                    end = min(stop, base + size)
                    rows.stretches.append((self._piece(epoch, first, size), start - base, end - base))
                    start, at = end, at + 1
                # In a piece's last eighth, the next one of its lane is decoded ahead.
                if 8 * (base + size - stop) < size and base + size not in self.lane_bounds:
                    rows.upcoming.append(self._piece(epoch, int(layout.first_rows[at]), int(layout.sizes[at])))
            selected.append(rows)
        return list(selected)


def _shuffled(block: Lazy, first: int, size: int, key: int) -> dict[str, Any]:
    rows = first + sorted_permutation(size, key)
    return {name: take(column, rows) for name, column in block.get().items()}
