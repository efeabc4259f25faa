"""Rows of tokens in MDS, as LLM Foundry's converters write them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from loaderspec._errors import DataError, NotTheRowsFaultError, check_count, refuse_idle_options, warn
from loaderspec._formats import MdsRows, rows_read_together
from loaderspec._storage import File
from loaderspec.datasets._text.mds_columns import TokenColumns
from loaderspec.datasets._text.mds_windows import Windows, length_of, row_lengths
from loaderspec.datasets._text.token_files import check_ids_fit
from loaderspec.datasets._text.token_marks import CELL, batch_of_cells, check_fields, padding_cells
from loaderspec.datasets._text.token_rows import Asked, Tokens, unpadded_batch
from loaderspec.specs._batch import offsets_of
from loaderspec.specs._contract import Fetch
from loaderspec.specs._order import Plan, part_of


class MdsWindows(Tokens):
    """Stored rows of these `lengths`, each cut into windows of `width` tokens. `kept` counts the stored rows."""

    most_threads = 1
    rows: MdsRows

    def __init__(self, rows: MdsRows, facts: dict[str, Any], asked: Asked, lengths: np.ndarray, width: int) -> None:
        super().__init__(rows.place, facts, asked, len(rows), width)
        self.rows, self.windows, self.pad_id = rows, Windows(lengths, width), facts.get("pad_id") or 0
        starts, stops = self.windows.before(np.array(self.kept.to_json())).T
        self._bounds = offsets_of(stops - starts)
        self._shifts = starts - self._bounds[:-1]
        self.stored_in = rows
        self.options = {"order": rows.ordering.order}

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices + self._shifts[part_of(self._bounds, indices)]

    def _cut(self, rows: Iterable[np.ndarray], within: np.ndarray) -> np.ndarray:
        """One window of each row of cells, padded."""
        windows = padding_cells((len(within), self.length), self.pad_id)
        for window, cells, start in zip(windows, rows, (within * self.length).tolist()):
            window[: max(0, len(cells) - start)] = cells[start : start + self.length]
        return windows

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        return batch_of_cells(gathered) if gathered.dtype == CELL else unpadded_batch(gathered)

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return self.rows.fetches(self.windows.find(self.stored_rows(indices))[0])

    def _plan_of_rows(self) -> Plan:
        if (blocks := self.rows.blocks) is None:
            return Plan(len(self))
        kept = [range(self.windows.before(part.start), self.windows.before(part.stop)) for part in self.kept.ranges]
        return Plan(len(self), blocks=blocks._replace(bounds=self.windows.before(blocks.bounds)).within(kept))

    def _content(self) -> str:
        return self.rows.fingerprint

    def fingerprint(self) -> dict[str, Any]:
        windows = int(self.windows.before(len(self.rows)))
        return {**super().fingerprint(), **({"windows": windows} if windows > len(self.rows) else {})}

    def locate(self, index: int) -> str:
        [row], [window] = self.windows.find(self.stored_rows(np.array([index])))
        return self.rows.locate(int(row)) + (f", from token {window * self.length}" if window else "")


def check_suits_mds(rows: MdsRows, asked: Asked) -> None:
    if asked.features != "huggingface" or asked.use_vsl:
        raise DataError(f"{rows.place} holds rows of tokens, not Cerebras' samples. Leave out features and use_vsl.")
    check_fields(rows.place, [*(column.name for column in rows.columns), *rows.unshared], asked.fields)
    refuse_idle_options("without max_seq_len", truncate=asked.truncate and asked.max_seq_len is None)


class MdsTokens(MdsWindows):
    def __init__(
        self, rows: MdsRows, indexes: Sequence[File], asked: Asked, facts: dict[str, Any] | None = None
    ) -> None:
        self.columns, self.asked = TokenColumns(rows, asked.dtype, asked.fields), asked
        facts = {**(facts or {}), "roles": self.columns.roles}
        if self.columns.dtype is not None:
            check_ids_fit(rows.place, self.columns.dtype, facts.get("vocab_size"))
        width = asked.max_seq_len
        width = check_count("max_seq_len", self._first_length() if width is None else width)
        is_measured = asked.max_seq_len is not None and not asked.truncate
        lengths = row_lengths(self.columns, indexes, width) if is_measured else np.array([width])
        if (lengths == width + 1).all():
            warn(
                f"{rows.place}: every row has {width + 1} tokens, so its second window holds one token and teaches "
                f"nothing. Set truncate=True to leave those out, or max_seq_len={width + 1}."
            )
        super().__init__(rows, facts, asked, lengths, width)
        self.rows_read_together = rows_read_together(max(rows.mean_row_bytes, width), self.is_fetched)

    def _first_length(self) -> int:
        return len(self.columns.ids(self.columns.rows.take(np.zeros(1, np.int64))[0]))

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        numbers, within = self.windows.find(stored)
        rows, starts = self.rows.take(numbers), within * self.length
        is_plain = isinstance(rows, np.ndarray) and not self.columns.roles
        matrix = self.columns.matrix(np.asarray(rows)) if is_plain else None
        if matrix is not None and starts.max() + self.length <= matrix.shape[1]:
            self._check_lengths(numbers, matrix.shape[1], matrix.shape[1])
            if not starts.any():
                return matrix[:, : self.length]
            return sliding_window_view(matrix, self.length, axis=1)[np.arange(len(starts)), starts]
        cells = [self.columns.cells(row, self.pad_id) for row in rows]
        self._check_lengths(numbers, np.array(list(map(len, cells))) - 1, np.array(list(map(length_of, cells))))
        return self._cut(cells, within)

    def _check_lengths(self, rows: np.ndarray, as_stored: np.ndarray | int, unpadded: np.ndarray | int) -> None:
        if self.asked.max_seq_len is None and np.any(as_stored != self.length):
            raise NotTheRowsFaultError(f"{self.rows.place}: its rows differ in length. Set max_seq_len.")
        is_too_long = unpadded > self.length * (self.windows.before(rows + 1) - self.windows.before(rows))
        if not self.asked.truncate and is_too_long.any():
            raise NotTheRowsFaultError(
                f"{self.rows.locate(int(rows[is_too_long.argmax()]))} is longer than other rows, though the sizes in "
                "the index fit rows that are all alike. Raise max_seq_len, or set truncate=True to lose its end."
            )

    def _content(self) -> str:
        content = super()._content()
        return f"{content} as {self.columns.dtype}" if self.columns.tokens.encoding == "bytes" else content
