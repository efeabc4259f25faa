"""What a dataset says of its rows, from which its order follows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._order.base import Order, OrderRequest, ResizedOrder
from loaderspec.specs._order.blocks import Blocks
from loaderspec.specs._order.course import Start
from loaderspec.specs._order.lengths import BucketOrder, BudgetOrder, DrawnBudgetOrder, Lengths
from loaderspec.specs._order.permutation import in_chunks
from loaderspec.specs._order.regrouping import RegroupedFrom


class Draws(Protocol):
    """A rule that draws some rows more often than others in training."""

    @property
    def epoch_size(self) -> int:
        """The draws in an epoch, unless the plan sets another number."""

    @property
    def has_rows_to_draw(self) -> bool:
        """Whether any row that has a weight is left."""

    def order(self, plan: "Plan", request: OrderRequest) -> Order:
        """Returns the order of an epoch's draws, before any batching by length."""

    def among(self, rows: np.ndarray) -> "Draws":
        """Returns the same rule for a dataset that consists of `rows`, which ascend."""

    def taking(self, rows: np.ndarray) -> "Draws":
        """Does what `among` does, for rows in any order."""

    def chances(self) -> np.ndarray:
        """Returns how often each row is drawn, in any unit."""

    def weighed(self, weights: "RowWeights") -> "Draws":
        """Returns this rule with each row's chance multiplied by its weight."""

    def stand_in(self, row: int, chance: float, allowed: np.ndarray | None) -> int:
        """Returns the row that `chance`, from 0 to 1, picks in place of `row`, among those that are `allowed`."""


def _unshared(key: object, rows: int, dtype: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
    return make()


class RowWeights(NamedTuple):
    """A weight for each row. With `classes`, each row's class from 0, all classes then get the same total.

    `share(key, length, dtype, make)` gives the array that `make` returns, made and mapped once for a machine.
    """

    weights: np.ndarray
    classes: np.ndarray | None = None
    share: Callable[[object, int, Any, Callable[[], np.ndarray]], np.ndarray] = _unshared

    def take(self, rows: np.ndarray | slice) -> "RowWeights":
        return self._replace(weights=self.weights[rows], classes=None if self.classes is None else self.classes[rows])

    def balanced(self, chances: np.ndarray | None = None) -> np.ndarray:
        """Returns weights that give all classes the same total, if the rows are already drawn with `chances`."""
        return self.balanced_at(slice(None), self.class_totals(chances))

    def class_totals(self, chances: np.ndarray | None = None) -> np.ndarray:
        if self.classes is None:
            return np.ones(1)
        totals = np.zeros(int(self.classes.max(initial=0)) + 1)
        for part in in_chunks(len(self.weights)):
            weights = self.weights[part].astype(np.float64)
            np.add.at(totals, self.classes[part], weights if chances is None else weights * chances[part])
        return totals

    def balanced_at(self, rows: np.ndarray | slice, class_totals: np.ndarray) -> np.ndarray:
        weights = self.weights[rows].astype(np.float64)
        totals = class_totals[0 if self.classes is None else self.classes[rows]]
        return np.divide(weights, totals, out=np.zeros(len(weights)), where=totals > 0)


@dataclass(frozen=True)
class Plan:
    """The facts about a dataset's rows that decide their order. It holds none of their data.

    Attributes:
        lengths: Gives each row's length, if that is known.
        bucket, max_tokens: Batch rows of similar length; cap a batch's tokens.
        blocks: Set when rows are shuffled block by block.
        unused_blocks: The blocks that are decoded together, of data that is shuffled fully all the same.
        draws: Set when training does not see each row equally often.
        epoch_rows: Set when a training epoch has another number of rows than the dataset.
    """

    size: int
    lengths: Callable[[], Lengths] | None = None
    bucket: bool = False
    max_tokens: int | None = None
    blocks: Blocks | None = None
    unused_blocks: Blocks | None = None
    draws: Draws | None = None
    epoch_rows: int | None = None

    @property
    def epoch_size(self) -> int:
        return self.epoch_rows or (self.size if self.draws is None else self.draws.epoch_size)

    @property
    def sees_each_once(self) -> bool:
        return self.draws is None and self.epoch_size == self.size

    @property
    def has_rows_to_draw(self) -> bool:
        return self.size > 0 and (self.draws is None or self.draws.has_rows_to_draw)

    def chances(self) -> np.ndarray:
        """Returns each row's share of the draws."""
        chances = np.ones(self.size) if self.draws is None else self.draws.chances()
        return chances / (math.fsum(chances) or 1)

    def order(self, request: OrderRequest) -> Order:
        if request.each_once and not self.sees_each_once:
            return replace(self, draws=None, epoch_rows=None).order(request)
        if request.batch_size is not None and self.lengths is None and self.max_tokens is not None:
            raise DataError(
                "A source of the mixture has max_tokens, but the lengths of others are not known. Wrap those in "
                "bucketed.spec with their lengths, or leave out max_tokens."
            )
        if request.batch_size is None or self.lengths is None:
            return self._drawn(request)
        if self.max_tokens is not None:
            budget = BudgetOrder if self.sees_each_once else DrawnBudgetOrder
            regroup: Callable[[Order], Order] = partial(budget, rows=self.lengths(), max_tokens=self.max_tokens)
            request = request._replace(drop_last=False)
        elif self.bucket and request.shuffle:
            regroup = partial(BucketOrder, rows=self.lengths())
        else:
            return self._drawn(request)
        drawn = self._drawn(request)
        return regroup(drawn) if drawn.epochs.start == Start() else RegroupedFrom(drawn, regroup)

    def _drawn(self, request: OrderRequest) -> Order:
        if self.draws is not None:
            if not self.draws.has_rows_to_draw:
                raise DataError("Every row that is left has a weight of 0, so none can be drawn. Check the weights.")
            return self.draws.order(self, request)
        order = Order(self.size, request)
        if request.shuffle and self.blocks is not None and self.blocks.number > 1:
            order = self.blocks.ordered(request)
        return order if self.epoch_size == self.size else ResizedOrder(order, self.epoch_size)

    def among(self, rows: np.ndarray) -> "Plan":
        """Returns the plan of a dataset that consists of `rows`, which ascend."""
        lengths = self.lengths
        return replace(
            self,
            size=len(rows),
            lengths=lengths and (lambda: lengths().take(rows)),
            blocks=self.blocks and self.blocks.among(rows),
            draws=self.draws and self.draws.among(rows),
        )

    def taking(self, rows: np.ndarray) -> "Plan":
        """Does what `among` does, for rows in any order and with repeats. Unless they ascend, blocks are lost."""
        if (np.diff(rows) > 0).all():
            return self.among(rows)
        lengths, draws = self.lengths, self.draws and self.draws.taking(rows)
        return Plan(len(rows), lengths and (lambda: lengths().take(rows)), self.bucket, self.max_tokens, draws=draws)

    def replacement(self, row: int, chance: float, batch_rows: int) -> int:
        """Returns the row that `chance`, from 0 to 1, picks for an unreadable one in a batch of `batch_rows`."""
        if self.max_tokens is None or self.lengths is None:
            return self.stand_in(row, chance, None)
        return self.stand_in(row, chance, self.lengths().lengths <= self.max_tokens // batch_rows)

    def stand_in(self, row: int, chance: float, allowed: np.ndarray | None) -> int:
        if self.draws is not None:
            return self.draws.stand_in(row, chance, allowed)
        if allowed is None:
            return int(chance * self.size)
        return int(np.flatnonzero(allowed)[int(chance * np.count_nonzero(allowed))])
