"""The sample order: a pure function from (seed, epoch, position) to a row."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from loaderspec.specs._order.course import Course, Epochs, Start
from loaderspec.specs._order.hashing import draw, make_key
from loaderspec.specs._order.permutation import permute
from loaderspec.specs._order.rows import Rows, group_by
from loaderspec.specs._order.seating import InTurns, Seating, seated

ORDER_VERSION = 1
# Steps of this size around a circle never bunch up.
GOLDEN_STEP = 0.6180339887498949


class OrderRequest(NamedTuple):
    """All that an order may depend on, apart from the data.

    Attributes:
        batch_size: It is None for a source within a mixture, which forms no batches of its own.
        each_once: Give every row once, as evaluation needs, whatever weighs the rows or resizes an epoch.
        course: For the outermost mixture of a run that has been steered, or whose stages go by a trainer's clock.
    """

    seed: int
    shuffle: bool
    batch_size: int | None = None
    drop_last: bool = False
    each_once: bool = False
    course: Course | None = None


class OrderName(NamedTuple):
    """Names the order that a saved position belongs to. `detail` may change between two epochs, and `kind` never."""

    kind: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind} at {self.detail}" if self.detail else self.kind


class Share(NamedTuple):
    """Slots `first` to `last` of the global batch that covers positions `start` to `stop` of an epoch."""

    start: int
    stop: int
    first: int
    last: int


def count_steps(rows: int, batch_size: int, drop_last: bool) -> int:
    whole, rest = divmod(rows, batch_size)
    return whole + bool(rest and not drop_last)


class Order:
    """Every row once an epoch, cut into batches of equal size. Other orders override parts of this."""

    # Set where rows are read in blocks. Without it, a batch's rows stand in the order of their positions.
    seating: Seating | None = None
    # The most draws that are sorted together.
    window_rows = 1

    def __init__(self, size: int, request: OrderRequest) -> None:
        self.size, self.request, self.batch_size = size, request, request.batch_size or 1
        self.epochs = Epochs(Start(), size, size)

    @property
    def name(self) -> OrderName:
        """The name that a state saves. It differs between two orders if their positions mean different rows."""
        return OrderName("shuffled" if self.request.shuffle else "sequential")

    @property
    def steps(self) -> int:
        return count_steps(self.size, self.batch_size, self.request.drop_last)

    @property
    def unsorted(self) -> "Order":
        """The order of its draws, before any batching by length."""
        return self

    def start_of(self, epoch: int, step: int, start: int = 0) -> int:
        """Returns the position that is `step` batches after the one that begins at `start`."""
        return min(start + step * self.batch_size, self.size)

    def step_at(self, epoch: int, position: int, start: int = 0) -> int:
        """Counts the batches from the one that begins at `start` up to a position."""
        return -(-(position - start) // self.batch_size)

    def steps_left(self, epoch: int, start: int) -> int:
        """Counts the batches from the one that begins at `start` to the end of the epoch."""
        return count_steps(max(0, self.size - start), self.batch_size, self.request.drop_last)

    def stop_of(self, epoch: int, start: int) -> int | None:
        """Returns where the batch that begins at `start` ends, or None if the epoch is over."""
        stop = start + self.batch_size
        if stop <= self.size:
            return stop
        return None if self.request.drop_last or start >= self.size else self.size

    def drawn_by(self, epoch: int, position: int) -> int:
        """Counts the rows that the run has drawn by a position, with those that are only waiting to be sorted."""
        return self.epochs.drawn_before(epoch) + position

    @property
    def stage_starts(self) -> list[int]:
        """The draws, counted across epochs, from which this order draws by other weights. The first is 0."""
        return [0]

    def key(self, purpose: str, *numbers: int) -> int:
        return make_key(purpose, self.request.seed, *numbers)

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Returns the rows at any positions, whatever the batches."""
        return permute(positions, self.size, self.key("order", epoch)) if self.request.shuffle else positions

    def rows_across_epochs(self, draws: np.ndarray) -> np.ndarray:
        """Returns the rows at `draws`, which are counted through one epoch after another."""
        epochs, positions = np.divmod(draws, self.size)
        rows = np.empty(len(draws), np.int64)
        for epoch, slots in group_by(epochs):
            rows[slots] = self.rows_at(epoch, positions[slots])
        return rows

    def select(self, epoch: int, shares: Sequence[Share]) -> list[Rows]:
        """Returns the rows of several batches at once, which spreads the permutation's fixed cost."""
        if self.seating is None:
            positions = self._positions(shares)
        else:
            before = self.epochs.drawn_before(epoch)
            positions = seated(self.seating, np.array(shares) + [before, before, 0, 0]) - before
        rows = Rows(self.rows_at(epoch, positions), self._keys(epoch, positions), in_order=not self.request.shuffle)
        return [rows[batch] for batch in self._slices(shares)]

    @staticmethod
    def _positions(shares: Sequence[Share]) -> np.ndarray:
        return np.concatenate([np.arange(share.start + share.first, share.start + share.last) for share in shares])

    @staticmethod
    def _slices(shares: Sequence[Share]) -> list[slice]:
        """Returns where each share lies among the `_positions` of them all."""
        ends = accumulate((share.last - share.first for share in shares), initial=0)
        return [slice(a, b) for a, b in pairwise(ends)]

    def _keys(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return draw(self.key("rows", epoch), positions)


class ResizedOrder(Order):
    """Gives epochs of another length: the start of `inner`'s order, or several of its passes, each shuffled anew."""

    def __init__(self, inner: Order, size: int) -> None:
        super().__init__(size, inner.request)
        self.inner, self.passes = inner, -(-size // inner.size)
        self.seating = inner.seating.restarting(size) if isinstance(inner.seating, InTurns) else None

    @property
    def name(self) -> OrderName:
        return self.inner.name

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self.inner.rows_across_epochs(epoch * self.passes * self.inner.size + positions)
