"""Rows of token arrays: the windows of a flat corpus, and Cerebras' samples."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec._corpus import origins_between
from loaderspec._data_subset import DataSubset
from loaderspec._errors import DataError, check_count, listing
from loaderspec._formats import ArrayRows, JoinedArray, Ordering, open_hdf5, rows_read_together
from loaderspec._storage import name_files
from loaderspec.datasets._text.token_marks import CELL, Fields, cells_of
from loaderspec.specs._batch import (
    IGNORED,
    TOKEN_FIELD_ROLES,
    Batch,
    Sample,
    converted,
    copy_on_write,
    count_packed_tokens,
    count_shifted_labels,
    cut_into_documents,
)
from loaderspec.specs._contract import Dataset, Deferred, Traits
from loaderspec.specs._order import Plan, Rows

_FILES_NAMED = 16
_FEATURES = ["input_ids", "attention_mask", "labels"]
_VSL_FEATURES = [*_FEATURES, "attention_span", "position_ids"]


class Asked(NamedTuple):
    """The options of `tokens.spec` that shape its rows."""

    max_seq_len: int | None
    features: str
    data_subset: str | None
    num_samples: int | None
    use_vsl: bool
    ordering: Ordering
    document_mask: bool
    eos_id: int | None
    dtype: str | None
    fields: Fields
    truncate: bool


class Tokens(Dataset):
    """The base of token datasets. The files at `place` hold `rows` rows of `length` tokens.

    `facts` are what the files record. Among them, `roles` says what the fields beside the tokens are, `id_limit` is a
    number that every id must be below, and `tokenizer` is an `Encoder` or a `CorpusTokenizer`.
    """

    def __init__(self, place: str, facts: dict[str, Any], asked: Asked, rows: int, length: int) -> None:
        self.facts, self.features, self.length = facts, asked.features, length
        self.encoder: Any = facts.get("tokenizer")
        self.kept = DataSubset(asked.data_subset, rows, place)
        self.num_samples = None if asked.num_samples is None else check_count("num_samples", asked.num_samples)
        self.has_positions = "position_ids" in facts.get("roles", {}).values()
        self.is_packed = asked.document_mask or self.has_positions
        if self.is_packed and (asked.features != "huggingface" or asked.use_vsl):
            cause = "document_mask gives" if asked.document_mask else f"The position_ids in {place} give"
            raise DataError(f"{cause} Hugging Face's features, with positions. Leave out features and use_vsl.")
        needs_end = asked.document_mask and not (self.has_positions and asked.eos_id is None)
        # The token at which rows are cut into documents, or None if they are not cut at a token.
        self.eos_id = _end_of_documents(place, facts, asked) if needs_end else None
        self.starts_with_end = facts.get("starts_with_end") and self.eos_id == facts["eos_id"]

    @property
    def traits(self) -> Traits:
        return Traits(
            count_tokens=self.count_tokens,
            count_loss_tokens=self.count_loss_tokens,
            masks_loss=self.features == "cerebras",
            is_packed=self.is_packed,
            tokenizer=lambda: self.encoder and self.encoder.source,
            meanings=lambda: {"features": self.features, **(self.encoder.meanings() if self.encoder else {})},
            model_options=self.model_options,
            decode=self.decode,
            plan=lambda: replace(self._plan_of_rows(), epoch_rows=self.num_samples),
        )

    def __len__(self) -> int:
        return len(self.kept)

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        """Returns these stored rows as ids of their stored type, or as cells if they have labels or padding."""
        raise NotImplementedError

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        if gathered.dtype == CELL:
            names = {"input_ids": "id", "attention_mask": "is_real", "labels": "label"}
            return {name: torch.from_numpy(gathered[field].astype(np.int64)) for name, field in names.items()}
        inputs = _tensor(gathered, torch.int64)
        return {"input_ids": inputs, "attention_mask": _ones_like(inputs), "labels": copy_on_write(inputs)}

    def _plan_of_rows(self) -> Plan:
        raise NotImplementedError

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.kept.stored(indices)

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        return self._finished(self._checked(self._gather(self.stored_rows(rows.indices))))

    def _ids_of(self, gathered: np.ndarray) -> np.ndarray:
        return gathered["id"][gathered["is_real"]] if gathered.dtype == CELL else gathered

    def _checked(self, gathered: np.ndarray) -> np.ndarray:
        """Refuses an id outside the vocabulary, which on a GPU would end the run with no word of the cause."""
        ids, limit = self._ids_of(gathered), self.facts.get("id_limit")
        if ids.dtype.kind == "i" and (least := ids.min(initial=0)) < 0:
            raise DataError(f"it has the id {least}, which is no token. Its type may have been too narrow")
        if limit is not None and (most := ids.max(initial=0)) >= limit:
            raise DataError(
                f"it has the id {most}, past the vocabulary of {limit}. The tokenizer, or the vocab_size in "
                "data_params.json, is not the one that it was made with"
            )
        return gathered

    def _finished(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        batch = self._batch(gathered)
        if not self.is_packed:
            return batch
        ids = batch["input_ids"].numpy()
        starts = gathered["starts"].copy() if self.has_positions else np.zeros(ids.shape, bool)
        if self.eos_id is not None:
            is_end = ids == self.eos_id
            # Where the same token also starts each document, the first of two ends one, and the second starts the next.
            starts[:, 1:] |= is_end[:, :-1] & is_end[:, 1:] if self.starts_with_end else is_end[:, :-1]
        return cut_into_documents(batch, starts)

    def read_many(self, batches: Sequence[Rows]) -> list[Deferred]:
        gathered = self._checked(self._gather(self.stored_rows(np.concatenate([rows.indices for rows in batches]))))
        # A finished batch is a dozen times as large, and if made ahead would push the others out of the CPU's cache.
        return [Deferred(self._finished, gathered[a:b]) for a, b in pairwise(accumulate(map(len, batches), initial=0))]

    def count_loss_tokens(self, batch: Batch) -> int:
        if self.features == "cerebras":
            return int(batch["attention_mask"].sum())
        return count_shifted_labels(batch)

    def count_tokens(self, batch: Batch) -> int:
        if self.is_packed:
            return count_packed_tokens(batch)
        return batch["input_ids"].numel() if self.features == "cerebras" else int(batch["attention_mask"].sum())

    def decode(self, sample: Sample) -> str | None:
        return self.encoder.decode(sample["input_ids"]) if self.encoder else None

    def fingerprint(self) -> dict[str, Any]:
        said = {
            "fields": self.facts.get("roles"),
            "fill_ids": self.facts.get("fill_ids"),
            "start token": self.starts_with_end and "is the end token",
        }
        return {
            "max_seq_len": self.length,
            "data_subset": self.kept.to_json(),
            "num_samples": self.num_samples,
            **{name: value for name, value in said.items() if value},
        }

    def model_options(self) -> dict[str, Any]:
        return {"max_seq_len": self.length, "features": self.features, "vocab_size": self.facts.get("vocab_size")}


def _end_of_documents(place: str, facts: dict[str, Any], asked: Asked) -> int:
    eos_id = facts.get("eos_id") if asked.eos_id is None else asked.eos_id
    if eos_id is None:
        raise DataError(f"{place} does not say which token ends a document, which document_mask needs. Set eos_id.")
    return check_count("eos_id", eos_id, least=0)


class _ArrayTokens(Tokens):
    """Tokens in `arrays[""]`. The rows of a flat array start `stride` tokens apart."""

    def __init__(
        self, arrays: dict[str, JoinedArray], facts: dict[str, Any], asked: Asked, rows: int, length: int
    ) -> None:
        data = arrays[""]
        facts = {**facts, "vocab_size": facts.get("vocab_size") or (256 if data.dtype == np.uint8 else None)}
        super().__init__(name_files(data.files), facts, asked, rows, length)
        self.data, self.stride = data, length if len(data.shape) == 1 else 0
        # Cerebras' labels are shifted, and so need one token more.
        read_length = length + (self.features == "cerebras") if self.stride else 1
        self.rows = self.stored_in = ArrayRows(data.files, arrays, asked.ordering, self.stride, read_length)
        self.options = {"dtype": data.dtype.name, "order": asked.ordering.order}
        # A mapped gather is too quick to share out: more threads would only queue for the GIL.
        if self.rows.is_mapped:
            self.most_threads = 1
            self.rows_read_together = rows_read_together(data.row_bytes * read_length, self.is_fetched)

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        return self.rows.take("", stored)

    def _plan_of_rows(self) -> Plan:
        return self.rows.plan(self.kept.ranges)

    def fingerprint(self) -> dict[str, Any]:
        return {"content": self.rows.fingerprint(), **super().fingerprint()}


class Corpus(_ArrayTokens):
    """A flat corpus. Row i is the window that starts at token i * max_seq_len, across documents and files."""

    def __init__(self, arrays: dict[str, JoinedArray], facts: dict[str, Any], asked: Asked) -> None:
        data, place = arrays[""], name_files(arrays[""].files)
        self._is_marked = bool(facts["roles"] or facts["fill_ids"])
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
        super().__init__(arrays, facts, asked, rows=(len(data) - 1) // length, length=length)

    def count_tokens(self, batch: Batch) -> int:
        return batch["input_ids"].numel() if self.is_packed and not self._is_marked else super().count_tokens(batch)

    def locate(self, index: int) -> str | None:
        """Says where a row is stored, and for a corpus from `pack`, which records it came from."""
        start = int(self.stored_rows(np.array([index]))[0]) * self.length
        stop, records = start + self.length, []
        while start < stop:
            part, within = self.data.find(start)
            if (lines_before := self.facts["lines_before"].get(part.file)) is not None:
                # An error about this very file may be what asks.
                with suppress(DataError, OSError, KeyError), open_hdf5(part.file) as opened:
                    records += origins_between(opened, within, within + stop - start, lines_before)
            start += part.rows - within
        named = "; ".join(list(dict.fromkeys(records))[:_FILES_NAMED]) + "; ..." * (len(records) > _FILES_NAMED)
        return f"{super().locate(index)}{', from ' * bool(records)}{named}"

    def _gather(self, stored: np.ndarray) -> np.ndarray:
        ids = super()._gather(stored)
        if not self._is_marked:
            return ids
        is_real = ~np.isin(ids, self.facts["fill_ids"])
        marks = [(name, role, self.rows.take(name, stored)) for name, role in self.facts["roles"].items()]
        return cells_of(ids * is_real, [*marks, ("padding", "attention_mask", is_real)])[:, :-1]

    def _batch(self, gathered: np.ndarray) -> dict[str, torch.Tensor]:
        if self.features == "huggingface":
            return super()._batch(gathered)
        ids = gathered["id"] if self._is_marked else gathered
        inputs, labels = _tensor(ids[:, :-1], torch.int32), _tensor(ids[:, 1:], torch.int32)
        if not self._is_marked:
            return {"input_ids": inputs, "attention_mask": _ones_like(inputs), "labels": labels}
        has_loss = (gathered["label"][:, 1:] != IGNORED) & gathered["is_real"][:, 1:]
        return {"input_ids": inputs, "attention_mask": _tensor(has_loss, torch.int32), "labels": labels}


def _ones_like(tensor: torch.Tensor) -> torch.Tensor:
    return copy_on_write(_ones(tensor.shape, tensor.dtype))


def _tensor(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    # Only memory that torch allocated can be copied on write.
    tensor = torch.empty(values.shape, dtype=dtype, device="cpu")
    tensor.numpy()[...] = values
    return tensor


@lru_cache(maxsize=4)
def _ones(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    # A tensor's first copy changes its storage without a lock, so it is made before other threads can get the tensor.
    with torch.inference_mode(False):
        return copy_on_write(torch.ones(shape, dtype=dtype, device="cpu"))


class Samples(_ArrayTokens):
    """Cerebras' samples, each of shape [features, length], with shifted labels and a loss mask."""

    def __init__(self, arrays: dict[str, JoinedArray], facts: dict[str, Any], asked: Asked) -> None:
        (rows, count, length), place, use_vsl = arrays[""].shape, name_files(arrays[""].files), asked.use_vsl
        if asked.max_seq_len not in (None, length):
            raise DataError(f"{place} holds samples of length {length}, not {asked.max_seq_len}. Unset max_seq_len.")
        wanted = _VSL_FEATURES if use_vsl else _FEATURES
        names = facts.get("features") or {3: _FEATURES, 5: _VSL_FEATURES}.get(count, [])
        if use_vsl and count == 5 and not set(wanted) <= set(names):
            names = _VSL_FEATURES
        names = _by_role(place, names, asked.fields, facts)
        if len(names) != count or not set(wanted) <= set(names):
            found = listing(filter(None, names)) if names else "unnamed"
            raise DataError(
                f"{place} holds {count} features ({found}), but this needs {listing(wanted)}. Check use_vsl, or name "
                "them under 'features' in data_params.json."
            )
        self.columns = {name: names.index(name) for name in wanted}
        super().__init__(arrays, facts, asked, rows=rows, length=length)

    def _ids_of(self, gathered: np.ndarray) -> np.ndarray:
        return gathered[:, self.columns["input_ids"]]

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


def _by_role(place: str, names: list[str], fields: Fields, facts: dict[str, Any]) -> list[str | None]:
    """Returns the name that each feature has in a batch, or None for one that is left out."""
    roles = [fields.get(name, TOKEN_FIELD_ROLES.get(name, name)) for name in names]
    for name in (name for name, role in zip(names, roles) if role not in (*_VSL_FEATURES, "loss_mask", None)):
        raise DataError(
            f"{place} has the feature {name!r}, and its name does not say what for. Say so, as in "
            f"fields={{{name!r}: 'loss_mask'}}, or to go without it, set fields={{{name!r}: None}}."
        )
    if "loss_mask" in roles and "attention_mask" in roles:
        # The attention mask then only marks padding, which can be found from the loss mask.
        facts["roles"] = {names[roles.index("loss_mask")]: "loss_mask"}
        roles[roles.index("attention_mask")] = None
    return ["attention_mask" if role == "loss_mask" else role for role in roles]
