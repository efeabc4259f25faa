"""A Hugging Face dataset's rows: from Arrow a batch at a time, or as the dataset itself formats them."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from loaderspec._errors import DataError
from loaderspec._formats.arrow import ArrowColumn
from loaderspec.datasets._hub.fields import batch_name, count_labels, find_groups, is_causal
from loaderspec.datasets._labels import LabelNames, number_labels
from loaderspec.datasets._text.dataset import TextDataset
from loaderspec.datasets._text.sentences import Sentences
from loaderspec.datasets._text.store import Flat, Store
from loaderspec.specs._contract.fingerprint import digest
from loaderspec.specs._order.base import Rows
from loaderspec.specs._order.lengths import Lengths

_ROWS_JUDGED = 64
LABEL_COLUMNS = ("label", "labels", "label_ids")


def content_of(data: Any) -> str:
    """The library's own fingerprint changes with the path, and with functions that it cannot hash."""
    places = np.unique(np.linspace(0, len(data) - 1, _ROWS_JUDGED).astype(int)).tolist()
    return digest(data.with_format("arrow")[places].to_pydict())


class _Formatted:
    """Rows as the dataset formats them: with a transform, with decoded pictures, or from a stream."""

    pad_values: dict[str, Any]
    count_loss_tokens: Callable[[Any], int]

    def __init__(
        self, data: Any, columns: Sequence[str] | None, sentences: Sentences | None, label_names: LabelNames
    ) -> None:
        self.data, self.columns, self.sentences = data, columns, sentences
        self.label_names = None if label_names is None else number_labels({}, label_names)[1]
        self.learned = {"label_names": self.label_names}

    def _row(self, row: dict[str, Any]) -> dict[str, Any]:
        default = [name for name in row if name in LABEL_COLUMNS] if self.sentences else row
        kept = {name: row[name] for name in (default if self.columns is None else self.columns)}
        for name in LABEL_COLUMNS:
            if isinstance(label := kept.get(name), str):
                if self.label_names is None:
                    raise DataError(f"Column {name!r} holds text, such as {label!r}. Give the classes as label_names.")
                kept[name] = number_labels({label: f"Column {name!r}"}, self.label_names)[0][0]
        if self.sentences is None:
            return kept
        notes: Counter[str] = Counter()
        encoded = self.sentences.encode([[row[str(name)] or ""] for name in self.sentences.columns], notes)
        if notes.total():
            warnings.warn(f"Some rows are being truncated to {self.sentences.limit} tokens.", stacklevel=1)
        return {name: flat.values for name, flat in encoded.items()} | kept


class FormattedRows(_Formatted):
    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._row(self.data[index])

    def first_rows(self) -> list[dict[str, Any]]:
        return [self[index] for index in range(min(len(self), 8))]

    def fingerprint(self) -> dict[str, Any]:
        return {"content": content_of(self.data)}


class FormattedStream(_Formatted):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._row, self.data)

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict", "set_epoch", "cast_column"):
            return getattr(self.data, name)
        raise AttributeError(name)

    def first_rows(self) -> list[dict[str, Any]]:
        if not (rows := list(map(self._row, self.data.take(8)))):
            raise DataError("The stream has no rows. Check its split and filters.")
        return rows


