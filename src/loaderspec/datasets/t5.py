"""T5's span corruption, made on the fly."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, check_choice, check_count, refuse_idle_options
from loaderspec._records import RecordReader, TextOptions
from loaderspec._storage import File, Paths
from loaderspec.datasets._filling import InTasks, shares_of_files
from loaderspec.datasets._store import Store
from loaderspec.datasets._text import (
    Encoder,
    Respeller,
    StoredText,
    check_row_count,
    documents_of,
    is_table,
    listed_files,
    lowest,
    tensors,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import IGNORED, Batch, Ragged, Sample, count_labels, group, ragged_places
from loaderspec.specs._contract import Traits, compared_on_resume
from loaderspec.specs._order import Lengths, Rows, draw

__all__ = ["spec"]


@compared_on_resume(but=("tokenizer", "vocab_file", "max_seq_len"))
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
    text_col: str | int = "text",
    bucket: bool = False,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    max_ragged_rows: int = 0,
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Returns a spec of text with spans to fill in, for T5. A long document is cut into several rows.

    Args:
        path: Text files with one document a line, or tables with one in each row of `text_col`.
        tokenizer: A Hugging Face tokenizer or its name, for plain text.
        vocab_file: A vocabulary file, for Cerebras' text that is already split into pieces by spaces.
        max_seq_len, max_target_len: The longest input, and the longest target, which defaults to what it needs.
        extra_ids: The number of sentinels to add after the vocabulary, unless it has `<extra_id_0>` and so on.
        noise_density, mean_span_length: The share of tokens that are dropped, and the mean length of a dropped span.
        pack_sequences: Join the documents before cutting, so that only the last row is short.
        features: "huggingface" gives int64 `input_ids` that end in EOS, `attention_mask`, and `labels` padded with
            -100. "cerebras" gives int32 at full width, with the decoder's inputs.
        bucket, max_tokens: Batch rows of like length; or do so, and fill each batch up to this many tokens.
        encoding, max_ragged_rows, header, separator, quoting: How files of text are read, as in `tabular.spec`.
    """
    check_choice("features", features, ("huggingface", "cerebras"))
    if not 0 < noise_density <= 0.5 or mean_span_length < 1:
        raise DataError("noise_density must be above 0 and at most 0.5, and mean_span_length at least 1.")
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    files = listed_files(path, vocab_file, reading)
    has_tables = any(is_table(file, reading) for file in files)
    refuse_idle_options("to text that is not a table", text_col=not has_tables and text_col != "text")
    encoder = Encoder.from_either(tokenizer, vocab_file, do_lower=None if vocab_file is None else False)
    store = _tokenised(files, encoder, text_col, reading)
    encoder.check_suits(store.place, store["ids"].values)
    start = encoder.start_ids if features == "huggingface" else []
    width = check_count("max_seq_len", max_seq_len, least=3 + len(start))
    noise = _Noise(noise_density, mean_span_length, start, width, max_target_len)
    bounds = _row_bounds(store["ids"].offsets[[0, -1]] if pack_sequences else store["ids"].offsets, noise.text_length)
    dataset = _T5(store, bounds, encoder, _sentinels(encoder, extra_ids, noise.most_spans), noise, features)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)


