"""Rows of tokens in MDS, as LLM Foundry's converters write them."""

from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, NotTheRowsFaultError, check_count, listing, refuse_idle_options, warn
from loaderspec._formats import MdsRows, RowLayout, array_of, rows_read_together
from loaderspec.datasets._text.token_files import dtype_named
from loaderspec.datasets._text.token_rows import Asked, Tokens, unpadded_batch
from loaderspec.specs._batch import IGNORED
from loaderspec.specs._order import Blocks

# Far above any vocabulary, and far below what two narrower tokens make when they are read as one.
_LARGEST_ID = 1 << 24
# Stands for the padding of a short row, until that becomes a batch.
ABSENT = -1


class MdsTokens(Tokens):
    most_threads = 1
    rows: MdsRows
    columns: tuple[str, ...] = ("tokens", "input_ids")
    encodings: tuple[str, ...] = ("bytes", "ndarray")

    def __init__(self, rows: MdsRows, asked: Asked, dtype: str | None) -> None:
        self.rows, self.layout, place = rows, RowLayout(rows.columns), rows.place
        by_name = {column.name: column for column in rows.columns}
        if (name := next(filter(by_name.get, self.columns), None)) is None:
            remedy = "Give a tokenizer for its text" if "text" in by_name else "Read it with mds.spec"
            raise DataError(f"{place} has the columns {listing(by_name)}, and none of tokens. {remedy}.")
        self.column = by_name[name]
        if not self.column.encoding.startswith(self.encodings):
            wanted = " or ".join(self.encodings)
            raise DataError(f"{place}: {name!r} is {self.column.encoding}, not {wanted}. Read it with mds.spec.")
        if marks := by_name.keys() & ({*self.columns, "labels", "attention_mask", "loss_mask"} - {name}):
            warn(f"{place}: {listing(sorted(marks))} is passed over. To use it, read mds.spec.")
        if asked.features != "huggingface" or asked.use_vsl:
            raise DataError(f"{place} holds rows of tokens alone. Leave out features and use_vsl.")
        refuse_idle_options("to arrays that know their type", dtype=dtype and self.column.encoding != "bytes")
        self.dtype = dtype_named(dtype or "int64")
        length, self.is_length_given = asked.max_seq_len, asked.max_seq_len is not None
        if length is None:
            length = len(self._ids(rows.take(np.zeros(1, np.int64))[0]))
        super().__init__(place, {}, asked, len(rows), check_count("max_seq_len", length))
        self.options = {"order": rows.ordering.order}
        self.rows_read_together = rows_read_together(rows.mean_row_bytes, self.is_fetched)

    def _ids(self, row: Any) -> np.ndarray:
        """A view of the row's bytes."""
        start, stop = self.layout.bounds(row)[self.column.name]
        data = memoryview(row)[start:stop]
        if self.column.encoding == "bytes":
            if len(data) % self.dtype.itemsize:
                raise self._wrong_dtype()
            return np.frombuffer(data, self.dtype)
        if (ids := array_of(self.column.encoding, data)).ndim != 1 or ids.dtype.kind not in "iu":
            raise DataError(f"its tokens are {ids.dtype} of shape {ids.shape}, not a row of integers")
        return ids

    def _wrong_dtype(self) -> DataError:
        return NotTheRowsFaultError(
            f"{self.rows.place}: the bytes of {self.column.name!r} are not tokens of {self.dtype}. Set dtype to the "
            "type that they were written with, such as uint16 or int32."
        )

    def _as_matrix(self, rows: np.ndarray) -> np.ndarray | None:
        """All rows' tokens at once, if they lie at the same place in each."""
        ids, (start, stop) = self._ids(rows[0]), self.layout.bounds(rows[0])[self.column.name]
        headers = rows[:, : self.layout.header_bytes], rows[:, start : stop - ids.nbytes]
        if all((header == header[0]).all() for header in headers):
            return rows[:, stop - ids.nbytes : stop].view(ids.dtype)
        return None

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        rows = self.rows.take(stored)
        matrix = self._as_matrix(rows) if isinstance(rows, np.ndarray) else None
        each = [matrix] if matrix is not None else [self._ids(row)[None] for row in rows]
        if self.column.encoding == "bytes" and not all(_are_ids(ids) for ids in each):
            raise self._wrong_dtype()
        if not self.is_length_given and any(ids.shape[1] != self.length for ids in each):
            raise NotTheRowsFaultError(f"{self.rows.place}: its rows differ in length. Set max_seq_len.")
        if any(ids.shape[1] > self.length for ids in each):
            warn(f"{self.rows.place}: rows of over {self.length} tokens are cut, and lose the rest.")
        if matrix is not None and matrix.shape[1] >= self.length:
            return matrix[:, : self.length]
        lacking = ((ids[:, : self.length].astype(np.int64), max(0, self.length - ids.shape[1])) for ids in each)
        return np.concatenate([np.pad(ids, ((0, 0), (0, count)), constant_values=ABSENT) for ids, count in lacking])

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        if gathered.dtype.kind == "u" or gathered[:, -1].min() != ABSENT:
            return unpadded_batch(gathered)
        ids = torch.from_numpy(gathered.astype(np.int64))
        is_real = ids != ABSENT
        return {"input_ids": ids * is_real, "attention_mask": is_real.long(), "labels": ids.where(is_real, IGNORED)}

    def _blocks(self) -> Blocks | None:
        return self.rows.blocks and self.rows.blocks.within(self.kept.ranges)

    def _content(self) -> str:
        return f"{self.rows.fingerprint} as {self.dtype}" if self.column.encoding == "bytes" else self.rows.fingerprint

    def locate(self, index: int) -> str:
        return self.rows.locate(int(self.kept.stored(np.array([index]))[0]))


def _are_ids(ids: np.ndarray) -> bool:
    """Judged by the start of each row."""
    return 0 <= ids[:, :32].min(initial=0) <= ids[:, :32].max(initial=0) < _LARGEST_ID
