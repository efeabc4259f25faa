"""Decoded rows by column: NumPy arrays, or values with offsets where the rows differ in length."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderspec.specs._batch import Ragged

Column = np.ndarray | Ragged
Columns = dict[str, Column]


def take(column: Column, rows: np.ndarray) -> Column:
    return column.take(rows) if isinstance(column, Ragged) else column.take(rows, axis=0)


def taken(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}


def joined(stretches: Sequence[tuple[Any, int, int]]) -> Column:
    """Returns a copy of rows `start` to `stop` of each column, end to end."""
    if isinstance(stretches[0][0], Ragged):
        return Ragged.joined(stretches)
    return np.concatenate([column[start:stop] for column, start, stop in stretches])
