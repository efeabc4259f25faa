"""Masked language modelling: from plain text, or from Cerebras' pre-masked or dynamic-mask CSV."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, check_choice, check_count, refuse_idle_options
from loaderspec._records import RecordReader, TextOptions
from loaderspec._storage import File, Paths
from loaderspec.datasets._filling import Block, Found, InTasks, shares_of_files
from loaderspec.datasets._store import Store
from loaderspec.datasets._text import (
    Encoder,
    Masker,
    Respeller,
    StoredText,
    documents_of,
    dynamic_blocks,
    is_table,
    listed_files,
    premasked_blocks,
    tensors,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import IGNORED, Batch, Ragged, count_labels, group
from loaderspec.specs._contract import Traits, compared_on_resume
from loaderspec.specs._order import Rows

__all__ = ["spec"]


@compared_on_resume(but=("tokenizer", "vocab_file", "do_lower", "max_seq_len"))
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
    text_col: str | int = "text",
    bucket: bool = False,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    max_ragged_rows: int = 0,
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Returns a spec of masked text for BERT. Masks are drawn anew in each epoch, unless a table has `input_ids`.

    Args:
        path: Text files; or tables with a column of text, of `tokens`, or of `input_ids` that are already masked.
        tokenizer, vocab_file: A Hugging Face tokenizer or its name, or a WordPiece vocabulary file.
        do_lower: Whether to lower the case for a vocabulary file. Defaults to whether that is uncased.
        max_seq_len: Text is packed into rows of this length, 512 by default. A CSV's pairs must fit in it, and its
            single texts are cut into several rows.
        masked_lm_prob, max_predictions_per_seq: The share of a row's tokens to predict, and the most in any row.
        mask_whole_word: Choose all the pieces of a word together.
        disable_nsp: Leave out a CSV's `token_type_ids` and `next_sentence_label`.
        features: "huggingface" gives int64, padded to the longest row, with `labels` of -100 where there is no loss.
            "cerebras" gives int32 at full width, with `masked_lm_mask`.
        gather_mlm_labels: With "cerebras", give the labels packed, with `masked_lm_positions`.
        text_col: The name or the position of a table's column of text.
        bucket, max_tokens: Batch rows of like length; or do so, and fill each batch up to this many tokens.
        encoding, max_ragged_rows, header, separator, quoting: How files of text are read, as in `tabular.spec`.
    """
    check_choice("features", features, ("huggingface", "cerebras"))
    if not 0 < masked_lm_prob <= 1:
        raise DataError(f"masked_lm_prob must be above 0 and at most 1, not {masked_lm_prob}.")
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    files = listed_files(path, vocab_file, reading)
    refuse_idle_options(
        "unless features is 'cerebras'", gather_mlm_labels=features != "cerebras" and not gather_mlm_labels
    )
    first = next(iter(files))
    names = [name.lower() for name in RecordReader(reading).column_names(first)] if is_table(first, reading) else []
    # If the user names a column of text, that is read, whatever else the table has.
    is_masked, is_split = (name in names and text_col == "text" for name in ("input_ids", "tokens"))
    if is_masked and mask_whole_word:
        raise DataError(f"{first} is already masked, so mask_whole_word cannot apply. Leave it out.")
    refuse_idle_options("to rows that are already masked", masked_lm_prob=is_masked and masked_lm_prob != 0.15)
    refuse_idle_options("to text that is not a table", text_col=not is_table(first, reading) and text_col != "text")
    needs_none = is_masked and tokenizer is None and vocab_file is None
    encoder = None if needs_none else Encoder.from_either(tokenizer, vocab_file, do_lower)
    if max_seq_len is not None:
        check_count("max_seq_len", max_seq_len, least=3)
    options = [max_seq_len, disable_nsp, encoder and encoder.key, list(files.values())]
    if encoder is None or is_masked:
        fill = premasked_blocks(files, names, disable_nsp, max_seq_len)
        store = Store(list(files), ["premasked", options], fill, reading)
    elif is_split:
        fill = dynamic_blocks(files, encoder, disable_nsp, max_seq_len)
        store = Store(list(files), ["dynamic", options], fill, reading)
    else:
        store = _packed_text(list(files), encoder, text_col, max_seq_len or 512, reading)
    if encoder is not None:
        encoder.check_suits(store.place, store["input_ids"].values)
    width, most = max_seq_len or store.facts["width"], _most_predictions(store, max_predictions_per_seq)
    masker = None if encoder is None or is_masked else _masker(encoder, masked_lm_prob, mask_whole_word, most, width)
    most = most if masker is None else masker.most
    dataset = _Bert(store, encoder, masker, features, gather_mlm_labels, width, most)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)


