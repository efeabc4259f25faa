"""A stream's rows in their seeded order, from any position."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import IterableDataset

from loaderspec._errors import DataError
from loaderspec.specs._contract.fingerprint import digest
from loaderspec.specs._contract.reading import UnreadableRowError
from loaderspec.specs._contract.seeding import seed_host
from loaderspec.specs._order.hashing import make_key
from loaderspec.specs._order.permutation import permutation

SHUFFLE_BUFFER = 1024
# Ranks compare this many rows to find out whether they read the same stream.
_OPENING_ROWS = 8
_END = object()


class Stream(IterableDataset[Any]):
    """An iterable, or a function that returns one, and how to share and shuffle it."""

    is_claimed = False

    def __init__(self, source: Any, sharded: bool = False, shuffle_buffer: int = SHUFFLE_BUFFER) -> None:
        self.source, self.sharded, self.shuffle_buffer = source, sharded, shuffle_buffer

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source if isinstance(self.source, Iterable) else self.source())

    def claim(self) -> None:
        """Called before each pass: an iterator that was read from would go on where it was left."""
        if isinstance(self.source, Iterator) and not self.has_state and not isinstance(self.source, IterableDataset):
            if self.is_claimed:
                raise DataError("A generator runs only once, and this one has begun. Pass the function that makes it.")
            self.is_claimed = True

    def __getattr__(self, name: str) -> Any:
        if name in ("count_rows", "count_tokens", "count_loss_tokens", "fingerprint", "learned", "is_endless"):
            return getattr(self.source, name)
        raise AttributeError(name)

    @property
    def size(self) -> int | None:
        try:
            return len(self.source) if isinstance(self.source, Sized) and not self.sharded else None
        except (TypeError, NotImplementedError):
            return None

    @property
    def has_state(self) -> bool:
        try:
            inspect.signature(self.source.state_dict).bind()
        except (AttributeError, TypeError):
            return False
        return hasattr(self.source, "load_state_dict")


class StreamRows:
    """Shuffles one whole buffer at a time, so that the stream's state at a buffer's start is all a resume needs."""

    def __init__(self, stream: Stream, seed: int, epoch: int, buffer: int, shard: int) -> None:
        self.stream, self.seed, self.epoch, self.buffer, self.shard = stream, seed, epoch, buffer, shard
        self.has_state = stream.has_state
        self.taken = self.read = 0
        self.opening: list[str] = []
        self._waiting: list[Any] = []
        self._iterator: Iterator[Any] | None = None
        # A Hugging Face stream reports where its last reader stopped, but starts over unless it is given a state.
        self._initial_state = None if hasattr(stream.source, "cast_column") else self._own_state()
        self._buffer_start: dict[str, Any] = {}

    def _own_state(self) -> Any:
        return copy.deepcopy(self.stream.source.state_dict()) if self.has_state else None

    def go_to(self, rows: int, bookmark: dict[str, Any] | None) -> None:
        if hasattr(self.stream.source, "set_epoch"):
            self.stream.source.set_epoch(self.epoch)
        # The state from before the first row is older than `set_epoch`, and would undo it.
        if bookmark is not None and bookmark["read"] and self.has_state:
            self.stream.source.load_state_dict(copy.deepcopy(bookmark["state"]))
            self.taken = self.read = bookmark["read"]
        while self.taken < rows:
            if not self.take(min(rows - self.taken, SHUFFLE_BUFFER)):
                raise DataError(
                    f"The stream ended after {self.taken} rows, before the resume position of {rows}. "
                    "Restore the data, or start a new epoch."
                )

    def bookmark(self) -> dict[str, Any] | None:
        if not self.has_state:
            return None
        return self._buffer_start if self._waiting else {"read": self.read, "state": self._own_state()}

    def take(self, count: int) -> list[Any]:
        """The next `count` rows, or fewer at the end."""
        rows: list[Any] = []
        while len(rows) < count and (self._waiting or self._refill(count - len(rows))):
            rows.append(self._waiting.pop())
        self.taken += len(rows)
        return rows

    def _refill(self, wanted: int) -> bool:
        start = self.read
        self._buffer_start = {"read": start, "state": self._own_state() if start else None}
        rows: list[Any] = []
        while len(rows) < (self.buffer if self.buffer > 1 else wanted) and (row := self._next()) is not _END:
            rows.append(row)
        if self.buffer > 1 and rows:
            order = permutation(len(rows), make_key("buffer", self.seed, self.epoch, start, self.shard))
            rows = [rows[index] for index in order.tolist()]
        self._waiting = rows[::-1]
        return bool(rows)

    def _next(self) -> Any:
        # Every shard opens on the same keys: a stream may shuffle its files before it takes its own.
        opening = self.read < _OPENING_ROWS
        try:
            if self._iterator is None:
                seed_host(make_key("stream", self.seed, self.epoch))
                self._iterator = iter(self.stream)
            seed_host(make_key("stream row", self.seed, self.epoch, self.read, 0 if opening else self.shard))
            row = next(self._iterator, _END)
        except Exception as error:
            raise UnreadableRowError(
                f"Row {self.read} of the stream could not be read: {type(error).__name__}: {error}. "
                "Repair the data, or skip such rows inside the stream."
            ) from error
        if row is _END:
            self._iterator = iter(())
            return row
        if opening:
            self.opening.append(digest(row))
        self.read += 1
        return row

    def close(self) -> None:
        """Rewind a stream that has state, so that each pass depends on its epoch alone."""
        self._iterator = None
        if self.has_state:
            self.stream.source.load_state_dict(self._initial_state)
