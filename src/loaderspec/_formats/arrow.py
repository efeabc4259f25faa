"""Helpers for Arrow's types, and a reader that gathers a column's rows without making Python objects of its values."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError
from loaderspec._records import is_list, is_number, is_text
from loaderspec.specs._batch import Ragged
from loaderspec.specs._order import part_of


def list_offsets(array: pa.Array) -> np.ndarray:
    """Returns where each row of a list array starts in `array.values`, and where the last one ends."""
    if pa.types.is_fixed_size_list(array.type):
        return (np.arange(len(array) + 1) + array.offset) * array.type.list_size
    return array.offsets.to_numpy()


class ArrowColumn:
    """Takes rows from a column of numbers, text, or lists of numbers. Integers come as int64, as in Hugging Face."""

    def __init__(self, name: str, column: pa.ChunkedArray, floats: type[np.floating[Any]]) -> None:
        self.name, self.chunks, self.is_list = name, column.chunks, is_list(column.type)
        kind = column.type.value_type if self.is_list else column.type
        self.is_text = is_text(kind)
        self.dtype = floats if pa.types.is_floating(kind) else bool if pa.types.is_boolean(kind) else np.int64
        self._views: dict[int, Any] = {}
        self._column, self.bounds = column, np.cumsum([0, *map(len, self.chunks)])

    @staticmethod
    def can_read(kind: pa.DataType) -> bool:
        return is_number(kind) or is_text(kind) or (is_list(kind) and is_number(kind.value_type))

    def _view(self, index: int) -> Any:
        chunk = self.chunks[index]
        values = chunk.values if self.is_list else chunk
        # Indexing a memoryview is several times quicker than indexing an array.
        offsets = list_offsets(chunk).data if self.is_list else None
        has_nulls = chunk.null_count or values.null_count
        # With nulls, NumPy would turn integers into floats. Such a chunk is checked row by row instead.
        numbers = None if has_nulls or self.is_text else values.to_numpy(zero_copy_only=False)
        self._views[index] = numbers, offsets
        return numbers, offsets

    def _checked(self, chunk: int, row: int) -> Any:
        value = self.chunks[chunk][row].as_py()
        if self.is_text or (value is not None and not (self.is_list and None in value)):
            return value
        if np.dtype(self.dtype).kind == "f" and not self.is_list:
            return np.nan
        raise DataError(f"its {self.name!r} is null or holds a null. Filter or fill it, or leave out the column")

    def take(self, rows: np.ndarray) -> np.ndarray | list[str] | Ragged:
        """Returns these rows as an array of numbers, a list of texts, or a `Ragged` of lists."""
        chunks = part_of(self.bounds, rows)
        found, views = [], self._views
        for chunk, row in zip(chunks.tolist(), (rows - self.bounds[chunks]).tolist()):
            values, offsets = views.get(chunk) or self._view(chunk)
            if values is None:
                found.append(self._checked(chunk, row))
            else:
                found.append(values[row] if offsets is None else values[offsets[row] : offsets[row + 1]])
        if self.is_list:
            return Ragged.from_lengths(np.concatenate(found), np.array(list(map(len, found))))
        return found if self.is_text else np.array(found, self.dtype)

    def lengths(self) -> np.ndarray:
        return pc.list_value_length(self._column).fill_null(0).to_numpy().astype(np.int64)

    def sums(self) -> np.ndarray:
        """Returns the sum of each row's list, which for an attention mask is the row's real length."""
        sums = []
        for chunk in self.chunks:
            totals = np.cumsum(np.append(0, chunk.values.fill_null(0).to_numpy(zero_copy_only=False)), dtype=np.int64)
            sums.append(np.diff(totals[list_offsets(chunk)]))
        return np.concatenate(sums)
