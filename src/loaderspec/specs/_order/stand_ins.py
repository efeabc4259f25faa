"""Putting another row in the place of each excluded one, so that no other row moves."""

from collections.abc import Iterator

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._order.hashing import below, make_key
from loaderspec.specs._order.mixing import Mixed
from loaderspec.specs._order.plan import Plan
from loaderspec.specs._order.rows import Rows, part_of
from loaderspec.specs._order.weights import Weighted

_TRIES = 64


class StandIns:
    """Picks a stand-in by the excluded row's key: from its source and class, and if it can from its block.

    A stand-in stays the same as more rows are excluded, unless it is one of them.

    Args:
        excluded: The rows, in ascending order.
    """

    def __init__(self, plan: Plan, excluded: np.ndarray) -> None:
        self._plan, self._excluded = plan, excluded
        self._lengths = plan.lengths().lengths if plan.max_tokens and plan.lengths else None

    def are_excluded(self, rows: np.ndarray) -> np.ndarray:
        return self._excluded.take(self._excluded.searchsorted(rows), mode="clip") == rows

    def put_into(self, rows: Rows, batch_rows: int) -> Rows:
        """Returns the rows with their stand-ins. They belong to a global batch of `batch_rows`."""
        indices = rows.indices
        if not len(slots := np.flatnonzero(self.are_excluded(indices))):
            return rows
        indices = indices.copy()
        indices[slots] = [self.of(int(indices[slot]), int(rows.keys[slot]), batch_rows) for slot in slots]
        return Rows(indices, rows.keys)

    def of(self, row: int, key: int, batch_rows: int) -> int:
        """Returns the stand-in for one row."""
        first, source = _source_of(self._plan, row)
        for candidates in _candidates(source, row - first, key ^ make_key("stand-in")):
            fits = ~self.are_excluded(first + candidates)
            if isinstance(source.draws, Weighted):
                weights, classes, _ = source.draws.rows
                fits &= weights[candidates] > 0
                fits &= True if classes is None else classes[candidates] == classes[row - first]
            if self._lengths is not None and self._plan.max_tokens:
                fits &= self._lengths[first + candidates] <= self._plan.max_tokens // batch_rows
            if fits.any():
                return first + int(candidates[fits.argmax()])
        mix, whose = self._plan.draws, "its dataset"
        if isinstance(mix, Mixed) and mix.names is not None:
            whose = f"source {mix.names[part_of(mix.bounds, row)]}"
        raise DataError(
            f"exclude_rows leaves no row that could stand in for row {row - first} of {whose}: all that are of its "
            "class, or fit in its batch, are excluded too. Drop the source, or use filtered.spec."
        )


def _source_of(plan: Plan, row: int) -> tuple[int, Plan]:
    """Returns the first row and the plan of the innermost source that has this row."""
    first = 0
    while isinstance(plan.draws, Mixed):
        part = int(part_of(bounds := plan.draws.bounds, row - first))
        first, plan = first + int(bounds[part]), plan.draws.parts[part]
    return first, plan


def _candidates(source: Plan, row: int, key: int) -> Iterator[np.ndarray]:
    """Yields rows to try: some of the same block, which is at hand anyway, then some of any, and at last all."""
    tries = np.arange(_TRIES)
    if source.blocks is not None:
        block = part_of(source.blocks.bounds, row)
        start, stop = source.blocks.bounds[block : block + 2].tolist()
        yield start + below(key, tries, stop - start)
    yield (anywhere := below(key, tries + _TRIES, source.size))
    yield np.roll(np.arange(source.size), -int(anywhere[0]))
