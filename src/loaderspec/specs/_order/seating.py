"""Where in its global batch each draw sits, so that a rank's slice keeps to the same few blocks.

Draws are dealt to benches, each of one lane or of a pair. A batch is sorted by the place of each draw's bench, and on a
bench the two lanes alternate. A rank finds its slice by counting, and so never lists the rows of the other ranks.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from loaderspec.specs._batch import offsets_of, ragged_places

_COUNTS_AT_ONCE = 1 << 20


class Seating(Protocol):
    """Deals draws, counted through all epochs, to benches. `places` has each bench's place in a batch, from 0 to 1."""

    places: np.ndarray

    def counts(self, draws: np.ndarray) -> np.ndarray:
        """Returns a row for each of `draws`, with the number of earlier draws that each bench has had."""

    def draws(self, benches: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Returns the draw that goes to each of `benches` after it has had so many `earlier` ones."""


class InTurns:
    """Each bench in turn takes a draw, and then each that has two lanes takes another.

    So a batch that the machines divide evenly gives each the same benches every time. The turns start anew after each
    of the `periods`.
    """

    def __init__(self, places: np.ndarray, widths: np.ndarray, periods: Sequence[int] = ()) -> None:
        self.places, self._widths, self._periods = places, widths, tuple(periods)
        lanes, is_pair = int(widths.sum()), widths == 2
        # The turn of each bench's first lane, and of its second. One that it lacks never comes.
        seconds = np.where(is_pair, len(widths) - 1 + is_pair.cumsum(), lanes)
        self._turns = np.stack([np.arange(len(widths)), seconds])
        # From the longest: a period, and the draws that each bench has in it.
        self._cycles = [(lanes, widths)]
        for period in periods:
            self._cycles.insert(0, (period, self.counts(np.array([period]))[0]))

    def restarting(self, period: int) -> "InTurns":
        """Returns the same seating for epochs of `period` draws, each of which begins as this one does."""
        return InTurns(self.places, self._widths, (*self._periods, period))

    def counts(self, draws: np.ndarray) -> np.ndarray:
        counts = np.zeros((len(draws), len(self.places)), np.int64)
        for period, in_period in self._cycles:
            whole, draws = np.divmod(draws, period)
            counts += whole[:, None] * in_period
        return counts + (draws[:, None] > self._turns[0]) + (draws[:, None] > self._turns[1])

    def draws(self, benches: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        draws = np.zeros_like(earlier)
        for period, in_period in self._cycles:
            whole, earlier = np.divmod(earlier, in_period[benches])
            draws += whole * period
        return draws + self._turns[earlier, benches]

    def runs(self, start: int, stop: int, first: int, last: int) -> Iterator[tuple[int, int, range]]:
        """Yields each turn that fills some of the slots `first` to `last` of a batch within the first period.

        With the turn come the first round in which it fills one of those slots, and all of them that it fills.
        """
        before, after = self.counts(np.array([start, stop])).tolist()
        slot = -first
        for bench in self.places.argsort(kind="stable").tolist():
            width, end = int(self._widths[bench]), slot + after[bench] - before[bench]
            slots = range(max(0, slot), min(last - first, end))
            for own in filter(None, (slots[member::width] for member in range(width))):
                rounds, member = divmod(before[bench] + own.start - slot, width)
                yield int(self._turns[member, bench]), rounds, own
            slot = end


def spread_turns(count: int) -> np.ndarray:
    """Orders the numbers below `count` as 0, 4, 2, 6, 1, 5, 3, 7, so that any run of them is spread evenly."""
    return np.argsort([f"{turn:032b}"[::-1] for turn in range(count)]).argsort()


def seated(seating: Seating, batches: np.ndarray) -> np.ndarray:
    """Returns the draws in a slice of each of `batches`, end to end. Each row of that array is a `Share`."""
    by_place, found = seating.places.argsort(kind="stable"), []
    at_once = max(1, _COUNTS_AT_ONCE // len(by_place))
    for at in range(0, len(batches), at_once):
        starts, stops, firsts, lasts = batches[at : at + at_once].T
        before, after = (seating.counts(draws)[:, by_place].ravel() for draws in (starts, stops))
        # The batches' slots are numbered end to end, and so are their benches.
        ends = np.cumsum(after - before)
        slots = ragged_places(offsets_of(stops - starts)[:-1] + firsts, lasts - firsts)[0]
        benches = ends.searchsorted(slots, "right")
        found.append(seating.draws(by_place[benches % len(by_place)], after[benches] - (ends[benches] - slots)))
    return np.concatenate(found)
