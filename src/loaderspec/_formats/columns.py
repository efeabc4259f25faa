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

    Columns of single numbers lie in as few bytes as they need. Alike ones share a matrix, and are copied together.
    """

    dtypes: dict[str, np.dtype]
    matrices: dict[tuple[str, ...], np.ndarray]
    others: Columns


def shuffled(columns: Columns, rows: np.ndarray) -> Shuffled:
    alike: dict[tuple[np.dtype, np.dtype], dict[str, np.ndarray]] = {}
    piece = Shuffled({}, {}, {})
    for name, column in columns.items():
        piece.dtypes[name] = (column.values if isinstance(column, Ragged) else column).dtype
        if isinstance(column, np.ndarray) and column.ndim == 1:
            alike.setdefault((column.dtype, _narrowest_type(column)), {})[name] = column
        else:
            piece.others[name] = take(column, rows)
    for (_, dtype), own in alike.items():
        matrix = piece.matrices[tuple(own)] = empty((len(own), len(rows)), dtype)
        for column, out in zip(own.values(), matrix):
            # With the default mode, NumPy would write to a buffer first.
            column.astype(dtype, copy=False).take(rows, out=out, mode="clip")
    return piece


def _narrowest_type(column: np.ndarray) -> np.dtype:
    """Ids are mostly stored in eight bytes and need fewer."""
    # One pass, where the least and the greatest would take two. A negative number sets the highest bit.
    bits = int(np.bitwise_or.reduce(column)) if column.dtype.kind == "i" else -1
    return column.dtype if bits < 0 else np.min_scalar_type(~bits)


def batch_of(pieces: Sequence[Shuffled], stretches: Sequence[Stretch], size: int) -> Columns:
    """The `size` rows that these stretches take of their pieces."""
    first = pieces[0]
    matrices = {names: empty((len(names), size), first.dtypes[names[0]]) for names in first.matrices}
    columns: dict[str, Any] = {name: row for names, matrix in matrices.items() for name, row in zip(names, matrix)}
    for piece, (_, start, stop, slots) in zip(pieces, stretches):
        for names, matrix in piece.matrices.items():
            if names in matrices:
                matrices[names][:, slots] = matrix[:, start:stop]
            else:
                for name, row in zip(names, matrix):
                    columns[name][slots] = row[start:stop]
    if first.others:
        numbers, places = np.arange(size), np.empty(size, np.int64)
        places[np.concatenate([numbers[stretch.slots] for stretch in stretches])] = numbers
        for name in first.others:
            parts = [(piece.others[name], stretch.start, stretch.stop) for piece, stretch in zip(pieces, stretches)]
            columns[name] = take(joined(parts), places)
    return {name: columns[name] for name in first.dtypes}
