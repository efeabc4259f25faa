"""Hugging Face datasets, read from Arrow a batch at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from tqdm import tqdm

from loaderspec._errors import DataError, suggest
from loaderspec.datasets import bucketed, stream
from loaderspec.datasets._arrow_columns import ArrowColumn
from loaderspec.datasets._hub import open_dataset, subsampled
from loaderspec.datasets._hub_fields import RowCollate, batch_name, count_labels, find_groups, is_causal
from loaderspec.datasets._labels import LabelNames, number_labels
from loaderspec.datasets._sentences import Sentences
from loaderspec.datasets._store import Flat, Store
from loaderspec.datasets._text_dataset import TextDataset
from loaderspec.datasets._tokenizers import Encoder, load_tokenizer
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._fingerprint import digest
from loaderspec.specs._length_order import Lengths
from loaderspec.specs._order import Rows
from loaderspec.specs._padding import Padding
from loaderspec.specs._seeding import borrowed_generators

__all__ = ["spec"]

_ROWS_JUDGED = 64
_LABELS = ("label", "labels", "label_ids")


def spec(
    dataset: Any,
    *,
    tokenizer: Any = None,
    text_cols: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    subsample: Mapping[str, float] | None = None,
    max_seq_len: int | None = None,
    label_names: LabelNames = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    bucket: bool = False,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of a dataset's columns, padded to the longest row, with `label` renamed to `labels`.

    Args:
        dataset: A `Dataset`, `DatasetDict` or `IterableDataset`, a saved folder, local files or a Hub name.
        tokenizer: Gives the pad id and side, and tokenises `text_cols` (one, or a pair) up to `max_seq_len`.
        columns: Those to give. Defaults to the ones of `set_format`; with `text_cols`, to the label.
        split, config, streaming: As for `load_dataset`. The split defaults to "train".
        subsample: Shuffle once with its `seed`, and keep the first `ratio` of the rows, or `num_tokens` tokens.
        label_names: For labels that are text: the classes in order, or a JSON file of them.
        collate_fn: Your own collator, such as `DataCollatorWithPadding`, which then gets the rows.
    """
    text = [text_cols] if isinstance(text_cols, str) else list(text_cols or ())
    data = open_dataset(dataset, split, config, streaming, text, encoding)
    data = data if subsample is None else subsampled(data, subsample)
    if max_seq_len is not None and not text:
        raise DataError("max_seq_len applies to text_cols, and nothing already tokenised is truncated. Leave it out.")
    if (available := data.column_names) is not None:
        for name in {*text, *(columns or ())} - set(available):
            raise DataError(f"The dataset has no column {name!r}. {suggest(name, available)}")
    tokenizer = load_tokenizer(tokenizer)
    sentences = Sentences(Encoder(tokenizer), text, max_seq_len) if text else None
    pad_id = next(
        (found for role in ("pad", "eos") if (found := getattr(tokenizer, f"{role}_token_id", None)) is not None), None
    )
    left = getattr(tokenizer, "padding_side", "right") == "left"
    is_stream = isinstance(data, IterableDataset)
    if not is_stream:
        if not len(data):
            raise DataError("The dataset has 0 rows. Check its split and filters.")
        chosen = _chosen_columns(data, columns, bool(text))
        if data.format["type"] != "custom" and all(
            ArrowColumn.can_read(data.data.schema.field(name).type) for name in chosen
        ):
            rows = _ArrowRows(data, chosen, sentences, label_names)
            rows.pad_with(pad_id, left, bucket, max_tokens)
            return rows.as_spec(shuffle=shuffle, drop_last=drop_last, collate_fn=collate_fn or rows.collate_fn)
    elif bucket or max_tokens:
        raise DataError("A stream's lengths are not known ahead, so it cannot be bucketed. Leave that out.")
    formatted = (_FormattedStream if is_stream else _FormattedRows)(data, columns, sentences)
    with borrowed_generators():
        samples = formatted.first_rows()
    padding = Padding(tuple(find_groups(samples, pad_id, left)))
    formatted.pad_values = padding.pad_values
    if "labels" in padding.pad_values and collate_fn is None:
        formatted.count_loss_tokens = partial(count_labels, is_causal(samples))
    result = DataloaderSpec(formatted, drop_last, shuffle, collate_fn or RowCollate(padding), split_fn=padding)
    if is_stream:
        return result._replace(dataset=stream.spec(formatted).dataset)
    if bucket or max_tokens:
        if "input_ids" not in available:
            raise DataError("Bucketing needs stored input_ids. Tokenise with map, or use bucketed.spec with lengths.")
        lengths = np.array(
            [
                len(ids)
                for batch in data.with_format(None).select_columns("input_ids").iter(1000)
                for ids in batch["input_ids"]
            ]
        )
        return bucketed.spec(result, lengths=lengths, max_tokens=max_tokens, shuffle=shuffle, drop_last=drop_last)
    return result


