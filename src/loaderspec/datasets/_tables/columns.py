"""A table's columns as NumPy arrays, or as values with offsets, without changing any value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from loaderspec._errors import DataError
from loaderspec._formats.arrow import is_list, is_number, is_text, list_offsets
from loaderspec.specs._batch.joining import ragged_places


class Lists(NamedTuple):
    values: np.ndarray
    offsets: np.ndarray


Column = np.ndarray | Lists


def plain_array(array: Any) -> Any:
    array = (
        (array.chunk(0) if array.num_chunks == 1 else array.combine_chunks())
        if isinstance(array, pa.ChunkedArray)
        else array
    )
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def nulls_error(name: str) -> DataError:
    return DataError(
        f"Column {name!r} has nulls, and no value can stand for one unasked. Add a FillNull transform for it."
    )


def to_column(name: str, array: Any, shape: tuple[int, ...] | None) -> Column:
    """`shape` is what a schema file fixes for a list."""
    levels = []
    while is_list(array.type):
        if array.null_count:
            raise nulls_error(name)
        levels.append((list_offsets(array), getattr(array.type, "list_size", None)))
        array = array.flatten()
    if not is_number(array.type):
        raise _type_error(name, array.type)
    if array.null_count and not pa.types.is_floating(array.type):
        raise nulls_error(name)
    values = array.to_numpy(zero_copy_only=False)
    if not levels:
        return values
    sizes = [size for _, size in levels]
    if None in sizes and shape is not None:
        sizes = list(shape) if len(levels) == len(shape) else [int(np.prod(shape))]
        if len(sizes) != len(levels) or any(
            (np.diff(offsets) != size).any() for (offsets, _), size in zip(levels, sizes)
        ):
            raise DataError(
                f"Column {name!r} has a row that is not of the schema's shape {shape}. Mend the schema file."
            )
    if None not in sizes:
        return values.reshape(len(levels[0][0]) - 1, *(shape or sizes))
    if None in sizes[1:]:
        raise DataError(
            f"Column {name!r} holds lists of lists. Add a Flatten transform for it, or leave it out of columns."
        )
    offsets = levels[0][0].astype(np.int64)
    return Lists(values.reshape(-1, *sizes[1:]), offsets - offsets[0])


def _type_error(name: str, kind: Any) -> DataError:
    if is_text(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        fix = "Add a Categorify transform for it"
    elif pa.types.is_null(kind):
        fix = "Add a FillNull transform for it"
    elif pa.types.is_nested(kind):
        fix = "Write its parts as columns of their own"
    else:
        fix = "Add a Cast transform for it"
    return DataError(f"Column {name!r} holds {kind}, which a tensor cannot. {fix}, or leave it out of columns.")


def take(column: Column, rows: np.ndarray) -> Column:
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    starts = column.offsets.take(rows)
    places, offsets = ragged_places(starts, column.offsets[1:].take(rows) - starts)
    return Lists(column.values.take(places, axis=0), offsets)


def joined(stretches: Sequence[tuple[Any, int, int]]) -> Column:
    """A copy of rows `start` to `stop` of each column, end to end."""
    if isinstance(stretches[0][0], np.ndarray):
        return np.concatenate([column[start:stop] for column, start, stop in stretches])
    values, offsets, total = [], [np.zeros(1, np.int64)], 0
    for column, start, stop in stretches:
        first, last = column.offsets[start], column.offsets[stop]
        values.append(column.values[first:last])
        offsets.append(column.offsets[start + 1 : stop + 1] + (total - first))
        total += last - first
    return Lists(np.concatenate(values), np.concatenate(offsets))
