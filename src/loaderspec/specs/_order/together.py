"""Drawing the classes in turn, and several rows of each side by side, for losses that compare a batch's rows."""

from dataclasses import dataclass, replace

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._batch import offsets_of
from loaderspec.specs._order.base import Order, OrderName, OrderRequest
from loaderspec.specs._order.permutation import permute
from loaderspec.specs._order.plan import Draws, Plan, RowWeights
from loaderspec.specs._order.rows import group_by

_OUTERMOST = "Put weighted.spec with together around all else, and leave out weights, bucketing and max_tokens"


def drawn_together(plan: Plan, classes: np.ndarray, together: int, epoch_rows: int | None) -> Plan:
    if plan.draws is not None:
        raise DataError(f"together draws every class equally often, so its source can have no weights. {_OUTERMOST}.")
    if plan.blocks is not None:
        raise DataError('together takes rows from all over the data, which is read in blocks. Give it order="full".')
    return replace(plan, draws=Together(classes, together), epoch_rows=epoch_rows or plan.epoch_rows)


@dataclass(frozen=True)
class Together:
    classes: np.ndarray
    count: int

    @property
    def epoch_size(self) -> int:
        return max(self.count, len(self.classes) - len(self.classes) % self.count)

    @property
    def has_rows_to_draw(self) -> bool:
        return len(self.classes) > 0

    def order(self, plan: Plan, request: OrderRequest) -> Order:
        if request.batch_size is None or plan.bucket or plan.max_tokens is not None:
            raise DataError(
                f"A mixture, or batching by length, would part the rows that are drawn together. {_OUTERMOST}."
            )
        for name, size in ("batch size", request.batch_size), ("number of rows in an epoch", plan.epoch_size):
            if size % self.count:
                raise DataError(
                    f"The {name}, {size}, would part rows that are drawn together. Make it a multiple of {self.count}."
                )
        return _TogetherOrder(self.classes, self.count, plan.epoch_size, request)

    def among(self, rows: np.ndarray) -> Draws:
        return Together(self.classes[rows], self.count)

    taking = among

    def chances(self) -> np.ndarray:
        return 1 / np.bincount(self.classes)[self.classes]

    def weighed(self, weights: RowWeights) -> Draws:
        raise DataError(f"Rows that are drawn together cannot be weighted again. {_OUTERMOST}.")

    def stand_in(self, row: int, chance: float, allowed: np.ndarray | None) -> int:
        alike = np.flatnonzero((self.classes == self.classes[row]) & (True if allowed is None else allowed))
        return int(alike[int(chance * len(alike))]) if len(alike) else row


class _TogetherOrder(Order):
    """In each round every class has one turn. A class goes through all its rows, shuffled, before any comes again."""

    def __init__(self, classes: np.ndarray, count: int, size: int, request: OrderRequest) -> None:
        super().__init__(size, request)
        self._count, self._by_class = count, classes.argsort(kind="stable")
        self._bounds = offsets_of(np.unique(classes, return_counts=True)[1])

    @property
    def name(self) -> OrderName:
        return OrderName(f"{super().name} by class, {self._count} rows together, {self.size} rows an epoch")

    def _shuffled(self, places: np.ndarray, size: int, purpose: str, *numbers: int) -> np.ndarray:
        return permute(places, size, self.key(purpose, *numbers)) if self.request.shuffle else places

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        turns, seats = np.divmod(epoch * self.size + positions, self._count)
        rounds, places = np.divmod(turns, len(self._bounds) - 1)
        classes, rows = np.empty_like(places), np.empty(len(positions), np.int64)
        for number, slots in group_by(rounds):
            classes[slots] = self._shuffled(places[slots], len(self._bounds) - 1, "classes", number)
        for number, slots in group_by(classes):
            first, size = int(self._bounds[number]), int(self._bounds[number + 1] - self._bounds[number])
            passes, groups = np.divmod(rounds[slots], -(-size // self._count))
            # A class's last group is filled up from its first rows.
            within = (groups * self._count + seats[slots]) % size
            for each, own in group_by(passes):
                rows[slots[own]] = self._by_class[first + self._shuffled(within[own], size, "of a class", number, each)]
        return rows
