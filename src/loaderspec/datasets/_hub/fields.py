"""Naming a Hugging Face dataset's columns in a batch, and finding how each is padded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec._errors import DataError, suggest
from loaderspec.datasets._hub.labels import LabelOptions
from loaderspec.datasets._text import Sentences, vocabulary_meanings
from loaderspec.specs._batch import (
    IGNORED,
    TOKEN_FIELD_ROLES,
    Batch,
    Group,
    PadCollate,
    PaddedFields,
    count_labels,
    count_shifted_labels,
    holds_several_documents,
)
from loaderspec.specs._contract import digest

_ROWS_JUDGED = 64
# TRL's datasets mark the tokens that carry loss in these columns.
_TOKEN_MASKS = ("completion_mask", "assistant_masks")
_LOSS_MASKS = [name for name, role in TOKEN_FIELD_ROLES.items() if role == "loss_mask"]


class BatchOptions(NamedTuple):
    """The spec's options for making rows into a batch. `sentences` tokenises the `text_cols`, if there are any."""

    tokenizer: Any
    sentences: Sentences | None
    labels: LabelOptions
    collate_fn: Callable[[list[Any]], Any] | None
    pad_values: Mapping[str, float]

    def meanings(self) -> Mapping[str, Any]:
        """Returns what the tokenizer says that ids mean, whether or not it has made them."""
        return vocabulary_meanings(self.tokenizer.get_vocab()) if hasattr(self.tokenizer, "get_vocab") else {}


def asked_dtype(data: Any) -> torch.dtype | None:
    """Returns the `dtype` that was given to `with_format`, if any. The library converts all numbers to it."""
    formatting = getattr(data, "_formatting", None)
    dtype = (getattr(formatting or data, "format_kwargs", None) or getattr(data, "_format_kwargs", {})).get("dtype")
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype


def batch_name(column: str, columns: Sequence[str]) -> str:
    return "labels" if column in ("label", "label_ids") and "labels" not in columns else column


def find_groups(samples: Sequence[Mapping[str, Any]], asked: BatchOptions) -> list[Group]:
    """Finds the fields to pad, judged by some samples. Those as long as `input_ids` are padded together with it."""
    names = list(samples[0])
    lengths = {
        batch_name(name, names): [len(sample[name]) for sample in samples]
        for name in names
        if all(_is_sequence(sample[name]) for sample in samples)
    }
    given = {batch_name(name, names): value for name, value in asked.pad_values.items()}
    for name in given.keys() - lengths.keys():
        raise DataError(f"pad_values names {name!r}, which is no column of lists. {suggest(name, lengths)}")
    ids = [given.get("input_ids"), *(getattr(asked.tokenizer, f"{role}_token_id", None) for role in ("pad", "eos"))]
    pad_id = next((int(found) for found in ids if found is not None), None)
    groups = _token_groups(samples, lengths, pad_id, asked)
    groups = [replace(item, fields=tuple((name, given.pop(name, pad)) for name, pad in item.fields)) for item in groups]
    if groups:
        masks = {name: 0 for name in _TOKEN_MASKS if name in lengths}
        aligned = {name: pad for name, pad in (masks | given).items() if lengths[name] == lengths["input_ids"]}
        groups[0] = replace(groups[0], fields=(*groups[0].fields, *aligned.items()))
        given = {name: pad for name, pad in given.items() if name not in aligned}
    return groups + [Group((field,)) for field in given.items()]


def _is_sequence(cell: Any) -> bool:
    return isinstance(cell, (list, tuple)) or getattr(cell, "ndim", 0) > 0


def _token_groups(
    samples: Sequence[Mapping[str, Any]], lengths: dict[str, list[int]], pad_id: int | None, asked: BatchOptions
) -> list[Group]:
    if "input_ids" not in lengths or np.ndim(samples[0]["input_ids"][:1]) != 1:
        return []
    if "attention_mask" not in lengths and are_packed(samples):
        # A mask would make a Hugging Face model take each row for one document.
        return [Group((("input_ids", pad_id or 0), ("position_ids", 0), ("labels", IGNORED), ("token_type_ids", 0)))]
    if pad_id is None and "attention_mask" not in lengths:
        if asked.collate_fn is None and len(set(lengths["input_ids"])) > 1:
            raise DataError("input_ids differ in length and have no attention_mask. Give the tokenizer, to pad with.")
        return []
    pads = {
        "attention_mask": 0,
        "input_ids": pad_id or 0,
        "token_type_ids": 0,
        "position_ids": 0,
        "special_tokens_mask": 1,
    }
    groups = []
    if lengths.get("labels") == lengths["input_ids"]:
        pads["labels"] = IGNORED
    elif "labels" in lengths and _are_ids(samples[0].get("labels", [0.0])):
        decoder = [(name, 0) for name in ("decoder_attention_mask", "decoder_input_ids") if name in lengths]
        groups.append(Group((("labels", IGNORED), *decoder)))
    return [Group(tuple(pads.items()), getattr(asked.tokenizer, "padding_side", "right") == "left"), *groups]


