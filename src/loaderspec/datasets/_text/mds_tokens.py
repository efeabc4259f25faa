"""Reads MDS as LLM Foundry's `text` loader does: rows of tokens, or rows of text with a tokenizer."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from loaderspec._errors import DataError, NotTheRowsFaultError, check_count, refuse_idle_options, warn
from loaderspec._formats import MdsRows, RowLayout, rows_read_together
from loaderspec._records import RecordReader
from loaderspec._storage import File
from loaderspec.datasets._filling import Block, InTasks, shares_of_rows
from loaderspec.datasets._store import Store
from loaderspec.datasets._text.mds_columns import TOKEN_COLUMNS, TokenColumns
from loaderspec.datasets._text.mds_windows import MdsWindows, length_of, row_lengths, rows_in_turn
from loaderspec.datasets._text.token_files import check_ids_fit
from loaderspec.datasets._text.token_marks import cells_of, check_fields
from loaderspec.datasets._text.token_rows import Asked
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.specs._batch import IGNORED, TOKEN_FIELD_ROLES, Ragged


def open_mds_tokens(indexes: Sequence[File], asked: Asked, tokenizer: Any, check_hashes: bool) -> MdsWindows:
    rows = MdsRows(indexes, asked.ordering, check_hashes)
    if asked.features != "huggingface" or asked.use_vsl:
        raise DataError(f"{rows.place} holds rows of tokens, not Cerebras' samples. Leave out features and use_vsl.")
    shared = [column.name for column in rows.columns]
    names = [*shared, *rows.unshared]
    check_fields(rows.place, names, asked.fields)
    refuse_idle_options("without max_seq_len", truncate=asked.truncate and asked.max_seq_len is None)
    if tokenizer is None:
        return MdsTokens(rows, asked, {})
    encoder = Encoder(tokenizer)
    size, pad_id = max(encoder.size, max(encoder.vocabulary.values()) + 1), encoder.own_id("pad")
    facts = {"tokenizer": encoder, "pad_id": pad_id, "vocab_size": size, "id_limit": size}
    # Text is preferred to stored tokens, unless a column such as `labels` goes with those.
    are_marked = {*names} & {*TOKEN_COLUMNS} and any(map({**TOKEN_FIELD_ROLES, **asked.fields}.get, names))
    return (_MdsText if "text" in shared and not are_marked else MdsTokens)(rows, asked, facts)


class MdsTokens(MdsWindows):
    """Stored ids. A tokenizer's pad token is padding, but if it also ends or starts texts, only its repeats are."""

    def __init__(self, rows: MdsRows, asked: Asked, facts: dict[str, Any]) -> None:
        self.columns, self.asked = TokenColumns(rows, asked.dtype, asked.fields), asked
        facts = {**facts, "roles": self.columns.roles}
        if self.columns.dtype is not None:
            check_ids_fit(rows.place, self.columns.dtype, facts.get("vocab_size"))
        width = asked.max_seq_len
        width = check_count("max_seq_len", self.columns.first_length() if width is None else width)
        is_measured = asked.max_seq_len is not None and not asked.truncate
        lengths = row_lengths(self.columns, width) if is_measured else np.array([width])
        if (lengths == width + 1).all():
            warn(
                f"{rows.place}: every row has {width + 1} tokens, so its second window holds one token and teaches "
                f"nothing. Set truncate=True to leave those out, or max_seq_len={width + 1}."
            )
        super().__init__(rows, facts, asked, lengths, width)
        self.rows_read_together = rows_read_together(max(rows.mean_row_bytes, width), self.is_fetched)
        pad_id = facts.get("pad_id")
        self.pad_is_also_text = pad_id is not None and pad_id in map(self.encoder.own_id, ("eos", "bos"))
        is_told = {"attention_mask", "labels", "loss_mask"} & {*self.columns.roles.values()}
        self._finds_padding = pad_id is not None and not (is_told and self.pad_is_also_text)

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        batch = super()._batch(gathered)
        if self._finds_padding:
            is_padding = (batch["input_ids"] == self.pad_id) & (batch["labels"] == self.pad_id)
            if self.pad_is_also_text:
                is_padding &= batch["input_ids"].roll(1, dims=1) == self.pad_id
            batch["labels"] = batch["labels"].masked_fill(is_padding, IGNORED)
        return batch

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

    def fingerprint(self) -> dict[str, Any]:
        facts = super().fingerprint()
        if self.columns.tokens.encoding == "bytes":
            facts["content"] += f" as {self.columns.dtype}"
        return facts


