"""A file's rows, and several files' rows end to end."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from loaderspec._storage import File
from loaderspec.specs._order import part_of


class Shard:
    """A file's rows, counted without reading them. A format adds the way to take some."""

    def __init__(self, file: File, rows: int) -> None:
        self.file, self.rows = file, rows

    def block_starts(self) -> np.ndarray:
        """Returns the first row of each run of rows that can only be decoded together."""
        raise NotImplementedError

    def locate(self, row: int, unit: str) -> str:
        return f"{self.file}, {unit} {row}"


_Shard = TypeVar("_Shard", bound=Shard)


class Shards(Generic[_Shard]):
    """Several shards, whose rows are numbered end to end."""

    def __init__(self, parts: Sequence[_Shard]) -> None:
        self.parts, self.files = list(parts), [part.file for part in parts]
        self.bounds = np.cumsum([0, *(part.rows for part in parts)])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def find(self, row: int) -> tuple[_Shard, int]:
        """Returns the shard that holds a row, and the row's number there."""
        part = int(part_of(self.bounds, row))
        return self.parts[part], row - int(self.bounds[part])

    def locate(self, row: int, unit: str = "row") -> str:
        shard, within = self.find(row)
        return shard.locate(within, unit)

    def block_bounds(self) -> np.ndarray:
        """Returns the first row of every block, and the end."""
        starts = [base + part.block_starts() for base, part in zip(self.bounds, self.parts)]
        return np.concatenate([*starts, self.bounds[-1:]])
