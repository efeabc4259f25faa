"""Reads the column of MDS that holds tokens, and those that hold a number for each token."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from loaderspec._errors import DataError, NotTheRowsFaultError, listing
from loaderspec._formats import MdsRows, RowLayout, array_of
from loaderspec.datasets._text.token_files import LARGEST_ID, dtype_named
from loaderspec.datasets._text.token_marks import Fields, cells_of, roles_of
from loaderspec.specs._batch import TOKEN_FIELD_ROLES

TOKEN_COLUMNS = ("tokens", "input_ids")
_ARRAY_ENCODINGS = ("bytes", "ndarray")


class TokenColumns:
    """Takes a row's bytes apart. `roles` says what the columns beside the tokens are."""

    def __init__(self, rows: MdsRows, dtype: str | None, fields: Fields) -> None:
        self.rows, self.layout, place = rows, RowLayout(rows.columns), rows.place
        self._by_name = {column.name: column for column in rows.columns}
        if not (found := [self._by_name[name] for name in TOKEN_COLUMNS if name in self._by_name]):
            rows.refuse_unshared([*TOKEN_COLUMNS, "text"])
            remedy = "Give a tokenizer for its text" if "text" in self._by_name else "Read it with mds.spec"
            raise DataError(f"{place} has the columns {listing(self._by_name)}, and none of tokens. {remedy}.")
        self.tokens = next((column for column in found if column.encoding.startswith(_ARRAY_ENCODINGS)), found[0])
        name, encoding = self.tokens.name, self.tokens.encoding
        if not encoding.startswith(_ARRAY_ENCODINGS):
            raise DataError(f"{place}: {name!r} is {encoding}, not bytes or ndarray. Read it with mds.spec.")
        # The dtype is None if each row records its own.
        self.dtype = None if encoding == "ndarray" else dtype_named([*encoding.split(":"), dtype or "int64"][1])
        if dtype is not None and encoding != "bytes" and (self.dtype is None or self.dtype != dtype_named(dtype)):
            raise DataError(f"{place} says that its tokens are {encoding}, not {dtype}. Leave out dtype.")
        for other in filter({**TOKEN_FIELD_ROLES, **fields}.get, rows.unshared):
            raise DataError(
                f"{rows.unshared[other]}. Read them with separate specs, or to go without it, set "
                f"fields={{{other!r}: None}}."
            )
        others_are_fixed = all(column.size is not None for column in rows.columns if column != self.tokens)
        # Whether `most_tokens` is exact.
        self.is_length_known_by_size = self.dtype is not None and (others_are_fixed or self.tokens.size is not None)
        others = [other for other in self._by_name if other != name]
        self.roles = roles_of(place, others, self._per_token(others), fields)

    def _per_token(self, names: list[str]) -> dict[str, np.ndarray]:
        """Returns the values in the first and last rows of those columns that have a number for each token there."""
        names = [name for name in names if self._by_name[name].encoding.startswith((*_ARRAY_ENCODINGS, "json"))]
        rows = self.rows.take(np.array([0, len(self.rows) - 1])) if names else []
        counts, found = [len(self.ids(row)) for row in rows], {}
        for name in names:
            with suppress(ValueError):
                values = [self._numbers(row, name, count) for row, count in zip(rows, counts)]
                if all(each.shape == (count,) and each.dtype.kind in "biuf" for each, count in zip(values, counts)):
                    found[name] = np.concatenate(values)
        return found

    def _bytes(self, row: Any, name: str) -> memoryview:
        start, stop = self.layout.bounds(row)[name]
        return memoryview(row)[start:stop]

    def ids(self, row: Any) -> np.ndarray:
        """Returns a row's tokens, as a view of its bytes."""
        data = self._bytes(row, self.tokens.name)
        if self.tokens.encoding == "bytes" and self.dtype is not None:
            if len(data) % self.dtype.itemsize:
                raise self._wrong_dtype()
            return self._checked(np.frombuffer(data, self.dtype))
        if (ids := array_of(self.tokens.encoding, data)).ndim != 1 or ids.dtype.kind not in "iu":
            raise DataError(f"its tokens are {ids.dtype} of shape {ids.shape}, not a row of integers")
        return ids

    def first_length(self) -> int:
        return len(self.ids(self.rows.take(np.zeros(1, np.int64))[0]))

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        """Refuses bare bytes whose first ids in any row are too large for the dtype to be right."""
        if self.tokens.encoding == "bytes" and np.abs(ids[..., :32].astype(np.float64)).max(initial=0) >= LARGEST_ID:
            raise self._wrong_dtype()
        return ids

    def _wrong_dtype(self) -> DataError:
        return NotTheRowsFaultError(
            f"{self.rows.place}: the bytes of {self.tokens.name!r} are not tokens of {self.dtype}. Set dtype to the "
            "type that they were written with, such as uint16 or int32."
        )

    def _numbers(self, row: Any, name: str, count: int) -> np.ndarray:
        """Decodes a cell. Bare bytes are read as integers of the width that gives one for each of `count` tokens."""
        data, encoding = self._bytes(row, name), self._by_name[name].encoding
        if encoding == "json":
            return np.asarray(json.loads(bytes(data)))
        if encoding != "bytes":
            return array_of(encoding, data)
        width = next((width for width in (2, 4, 8) if width * count == len(data)), 1)
        is_like_ids = self.dtype is not None and self.dtype.itemsize == width
        return np.frombuffer(data, self.dtype if is_like_ids else f"<i{width}")

    def matrix(self, rows: np.ndarray) -> np.ndarray | None:
        """Returns all rows' tokens as one view, or None if they do not lie at the same place in each row."""
        ids, (start, stop) = self.ids(rows[0]), self.layout.bounds(rows[0])[self.tokens.name]
        headers = rows[:, : self.layout.header_bytes], rows[:, start : stop - ids.nbytes]
        if all((header == header[0]).all() for header in headers):
            return self._checked(rows[:, stop - ids.nbytes : stop].view(ids.dtype))
        return None

    def cells(self, row: Any, pad_id: int) -> np.ndarray:
        ids = self.ids(row)
        marks = ((name, role, self._numbers(row, name, len(ids))) for name, role in self.roles.items())
        return cells_of(ids, marks, pad_id)

    def most_tokens(self, row_bytes: np.ndarray) -> np.ndarray:
        """Returns how many tokens there is room for in rows of these sizes."""
        width = 1 if self.dtype is None else self.dtype.itemsize
        if self.tokens.size is not None:
            return np.full(len(row_bytes), self.tokens.size // width)
        fixed = self.layout.header_bytes + sum(column.size or 0 for column in self.rows.columns)
        room = row_bytes.astype(np.int64) - fixed
        if self.tokens.encoding == "bytes":
            return room // width
        # An array opens with a byte for its axes, and then its length in as few bytes as hold it: 1, 2 or 4.
        return np.select([room >= 5 + (width << 16), room >= 3 + (width << 8)], [room - 5, room - 3], room - 2) // width
