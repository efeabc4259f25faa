"""Packing several documents into a row, in which `position_ids` restart at 0 with each document."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec._errors import DataError, listing
from loaderspec.specs._batch.buffers import empty
from loaderspec.specs._batch.padding import IGNORED
from loaderspec.specs._batch.ragged import Ragged, offsets_of
from loaderspec.specs._batch.trees import Batch, Sample

# One example's tokens without padding, and a label for each, which the model shifts.
Document = tuple[np.ndarray, np.ndarray]

_LABELS = ("labels", "label_ids", "target_ids")
_LOSS_MASKS = (
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask", "response_mask", "completion_mask"),
    *("assistant_mask", "assistant_masks", "assistant_tokens_mask"),
)
# The role of a field that has a number for each token, by each of the names that such fields usually have.
TOKEN_FIELD_ROLES = {
    **dict.fromkeys(_LABELS, "labels"),
    **dict.fromkeys(_LOSS_MASKS, "loss_mask"),
    **dict.fromkeys(("attention_mask", "attention_masks", "attn_mask", "input_mask"), "attention_mask"),
    "position_ids": "position_ids",
}


def is_tokenizers_extra(name: str, values: np.ndarray) -> bool:
    """Returns whether a field is one that tokenizers add unasked, and that tells a causal model nothing."""
    return name == "special_tokens_mask" or (name == "token_type_ids" and not values.any())


def as_mask(values: Any, name: str) -> np.ndarray:
    numbers = np.asarray(values)
    if (numbers != (mask := numbers != 0)).any():
        raise DataError(
            f"{name!r} holds {numbers[numbers != mask][0]}, where a mask holds 0 or 1. Weights are not applied to the "
            "loss, and documents are told apart only by position_ids. Store a mask"
        )
    return mask


class Documents(NamedTuple):
    ids: Ragged
    labels: Ragged

    @classmethod
    def of(cls, documents: Iterable[Document]) -> "Documents":
        ids, labels = zip(*documents)
        offsets = offsets_of(np.array(list(map(len, ids))))
        return cls(*(Ragged(np.concatenate(rows, dtype=np.int64, casting="unsafe"), offsets) for rows in (ids, labels)))

    @classmethod
    def joined(cls, parts: Sequence["Documents"]) -> "Documents":
        return cls(*(Ragged.joined([(part, 0, len(part)) for part in field]) for field in zip(*parts)))

    def take(self, rows: np.ndarray) -> "Documents":
        return Documents(self.ids.take_long(rows), self.labels.take_long(rows))


def document_of(sample: Sample) -> Document:
    """Reads a sample of bare ids, or a mapping with `input_ids`. Without labels or a mask, all tokens carry loss."""
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    if "input_ids" not in fields:
        raise DataError(f"Packing needs input_ids, but the samples have {listing(fields)}. Rename with mapped.spec.")
    ids = _as_ids(fields["input_ids"], "input_ids")
    by_role: dict[str, np.ndarray] = {}
    for name in filter(fields.__contains__, TOKEN_FIELD_ROLES):
        role = TOKEN_FIELD_ROLES[name]
        values = _as_ids(fields[name], name) if role == "labels" else np.asarray(fields[name])
        if values.shape != ids.shape:
            raise DataError(
                f"Packing needs {name} for each token, but {len(ids)} tokens have {values.size}. Align them."
            )
        if role.endswith("_mask"):
            by_role[role] = as_mask(values, name) & by_role.get(role, True)
        else:
            by_role.setdefault(role, values)
    labels, real = by_role.get("labels", ids), by_role.get("attention_mask", slice(None))
    if "loss_mask" in by_role:
        labels = np.where(by_role["loss_mask"], labels.astype(np.int64), IGNORED)
    if "position_ids" in by_role and (by_role["position_ids"][real][1:] == 0).any():
        raise DataError("An example's position_ids restart, so it is already packed. Read it without packed.spec.")
    return ids[real], labels[real]


def _as_ids(value: Any, name: str) -> np.ndarray:
    ids = np.asarray(None if isinstance(value, tuple) and any(map(np.ndim, value)) else value)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise DataError(
            f"Packing is for language models: {name} must be a row of whole numbers, not {value!r:.60}. For other "
            "data, use bucketed.spec."
        )
    return ids


def documents_of(batch: Batch) -> Documents:
    arrays = {name: np.asarray(batch[name]) for name in ("input_ids", *TOKEN_FIELD_ROLES) if name in batch}
    return Documents.of(document_of(dict(zip(arrays, row))) for row in zip(*arrays.values()))


class PackedRows:
    """Rows of which row i holds the next `counts[i]` documents, and then padding. It edits the documents' labels."""

    def __init__(self, documents: Documents, counts: np.ndarray, width: int, pad_id: int) -> None:
        offsets, lengths = documents.ids.offsets, documents.ids.lengths
        starts = offsets[:-1].astype(np.min_scalar_type(offsets[-1]))
        positions = np.arange(offsets[-1], dtype=starts.dtype)
        positions -= starts.repeat(lengths)
        # A document's first token has no label, since it would be predicted from the document before it.
        documents.labels.values[starts[lengths > 0]] = IGNORED
        self._fields = {
            "input_ids": (documents.ids.values, pad_id),
            "labels": (documents.labels.values, IGNORED),
            "position_ids": (positions, 0),
        }
        self._bounds, self._width = offsets[offsets_of(counts)].tolist(), width

    def batch(self, start: int, stop: int) -> dict[str, torch.Tensor]:
        stretches, batch = list(self._stretches(start, stop)), {}
        for name, (values, pad) in self._fields.items():
            cells = empty(((stop - start) * self._width,), np.int64)
            for tokens, filled, padded in stretches:
                cells[filled], cells[padded] = values[tokens], pad
            batch[name] = torch.from_numpy(cells.reshape(-1, self._width))
        return batch

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[slice, slice, slice]]:
        """Yields slices of the tokens, of their cells and of the padding after them. Full rows share one stretch."""
        first, at = self._bounds[start], 0
        for rows, last in enumerate(self._bounds[start + 1 : stop + 1], start=1):
            filled, end = at + last - first, rows * self._width
            if filled < end or rows == stop - start:
                yield slice(first, last), slice(at, filled), slice(filled, end)
                first, at = last, end