def _are_ids(cell: Any) -> bool:
    return np.ndim(cell[:1]) == 1 and np.asarray(cell).dtype.kind == "i"


def are_packed(samples: Sequence[Mapping[str, Any]]) -> bool:
    with_positions = (sample for sample in samples if np.ndim(sample.get("position_ids", 0)) == 1)
    return any(map(holds_several_documents, with_positions))


def label_counter(samples: Sequence[Mapping[str, Any]]) -> Callable[[Batch], int]:
    """Returns what counts the labels that carry loss. Labels that repeat the inputs are a causal model's."""
    pairs = [(np.asarray(sample["input_ids"]), np.asarray(sample["labels"])) for sample in samples]
    repeat = (ids.shape == labels.shape and ((ids == labels) | (labels == IGNORED)).all() for ids, labels in pairs)
    return count_shifted_labels if all(repeat) else count_labels


def loss_masks(samples: Sequence[Mapping[str, Any]]) -> tuple[list[str], dict[str, Any]]:
    """Returns the fields that say which labels carry loss, and a fingerprint's fact about any that change a sample."""

    def lies_along_labels(name: str, sample: Mapping[str, Any]) -> bool:
        cells: list[Any] = [sample.get(name), sample.get("labels")]
        return all(map(_is_sequence, cells)) and np.shape(cells[0]) == np.shape(cells[1]) and _are_ids(cells[1])

    masks = [name for name in _LOSS_MASKS if all(lies_along_labels(name, sample) for sample in samples)]
    cells = ((name, np.asarray(sample[name]), np.asarray(sample["labels"])) for name in masks for sample in samples)
    changing = sorted({name for name, mask, labels in cells if (labels[mask == 0] != IGNORED).any()})
    return masks, {"loss mask": changing} if changing else {}


def masked(labels: Any, masks: Sequence[Any]) -> torch.Tensor:
    """Returns the labels with `IGNORED` wherever one of the masks is 0."""
    labels = torch.as_tensor(labels)
    for mask in masks:
        labels = labels.masked_fill(torch.as_tensor(mask) == 0, IGNORED)
    return labels


def judged_places(data: Any) -> list[int]:
    """Returns the numbers of a few rows that are spread evenly over a dataset."""
    return np.unique(np.linspace(0, len(data) - 1, _ROWS_JUDGED).astype(int)).tolist()


def content_of(data: Any) -> str:
    """Hashes a few rows. The library's own fingerprint changes with the path, and with functions it cannot hash."""
    return digest(data.with_format("arrow")[judged_places(data)].to_pydict())


@dataclass(frozen=True)
class RowCollate:
    """Pads and stacks the rows that a Hugging Face dataset has formatted itself."""

    padding: PaddedFields
    keeps_dtypes: bool

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Any:
        names = list(samples[0])
        rows = [{batch_name(name, names): self._tensor(sample[name]) for name in names} for sample in samples]
        if "attention_mask" in self.padding.pad_values and "attention_mask" not in names:
            rows = [{**row, "attention_mask": torch.ones_like(row["input_ids"])} for row in rows]
        # Lists that are no numbers, such as a row's words, stay whole. torch's collation would transpose them.
        lists = [name for name in rows[0] if any(isinstance(row[name], list) for row in rows)]
        for name in set(lists) & self.padding.pad_values.keys():
            raise DataError(f"Column {name!r} holds text or nulls, so it cannot be padded. Mend it, or leave it out.")
        batch = PadCollate(self.padding)([{name: row[name] for name in row if name not in lists} for row in rows])
        return {name: [row[name] for row in rows] if name in lists else batch[name] for name in rows[0]}

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, (str, bytes, Mapping, torch.Tensor)):
            return value
        try:
            array = np.asarray(value)
        except ValueError:
            return value
        if array.dtype.kind not in "biuf":
            return value
        is_kept = self.keeps_dtypes or (array.dtype == np.uint8 and array.ndim > 1)
        dtype = array.dtype if is_kept else {"f": np.float32, "b": bool}.get(array.dtype.kind, np.int64)
        return torch.from_numpy(array.astype(dtype))