def _chosen_columns(data: Any, columns: Sequence[str] | None, tokenises: bool) -> list[str]:
    if columns is not None:
        return list(columns)
    if tokenises:
        return [name for name in data.column_names if name in _LABELS]
    return list(data.column_names if data.format["output_all_columns"] else data.format["columns"])


def _content(data: Any) -> str:
    """The library's own fingerprint changes with the path, and with functions that it cannot hash."""
    places = np.unique(np.linspace(0, len(data) - 1, _ROWS_JUDGED).astype(int)).tolist()
    return digest(data.with_format("arrow")[places].to_pydict())


class _Formatted:
    """Rows as the dataset formats them: with a transform, with decoded pictures, or from a stream."""

    pad_values: dict[str, Any]
    count_loss_tokens: Callable[[Any], int]

    def __init__(self, data: Any, columns: Sequence[str] | None, sentences: Sentences | None) -> None:
        self.data, self.columns, self.sentences = data, columns, sentences

    def _row(self, row: dict[str, Any]) -> dict[str, Any]:
        default = [name for name in row if name in _LABELS] if self.sentences else row
        kept = {name: row[name] for name in (default if self.columns is None else self.columns)}
        if self.sentences is None:
            return kept
        encoded = self.sentences.encode([[row[name] or ""] for name in self.sentences.columns], Counter())
        return {name: flat.values for name, flat in encoded.items()} | kept


class _FormattedRows(_Formatted):
    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._row(self.data[index])

    def first_rows(self) -> list[dict[str, Any]]:
        return [self[index] for index in range(min(len(self), 8))]

    def fingerprint(self) -> dict[str, Any]:
        return {"content": _content(self.data)}


class _FormattedStream(_Formatted):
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


class _ArrowRows(TextDataset):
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

        return Store([], ["hugging face", self.data._fingerprint, _content(table), sentences.options], blocks)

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
        batch: dict[str, Any] = self.sentences.read(self.store, rows.indices) if self.sentences and self.store else {}
        stored = rows.indices if self.mapping is None else self.mapping[rows.indices]
        for name, column in self.columns.items():
            values = batch[name] = column.take(stored)
            if isinstance(values, Flat):
                batch[name] = self._dense(name, values, column.dtype)
                if name == "input_ids" and self.sides and "attention_mask" not in self.columns:
                    batch["attention_mask"] = self._dense("attention_mask", values._replace(values=1), np.int64)
            elif name == "labels" and self.label_ids:
                batch[name] = np.array([self.label_ids[label] for label in values])
        return {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()
        }

    def _dense(self, name: str, flat: Flat, dtype: Any) -> np.ndarray:
        if flat.lengths.min() == flat.lengths.max() and np.ndim(flat.values):
            return flat.values.reshape(len(flat.lengths), -1).astype(dtype, copy=False)
        if name not in self.sides:
            raise DataError(
                f"The lists in {name!r} differ in length, and there is no rule to pad them. Leave it out of columns, "
                "or give a tokenizer or a collate_fn."
            )
        return flat.padded(self.pad_values[name], dtype=dtype, left=self.sides[name])

    def samples(self, rows: Rows) -> list[Any]:
        """As stored, since a user's collator does its own padding."""
        singles = (self.read(rows[slot : slot + 1]) for slot in range(len(rows)))
        return [{name: value[0] for name, value in single.items()} for single in singles]

    def decode(self, sample: Any) -> str | None:
        return self.sentences and self.sentences.encoder.decode(sample["input_ids"])

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": _content(self.data),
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