def _tokenised(files: dict[File, int | None], encoder: Encoder, column: str | int, reading: TextOptions) -> Store:
    respell = Respeller(encoder, is_split=True)

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        def documents(file: File, listed: int | None) -> Iterator[list[str]]:
            counts: Counter[str] = Counter()
            for block in documents_of(reader, file, column):
                texts = list(filter(None, block))
                counts.update(documents=len(texts), lines=len(block))
                if texts:
                    yield list(respell(texts, facts))
            check_row_count(file, listed, counts["documents"], counts["lines"])

        blocks = (texts for part in reader.parts for texts in documents(part.file, files[part.file]))
        if not encoder.is_file:
            yield from ({"ids": rows} for rows in encoder.plain_ids(blocks))
            return
        known, unknown = encoder.vocabulary, encoder.special("unk", "<unk>")
        for texts in blocks:
            pieces = (text.replace("\0", "").split() for text in texts)
            rows = Ragged.of([[known.get(piece, unknown) for piece in row] for row in pieces])
            reader.notes["pieces are not in the vocabulary"] += int((rows.values == unknown).sum())
            yield {"ids": rows}

    # A file whose rows are to be counted is read whole.
    cuts = all(listed is None for listed in files.values())
    in_tasks = InTasks(lambda _: shares_of_files(list(files), reading, fill, has_plain_text=True, cuts=cuts))
    return Store(list(files), ["documents", encoder.key, column, list(files.values())], in_tasks, reading)


