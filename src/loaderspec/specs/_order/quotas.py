"""Which source each draw of a mixture comes from: exact weights in every stretch, at any draw in constant time.

The sources are halved again and again, and each split deals its draws like a line drawn on a grid. So after any
number of draws a source is within half a row of its share for each split above it. Rounding quotas block by block
would be exact only at the blocks' ends.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from loaderspec.specs._order.rows import group_by, part_of

_LARGEST_DENOMINATOR = 2**30


class Stage(NamedTuple):
    """Weights that hold from a draw on. In a spec, `start` may instead be one of Composer's times, such as "9ba"."""

    start: Any
    weights: tuple[float, ...]


class Dealer:
    """Deals draws among sources of fixed weights, by dividing them between the two halves of the sources."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._half = len(weights) // 2
        self._sides = [Dealer(weights[: self._half]), Dealer(weights[self._half :])] if self._half else []
        self.total: Fraction = self._sides[0].total + self._sides[1].total if self._half else Fraction(weights[0])
        share = self._sides[0].total / self.total if self._half and self.total else Fraction(0)
        self._share = share.limit_denominator(_LARGEST_DENOMINATOR)

    def shares(self) -> list[Fraction]:
        """Returns the share of every split. The draws depend on nothing else about the weights."""
        return [self._share, *self._sides[0].shares(), *self._sides[1].shares()] if self._sides else []

    def _to_first_half(self, draws: Any) -> Any:
        """Counts how many of the first `draws` draws go to the first half."""
        part, whole = self._share.as_integer_ratio()
        rounds, rest = divmod(draws, whole)
        return rounds * part + (rest * part + whole // 2) // whole

    def deal(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each draw's source, and how many draws that source has had before it."""
        sources, earlier = np.zeros(len(draws), np.int64), draws.copy()
        if self._sides and len(draws):
            before, after = self._to_first_half(np.stack([draws, draws + 1]))
            is_first = after > before
            sources[is_first], earlier[is_first] = self._sides[0].deal(before[is_first])
            sources[~is_first], earlier[~is_first] = self._sides[1].deal((draws - before)[~is_first])
            sources[~is_first] += self._half
        return sources, earlier

    def counts(self, draws: Any) -> list[Any]:
        """Counts, for each source, how many of the first `draws` draws it has."""
        if not self._sides:
            return [draws]
        first = self._to_first_half(draws)
        return self._sides[0].counts(first) + self._sides[1].counts(draws - first)

    def draws(self, source: int, earlier: np.ndarray) -> np.ndarray:
        """Reverses `deal`: returns the draws that go to a source after it has had so many `earlier` ones."""
        if not self._sides:
            return earlier
        part, whole = self._share.as_integer_ratio()
        if source < self._half:
            rounds, rest = np.divmod(self._sides[0].draws(source, earlier), part)
            return rounds * whole + ((rest + 1) * whole - whole // 2 - 1) // part
        rounds, rest = np.divmod(self._sides[1].draws(source - self._half, earlier), whole - part)
        return rounds * whole + (rest * whole + whole // 2) // (whole - part)


class Quotas:
    """Does what a `Dealer` does, through stages of different weights. A stage costs nothing until it has begun.

    `used` has each source's draws before the first stage. A stage may lack weights for the last sources.
    """

    def __init__(self, stages: Sequence[Stage], used: Sequence[int] | None = None) -> None:
        self.stages, self._starts = stages, np.array([stage.start for stage in stages])
        # For each stage that has been reached: its dealer, and each source's draws before it.
        self._reached = {0: (Dealer(stages[0].weights), np.array(used or [0] * len(stages[0].weights), np.int64))}

    def _stage(self, number: int) -> tuple[Dealer, np.ndarray]:
        for at in range(len(self._reached), number + 1):
            dealer, used = self._reached[at - 1]
            length = self._starts[at] - self._starts[at - 1]
            self._reached[at] = Dealer(self.stages[at].weights), _added(used, np.array(dealer.counts(length)))
        return self._reached[number]

    def deal(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sources, earlier = np.empty((2, len(draws)), np.int64)
        for number, slots in group_by(part_of(self._starts, draws)):
            dealer, used = self._stage(number)
            sources[slots], within = dealer.deal(draws[slots] - self._starts[number])
            earlier[slots] = used[sources[slots]] + within
        return sources, earlier

    def counts(self, draws: np.ndarray) -> np.ndarray:
        """Returns a row for each of `draws`, with the number of earlier draws that each source has had."""
        counts = np.empty((len(draws), len(self._reached[0][1])), np.int64)
        for number, slots in group_by(part_of(self._starts, draws)):
            dealer, used = self._stage(number)
            counts[slots] = _added(used, np.stack(dealer.counts(draws[slots] - self._starts[number]), axis=1))
        return counts

    def counts_at(self, draw: int) -> list[int]:
        """Returns each source's draws before this one, and is quicker than `counts` for one."""
        number = int(part_of(self._starts, draw))
        dealer, used = self._stage(number)
        return _added(used, np.array(dealer.counts(draw - self.stages[number].start))).tolist()

    def draws(self, source: int, earlier: np.ndarray) -> np.ndarray:
        """Reverses `deal`, for draws that `counts` has already been asked about."""
        used = np.array([self._reached[at][1][source] for at in range(len(self._reached))])
        draws = np.empty(len(earlier), np.int64)
        for number, slots in group_by(part_of(used, earlier)):
            draws[slots] = self._starts[number] + self._reached[number][0].draws(source, earlier[slots] - used[number])
        return draws


def _added(used: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Adds counts along their last axis, which may lack the last sources."""
    total = np.tile(used, (*counts.shape[:-1], 1))
    total[..., : counts.shape[-1]] += counts
    return total
