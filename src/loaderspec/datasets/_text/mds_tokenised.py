"""MDS with a tokenizer, as LLM Foundry's `text` loader reads it: rows of text, or of that tokenizer's ids."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec._formats import MdsRows
from loaderspec.datasets._text.mds_tokens import ABSENT, MdsTokens
from loaderspec.datasets._text.token_rows import Asked
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.specs._batch import IGNORED, Ragged, Sample
from loaderspec.specs._contract import Traits


def tokenised_mds(rows: MdsRows, asked: Asked, dtype: str | None, tokenizer: Any) -> MdsTokens:
    has_text = any(column.name == "text" for column in rows.columns)
    if has_text and asked.max_seq_len is None:
        raise DataError(f"{rows.place} holds text, whose rows differ in length. Set max_seq_len.")
    return (_MdsText if has_text else _KnownTokens)(rows, asked, dtype, Encoder(tokenizer))


class _KnownTokens(MdsTokens):
    """The tokenizer's pad token carries no loss."""

    def __init__(self, rows: MdsRows, asked: Asked, dtype: str | None, encoder: Encoder) -> None:
        super().__init__(rows, asked, dtype)
        self.encoder, self.pad_id = encoder, getattr(encoder.source, "pad_token_id", None)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, tokenizer=self.encoder.tokenizer, meanings=self.encoder.meanings)

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        batch = super()._batch(gathered)
        if self.pad_id is not None:
            batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, self.pad_id)
            batch["labels"] = batch["labels"].masked_fill(batch["input_ids"] == self.pad_id, IGNORED)
        return batch

    def decode(self, sample: Sample) -> str:
        return self.encoder.decode(sample["input_ids"])

    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint(), "tokenizing": [self.encoder.key, self.pad_id]}

    def model_options(self) -> dict[str, Any]:
        return {**super().model_options(), "vocab_size": self.encoder.size}


class _MdsText(_KnownTokens):
    """One document a row, tokenised as it is read, and cut or padded."""

    columns, encodings = ("text",), ("str",)

    def __init__(self, rows: MdsRows, asked: Asked, dtype: str | None, encoder: Encoder) -> None:
        super().__init__(rows, asked, dtype, encoder)
        self.backend, self.rows_read_together = encoder.backend(self.length), None

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        texts = [row[slice(*self.layout.bounds(row)["text"])].decode() for row in map(bytes, self.rows.take(stored))]
        return Ragged.of([row.ids for row in self.backend.encode_batch_fast(texts)]).padded(ABSENT, self.length)
