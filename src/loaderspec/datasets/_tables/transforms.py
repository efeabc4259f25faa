"""Transforms for tables. Column transforms run on Arrow as a row group is decoded; the others on each batch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, check_choice, check_count, suggest
from loaderspec._formats import Column, list_offsets
from loaderspec._records import TIME_UNITS, is_list, is_number, is_text, ticks_of, times_in, unit_of
from loaderspec.datasets._tables.columns import plain_array
from loaderspec.specs._batch import Ragged

USUAL_UNIT = "us"


def leaf_type(kind: pa.DataType) -> pa.DataType:
    return leaf_type(kind.value_type) if is_list(kind) or pa.types.is_dictionary(kind) else kind


def leaf_values(array: pa.Array) -> pa.Array:
    array = plain_array(array)
    return leaf_values(array.flatten()) if is_list(array.type) else array


def _on_leaves(array: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if not is_list(array.type):
        return function(array)
    values, nulls = _on_leaves(plain_array(array.values), function), array.is_null() if array.null_count else None
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return pa.FixedSizeListArray.from_arrays(values.slice(array.offset * size, len(array) * size), size, mask=nulls)
    return pa.LargeListArray.from_arrays(pa.array(list_offsets(array).astype(np.int64)), values, mask=nulls)


class Transform:
    def __init__(self, columns: str | Sequence[str] | None = None) -> None:
        self.columns = None if columns is None else column_names(columns)


def column_names(given: Any) -> list[str]:
    """Returns one name or several as a list. A number is the name of a column in a file without a header."""
    return [str(name) for name in ([given] if isinstance(given, (str, int)) else given)]


def required(transform: Transform, columns: str | Sequence[str]) -> list[str]:
    """Returns the columns' names, which must be given: the transform would spoil labels and ids if it took them all."""
    if columns is None or not (names := column_names(columns)):
        raise DataError(f"{type(transform).__name__} has no columns. Name those that it should take.")
    return names


def settings_of(transform: object) -> object:
    """Returns a transform's name and public attributes, which a resume compares. A function is returned as it is."""
    if not isinstance(transform, Transform):
        return transform
    settings = {
        name: str(value) if isinstance(value, pa.DataType) else value
        for name, value in vars(transform).items()
        if not name.startswith("_")
    }
    return [type(transform).__name__, settings]


class ColumnTransform(Transform):
    # Whether its results never hold a null.
    fills_nulls = False
    # Whether it changes what the numbers mean, so that statistics learned after it hold only after it.
    changes_scale = False
    # If its results are ids, how many there can be.
    id_count: int | None = None

    def suits(self, kind: pa.DataType) -> bool:
        """Whether it applies to a column of this type when it names none."""
        return True

    def apply(self, name: str, array: pa.Array) -> pa.Array:
        return _on_leaves(array, lambda values: self.convert(name, values))

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        """Transforms a column's single values. `apply` takes them out of any lists, and puts the results back."""
        raise NotImplementedError


class FillNull(ColumnTransform):
    """Replaces nulls and NaN by `value`, and null lists by empty ones, in `columns` or in all features that it fits."""

    fills_nulls = True

    def __init__(self, value: float | bool | str, columns: str | Sequence[str] | None = None) -> None:
        super().__init__(columns)
        self.value = value

    def suits(self, kind: pa.DataType) -> bool:
        leaf = leaf_type(kind)
        return pa.types.is_null(leaf) or (is_text(leaf) if isinstance(self.value, str) else is_number(leaf))

    def apply(self, name: str, array: pa.Array) -> pa.Array:
        if not is_list(array.type) or (not array.null_count and pa.types.is_fixed_size_list(array.type)):
            return super().apply(name, array)
        offsets = np.cumsum(np.append(0, pc.list_value_length(array).fill_null(0).to_numpy()), dtype=np.int64)
        return pa.LargeListArray.from_arrays(pa.array(offsets), self.apply(name, plain_array(array.flatten())))

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        if pa.types.is_null(values.type):
            return pa.repeat(self.value, len(values))
        if pa.types.is_floating(values.type):
            numbers = values.to_numpy(zero_copy_only=False)
            return pa.array(np.where(np.isnan(numbers), numbers.dtype.type(self.value), numbers))
        return values.fill_null(pa.scalar(self.value).cast(values.type)) if values.null_count else values


