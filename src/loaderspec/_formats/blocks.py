"""Reading data in blocks: choosing the order, and having at hand the blocks that are being read.

Blocks follow from sizes and counts alone, so the order is the same wherever the data lies.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from loaderspec._errors import check_choice, check_count, refuse_idle_options
from loaderspec._formats.budget import Share, room_ahead
from loaderspec._storage import File, Memo, cache_limit, in_units, too_small
from loaderspec.specs._contract import Fetch
from loaderspec.specs._order import Blocks, Unit, group_by, part_of

# These decide the order, and so are a stored format.
SHUFFLED_FULLY_UP_TO = 256 << 20
_SMALLEST_BYTES, _USUAL_BYTES, _LARGEST_BYTES = 16 << 10, 1 << 20, 16 << 20
_FEWEST_BLOCKS, _MOST_BLOCKS = 1 << 10, 1 << 18
_FEWEST_ROWS = 4
# The default window, by the kind of block and from how many of them on.
_WINDOWS: dict[Unit, dict[int, int]] = {"run": {0: 64}, "group": {0: 16}, "shard": {128: 32, 32: 16, 0: 8}}

# A read has a cost for each block that it touches, and fetched blocks are small and many.
_READ_BYTES, _FETCHED_READ_BYTES = 4 << 20, 8 << 20
_Block = TypeVar("_Block")


class Ordering(NamedTuple):
    """A spec's `order` and `window`. `is_default` says that the order was not asked for, but `decided`."""

    order: Literal["full", "blocks"] | None
    window: int | None
    is_default: bool = False

    def decided(self, total_bytes: int = 0) -> "Ordering":
        """This ordering with its options checked and its order chosen: by default in blocks only above 256 MiB."""
        check_choice("order", self.order, (None, "full", "blocks"))
        order = self.order or ("blocks" if total_bytes > SHUFFLED_FULLY_UP_TO else "full")
        refuse_idle_options('without order="blocks"', window=order == "full" and self.window is not None)
        window = None if self.window is None else check_count("window", self.window)
        return Ordering(order, window, self.is_default or self.order is None)

    @property
    def is_by_blocks(self) -> bool:
        return self.order == "blocks"

    def blocks(self, bounds: np.ndarray, unit: Unit = "run") -> Blocks:
        default = next(window for least, window in _WINDOWS[unit].items() if len(bounds) > least)
        return Blocks(bounds, self.window or default, unit, is_default=self.window is None)


def rows_per_block(row_bytes: int | np.ndarray, total_bytes: int) -> np.ndarray:
    """Makes blocks of a megabyte: less if that would leave few for the lanes, and more if there would be very many."""
    size = _USUAL_BYTES
    while size > _SMALLEST_BYTES and total_bytes < size * _FEWEST_BLOCKS:
        size //= 2
    while size < _LARGEST_BYTES and total_bytes > size * _MOST_BLOCKS:
        size *= 2
    return np.maximum(_FEWEST_ROWS, size // np.maximum(1, row_bytes))


def rows_read_together(row_bytes: int, is_fetched: bool) -> int:
    """How many rows one read takes. A few such reads are under way, and all their blocks must fit in the cache."""
    return (min(_FETCHED_READ_BYTES, room_ahead() // 8) if is_fetched else _READ_BYTES) // max(1, row_bytes)


class BlockReader(Generic[_Block]):
    """Finds rows in blocks, holds the blocks that were used last, and says what to fetch ahead.

    Every format is read through one. Threads that want the same block load it once.

    Args:
        bounds: Block i is rows `bounds[i]` to `bounds[i + 1]`.
        load: Makes the blocks with these numbers. It should fetch them side by side.
        held: Keeps the blocks, up to a total of their `weights`.
    """

    is_fetched: bool
    # Those that its rows come from, if it reads each of them whole.
    files: Sequence[File] = ()

    def __init__(
        self, bounds: np.ndarray, load: Callable[[list[int]], Iterable[_Block]], held: Memo | Share, weights: np.ndarray
    ) -> None:
        self.bounds, self._load, self._held, self._weights = bounds, load, held, weights

    def several(self, blocks: Iterable[int]) -> dict[int, _Block]:
        """These blocks by their numbers. All that are lacking are loaded together."""
        return self._held.get_all({block: int(self._weights[block]) for block in blocks}, self._load)

    def places(self, rows: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """The number of each block that has some of the rows, their slots among `rows`, and their numbers within it."""
        numbers = part_of(self.bounds, rows)
        within = rows - self.bounds[numbers]
        return [(block, slots, within[slots]) for block, slots in group_by(numbers)]

    def parts(self, rows: np.ndarray) -> list[tuple[_Block, np.ndarray, np.ndarray]]:
        """Like `places`, with each block itself in place of its number."""
        places = self.places(rows)
        blocks = self.several(block for block, _, _ in places)
        return [(blocks[block], slots, within) for block, slots, within in places]

    def fetches(self, rows: np.ndarray) -> Iterator[Fetch]:
        """What reading these rows would wait for, in the order in which it is needed."""
        if self.is_fetched:
            distinct, firsts = np.unique(part_of(self.bounds, rows), return_index=True)
            yield from self._fetches_of(distinct[firsts.argsort()].tolist())

    def _fetches_of(self, blocks: list[int]) -> Iterator[Fetch]:
        raise NotImplementedError


class MappedBlocks(BlockReader[_Block]):
    """Blocks whose rows are gathered straight from their bytes, which are mapped from a file or from the cache.

    Args:
        sizes: Each block's bytes.
        window: The blocks that are read at a time, or None for a full shuffle.
        cached_for: The data's name, if its blocks take room in the cache, and so are fetched ahead.
    """

    def __init__(
        self,
        bounds: np.ndarray,
        sizes: np.ndarray,
        load: Callable[[list[int]], Iterable[_Block]],
        window: int | None,
        cached_for: str | None,
    ) -> None:
        lanes = min(window or 0, len(sizes))
        window_bytes = int(np.sort(sizes)[len(sizes) - lanes :].sum())
        if cached_for and window_bytes > cache_limit():
            need = f"{cached_for} is read in a window of {lanes} blocks, or {in_units(window_bytes)}"
            raise too_small(need, ", or lower window")
        # Under a full shuffle all blocks stay in the cache anyway, so each costs only its mapping.
        super().__init__(bounds, load, Share(window_bytes), sizes * bool(window))
        self.is_fetched, self._sizes, self._room = cached_for is not None, sizes, room_ahead(window_bytes)

    def _fetches_of(self, blocks: list[int]) -> Iterator[Fetch]:
        return (Fetch(block, int(self._sizes[block]), self._room, self.several) for block in blocks)
