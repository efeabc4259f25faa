"""The packed form: several documents to a row, which `position_ids` tell apart."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, listing
from loaderspec.specs._batch.buffers import converted
from loaderspec.specs._batch.padding import IGNORED
from loaderspec.specs._batch.ragged import offsets_of
from loaderspec.specs._batch.trees import Batch, Sample

# One example's tokens without padding, and a label for each, which the model shifts.
Document = tuple[np.ndarray, np.ndarray]


def document_of(sample: Sample) -> Document:
    """Of bare ids, or of a mapping with `input_ids`. Without `labels`, every token carries loss."""
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    if "input_ids" not in fields:
        raise DataError(f"Packing needs input_ids, but the samples have {listing(fields)}. Rename with mapped.spec.")
    ids = _as_ids(fields["input_ids"], "input_ids")
    labels = _as_ids(fields["labels"], "labels") if "labels" in fields else ids
    if len(labels) != len(ids):
        raise DataError(f"Packing needs a label for each token, but {len(ids)} tokens have {len(labels)}. Align them.")
    if "attention_mask" not in fields:
        return ids, labels
    is_real = np.asarray(fields["attention_mask"]) != 0
    return ids[is_real], labels[is_real]


def _as_ids(value: Any, name: str) -> np.ndarray:
    ids = np.asarray(None if isinstance(value, tuple) and any(map(np.ndim, value)) else value)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise DataError(
            f"Packing is for language models: {name} must be a row of whole numbers, not {value!r:.60}. For other "
            "data, use bucketed.spec."
        )
    return ids


def documents_of(batch: Batch) -> list[Document]:
    """Of a padded batch."""
    arrays = {name: np.asarray(batch[name]) for name in ("input_ids", "labels", "attention_mask") if name in batch}
    return [document_of(dict(zip(arrays, row))) for row in zip(*arrays.values())]


def packed_batch(documents: Sequence[Document], counts: np.ndarray, width: int, pad_id: int) -> dict[str, torch.Tensor]:
    """Row i holds the next `counts[i]` documents, and then padding."""
    ids, labels = map(list, zip(*documents))
    lengths = np.fromiter(map(len, ids), np.int64, len(ids))
    bounds = offsets_of(counts)
    rooms = width - np.add.reduceat(lengths, bounds[:-1])
    positions = list(map(_counting_to, lengths.tolist()))
    for stop, room in reversed(list(zip(bounds[1:].tolist(), rooms.tolist()))):
        for pieces, pad in ((ids, pad_id), (labels, IGNORED), (positions, 0)) if room else ():
            pieces.insert(stop, np.full(room, pad, np.int32))
    arrays = [converted(np.concatenate(pieces).reshape(-1, width), np.int64) for pieces in (ids, labels, positions)]
    starts = offsets_of(lengths)[:-1] + np.repeat(offsets_of(rooms)[:-1], counts)
    arrays[1].reshape(-1)[starts[lengths > 0]] = IGNORED
    return dict(zip(("input_ids", "labels", "position_ids"), map(torch.from_numpy, arrays)))


@lru_cache(maxsize=1 << 14)
def _counting_to(length: int) -> np.ndarray:
    """Lengths share their memory, by the next power of two."""
    return (
        np.arange(length, dtype=np.int32) if length.bit_count() < 2 else _counting_to(1 << length.bit_length())[:length]
    )


def cut_into_documents(batch: Batch, eos_id: int) -> dict[str, torch.Tensor]:
    """The packed form of windows of running text, in which a document ends with `eos_id`."""
    ids, places = batch["input_ids"].numpy(), np.arange(batch["input_ids"].shape[1])
    starts = batch["attention_mask"].numpy() == 0
    starts[:, 1:] |= ids[:, :-1] == eos_id
    return _packed_form(ids, batch["labels"].numpy(), places - np.maximum.accumulate(starts * places, axis=1))


def _packed_form(ids: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> dict[str, torch.Tensor]:
    # A document's first token would be predicted from the one before it. Each cell of padding is such a first token.
    labels[positions == 0] = IGNORED
    arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def count_packed_tokens(batch: Batch) -> int:
    """Those up to the last position above 0 in each row: a last document of one token looks like padding."""
    is_past_a_start = batch["position_ids"].flip(1) > 0
    padding = is_past_a_start.byte().argmax(dim=1)
    return int(((is_past_a_start.shape[1] - padding) * is_past_a_start.any(dim=1)).sum())


def count_shifted_labels(batch: Batch) -> int:
    """What a causal model's loss averages over."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def holds_several_documents(fields: Mapping[str, Any]) -> bool:
    """Whether the positions of a sample, or of a batch's rows, restart anywhere but in masked padding."""
    if fields.get("position_ids") is None:
        return False
    positions = torch.as_tensor(fields["position_ids"])
    restarts = (positions[..., 1:] == 0) & (positions[..., :-1] > 0)
    if (mask := fields.get("attention_mask")) is not None and np.shape(mask) == positions.shape:
        is_real = torch.as_tensor(mask) != 0
        restarts &= is_real[..., 1:] & is_real[..., :-1]
    return bool(restarts.any())
