"""Rows of token arrays: the windows of a flat corpus, and Cerebras' samples."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec._errors import DataError, check_count
from loaderspec._formats import ArrayRows, JoinedArray, MdsRows, Ordering, rows_read_together
from loaderspec._storage import name_files
from loaderspec.datasets._data_subset import DataSubset
from loaderspec.datasets._text.tokenizers import load_tokenizer
from loaderspec.specs._batch import (
    IGNORED,
    Batch,
    Sample,
    converted,
    copy_on_write,
    count_packed_tokens,
    count_shifted_labels,
    cut_into_documents,
)
from loaderspec.specs._contract import BatchDataset, Deferred, Fetch, Traits
from loaderspec.specs._order import Blocks, Plan, Rows

_FEATURES = ["input_ids", "attention_mask", "labels"]
_VSL_FEATURES = [*_FEATURES, "attention_span", "position_ids"]
_tokenizer_named = lru_cache(maxsize=1)(load_tokenizer)


class Asked(NamedTuple):
    max_seq_len: int | None
    features: str
    data_subset: str | None
    num_samples: int | None
    use_vsl: bool
    ordering: Ordering
    document_mask: bool
    eos_id: int | None


class Tokens(BatchDataset):
    """The files at `place` hold `rows` rows of `length` tokens."""

    rows: ArrayRows | MdsRows

    def __init__(self, place: str, facts: dict[str, Any], asked: Asked, rows: int, length: int) -> None:
        self.facts, self.features, self.length = facts, asked.features, length
        self.kept = DataSubset(asked.data_subset, rows, place)
        self.num_samples = None if asked.num_samples is None else check_count("num_samples", asked.num_samples)
        # Set if rows are cut into documents.
        self.eos_id = _end_of_documents(place, facts, asked) if asked.document_mask else None

    @property
    def traits(self) -> Traits:
        return Traits(
            count_tokens=self.count_tokens,
            count_loss_tokens=self.count_loss_tokens,
            masks_loss=self.features == "cerebras",
            is_packed=self.eos_id is not None,
            tokenizer=self._tokenizer,
            meanings=self._meanings,
            model_options=self.model_options,
            decode=self.decode,
            plan=self._plan,
        )

    def __len__(self) -> int:
        return len(self.kept)

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _blocks(self) -> Blocks | None:
        raise NotImplementedError

    def _content(self) -> str:
        raise NotImplementedError

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        return self._finished(self._gather(self.kept.stored(rows.indices)))

    def _finished(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        batch = self._batch(gathered)
        return batch if self.eos_id is None else cut_into_documents(batch, self.eos_id)

    def read_many(self, batches: Sequence[Rows]) -> list[Deferred]:
        gathered = self._gather(self.kept.stored(np.concatenate([rows.indices for rows in batches])))
        # Widened, a batch is a dozen times the size: made ahead, it would only push the others out of the cache.
        return [Deferred(self._finished, gathered[a:b]) for a, b in pairwise(accumulate(map(len, batches), initial=0))]

    @property
    def is_fetched(self) -> bool:
        return self.rows.is_fetched

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return self.rows.fetches(self.kept.stored(indices))

    def count_loss_tokens(self, batch: Batch) -> int:
        if self.features == "cerebras":
            return int(batch["attention_mask"].sum())
        return count_shifted_labels(batch)

    def count_tokens(self, batch: Batch) -> int:
        if self.eos_id is not None:
            return count_packed_tokens(batch)
        return batch["input_ids"].numel() if self.features == "cerebras" else int(batch["attention_mask"].sum())

    def _tokenizer(self) -> Any:
        name = self.facts.get("tokenizer")
        return None if name in (None, "bytes") else _tokenizer_named(name)

    def decode(self, sample: Sample) -> str | None:
        name, ids = self.facts.get("tokenizer"), sample["input_ids"].tolist()
        if name == "bytes":
            return bytes(ids).decode(errors="replace")
        return name and self._tokenizer().decode(ids)

    def _meanings(self) -> dict[str, Any]:
        name = self.facts.get("tokenizer")
        kind = name and ("bytes" if name == "bytes" else "pieces")
        return {"features": self.features, "tokenizer": name, "kind of token": kind}

    def _plan(self) -> Plan:
        return Plan(len(self), blocks=self._blocks(), epoch_rows=self.num_samples)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "content": self._content(),
            "max_seq_len": self.length,
            "data_subset": self.kept.to_json(),
            "num_samples": self.num_samples,
        }

    def model_options(self) -> dict[str, Any]:
        return {"max_seq_len": self.length, "features": self.features, "vocab_size": self.facts.get("vocab_size")}


def _end_of_documents(place: str, facts: dict[str, Any], asked: Asked) -> int:
    if asked.features != "huggingface" or asked.use_vsl:
        raise DataError("document_mask gives Hugging Face's features, with positions. Leave out features and use_vsl.")
    eos_id = facts.get("eos_id") if asked.eos_id is None else asked.eos_id
    if eos_id is None:
        raise DataError(f"{place} does not say which token ends a document, which document_mask needs. Set eos_id.")
    return check_count("eos_id", eos_id, least=0)


class _ArrayTokens(Tokens):
    """Rows start `stride` apart in `data`."""

    rows: ArrayRows

    def __init__(self, data: JoinedArray, facts: dict[str, Any], asked: Asked, rows: int, length: int) -> None:
        facts = {**facts, "vocab_size": facts.get("vocab_size") or (256 if data.dtype == np.uint8 else None)}
        super().__init__(name_files(data.files), facts, asked, rows, length)
        self.data, self.stride = data, length if len(data.shape) == 1 else 0
        self.rows = ArrayRows(data.files, {"": data}, asked.ordering, self.stride, self._read_length)
        self.options = {"dtype": data.dtype.name, "order": asked.ordering.order}
        # A mapped gather is too quick to share out: more threads would only queue for the GIL.
        if self.rows.is_mapped:
            self.most_threads = 1
            self.rows_read_together = rows_read_together(data.row_bytes * self._read_length, self.is_fetched)

    @property
    def _read_length(self) -> int:
        return self.length + (self.features == "cerebras") if self.stride else 1

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        return self.rows.take("", stored)

    def _blocks(self) -> Blocks | None:
        return self.rows.blocks(self.kept.ranges)

    def _content(self) -> str:
        return self.rows.fingerprint()

    def locate(self, index: int) -> str:
        row = int(self.kept.stored(np.array([index]))[0])
        return self.data.locate(row * self.stride, "token") if self.stride > 1 else self.data.locate(row)


class Corpus(_ArrayTokens):
    """Row i is the L + 1 tokens from i * L, across documents and files."""

    def __init__(self, data: JoinedArray, facts: dict[str, Any], asked: Asked) -> None:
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
        super().__init__(data, facts, asked, rows=(len(data) - 1) // length, length=length)

    def count_tokens(self, batch: Batch) -> int:
        return batch["input_ids"].numel() if self.eos_id is not None else super().count_tokens(batch)

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        if self.features == "huggingface":
            return unpadded_batch(gathered)
        inputs, labels = _tensor(gathered[:, :-1], torch.int32), _tensor(gathered[:, 1:], torch.int32)
        return {"input_ids": inputs, "attention_mask": _ones_like(inputs), "labels": labels}


def unpadded_batch(ids: np.ndarray) -> dict[str, torch.Tensor]:
    inputs = _tensor(ids, torch.int64)
    return {"input_ids": inputs, "attention_mask": _ones_like(inputs), "labels": copy_on_write(inputs)}


def _ones_like(tensor: torch.Tensor) -> torch.Tensor:
    return copy_on_write(_ones(tensor.shape, tensor.dtype))


def _tensor(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    # Only memory that torch allocated can be copied on write.
    tensor = torch.empty(values.shape, dtype=dtype, device="cpu")
    tensor.numpy()[...] = values
    return tensor


@lru_cache(maxsize=4)
def _ones(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones(shape, dtype=dtype, device="cpu")


class Samples(_ArrayTokens):
    """Rows of [features, L], with shifted labels and a loss mask."""

    def __init__(self, data: JoinedArray, facts: dict[str, Any], asked: Asked) -> None:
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
        super().__init__(data, facts, asked, rows=rows, length=length)

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        dtype = np.int32 if self.features == "cerebras" else np.int64
        arrays = {name: converted(gathered[:, column], dtype) for name, column in self.columns.items()}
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
