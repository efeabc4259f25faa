"""A Hugging Face dataset's rows, read from Arrow a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from loaderspec._errors import DataError, warn
from loaderspec._formats import ArrowColumn, RecordReader
from loaderspec._progress import progress_bar
from loaderspec.datasets._hub.fields import (
    Collation,
    LabelCounter,
    TokenFacts,
    are_packed,
    asked_dtype,
    batch_name,
    content_of,
    find_groups,
    is_causal,
    judged_places,
    meanings_of,
)
from loaderspec.datasets._labels import LabelNames, number_labels
from loaderspec.datasets._store import Store
from loaderspec.datasets._text import Sentences, TextDataset
from loaderspec.specs._batch import Ragged, Sample, check_pad, count_packed_tokens
from loaderspec.specs._contract import Traits, borrowed_generators
from loaderspec.specs._order import Lengths, Rows


class ArrowRows(TextDataset):
    def __init__(
        self,
        data: Any,
        columns: list[str],
        sentences: Sentences | None,
        label_names: LabelNames,
        tokens: TokenFacts,
        collation: Collation,
        bucket: bool,
        max_tokens: int | None,
    ) -> None:
        self.data, self.names, self.sentences = data, columns, sentences
        self.dtype = asked_dtype(data)
        self.store = None if sentences is None else self._tokenise(sentences)
        self.label_ids, self.label_names = self._number_text_labels(label_names)
        self.meanings = meanings_of(data, tokens, self.label_names or label_names)
        self.options = {"label_names": self.label_names}
        stored = data.with_format("arrow")[judged_places(data)].select(columns).to_pylist()
        samples = [row for row in stored if all(cell is not None for cell in row.values())] or stored
        groups = [sentences.group] if sentences else []
        groups += find_groups(samples, tokens, collation) if collation.pad_values or not sentences else []
        super().__init__(groups, bucket, max_tokens)
        self.is_packed, self.tokenizer = are_packed(samples), tokens.tokenizer
        self.pads = {name: (value, item.left) for item in groups for name, value in item.fields}
        for name in self.columns.keys() & collation.pad_values.keys():
            check_pad(name, collation.pad_values[name], torch.from_numpy(np.empty(0, self.columns[name].dtype)).dtype)
        self.label_counter = LabelCounter(is_causal(samples)) if "labels" in self.pads and "labels" in columns else None
        if self.label_counter and collation.collate_fn and not self._can_count_labels_after(collation.collate_fn):
            self.label_counter = None
        self._warn_of_unlabelled_rows()

    def _can_count_labels_after(self, collate_fn: Callable[[list[Any]], Any]) -> bool:
        with borrowed_generators(), suppress(Exception):
            return collate_fn(self.samples(Rows.keyed_by_index(np.arange(2) % len(self))))["labels"].ndim > 1
        return False

    def _warn_of_unlabelled_rows(self) -> None:
        """The library's classes take -1 for a row that has none."""
        labels = self.columns.get("labels")
        if labels is None or not hasattr(self.data.features[labels.name], "names"):
            return
        if unlabelled := int((np.asarray(self._values_of(labels.name)) == -1).sum()):
            warn(
                f"{unlabelled} of {len(self)} rows have no class: their {labels.name!r} is -1, on which a loss fails. "
                "Filter them out, or to predict, leave that column out of columns."
            )

    def _number_text_labels(self, label_names: LabelNames) -> tuple[dict[str, Any], list[str] | None]:
        if "labels" not in self.columns or not self.columns["labels"].is_text:
            return {}, None
        name = self.columns["labels"].name
        found = dict.fromkeys(self.data.unique(name), f"Column {name!r}")
        if None in found:
            raise DataError(f"Column {name!r} holds a null. Filter out those rows.")
        values, names = number_labels(found, label_names)
        return dict(zip(found, values)), names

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
            learned={"label_names": self.label_names},
            meanings=lambda: self.meanings,
            model_options=self.model_options,
            decode=self.decode,
            values_of=self._values_of,
        )

    def _values_of(self, name: str) -> np.ndarray | None:
        """Also of a column that batches leave out."""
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
        """The stored row of each row, after `select`, `shuffle` or `filter`."""
        return None if self.data._indices is None else self.data._indices.column(0).to_numpy().astype(np.int64)

    def _tokenise(self, sentences: Sentences) -> Store:
        table = self.data.select_columns(sentences.columns).with_format(None)

        def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
            for batch in progress_bar("Tokenising", table.iter(1000), total=-(-len(table) // 1000), unit="k rows"):
                reader.notes["null texts were read as empty"] += sum(cells.count(None) for cells in batch.values())
                yield sentences.encode(
                    [[cell or "" for cell in batch[name]] for name in sentences.columns], reader.notes
                )

        store = Store([], ["hugging face", self.data._fingerprint, content_of(table), sentences.options], fill)
        sentences.encoder.warn_of_unknown_tokens(store.place, store["input_ids"].values)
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
            values = column.take(stored)
            if isinstance(values, Ragged):
                fields[name] = self._dense(name, values, sizes, column.dtype)
                if name == "input_ids" and self._adds_mask:
                    ones = Ragged(np.broadcast_to(1, values.values.shape), values.offsets)
                    fields["attention_mask"] = self._dense("attention_mask", ones, sizes, np.int64)
                continue
            if name == "labels" and self.label_ids:
                values = np.array([self.label_ids[label] for label in values])
            fields[name] = [values[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
        read = []
        for at, rows in enumerate(batches):
            batch: dict[str, Any] = (
                self.sentences.read(self.store, rows.indices) if self.sentences and self.store else {}
            )
            batch |= {name: parts[at] for name, parts in fields.items()}
            read.append({name: self._field(name, part) for name, part in batch.items()})
        return read

    @cached_property
    def _adds_mask(self) -> bool:
        return bool(self.pads) and "attention_mask" not in self.columns and not self.is_packed

    def _field(self, name: str, part: np.ndarray | list[str]) -> Any:
        if not isinstance(part, np.ndarray):
            return part
        has_asked_dtype = self.dtype is not None and name in self._formatted
        return torch.from_numpy(part).to(self.dtype) if has_asked_dtype else torch.from_numpy(part)

    @cached_property
    def _formatted(self) -> list[str]:
        """The fields that `with_format` applies to."""
        chosen = self.data.format["columns"]
        return [name for name, column in self.columns.items() if column.name in chosen and not column.is_text]

    def _dense(self, name: str, lists: Ragged, sizes: list[int], dtype: DTypeLike) -> list[np.ndarray]:
        if name not in self.pads and np.ptp(lists.lengths):
            raise DataError(
                f"The lists in {name!r} differ in length, and there is no rule to pad them. Name it in pad_values, "
                "leave it out of columns, or give a collate_fn."
            )
        pad, left = self.pads.get(name, (0, False))
        return lists.padded_batches(sizes, pad, dtype, left)

    def samples(self, rows: Rows) -> list[Sample]:
        """As stored, since a user's collator does its own padding."""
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
        }

    def model_options(self) -> dict[str, Any]:
        return {"num_classes": self._num_classes(), "vocab_size": self.sentences and self.sentences.encoder.size}

    def _num_classes(self) -> int | None:
        if (labels := self.columns.get("labels")) is None:
            return None
        if named := len(self.label_names or ()) or getattr(self.data.features[labels.name], "num_classes", None):
            return named
        if labels.is_list or labels.is_text:
            return None
        is_regression = np.dtype(labels.dtype).kind == "f"
        return 1 if is_regression else max(1, *(label or 0 for label in self.data.unique(labels.name))) + 1
