"""Decoded rows by column: NumPy arrays, or values with offsets where the rows differ in length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loaderspec.specs._batch import Ragged, empty
from loaderspec.specs._order import Stretch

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


class Shuffled(NamedTuple):
    """A piece of a block with its rows in the order of the batches, so that a batch is only slices of such pieces.

    Columns of single numbers lie in one matrix for each type, so that they are copied together.

    Attributes:
        matrices: By the type of their batches: those columns' names, and a row for each, in as few bytes as they need.
    """

    names: list[str]
    matrices: dict[np.dtype, tuple[list[str], np.ndarray]]
    others: Columns


def shuffled(columns: Columns, rows: np.ndarray) -> Shuffled:
    by_type: dict[np.dtype, dict[str, np.ndarray]] = {}
    others = {}
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and column.ndim == 1:
            by_type.setdefault(column.dtype, {})[name] = column
        else:
            others[name] = take(column, rows)
    matrices = {dtype: (list(own), _matrix(list(own.values()), rows)) for dtype, own in by_type.items()}
    return Shuffled(list(columns), matrices, others)


def _matrix(columns: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    matrix = empty((len(columns), len(rows)), _narrowest_type(columns))
    for column, out in zip(columns, matrix):
        # With the default mode, NumPy would write to a buffer first.
        column.astype(matrix.dtype, copy=False).take(rows, out=out, mode="clip")
    return matrix


def _narrowest_type(columns: list[np.ndarray]) -> np.dtype:
    """Ids are mostly stored in eight bytes and need fewer."""
    if columns[0].dtype.kind != "i":
        return columns[0].dtype
    # One pass, where the least and the greatest would take two. A negative number sets the highest bit.
    bits = int(np.bitwise_or.reduce([np.bitwise_or.reduce(column) for column in columns]))
    return columns[0].dtype if bits < 0 else np.min_scalar_type(~bits)


def batch_of(pieces: Sequence[Shuffled], stretches: Sequence[Stretch], size: int) -> Columns:
    """The `size` rows that these stretches take of their pieces."""
    first = pieces[0]
    columns: Columns = {}
    for dtype, (names, _) in first.matrices.items():
        matrix = empty((len(names), size), dtype)
        for piece, (_, start, stop, slots) in zip(pieces, stretches):
            matrix[:, slots] = piece.matrices[dtype][1][:, start:stop]
        columns |= dict(zip(names, matrix))
    if first.others:
        slots = np.arange(size)
        places = np.empty(size, np.int64)
        places[np.concatenate([slots[stretch.slots] for stretch in stretches])] = slots
        for name in first.others:
            parts = [(piece.others[name], stretch.start, stretch.stop) for piece, stretch in zip(pieces, stretches)]
            columns[name] = take(joined(parts), places)
    return {name: columns[name] for name in first.names}
