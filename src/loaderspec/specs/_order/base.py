"""The sample order: a pure function from (seed, epoch, position) to a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from loaderspec.specs._order.hashing import draw, make_key
from loaderspec.specs._order.permutation import permute

ORDER_VERSION = 1

# "source" is a part of a mixture, which has no batches of its own.
Mode = Literal["train", "eval", "predict", "source"]


class OrderRequest(NamedTuple):
    """All that an order may depend on, apart from the data."""

    seed: int
    shuffle: bool
    batch_size: int
    drop_last: bool
    mode: Mode = "train"


class Share(NamedTuple):
    """Slots `first` to `last` of the global batch that covers positions `start` to `stop` of an epoch."""

    start: int
    stop: int
    first: int
    last: int

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.start + self.first, self.start + self.last)


@dataclass
class Rows:
    """Rows to read, with what their randomness is keyed by."""

    indices: np.ndarray
    positions: np.ndarray
    epoch_key: int

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, selection: slice | np.ndarray) -> "Rows":
        return Rows(self.indices[selection], self.positions[selection], self.epoch_key)

    @property
    def keys(self) -> np.ndarray:
        """One 64-bit key a row, from (seed, epoch, position)."""
        return draw(self.epoch_key, self.positions)


class Order:
    """Every row once an epoch, cut into batches of equal size. Other orders override parts of this."""

    def __init__(self, size: int, request: OrderRequest) -> None:
        self.size = size
        self.request = request

    @property
    def name(self) -> str:
        """Differs between two orders when a position in one means nothing in the other."""
        return "shuffled" if self.request.shuffle else "sequential"

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.size, self.request.batch_size)
        return whole + bool(rest and not self.request.drop_last)

    def start_of(self, epoch: int, step: int) -> int:
        return min(step * self.request.batch_size, self.size)

    def step_at(self, epoch: int, start: int) -> int:
        return -(-start // self.request.batch_size)

    def stop_of(self, epoch: int, start: int) -> int | None:
        """Where the batch that begins at `start` ends. None when the epoch is over."""
        stop = start + self.request.batch_size
        if stop <= self.size:
            return stop
        return None if self.request.drop_last or start >= self.size else self.size

    def key(self, purpose: str, *numbers: int) -> int:
        return make_key(purpose, self.request.seed, *numbers)

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The rows at any positions, whatever the batches."""
        return permute(positions, self.size, self.key("order", epoch)) if self.request.shuffle else positions

    def rows_across_epochs(self, draws: np.ndarray) -> np.ndarray:
        """The rows at `draws`, counted through one epoch after another."""
        epochs, positions = np.divmod(draws, self.size)
        rows = np.empty(len(draws), np.int64)
        for epoch in np.unique(epochs).tolist():
            chosen = epochs == epoch
            rows[chosen] = self.rows_at(epoch, positions[chosen])
        return rows

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        """The rows of several batches at once, which spreads the permutation's fixed cost."""
        return self.deal(epoch, shares, self.rows_at(epoch, np.concatenate([share.positions for share in shares])))

    def deal(self, epoch: int, shares: Sequence[Share], indices: np.ndarray) -> list[Rows]:
        """Hand the rows of all `shares`, given end to end, to each."""
        key, at, dealt = self.key("rows", epoch), 0, []
        for share in shares:
            count = share.last - share.first
            dealt.append(Rows(indices[at : at + count], share.positions, key))
            at += count
        return dealt


class ResizedOrder(Order):
    """Epochs of another length: the start of `inner`'s order, or several of its passes, each shuffled anew."""

    def __init__(self, inner: Order, size: int) -> None:
        super().__init__(size, inner.request)
        self.inner, self.passes = inner, -(-size // inner.size)

    @property
    def name(self) -> str:
        return self.inner.name

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self.inner.rows_across_epochs(epoch * self.passes * self.inner.size + positions)
