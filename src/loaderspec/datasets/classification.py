"""Labelled sentences and sentence pairs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, listing, refuse_idle_options, warn
from loaderspec._labels import (
    LABEL_FIELDS,
    LabelNames,
    Unlabelled,
    missing_labels,
    number_labels,
    refuse_doubtful_labels,
)
from loaderspec._records import TABLE_SUFFIXES, RecordReader, TextOptions, match_column
from loaderspec._storage import File, Paths, find_split_files
from loaderspec.datasets._filling import Block, Found, InTasks, shares_of_files
from loaderspec.datasets._store import Store, place_of, places_of
from loaderspec.datasets._text import Encoder, Sentences, StoredText, tensors
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Ragged, Sample
from loaderspec.specs._contract import Traits, compared_on_resume
from loaderspec.specs._order import Lengths, Rows

__all__ = ["spec"]

# The text columns that are looked for: those of GLUE's MNLI, MRPC, RTE and SST-2, and then other common names.
_TEXT_COLUMNS = [
    ["sentence1", "sentence2"],
    ["#1 String", "#2 String"],
    ["premise", "hypothesis"],
    ["sentence"],
    ["text"],
]
_LABEL_COLUMNS = ["gold_label", "Quality", "label"]
_SKIPPED = "rows without a label or any text were skipped (label_col=False keeps them)"
# Columns that cannot be labels. A file with only these beside its text, such as GLUE's test files, is unlabelled.
_NO_LABEL = re.compile(r"|(.*[ _#])?(index|idx|id|ID)|.*[a-z]ID|genre|.*parse")


@compared_on_resume(but=("tokenizer", "text_cols", "max_seq_len", "label_names", "do_lower"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    text_cols: str | int | Sequence[str | int] | None = None,
    label_col: str | int | bool | None = None,
    unlabelled: Unlabelled = (),
    max_seq_len: int | None = None,
    label_names: LabelNames = None,
    do_lower: bool | None = None,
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
    """Batches of a tokenizer's model inputs, padded to the longest row, and `labels`.

    Args:
        path: A table, or a folder, glob or list of them.
        tokenizer: A Hugging Face tokenizer or its name, or a WordPiece vocabulary file.
        text_cols, label_col: One or two columns of text, and the labels. GLUE's layouts are found by their headers.
            With `label_col=False`, batches have no labels.
        unlabelled: Labels that mean "no label", such as -1. Those rows are skipped, as SNLI's "-" and empty ones are.
        max_seq_len: A row's most tokens, by default the tokenizer's limit. A pair loses the end of its longer text.
        label_names: The classes in order, or a JSON file of them, which labels are matched to by name. By default
            numbers stay numbers, MNLI's names get their usual ids, and other names are sorted. The result is the
            dataset's `label_names`.
        do_lower: Whether to lower-case text for a vocabulary file. By default it is done if the vocabulary is uncased.
        bucket, max_tokens: They batch rows by length, as in `translation.spec`.
        encoding, max_ragged_rows, header, separator, quoting: How text files are read, as in `tabular.spec`.
    """
    files = find_split_files(path, TABLE_SUFFIXES)
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    reading.refuse_unless_delimited(files)
    text_cols = _text_columns(files[0], reading) if text_cols is None else text_cols
    sentences = Sentences(Encoder(tokenizer, do_lower), text_cols, max_seq_len)
    if label_col is True:
        raise DataError("label_col must be a column's name or number, or false for a file without labels.")
    label_col = _label_column(files[0], sentences.columns, reading) if label_col is None else label_col
    label_cols = [] if label_col is False else [label_col]
    refuse_idle_options("without a column of labels", unlabelled=not label_cols and np.size(unlabelled))

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[Block]:
        for part in reader.parts:
            for block in reader.blocks([part.file], [*label_cols, *sentences.columns]):
                texts = list(map(block.texts, range(len(block.columns))))
                labels = texts.pop(0) if label_cols else []
                # Without labels, rows without text stay, so that predictions line up with the file.
                kept = [bool(label) and any(row) for label, *row in zip(labels, *texts)] or [True] * len(block.numbers)
                reader.notes[_SKIPPED] += kept.count(False)
                if any(kept):
                    encoded = sentences.encode([list(compress(column, kept)) for column in texts], reader.notes, facts)
                    encoded |= {"labels": _as_bytes(compress(labels, kept))} if label_cols else {}
                    yield encoded | places_of(block.unit, compress(block.numbers, kept), part.number, facts)

    in_tasks = InTasks(lambda _: shares_of_files(files, reading, fill), partial(_with_labels_numbered, files))
    store = Store(files, ["classification with places", sentences.options, label_col], in_tasks, reading)
    sentences.encoder.check_suits(store.place, store["input_ids"].values)
    dataset = _Classification(store, sentences, label_names, unlabelled)
    dataset.options = {"label_col": label_col}
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)


def _as_bytes(labels: Iterable[str]) -> Ragged:
    encoded = [label.encode() for label in labels]
    return Ragged.from_lengths(np.frombuffer(b"".join(encoded), np.uint8), np.array(list(map(len, encoded))))


def _with_labels_numbered(files: list[File], blocks: Iterator[Block], found: Found) -> Iterator[Block]:
    """Numbers the labels in order of appearance, and records as the fact "labels" where each first stands."""
    ids: dict[bytes, int] = {}
    places = found.facts["labels"] = {}
    for block in blocks:
        if "labels" not in block:
            yield block
            continue
        text = block["labels"].values.tobytes()
        labels = [text[start:stop] for start, stop in pairwise(block["labels"].offsets.tolist())]
        for row, label in enumerate(labels):
            if label not in ids:
                ids[label], places[label.decode()] = len(ids), place_of(block["place"][row], files, found.facts)
        yield {
            **block,
            "labels": Ragged.from_lengths(
                np.array([ids[label] for label in labels], np.int32), np.ones(len(labels), np.int64)
            ),
        }


def _text_columns(file: File, reading: TextOptions) -> list[str]:
    for columns in _TEXT_COLUMNS:
        names = RecordReader(reading).column_names(file, columns)
        if all(match_column(column, names) for column in columns):
            return columns
    if not names:
        raise DataError(f"{file} is empty. Remove it, or write it again.")
    raise DataError(f"{file} has the columns {listing(names)}, which is no layout that is known. Set text_cols.")


def _label_column(file: File, text_cols: Sequence[str | int], reading: TextOptions) -> str | bool:
    for column in _LABEL_COLUMNS:
        if match_column(column, RecordReader(reading).column_names(file, [column])):
            return column
    names = RecordReader(reading).column_names(file, text_cols)
    texts = {at for column in text_cols for at in match_column(column, names)}
    if names and all(at in texts or _NO_LABEL.fullmatch(name) for at, name in enumerate(names)):
        warn(f"{file} has no labels, so nor have its batches. To confirm, set label_col=False.")
        return False
    raise DataError(
        f"{file} has the columns {listing(names)}, which is no layout that is known. Set label_col to the labels' "
        "column, or to false if there are none."
    )


class _Classification(StoredText):
    def __init__(self, store: Store, sentences: Sentences, label_names: LabelNames, unlabelled: Unlabelled) -> None:
        self.store, self.sentences, self.has_labels = store, sentences, "labels" in store.columns
        found = store.facts["labels"]
        skipped = missing_labels(found, label_names, unlabelled)
        places = {label: place for label, place in found.items() if label not in skipped}
        if label_names is None:
            refuse_doubtful_labels(places)
        values, self.label_names = number_labels(places, label_names)
        is_label = np.array([label in places for label in found], bool)
        # The store numbers labels in order of appearance. This maps those numbers to the values in batches.
        self.label_values = np.zeros(len(found), values.dtype)
        self.label_values[is_label] = values
        self.kept = None if is_label.all() else np.flatnonzero(is_label[store["labels"].values])
        if not len(self):
            raise DataError(f"{store.place} has no row with a label. To read it without, set label_col=False.")
        store.report({f"rows labelled {listing(sorted(skipped))} were skipped": len(store) - len(self)})
        self.encoder, self.groups = sentences.encoder, [sentences.group]

    @property
    def traits(self) -> Traits:
        return replace(super().traits, learned={"label_names": self.label_names}, values_of=self._values_of)

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.kept is None else self.kept[indices]

    def _labels(self, indices: np.ndarray) -> np.ndarray:
        return self.label_values[self.store["labels"].values[self.stored_rows(indices)]]

    def _values_of(self, name: str) -> np.ndarray | None:
        is_label = self.has_labels and name in (*LABEL_FIELDS, self.options["label_col"])
        return self._labels(np.arange(len(self))) if is_label else None

    def __len__(self) -> int:
        return len(self.store if self.kept is None else self.kept)

    def row_lengths(self) -> Lengths:
        return Lengths(self.store["input_ids"].lengths[self.stored_rows(np.arange(len(self)))])

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        labels = {"labels": self._labels(rows.indices)} if self.has_labels else {}
        return tensors(self.sentences.read(self.store, self.stored_rows(rows.indices)) | labels)

    def decode(self, sample: Sample) -> str:
        text = self.sentences.encoder.decode(sample["input_ids"])
        if not self.has_labels:
            return text
        label = sample["labels"].item()
        return f"{text} → {self.label_names[label] if self.label_names else label}"

    def fingerprint(self) -> dict[str, Any]:
        facts = {"content": self.store.content, "tokenizing": self.sentences.options, "label_names": self.label_names}
        return facts | self.store.marks

    def locate(self, index: int) -> str:
        return self.store.locate(index if self.kept is None else self.kept[index])

    def model_options(self) -> dict[str, Any]:
        if self.label_values.dtype.kind == "f":
            return {**super().model_options(), "num_classes": 1}
        classes = len(self.label_names or ()) or max(2, int(self.label_values.max(initial=0)) + 1)
        return {**super().model_options(), "num_classes": classes}
