"""Reading a Hugging Face dataset's rows straight from Arrow, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from loaderspec._errors import DataError
from loaderspec._formats import ArrowColumn
from loaderspec._records import RecordReader
from loaderspec._storage import RowInputs
from loaderspec.datasets._filling import Block, InTasks, shares_of_rows
from loaderspec.datasets._hub.fields import (
    BatchOptions,
    are_packed,
    asked_dtype,
    batch_name,
    content_of,
    find_groups,
    judged_places,
    label_counter,
    loss_masks,
    masked,
)
from loaderspec.datasets._hub.labels import ColumnLabels, label_column
from loaderspec.datasets._store import Store
from loaderspec.datasets._text import Sentences, TextDataset
from loaderspec.specs._batch import (
    Ragged,
    RowSizes,
    Sample,
    check_pad,
    count_packed_tokens,
    sizes_of,
    with_sizes,
)
from loaderspec.specs._contract import Traits, borrowed_generators
from loaderspec.specs._order import Lengths, Rows

_ROWS_AT_ONCE = 1000


class ArrowRows(TextDataset):
    def __init__(self, data: Any, columns: list[str], asked: BatchOptions) -> None:
        sentences = asked.sentences
        self.data, self.names, self.sentences = data, columns, sentences
        self.dtype = asked_dtype(data)
        self.store = None if sentences is None else self._tokenise(sentences)
        self.labels = ColumnLabels(data, label_column(columns), asked.labels)
        self.labels.find_missing(data)
        self.labels.survey(data)
        self.meanings = {**asked.meanings(), "label_names": self.labels.names}
        has_text_labels = "labels" in self.columns and self.columns["labels"].is_text
        chosen = data.format["columns"]
        # The fields that `with_format` applies to.
        self._formatted = [name for name, each in self.columns.items() if each.name in chosen and not each.is_text]
        self.options = {"label_names": self.labels.names if has_text_labels else None}
        stored = data.with_format("arrow")[judged_places(data)].select(columns).to_pylist()
        samples = [row for row in stored if all(cell is not None for cell in row.values())] or stored
        found = find_groups(samples, asked) if asked.pad_values or not sentences else []
        self.groups = [sentences.group, *found] if sentences else found
        self.masks, mask_marks = loss_masks(samples)
        self.marks = self.labels.marks | mask_marks | (self.store.marks if self.store else {})
        self.is_packed, self.tokenizer = are_packed(samples), asked.tokenizer
        self.pads = {name: (value, item.left) for item in self.groups for name, value in item.fields}
        self._adds_mask = bool(self.pads) and "attention_mask" not in self.columns and not self.is_packed
        for name in self.columns.keys() & asked.pad_values.keys():
            check_pad(name, asked.pad_values[name], torch.from_numpy(np.empty(0, self.columns[name].dtype)).dtype)
        self.label_counter = label_counter(samples) if "labels" in self.pads and "labels" in columns else None
        if self.label_counter and asked.collate_fn and not self._cancount_labels_after(asked.collate_fn):
            self.label_counter = None

    def _cancount_labels_after(self, collate_fn: Callable[[list[Any]], Any]) -> bool:
        """Returns whether a user's collator gives a label for each token, tried on two rows."""
        with borrowed_generators(), suppress(Exception):
            return collate_fn(self.samples(Rows.keyed_by_index(np.arange(2) % len(self))))["labels"].ndim > 1
        return False

    @property
    def traits(self) -> Traits:
        traits = super().traits
        has_no_mask = self.is_packed and "attention_mask" not in self.pads
        return replace(
            traits,
            is_packed=self.is_packed,
            tokenizer=lambda: self.tokenizer,
            count_tokens=count_packed_tokens if has_no_mask else traits.count_tokens,
            count_loss_tokens=self.label_counter,
            learned={"label_names": self.labels.names if "labels" in self.columns else None},
            meanings=lambda: self.meanings,
            model_options=self.model_options,
            decode=self.decode,
            values_of=self._values_of,
        )

    def _values_of(self, name: str) -> np.ndarray | None:
        """Returns every row's value in a column, even in one that batches leave out."""
        name = self.columns[name].name if name in self.columns else name
        if name not in self.data.column_names:
            return None
        values = self.data.data.column(name).to_numpy()
        return values if self.mapping is None else values[self.mapping]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("columns", "mapping")}

    @cached_property
    def columns(self) -> dict[str, ArrowColumn]:
        floats = np.float32 if self.dtype is None else np.float64
        stored = self.data.data
        return {batch_name(name, self.names): ArrowColumn(name, stored.column(name), floats) for name in self.names}

    @cached_property
    def mapping(self) -> np.ndarray | None:
        """For each row, its number in the stored table, if `select`, `shuffle` or `filter` has changed that."""
        return None if self.data._indices is None else self.data._indices.column(0).to_numpy().astype(np.int64)

    def _tokenise(self, sentences: Sentences) -> Store:
        table = self.data.select_columns(sentences.columns).with_format(None)

        def fill(own: range, reader: RecordReader, facts: dict[str, Any]) -> Iterator[Block]:
            for batch in _batches(table, own):
                reader.notes["null texts were read as empty"] += sum(cells.count(None) for cells in batch.values())
                yield sentences.encode(
                    [[cell or "" for cell in batch[name]] for name in sentences.columns], reader.notes, facts
                )

        rows = range(len(table))
        inputs = RowInputs([self.data._fingerprint, content_of(table)], len(rows), partial(_batches, table, rows))
        store = Store(
            [], ["hugging face", inputs, sentences.options], InTasks(lambda _: shares_of_rows(len(rows), fill))
        )
        sentences.encoder.check_suits(store.place, store["input_ids"].values)
        return store

    def __len__(self) -> int:
        return len(self.data)

    def row_lengths(self) -> Lengths:
        if self.store is not None:
            return Lengths(self.store["input_ids"].lengths)
        if "input_ids" not in self.columns:
            raise DataError("Bucketing needs input_ids. Give text_cols and a tokenizer.")
        mask = self.columns.get("attention_mask")
        lengths = self.columns["input_ids"].lengths() if mask is None else mask.sums()
        return Lengths(lengths if self.mapping is None else lengths[self.mapping])

    def read(self, rows: Rows) -> dict[str, Any]:
        return self.read_many([rows])[0]

    def read_many(self, batches: Sequence[Rows]) -> list[dict[str, Any]]:
        indices, sizes = np.concatenate([rows.indices for rows in batches]), list(map(len, batches))
        stored = indices if self.mapping is None else self.mapping[indices]
        fields: dict[str, list[Any]] = {}
        for name, column in self.columns.items():
            ids = self.labels.ids if name == "labels" else None
            values = column.take(stored) if ids is None else ids[indices]
            if isinstance(values, Ragged):
                if name == "labels" and self.labels.renumbers:
                    values = Ragged(self.labels.of_list(values.values), values.offsets)
                fields[name] = self._dense(name, values, sizes, column.dtype)
                if name == "input_ids" and self._adds_mask:
                    ones = Ragged(np.broadcast_to(1, values.values.shape), values.offsets)
                    fields["attention_mask"] = self._dense("attention_mask", ones, sizes, np.int64)
                continue
            fields[name] = [values[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
        read = []
        for at, rows in enumerate(batches):
            batch: dict[str, Any] = {}
            if self.sentences and self.store:
                batch |= self.sentences.read(self.store, rows.indices)
            batch |= {name: parts[at] for name, parts in fields.items()}
            batch = {name: self._field(name, part) for name, part in batch.items()}
            if self.masks:
                labels = masked(batch["labels"], [batch[name] for name in self.masks])
                batch["labels"] = with_sizes(labels, sizes_of(batch["labels"]))
            read.append(batch)
        return read

    def _field(self, name: str, part: torch.Tensor | np.ndarray | list[str]) -> Any:
        if isinstance(part, np.ndarray):
            part = with_sizes(torch.from_numpy(part), RowSizes() if part.ndim > 1 and name not in self.pads else None)
        if isinstance(part, torch.Tensor) and self.dtype is not None and name in self._formatted:
            return with_sizes(part.to(self.dtype), sizes_of(part))
        return part

    def _dense(self, name: str, lists: Ragged, sizes: list[int], dtype: DTypeLike) -> list[torch.Tensor]:
        if name not in self.pads and np.ptp(lists.lengths):
            raise DataError(
                f"The lists in {name!r} differ in length, and there is no rule to pad them. Name it in pad_values, "
                "leave it out of columns, or give a collate_fn."
            )
        pad, left = self.pads.get(name, (0, False))
        return lists.padded_batches(sizes, pad, dtype, left)

    def samples(self, rows: Rows) -> list[Sample]:
        """Returns the rows without padding, since a user's collator does its own."""
        singles = (self.read(rows[slot : slot + 1]) for slot in range(len(rows)))
        return [{name: value[0] for name, value in single.items()} for single in singles]

    def decode(self, sample: Sample) -> str | None:
        can_decode = hasattr(self.tokenizer, "decode") and "input_ids" in sample
        return self.tokenizer.decode(sample["input_ids"].tolist()) if can_decode else None

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": content_of(self.data),
            "columns": self.names,
            "tokenizing": self.sentences and self.sentences.options,
            **self.marks,
        }

    def model_options(self) -> dict[str, Any]:
        return {"num_classes": self._num_classes(), "vocab_size": self.sentences and self.sentences.encoder.size}

    def _num_classes(self) -> int | None:
        if (labels := self.columns.get("labels")) is None:
            return None
        if self.labels.names and (self.labels.own_names or not labels.is_list):
            return len(self.labels.names)
        if labels.is_list or labels.is_text:
            return None
        if np.dtype(labels.dtype).kind == "f":
            # One output is a regression.
            return 1
        found = np.asarray(self._values_of(labels.name)) if self.labels.ids is None else self.labels.ids
        return int(np.max(found, initial=1)) + 1


def _batches(table: Any, rows: range) -> Iterator[dict[Any, list[Any]]]:
    return (table[start : min(start + _ROWS_AT_ONCE, rows.stop)] for start in rows[::_ROWS_AT_ONCE])