def _packed_text(files: list[File], encoder: Encoder, column: str | int, length: int, reading: TextOptions) -> Store:
    """Tokenises all the text, and stores it end to end in rows of `length` that each have a [CLS] and a [SEP]."""
    ends = encoder.special("cls", "[CLS]"), encoder.special("sep", "[SEP]")
    respell = Respeller(encoder)

    def rows_of(ids: np.ndarray, width: int) -> dict[str, Ragged]:
        rows = np.pad(ids.reshape(-1, width), ((0, 0), (1, 1)), constant_values=((0, 0), ends))
        return {"input_ids": Ragged.from_lengths(rows.ravel(), np.full(len(rows), width + 2))}

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[Block]:
        blocks = (
            list(filter(None, block)) for part in reader.parts for block in documents_of(reader, part.file, column)
        )
        return ({"ids": ids} for ids in encoder.plain_ids(list(respell(texts, facts)) for texts in blocks if texts))

    def end_to_end(blocks: Iterator[Block], found: Found) -> Iterator[Block]:
        found.facts["width"] = length
        left: np.ndarray = np.empty(0, np.int32)
        for block in blocks:
            ids = np.concatenate([left, block["ids"].values])
            whole, left = np.split(ids, [len(ids) - len(ids) % (length - 2)])
            yield rows_of(whole, length - 2)
        if len(left):
            yield rows_of(left, len(left))

    in_tasks = InTasks(lambda _: shares_of_files(files, reading, fill, has_plain_text=True), end_to_end)
    return Store(files, ["masked text", encoder.key, column, length], in_tasks, reading)


def _most_predictions(store: Store, given: int | None) -> int | None:
    stored = store.facts.get("predictions")
    if given is not None and check_count("max_predictions_per_seq", given) < (stored or 0):
        raise DataError(f"{store.place} holds {stored} predictions a row, more than {given}.")
    return stored if given is None else given


def _masker(encoder: Encoder, rate: float, whole_word: bool, most: int | None, width: int) -> Masker:
    roles = {role: encoder.special(role, f"[{role.upper()}]") for role in ("cls", "sep", "pad", "mask")}
    maskable = np.ones(encoder.size, bool)
    maskable[list(roles.values())] = False
    most = most or (width if whole_word else max(1, round(width * rate)))
    return Masker(roles["mask"], maskable, _continues_a_word(encoder) if whole_word else None, rate, most, width)


def _continues_a_word(encoder: Encoder) -> np.ndarray:
    """Returns whether each id continues a word. WordPiece marks those, and BPE and SentencePiece mark the others."""
    pieces, is_marked = encoder.vocabulary, np.zeros(encoder.size, bool)
    marks_starts = sum(token.startswith(("Ġ", "▁")) for token in pieces) > len(pieces) // 10
    marks = ("Ġ", "▁") if marks_starts else ("##",)
    is_marked[[index for token, index in pieces.items() if token.startswith(marks)]] = True
    return is_marked ^ marks_starts


