"""Which of a dataset's rows follow one another: in time, and in the files."""

from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError
from loaderspec._operations.values import Selector, check_not_too_many, row_values
from loaderspec._records import is_text, times_in
from loaderspec.specs._contract import Dataset, View, name_row
from loaderspec.specs._order import group_by, part_of

# As a time, this stands for the rows' own order.
ROW_NUMBER = "row number"
_DATES = "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y", "%Y-%m"
_CLOCKS = "", " %H:%M", " %H:%M:%S"


class Places(NamedTuple):
    """Where a dataset's rows are stored.

    Attributes:
        files: For each row, a number that stands for its file.
        numbers: For each row, a number that is one more than another's only if the row is stored right after that.
        is_split: Whether a `split` has left out any rows.
    """

    files: np.ndarray
    numbers: np.ndarray
    is_split: bool


def row_places(dataset: Dataset) -> Places:
    """Follows every row down through the operations, to where it is stored."""
    check_not_too_many(dataset, "Finding neighbours")
    rows = np.arange(len(dataset))
    beneath = dataset.rows_beneath(rows) if isinstance(dataset, View) else None
    if not isinstance(dataset, View) or beneath is None or len(beneath) != len(rows):
        numbers, bounds = dataset.stored_rows(rows), dataset.file_bounds()
        return Places(np.zeros(len(rows), np.int64) if bounds is None else part_of(bounds, numbers), numbers, False)
    files, numbers, is_split, next_file, next_number = np.empty_like(rows), np.empty_like(rows), dataset.is_split, 0, 0
    for source, slots in group_by(part_of(dataset.bounds, beneath)):
        inner, own = row_places(dataset.sources[source].dataset), beneath[slots] - dataset.bounds[source]
        files[slots], numbers[slots] = next_file + inner.files[own], next_number + inner.numbers[own]
        next_file, next_number = next_file + inner.files.max() + 1, next_number + inner.numbers.max() + 2
        is_split |= inner.is_split
    return Places(files, numbers, is_split)


def row_times(dataset: Dataset, selector: Selector, option: str) -> np.ndarray:
    """Returns each row's time as a number. It takes numbers, times, and text that can be read in only one way.

    The arguments are those of `row_values`. A row without a time is refused.
    """
    if isinstance(selector, str) and selector == ROW_NUMBER:
        return np.arange(len(dataset))
    values = row_values(dataset, selector, option, as_stored=True)
    if values.dtype.kind not in "iufmM":
        values = _parsed(values, option)
    if (is_missing := ~np.isfinite(values)).any():
        row = name_row(dataset, int(is_missing.argmax()))
        raise DataError(f"{row} has no value for {option}. Give it one, or leave it out with filtered.spec.")
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False)


def _parsed(values: np.ndarray, option: str) -> np.ndarray:
    try:
        cells = pa.array(values.astype(str) if values.dtype.kind == "S" else values, from_pandas=True)
        times = (
            _only_reading(cells.cast(pa.string())) if is_text(cells.type) or pa.types.is_binary(cells.type) else cells
        )
    except pa.ArrowException:
        times = None
    if times is None or (found := times.to_numpy(zero_copy_only=False)).dtype.kind not in "iufmM":
        raise DataError(
            f"{option} gives values such as {values[0]!r:.40}, whose order in time is not known. Give numbers, or "
            "times that are all written alike, as in 2024-12-31 or 2024-12-31T23:59:59."
        )
    return found


def _only_reading(texts: pa.Array) -> pa.Array | None:
    """Returns the times that texts stand for, unless no form fits all, or both the day and the month may come first."""
    if (times := times_in(texts)) is not None:
        return times
    readings = []
    for date, clock in product(_DATES, _CLOCKS):
        with suppress(pa.ArrowInvalid):
            readings.append(pc.strptime(texts, date + clock, "s"))
    return readings[0] if len(readings) == 1 else None
