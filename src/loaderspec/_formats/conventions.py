"""Decodes arrays whose attributes say how to read their numbers, by NetCDF's Climate and Forecast (CF) conventions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError
from loaderspec._formats.arrays import StoredArray
from loaderspec._formats.units import Conversion, conversion_between
from loaderspec._storage import Spans

CF_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "units", "calendar", "dtype")
_AS_STORED = "Correct the file, or set decode=False for the numbers as they are stored"


class Coding(NamedTuple):
    """How one file stores an array's values.

    Attributes:
        packed: The type of the stored numbers. NetCDF's classic model keeps unsigned ones in a signed type.
        fills: The numbers that stand for a missing value.
    """

    packed: np.dtype[Any]
    fills: tuple[Any, ...] = ()
    scale: Any = None
    offset: Any = None
    conversion: Conversion | None = None

    @classmethod
    def of(cls, array: StoredArray, key: str) -> "Coding":
        if array.dtype.kind not in "iuf":
            return cls(array.dtype)
        packed = array.dtype
        if packed.kind != "f" and (kind := {"true": "u", "false": "i"}.get(_text(array, "_Unsigned").lower())):
            packed = np.dtype(f"{kind}{packed.itemsize}")
        fills = [fill for name in ("_FillValue", "missing_value") for fill in _numbers(array, key, name)]
        if packed.kind == "f":
            with np.errstate(over="ignore"):
                fills = [packed.type(fill) for fill in fills]
        elif packed != array.dtype:
            fills = [np.array(fill).astype(packed)[()] for fill in fills if not np.isnan(fill)]
        scale, offset = (_numbers(array, key, name) for name in ("scale_factor", "add_offset"))
        if len(scale) > 1 or len(offset) > 1:
            raise DataError(f"{array.file}: {key!r} has several values of scale_factor or add_offset. {_AS_STORED}.")
        real_fills = tuple(fill for fill in fills if not np.isnan(fill))
        return cls(packed, real_fills, next(iter(scale), None), next(iter(offset), None))

    @property
    def unpacked(self) -> np.dtype[Any]:
        """The type that xarray gives the values."""
        if self.scale is None and self.offset is None:
            is_promoted = self.fills and self.packed.kind != "f"
            return np.promote_types(self.packed, np.float32) if is_promoted else self.packed
        is_single = isinstance(self.scale, np.float32) and isinstance(self.offset, np.float32 | None)
        is_too_wide = self.offset is not None and self.packed.kind != "f" and self.packed.itemsize == 4
        return np.dtype(np.float32 if is_single and not is_too_wide else np.float64)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.unpacked if self.conversion is None else self.conversion.dtype_for(self.unpacked)

    def steps(self, stored: np.dtype[Any]) -> list[str]:
        """Returns the names of the attributes that change the values of an array that is stored in that type."""
        applies = {
            "_Unsigned": self.packed != stored,
            "_FillValue": bool(self.fills),
            "scale_factor": self.scale is not None,
            "add_offset": self.offset is not None,
            "units": self.conversion is not None,
        }
        return [name for name in applies if applies[name]]

    def decode(self, stored: np.ndarray) -> np.ndarray:
        packed = stored.astype(self.packed, copy=False)
        values = packed.astype(self.unpacked)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        for fill in self.fills:
            values[packed == fill] = np.nan
        return values if self.conversion is None else self.conversion(values)


def _numbers(array: StoredArray, key: str, name: str) -> np.ndarray:
    values = np.ravel(array.attributes.get(name, ()))
    try:
        return values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (TypeError, ValueError):
        raise DataError(f"{array.file}: the {name} of {key!r} is {values[0]!s}, not a number. {_AS_STORED}.") from None


def _text(array: StoredArray, name: str) -> str:
    value = next(iter(np.ravel(array.attributes.get(name, ""))), "")
    return value.decode(errors="replace").strip() if isinstance(value, bytes) else str(value).strip()


def units_of(array: StoredArray) -> str | None:
    """Returns an array's units, or None. Those of a time end with its calendar, unless that is the usual one."""
    units, calendar = _text(array, "units"), _text(array, "calendar").lower()
    is_usual = calendar in ("", "standard", "gregorian", "proleptic_gregorian")
    return (units if is_usual else f"{units} ({calendar})") or None


class DecodedArray(StoredArray):
    """The values of a stored array. It keeps that array's sizes and blocks, so that decoding changes no order."""

    def __init__(self, stored: StoredArray, coding: Coding, dtype: np.dtype[Any]) -> None:
        super().__init__(stored.file, stored.shape, dtype)
        self.stored, self.coding = stored, coding
        self.row_bytes, self.block_rows = stored.row_bytes, stored.block_rows

    def span(self, start: int, stop: int) -> np.ndarray:
        return self.coding.decode(self.stored.span(start, stop)).astype(self.dtype, copy=False)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.coding.decode(self.stored.take(rows)).astype(self.dtype, copy=False)

    def boxes(self, rows: np.ndarray, corners: np.ndarray, size: Sequence[int]) -> np.ndarray:
        return self.coding.decode(self.stored.boxes(rows, corners, size)).astype(self.dtype, copy=False)

    def spans(self, starts: np.ndarray, length: int) -> Iterator[Spans]:
        return self.stored.spans(starts, length)


def decoded(
    parts: Sequence[StoredArray], key: str, given_units: Mapping[str, str | None]
) -> tuple[Sequence[StoredArray], str | None, list[str]]:
    """Decodes each file's part by its own attributes, into the units given for `key`, or else into the first file's.

    It returns the parts, those units, and the names of the attributes that change any value.
    """
    stated = next((part for part in parts if units_of(part)), parts[0])
    units = given_units.get(key, units_of(stated))
    codings = []
    for part in parts:
        coding, own = Coding.of(part, key), units_of(part)
        try:
            codings.append(coding._replace(conversion=conversion_between(own, units) if own and units else None))
        except ValueError as error:
            source = "is wanted" if key in given_units else f"{stated.file} has it"
            raise DataError(
                f"{part.file} has {key!r} in {own!r}, but {source} in {units!r}, and {error}. Convert the files to one "
                f"unit; or if those are the same, set units={{{key!r}: None}}."
            ) from None
    steps = sorted({step for part, coding in zip(parts, codings) for step in coding.steps(part.dtype)})
    if steps and all(part.dtype.kind in "iuf" for part in parts):
        dtype = np.result_type(*{coding.dtype for coding in codings})
        parts = [DecodedArray(part, coding, dtype) for part, coding in zip(parts, codings)]
    return parts, units, steps
