"""Converts a table's columns between Arrow, NumPy and torch without changing any value, and gives their schema."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from loaderspec._errors import DataError
from loaderspec._formats import Column, list_offsets
from loaderspec._records import is_list, is_number, is_text
from loaderspec.specs._batch import Field, Ragged, ragged_pairs


def plain_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Returns the same values in one chunk, and not dictionary-encoded."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def nulls_error(name: str) -> DataError:
    return DataError(
        f"Column {name!r} has nulls, and no value can stand for one unasked. Add a FillNull transform for it."
    )


def _tensors(name: str, array: pa.Array) -> np.ndarray:
    """Arrow stores each row's cells in one list, with its axes perhaps in another order."""
    shape = tuple(array.type.shape)
    axes = np.array(array.type.permutation or range(len(shape)))
    if (axes[axes] != np.arange(len(axes))).any():
        raise DataError(
            f"Column {name!r} holds tensors with the permutation {axes.tolist()}, which pyarrow and Arrow's "
            "specification take in opposite senses. Write np.ascontiguousarray(tensors) instead."
        )
    return np.ascontiguousarray(np.asarray(to_column(name, array.storage, shape)).transpose(0, *axes + 1))


def to_column(name: str, array: pa.Array, shape: tuple[int, ...] | None) -> Column:
    """Converts a column to NumPy, or to a `Ragged` if its lists vary. `shape` is any that a schema file fixes."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _tensors(name, array)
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
    return Ragged(values.reshape(-1, *sizes[1:]), offsets - offsets[0])


def _type_error(name: str, kind: pa.DataType) -> DataError:
    if is_text(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        fix = "Add a Categorify transform for it"
    elif pa.types.is_null(kind):
        fix = "Add a FillNull transform for it"
    elif pa.types.is_nested(kind):
        fix = "Write its parts as columns of their own"
    else:
        fix = "Add a Cast transform for it, or a Categorify that names it"
    return DataError(f"Column {name!r} holds {kind}, which a tensor cannot. {fix}, or leave it out of columns.")


class Schema(dict[str, Field]):
    """Columns by name. A list of varying length has a second None in its shape."""

    @property
    def column_names(self) -> list[str]:
        return list(self)

    def select_by_name(self, names: str | Iterable[str]) -> "Schema":
        return Schema({name: self[name] for name in ([names] if isinstance(names, str) else names)})

    def without(self, names: str | Iterable[str]) -> "Schema":
        return self.select_by_name(
            [name for name in self if name not in ([names] if isinstance(names, str) else names)]
        )


def to_tensors(columns: Mapping[str, Column]) -> dict[str, torch.Tensor]:
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        arrays |= (
            {f"{name}__values": column.values, f"{name}__offsets": column.offsets}
            if isinstance(column, Ragged)
            else {name: column}
        )
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def to_columns(tensors: Mapping[str, Any]) -> dict[str, Column]:
    arrays: dict[str, Any] = {
        name: np.asarray(value.cpu() if torch.is_tensor(value) else value) for name, value in tensors.items()
    }
    for offsets, values in ragged_pairs(arrays).items():
        arrays[values.removesuffix("__values")] = Ragged(arrays.pop(values), arrays.pop(offsets))
    return arrays


def schema_of_columns(columns: Mapping[str, Column]) -> Schema:
    schema = Schema()
    for name, column in columns.items():
        values, varying = (column.values, (None, None)) if isinstance(column, Ragged) else (column, (None,))
        schema[name] = Field(torch.from_numpy(np.empty(0, values.dtype)).dtype, (*varying, *values.shape[1:]))
    return schema
