"""Steps to leave out of a run."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from loaderspec._errors import DataError, check_count


class Skips(NamedTuple):
    """Step numbers, from 0 and across epochs."""

    ranges: tuple[range, ...] = ()
    # Set when a trainer cuts epochs short.
    epoch_steps: int | None = None

    @classmethod
    def of(cls, steps: Iterable[int | str | range]) -> "Skips":
        if isinstance(steps, (int, str)):
            raise DataError(f"skip_steps must be a list, such as [{steps!r}].")
        ranges = []
        for item in steps:
            if isinstance(item, str):
                match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", item)
                if not match or int(match[2] or match[1]) < int(match[1]):
                    raise DataError(f'skip_steps: {item!r} is not a step, or a range such as "200-210".')
                item = range(int(match[1]), int(match[2] or match[1]) + 1)
            ranges.append(
                item if isinstance(item, range) else range(check_count("A skipped step", item, least=0), item + 1)
            )
        return cls(tuple(ranges))

    def has(self, epoch: int, step: int, steps: int | None) -> bool:
        """Without a length for the epochs, only the first one's steps have numbers."""
        length = self.epoch_steps or steps
        if step >= (length or step + 1) or (length is None and epoch):
            return False
        return any(epoch * (length or 0) + step in skipped for skipped in self.ranges)
