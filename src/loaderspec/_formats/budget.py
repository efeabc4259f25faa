"""What all the sources of a process may hold together: of mappings, of the cache's room, and of memory.

A mixture of a thousand sources thus stays within the limits that one source has.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count, repeat
from typing import Any

import numpy as np

from loaderspec._formats.columns import Columns, taken
from loaderspec._storage import Memo, Scratch, cache_limit
from loaderspec.specs._batch import Ragged, offsets_of
from loaderspec.specs._runtime import ranks_on_this_machine

BUDGET_BYTES = 256 << 20
_LEAST_AHEAD_BYTES = 64 << 20
# Linux gives a process 65,530 mappings. Blocks and files beyond these numbers are mapped anew when they are read.
_MOST_MAPPED_BLOCKS, _MOST_MAPPED_FILES = 16_384, 30_000

_mapped_files: weakref.WeakSet[Any] = weakref.WeakSet()
_mapped_blocks, _share_numbers = Memo(_MOST_MAPPED_BLOCKS), count()
# By each share's number, the bytes of its window.
_windows: dict[int, int] = {}
# By each decoded block's id: its reader's id, and its bytes.
_in_memory: dict[int, tuple[int, int]] = {}


def room_ahead(window_bytes: int = 0) -> int:
    """What a rank may fetch before it is needed."""
    spare = (cache_limit() - window_bytes) // 2
    return min(max(window_bytes, _LEAST_AHEAD_BYTES), spare) // ranks_on_this_machine()


def room_ahead_unheld() -> int:
    """The same for blocks that nothing holds. Reading one renews its entry, so the cache needs twice that room."""
    return min(_LEAST_AHEAD_BYTES, cache_limit() // 4) // ranks_on_this_machine()


def may_keep_mapping(owner: object) -> bool:
    """Whether `owner` may keep a whole file mapped for as long as it lives."""
    if len(_mapped_files) < _MOST_MAPPED_FILES:
        _mapped_files.add(owner)
    return owner in _mapped_files


class Share:
    """One reader's part of the mapped blocks that the process holds, of which the least recently used are let go.

    A block's room in the cache is free again only once it is let go. So the process holds twice its readers' windows
    and what they fetch ahead, but no more than half of the cache, unless one reader alone needs more.
    """

    def __init__(self, window_bytes: int) -> None:
        self._number = next(_share_numbers)
        self._window_bytes = _windows[self._number] = window_bytes
        weakref.finalize(self, _give_up, self._number).atexit = False
        windows = list(_windows.values())
        room = max(0, room_ahead(max(windows)))
        wanted, most = 2 * (sum(windows) + room), max(2 * (max(windows) + room), cache_limit() // 2)
        _mapped_blocks.capacity = max(_MOST_MAPPED_BLOCKS, min(wanted, most))

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, (self._window_bytes,)

    def get_all(self, sizes: Mapping[int, int], load: Callable[[list[int]], Iterable[Any]]) -> dict[int, Any]:
        """The blocks with these numbers and sizes. `load` makes those that are not held."""
        least = _mapped_blocks.capacity // _MOST_MAPPED_BLOCKS
        weights = {(self._number, block): max(least, size) for block, size in sizes.items()}
        found = _mapped_blocks.get_all(weights, lambda keys: load([block for _, block in keys]))
        return {block: value for (_, block), value in found.items()}


def _give_up(share: int) -> None:
    del _windows[share]
    _mapped_blocks.forget_all_if_idle(lambda key: key[0] == share)


class HeldBlock:
    """A decoded block in memory."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    def take(self, rows: np.ndarray) -> Columns:
        return taken(self.columns, rows)

    def span(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` of a block of one plain column."""
        [column] = self.columns.values()
        return np.asarray(column)[start:stop]


class SpilledBlock:
    """A decoded block on the disk. A row's cells lie together, and those of a list say where its values lie."""

    def __init__(self, columns: Columns) -> None:
        self._names, lists = list(columns), {name: item for name, item in columns.items() if isinstance(item, Ragged)}
        cells = [
            np.stack([item.offsets[:-1], item.lengths], axis=1) if isinstance(item, Ragged) else item
            for item in columns.values()
        ]
        records = np.empty(len(cells[0]), [("", item.dtype, item.shape[1:]) for item in cells])
        for field, item in zip(records.dtype.names or (), cells):
            records[field] = item
        self._record, self._records = records.dtype, _set_aside(records)
        self._lists = {name: (_set_aside(item.values), item.values[:0].copy()) for name, item in lists.items()}

    def take(self, rows: np.ndarray) -> Columns:
        size = self._record.itemsize
        records = np.frombuffer(self._records.read((rows * size).tolist(), repeat(size)), self._record)
        columns: Columns = {name: records[field].copy() for name, field in zip(self._names, self._record.names or ())}
        for name, (values, none) in self._lists.items():
            starts, lengths = np.asarray(columns[name]).T
            size = none.itemsize * int(np.prod(none.shape[1:]))
            found = np.frombuffer(values.read((starts * size).tolist(), (lengths * size).tolist()), none.dtype)
            columns[name] = Ragged(found.reshape(lengths.sum(), *none.shape[1:]), offsets_of(lengths))
        return columns

    def span(self, start: int, stop: int) -> np.ndarray:
        size = self._record.itemsize
        return np.frombuffer(self._records.read([start * size], [(stop - start) * size]), self._record)["f0"]


def _set_aside(array: np.ndarray) -> Scratch:
    return Scratch(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def is_over_budget(size: int, reader: object) -> bool:
    """Whether so many more bytes must go to the disk. A reader that is alone holds all that its order needs."""
    held = list(_in_memory.values())
    return any(owner != id(reader) for owner, _ in held) and size <= BUDGET_BYTES < size + sum(own for _, own in held)


def within_budget(columns: Columns, reader: object) -> HeldBlock | SpilledBlock:
    """Keeps a decoded block in memory, or on the disk if several readers have used up the budget."""
    arrays = [item.values if isinstance(item, Ragged) else item for item in columns.values()]
    size = sum(array.nbytes for array in arrays)
    if is_over_budget(size, reader) and not any(array.dtype.hasobject for array in arrays):
        # Without room on the disk, it stays in memory.
        with suppress(OSError):
            return SpilledBlock(columns)
    block = HeldBlock(columns)
    _in_memory[id(block)] = id(reader), size
    weakref.finalize(block, _in_memory.pop, id(block))
    return block
