"""Encodes text with a Hugging Face tokenizer or a WordPiece vocabulary, and refuses one that does not suit it."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

import numpy as np

from loaderspec._errors import DataError, import_extra
from loaderspec._storage import File, Location, find_files, read_lines
from loaderspec._tokenizers import (
    STRETCH_CHARACTERS,
    TOO_MANY_UNKNOWN,
    describe_unknown,
    keeping_specials_as_text,
    load_tokenizer,
    tokens_in_order,
)
from loaderspec.specs._batch import Ragged
from loaderspec.specs._contract import digest

_SPACE = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
_SAMPLED_RUNS, _RUN_LENGTH = 64, 1024
_FEWEST_JUDGED = 100


def stretches_of(text: str) -> Iterator[str]:
    """Cuts a long text into stretches, only before a space between two words, so that its tokens stay the same."""
    start = 0
    while len(text) - start > STRETCH_CHARACTERS and (space := _SPACE.search(text, start + STRETCH_CHARACTERS // 2)):
        yield text[start : space.start()]
        start = space.start()
    yield text[start:]


def vocabulary_meanings(ids: Mapping[str, int]) -> dict[str, Any]:
    return {"kind of token": "pieces", "vocabulary": tokens_in_order(ids)}


def sample_of(ids: np.ndarray) -> np.ndarray:
    """Returns a sample of ids in evenly spaced runs, so that few pages of a mapped file are read."""
    starts = range(0, len(ids), max(_RUN_LENGTH, len(ids) // _SAMPLED_RUNS))
    return np.concatenate([ids[:0], *(ids[start : start + _RUN_LENGTH] for start in starts)])


def unknown_share(sample: np.ndarray, unknown_id: int | None) -> float:
    """Returns the share of these ids that are <unk>, or 0 if they are too few to judge."""
    return float(np.mean(sample == unknown_id)) if len(sample) >= _FEWEST_JUDGED else 0.0


def refuse_unknown_tokens(place: str, ids: np.ndarray, unknown_id: int | None, remedy: str) -> None:
    """Refuses a tokenizer's ids if so many are <unk> that it cannot have been made for this text."""
    if (share := unknown_share(sample_of(ids), unknown_id)) > TOO_MANY_UNKNOWN:
        raise DataError(f"{describe_unknown(place, share)} {remedy}.")


