"""A table's examples, labelled once into the cache and read from there."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec._formats import JSON_SUFFIXES, PARQUET_SUFFIXES, RecordReader, Records, TextOptions
from loaderspec._storage import File
from loaderspec.datasets._chat.examples import Columns, Completion, Example, Row
from loaderspec.datasets._chat.labelling import Labelled, Labeller, Written
from loaderspec.datasets._chat.messages import arguments_as_text, with_parsed_arguments, without_nulls
from loaderspec.datasets._store import Store, mark, places_of
from loaderspec.datasets._text import TextDataset, tensors
from loaderspec.specs._batch import IGNORED, Documents, Ragged, Sample, count_shifted_labels, group
from loaderspec.specs._contract import Traits
from loaderspec.specs._order import Lengths, Rows

_ROWS_TOKENISED_TOGETHER = 256
_SPELT = "rows spell a special token, which is read as that token"

Read = Callable[[Row], list[Example]]


def store_examples(
    files: Sequence[File],
    reading: TextOptions,
    columns: Columns,
    read: Read,
    sides: Sequence[str],
    labeller: Labeller,
    options: object,
) -> Store:
    """`read` gives a row's example for each of the `sides`, whose names go before `input_ids` and `labels`."""

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        for number, file in enumerate(files):
            for block in reader.blocks([file], columns.required, [*columns.optional, "system", "tools"]):
                for start in range(0, len(block.numbers), _ROWS_TOKENISED_TOGETHER):
                    rows = range(len(block.numbers))[start : start + _ROWS_TOKENISED_TOGETHER]
                    if kept := dict(_labelled(block, rows, read, labeller, reader.notes, facts)):
                        yield _by_column(list(kept.values()), sides) | places_of(block, kept, number, facts)

    return Store(files, ["chat", labeller.key, columns, sides, options], fill, reading)


def _labelled(
    block: Records, rows: range, read: Read, labeller: Labeller, notes: Counter[str], facts: dict[str, Any]
) -> Iterator[tuple[int, list[Labelled]]]:
    """The rows that have a target."""
    written: list[list[Written]] = []
    for row in rows:
        with _naming(block, row):
            cells = _row_of(block, row)
            written.append([_written(cells, example, labeller, facts) for example in read(cells)])
            notes[_SPELT] += any(labeller.spells_special_token(side.example) for side in written[-1])
    encodings = iter(labeller.tokenise([side for sides in written for side in sides]))
    for row, sides in zip(rows, written):
        with _naming(block, row):
            labelled = [labeller.label(side, next(encodings)) for side in sides]
        is_truncated = any(side.is_truncated for side in labelled)
        notes[f"rows were truncated to {labeller.limit} tokens"] += is_truncated
        # Answers that differ only past the cut leave nothing to prefer.
        are_alike = is_truncated and len(labelled) > 1 and np.array_equal(labelled[0].ids, labelled[1].ids)
        if labeller.train_on is None or (all(side.has_target for side in labelled) and not are_alike):
            yield row, labelled
        else:
            notes["rows had no target" + " within that length" * is_truncated + " and were skipped"] += 1


def _row_of(block: Records, row: int) -> Row:
    cells, is_parquet = [column[row] for column in block.columns], block.file.suffix in PARQUET_SUFFIXES
    *cells, system, tools = without_nulls(cells) if is_parquet else cells
    return Row(cells, system, tools, is_delimited=not is_parquet and block.file.suffix not in JSON_SUFFIXES)


def _written(row: Row, example: Example, labeller: Labeller, facts: dict[str, Any]) -> Written:
    """The example as text. It is refused if that lacks the row's system prompt or its tools."""
    written = labeller.write(example)
    if isinstance(shown := written.example, Completion):
        if row.system or row.tools:
            raise DataError("plain text has no place for this row's system prompt or tools. Set as_chat=True")
        return written
    if shown.tools and shown.messages and not labeller.template.shows_tools(shown):
        raise DataError("the chat template leaves out this row's tools. Give a chat_template that writes them")
    if any(json.dumps(text, ensure_ascii=False) in written.texts[0] for text in arguments_as_text(shown.messages)):
        # The template has written the arguments' JSON as a JSON string, so it expects objects.
        mark(facts, "tool arguments", "parsed")
        return labeller.write(shown._replace(messages=list(map(with_parsed_arguments, shown.messages))))
    return written


@contextmanager
def _naming(block: Records, row: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{block.place(row)}: {error}.") from error.__cause__


def _by_column(rows: list[list[Labelled]], sides: Sequence[str]) -> dict[str, Ragged]:
    columns = {}
    for side, examples in zip(sides, zip(*rows)):
        lengths = np.array([len(example.ids) for example in examples])
        columns[f"{side}input_ids"] = Ragged.from_lengths(np.concatenate([item.ids for item in examples]), lengths)
        columns[f"{side}labels"] = Ragged.from_lengths(np.concatenate([item.labels for item in examples]), lengths)
    return columns


class Examples(TextDataset):
    """Each side is padded on the right, to its own longest row."""

    def __init__(
        self, store: Store, sides: Sequence[str], labeller: Labeller, bucket: bool, max_tokens: int | None
    ) -> None:
        self.store, self.sides, self.encoder = store, sides, labeller.encoder
        self.key, self.limit, self.has_labels = labeller.key, labeller.limit, labeller.train_on is not None
        # Padding is masked and carries no loss, so any id will do.
        ids = labeller.tokenizer.pad_token_id, labeller.tokenizer.eos_token_id, 0
        pads = {"attention_mask": 0, "input_ids": next(index for index in ids if index is not None)}
        pads |= {"labels": IGNORED} if self.has_labels else {}
        super().__init__(
            [group(False, **{side + name: pad for name, pad in pads.items()}) for side in sides], bucket, max_tokens
        )

    def __len__(self) -> int:
        return len(self.store)

    @property
    def traits(self) -> Traits:
        return replace(
            super().traits,
            # A preference's loss averages over pairs.
            count_loss_tokens=count_shifted_labels if "labels" in self.padding.pad_values else None,
            tokenizer=self.encoder.tokenizer,
            meanings=self.encoder.meanings,
            model_options=lambda: {"vocab_size": self.encoder.size, "max_seq_len": self.limit},
            decode=self.decode,
        )

    def row_lengths(self) -> Lengths:
        return Lengths(np.sum([self.store[f"{side}input_ids"].lengths for side in self.sides], axis=0))

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        batch, pads = {}, self.padding.pad_values
        for side in self.sides:
            ids = self.store[f"{side}input_ids"]
            padded = batch[f"{side}input_ids"] = ids.take_padded(rows.indices, pads[f"{side}input_ids"])
            is_real = np.arange(padded.shape[1]) < ids.bounds(rows.indices)[1][:, None]
            batch[f"{side}attention_mask"] = is_real.astype(np.int64)
            if self.has_labels:
                batch[f"{side}labels"] = self.store[f"{side}labels"].take_padded(rows.indices, IGNORED)
        return tensors(batch)

    def documents(self, rows: Rows) -> Documents:
        if "labels" not in self.padding.pad_values:
            return super().documents(rows)
        return Documents(self.store["input_ids"], self.store["labels"]).take(rows.indices)

    def decode(self, sample: Sample) -> str:
        fields = [value for name, value in sample.items() if name.endswith("input_ids")]
        return " ≻ ".join(map(self.encoder.decode, fields))

    def fingerprint(self) -> dict[str, Any]:
        return {"content": self.store.content, "tokenizing": self.key, **self.store.marks}

    def locate(self, index: int) -> str:
        return self.store.locate(index)
