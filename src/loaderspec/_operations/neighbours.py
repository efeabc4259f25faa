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
_DATES = (
    *("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y-%m", "%Y%m%d"),
    *("%d %b %Y", "%d-%b-%Y", "%b-%d-%Y", "%b %d, %Y", "%b %Y"),
)
_CLOCKS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
# How a date is written as one number, by its number of digits.
_AS_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_YEARS = range(1600, 2400)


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
    if values.dtype.kind in "iuf" and len(values):
        values = _as_dates_if_all_are(values)
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False)


def _as_dates_if_all_are(numbers: np.ndarray) -> np.ndarray:
    """Reads numbers such as 20241231 as dates. As numbers, they would have a gap at the end of each month."""
    ends = [str(int(end)) for end in (numbers.min(), numbers.max())]
    form = _AS_DIGITS.get(len(ends[0]))
    if form is None or len(ends[1]) != len(ends[0]) or any(int(end[:4]) not in _YEARS for end in ends):
        return numbers
    with suppress(pa.ArrowInvalid):
        texts = pa.array(numbers).cast(pa.int64(), safe=True).cast(pa.string())
        dates = pc.strptime(texts, form, "s")
        # strptime forgives a 31 February, and a month of one digit.
        if pc.strftime(dates, form).equals(texts):
            return dates.to_numpy()
    return numbers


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
            "times that are all written alike and leave no doubt which is the month, as in 2024-12-31T23:59:59."
        )
    return found


def _only_reading(texts: pa.Array) -> pa.Array | None:
    """Returns the times that texts stand for, unless no form fits all, or both the day and the month may come first."""
    if (times := times_in(texts)) is not None:
        return times
    for quarter, month in enumerate(("01", "04", "07", "10"), start=1):
        texts = pc.replace_substring_regex(texts, rf"^(\d{{4}})[- ]?Q{quarter}$", rf"\1-{month}")
    readings = []
    for date, clock in product(_DATES, _CLOCKS):
        with suppress(pa.ArrowInvalid):
            readings.append(pc.strptime(texts, date + clock, "s"))
    return readings[0] if len(readings) == 1 else None
