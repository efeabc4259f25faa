"""A table's labels: finding the rows that lack one, and numbering classes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, NotTheRowsFaultError, listing, suggest, warn
from loaderspec._formats import list_offsets
from loaderspec._records import is_list, is_text
from loaderspec.datasets._tables.categories import Categorify, CategoryIds
from loaderspec.datasets._tables.columns import plain_array
from loaderspec.datasets._tables.sources import SomeRows, TableSource
from loaderspec.datasets._tables.transforms import ColumnTransform, leaf_type

# Labels that are taken for missing without asking, so only in these exact spellings: "Na" and "None" are classes.
_NO_LABEL = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "\\N", "?"])


class LabelColumns(NamedTuple):
    """The names of a table's label columns, and the checks that rows have labels.

    Attributes:
        read: Those that batches have.
        unread: Those that are left out for predicting.
        required: Those that every row must have.
        filled: Those that a FillNull names, so that a null has a meaning.
    """

    read: Sequence[str]
    unread: Sequence[str]
    required: Sequence[str]
    filled: Collection[str]

    def check(self, source: TableSource, block: int, arrays: Mapping[str, pa.Array | pa.ChunkedArray]) -> None:
        """Refuses the first row of a block that lacks a label."""
        for name in filter(arrays.__contains__, self.required):
            if len(rows := np.flatnonzero(_lacking(arrays[name], name in self.filled))):
                value = arrays[name][rows[0]].as_py()
                # The row cannot be skipped as a bad one: that would hide the fault, and its whole block fails with it.
                raise NotTheRowsFaultError(
                    f"{source.locate(int(source.bounds[block] + rows[0]))} has no label: its {name!r} is "
                    f"{'empty' if value is None else repr(value):.60}. Set missing_labels to 'skip' to leave such rows "
                    "out, or to 'keep' if that is a class or your loss masks it."
                )

    def check_at_once(self, source: TableSource) -> None:
        """Checks the columns that are small, are known to have nulls, or must be read anyway to find their classes."""
        is_small = len(source.bounds) == 2 and not source.is_fetched
        for name in self.required:
            is_words = is_text(leaf_type(source.schema.field(name).type)) and not source.is_fetched
            if is_small or is_words or (source.has_nulls(name) and name not in self.filled):
                for block in range(len(source.bounds) - 1):
                    self.check(source, block, source.read(block, [name]))

    def rows_with_labels(self, source: TableSource) -> TableSource:
        """Returns the table less the rows that lack any required label. It reads those columns once."""

        def lacking() -> Iterator[np.ndarray]:
            for block in range(len(source.bounds) - 1):
                arrays = source.read(block, self.required).items()
                yield np.any([_lacking(array, name in self.filled) for name, array in arrays], axis=0)

        if not self.required or not (skipped := np.concatenate(list(lacking()))).any():
            return source
        if skipped.all():
            raise DataError(f"{source.place} has no row with {listing(self.required)}. To predict, set labelled=False.")
        warn(f"{source.place}: {skipped.sum()} rows without a label were skipped.")
        return SomeRows(source, np.flatnonzero(~skipped))


def _lacking(column: pa.Array | pa.ChunkedArray, is_filled: bool) -> np.ndarray:
    """Returns for each row whether its label, or any in its list, is null, infinite or a word for a missing value."""
    array = plain_array(column)
    lacking = np.zeros(len(array), bool) if is_filled else np.asarray(array.is_null(nan_is_null=True))
    if is_list(array.type):
        counts = np.append(0, _lacking(array.values, is_filled).cumsum())
        return lacking | (np.diff(counts[list_offsets(array)]) > 0)
    if pa.types.is_floating(array.type):
        return lacking | np.isinf(array.to_numpy(zero_copy_only=False))
    if is_text(array.type) and not is_filled:
        return lacking | np.asarray(pc.is_in(array.cast(pa.large_string()), _NO_LABEL))
    return lacking


class Classes(Categorify):
    """Numbers labels that are text from 0, in sorted order, with no id for a null or for a class that is unknown."""

    def step(self, learned: Sequence[str]) -> ColumnTransform:
        return _ClassNumbers(learned)


class _ClassNumbers(ColumnTransform):
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self._ids = classes, CategoryIds(classes)

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        places = self._ids.places_of(values)
        if places.null_count > values.null_count:
            label = values.filter(places.is_null()).drop_null()[0].as_py()
            raise NotTheRowsFaultError(
                f"The label {label!r} in {name!r} is not one of the training data's classes. "
                f"{suggest(label, self.classes)} Mend it, or list every class in both datasets' categories."
            )
        return places