def cut_into_documents(batch: Batch, starts: np.ndarray) -> dict[str, torch.Tensor]:
    """Returns a padded batch in packed form, with a new document beginning wherever `starts` is set."""
    ids, places = batch["input_ids"].numpy(), np.arange(batch["input_ids"].shape[1])
    is_padding = batch["attention_mask"].numpy() == 0
    starts = starts | is_padding
    starts[:, 1:] |= is_padding[:, :-1]
    labels, positions = batch["labels"].numpy(), places - np.maximum.accumulate(starts * places, axis=1)
    # A document's first token has no label. Each cell of padding counts as a document, and so has none either.
    labels[positions == 0] = IGNORED
    arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def count_packed_tokens(batch: Batch) -> int:
    """Counts each row's tokens up to its last position above 0. A last document of one token looks like padding."""
    is_past_a_start = batch["position_ids"].flip(1) > 0
    padding = is_past_a_start.byte().argmax(dim=1)
    return int(((is_past_a_start.shape[1] - padding) * is_past_a_start.any(dim=1)).sum())


def count_labels(batch: Batch) -> int:
    return int((batch["labels"] != IGNORED).sum())


def count_shifted_labels(batch: Batch) -> int:
    """Counts the labels that a causal model's loss averages over, which leaves out each row's first."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def holds_several_documents(fields: Mapping[str, Any]) -> bool:
    """Returns whether the positions of a sample, or of a batch's rows, restart anywhere but in masked padding."""
    if fields.get("position_ids") is None:
        return False
    positions = torch.as_tensor(fields["position_ids"])
    restarts = (positions[..., 1:] == 0) & (positions[..., :-1] > 0)
    if (mask := fields.get("attention_mask")) is not None and np.shape(mask) == positions.shape:
        is_real = torch.as_tensor(mask) != 0
        restarts &= is_real[..., 1:] & is_real[..., :-1]
    return bool(restarts.any())
