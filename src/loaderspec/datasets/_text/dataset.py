"""The bases of datasets whose rows differ in length."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from loaderspec._errors import check_count
from loaderspec.datasets._store import Store
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Group, PadCollate, PaddedFields, Sample
from loaderspec.specs._contract import Dataset, Traits
from loaderspec.specs._order import Lengths, Plan


class TextDataset(Dataset):
    """Rows that can be batched by length. A subclass defines `row_lengths`, and sets `groups` if it pads fields."""

    # Most of a read is short NumPy calls, for which further threads would only queue for the GIL.
    most_threads = 1
    groups: Sequence[Group] = ()
    bucket = False
    max_tokens: int | None = None

    @cached_property
    def padding(self) -> PaddedFields:
        return PaddedFields(tuple(self.groups))

    @cached_property
    def collate_fn(self) -> PadCollate:
        return PadCollate(self.padding)

    def row_lengths(self) -> Lengths:
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return Traits(
            padding=self.padding,
            count_tokens=self.padding.count_tokens if self.padding.groups else None,
            plan=lambda: Plan(len(self), lengths=self.row_lengths, bucket=self.bucket, max_tokens=self.max_tokens),
        )

    def as_spec(self, *, bucket: bool = False, max_tokens: int | None = None, **fields: Any) -> DataloaderSpec:
        self.bucket = bucket
        self.max_tokens = None if max_tokens is None else check_count("max_tokens", max_tokens)
        return super().as_spec(split_fn=self.padding, **fields)


class StoredText(TextDataset):
    """Text that was tokenised once into `store`. `encoder` is its tokenizer, if it has one."""

    store: Store
    encoder: Encoder | None = None

    def __len__(self) -> int:
        return len(self.store)

    def row_lengths(self) -> Lengths:
        return Lengths(self.store["input_ids"].lengths)

    @property
    def traits(self) -> Traits:
        traits = replace(super().traits, model_options=self.model_options, decode=self.decode)
        if (encoder := self.encoder) is None:
            return traits
        return replace(traits, tokenizer=lambda: encoder.source, meanings=encoder.meanings)

    def model_options(self) -> dict[str, Any]:
        return {"vocab_size": self.encoder and self.encoder.size}

    def decode(self, sample: Sample) -> str | None:
        return self.encoder.decode(sample["input_ids"]) if self.encoder else None

    def stored_files(self) -> Sequence[Any]:
        return self.store.files

    def locate(self, index: int) -> str:
        return self.store.locate(index) if "place" in self.store.columns else self.store.place


def tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
