"""A stream's rows in their seeded order, from any position."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec.specs._contract import (
    SHUFFLE_BUFFER,
    Owned,
    OwnGenerators,
    RowFault,
    Stream,
    digest,
    restore_states,
    seed_host,
)
from loaderspec.specs._order import group_by, make_key, permuted_range

# Ranks compare this many rows to find out whether they read the same stream.
_OPENING_ROWS = 8
_END = object()


def draws_at(positions: np.ndarray, seed: int, epoch: int, buffer: int, cuts: Sequence[int]) -> np.ndarray:
    """Returns which rows of an endless stream, in the order of their reading, are handed out at these positions."""
    draws = positions.copy()
    for start, slots in group_by(positions - positions % buffer) if buffer > 1 else ():
        draws[slots] = start + _shuffle(buffer, seed, epoch, start, 0, cuts)[positions[slots] - start]
    return draws


def _shuffle(rows: int, seed: int, epoch: int, start: int, shard: int, cuts: Sequence[int]) -> np.ndarray:
    """Returns the order of the buffer that was filled from row `start` on. It moves no row across one of `cuts`."""
    order = permuted_range(rows, make_key("buffer", seed, epoch, start, shard))
    return order[np.searchsorted(cuts, start + order, "right").argsort(kind="stable")] if cuts else order


class _StreamGenerators:
    """The generators that a stream owns, which are seeded once a pass and then run on from row to row.

    A stream may draw once for many rows, as when it shuffles its files, and a resume at any row must repeat that draw.
    """

    def __init__(self, owner: Any) -> None:
        # These are the generators that the stream held before the pass, and those that it holds now.
        self._first = self._now = Owned(owner)
        self._inside: list[tuple[Any, Any]] = []
        self._as_seeded = self._after_a_row = ""
        self._seeds_itself = False

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Gives the generators the stream's states for the block. Other code may draw from them between reads."""
        outside = self._first.states()
        restore_states(self._inside)
        try:
            yield
        finally:
            self._inside = self._first.states()
            restore_states(outside)

    def seed(self, key: int) -> None:
        self._first.seed(key)
        self._as_seeded, self._after_a_row = self._first.mark(), ""

    def note_opened(self) -> None:
        """Looks again after the stream's `set_epoch` and `load_state_dict`, which may seed or replace generators."""
        self._now = Owned(self._first.owner)
        self._seeds_itself = self._now.mark() != self._as_seeded

    def note_first_row(self) -> None:
        self._now = Owned(self._first.owner)
        self._after_a_row = self._now.mark()

    def mark(self) -> str:
        return self._now.mark()

    @property
    def draws_as_it_goes(self) -> bool:
        return self.mark() != self._after_a_row

    def part_from_other_shards(self, key: int) -> None:
        """Reseeds so that shards do not all augment alike, unless the stream seeds itself and may mean them to."""
        if self.draws_as_it_goes and not self._seeds_itself:
            self._first.seed(key)


