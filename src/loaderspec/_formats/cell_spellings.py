"""How the cells of delimited text spell numbers and missing values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
# In a column of numbers or times these stand for no value, in any letter case. In a column of text they are words.
# Fingerprints record whether a column has one of the marks, which is why those are listed apart.
NULL_MARKS = ("?", "\\n", "<na>", "nat", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!")
NULLS = ("", "na", "n/a", "#n/a", "null", "none", "nan", *NULL_MARKS)
# From here on a float would round a whole number.
_LEAST_LONG_NUMBER = 10**15
_ZERO, _NINE, _MINUS = b"09-"


def plain_numbers(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Casts text to numbers without a regular expression, or returns None if any cell needs a closer look.

    Each cell must be null, or a number below 10^15 that begins with a digit or a minus, and is no code such as 007.
    """
    present = cells.drop_null() if cells.null_count else cells
    if not len(present):
        return cells.cast(kind)
    offsets = np.frombuffer(present.buffers()[1], np.int32)[present.offset :][: len(present) + 1]
    if not (offsets[1:] > offsets[:-1]).all():
        return None
    data, ends = np.frombuffer(present.buffers()[2], np.uint8), offsets[1:]
    starts = offsets[:-1].astype(np.int64)
    starts += data.take(starts) == _MINUS
    first, second = data.take(starts, mode="clip"), data.take(starts + 1, mode="clip")
    goes_on_after_zero = (first == _ZERO) & (starts + 1 < ends) & (second != ord("."))
    if ((first < _ZERO) | (first > _NINE) | goes_on_after_zero).any():
        return None
    try:
        numbers = cells.cast(kind)
    except pa.ArrowInvalid:
        return None
    return numbers if all(abs(end) < _LEAST_LONG_NUMBER for end in pc.min_max(numbers).as_py().values()) else None
