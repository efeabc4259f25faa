"""Tokenised text for causal language models: a flat corpus, or Cerebras' ready-made samples."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, check_choice, check_count
from loaderspec._formats.arrays import JoinedArray, MappedArray
from loaderspec._formats.hdf5 import SUFFIXES, Hdf5Reader
from loaderspec._storage.finding import Paths, find_files, fingerprint_files, name_files
from loaderspec.datasets._data_subset import Subset
from loaderspec.datasets._text.corpus import pydoc_corpus
from loaderspec.datasets._text.token_files import open_tokens, read_data_params
from loaderspec.datasets._text.tokenizers import load_tokenizer
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch.buffers import converted, copy_on_write
from loaderspec.specs._contract.dataset import IGNORED, BatchDataset, Deferred
from loaderspec.specs._order.base import Order, OrderRequest, ResizedOrder, Rows

__all__ = ["spec"]

_FEATURES = ["input_ids", "attention_mask", "labels"]
_VSL_FEATURES = [*_FEATURES, "attention_span", "position_ids"]
_tokenizer = lru_cache(maxsize=1)(load_tokenizer)


def spec(
    path: Paths,
    *,
    max_seq_len: int | None = None,
    features: Literal["huggingface", "cerebras"] = "huggingface",
    data_subset: str | None = None,
    num_samples: int | None = None,
    use_vsl: bool = False,
    dtype: str | None = None,
    sort_files: bool = True,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `input_ids`, `attention_mask` and `labels`.

    Args:
        path: A file, folder, glob or list of HDF5, `.npy` or `.bin` files. "builtin:pydoc" is a small sample text.
        max_seq_len: The length of a corpus's windows. Samples have their own.
        features: "huggingface" gives int64, labels that the model shifts, -100 where there is no loss, and a padding
            mask. "cerebras" gives int32, shifted labels, and the loss mask as `attention_mask`.
        data_subset: Fractions of the rows to keep, such as "0.0-0.2,0.5-0.7".
        num_samples: Rows in an epoch: a part of the order, or the data several times over.
        use_vsl: Also give packed samples' `attention_span` and `position_ids`.
        dtype: The type of a `.bin` file's tokens. Defaults to uint16.
        sort_files: Sort all paths together as plain text. False keeps a list's own order.
    """
    check_choice("features", features, ("huggingface", "cerebras"))
    files = find_files(pydoc_corpus() if path == "builtin:pydoc" else path, SUFFIXES, (".npy", ".bin"))
    files = sorted(files, key=str) if sort_files else files
    reader = Hdf5Reader()
    facts: dict[str, Any] = {}
    data = JoinedArray([open_tokens(file, reader, dtype, facts) for file in files], "the tokens")
    read_data_params(files, facts)
    dataset = (_Corpus if len(data.shape) == 1 else _Samples)(data, reader, facts, features, max_seq_len, use_vsl)
    dataset.restrict(data_subset, num_samples)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


class _Tokens(BatchDataset):
    # Rows in the files, their length, and how far apart they start in `data`.
    stored_rows: int
    length: int
    stride = 1

    def __init__(self, data: JoinedArray, reader: Hdf5Reader, facts: dict[str, Any], features: str) -> None:
        self.data, self.reader, self.facts, self.features = data, reader, facts, features
        # A mapped gather is too quick to share out: more threads would only queue for the GIL.
        self.most_threads = 1 if all(isinstance(part, MappedArray) for part in data.parts) else self.most_threads
        self.masks_loss = features == "cerebras"
        self.place = name_files([part.path for part in data.parts])

    def restrict(self, data_subset: str | None, num_samples: int | None) -> None:
        self.kept = Subset(data_subset, self.stored_rows, self.place)
        self.num_samples = None if num_samples is None else check_count("num_samples", num_samples)

    def __len__(self) -> int:
        return len(self.kept)

    def _starts(self, indices: np.ndarray) -> np.ndarray:
        return self.kept.stored(indices) * self.stride

    def _gather(self, starts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _batch(self, stored: np.ndarray) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        return self._batch(self._gather(self._starts(rows.indices)))

    def read_many(self, batches: Sequence[Rows]) -> list[Deferred]:
        stored = self._gather(self._starts(np.concatenate([rows.indices for rows in batches])))
        # Widened, a batch is a dozen times the size: made ahead, it would only push the others out of the cache.
        return [Deferred(self._batch, stored[a:b]) for a, b in pairwise(accumulate(map(len, batches), initial=0))]

    def count_loss_tokens(self, batch: Any) -> int:
        if self.features == "cerebras":
            return int(batch["attention_mask"].sum())
        return int((batch["labels"][:, 1:] != IGNORED).sum())

    def count_tokens(self, batch: Any) -> int:
        return batch["input_ids"].numel() if self.masks_loss else int(batch["attention_mask"].sum())

    def decode(self, sample: Any) -> str | None:
        name, ids = self.facts.get("tokenizer"), sample["input_ids"].tolist()
        if name == "bytes":
            return bytes(ids).decode(errors="replace")
        return name and _tokenizer(name).decode(ids)

    def make_order(self, request: OrderRequest) -> Order:
        starts = [range(part.start * self.stride, part.stop * self.stride, self.stride) for part in self.kept.ranges]
        order = self.reader.order([self.data], starts, request)
        return order if self.num_samples in (None, len(self)) else ResizedOrder(order, self.num_samples or 0)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": fingerprint_files([part.path for part in self.data.parts]),
            "max_seq_len": self.length,
            "data_subset": self.kept.to_json(),
            "num_samples": self.num_samples,
        }

    def locate(self, index: int) -> str:
        return self.data.locate(int(self._starts(np.array([index]))[0]), "token" if self.stride > 1 else "row")

    def model_options(self) -> dict[str, Any]:
        vocab_size = self.facts.get("vocab_size") or (256 if self.data.dtype == np.uint8 else None)
        return {"max_seq_len": self.length, "features": self.features, "vocab_size": vocab_size}