def as_floats(name: str, values: pa.Array) -> np.ndarray:
    """Returns the values as float64 with NaN for nulls, and refuses a column that is not numbers."""
    if not (is_number(values.type) or pa.types.is_decimal(values.type) or pa.types.is_null(values.type)):
        raise DataError(
            f"Column {name!r} holds {values.type}, not numbers. "
            "Mend any cell that is not a number, or if all are, add a Cast first."
        )
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


class Log1p(ColumnTransform):
    """Turns `columns` of counts or prices into log(1 + x) as float32. A negative x gives -log(1 - x), a null NaN."""

    changes_scale = True

    def __init__(self, columns: str | Sequence[str]) -> None:
        super().__init__(required(self, columns))

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        numbers = as_floats(name, values)
        return pa.array(np.copysign(np.log1p(np.abs(numbers)), numbers).astype(np.float32))


class Cast(ColumnTransform):
    """Converts `columns` to a NumPy `dtype`. A whole number that would change is an error.

    Args:
        unit: The unit that dates, times and durations are counted in and rounded down to: "D", "s", "ms", "us" or
            "ns". By default they become microseconds, however they are stored. Instants count from 1970 in UTC.
    """

    unit: str | None = None

    def __init__(self, dtype: str, columns: str | Sequence[str], unit: str | None = None) -> None:
        super().__init__(columns)
        self.dtype = pa.from_numpy_dtype(np.dtype(dtype))
        # A resume compares an instance's attributes, so one that is not given stays out of them.
        if unit is not None:
            check_choice("unit", unit, list(TIME_UNITS))
            self.unit = unit

    def in_unit(self, unit: str) -> "Cast":
        """Returns this transform, or a copy of it, that counts times in the unit which the training data used."""
        if unit == (self.unit or USUAL_UNIT):
            return self
        other = copy.copy(self)
        other.unit = unit
        return other

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        times = times_in(values.cast(pa.large_string())) if is_text(values.type) else values
        if times is None or unit_of(times.type) is None:
            return values.cast(self.dtype)
        rounds_down = self.unit is not None or pa.types.is_floating(self.dtype)
        try:
            return ticks_of(times, self.unit or USUAL_UNIT, rounds_down).cast(self.dtype)
        except pa.ArrowInvalid:
            raise DataError(
                f"The times in {name!r}, counted in {self.unit or USUAL_UNIT!r}, are too large for {self.dtype}. "
                "Cast them to int64, or give a longer unit, such as 'D' for days or 's' for seconds."
            ) from None


class Flatten(ColumnTransform):
    """Makes each row's list of lists into one list, in `columns` or in all features that have such lists."""

    def suits(self, kind: pa.DataType) -> bool:
        return is_list(kind) and is_list(kind.value_type)

    def apply(self, name: str, array: pa.Array) -> pa.Array:
        while self.suits(array.type):
            offsets = pa.array(list_offsets(array.values)[list_offsets(array)].astype(np.int64))
            array = pa.LargeListArray.from_arrays(offsets, array.values.values, mask=array.is_null())
        return array


class BatchTransform(Transform):
    def apply(self, features: dict[str, Column]) -> dict[str, Column]:
        raise NotImplementedError


def feature_named(features: dict[str, Column], name: str) -> Column:
    if name not in features:
        raise DataError(f"A transform names {name!r}, which is not a feature. {suggest(name, features)}")
    return features[name]


class Padding(BatchTransform):
    """Cuts the lists in `columns`, by default all, to `padding_size`, or pads their ends with `padding_value`."""

    def __init__(self, padding_size: int, padding_value: float = 0, columns: str | Sequence[str] | None = None) -> None:
        super().__init__(columns)
        self.size, self.value = check_count("padding_size", padding_size), padding_value

    def apply(self, features: dict[str, Column]) -> dict[str, Column]:
        for name in self.columns or [name for name, column in features.items() if isinstance(column, Ragged)]:
            column = feature_named(features, name)
            if not isinstance(column, Ragged):
                raise DataError(f"Padding names {name!r}, which is not a list of varying length. Leave it out.")
            if column.values.dtype.kind != "f" and np.array(self.value).astype(column.values.dtype) != self.value:
                raise DataError(
                    f"Column {name!r} holds {column.values.dtype}, so it cannot be padded with {self.value}."
                )
            used = np.arange(self.size) < column.lengths[:, None]
            dense = np.full((*used.shape, *column.values.shape[1:]), self.value, column.values.dtype)
            dense[used] = column.values[(column.offsets[:-1, None] + np.arange(self.size))[used]]
            features[name] = dense
        return features
