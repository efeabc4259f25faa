"""T5's span corruption, made on the fly."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, check_choice, check_count
from loaderspec._formats.records import TableReader
from loaderspec._storage.finding import Paths
from loaderspec.datasets._text.cerebras import check_row_count, listed_files
from loaderspec.datasets._text.dataset import TextDataset, tensors
from loaderspec.datasets._text.masking import lowest
from loaderspec.datasets._text.store import Flat, Store
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch.joining import ragged_places
from loaderspec.specs._batch.padding import group
from loaderspec.specs._contract.dataset import IGNORED
from loaderspec.specs._order.base import Rows
from loaderspec.specs._order.hashing import draw
from loaderspec.specs._order.lengths import Lengths

__all__ = ["spec"]


def spec(
    path: Paths,
    *,
    tokenizer: Any = None,
    vocab_file: str | os.PathLike[str] | None = None,
    max_seq_len: int = 512,
    max_target_len: int | None = None,
    extra_ids: int = 100,
    noise_density: float = 0.15,
    mean_span_length: float = 3.0,
    pack_sequences: bool = False,
    features: Literal["huggingface", "cerebras"] = "huggingface",
    text_col: str = "text",
    bucket: bool = False,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches for T5, from text with one document a line. A long document is cut into several rows.

    Args:
        tokenizer: A Hugging Face tokenizer or its name, for plain text.
        vocab_file: A vocabulary file, for Cerebras' text that is already split into pieces by spaces.
        max_seq_len, max_target_len: Of the input, and of the target, which defaults to what it needs.
        extra_ids: Sentinels that follow the vocabulary, counting down, unless it has `<extra_id_0>` and so on.
        pack_sequences: Join the documents before cutting, so that only the last row is short.
        features: "huggingface" gives int64 `input_ids` that end in EOS, `attention_mask`, and `labels` padded with
            -100. "cerebras" gives int32 at full width, with the decoder's inputs.
    """
    check_choice("features", features, ("huggingface", "cerebras"))
    if not 0 < noise_density <= 0.5 or mean_span_length < 1:
        raise DataError("noise_density must be above 0 and at most 0.5, and mean_span_length at least 1.")
    if tokenizer is not None and vocab_file is not None:
        raise DataError("Give either tokenizer or vocab_file, not both.")
    files = listed_files(path)
    encoder = Encoder(tokenizer) if vocab_file is None else Encoder(Path(vocab_file), do_lower=False)

    def blocks(reader: TableReader, facts: dict[str, Any]) -> Iterator[dict[str, Flat]]:
        for file, listed in files.items():
            documents, count = reader.documents([file], text_col), 0
            blank, unknown = reader.notes.total(), 0
            for flat in _pieces(documents, encoder) if encoder.is_file else encoder.plain_ids(documents):
                count += len(flat.lengths)
                unknown += int((flat.values == encoder.special("unk", "<unk>")).sum()) if encoder.is_file else 0
                yield {"ids": flat}
            check_row_count(file, listed, count, count + reader.notes.total() - blank)
            reader.notes["pieces are not in the vocabulary"] += unknown

    store = Store(list(files), ["documents", encoder.key, text_col, list(files.values())], blocks, encoding)
    dataset = _T5(store, encoder, features, noise_density, mean_span_length)
    dataset.cut(check_count("max_seq_len", max_seq_len, least=3), max_target_len, extra_ids, pack_sequences)
    groups = [group(attention_mask=0, input_ids=dataset.pad_id), group(labels=IGNORED)]
    dataset.set_batching(groups if features == "huggingface" else [], bucket, max_tokens)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


def _pieces(documents: Iterator[list[str]], encoder: Encoder) -> Iterator[Flat]:
    known, unknown = encoder.vocabulary, encoder.special("unk", "<unk>")
    for texts in documents:
        yield Flat.of([[known.get(piece, unknown) for piece in text.replace("\0", "").split()] for text in texts])