class _Bert(StoredText):
    """Rows of ids that `masker` masks as they are read. Without one, the store holds the masked positions."""

    most_threads = 4

    def __init__(
        self,
        store: Store,
        encoder: Encoder | None,
        masker: Masker | None,
        features: str,
        gather: bool,
        width: int,
        most: int | None,
    ) -> None:
        self.store, self.encoder, self.masker = store, encoder, masker
        self.features, self.gather, self.width, self.most = features, gather, width, most
        self.options = {"max_predictions_per_seq": most}
        self.pad_id = store.facts.get("pad_id", 0) if encoder is None else encoder.special("pad", "[PAD]")
        if features == "huggingface":
            self.groups = [group(attention_mask=0, input_ids=self.pad_id, token_type_ids=0, labels=IGNORED)]

    @property
    def is_random(self) -> bool:
        return self.masker is not None

    @property
    def traits(self) -> Traits:
        return replace(
            super().traits,
            count_loss_tokens=self.count_loss_tokens,
            meanings=lambda: {"features": self.features, **(self.encoder.meanings() if self.encoder else {})},
            model_options=lambda: {**self.model_options(), "features": self.features},
        )

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        return tensors(self._arrays(rows))

    def read_many(self, batches: Sequence[Rows]) -> list[dict[str, torch.Tensor]]:
        """Masks several batches at once, since longer NumPy calls leave the GIL free for other threads."""
        rows, padded = Rows.joined(batches), self.padding.pad_values
        arrays, read = self._arrays(rows), []
        lengths = self.store["input_ids"].bounds(rows.indices)[1]
        for start, stop in pairwise(accumulate(map(len, batches), initial=0)):
            kept = slice(start, stop), slice(lengths[start:stop].max())
            parts = {name: array[kept if name in padded else kept[0]] for name, array in arrays.items()}
            read.append(tensors({name: np.ascontiguousarray(part) for name, part in parts.items()}))
        return read

    def _arrays(self, rows: Rows) -> dict[str, np.ndarray]:
        store, indices, is_cerebras = self.store, rows.indices, self.features == "cerebras"
        dtype, width = (np.int32, self.width) if is_cerebras else (np.int64, None)
        ids = store["input_ids"].take_padded(indices, self.pad_id, width, dtype)
        used = np.arange(ids.shape[1]) < store["input_ids"].bounds(indices)[1][:, None]
        if self.masker is not None:
            slots, places, originals = self.masker(ids, used, rows.keys)
        else:
            positions = store["positions"].take_padded(indices, -1)
            slots, chosen = np.nonzero(positions >= 0)
            places, originals = positions[slots, chosen], store["labels"].take_padded(indices, 0)[slots, chosen]
        batch = {"input_ids": ids, "attention_mask": used.astype(dtype)}
        if "token_type_ids" in store.columns:
            batch["token_type_ids"] = store["token_type_ids"].take_padded(indices, 0, ids.shape[1], dtype)
        if "next_sentence_label" in store.columns:
            labels = store["next_sentence_label"].values[indices].astype(dtype)
            batch["next_sentence_label"] = labels[:, None] if is_cerebras and self.masker else labels
        if is_cerebras and self.gather:
            counts = np.bincount(slots, minlength=len(ids))
            fields = {"labels": originals, "masked_lm_positions": places, "masked_lm_mask": np.ones(len(places))}
            return batch | {
                name: Ragged.from_lengths(v, counts).padded(0, self.most, dtype) for name, v in fields.items()
            }
        batch["labels"] = np.full(ids.shape, 0 if is_cerebras else IGNORED, dtype)
        batch["labels"][slots, places] = originals
        if is_cerebras:
            batch["masked_lm_mask"] = np.zeros(ids.shape, dtype)
            batch["masked_lm_mask"][slots, places] = 1
        return batch

    def count_loss_tokens(self, batch: Batch) -> int:
        return int(batch["masked_lm_mask"].sum()) if self.features == "cerebras" else count_labels(batch)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": self.store.content,
            "tokenizer": self.encoder and self.encoder.key,
            "max_seq_len": self.width,
            **self.store.marks,
        }
