"""Transforms for tables. Column transforms run on Arrow as a row group is decoded; the others on each batch."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, check_count, suggest
from loaderspec._formats import is_list, is_number, is_text, list_offsets
from loaderspec._storage import File
from loaderspec.datasets._tables.columns import Column, plain_array, take
from loaderspec.specs._batch import Ragged

NULL_ID, UNKNOWN_ID, FIRST_ID = 1, 2, 3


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
    def __init__(self, columns: str | Sequence[str] | None) -> None:
        self.columns = [columns] if isinstance(columns, str) else None if columns is None else list(columns)


def settings_of(transform: object) -> object:
    """What tells a transform from another, for the check on resume. A function stands for itself."""
    if not isinstance(transform, Transform):
        return transform
    settings = {
        name: str(value) if isinstance(value, pa.DataType) else value for name, value in vars(transform).items()
    }
    return [type(transform).__name__, settings]


class ColumnTransform(Transform):
    def suits(self, kind: pa.DataType) -> bool:
        """Whether it applies to a column of this type when it names none."""
        return True

    def apply(self, name: str, array: pa.Array) -> pa.Array:
        raise NotImplementedError


class FillNull(ColumnTransform):
    """Replaces nulls and NaN by `value`, and a null list by an empty one. By default, wherever `value` fits."""

    def __init__(self, value: float | bool | str, columns: str | Sequence[str] | None = None) -> None:
        super().__init__(columns)
        self.value = value

    def suits(self, kind: pa.DataType) -> bool:
        leaf = leaf_type(kind)
        return pa.types.is_null(leaf) or (is_text(leaf) if isinstance(self.value, str) else is_number(leaf))

    def apply(self, name: str, array: pa.Array) -> pa.Array:
        def fill(values: pa.Array) -> pa.Array:
            if pa.types.is_null(values.type):
                return pa.repeat(self.value, len(values))
            if pa.types.is_floating(values.type):
                numbers = values.to_numpy(zero_copy_only=False)
                return pa.array(np.where(np.isnan(numbers), numbers.dtype.type(self.value), numbers))
            return values.fill_null(pa.scalar(self.value).cast(values.type)) if values.null_count else values

        def without_null_lists(lists: pa.Array) -> pa.Array:
            if not is_list(lists.type):
                return fill(lists)
            if not lists.null_count and pa.types.is_fixed_size_list(lists.type):
                return _on_leaves(lists, fill)
            offsets = np.cumsum(np.append(0, pc.list_value_length(lists).fill_null(0).to_numpy()), dtype=np.int64)
            return pa.LargeListArray.from_arrays(pa.array(offsets), without_null_lists(plain_array(lists.flatten())))

        return without_null_lists(array)


class Categorify(ColumnTransform):
    """Numbers categories in sorted order from 3. 0 is for padding, 1 null and 2 unseen. By default, all text."""

    def __init__(self, columns: str | Sequence[str] | None = None) -> None:
        super().__init__(columns)
        self.categories: dict[str, Any] = {}

    def suits(self, kind: pa.DataType) -> bool:
        return is_text(leaf_type(kind)) or pa.types.is_binary(leaf_type(kind))

    def apply(self, name: str, array: pa.Array) -> pa.Array:
        def number(values: pa.Array) -> pa.Array:
            ids = pc.add(pc.index_in(self.comparable(values), self.categories[name]).cast(pa.int64()), FIRST_ID)
            return pc.if_else(values.is_null(nan_is_null=True), NULL_ID, ids.fill_null(UNKNOWN_ID))

        return _on_leaves(array, number)

    @staticmethod
    def comparable(values: pa.Array) -> pa.Array:
        """As text, so that a saved map is JSON and fits a file in which the column has another width."""
        return values.cast(pa.large_string())


class Cast(ColumnTransform):
    """Converts to a NumPy `dtype`. Times become their ticks. A whole number that would change is an error."""

    def __init__(self, dtype: str, columns: str | Sequence[str]) -> None:
        super().__init__(columns)
        self.dtype = pa.from_numpy_dtype(np.dtype(dtype))

    def apply(self, name: str, array: pa.Array) -> pa.Array:
        def cast(values: pa.Array) -> pa.Array:
            is_time = pa.types.is_temporal(values.type)
            return (values.view(pa.int32() if values.type.bit_width == 32 else pa.int64()) if is_time else values).cast(
                self.dtype
            )

        return _on_leaves(array, cast)


class Flatten(ColumnTransform):
    """Makes each row's lists of lists into one list."""

    def __init__(self, columns: str | Sequence[str] | None = None) -> None:
        super().__init__(columns)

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