def _run_lengths(totals: np.ndarray, runs: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each total split uniformly at random into that row's number of non-empty runs, for all rows end to end."""
    places = np.arange(totals.max() + 1)
    ends = lowest(draw(keys[:, None], places), (places > 0) & (places < totals[:, None]), runs - 1)
    ends[np.arange(len(totals)), totals] = True
    rows, columns = np.nonzero(ends)
    return np.diff(columns + (np.cumsum(totals) - totals)[rows], prepend=0)


class _T5(TextDataset):
    is_random = True

    def __init__(self, store: Store, encoder: Encoder, features: str, density: float, span: float) -> None:
        self.store, self.encoder, self.features, self.density, self.span = store, encoder, features, density, span
        self.pad_id, self.eos_id = encoder.special("pad", "<pad>"), encoder.special("eos", "</s>")
        if features == "cerebras":
            self.start_id = encoder.special("bos", "<s>", *(() if encoder.is_file else ("<pad>",)))

    def _noise(self, lengths: Any) -> tuple[np.ndarray, np.ndarray]:
        """The tokens to drop from rows of these lengths, and the spans that they form."""
        dropped = np.clip(np.rint(lengths * self.density), 1, np.maximum(lengths - 1, 1)).astype(np.int64)
        spans = np.clip(np.rint(dropped / self.span), 1, np.maximum(lengths - dropped, 1))
        return dropped, spans.astype(np.int64)

    def _input_lengths(self, lengths: Any) -> np.ndarray:
        dropped, spans = self._noise(lengths)
        return lengths - dropped + spans + 1

    def cut(self, width: int, target_width: int | None, extra_ids: int, pack: bool) -> None:
        candidates = np.arange(width - 1, 2 * width + 2)
        raw = int(candidates[np.argmax(self._input_lengths(candidates) >= width)])
        dropped, spans = map(int, self._noise(raw))
        self.width, self.target_width = width, target_width or dropped + spans + 1
        if self.target_width < dropped + spans + 1:
            raise DataError(f"max_seq_len={width} makes targets of {dropped + spans + 1} tokens. Raise max_target_len.")
        known, self.vocab_size = self.encoder.vocabulary, self.encoder.size
        if "<extra_id_0>" in known:
            sentinels = [known[name] for index in range(spans) if (name := f"<extra_id_{index}>") in known]
        else:
            self.vocab_size += check_count("extra_ids", extra_ids, least=0)
            sentinels = list(range(self.vocab_size - 1, self.encoder.size - 1, -1))
        if len(sentinels) < spans:
            raise DataError(
                f"A row has up to {spans} spans, but there are {len(sentinels)} sentinels. Raise extra_ids."
            )
        self.sentinels = np.array(sentinels)
        offsets = self.store["ids"].offsets[[0, -1]] if pack else self.store["ids"].offsets
        pieces = -(-np.diff(offsets) // raw)
        within = ragged_places(np.zeros_like(pieces), pieces)[0]
        self.bounds = np.append(np.repeat(offsets[:-1], pieces) + within * raw, offsets[-1])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def row_lengths(self) -> Lengths:
        lengths = self._input_lengths(np.diff(self.bounds))
        return Lengths(lengths, lengths)

    def _corrupt(self, rows: Rows) -> tuple[Flat, Flat]:
        """Kept runs and dropped spans alternate, kept first. Returns inputs and targets, without EOS."""
        starts, keys = self.bounds[rows.indices], rows.keys
        lengths = self.bounds[rows.indices + 1] - starts
        ids = self.store["ids"].values[ragged_places(starts, lengths)[0]]
        dropped, spans = self._noise(lengths)
        kept_runs, dropped_runs = _run_lengths(lengths - dropped, spans, keys), _run_lengths(dropped, spans, ~keys)
        is_dropped = np.repeat(np.tile([False, True], len(kept_runs)), np.stack([kept_runs, dropped_runs], 1).ravel())
        sentinels = self.sentinels[ragged_places(np.zeros_like(spans), spans)[0]]
        inputs = np.insert(ids[~is_dropped], np.cumsum(kept_runs), sentinels)
        targets = np.insert(ids[is_dropped], np.cumsum(dropped_runs) - dropped_runs, sentinels)
        return Flat(inputs, lengths - dropped + spans), Flat(targets, dropped + spans)

    def _ended(self, flat: Flat) -> Flat:
        return Flat(np.insert(flat.values, np.cumsum(flat.lengths), self.eos_id), flat.lengths + 1)

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        inputs, targets = self._corrupt(rows)
        labels = self._ended(targets)
        if self.features == "huggingface":
            inputs = self._ended(inputs)
            batch = {"input_ids": inputs.padded(self.pad_id), "attention_mask": _mask(inputs, None, np.int64)}
            return tensors(batch | {"labels": labels.padded(IGNORED)})
        shifted = targets.padded(self.pad_id, self.target_width - 1, np.int32)
        return tensors(
            {
                "input_ids": inputs.padded(self.pad_id, self.width, np.int32),
                "attention_mask": _mask(inputs, self.width, np.int32),
                "decoder_input_ids": np.pad(shifted, ((0, 0), (1, 0)), constant_values=self.start_id),
                "decoder_attention_mask": _mask(labels, self.target_width, np.int32),
                "labels": labels.padded(self.pad_id, self.target_width, np.int32),
                "decoder_input_length": labels.lengths[:, None],
            }
        )

    def count_loss_tokens(self, batch: Any) -> int:
        is_cerebras = self.features == "cerebras"
        return int(batch["decoder_attention_mask"].sum() if is_cerebras else (batch["labels"] != IGNORED).sum())

    def decode(self, sample: Any) -> str:
        return " → ".join(self.encoder.decode(sample[name]) for name in ("input_ids", "labels"))

    def fingerprint(self) -> dict[str, Any]:
        return {"content": self.store.content, "tokenizer": self.encoder.key, "max_seq_len": self.width}

    def locate(self, index: int) -> str:
        return self.store.place

    def model_options(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size, "features": self.features}


def _mask(flat: Flat, width: int | None, dtype: Any) -> np.ndarray:
    return (np.arange(width or flat.lengths.max()) < flat.lengths[:, None]).astype(dtype)