class StreamRows:
    """Shuffles one whole buffer at a time, so that the stream's state at a buffer's start is all a resume needs."""

    def __init__(
        self, stream: Stream, seed: int, epoch: int, buffer: int, shard: int, cuts: Sequence[int] = ()
    ) -> None:
        self.stream, self.seed, self.epoch, self.buffer, self.shard = stream, seed, epoch, buffer, shard
        self.has_state, self._cuts = stream.has_state, cuts
        self.taken = self.read = 0
        self.opening: list[str] = []
        self._waiting: list[Any] = []
        self._iterator: Iterator[Any] | None = None
        self._starting_state = stream.starting_state()
        self._buffer_start: dict[str, Any] = {}
        self._row_owner, pass_owner = stream.owners
        self._by_row, self._by_pass = OwnGenerators(), _StreamGenerators(pass_owner)

    @contextmanager
    def own_generators(self) -> Iterator[None]:
        """Lends the stream its generators. Call `go_to`, `take` and `bookmark` only within this block."""
        with self._by_pass.swapped_in(), self._by_row.lent():
            yield

    def _place(self) -> dict[str, Any]:
        if not (self.has_state and self.read):
            return {"read": self.read, "state": None}
        place = {"read": self.read, "state": self.stream.state()}
        # After one row it is not yet known whether the stream draws for each.
        if (mark := self._by_pass.mark()) and (self.read == 1 or self._by_pass.draws_as_it_goes):
            place["generators"] = mark
        return place

    def _open(self, state: Any = None) -> None:
        self._by_pass.seed(make_key("stream", self.seed, self.epoch))
        self.stream.announce_epoch(self.epoch)
        if state is not None:
            self.stream.restore(state)
        self._by_pass.note_opened()

    def _jump_to(self, bookmark: dict[str, Any]) -> None:
        self._open(bookmark["state"])
        if bookmark.get("generators") in (None, self._by_pass.mark()):
            self.taken = self.read = bookmark["read"]
            return
        warn(
            f"Replaying {bookmark['read']} rows of the stream, whose state leaves out a random generator that it draws "
            "from. To resume at once, keep that in its state, or draw from random, numpy.random or torch."
        )
        self.stream.restore(self._starting_state)
        self._open()

    def go_to(self, rows: int, bookmark: dict[str, Any] | None) -> None:
        # The state from before the first row is older than `set_epoch`, and would undo it.
        if bookmark is not None and bookmark["read"] and self.has_state:
            self._jump_to(bookmark)
        else:
            self._open()
        while self.taken < rows:
            if not self.take(min(rows - self.taken, SHUFFLE_BUFFER)):
                raise DataError(
                    f"The stream ended after {self.taken} rows, before the resume position of {rows}. "
                    "Restore the data, or start a new epoch."
                )

    def bookmark(self) -> dict[str, Any] | None:
        if not self.has_state:
            return None
        return self._buffer_start if self._waiting else self._place()

    def take(self, count: int) -> list[Any]:
        """Returns the next `count` rows, or fewer at the end."""
        rows: list[Any] = []
        while len(rows) < count and (self._waiting or self._refill(count - len(rows))):
            rows.append(self._waiting.pop())
        self.taken += len(rows)
        return rows

    def _refill(self, wanted: int) -> bool:
        start = self.read
        self._buffer_start = self._place()
        rows: list[Any] = []
        while len(rows) < (self.buffer if self.buffer > 1 else wanted) and (row := self._next()) is not _END:
            rows.append(row)
        if self.buffer > 1 and rows:
            order = _shuffle(len(rows), self.seed, self.epoch, start, self.shard, self._cuts)
            rows = [rows[index] for index in order.tolist()]
        self._waiting = rows[::-1]
        return bool(rows)

    def _next(self) -> Any:
        # Every shard opens on the same keys: a stream may shuffle its files before it takes its own.
        opening, is_first = self.read < _OPENING_ROWS, self._iterator is None
        if self.read == _OPENING_ROWS and self.shard:
            self._by_pass.part_from_other_shards(make_key("stream", self.seed, self.epoch, self.shard))
        try:
            if self._iterator is None:
                seed_host(make_key("stream", self.seed, self.epoch))
                self._iterator = iter(self.stream)
            seed_host(
                make_key("stream row", self.seed, self.epoch, self.read, 0 if opening else self.shard), self._row_owner
            )
            row = next(self._iterator, _END)
        except Exception as error:
            fault = RowFault(f"Row {self.read} of the stream", error, is_users_code=True)
            raise fault.error("or skip such rows inside the stream") from error
        if is_first:
            self._by_pass.note_first_row()
        if row is _END:
            self._iterator = iter(())
            return row
        if opening:
            self.opening.append(digest(row))
        self.read += 1
        return row

    def close(self) -> None:
        """Rewinds a stream that has state, so that each pass depends on its epoch alone."""
        self._iterator = None
        self.stream.restore(self._starting_state)
