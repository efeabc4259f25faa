"""A transform that looks up pretrained vectors by id."""

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError
from loaderspec._formats import Column, take
from loaderspec._storage import File
from loaderspec.datasets._tables.transforms import BatchTransform, ColumnTransform, feature_named
from loaderspec.specs._batch import Ragged

_UNKNOWN = -1


class EmbeddingOperator(BatchTransform):
    """Adds the feature `embedding_name`: the row of `embeddings` for each id in `lookup_key`.

    Args:
        embeddings, id_lookup_table: Arrays or `.npy` files: the table, and the id of each of its rows. Without the
            second, ids are row numbers. If the ids are text, a batch has the row numbers in their place.
        mmap: Whether to map a file of embeddings into memory, and not to read it whole.
        unknown_value: The number or vector that is given for -1 and for ids that are not in `id_lookup_table`.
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
        if np.shape(unknown_value) not in ((), (1,), self.table.shape[1:]):
            raise DataError(
                f"unknown_value must be one number or {self.table.shape[1]}, not {np.shape(unknown_value)}."
            )
        self._numbering: ColumnTransform | None = None
        if id_lookup_table is not None:
            self._index(_array(id_lookup_table, False).ravel())

    def _index(self, ids: np.ndarray) -> None:
        if len(ids) != len(self.table):
            raise _LengthError(f"id_lookup_table has {len(ids)} ids, but embeddings has {len(self.table)} rows.")
        ids = np.array(ids.tolist()) if ids.dtype.hasobject else ids
        if len(np.unique(ids) if ids.dtype.kind in "iufSU" else ()) != len(ids) or (ids != ids).any():
            raise DataError("id_lookup_table must hold distinct ids: whole numbers, or text.")
        if ids.dtype.kind in "SU":
            self._numbering = _RowNumbers(self.key, ids)
        else:
            self.ids, self.rows = np.unique(_whole(ids, "id_lookup_table"), return_index=True)

    @property
    def numbering(self) -> ColumnTransform | None:
        """The step that turns ids into row numbers if they are text, which no batch can hold, and otherwise None."""
        return self._numbering

    def apply(self, features: dict[str, Column]) -> dict[str, Column]:
        column = feature_named(features, self.key)
        ids = _whole(column.values if isinstance(column, Ragged) else column, f"Column {self.key!r}")
        if self.ids is None:
            rows, known = ids.astype(np.int64), ids != _UNKNOWN
            if len(beyond := ids[known & ((rows < 0) | (rows >= len(self.table)))]):
                raise DataError(f"Id {beyond[0]} in {self.key!r} is not a row of the embeddings. Give id_lookup_table.")
        else:
            # Ids are compared in the table's own type: NumPy would compare signed with unsigned 64-bit ids as floats.
            alike = ids.astype(self.ids.dtype)
            places = self.ids.searchsorted(alike).clip(max=len(self.ids) - 1)
            rows = self.rows[places]
            known = (self.ids[places] == alike) & (alike.astype(ids.dtype) == ids) & ((alike < 0) == (ids < 0))
        vectors = np.asarray(take(self.table, np.where(known, rows, 0)))
        vectors[~known] = self.unknown
        feature = Ragged(vectors, column.offsets.copy()) if isinstance(column, Ragged) else vectors
        return {**features, self.name: feature}


def _whole(ids: np.ndarray, name: str) -> np.ndarray:
    """Returns ids as integers, with -1 for NaN. pandas turns a column of ids into floats wherever one is missing."""
    if ids.dtype.kind in "iu":
        return ids
    if ids.dtype.kind == "f":
        filled = np.where(np.isnan(ids), _UNKNOWN, ids)
        # Beyond this, neighbouring ids have been rounded to one.
        if ((filled == filled.round()) & (np.abs(filled) < 2.0 ** (np.finfo(ids.dtype).nmant + 1))).all():
            return filled.astype(np.int64)
    raise DataError(f"{name} holds {ids.dtype} that are not exact whole numbers, and so no ids. Save it as integers.")


class _RowNumbers(ColumnTransform):
    fills_nulls = True

    def __init__(self, column: str, ids: np.ndarray) -> None:
        super().__init__(column)
        self._ids = pa.array(ids.tolist()).cast(pa.large_string())

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        return pc.index_in(values.cast(pa.large_string()), self._ids).cast(pa.int64()).fill_null(_UNKNOWN)


class _LengthError(DataError, AssertionError):
    """A `DataError` that is also the `AssertionError` which code written for Merlin expects."""


def _array(source: Any, mmap: bool) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise DataError(f"Expected a NumPy array or a .npy file's path, not {type(source).__name__}.")
    try:
        return np.load(File(source).local_path(), mmap_mode="r" if mmap else None, allow_pickle=False)
    except DataError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"{source} cannot be read as a .npy array: {error}. Check the file.") from error
