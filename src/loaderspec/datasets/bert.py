"""Masked language modelling: from plain text, or from Cerebras' pre-masked or dynamic-mask CSV."""

import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, check_choice, check_count
from loaderspec._formats.records import TABLE_SUFFIXES, TableReader
from loaderspec._storage.finding import Paths
from loaderspec.datasets._text.bert_files import dynamic_blocks, premasked_blocks
from loaderspec.datasets._text.cerebras import listed_files
from loaderspec.datasets._text.dataset import TextDataset, tensors
from loaderspec.datasets._text.masking import Masker
from loaderspec.datasets._text.store import Flat, Store
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch.padding import group
from loaderspec.specs._contract.dataset import IGNORED
from loaderspec.specs._order.base import Rows
from loaderspec.specs._order.lengths import Lengths

__all__ = ["spec"]


def spec(
    path: Paths,
    *,
    tokenizer: Any = None,
    vocab_file: str | os.PathLike[str] | None = None,
    do_lower: bool | None = None,
    max_seq_len: int | None = None,
    masked_lm_prob: float = 0.15,
    max_predictions_per_seq: int | None = None,
    mask_whole_word: bool = False,
    disable_nsp: bool = False,
    features: Literal["huggingface", "cerebras"] = "huggingface",
    gather_mlm_labels: bool = True,
    text_col: str = "text",
    bucket: bool = False,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches for BERT. A table with `input_ids` is pre-masked, one with `tokens` is masked anew, and so is text.

    Args:
        tokenizer, vocab_file: A Hugging Face tokenizer or its name, or a WordPiece vocabulary file.
        do_lower: For a vocabulary file. Defaults to whether it is uncased.
        max_seq_len: Text is packed into rows of this length, 512 by default. CSV rows must fit in it.
        disable_nsp: Leave out a CSV's `token_type_ids` and `next_sentence_label`.
        features: "huggingface" gives int64, padded to the longest row, with `labels` of -100 where there is no loss.
            "cerebras" gives int32 at full width, with `masked_lm_mask`.
        gather_mlm_labels: With "cerebras", give the labels packed, with `masked_lm_positions`.
    """
    check_choice("features", features, ("huggingface", "cerebras"))
    if not 0 < masked_lm_prob <= 1:
        raise DataError(f"masked_lm_prob must be above 0 and at most 1, not {masked_lm_prob}.")
    if tokenizer is not None and vocab_file is not None:
        raise DataError("Give either tokenizer or vocab_file, not both.")
    files = listed_files(path)
    first = next(iter(files))
    names = TableReader(encoding).column_names(first) if first.name.lower().endswith(TABLE_SUFFIXES) else []
    names = [name.lower() for name in names]
    given = tokenizer if vocab_file is None else Path(vocab_file)
    encoder = None if "input_ids" in names and given is None else Encoder(given, do_lower)
    if max_seq_len is not None:
        check_count("max_seq_len", max_seq_len, least=3)
    options = [max_seq_len, disable_nsp, encoder and encoder.key, list(files.values())]
    if "input_ids" in names:
        store = Store(
            list(files), ["premasked", options], premasked_blocks(files, names, disable_nsp, max_seq_len), encoding
        )
    elif "tokens" in names and encoder is not None:
        store = Store(
            list(files), ["dynamic", options], dynamic_blocks(files, encoder, disable_nsp, max_seq_len), encoding
        )
    else:
        assert encoder is not None
        store = _packed_text(list(files), encoder, text_col, max_seq_len or 512, encoding)
    dataset = _Bert(store, encoder, features, gather_mlm_labels, max_seq_len, max_predictions_per_seq)
    if "input_ids" not in names:
        dataset.mask_anew(masked_lm_prob, mask_whole_word)
    elif mask_whole_word:
        raise DataError(f"{first} is already masked, so mask_whole_word cannot apply. Leave it out.")
    fields: dict[str, Any] = {"attention_mask": 0, "input_ids": dataset.pad_id, "token_type_ids": 0, "labels": IGNORED}
    dataset.set_batching([group(**fields)] if features == "huggingface" else [], bucket, max_tokens)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


def _packed_text(files: list[Path], encoder: Encoder, column: str, length: int, encoding: str) -> Store:
    ends = encoder.special("cls", "[CLS]"), encoder.special("sep", "[SEP]")

    def rows_of(ids: np.ndarray, width: int) -> dict[str, Flat]:
        rows = np.pad(ids.reshape(-1, width), ((0, 0), (1, 1)), constant_values=((0, 0), ends))
        return {"input_ids": Flat(rows.ravel(), np.full(len(rows), width + 2))}

    def blocks(reader: TableReader, facts: dict[str, Any]) -> Iterator[dict[str, Flat]]:
        facts["width"] = length
        left: np.ndarray = np.empty(0, np.int32)
        for flat in encoder.plain_ids(reader.documents(files, column)):
            ids = np.concatenate([left, flat.values])
            whole, left = np.split(ids, [len(ids) - len(ids) % (length - 2)])
            yield rows_of(whole, length - 2)
        if len(left):
            yield rows_of(left, len(left))

    return Store(files, ["masked text", encoder.key, column, length], blocks, encoding)


class _Bert(TextDataset):
    most_threads = 4
    masker: Masker | None = None

    def __init__(
        self, store: Store, encoder: Encoder | None, features: str, gather: bool, width: int | None, most: int | None
    ) -> None:
        self.store, self.encoder, self.features, self.gather = store, encoder, features, gather
        self.width = width or store.facts["width"]
        self.most = store.facts.get("predictions") if most is None else check_count("max_predictions_per_seq", most)
        if (self.most or 0) < store.facts.get("predictions", 0):
            raise DataError(f"{store.place} holds {store.facts['predictions']} predictions a row, more than {most}.")
        self.pad_id = store.facts.get("pad_id", 0) if encoder is None else encoder.special("pad", "[PAD]")

    def mask_anew(self, rate: float, whole_word: bool) -> None:
        encoder = self.encoder
        assert encoder is not None
        roles = {role: encoder.special(role, f"[{role.upper()}]") for role in ("cls", "sep", "pad", "mask")}
        maskable, continues = np.ones(encoder.size, bool), np.zeros(encoder.size, bool)
        maskable[list(roles.values())] = False
        if whole_word:
            # WordPiece marks the pieces that continue a word; byte-level BPE and SentencePiece, those that start one.
            pieces = encoder.vocabulary
            starters = sum(token.startswith(("Ġ", "▁")) for token in pieces) > len(pieces) // 10
            marked = [index for token, index in pieces.items() if token.startswith(("Ġ", "▁") if starters else "##")]
            continues[marked] = True
            continues ^= starters
        if self.most is None:
            self.most = self.width if whole_word else max(1, round(self.width * rate))
        self.masker, self.is_random = (
            Masker(roles["mask"], maskable, continues if whole_word else None, rate, self.most, self.width),
            True,
        )

    def __len__(self) -> int:
        return len(self.store)

    def row_lengths(self) -> Lengths:
        lengths = np.diff(self.store["input_ids"].offsets)
        return Lengths(lengths, lengths)

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        return tensors(self._arrays(rows))

    def read_many(self, batches: Sequence[Rows]) -> list[dict[str, torch.Tensor]]:
        """Longer NumPy calls leave the GIL free for other threads."""
        indices, positions = (
            np.concatenate([getattr(rows, name) for rows in batches]) for name in ("indices", "positions")
        )
        arrays, read = self._arrays(Rows(indices, positions, batches[0].epoch_key)), []
        lengths = self.store["input_ids"].bounds(indices)[1]
        for start, stop in pairwise(accumulate(map(len, batches), initial=0)):
            kept = slice(start, stop), slice(lengths[start:stop].max())
            parts = {name: array[kept if name in self.pad_values else kept[0]] for name, array in arrays.items()}
            read.append(tensors({name: np.ascontiguousarray(part) for name, part in parts.items()}))
        return read

    def _arrays(self, rows: Rows) -> dict[str, np.ndarray]:
        store, indices, is_cerebras = self.store, rows.indices, self.features == "cerebras"
        dtype, width = (np.int32, self.width) if is_cerebras else (np.int64, None)
        ids = store["input_ids"].padded(indices, self.pad_id, width, dtype)
        used = np.arange(ids.shape[1]) < store["input_ids"].bounds(indices)[1][:, None]
        if self.masker is not None:
            slots, places, originals = self.masker(ids, used, rows.keys)
        else:
            positions = store["positions"].padded(indices, -1)
            slots, chosen = np.nonzero(positions >= 0)
            places, originals = positions[slots, chosen], store["labels"].padded(indices, 0)[slots, chosen]
        batch = {"input_ids": ids, "attention_mask": used.astype(dtype)}
        if "token_type_ids" in store.columns:
            batch["token_type_ids"] = store["token_type_ids"].padded(indices, 0, ids.shape[1], dtype)
        if "next_sentence_label" in store.columns:
            labels = store["next_sentence_label"].values[indices].astype(dtype)
            batch["next_sentence_label"] = labels[:, None] if is_cerebras and self.masker else labels
        if is_cerebras and self.gather:
            counts = np.bincount(slots, minlength=len(ids))
            fields = {"labels": originals, "masked_lm_positions": places, "masked_lm_mask": np.ones(len(places))}
            return batch | {name: Flat(v, counts).padded(0, self.most, dtype) for name, v in fields.items()}
        batch["labels"] = np.full(ids.shape, 0 if is_cerebras else IGNORED, dtype)
        batch["labels"][slots, places] = originals
        if is_cerebras:
            batch["masked_lm_mask"] = np.zeros(ids.shape, dtype)
            batch["masked_lm_mask"][slots, places] = 1
        return batch

    def count_loss_tokens(self, batch: Any) -> int:
        return int(batch["masked_lm_mask"].sum() if self.features == "cerebras" else (batch["labels"] != IGNORED).sum())

    def decode(self, sample: Any) -> str | None:
        return self.encoder.decode(sample["input_ids"]) if self.encoder else None

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": self.store.content,
            "tokenizer": self.encoder and self.encoder.key,
            "max_seq_len": self.width,
        }

    def locate(self, index: int) -> str:
        return self.store.place

    def model_options(self) -> dict[str, Any]:
        return {"vocab_size": self.encoder and self.encoder.size, "features": self.features}
