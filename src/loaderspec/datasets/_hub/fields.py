"""What a Hugging Face dataset's columns are called in a batch, and how they are padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.datasets._labels import LabelNames, number_labels
from loaderspec.datasets._text import vocabulary_meanings
from loaderspec.specs._batch import IGNORED, Batch, Group, PadCollate, PaddedFields
from loaderspec.specs._contract import digest

_ROWS_JUDGED = 64
LABEL_COLUMNS = ("label", "labels", "label_ids")


class TokenFacts(NamedTuple):
    """What a tokenizer says of ids that may have been made long ago."""

    pad_id: int | None
    pads_left: bool
    meanings: Mapping[str, Any]

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenFacts":
        ids = (getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "eos"))
        return cls(
            next((found for found in ids if found is not None), None),
            getattr(tokenizer, "padding_side", "right") == "left",
            vocabulary_meanings(tokenizer.get_vocab()) if hasattr(tokenizer, "get_vocab") else {},
        )


def batch_name(column: str, columns: Sequence[str]) -> str:
    return "labels" if column in ("label", "label_ids") and "labels" not in columns else column


def find_groups(samples: Sequence[Mapping[str, Any]], tokens: TokenFacts) -> list[Group]:
    """The fields to pad, judged by some samples."""
    names = list(samples[0])
    lengths = {
        batch_name(name, names): [len(sample[name]) for sample in samples]
        for name in names
        if not isinstance(samples[0][name], (str, Mapping)) and np.ndim(samples[0][name]) == 1
    }
    if "input_ids" not in lengths:
        return []
    pad_id, left = tokens.pad_id, tokens.pads_left
    if pad_id is None and "attention_mask" not in lengths:
        if len(set(lengths["input_ids"])) > 1:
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
    elif "labels" in lengths and np.asarray(samples[0].get("labels", [0.0])).dtype.kind == "i":
        decoder = [(name, 0) for name in ("decoder_attention_mask", "decoder_input_ids") if name in lengths]
        groups.append(Group((("labels", IGNORED), *decoder)))
    return [Group(tuple(pads.items()), left), *groups]


def is_causal(samples: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the labels repeat the inputs, which marks a model that shifts them."""
    pairs = [(np.asarray(sample["input_ids"]), np.asarray(sample["labels"])) for sample in samples]
    return all(ids.shape == labels.shape and ((ids == labels) | (labels == IGNORED)).all() for ids, labels in pairs)


@dataclass(frozen=True)
class LabelCounter:
    """Counts the labels that carry loss. A causal model's shift drops each row's first."""

    is_causal: bool

    def __call__(self, batch: Batch) -> int:
        return int((batch["labels"][:, int(self.is_causal) :] != IGNORED).sum())


def meanings_of(data: Any, tokens: TokenFacts, label_names: LabelNames) -> dict[str, Any]:
    """What the ids of tokens and classes stand for. `label_names` overrule the dataset's own names for its classes."""
    features = data.features or {}
    own = next((getattr(features[name], "names", None) for name in LABEL_COLUMNS if name in features), None)
    return {**tokens.meanings, "label_names": own if label_names is None else number_labels({}, label_names)[1]}


def judged_places(data: Any) -> list[int]:
    """Rows from all along a dataset."""
    return np.unique(np.linspace(0, len(data) - 1, _ROWS_JUDGED).astype(int)).tolist()


def content_of(data: Any) -> str:
    """The library's own fingerprint changes with the path, and with functions that it cannot hash."""
    return digest(data.with_format("arrow")[judged_places(data)].to_pydict())


@dataclass(frozen=True)
class RowCollate:
    """For rows that the dataset itself formats."""

    padding: PaddedFields

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Any:
        names = list(samples[0])
        rows = [{batch_name(name, names): _tensor(sample[name]) for name in names} for sample in samples]
        if "attention_mask" in self.padding.pad_values and "attention_mask" not in names:
            rows = [{**row, "attention_mask": torch.ones_like(row["input_ids"])} for row in rows]
        return PadCollate(self.padding)(rows)


def _tensor(value: Any) -> Any:
    if isinstance(value, (str, bytes, Mapping, torch.Tensor)):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        return value
    is_picture = array.dtype == np.uint8 and array.ndim > 1
    dtype = array.dtype if is_picture else {"f": np.float32, "b": bool}.get(array.dtype.kind, np.int64)
    return torch.from_numpy(array.astype(dtype))
