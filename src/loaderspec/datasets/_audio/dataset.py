"""Batches of clips, padded to the longest, with their lengths and their labels or transcripts."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from loaderspec import extend
from loaderspec.datasets._audio.decoding import as_floats, decode, seconds_of
from loaderspec.datasets._audio.sources import Source, field_of
from loaderspec.extend import DataError

NO_TRANSCRIPT = "its transcript is empty. Remove such rows; or if nothing is said in them, set keep_empty_text=True"
_NO_LOSS = -100
# Whisper's decoder is always given this token first, and so is never taught it.
_GIVEN_FIRST = "<|startoftranscript|>"
# A Hugging Face tokenizer changes its own settings at each call.
_tokenizing = threading.Lock()


class Clips(extend.View):
    """Decodes a source's clips at `rate`. With `max_seconds`, those of like length share a batch of so many."""

    # The column that predictions are written beside, even if batches do not have it.
    transcripts: str | None = None
    keeps_empty_text = False

    def __init__(
        self, source: Source, rate: int, tokenizer: Any, label_names: Any, max_seconds: float | None, labelled: bool
    ) -> None:
        super().__init__([extend.source_of(source.spec)])
        self._audio, self._text, self._segments = source.audio, source.text, source.segments
        self._rate, self._tokenizer, self._max_seconds = rate, tokenizer, max_seconds
        self.most_threads, self._labels, self.label_names = 32, None, None
        if source.labels is not None and labelled:
            self._labels, self.label_names = extend.number_classes(source.labels(), self._place, label_names)
        self._has_tokens = tokenizer is not None and source.text is not None
        self.padding = extend.padded({"audio": 0, **({"labels": _NO_LOSS} if self._has_tokens else {})})
        if max_seconds is not None and (seconds := self._lengths.max() / rate) > max_seconds:
            raise DataError(
                f"{self._place(int(self._lengths.argmax()))} lasts {seconds:.1f} s, and no batch may have over "
                f"max_seconds={max_seconds}. Raise that, or cut the clip with start_col and end_col."
            )

    # Its samples are its own, and not its source's.
    collate_fn = vars(extend.Dataset)["collate_fn"]

    def _place(self, row: int) -> str:
        return self.locate(row) or f"Row {row}"

    def _segment(self, row: int) -> tuple[float, float | None]:
        start, stop = (0, np.inf) if self._segments is None else self._segments[row].tolist()
        return start, None if stop == np.inf else stop

    def samples(self, rows: extend.Rows) -> Iterator[dict[str, Any]]:
        return ({"audio": torch.from_numpy(as_floats(wave)), **rest} for wave, rest in self._decoded(rows))

    def read(self, rows: extend.Rows) -> dict[str, Any]:
        waves, rest = zip(*self._decoded(rows))
        # Converted straight into the batch, since each pass over the samples costs as much as reading a WAV does.
        return {"audio": extend.pad_rows(waves, np.float32, 0, as_floats), **self.collate_fn(list(rest))}

    def _decoded(self, rows: extend.Rows) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """Yields each row's samples, and its other fields."""
        for row, stored in zip(rows.indices.tolist(), self.source_samples(rows)):
            if not isinstance(data := stored[self._audio], (bytes, np.ndarray)):
                raise DataError(f"its {self._audio!r} is {type(data).__name__}, and not the bytes of a sound file")
            wave = decode(data, self._rate, *self._segment(row))
            sample: dict[str, Any] = {"lengths": torch.tensor(len(wave))}
            if self._text is not None:
                if not isinstance(text := field_of(stored, self._text), str):
                    raise DataError(f"its transcript is {text!r:.40}, not text")
                if not (text or self.keeps_empty_text):
                    raise DataError(NO_TRANSCRIPT)
                sample |= {"labels": self._tokens(text)} if self._has_tokens else {"text": text}
            if self._labels is not None:
                sample["labels"] = torch.from_numpy(self._labels[row : row + 1].copy())[0]
            yield wave, sample

    def _tokens(self, text: str) -> torch.Tensor:
        with _tokenizing:
            ids = self._tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
            is_given = bool(ids) and self._tokenizer.convert_ids_to_tokens(ids[0]) == _GIVEN_FIRST
        return torch.tensor(ids[is_given:], dtype=torch.int64)

    @cached_property
    def _lengths(self) -> np.ndarray:
        """Each row's number of samples, by the files' headers."""
        if self._segments is not None and np.isfinite(self._segments).all():
            seconds = self._segments[:, 1]
        else:
            seconds = extend.computed_once(self.sources[0].dataset, ["seconds", self._audio], self._seconds)
        starts = 0 if self._segments is None else self._segments[:, 0]
        return np.maximum(1, np.round((seconds - starts) * self._rate)).astype(np.int64)

    def _seconds(self, indices: np.ndarray) -> np.ndarray:
        try:
            samples = self.source_samples(extend.Rows.keyed_by_index(indices, in_order=True))
            return np.array([seconds_of(sample[self._audio]) for sample in samples])
        except FileNotFoundError:
            # A missing file is named when its row is read.
            return np.zeros(1) if len(indices) == 1 else np.concatenate(list(map(self._seconds, indices[:, None])))

    def plan(self) -> extend.Plan:
        budget = None if self._max_seconds is None else round(self._max_seconds * self._rate)
        return replace(super().plan(), lengths=lambda: extend.Lengths(self._lengths), max_tokens=budget)

    @property
    def traits(self) -> extend.Traits:
        return extend.Traits(
            plan=self.plan,
            padding=self.padding,
            count_loss_tokens=_count_labels if self._has_tokens else None,
            count_tokens=_count_labels if self._has_tokens else None,
            tokenizer=lambda: self._tokenizer,
            learned={} if self._labels is None else {"label_names": self.label_names},
            meanings=self._meanings,
            model_options=self._model_options,
            values_of=self._values_of,
            decode=self._described,
        )

    def _meanings(self) -> dict[str, Any]:
        vocabulary = self._tokenizer and extend.digest(sorted(self._tokenizer.get_vocab().items()))
        return {"sample_rate": self._rate, "tokens of transcripts": vocabulary}

    def _model_options(self) -> dict[str, Any]:
        options = {"sample_rate": self._rate, "vocab_size": self._tokenizer and len(self._tokenizer)}
        if self._labels is not None and self._labels.dtype.kind == "i":
            options["num_classes"] = len(self.label_names or ()) or max(2, int(self._labels.max()) + 1)
        return options

    def _values_of(self, name: str) -> np.ndarray | None:
        if name in ("label", "labels") and self._labels is not None:
            return self._labels
        if name in ("lengths", "seconds"):
            return self._lengths if name == "lengths" else self._lengths / self._rate
        values_of = self.sources[0].dataset.traits.values_of
        stored = self.transcripts if name == extend.REFERENCE else name
        return None if values_of is None or stored is None else values_of(stored)

    def _described(self, sample: dict[str, Any]) -> str:
        said = [f"{int(sample['lengths']) / self._rate:.2f} s", *([sample["text"]] if "text" in sample else [])]
        if self._has_tokens:
            said.append(self._tokenizer.decode(sample["labels"][sample["labels"] != _NO_LOSS].tolist()))
        elif "labels" in sample:
            said.append(self.label_names[sample["labels"]] if self.label_names else str(sample["labels"].item()))
        return ": ".join(said)

    def stored_files(self) -> Sequence[Any]:
        return self.sources[0].dataset.stored_files()

    def fingerprint(self) -> dict[str, Any]:
        tokens = self._tokens("a").tolist() if self._has_tokens else None
        labels = extend.digest([self._labels, self._meanings(), tokens])
        return {"content": self.sources[0].dataset.fingerprint()["content"], "labels": labels}


def _count_labels(batch: dict[str, Any]) -> int:
    return int((batch["labels"] != _NO_LOSS).sum())
