"""MDS with a tokenizer, as LLM Foundry's `text` loader reads it: rows of text, or of that tokenizer's ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, check_count, refuse_idle_options
from loaderspec._formats import MdsRows, RowLayout, ShardSizes
from loaderspec._storage import File
from loaderspec.datasets._store import Store
from loaderspec.datasets._text.mds_columns import has_marked_tokens
from loaderspec.datasets._text.mds_tokens import MdsTokens, MdsWindows, check_suits_mds
from loaderspec.datasets._text.mds_windows import rows_in_turn
from loaderspec.datasets._text.token_marks import cells_of
from loaderspec.datasets._text.token_rows import Asked
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.datasets._text.unknown import refuse_unsuited_tokenizer
from loaderspec.specs._batch import IGNORED, TOKEN_FIELD_ROLES, Ragged, Sample
from loaderspec.specs._contract import Fetch, Traits


def open_mds_tokens(indexes: Sequence[File], asked: Asked, tokenizer: Any, check_hashes: bool) -> MdsWindows:
    rows = MdsRows(indexes, asked.ordering, check_hashes)
    check_suits_mds(rows, asked)
    if tokenizer is None:
        return MdsTokens(rows, indexes, asked)
    has_text = any(column.name == "text" for column in rows.columns)
    kind = _MdsText if has_text and not has_marked_tokens(rows, asked.fields) else _KnownTokens
    return kind(rows, indexes, asked, Encoder(tokenizer))


def _special_id(encoder: Encoder, role: str) -> int | None:
    return getattr(encoder.source, f"{role}_token_id", None)


def _facts_of(encoder: Encoder) -> dict[str, Any]:
    size = max(encoder.size, max(encoder.vocabulary.values()) + 1)
    return {"pad_id": _special_id(encoder, "pad"), "vocab_size": size, "id_limit": size}


class _OfTokenizer(MdsWindows):
    """Windows whose ids are known to be those of `encoder`."""

    encoder: Encoder
    # Many tokenizers have no pad token of their own, and are given their end token for one.
    pad_is_also_text: bool

    @property
    def traits(self) -> Traits:
        return replace(super().traits, tokenizer=self.encoder.tokenizer, meanings=self.encoder.meanings)

    def decode(self, sample: Sample) -> str:
        return self.encoder.decode(sample["input_ids"])

    def fingerprint(self) -> dict[str, Any]:
        facts = {**super().fingerprint(), "tokenizing": [self.encoder.key, self.facts["pad_id"]]}
        return {**facts, "pad token": "is also text"} if self.pad_is_also_text else facts


class _KnownTokens(_OfTokenizer, MdsTokens):
    """The tokenizer's pad token carries no loss. If it also ends or starts texts, only its repeats are padding."""

    def __init__(self, rows: MdsRows, indexes: Sequence[File], asked: Asked, encoder: Encoder) -> None:
        super().__init__(rows, indexes, asked, _facts_of(encoder))
        self.encoder, pad_id = encoder, self.facts["pad_id"]
        self.pad_is_also_text = pad_id is not None and pad_id in [_special_id(encoder, end) for end in ("eos", "bos")]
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


class _MdsText(_OfTokenizer):
    """One document a row. To count their windows, all are tokenised once, unless they are to be truncated."""

    def __init__(self, rows: MdsRows, indexes: Sequence[File], asked: Asked, encoder: Encoder) -> None:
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
        self.rows, self.layout, self.encoder, facts = rows, RowLayout(rows.columns), encoder, _facts_of(encoder)
        self.backend, self.store = encoder.backend(width if asked.truncate else None), None
        if not asked.truncate:
            files = [*indexes, *ShardSizes(indexes).files()]
            key = ["MDS text", [file.identity for file in files], encoder.key, facts["pad_id"]]
            self.store = Store([], key, lambda _, found: self._tokenise_all(facts["pad_id"], found), place=rows.place)
        if self.store is None:
            lengths, self.pad_is_also_text = np.array([width]), facts["pad_id"] in self.backend.encode("").ids
        else:
            lengths, self.pad_is_also_text = self.store["ids"].lengths, self.store.facts["has_pad"]
            refuse_unsuited_tokenizer(rows.place, self.store["ids"].values, encoder)
        super().__init__(rows, facts, asked, lengths, width)

    def _tokenise_all(self, pad_id: int | None, found: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        found["has_pad"] = False
        for numbers, rows in rows_in_turn(self.rows, np.arange(len(self.rows)), "Tokenising"):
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

    @property
    def is_fetched(self) -> bool:
        return self.store is None and self.rows.is_fetched

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return super().fetches(indices) if self.is_fetched else ()
