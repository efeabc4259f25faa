"""Compares the units of NetCDF's arrays, and converts between times such as "hours since 1900-01-01"."""

import re
from datetime import date
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

# Each tick's length in seconds. Months and years are left out, since their lengths vary.
_TICKS = {
    name: seconds
    for names, seconds in {
        "days day d": Fraction(86400),
        "hours hour hrs hr h": Fraction(3600),
        "minutes minute mins min": Fraction(60),
        "seconds second secs sec s": Fraction(1),
        "milliseconds millisecond ms": Fraction(1, 10**3),
        "microseconds microsecond us": Fraction(1, 10**6),
        "nanoseconds nanosecond ns": Fraction(1, 10**9),
    }.items()
    for name in names.split()
}
_TIME = re.compile(
    r"(?P<tick>\w+) since (?P<year>\d+)-(?P<month>\d+)-(?P<day>\d+)"
    r"(?:[ t](?P<hour>\d+)(?::(?P<minute>\d+)(?::(?P<second>\d+(?:\.\d+)?))?)?)?"
    r" ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?)?"
    r"(?: \((?P<calendar>\w+)\))?"
)
# The days of each month, in the calendars whose years are all alike.
_MONTHS = {
    "noleap": (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31),
    "all_leap": (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31),
    "360_day": (30,) * 12,
}
_SYNONYMS = {
    "365_day": "noleap",
    "366_day": "all_leap",
    "percent": "%",
    **dict.fromkeys(("kelvin", "degk", "deg_k"), "K"),
    **dict.fromkeys(("celsius", "degc", "deg_c", "degree_celsius", "degrees_celsius", "degrees_c", "°c"), "degC"),
    **dict.fromkeys(("meter", "meters", "metre", "metres"), "m"),
}
# Before this day, the usual calendar may be the Julian one.
_GREGORIAN_FROM = date(1582, 10, 15)


class Conversion(NamedTuple):
    """Converts values to other units: it multiplies them by `factor`, and adds `shift`."""

    factor: Fraction
    shift: Fraction

    def dtype_for(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        is_whole = dtype.kind in "iu" and self.factor.denominator == self.shift.denominator == 1
        return np.dtype(np.int64 if is_whole else np.float64)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(self.dtype_for(values.dtype))
        if values.dtype.kind == "i":
            return values * int(self.factor) + int(self.shift)
        return values * float(self.factor.numerator) / float(self.factor.denominator) + float(self.shift)


class _Clock(NamedTuple):
    """The length of a tick and the time of tick 0, in seconds. A duration has no calendar."""

    tick: Fraction
    start: Fraction = Fraction(0)
    calendar: str | None = None


def conversion_between(old: str, new: str) -> Conversion | None:
    """Returns the conversion, or None if the units are the same. If there is none, a ValueError gives the cause."""
    if _spelled_plainly(old) == _spelled_plainly(new):
        return None
    source, target = _clock(old), _clock(new)
    if source.calendar != target.calendar:
        raise ValueError("their calendars differ")
    if source == target:
        return None
    return Conversion(source.tick / target.tick, (source.start - target.start) / target.tick)


def _spelled_plainly(units: str) -> list[str]:
    """Returns one spelling for equal units, such as "m/s", "m s**-1" and "m s-1"."""
    units = re.sub(r"\*\*|\^", "", units)
    units = re.sub(r"\s*/\s*([A-Za-z]+)(\d*)", lambda match: f" {match[1]}-{match[2] or 1}", units)
    return [_SYNONYMS.get(word.lower(), word) for word in units.split()]


def _clock(units: str) -> _Clock:
    if units in _TICKS:
        return _Clock(_TICKS[units])
    if (time := _TIME.fullmatch(" ".join(units.lower().split()))) is None or time["tick"] not in _TICKS:
        raise ValueError("only times in days or shorter ticks are converted")
    calendar = _SYNONYMS.get(time["calendar"], time["calendar"]) or "standard"
    year, month, day = int(time["year"]), int(time["month"]), int(time["day"])
    if calendar in _MONTHS:
        days = year * sum(_MONTHS[calendar]) + sum(_MONTHS[calendar][: month - 1]) + day
    elif calendar == "standard" and date(year, month, day) >= _GREGORIAN_FROM:
        days = date(year, month, day).toordinal()
    else:
        raise ValueError("times that may be in the Julian calendar, or are in an unknown one, are not converted")
    hour, minute, second, zone_hours, zone_minutes = (
        Fraction(time[name] or 0) for name in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    zone = (60 * zone_hours + zone_minutes) * (-1 if time["sign"] == "-" else 1)
    return _Clock(_TICKS[time["tick"]], ((24 * days + hour) * 60 + minute - zone) * 60 + second, calendar)