class ArrowRows(TextDataset):
    def __init__(self, data: Any, columns: list[str], sentences: Sentences | None, label_names: LabelNames) -> None:
        self.data, self.names, self.sentences = data, columns, sentences
        self.store = None if sentences is None else self._tokenise(sentences)
        self.label_ids: dict[str, Any] = {}
        self.label_names = None
        if "labels" in self.columns and self.columns["labels"].is_text:
            [name] = [name for name in columns if batch_name(name, columns) == "labels"]
            found = dict.fromkeys(data.unique(name), f"Column {name!r}")
            if None in found:
                raise DataError(f"Column {name!r} holds a null. Filter out those rows.")
            values, self.label_names = number_labels(found, label_names)
            self.label_ids = dict(zip(found, values))
        self.learned = {"label_names": self.label_names}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("columns", "mapping")}

    @cached_property
    def columns(self) -> dict[str, ArrowColumn]:
        return {batch_name(name, self.names): ArrowColumn(name, self.data.data.column(name)) for name in self.names}

    @cached_property
    def mapping(self) -> np.ndarray | None:
        """The stored row of each row, after `select`, `shuffle` or `filter`."""
        return None if self.data._indices is None else self.data._indices.column(0).to_numpy().astype(np.int64)

    def _tokenise(self, sentences: Sentences) -> Store:
        table = self.data.select_columns(sentences.columns).with_format(None)

        def blocks(reader: Any, facts: dict[str, Any]) -> Iterator[dict[str, Flat]]:
            for batch in tqdm(table.iter(1000), total=-(-len(table) // 1000), desc="Tokenising", delay=1):
                reader.notes["null texts were read as empty"] += sum(cells.count(None) for cells in batch.values())
                yield sentences.encode(
                    [[cell or "" for cell in batch[name]] for name in sentences.columns], reader.notes
                )

        return Store([], ["hugging face", self.data._fingerprint, content_of(table), sentences.options], blocks)

    def pad_with(self, pad_id: int | None, left: bool, bucket: bool, max_tokens: int | None) -> None:
        places = np.unique(np.linspace(0, len(self) - 1, _ROWS_JUDGED).astype(int)).tolist()
        stored = self.data.with_format("arrow")[places].select(self.names).to_pylist()
        samples = [row for row in stored if all(cell is not None for cell in row.values())] or stored
        groups = [self.sentences.group] if self.sentences else find_groups(samples, pad_id, left)
        self.set_batching(groups, bucket, max_tokens)
        self.sides = {name: item.left for item in groups for name, _ in item.fields}
        if "labels" in self.pad_values and "labels" in self.names:
            self.count_loss_tokens = partial(count_labels, is_causal(samples))

    def __len__(self) -> int:
        return len(self.data)

    def row_lengths(self) -> Lengths:
        if self.store is not None:
            lengths = np.diff(self.store["input_ids"].offsets)
        elif "input_ids" in self.columns:
            mask = self.columns.get("attention_mask")
            lengths = self.columns["input_ids"].lengths() if mask is None else mask.sums()
            lengths = lengths if self.mapping is None else lengths[self.mapping]
        else:
            raise DataError("Bucketing needs input_ids. Give text_cols and a tokenizer.")
        return Lengths(lengths, lengths)

    def read(self, rows: Rows) -> dict[str, Any]:
        return self.read_many([rows])[0]

    def read_many(self, batches: Sequence[Rows]) -> list[dict[str, Any]]:
        indices, sizes = np.concatenate([rows.indices for rows in batches]), list(map(len, batches))
        stored = indices if self.mapping is None else self.mapping[indices]
        fields: dict[str, list[Any]] = {}
        for name, column in self.columns.items():
            values = column.take(stored)
            if isinstance(values, Flat):
                fields[name] = self._dense(name, values, sizes, column.dtype)
                if name == "input_ids" and self.sides and "attention_mask" not in self.columns:
                    fields["attention_mask"] = self._dense(
                        "attention_mask", Flat(np.array(1), values.lengths), sizes, np.int64
                    )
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
            read.append(
                {name: torch.from_numpy(part) if isinstance(part, np.ndarray) else part for name, part in batch.items()}
            )
        return read

    def _dense(self, name: str, flat: Flat, sizes: list[int], dtype: Any) -> list[np.ndarray]:
        if name not in self.sides and flat.lengths.min() != flat.lengths.max():
            raise DataError(
                f"The lists in {name!r} differ in length, and there is no rule to pad them. Leave it out of columns, "
                "or give a tokenizer or a collate_fn."
            )
        return flat.padded_batches(sizes, self.pad_values.get(name, 0), dtype, self.sides.get(name, False))

    def samples(self, rows: Rows) -> list[Any]:
        """As stored, since a user's collator does its own padding."""
        singles = (self.read(rows[slot : slot + 1]) for slot in range(len(rows)))
        return [{name: value[0] for name, value in single.items()} for single in singles]

    def decode(self, sample: Any) -> str | None:
        return self.sentences.encoder.decode(sample["input_ids"]) if self.sentences else None

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": content_of(self.data),
            "columns": self.names,
            "tokenizing": self.sentences and self.sentences.options,
        }

    def model_options(self) -> dict[str, Any]:
        labels = [name for name in self.names if batch_name(name, self.names) == "labels"]
        classes = len(self.label_names or ()) or (
            labels and getattr(self.data.features[labels[0]], "num_classes", None)
        )
        if labels and not classes and not self.columns["labels"].is_list and not self.label_ids:
            is_regression = self.columns["labels"].dtype is np.float32
            classes = 1 if is_regression else max(1, *(label or 0 for label in self.data.unique(labels[0]))) + 1
        return {"num_classes": classes or None, "vocab_size": self.sentences and self.sentences.encoder.size}