class Encoder:
    """A fast tokenizer, or a WordPiece vocabulary file, with what the datasets need to know of it."""

    def __init__(self, tokenizer: Any, do_lower: bool | None = None) -> None:
        self.source = None
        self.is_file = isinstance(tokenizer, (str, os.PathLike)) and File(tokenizer).suffix in (".txt", ".vocab")
        if tokenizer is None:
            raise DataError("This text needs a tokenizer. Give a Hugging Face name or a vocabulary file.")
        self.name = str(tokenizer) if isinstance(tokenizer, (str, os.PathLike)) else type(tokenizer).__name__
        if self.is_file:
            tokens = [line.strip() for line in read_lines(find_files(tokenizer, (".txt", ".vocab"))[0])]
            while tokens and not tokens[-1]:
                tokens.pop()
            self.vocabulary, self.size = {token: index for index, token in enumerate(tokens)}, len(tokens)
            is_uncased = all(token == token.lower() or token.startswith(("[", "<")) for token in self.vocabulary)
            self.do_lower = is_uncased if do_lower is None else do_lower
            if self.do_lower:
                self.vocabulary |= {token.lower(): index for token, index in self.vocabulary.items()}
        else:
            if do_lower is not None:
                raise DataError("do_lower is for a vocabulary file: a tokenizer has its own rule. Leave it out.")
            self.source = load_tokenizer(tokenizer)
            if not getattr(self.source, "is_fast", False):
                raise DataError(f"{self.name} is not a fast tokenizer. Load it with AutoTokenizer.")
            self.vocabulary, self.size = self.source.get_vocab(), len(self.source)
            self.do_lower = bool(getattr(self.source, "do_lower_case", False))

    def own_id(self, role: str) -> int | None:
        return getattr(self.source, f"{role}_token_id", None)

    def special(self, role: str, *spellings: str) -> int:
        """Returns the id of the tokenizer's own token for that role, or else that of the first known spelling."""
        options = [self.vocabulary.get(text) for spelling in spellings for text in (spelling, spelling.lower())]
        found = next((index for index in [self.own_id(role), *options] if index is not None), None)
        if found is None:
            raise DataError(f"{self.name} has no {role} token ({spellings[0]}). Add one, or use another vocabulary.")
        return found

    def backend(self, max_length: int | None = None) -> Any:
        """Returns a new `tokenizers.Tokenizer` that pads nothing, so that the user's own is never changed."""
        tokenizers = import_extra("tokenizers", "text")
        if self.source is None:
            names = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep")}
            vocabulary = self.vocabulary | {name: self.special(role, name) for role, name in names.items()}
            backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, max_input_chars_per_word=200))
            backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=self.do_lower)
            backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
            ends = [(name, vocabulary[name]) for name in ("[SEP]", "[CLS]")]
            backend.post_processor = tokenizers.processors.BertProcessing(*ends)
        else:
            backend = copy.deepcopy(self.source.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation() if max_length is None else backend.enable_truncation(max_length)
        return backend

    def backend_without_specials(self) -> Any:
        """Returns a backend for which text that spells a special token, such as "[MASK]", stays text."""
        return keeping_specials_as_text(self.backend())

    def plain_ids(self, blocks: Iterable[list[str]]) -> Iterator[Ragged]:
        """Yields the ids of blocks of texts, without special tokens."""
        backend = self.backend_without_specials()

        def encoded(texts: list[str]) -> Ragged:
            return Ragged.of([row.ids for row in backend.encode_batch_fast(texts, add_special_tokens=False)])

        def encoded_in_stretches(text: str) -> Ragged:
            ids = np.concatenate([encoded([stretch]).values for stretch in stretches_of(text)])
            return Ragged(ids, np.array([0, len(ids)]))

        # Some tokenizers mark the start of whatever they are given, or take it as one word.
        may_cut = np.array_equal(encoded(["one two"]).values, encoded(["one", " two"]).values)
        for texts in blocks:
            for is_long, run in groupby(texts, lambda text: may_cut and len(text) > STRETCH_CHARACTERS):
                alike = list(run)
                yield from map(encoded_in_stretches, alike) if is_long else [encoded(alike)]

    @classmethod
    def from_either(cls, tokenizer: Any, vocab_file: Location | None, do_lower: bool | None = None) -> "Encoder":
        if tokenizer is not None and vocab_file is not None:
            raise DataError("Give either tokenizer or vocab_file, not both.")
        return cls(tokenizer if vocab_file is None else vocab_file, do_lower)

    @cached_property
    def key(self) -> str:
        if self.source is None:
            return digest([str(self.vocabulary), self.do_lower])
        return digest(self.backend().to_str())

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return {index: token for index, token in enumerate(tokens_in_order(self.vocabulary)) if token is not None}

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer puts before any text, such as a start token. A vocabulary file has none."""
        if self.is_file:
            return []
        encoding = self.backend().encode("a")
        return encoding.ids[: len(list(takewhile(bool, encoding.special_tokens_mask)))]

    def check_suits(self, place: str, ids: np.ndarray) -> None:
        """Refuses this tokenizer if it could not spell the text that it made these ids of."""
        unknown_id = None
        with suppress(DataError):
            unknown_id = self.special("unk", "[UNK]", "<unk>")
        # GPT-2's unknown token is also its end token, and no text is unknown to it.
        if unknown_id != self.own_id("eos"):
            remedy = f"Use a tokenizer for this text's language, in place of {self.name}"
            refuse_unknown_tokens(place, ids, unknown_id, remedy)

    def meanings(self) -> dict[str, Any]:
        return vocabulary_meanings(self.vocabulary)

    def decode(self, ids: Any) -> str:
        if self.source is not None:
            return self.source.decode(ids.tolist())
        return " ".join(self._tokens.get(index, f"<{index}>") for index in ids.tolist())
