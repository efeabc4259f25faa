"""Tokenised text for causal language models: a flat corpus, or Cerebras' ready-made samples."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from loaderspec._errors import DataError, check_choice, check_count, warn_of_idle_options
from loaderspec._formats import HDF5_SUFFIXES, Hdf5Reader, JoinedArray, MappedArray, hdf5_blocks
from loaderspec._storage import Paths, find_files, name_files
from loaderspec.datasets._data_subset import DataSubset
from loaderspec.datasets._text import load_tokenizer, open_tokens, pydoc_corpus, read_data_params
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import IGNORED, Batch, Sample, converted, copy_on_write
from loaderspec.specs._contract import BatchDataset, Deferred, Traits, compared_on_resume
from loaderspec.specs._order import Plan, Rows

__all__ = ["spec"]

_FEATURES = ["input_ids", "attention_mask", "labels"]
_VSL_FEATURES = [*_FEATURES, "attention_span", "position_ids"]
_tokenizer = lru_cache(maxsize=1)(load_tokenizer)


@compared_on_resume(but=("max_seq_len", "data_subset", "num_samples", "sort_files"))
def spec(
    path: Paths,
    *,
    max_seq_len: int | None = None,
    features: Literal["huggingface", "cerebras"] = "huggingface",
    data_subset: str | None = None,
    num_samples: int | None = None,
    use_vsl: bool = False,
    dtype: str | None = None,
    sort_files: bool | Literal["parts"] = True,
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
        sort_files: Sort all paths together as plain text, or with "parts" folder by folder, as Cerebras does. False
            keeps a list's own order.
    """
    check_choice("features", features, ("huggingface", "cerebras"))
    files = [pydoc_corpus()] if path == "builtin:pydoc" else find_files(path, HDF5_SUFFIXES, (".npy", ".bin"))
    if isinstance(sort_files, str):
        check_choice("sort_files", sort_files, ("parts",))
        files = sorted(files, key=lambda file: file.parts_below(None) or ())
    elif sort_files:
        files = sorted(files, key=str)
    warn_of_idle_options("to files that know their type", dtype=dtype and all(file.suffix != ".bin" for file in files))
    reader = Hdf5Reader()
    facts: dict[str, Any] = {}
    data = JoinedArray([open_tokens(file, reader, dtype, facts) for file in files], "the tokens")
    read_data_params(files, facts)
    asked = _Asked(max_seq_len, features, data_subset, num_samples, use_vsl)
    return (_Corpus if len(data.shape) == 1 else _Samples)(data, facts, asked).as_spec(
        shuffle=shuffle, drop_last=drop_last
    )


class _Asked(NamedTuple):
    max_seq_len: int | None
    features: str
    data_subset: str | None
    num_samples: int | None
    use_vsl: bool


class _Tokens(BatchDataset):
    """The files hold `rows` rows of `length` tokens, which start `stride` apart in `data`."""

    def __init__(
        self, data: JoinedArray, facts: dict[str, Any], asked: _Asked, rows: int, length: int, stride: int
    ) -> None:
        self.data, self.facts, self.features, self.length, self.stride = data, facts, asked.features, length, stride
        self.kept = DataSubset(asked.data_subset, rows, name_files(data.files))
        self.num_samples = None if asked.num_samples is None else check_count("num_samples", asked.num_samples)
        self.options = {"dtype": data.dtype.name}
        # A mapped gather is too quick to share out: more threads would only queue for the GIL.
        self.most_threads = 1 if all(isinstance(part, MappedArray) for part in data.parts) else self.most_threads

    @property
    def traits(self) -> Traits:
        return Traits(
            count_tokens=self.count_tokens,
            count_loss_tokens=self.count_loss_tokens,
            masks_loss=self.features == "cerebras",
            meanings=self._meanings,
            model_options=self.model_options,
            decode=self.decode,
            plan=self._plan,
        )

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

    def count_loss_tokens(self, batch: Batch) -> int:
        if self.features == "cerebras":
            return int(batch["attention_mask"].sum())
        return int((batch["labels"][:, 1:] != IGNORED).sum())

    def count_tokens(self, batch: Batch) -> int:
        return batch["input_ids"].numel() if self.features == "cerebras" else int(batch["attention_mask"].sum())

    def decode(self, sample: Sample) -> str | None:
        name, ids = self.facts.get("tokenizer"), sample["input_ids"].tolist()
        if name == "bytes":
            return bytes(ids).decode(errors="replace")
        return name and _tokenizer(name).decode(ids)

    def _meanings(self) -> dict[str, Any]:
        name = self.facts.get("tokenizer")
        kind = name and ("bytes" if name == "bytes" else "pieces")
        return {"features": self.features, "tokenizer": name, "kind of token": kind}

    def _plan(self) -> Plan:
        starts = [range(part.start * self.stride, part.stop * self.stride, self.stride) for part in self.kept.ranges]
        return Plan(len(self), blocks=hdf5_blocks([self.data], starts), epoch_rows=self.num_samples)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": self.data.fingerprint(),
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

    def __init__(self, data: JoinedArray, facts: dict[str, Any], asked: _Asked) -> None:
        place = name_files(data.files)
        if asked.max_seq_len is None:
            raise DataError(f"{place} is a flat corpus, which is read in windows. Set max_seq_len.")
        if asked.use_vsl:
            raise DataError(f"{place} is a flat corpus, but use_vsl needs packed samples. Leave it out.")
        length = check_count("max_seq_len", asked.max_seq_len)
        if len(data) <= length:
            raise DataError(
                f"{place}: the corpus has {len(data)} tokens, and one window of max_seq_len={length} needs "
                f"{length + 1}. Lower max_seq_len or add text."
            )
        super().__init__(data, facts, asked, rows=(len(data) - 1) // length, length=length, stride=length)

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

    def __init__(self, data: JoinedArray, facts: dict[str, Any], asked: _Asked) -> None:
        (rows, count, length), place, use_vsl = data.shape, name_files(data.files), asked.use_vsl
        if asked.max_seq_len not in (None, length):
            raise DataError(f"{place} holds samples of length {length}, not {asked.max_seq_len}. Unset max_seq_len.")
        wanted = _VSL_FEATURES if use_vsl else _FEATURES
        names = facts.get("features") or {3: _FEATURES, 5: _VSL_FEATURES}.get(count, [])
        if use_vsl and count == 5 and not set(wanted) <= set(names):
            names = _VSL_FEATURES
        names = ["attention_mask" if name == "loss_mask" else name for name in names]
        if len(names) != count or not set(wanted) <= set(names):
            raise DataError(
                f"{place} holds {count} features ({', '.join(map(str, names)) or 'unnamed'}), but this needs "
                f"{', '.join(wanted)}. Check use_vsl, or name them under 'features' in data_params.json."
            )
        self.columns = {name: names.index(name) for name in wanted}
        super().__init__(data, facts, asked, rows=rows, length=length, stride=1)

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