def _run_lengths(totals: np.ndarray, runs: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Splits each row's total at random into that row's number of non-empty runs. Returns all rows' end to end."""
    places = np.arange(totals.max() + 1)
    ends = lowest(draw(keys[:, None], places), (places > 0) & (places < totals[:, None]), runs - 1)
    ends[np.arange(len(totals)), totals] = True
    rows, columns = np.nonzero(ends)
    return np.diff(columns + (np.cumsum(totals) - totals)[rows], prepend=0)


class _Noise:
    """How much of a text is dropped, and the sizes that follow for an input of `width` ids that begins with `start`."""

    def __init__(
        self, density: float, mean_span: float, start: list[int], width: int, target_width: int | None
    ) -> None:
        self.density, self.mean_span, self.start, self.width = density, mean_span, start, width
        candidates = np.arange(width - 1 - len(start), 2 * width + 2)
        self.text_length = int(candidates[np.argmax(self.input_lengths(candidates) >= width)])
        dropped, self.most_spans = map(int, self.amounts(self.text_length))
        needed = dropped + self.most_spans + 1
        self.target_width = target_width or needed
        if self.target_width < needed:
            raise DataError(f"max_seq_len={width} makes targets of {needed} tokens. Raise max_target_len.")

    def amounts(self, lengths: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns how many tokens to drop from rows of these lengths, and how many spans those form."""
        dropped = np.clip(np.rint(lengths * self.density), 1, np.maximum(lengths - 1, 1)).astype(np.int64)
        spans = np.clip(np.rint(dropped / self.mean_span), 1, np.maximum(lengths - dropped, 1))
        return dropped, spans.astype(np.int64)

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        dropped, spans = self.amounts(lengths)
        return len(self.start) + lengths - dropped + spans + 1


def _row_bounds(documents: np.ndarray, length: int) -> np.ndarray:
    """Cuts the documents between these offsets into rows of at most `length`, and returns the rows' offsets."""
    pieces = -(-np.diff(documents) // length)
    within = ragged_places(np.zeros_like(pieces), pieces)[0]
    return np.append(np.repeat(documents[:-1], pieces) + within * length, documents[-1])


def _sentinels(encoder: Encoder, extra_ids: int, spans: int) -> np.ndarray:
    known = encoder.vocabulary
    if "<extra_id_0>" in known:
        sentinels = [known[name] for index in range(spans) if (name := f"<extra_id_{index}>") in known]
    else:
        sentinels = list(range(encoder.size, encoder.size + check_count("extra_ids", extra_ids, least=0)))[::-1]
    if len(sentinels) < spans:
        raise DataError(f"A row has up to {spans} spans, but there are {len(sentinels)} sentinels. Raise extra_ids.")
    return np.array(sentinels)


class _T5(StoredText):
    is_random = True
    encoder: Encoder

    def __init__(
        self, store: Store, bounds: np.ndarray, encoder: Encoder, sentinels: np.ndarray, noise: _Noise, features: str
    ) -> None:
        self.store, self.bounds, self.encoder, self.sentinels = store, bounds, encoder, sentinels
        self.noise, self.width, self.target_width, self.features = noise, noise.width, noise.target_width, features
        self.options = {"max_target_len": noise.target_width}
        self.pad_id, self.eos_id = encoder.special("pad", "<pad>"), encoder.special("eos", "</s>")
        if features == "cerebras":
            self.start_id = encoder.special("bos", "<s>", *(() if encoder.is_file else ("<pad>",)))
        else:
            self.groups = [group(attention_mask=0, input_ids=self.pad_id), group(labels=IGNORED)]

    @property
    def traits(self) -> Traits:
        first_sentinel = int(self.sentinels[0])
        return replace(
            super().traits,
            count_loss_tokens=self.count_loss_tokens,
            meanings=lambda: {"features": self.features, **self.encoder.meanings(), "extra_ids": first_sentinel},
            model_options=lambda: {"vocab_size": max(self.encoder.size, first_sentinel + 1), "features": self.features},
        )

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def row_lengths(self) -> Lengths:
        return Lengths(self.noise.input_lengths(np.diff(self.bounds)))

    def _corrupt(self, rows: Rows) -> tuple[Ragged, Ragged]:
        """Returns the inputs and the targets, without EOS. Kept runs and dropped spans alternate, a kept one first."""
        starts, keys = self.bounds[rows.indices], rows.keys
        lengths = self.bounds[rows.indices + 1] - starts
        ids = self.store["ids"].values[ragged_places(starts, lengths)[0]]
        dropped, spans = self.noise.amounts(lengths)
        kept_runs, dropped_runs = _run_lengths(lengths - dropped, spans, keys), _run_lengths(dropped, spans, ~keys)
        is_dropped = np.repeat(np.tile([False, True], len(kept_runs)), np.stack([kept_runs, dropped_runs], 1).ravel())
        sentinels = self.sentinels[ragged_places(np.zeros_like(spans), spans)[0]]
        inputs = np.insert(ids[~is_dropped], np.cumsum(kept_runs), sentinels)
        targets = np.insert(ids[is_dropped], np.cumsum(dropped_runs) - dropped_runs, sentinels)
        return Ragged.from_lengths(inputs, lengths - dropped + spans), Ragged.from_lengths(targets, dropped + spans)

    def _begun(self, rows: Ragged) -> Ragged:
        if not (start := self.noise.start):
            return rows
        values = np.insert(rows.values, rows.offsets[:-1].repeat(len(start)), np.tile(start, len(rows)))
        return Ragged.from_lengths(values, rows.lengths + len(start))

    def _ended(self, rows: Ragged) -> Ragged:
        return Ragged.from_lengths(np.insert(rows.values, rows.offsets[1:], self.eos_id), rows.lengths + 1)

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        inputs, targets = self._corrupt(rows)
        labels = self._ended(targets)
        if self.features == "huggingface":
            inputs = self._ended(self._begun(inputs))
            batch = {"input_ids": inputs.padded(self.pad_id), "attention_mask": _mask(inputs, None, np.int64)}
            return tensors(batch) | {"labels": labels.padded_batches([len(rows)], IGNORED)[0]}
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

    def count_loss_tokens(self, batch: Batch) -> int:
        return int(batch["decoder_attention_mask"].sum()) if self.features == "cerebras" else count_labels(batch)

    def decode(self, sample: Sample) -> str:
        return " → ".join(self.encoder.decode(sample[name]) for name in ("input_ids", "labels"))

    def fingerprint(self) -> dict[str, Any]:
        facts = {"content": self.store.content, "tokenizer": self.encoder.key, "max_seq_len": self.width}
        return facts | self.store.marks | ({"start": self.noise.start} if self.noise.start else {})


def _mask(rows: Ragged, width: int | None, dtype: Any) -> np.ndarray:
    return (np.arange(width or rows.lengths.max()) < rows.lengths[:, None]).astype(dtype)