class _Corpus(_Tokens):
    """Row i is the L + 1 tokens from i * L, across documents and files."""

    def __init__(
        self, data: JoinedArray, reader: Hdf5Reader, facts: Any, features: str, length: int | None, use_vsl: bool
    ) -> None:
        super().__init__(data, reader, facts, features)
        if length is None:
            raise DataError(f"{self.place} is a flat corpus, which is read in windows. Set max_seq_len.")
        if use_vsl:
            raise DataError(f"{self.place} is a flat corpus, but use_vsl needs packed samples. Leave it out.")
        self.length = self.stride = check_count("max_seq_len", length)
        self.stored_rows = (len(data) - 1) // length
        if self.stored_rows < 1:
            raise DataError(
                f"{self.place}: the corpus has {len(data)} tokens, and one window of max_seq_len={length} needs "
                f"{length + 1}. Lower max_seq_len or add text."
            )

    def _gather(self, starts: np.ndarray) -> np.ndarray:
        return self.data.windows(starts, self.length + (self.features == "cerebras"))

    def _batch(self, stored: np.ndarray) -> dict[str, torch.Tensor]:
        if self.features == "cerebras":
            inputs, labels = _tensor(stored[:, :-1], torch.int32), _tensor(stored[:, 1:], torch.int32)
        else:
            inputs = _tensor(stored, torch.int64)
            labels = copy_on_write(inputs)
        return {
            "input_ids": inputs,
            "attention_mask": copy_on_write(_ones(inputs.shape, inputs.dtype)),
            "labels": labels,
        }


def _tensor(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    # Only memory that torch allocated can be copied on write.
    tensor = torch.empty(values.shape, dtype=dtype, device="cpu")
    tensor.numpy()[...] = values
    return tensor


@lru_cache(maxsize=4)
def _ones(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones(shape, dtype=dtype, device="cpu")


class _Samples(_Tokens):
    """Rows of [features, L], with shifted labels and a loss mask."""

    def __init__(
        self, data: JoinedArray, reader: Hdf5Reader, facts: Any, features: str, length: int | None, use_vsl: bool
    ) -> None:
        super().__init__(data, reader, facts, features)
        self.stored_rows, count, self.length = data.shape
        if length not in (None, self.length):
            raise DataError(f"{self.place} holds samples of length {self.length}, not {length}. Unset max_seq_len.")
        wanted = _VSL_FEATURES if use_vsl else _FEATURES
        names = facts.get("features") or {3: _FEATURES, 5: _VSL_FEATURES}.get(count, [])
        if use_vsl and count == 5 and not set(wanted) <= set(names):
            names = _VSL_FEATURES
        names = ["attention_mask" if name == "loss_mask" else name for name in names]
        if len(names) != count or not set(wanted) <= set(names):
            raise DataError(
                f"{self.place} holds {count} features ({', '.join(map(str, names)) or 'unnamed'}), but this needs "
                f"{', '.join(wanted)}. Check use_vsl, or name them under 'features' in data_params.json."
            )
        self.columns = {name: names.index(name) for name in wanted}

    def _gather(self, starts: np.ndarray) -> np.ndarray:
        return self.data.take(starts)

    def _batch(self, stored: np.ndarray) -> dict[str, torch.Tensor]:
        dtype = np.int32 if self.features == "cerebras" else np.int64
        arrays = {name: converted(stored[:, column], dtype) for name, column in self.columns.items()}
        if self.facts.get("inverted_mask"):
            arrays["attention_mask"] = 1 - arrays["attention_mask"]
        if self.features == "huggingface":
            has_loss = arrays["attention_mask"] != 0
            labels = converted(IGNORED, dtype, has_loss.shape)
            np.copyto(labels[:, 1:], arrays["labels"][:, :-1], where=has_loss[:, :-1])
            # A prompt has no loss but must be seen, so only what follows the last loss is padding.
            padding = has_loss[:, ::-1].argmax(axis=1)
            arrays["attention_mask"][...] = np.arange(self.length) < self.length - padding[:, None]
            arrays["labels"] = labels
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
