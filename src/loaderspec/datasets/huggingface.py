"""Hugging Face datasets, read from Arrow a batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError, suggest
from loaderspec._formats.arrow import ArrowColumn
from loaderspec.datasets import bucketed, stream
from loaderspec.datasets._hub.fields import RowCollate, count_labels, find_groups, is_causal
from loaderspec.datasets._hub.opening import open_dataset, subsampled
from loaderspec.datasets._hub.rows import LABEL_COLUMNS, ArrowRows, FormattedRows, FormattedStream
from loaderspec.datasets._labels import LabelNames
from loaderspec.datasets._text.sentences import Sentences
from loaderspec.datasets._text.tokenizers import Encoder, load_tokenizer
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch.padding import Padding
from loaderspec.specs._contract.seeding import borrowed_generators

__all__ = ["spec"]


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
            rows = ArrowRows(data, chosen, sentences, label_names)
            rows.pad_with(pad_id, left, bucket, max_tokens)
            return rows.as_spec(shuffle=shuffle, drop_last=drop_last, collate_fn=collate_fn or rows.collate_fn)
    elif bucket or max_tokens:
        raise DataError("A stream's lengths are not known ahead, so it cannot be bucketed. Leave that out.")
    formatted: Any = (FormattedStream if is_stream else FormattedRows)(data, columns, sentences, label_names)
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
        return [name for name in data.column_names if name in LABEL_COLUMNS]
    return list(data.column_names if data.format["output_all_columns"] else data.format["columns"])
