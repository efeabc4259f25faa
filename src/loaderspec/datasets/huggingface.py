"""Hugging Face datasets, read from Arrow a batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError, refuse_idle_options, suggest, warn
from loaderspec._formats import ArrowColumn
from loaderspec._labels import LabelledRows, LabelNames, Unlabelled
from loaderspec._operations import source_of, spec_over
from loaderspec._records import TextOptions, is_list, match_column
from loaderspec._tokenizers import load_tokenizer
from loaderspec.datasets import bucketed
from loaderspec.datasets._hub import (
    LABEL_COLUMNS,
    ArrowRows,
    BatchOptions,
    FormattedRows,
    FormattedStream,
    LabelOptions,
    RowCollate,
    Wanted,
    asked_dtype,
    has_transform,
    open_hub_dataset,
    subsampled,
)
from loaderspec.datasets._text import Encoder, Sentences
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Stream, compared_on_resume

__all__ = ["spec"]


@compared_on_resume(
    but=("dataset", "tokenizer", "text_cols", "max_seq_len", "label_names", "split", "train", "streaming")
)
def spec(
    dataset: Any,
    *,
    tokenizer: Any = None,
    text_cols: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    train: bool = True,
    config: str | None = None,
    streaming: bool = False,
    subsample: Mapping[str, float] | None = None,
    max_seq_len: int | None = None,
    label_names: LabelNames = None,
    unlabelled: Unlabelled = (),
    labelled: bool = True,
    pad_values: Mapping[str, float] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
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
    """Returns a spec whose batches are a dataset's columns, padded to the longest row, with `label` as `labels`.

    Args:
        dataset: A `Dataset`, `DatasetDict` or `IterableDataset`, a saved folder, local files or a Hub name.
        tokenizer: Gives the pad id and side, and tokenises `text_cols` (one, or a pair) up to `max_seq_len`.
        columns: The columns that a batch has. Defaults to those of `set_format`, or with `text_cols` to the label.
        split, config, streaming: As for `load_dataset`. A folder's files are told apart by their names.
        train: Without a `split`, True takes the training split. False takes the validation split, or else a test split
            that has labels, and refuses a dataset that has neither. A single dataset or file is read as it is.
        subsample: Shuffle once with its `seed`, and keep the first `ratio` of the rows, or `num_tokens` tokens.
        label_names: The classes in order, or a JSON file of them. Labels are matched to them by name, be they text,
            a `ClassLabel`'s or whole numbers.
        unlabelled: Labels that stand for none. Those rows are skipped, as are nulls, NaN and a `ClassLabel`'s -1.
        labelled: False, for predicting, keeps the rows that have no label. Their class is then -1.
        pad_values: What to pad further columns of lists with, such as `{"ner_tags": -100}`.
        collate_fn: Your own collator, such as `DataCollatorWithPadding`, which then gets the rows.
        bucket, max_tokens: Batch rows of like length; or do so, and fill each batch up to this many tokens.
        encoding, max_ragged_rows, header, separator, quoting: How files of text are read, as in `tabular.spec`.
    """
    text = [text_cols] if isinstance(text_cols, str) else list(text_cols or ())
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    data = open_hub_dataset(dataset, Wanted(split, train, labelled), config, streaming, text, reading)
    data = data if subsample is None else subsampled(data, subsample)
    if max_seq_len is not None and not text:
        raise DataError("max_seq_len applies to text_cols, and nothing already tokenised is truncated. Leave it out.")
    _check_columns(data, text, columns or ())
    if text and columns is None and not has_transform(data):
        data = _with_usual_label_name(data)
    has_no_labels = data.column_names is not None and not set(data.column_names) & set(LABEL_COLUMNS)
    if has_no_labels and not has_transform(data):
        # label_names is not refused, since evaluation data is given it whether or not it has labels.
        refuse_idle_options("without a column of labels", unlabelled=labelled and np.size(unlabelled))
    tokenizer = load_tokenizer(tokenizer)
    sentences = Sentences(Encoder(tokenizer), text, max_seq_len) if text else None
    is_stream = isinstance(data, IterableDataset)
    if is_stream and (bucket or max_tokens):
        raise DataError("A stream's lengths are not known ahead, so it cannot be bucketed. Leave that out.")
    if pad_values and collate_fn is not None:
        raise DataError("A collate_fn does all the padding, so pad_values would do nothing. Give only one of them.")
    if not is_stream and not len(data):
        raise DataError("The dataset has 0 rows. Check its split and filters.")
    labels = LabelOptions(label_names, unlabelled, labelled)
    asked = BatchOptions(tokenizer, sentences, labels, collate_fn, pad_values or {})
    rows: ArrowRows | FormattedRows | FormattedStream
    if not is_stream and _is_plain_arrow(data, chosen := _chosen_columns(data, columns, bool(text))):
        rows = ArrowRows(data, chosen, asked)
        result = rows.as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)
        result = result._replace(collate_fn=collate_fn or rows.collate_fn)
    else:
        rows = (FormattedStream if is_stream else FormattedRows)(data, columns, asked)
        if is_stream:
            # A stream's content is not fingerprinted, so nothing else would tell one split from another.
            rows.options = {**rows.options, "split": split or ("train" if train else "held out")}
        result = DataloaderSpec(
            Stream(rows) if is_stream else rows,
            drop_last=drop_last,
            shuffle=shuffle,
            collate_fn=collate_fn or RowCollate(rows.padding, keeps_dtypes=asked_dtype(data) is not None),
            split_fn=rows.padding,
        )
        if bucket or max_tokens:
            lengths = _lengths(data)
            result = bucketed.spec(result, lengths=lengths, max_tokens=max_tokens, shuffle=shuffle, drop_last=drop_last)
    if (is_missing := rows.labels.is_missing) is None or not labelled:
        return result
    warn(f"{is_missing.sum()} of the dataset's {len(data)} rows have no label, and were skipped.")
    return spec_over(LabelledRows([source_of(result)], np.flatnonzero(~is_missing)), [result], None, None)


def _check_columns(data: Any, text: Sequence[str], columns: Sequence[str]) -> None:
    if (available := data.column_names) is None or has_transform(data):
        return
    for name in {*text, *columns} - set(available):
        raise DataError(f"The dataset has no column {name!r}. {suggest(name, available)}")
    for name in text:
        if is_list(kind := data.features.arrow_schema.field(name).type):
            raise DataError(f"text_cols names {name!r}, which holds {kind}. Join its items with the dataset's map.")


def _with_usual_label_name(data: Any) -> Any:
    """Renames a column such as `Label` to `label`. Beside `text_cols`, any other name would be left out."""
    names = data.column_names or ()
    found = [names[at] for usual in LABEL_COLUMNS for at in match_column(usual, names)]
    is_usual = not found or set(names) & set(LABEL_COLUMNS)
    return data if is_usual else data.rename_column(found[0], found[0].strip().lower())


def _is_plain_arrow(data: Any, columns: Sequence[str]) -> bool:
    schema = data.data.schema
    return not has_transform(data) and all(ArrowColumn.can_read(schema.field(name).type) for name in columns)


def _lengths(data: Any) -> list[int]:
    if "input_ids" not in data.column_names:
        raise DataError("Bucketing needs stored input_ids. Tokenise with map, or use bucketed.spec with lengths.")
    batches = data.with_format(None).select_columns("input_ids").iter(1000)
    return [len(ids) for batch in batches for ids in batch["input_ids"]]


def _chosen_columns(data: Any, columns: Sequence[str] | None, tokenises: bool) -> list[str]:
    if columns is not None:
        return list(columns)
    if tokenises:
        return [name for name in data.column_names if name in LABEL_COLUMNS]
    return list(data.column_names if data.format["output_all_columns"] else data.format["columns"])
