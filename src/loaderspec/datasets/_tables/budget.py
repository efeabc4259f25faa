"""One budget for the decoded blocks of all the tables that a process reads in a scattered order, as a mixture does.

Each table needs a block for each of its lanes, whatever their number. Blocks past the budget are read from the disk.
"""

import weakref
from contextlib import suppress
from itertools import repeat

import numpy as np

from loaderspec._storage import Scratch
from loaderspec.datasets._tables.columns import Columns, take
from loaderspec.specs._batch import Ragged, offsets_of

BUDGET_BYTES = 256 << 20


class HeldBlock:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    def take(self, rows: np.ndarray) -> Columns:
        return {name: take(column, rows) for name, column in self.columns.items()}


class SpilledBlock:
    """A row's cells lie together, so that one read gives them all. For a list they hold where its values lie."""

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


def _set_aside(array: np.ndarray) -> Scratch:
    return Scratch(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


# By each block's id: its table's id, and its bytes.
_held: dict[int, tuple[int, int]] = {}


def within_budget(columns: Columns, table: object) -> HeldBlock | SpilledBlock:
    """A table that is alone keeps all that it needs, since its `window` says how much that is."""
    held = list(_held.values())
    size = sum((item.values if isinstance(item, Ragged) else item).nbytes for item in columns.values())
    is_shared = any(owner != id(table) for owner, _ in held)
    if is_shared and size <= BUDGET_BYTES < size + sum(theirs for _, theirs in held):
        # Without room on the disk, it stays in memory.
        with suppress(OSError):
            return SpilledBlock(columns)
    block = HeldBlock(columns)
    _held[id(block)] = id(table), size
    weakref.finalize(block, _held.pop, id(block))
    return block
