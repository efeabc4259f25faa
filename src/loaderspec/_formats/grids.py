"""Rows along any axis of arrays that are stored in chunks of any shape, and boxes within those rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from loaderspec._errors import DataError
from loaderspec._formats.arrays import StoredArray
from loaderspec._formats.blocks import SHUFFLED_FULLY_UP_TO, Ordering, rows_per_block
from loaderspec._formats.budget import HeldBlock, SpilledBlock, room_ahead_unheld, within_budget
from loaderspec._storage import File, Memo, in_parallel, in_units
from loaderspec.specs._batch import empty, offsets_of
from loaderspec.specs._contract import Fetch
from loaderspec.specs._order import Plan, group_by, part_of

_Index = tuple[int, ...]
# A lane of the order needs its own block, the next one, and the one that it is leaving.
_BLOCKS_A_LANE = 3
_MOST_HELD_BYTES = 4 << 30


class Grid(StoredArray):
    """A stored array whose rows lie along `axis`. With None, the whole array is one row.

    Decoded chunks are kept in `held`, with that axis first.
    """

    def __init__(self, stored: StoredArray, axis: int | None, held: Memo) -> None:
        self._stored, self._axis, self._held = stored, axis, held
        super().__init__(stored.file, self._rows_first(stored.shape, 1), stored.dtype)
        self.attributes, self.chunks = stored.attributes, stored.chunks and self._rows_first(stored.chunks, 1)
        self.dimensions = stored.dimensions and self._rows_first(stored.dimensions, "")
        self.block_rows = self.chunks[0] if self.chunks else 1

    def _rows_first(self, items: tuple[Any, ...], new: Any) -> tuple[Any, ...]:
        if self._axis is None:
            return new, *items
        return items[self._axis], *items[: self._axis], *items[self._axis + 1 :]

    def _as_stored(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        first, *rest = items
        return tuple(rest) if self._axis is None else (*rest[: self._axis], first, *rest[self._axis :])

    def _turned(self, values: np.ndarray) -> np.ndarray:
        return values[None] if self._axis is None else np.moveaxis(values, self._axis, 0) if self._axis else values

    def span(self, start: int, stop: int) -> np.ndarray:
        return self.take(np.arange(start, stop))

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.chunks is None and (whole := self._stored.whole()) is not None:
            return np.ascontiguousarray(self._turned(whole)[rows], self.dtype)
        out = empty((len(rows), *self.shape[1:]), self.dtype)
        for _, slots in group_by(rows // self.block_rows):
            self._fill(out, slots, rows[slots], (0,) * (len(self.shape) - 1))
        return out

    def boxes(self, rows: np.ndarray, corners: np.ndarray, size: Sequence[int]) -> np.ndarray:
        out = empty((len(rows), *size), self.dtype)
        for slot, corner in enumerate(corners.tolist()):
            self._fill(out, np.array([slot]), rows[slot : slot + 1], corner)
        return out

    def _fill(self, out: np.ndarray, slots: np.ndarray, rows: np.ndarray, corner: Sequence[int]) -> None:
        """Copies a box of each of these rows, which lie in the same chunks, into its slot."""
        box = [slice(start, start + size) for start, size in zip(corner, out.shape[1:])]
        if self.chunks is None:
            for slot, row in zip(slots.tolist(), rows.tolist()):
                out[slot] = self._turned(self._stored.box(self._as_stored((slice(row, row + 1), *box))))[0]
            return
        first, within = divmod(int(rows[0]), self.block_rows)
        # A slice copies once, and a list of rows twice.
        taken = slice(within, within + 1) if len(rows) == 1 else rows - first * self.block_rows
        for index, chunk in self._chunks(list(self._indexes(first, box))):
            starts = [at * size for at, size in zip(index[1:], self.chunks[1:])]
            shared = [
                (max(part.start, at), min(part.stop, at + size)) for part, at, size in zip(box, starts, chunk.shape[1:])
            ]
            source = (slice(low - at, high - at) for (low, high), at in zip(shared, starts))
            target = (slice(low - at, high - at) for (low, high), at in zip(shared, corner))
            out[(slots, *target)] = chunk[(taken, *source)]  # type: ignore[index]

    def _indexes(self, first: int, box: Sequence[slice]) -> Iterator[_Index]:
        assert self.chunks is not None
        others = (range(part.start // size, -(-part.stop // size)) for part, size in zip(box, self.chunks[1:]))
        return product([first], *others)

    def _chunks(self, indexes: list[_Index]) -> Iterator[tuple[_Index, np.ndarray]]:
        assert self.chunks is not None

        def decoded(key: tuple[int, _Index]) -> HeldBlock | SpilledBlock:
            return within_budget({"": self._turned(self._stored.chunk(self._as_stored(key[1])))}, self._held)

        weights = {(id(self), index): math.prod(self.chunks) * self.dtype.itemsize for index in indexes}
        at_once = 1 if self.file.is_at_hand else 16
        found = self._held.get_all(weights, lambda keys: in_parallel(decoded, keys, at_once))
        rows = min(self.block_rows, self.rows - indexes[0][0] * self.block_rows) if indexes else 0
        return ((index, block.span(0, rows)) for (_, index), block in found.items())

    def fetches(self, rows: np.ndarray, room: int) -> Iterator[Fetch]:
        """Yields a fetch for each chunk of these rows, if it is stored in a way that can be fetched ahead."""
        if self.chunks is None or self.file.is_at_hand or not hasattr(self._stored, "fetch"):
            return
        size, whole = math.prod(self.chunks) * self.dtype.itemsize, [slice(0, size) for size in self.shape[1:]]
        for first in dict.fromkeys((rows // self.block_rows).tolist()):
            yield from (
                Fetch(self._as_stored(at), size, room, self._stored.fetch) for at in self._indexes(first, whole)
            )


class GridRows:
    """The rows of grids, by key and file. It decides their order, and how many chunks are held.

    Args:
        places: What each file is called.
        reads_boxes: Whether only a small part of each row is read, so that whole rows are not fetched ahead.
    """

    def __init__(
        self,
        grids: Mapping[str, Sequence[Grid]],
        places: Sequence[object],
        files: Sequence[File],
        held: Memo,
        ordering: Ordering,
        reads_boxes: bool,
    ) -> None:
        self._grids, self._places, self.files = grids, places, files
        self.bounds = offsets_of(np.array([grid.rows for grid in next(iter(grids.values()))]))
        self.is_fetched = not reads_boxes and not all(parts[0].file.is_at_hand for parts in grids.values())
        total = sum(grid.rows * grid.row_bytes for parts in grids.values() for grid in parts)
        # The largest array's chunks decide. A coordinate is small, and often one chunk.
        largest = max(grids.values(), key=lambda parts: parts[0].row_bytes)
        row_bytes, in_chunks = total // max(1, self.bounds[-1]), any(grid.block_rows > 1 for grid in largest)
        self.ordering = ordering.decided(total if (in_chunks or self.is_fetched) else 0)
        wanted = int(rows_per_block(row_bytes, total))
        sizes = [-(-wanted // grid.block_rows) * grid.block_rows for grid in largest]
        starts = [np.arange(start, stop, size) for start, stop, size in zip(self.bounds, self.bounds[1:], sizes)]
        self._blocks = self.ordering.blocks(np.append(np.concatenate(starts), self.bounds[-1]), "group")
        together = max(min(grid.block_rows, grid.rows) * grid.row_bytes for grid in largest)
        if together > _MOST_HELD_BYTES and not reads_boxes:
            raise DataError(
                f"{places[0]}: one row is spread over {in_units(together)} of chunks. Read it along another axis or in "
                "patches, or store it in chunks of fewer rows."
            )
        window_bytes = _BLOCKS_A_LANE * self._blocks.window * max(sizes) * row_bytes * self.ordering.is_by_blocks
        held.capacity = min(_MOST_HELD_BYTES, max(SHUFFLED_FULLY_UP_TO, window_bytes, together))

    def plan(self) -> Plan:
        return Plan(int(self.bounds[-1]), blocks=self._blocks if self.ordering.is_by_blocks else None)

    def fetches(self, rows: np.ndarray) -> Iterator[Fetch]:
        room = room_ahead_unheld()
        for part, slots in group_by(part_of(self.bounds, rows)) if self.is_fetched else ():
            for parts in self._grids.values():
                yield from parts[part].fetches(rows[slots] - self.bounds[part], room)

    def locate(self, row: int) -> str:
        part = int(part_of(self.bounds, row))
        return f"{self._places[part]}, row {row - self.bounds[part]}"
