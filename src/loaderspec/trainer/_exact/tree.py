"""The one order in which a global batch's microbatches are summed: a balanced tree, whoever holds its leaves."""

from collections.abc import Callable
from functools import lru_cache
from typing import Generic, TypeVar

from loaderspec.specs._runtime import microbatches_of

_Sum = TypeVar("_Sum")


class PartialSums(Generic[_Sum]):
    """Takes the sums of consecutive spans of `count` microbatches, and adds two as soon as the tree joins them."""

    def __init__(self, count: int, add: Callable[[_Sum, _Sum], _Sum]) -> None:
        self._siblings, self._add = _siblings(count), add
        self.spans: list[range] = []
        self.sums: list[_Sum] = []

    def push(self, span: range, value: _Sum) -> None:
        while self.spans and (self.spans[-1], span) in self._siblings:
            span, value = range(self.spans.pop().start, span.stop), self._add(self.sums.pop(), value)
        self.spans.append(span)
        self.sums.append(value)


@lru_cache(maxsize=64)
def _siblings(count: int) -> frozenset[tuple[range, range]]:
    """Returns the pairs of spans that the tree adds. Its levels are the shares of 2, 4, 8... ranks."""
    worlds = [2**level for level in range(1, (count - 1).bit_length() + 1)]
    return frozenset(
        (microbatches_of(count, rank, world), microbatches_of(count, rank + 1, world))
        for world in worlds
        for rank in range(0, world, 2)
    )


@lru_cache(maxsize=64)
def spans_by_rank(count: int, world_size: int) -> list[list[range]]:
    """Returns the spans of the sums that each rank ends with: one each, if the ranks are a power of two."""
    by_rank = [PartialSums[None](count, lambda *_: None) for _ in range(world_size)]
    for rank, sums in enumerate(by_rank):
        for index in microbatches_of(count, rank, world_size):
            sums.push(range(index, index + 1), None)
    return [sums.spans for sums in by_rank]