def _named(features: dict[str, Column], name: str) -> Column:
    if name not in features:
        raise DataError(f"A transform names {name!r}, which is not a feature. {suggest(name, features)}")
    return features[name]


class Padding(BatchTransform):
    """Makes list columns dense, `[rows, padding_size]`: padded on the right, or cut to their first items."""

    def __init__(self, padding_size: int, padding_value: float = 0, columns: str | Sequence[str] | None = None) -> None:
        super().__init__(columns)
        self.size, self.value = check_count("padding_size", padding_size), padding_value

    def apply(self, features: dict[str, Column]) -> dict[str, Column]:
        for name in self.columns or [name for name, column in features.items() if isinstance(column, Ragged)]:
            column = _named(features, name)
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


class EmbeddingOperator(BatchTransform):
    """Adds the feature `embedding_name`: the row of `embeddings` for each id in `lookup_key`.

    Args:
        embeddings, id_lookup_table: Arrays or `.npy` files: the table, and the id of each of its rows. Without the
            second, ids are row numbers.
        unknown_value: A number or a vector, for -1 and for ids that are not in `id_lookup_table`.
    """

    def __init__(
        self,
        embeddings: Any,
        lookup_key: str = "id",
        embedding_name: str = "embeddings",
        id_lookup_table: Any = None,
        mmap: bool = False,
        unknown_value: Any = 0,
    ) -> None:
        super().__init__(lookup_key)
        self.key, self.name, self.unknown = lookup_key, embedding_name, unknown_value
        self.table, self.ids = _array(embeddings, mmap), None
        if self.table.ndim != 2 or not len(self.table):
            raise DataError(f"embeddings must have the shape [ids, width], not {self.table.shape}.")
        if id_lookup_table is not None:
            ids = _array(id_lookup_table, False).ravel()
            if len(ids) != len(self.table):
                raise _LengthError(f"id_lookup_table has {len(ids)} ids, but embeddings has {len(self.table)} rows.")
            self.ids, self.rows = np.unique(ids, return_index=True)
            if len(self.ids) != len(ids) or ids.dtype.kind not in "iu":
                raise DataError("id_lookup_table must hold distinct integers.")

    def apply(self, features: dict[str, Column]) -> dict[str, Column]:
        column = _named(features, self.key)
        ids = column.values if isinstance(column, Ragged) else column
        if ids.dtype.kind not in "iu":
            raise DataError(f"Column {self.key!r} holds {ids.dtype}, not ids. Add a Cast transform for it.")
        if self.ids is None:
            rows, known = ids.astype(np.int64), ids != -1
            if len(beyond := ids[known & ((rows < 0) | (rows >= len(self.table)))]):
                raise DataError(f"Id {beyond[0]} in {self.key!r} is not a row of the embeddings. Give id_lookup_table.")
        else:
            # In the table's own type: NumPy would compare signed with unsigned 64-bit ids as floats.
            alike = ids.astype(self.ids.dtype)
            places = self.ids.searchsorted(alike).clip(max=len(self.ids) - 1)
            rows, known = (
                self.rows[places],
                (self.ids[places] == alike) & (alike.astype(ids.dtype) == ids) & ((alike < 0) == (ids < 0)),
            )
        vectors = np.asarray(take(self.table, np.where(known, rows, 0)))
        vectors[~known] = self.unknown
        return {
            **features,
            self.name: Ragged(vectors, column.offsets.copy()) if isinstance(column, Ragged) else vectors,
        }


class _LengthError(DataError, AssertionError):
    """Merlin raises an AssertionError here."""


def _array(source: Any, mmap: bool) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise DataError(f"Expected a NumPy array or a .npy file's path, not {type(source).__name__}.")
    try:
        return np.load(File(source).local_path(), mmap_mode="r" if mmap else None, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"{source} cannot be read as a .npy array: {error}. Check the file.") from error
