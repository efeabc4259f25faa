"""The rows that an order asks a dataset for."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from loaderspec.specs._order.hashing import draw

Renumbering = Callable[[np.ndarray], np.ndarray]
_Value = TypeVar("_Value")


def group_by(labels: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Returns each distinct label with the slots that hold it."""
    if not len(labels):
        return []
    order = labels.argsort(kind="stable")
    ordered = labels[order]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    return [(label, order[a:b]) for label, a, b in zip(ordered[cuts[:-1]].tolist(), cuts, cuts[1:])]


def part_of(bounds: np.ndarray, rows: Any) -> Any:
    """Returns the part that holds a row, or each of an array. Part i is rows `bounds[i]` to `bounds[i + 1]`."""
    return bounds.searchsorted(rows, "right") - 1


class Rows:
    """Row numbers, and for each the 64-bit key that all its randomness comes from.

    `in_order` says that reads go through the dataset from start to end, so that what lies behind can be forgotten.
    """

    def __init__(self, indices: np.ndarray, keys: np.ndarray, in_order: bool = False) -> None:
        self._indices, self.keys, self.in_order = indices, keys, in_order

    @staticmethod
    def keyed_by_index(indices: np.ndarray, in_order: bool = False) -> "Rows":
        """Makes the rows for a read outside any run, with keys that depend on no seed."""
        return Rows(indices, draw(0, indices), in_order)

    @staticmethod
    def joined(batches: Sequence["Rows"]) -> "Rows":
        indices, keys = zip(*((rows.indices, rows.keys) for rows in batches))
        return Rows(np.concatenate(indices), np.concatenate(keys), batches[0].in_order)

    @property
    def indices(self) -> np.ndarray:
        return self._indices

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, slots: slice | np.ndarray) -> "Rows":
        return Rows(self.indices[slots], self.keys[slots], self.in_order)

    def renumbered(self, renumber: Renumbering) -> "Rows":
        return Rows(renumber(self.indices), self.keys, self.in_order)

    def by_part(self, bounds: np.ndarray) -> list[tuple[int, np.ndarray, "Rows"]]:
        """Each part that has some of these rows, their slots here, and the rows by that part's own numbers."""
        return [
            (part, slots, Rows(self.indices[slots] - bounds[part], self.keys[slots], self.in_order))
            for part, slots in group_by(part_of(bounds, self.indices))
        ]


class Piece:
    """Rows of one block, in the order in which successive batches take them.

    It lives as long as a planned batch needs it, and so does whatever readers `keep` with it, such as decoded data.
    `first` is one of its rows, by which to find the block without working out the others.
    """

    def __init__(self, first: int, find_indices: Callable[[], np.ndarray]) -> None:
        self.first, self.find_indices = first, find_indices
        self._kept: dict[Hashable, Any] = {}

    def keep(self, name: Hashable, make: Callable[[], _Value]) -> _Value:
        """Returns what `make` gave when `name` was first asked for. Threads that race all get the same."""
        return self._kept[name] if name in self._kept else self._kept.setdefault(name, make())

    def renumbered(self, renumber: Renumbering, name: Hashable) -> "Piece":
        # The new piece must not refer to this one: a cycle would outlive its last batch.
        find = self.find_indices
        return self.keep(name, lambda: Piece(int(renumber(np.array([self.first]))[0]), lambda: renumber(find())))


class Stretch(NamedTuple):
    """Places `start` to `stop` of a piece, and the slots of a batch that they fill."""

    piece: Piece
    start: int
    stop: int
    slots: slice | np.ndarray


class PieceRows(Rows):
    """Rows given as stretches of pieces, so that a dataset can shuffle a block once and then only slice it.

    `upcoming` are the pieces that the next batches will need. `origin` are the rows that these were renumbered from:
    while their pieces live, the order finds them again for the next batch.
    """

    def __init__(
        self, stretches: list[Stretch], upcoming: list[Piece], keys: np.ndarray, origin: Rows | None = None
    ) -> None:
        self.origin = origin
        self.stretches, self.upcoming, self.keys, self.in_order = stretches, upcoming, keys, False

    @property
    def indices(self) -> np.ndarray:
        indices = np.empty(len(self), np.int64)
        for piece, start, stop, slots in self.stretches:
            indices[slots] = piece.keep("indices", piece.find_indices)[start:stop]
        return indices

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.indices, self.keys)

    def renumbered(self, renumber: Renumbering, name: Hashable = None) -> Rows:
        """Keeps the pieces, so `renumber` must keep a block's rows together. Calls with one `name` share the result."""
        name = name or renumber
        stretches = [stretch._replace(piece=stretch.piece.renumbered(renumber, name)) for stretch in self.stretches]
        return PieceRows(stretches, [piece.renumbered(renumber, name) for piece in self.upcoming], self.keys, self)

    def by_part(self, bounds: np.ndarray) -> list[tuple[int, np.ndarray, Rows]]:
        owners = part_of(bounds, [stretch.piece.first for stretch in self.stretches])
        owner_of_slot, found = np.empty(len(self), np.int64), []
        for stretch, owner in zip(self.stretches, owners):
            owner_of_slot[stretch.slots] = owner
        for part, slots in group_by(owner_of_slot):
            own_slots = np.cumsum(owner_of_slot == part) - 1
            stretches = [
                stretch._replace(slots=_as_slice(own_slots[stretch.slots]))
                for stretch, owner in zip(self.stretches, owners)
                if owner == part
            ]
            upcoming = [piece for piece in self.upcoming if part_of(bounds, piece.first) == part]
            own, base = PieceRows(stretches, upcoming, self.keys[slots]), bounds[part]
            found.append((part, slots, own.renumbered(partial(np.add, -base), name=("counted from", base))))
        return found


def _as_slice(slots: np.ndarray) -> slice | np.ndarray:
    """Returns ascending slots as a slice if they have no gaps, since that is several times quicker to fill."""
    return slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] == len(slots) - 1 else slots
