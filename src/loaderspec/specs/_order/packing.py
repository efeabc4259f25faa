"""Which examples share a row. The plan follows from their lengths alone, and is a stored format."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from loaderspec.specs._batch import Ragged
from loaderspec.specs._order.hashing import make_key
from loaderspec.specs._order.permutation import sorted_permutation
from loaderspec.specs._order.rows import group_by

PACKING_VERSION = 1
# Examples that are packed among themselves. More would gain under a thousandth of a row's width.
_WINDOW = 1 << 16


def plan_packs(lengths: np.ndarray, width: int, groups: np.ndarray) -> Ragged:
    """Returns each row's examples, ascending, with the rows in the order of their first. No row mixes `groups`."""
    first_of_row = np.empty(len(lengths), np.int64)
    for _, group in group_by(groups):
        windows = -(-len(group) // _WINDOW)
        for window in range(windows):
            # A window takes every nth example, so that it has long and short ones even if the file is sorted.
            examples = group[window::windows]
            shuffled = examples[sorted_permutation(len(examples), make_key("packing"))]
            rows = _row_of_each(lengths[shuffled].clip(min=1), width)
            firsts = np.full(rows.max() + 1, len(lengths))
            np.minimum.at(firsts, rows, shuffled)
            first_of_row[shuffled] = firsts[rows]
    sizes = np.bincount(first_of_row)
    return Ragged.from_lengths(first_of_row.argsort(kind="stable"), sizes[sizes > 0])


def _row_of_each(lengths: np.ndarray, width: int) -> np.ndarray:
    placed = Ragged.of(list(_fill_rows(lengths.tolist(), width)))
    rows = np.empty(len(lengths), np.int64)
    # The nth example of some length takes the nth place that was made for that length.
    row_of_place = np.repeat(np.arange(len(placed)), placed.lengths)
    rows[lengths.argsort(kind="stable")] = row_of_place[placed.values.argsort(kind="stable")]
    return rows


def _fill_rows(lengths: list[int], width: int) -> Iterator[list[int]]:
    """Yields each row's lengths: examples as they come while much room is left, and then those that fit it best."""
    stock, typical, waiting = _Stock(lengths, width), int(np.median(lengths)), lengths[::-1]
    while longest := stock.longest(width):
        # No two of the very long can share a row, so they get the first choice of company.
        row = [stock.take(longest)] if 2 * longest > width else []
        room = width - sum(row)
        while waiting and (not stock.counts[waiting[-1]] or room - waiting[-1] >= typical):
            if stock.counts[length := waiting.pop()]:
                row.append(stock.take(length))
                room -= length
        while length := stock.best_for(room):
            row.append(stock.take(length))
            room -= length
        yield row


class _Stock:
    """The lengths that are left. Each is a set bit of one number, so that a search is one operation on it."""

    def __init__(self, lengths: list[int], width: int) -> None:
        self.counts, self._width = Counter(lengths), width
        self._bits = sum(1 << length for length in self.counts)
        self._mirrored_bits = sum(1 << (width - length) for length in self.counts)

    def take(self, length: int) -> int:
        self.counts[length] -= 1
        if not self.counts[length]:
            self._bits ^= 1 << length
            self._mirrored_bits ^= 1 << (self._width - length)
        return length

    def longest(self, room: int) -> int:
        """Returns the longest length that fits in `room`, or 0 if none does."""
        return _highest_bit(self._bits, up_to=room)

    def best_for(self, room: int) -> int:
        """Returns a length that fills `room`, alone or with one other, or else the longest that fits."""
        if self.counts[room]:
            return room
        with_partner = self._bits & (self._mirrored_bits >> (self._width - room))
        half = room // 2 if self.counts[room // 2] > 1 else (room - 1) // 2
        # The most even pair, which saves the shortest examples for the smallest gaps.
        return _highest_bit(with_partner, up_to=max(0, half)) or self.longest(room)


def _highest_bit(bits: int, up_to: int) -> int:
    return max(0, (bits & ((2 << up_to) - 1)).bit_length() - 1)
