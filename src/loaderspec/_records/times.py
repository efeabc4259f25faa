"""Parses times as ISO 8601 writes them, and counts any time in ticks of a chosen unit."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError

# Nanoseconds in each unit, by NumPy's names.
TIME_UNITS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


class _Spelling(NamedTuple):
    pattern: str
    type: pa.DataType


def _spelling(unit: str, digits: int, is_zoned: bool) -> _Spelling:
    clock = rf"[T ]\d\d:\d\d(:\d\d(\.\d{{1,{digits}}})?)?"
    rest = rf"{clock}(Z|[-+]\d\d(:?\d\d)?)" if is_zoned else f"({clock})?"
    return _Spelling(rf"^\d{{4}}-\d\d-\d\d{rest}$", pa.timestamp(unit, "UTC" if is_zoned else None))


# All cells of a column must have the same one of these, since times with and without a zone cannot be compared.
ISO_TIMES = {
    "time": _spelling("us", 6, is_zoned=False),
    "zoned time": _spelling("us", 6, is_zoned=True),
    "fine time": _spelling("ns", 9, is_zoned=False),
    "fine zoned time": _spelling("ns", 9, is_zoned=True),
}


def parsed_times(texts: pa.Array, kind: str) -> pa.Array:
    """Parses texts as times of that kind, with a null for each that is not one."""
    pattern, time = ISO_TIMES[kind]
    spelled = pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)
    try:
        return spelled.cast(time)
    except pa.ArrowInvalid:
        # Some date does not exist, such as 0000-00-00, and Arrow does not say which.
        if len(texts) == 1:
            return pa.nulls(1, time)
        half = len(texts) // 2
        return pa.concat_arrays([parsed_times(texts[:half], kind), parsed_times(texts[half:], kind)])


def times_in(texts: pa.Array) -> pa.Array | None:
    """Parses texts as times if there are any and all are of one kind, and otherwise returns None."""
    first = texts.drop_null()[:1]
    for kind in ISO_TIMES:
        is_alike = len(first) and not parsed_times(first, kind).null_count
        if is_alike and (times := parsed_times(texts, kind)).null_count == texts.null_count:
            return times
    return None


def unit_of(kind: pa.DataType) -> str | None:
    """Returns the unit in which a type of date, time or duration stores its ticks, or None for any other type."""
    if pa.types.is_date(kind):
        return "D" if pa.types.is_date32(kind) else "ms"
    return getattr(kind, "unit", None)


def ticks_of(times: pa.Array, unit: str, rounds_down: bool) -> pa.Array:
    """Counts times in `unit`, as int64. Instants count from 1970 in UTC, and one without a zone is taken for UTC."""
    ticks = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    stored, wanted = TIME_UNITS[unit_of(times.type) or ""], TIME_UNITS[unit]
    if stored >= wanted:
        return ticks if stored == wanted else pc.multiply_checked(ticks, stored // wanted)
    whole = pc.divide(ticks, wanted // stored)
    rest = pc.subtract(ticks, pc.multiply(whole, wanted // stored))
    if not rounds_down and pc.any(pc.not_equal(rest, 0)).as_py():
        raise DataError(
            f"Some times are finer than a microsecond. Give Cast the unit 'ns' to keep that, or {unit!r} to round down."
        )
    return pc.subtract(whole, pc.less(rest, 0).cast(pa.int64()))
