"""`order="blocks"`: cutting data into blocks, and having at hand those that are being read.

Blocks follow from sizes and counts alone, so the order is the same wherever the data lies.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from loaderspec._errors import check_choice, check_count, refuse_idle_options
from loaderspec._storage import Memo, cache_limit, in_units, too_small
from loaderspec.specs._contract import Fetch
from loaderspec.specs._order import Blocks
from loaderspec.specs._runtime import ranks_on_this_machine

# These decide the order, and so are a stored format.
_BLOCKS_BY_DEFAULT_ABOVE = 256 << 20
_SMALLEST_BYTES, _USUAL_BYTES, _LARGEST_BYTES = 16 << 10, 1 << 20, 16 << 20
_FEWEST_BLOCKS, _MOST_BLOCKS = 1 << 10, 1 << 18
_FEWEST_ROWS = 4
_LANES = 64
# From how many whole shards on, how many lanes.
_LANES_OF_SHARDS = {128: 16, 32: 8, 0: 4}

_LEAST_AHEAD_BYTES = 64 << 20
# A read has a cost for each block that it touches, and fetched blocks are small and many.
_READ_BYTES, _FETCHED_READ_BYTES = 4 << 20, 8 << 20
_MOST_MAPPED = 8192
_Block = TypeVar("_Block")


class Ordering(NamedTuple):
    """A spec's `order` and `window`."""

    order: Literal["full", "blocks"] | None
    window: int | None

    def decided(self, total_bytes: int = 0) -> "Ordering":
        """By default a full shuffle, unless there are many bytes."""
        check_choice("order", self.order, (None, "full", "blocks"))
        order = self.order or ("blocks" if total_bytes > _BLOCKS_BY_DEFAULT_ABOVE else "full")
        refuse_idle_options('without order="blocks"', window=order == "full" and self.window is not None)
        return Ordering(order, None if self.window is None else check_count("window", self.window))

    @property
    def is_by_blocks(self) -> bool:
        return self.order == "blocks"

    def blocks(self, bounds: np.ndarray, are_shards: bool = False) -> Blocks:
        default = (
            next(lanes for least, lanes in _LANES_OF_SHARDS.items() if len(bounds) > least) if are_shards else _LANES
        )
        return Blocks(bounds, self.window or default, keeps_lanes=True, is_spread=True)


def rows_per_block(row_bytes: int | np.ndarray, total_bytes: int) -> np.ndarray:
    """A megabyte's worth; less if that would leave few blocks for the lanes, and more if there would be very many."""
    size = _USUAL_BYTES
    while size > _SMALLEST_BYTES and total_bytes < size * _FEWEST_BLOCKS:
        size //= 2
    while size < _LARGEST_BYTES and total_bytes > size * _MOST_BLOCKS:
        size *= 2
    return np.maximum(_FEWEST_ROWS, size // np.maximum(1, row_bytes))


def room_ahead(window_bytes: int = 0) -> int:
    """What a rank may fetch before it is needed."""
    spare = (cache_limit() - window_bytes) // 2
    return min(max(window_bytes, _LEAST_AHEAD_BYTES), spare) // ranks_on_this_machine()


def room_ahead_unheld() -> int:
    """The same, where reads go to the cache again. That renews their entries, so as many read ones stay as unread."""
    return min(_LEAST_AHEAD_BYTES, cache_limit() // 4) // ranks_on_this_machine()


def rows_read_together(row_bytes: int, is_fetched: bool) -> int:
    """A few such reads are under way, and all their blocks must fit in the cache."""
    return (min(_FETCHED_READ_BYTES, room_ahead() // 8) if is_fetched else _READ_BYTES) // max(1, row_bytes)


class HeldBlocks(Generic[_Block]):
    """What `load` has made of the blocks that were used last. Threads that want the same one load it once.

    `load` is given several at a time, and should not fetch one after another.
    """

    def __init__(self, load: Callable[[list[int]], Iterable[_Block]], sizes: np.ndarray) -> None:
        self._load, self._sizes = load, sizes
        # Until `in_window`, blocks cost only a mapping each.
        self._held, self._room = Memo(_MOST_MAPPED), room_ahead()
        self._least_weight: int | None = None

    def in_window(self, lanes: int, place: str, takes_room: bool = True) -> "HeldBlocks[_Block]":
        """Holds only a few windows: the space of a block in the cache is free again only once it is let go."""
        lanes = min(lanes, len(self._sizes))
        window = int(np.sort(self._sizes)[-lanes:].sum())
        if takes_room and window > cache_limit():
            raise too_small(
                f"{place} is read in a window of {lanes} blocks, or {in_units(window)}", ", or lower window"
            )
        self._room = room_ahead(window)
        self._held = Memo(2 * (window + max(0, self._room)))
        self._least_weight = self._held.capacity // _MOST_MAPPED
        return self

    def __getitem__(self, block: int) -> _Block:
        return self.several([block])[block]

    def several(self, blocks: Iterable[int]) -> dict[int, _Block]:
        return self._held.get_all({block: self._weight(block) for block in blocks}, self._load)

    def _weight(self, block: int) -> int:
        return 1 if self._least_weight is None else max(self._least_weight, int(self._sizes[block]))

    def fetches(self, blocks: np.ndarray) -> Iterator[Fetch]:
        distinct, firsts = np.unique(blocks, return_index=True)
        for block in distinct[firsts.argsort()].tolist():
            yield Fetch(block, int(self._sizes[block]), self._room, self.several)