class _MdsText(MdsWindows):
    """One document a row. To count their windows, all are tokenised once, unless they are to be truncated."""

    def __init__(self, rows: MdsRows, asked: Asked, facts: dict[str, Any]) -> None:
        if asked.max_seq_len is None:
            raise DataError(f"{rows.place} holds text, whose rows differ in length. Set max_seq_len.")
        if (encoding := next(column.encoding for column in rows.columns if column.name == "text")) != "str":
            raise DataError(f"{rows.place}: 'text' is {encoding}, not str. Read it with mds.spec.")
        refuse_idle_options("to text", dtype=asked.dtype, fields=any(asked.fields.values()))
        for name in (rows.common_names | rows.unshared.keys()) & TOKEN_FIELD_ROLES.keys() - asked.fields.keys():
            raise DataError(
                f"{rows.place} has {name!r} beside text, and it cannot be matched to tokens that are not stored. Store "
                f"the tokens too, or to go without it, set fields={{{name!r}: None}}."
            )
        width = check_count("max_seq_len", asked.max_seq_len)
        self.rows, self.layout, encoder = rows, RowLayout(rows.columns), facts["tokenizer"]
        self.backend, self.store = encoder.backend(width if asked.truncate else None), None
        if asked.truncate:
            lengths, self.pad_is_also_text = np.array([width]), facts["pad_id"] in self.backend.encode("").ids
        else:
            key = ["MDS text", rows.identity(), encoder.key, facts["pad_id"]]
            in_tasks = InTasks(lambda _: shares_of_rows(len(rows), partial(self._tokenise, facts["pad_id"])))
            self.store = Store([], key, in_tasks, place=rows.place)
            lengths, self.pad_is_also_text = self.store["ids"].lengths, self.store.facts["has_pad"]
            encoder.check_suits(rows.place, self.store["ids"].values)
        super().__init__(rows, facts, asked, lengths, width)
        self.stored_in = rows if self.store is None else None

    def _tokenise(self, pad_id: int | None, own: range, _: RecordReader, found: dict[str, Any]) -> Iterator[Block]:
        found["has_pad"] = False
        for numbers, rows in rows_in_turn(self.rows, np.arange(own.start, own.stop)):
            ids = self._encoded(numbers, rows)
            found["has_pad"] |= pad_id is not None and pad_id in ids.values
            yield {"ids": ids}

    def _encoded(self, numbers: np.ndarray, rows: Iterable[Any]) -> Ragged:
        texts = []
        for number, row in zip(numbers.tolist(), map(bytes, rows)):
            try:
                texts.append(row[slice(*self.layout.bounds(row)["text"])].decode())
            except ValueError as error:
                raise DataError(f"{self.rows.locate(number)} is damaged: {error}. Write it again.") from error
        return Ragged.of([row.ids for row in self.backend.encode_batch_fast(texts)])

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        numbers, within = self.windows.find(stored)
        if self.store is None:
            documents, numbers = self._encoded(numbers, self.rows.take(numbers)), np.arange(len(numbers))
        else:
            documents = self.store["ids"]
        starts = (within * self.length).tolist()
        windows = (documents[number][start : start + self.length] for number, start in zip(numbers.tolist(), starts))
        return self._cut((cells_of(ids, (), self.pad_id) for ids in windows), np.zeros_like(within))
