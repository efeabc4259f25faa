"""The dataset of the chat specs, which reads labelled examples back from the cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from loaderspec.datasets._chat.labelling import Labeller
from loaderspec.datasets._store import Store
from loaderspec.datasets._text import Encoder, StoredText, tensors
from loaderspec.specs._batch import IGNORED, Documents, Sample, count_shifted_labels, group
from loaderspec.specs._contract import OPTIONS, REFERENCE, Traits, digest, spread
from loaderspec.specs._order import Lengths, Rows


class Examples(StoredText):
    """Rows of ids and labels, padded on the right. `sides` are the fields' prefixes, one for each answer of a pair."""

    encoder: Encoder

    def __init__(self, store: Store, sides: Sequence[str], labeller: Labeller, source_facts: Any = None) -> None:
        self._source_facts = source_facts
        self.store, self.sides, self.encoder = store, sides, labeller.encoder
        self.key, self.limit, self.has_labels = labeller.key, labeller.limit, labeller.train_on is not None
        # Padding is masked and carries no loss, so any id will do.
        ids = labeller.tokenizer.pad_token_id, labeller.tokenizer.eos_token_id, 0
        self.pad_id = next(index for index in ids if index is not None)
        pads = {"attention_mask": 0, "input_ids": self.pad_id}
        pads |= {"labels": IGNORED} if self.has_labels else {}
        self.groups = [group(False, **{side + name: pad for name, pad in pads.items()}) for side in sides]

    @property
    def traits(self) -> Traits:
        return replace(
            super().traits,
            # Pairs have no field called "labels", and count no tokens: their loss is a mean over pairs.
            count_loss_tokens=count_shifted_labels if "labels" in self.padding.pad_values else None,
            model_options=lambda: {"vocab_size": self.encoder.size, "max_seq_len": self.limit},
            values_of=self._values_of,
        )

    def _values_of(self, name: str) -> np.ndarray | None:
        if name != REFERENCE or name not in self.store.columns:
            return None
        return np.array([self.store[name][row].tobytes().decode() or None for row in range(len(self))], object)

    def source_records(self) -> np.ndarray | None:
        places = self.store["place"].values.reshape(len(self), -1)
        is_new = (places[1:] != places[:-1]).any(axis=1)
        return None if is_new.all() else np.append(0, is_new.cumsum())

    def row_lengths(self) -> Lengths:
        return Lengths(np.sum([self.store[f"{side}input_ids"].lengths for side in self.sides], axis=0))

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        batch = {}
        for side in self.sides:
            ids = self.store[f"{side}input_ids"]
            padded = batch[f"{side}input_ids"] = ids.take_padded(rows.indices, self.pad_id)
            is_real = np.arange(padded.shape[1]) < ids.bounds(rows.indices)[1][:, None]
            batch[f"{side}attention_mask"] = is_real.astype(np.int64)
            if self.has_labels:
                batch[f"{side}labels"] = self.store[f"{side}labels"].take_padded(rows.indices, IGNORED)
        return tensors(batch)

    def documents(self, rows: Rows) -> Documents:
        if "labels" not in self.padding.pad_values:
            return super().documents(rows)
        return Documents(self.store["input_ids"], self.store["labels"]).take(rows.indices)

    def decode(self, sample: Sample) -> str:
        fields = [value for name, value in sample.items() if name.endswith("input_ids")]
        return " ≻ ".join(map(self.encoder.decode, fields))

    def fingerprint(self) -> dict[str, Any]:
        content = digest([self.store.content, self._source_facts]) if self._source_facts else self.store.content
        # Hashing the results catches any change of labelling, whether an option or a release caused it.
        made = [
            spread(part)
            for name, rows in self.store.columns.items()
            if name != "place"
            for part in (rows.offsets, rows.values)
        ]
        return {"content": content, "tokenizing": self.key, OPTIONS: {"the hash of the ids and labels": digest(made)}}
