"""Which source each draw of a mixture comes from: exact weights in every stretch, at any draw in constant time.

The sources are halved again and again, and each split deals its draws like a line drawn on a grid. So after any
number of draws a source is within half a row of its share for each split above it. Rounding quotas block by block
would be exact only at the blocks' ends.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

_LARGEST_DENOMINATOR = 2**30


class Stage(NamedTuple):
    start: int
    weights: tuple[float, ...]


def _left_share(weights: Sequence[float], half: int) -> Fraction:
    total = sum(map(Fraction, weights))
    share = sum(map(Fraction, weights[:half])) / total if total else Fraction(0)
    return share.limit_denominator(_LARGEST_DENOMINATOR)


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """The share of every split: all of the weights that the draws depend on."""
    if len(weights) == 1:
        return []
    half = len(weights) // 2
    return [_left_share(weights, half), *shares_of(weights[:half]), *shares_of(weights[half:])]


def _left_count(draws: np.ndarray, weights: Sequence[float], half: int) -> np.ndarray:
    share = _left_share(weights, half)
    whole, rest = np.divmod(draws, share.denominator)
    return whole * share.numerator + (rest * share.numerator + share.denominator // 2) // share.denominator


def deal(draws: np.ndarray, weights: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's source, and how many draws that source has had before it."""
    sources, earlier = np.zeros(len(draws), np.int64), draws.copy()
    if len(weights) > 1 and len(draws):
        half = len(weights) // 2
        before, after = _left_count(np.stack([draws, draws + 1]), weights, half)
        left = after > before
        sources[left], earlier[left] = deal(before[left], weights[:half])
        sources[~left], earlier[~left] = deal((draws - before)[~left], weights[half:])
        sources[~left] += half
    return sources, earlier


def _counts(draws: int, weights: Sequence[float]) -> list[int]:
    if len(weights) == 1:
        return [draws]
    half = len(weights) // 2
    left = int(_left_count(np.array(draws), weights, half))
    return _counts(left, weights[:half]) + _counts(draws - left, weights[half:])


def draws_by_source(draws: int, stages: Sequence[Stage]) -> list[int]:
    """How many of the first `draws` each source has."""
    ends = [min(draws, stage.start) for stage in stages[1:]] + [draws]
    counts = [_counts(max(0, end - stage.start), stage.weights) for stage, end in zip(stages, ends)]
    return list(map(sum, zip(*counts)))


def assign(draws: np.ndarray, stages: Sequence[Stage]) -> tuple[np.ndarray, np.ndarray]:
    """Like `deal`, through stages of different weights."""
    sources, earlier = np.empty((2, len(draws)), np.int64)
    used = np.zeros(len(stages[0].weights), np.int64)
    for stage, following in zip(stages, [*stages[1:], None]):
        chosen = (draws >= stage.start) & (following is None or draws < following.start)
        sources[chosen], within = deal(draws[chosen] - stage.start, stage.weights)
        earlier[chosen] = used[sources[chosen]] + within
        if following is not None:
            used += _counts(following.start - stage.start, stage.weights)
    return sources, earlier
