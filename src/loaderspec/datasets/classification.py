"""Labelled sentences and sentence pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, listing
from loaderspec._formats import TABLE_SUFFIXES, RecordReader, match_column
from loaderspec._storage import File, Paths, find_split_files
from loaderspec.datasets._labels import LABEL_FIELDS, LabelNames, number_labels
from loaderspec.datasets._store import Store
from loaderspec.datasets._text import Encoder, Sentences, TextDataset, tensors
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Ragged, Sample
from loaderspec.specs._contract import Traits, compared_on_resume
from loaderspec.specs._order import Lengths, Rows

__all__ = ["spec"]

# GLUE's MNLI, MRPC, RTE and SST-2, then common names.
_TEXT_COLUMNS = [
    ["sentence1", "sentence2"],
    ["#1 String", "#2 String"],
    ["premise", "hypothesis"],
    ["sentence"],
    ["text"],
]
_LABEL_COLUMNS = [["gold_label"], ["Quality"], ["label"]]


@compared_on_resume(but=("tokenizer", "text_cols", "max_seq_len", "label_names", "do_lower"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    text_cols: str | int | Sequence[str | int] | None = None,
    label_col: str | int | None = None,
    max_seq_len: int | None = None,
    label_names: LabelNames = None,
    do_lower: bool | None = None,
    bucket: bool = False,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of a tokenizer's model inputs, padded to the longest row, and `labels`.

    Args:
        tokenizer: A Hugging Face tokenizer or its name, or a WordPiece vocabulary file.
        text_cols, label_col: One or two columns of text, and the labels. GLUE's layouts are found by their headers.
        max_seq_len: Defaults to the tokenizer's. A pair is shortened at the end of its longer text.
        label_names: The classes in order, or a JSON file of them. By default numbers stay numbers, MNLI's names get
            their usual ids, and other names are sorted; the dataset has them under this name.
        do_lower: For a vocabulary file. Defaults to whether it is uncased.
    """
    files = find_split_files(path, TABLE_SUFFIXES)
    text_cols = _known_columns(files[0], _TEXT_COLUMNS, "text_cols", encoding) if text_cols is None else text_cols
    label_col = _known_columns(files[0], _LABEL_COLUMNS, "label_col", encoding)[0] if label_col is None else label_col
    sentences = Sentences(Encoder(tokenizer, do_lower), text_cols, max_seq_len)

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        ids: dict[str, int] = {}
        places = facts["labels"] = {}
        for block in reader.blocks(files, [label_col, *sentences.columns]):
            labels, *texts = map(block.texts, range(len(block.columns)))
            kept = [bool(label) and any(row) for label, *row in zip(labels, *texts)]
            reader.notes["rows without a label or any text were skipped"] += kept.count(False)
            for row, label in compress(enumerate(labels), kept):
                if label not in ids:
                    ids[label], places[label] = len(ids), block.place(row)
            if any(kept):
                encoded = sentences.encode([list(compress(column, kept)) for column in texts], reader.notes)
                yield {**encoded, "labels": Ragged.of([[ids[label]] for label in compress(labels, kept)])}

    store = Store(files, ["classification", sentences.options, label_col], fill, encoding)
    dataset = _Classification(store, sentences, label_names, bucket, max_tokens)
    dataset.options = {"label_col": label_col}
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


def _known_columns(file: File, layouts: list[list[str]], option: str, encoding: str) -> list[str]:
    for columns in layouts:
        names = RecordReader(encoding).column_names(file, columns)
        if all(match_column(column, names) for column in columns):
            return columns
    raise DataError(f"{file} has the columns {listing(names)}, which is no layout that is known. Set {option}.")


class _Classification(TextDataset):
    def __init__(
        self, store: Store, sentences: Sentences, label_names: LabelNames, bucket: bool, max_tokens: int | None
    ) -> None:
        self.store, self.sentences = store, sentences
        self.label_values, self.label_names = number_labels(store.facts["labels"], label_names)
        super().__init__([sentences.group], bucket, max_tokens)

    @property
    def traits(self) -> Traits:
        return replace(
            super().traits,
            learned={"label_names": self.label_names},
            meanings=self.sentences.encoder.meanings,
            model_options=self.model_options,
            decode=self.decode,
            values_of=self._values_of,
        )

    def _values_of(self, name: str) -> np.ndarray | None:
        return (
            self.label_values[self.store["labels"].values]
            if name in (*LABEL_FIELDS, self.options["label_col"])
            else None
        )

    def __len__(self) -> int:
        return len(self.store)

    def row_lengths(self) -> Lengths:
        return Lengths(self.store["input_ids"].lengths)

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        labels = self.label_values[self.store["labels"].values[rows.indices]]
        return tensors(self.sentences.read(self.store, rows.indices) | {"labels": labels})

    def decode(self, sample: Sample) -> str:
        label = sample["labels"].item()
        text = self.sentences.encoder.decode(sample["input_ids"])
        return f"{text} → {self.label_names[label] if self.label_names else label}"

    def fingerprint(self) -> dict[str, Any]:
        return {"content": self.store.content, "tokenizing": self.sentences.options, "label_names": self.label_names}

    def locate(self, index: int) -> str:
        return self.store.place

    def model_options(self) -> dict[str, Any]:
        is_regression = self.label_values.dtype.kind == "f"
        classes = 1 if is_regression else len(self.label_names or ()) or max(2, int(self.label_values.max()) + 1)
        return {"vocab_size": self.sentences.encoder.size, "num_classes": classes}
