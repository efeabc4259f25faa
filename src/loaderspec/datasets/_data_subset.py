"""The rows that a `data_subset` such as "0.0-0.2,0.5-0.7" keeps."""

import re

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._order import part_of


class DataSubset:
    def __init__(self, text: str | None, rows: int, place: str) -> None:
        self.ranges = _parse_subset(text, rows)
        self._bounds = np.cumsum([0, *map(len, self.ranges)])
        self._shifts = np.array([part.start for part in self.ranges]) - self._bounds[:-1]
        if not len(self):
            raise DataError(f"{place}: no rows are left of {rows}. Check the data and data_subset.")

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return indices + self._shifts[part_of(self._bounds, indices)]

    def to_json(self) -> list[list[int]]:
        return [[part.start, part.stop] for part in self.ranges]


def _parse_subset(text: str | None, rows: int) -> list[range]:
    kept, previous = [], 0.0
    for part in ("0-1" if text is None else str(text)).split(","):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*-\s*(\d+\.?\d*|\.\d+)\s*", part)
        if not match or not previous <= float(match[1]) < float(match[2]) <= 1:
            raise DataError(
                f"data_subset {text!r}: {part!r} is not a range that follows the one before, within 0 to 1. "
                'Write ascending ranges such as "0.0-0.2,0.5-0.7".'
            )
        previous = float(match[2])
        kept.append(range(int(rows * float(match[1])), int(rows * previous)))
    return kept
