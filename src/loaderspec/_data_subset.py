"""The rows that a `data_subset` such as "0.0-0.2,0.5-0.7" keeps."""

import re

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._order import part_of

# A class that so large a share of the rows can lack is at risk from an ordinary cut.
_SMALLEST_PART = 1 / 20
_LEAST_CHANCE = 0.01


class DataSubset:
    """Numbers the kept rows. Given each row's class in `classes`, it keeps those fractions of every class."""

    def __init__(self, text: str | None, rows: int, place: str, classes: np.ndarray | None = None) -> None:
        self._fractions = _parse_subset(text)
        self.ranges = [range(int(rows * start), int(rows * stop)) for start, stop in self._fractions]
        self.is_by_class = classes is not None and self._fractions != [(0, 1)] and bool((classes != classes[:1]).any())
        if classes is not None and self.is_by_class:
            self.ranges = _ranges_by_class(self._fractions, classes)
        self._bounds = np.cumsum([0, *map(len, self.ranges)])
        self._shifts = np.array([part.start for part in self.ranges]) - self._bounds[:-1]
        if not len(self):
            raise DataError(f"{place}: no rows are left of {rows}. Check the data and data_subset.")

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return indices + self._shifts[part_of(self._bounds, indices)]

    def to_json(self) -> list[list[float]]:
        if self.is_by_class:
            return list(map(list, self._fractions))
        return [[part.start, part.stop] for part in self.ranges]


def is_stored_by_class(labels: np.ndarray) -> bool:
    """Whether each class's rows lie together, or one is absent from a longer stretch than a shuffle would explain.

    It does not depend on the fractions, so that all subsets of one dataset are cut in the same way.
    """
    order, starts, counts = _by_class(labels)
    if len(counts) in (1, len(labels)):
        return False
    if np.count_nonzero(np.diff(labels)) == len(counts) - 1:
        return True
    gaps = np.diff(order, prepend=0)
    gaps[starts] = order[starts]
    longest = np.maximum(np.maximum.reduceat(gaps, starts), len(labels) - order[starts + counts - 1]) / len(labels)
    chances = len(counts) * counts * (1 - longest + 1 / len(labels)) ** (counts - 1)
    return bool(((longest > _SMALLEST_PART) & (chances < _LEAST_CHANCE)).any())


def _by_class(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, class after class; and where in that line each class starts, and how many rows it has."""
    order = classes.argsort(kind="stable")
    _, starts, counts = np.unique(classes[order], return_index=True, return_counts=True)
    return order, starts, counts


def _ranges_by_class(fractions: list[tuple[float, float]], classes: np.ndarray) -> list[range]:
    order, starts, counts = _by_class(classes)

    def cut(fraction: float) -> np.ndarray:
        """For each place in the line, where its class is cut. A class of two rows or more keeps one on either side."""
        spared = (counts > 1) & (0 < fraction < 1)
        return np.repeat(starts + np.rint(counts * fraction).clip(spared, counts - spared), counts)

    places, is_kept = np.arange(len(classes)), np.zeros(len(classes), bool)
    for start, stop in fractions:
        is_kept[order] |= (cut(start) <= places) & (places < cut(stop))
    edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _parse_subset(text: str | None) -> list[tuple[float, float]]:
    kept, previous = [], 0.0
    for part in ("0-1" if text is None else str(text)).split(","):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*-\s*(\d+\.?\d*|\.\d+)\s*", part)
        if not match or not previous <= float(match[1]) < float(match[2]) <= 1:
            raise DataError(
                f"data_subset {text!r}: {part!r} is not a range that follows the one before, within 0 to 1. "
                'Write ascending ranges such as "0.0-0.2,0.5-0.7".'
            )
        previous = float(match[2])
        kept.append((float(match[1]), previous))
    return kept
