"""A corpus's tokenizer as plain values, which any worker can load, and the ids that it gives documents."""

import hashlib
import json
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loaderspec._corpus.documents import Documents
from loaderspec._errors import DataError
from loaderspec._tokenizers import PlainEncoder, load_tokenizer, special_tokens, spellings_of, tokens_in_order

# It stands before each later stretch of a long document, so that the tokenizer does not mark that as a text's start.
_CONTEXT = "a"


class Marking(NamedTuple):
    """The options of `pack` for special tokens. For any that is None, the tokenizer or the text decides."""

    eos_id: int | None = None
    bos: bool | None = None
    parses_specials: bool | None = None


class Encoded(NamedTuple):
    """Some documents' ids, where each document starts in them, and how often the text spelled a special token."""

    ids: np.ndarray
    starts: np.ndarray
    spelled: int


@dataclass
class Tokenizer:
    """All that `pack` needs of a tokenizer.

    Attributes:
        start_ids: What stands before each document.
        vocabulary: Each id's token, as a JSON list. Bytes have none.
        described: The JSON of a fast tokenizer. Any other is loaded by its name.
    """

    name: str
    vocab_size: int
    eos_id: int
    start_ids: tuple[int, ...] = ()
    unknown_id: int | None = None
    specials: tuple[str, ...] = ()
    parses_specials: bool = False
    vocabulary: bytes = b""
    described: str = ""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_ids_of"}

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.vocab_size - 1)

    @property
    def key(self) -> list[object]:
        """All that decides the ids."""
        whole = hashlib.sha256(self.vocabulary + self.described.encode()).hexdigest()
        return [whole, self.eos_id, self.start_ids, self.parses_specials]

    @property
    def attributes(self) -> dict[str, Any]:
        """What a corpus records of it, beside the vocabulary itself."""
        found: dict[str, Any] = {"tokenizer": self.name, "vocab_size": self.vocab_size, "eos_id": self.eos_id}
        found |= {"bos_id": self.start_ids[0]} if self.start_ids else {}
        return found | ({"vocabulary_sha256": hashlib.sha256(self.vocabulary).hexdigest()} if self.vocabulary else {})

    @cached_property
    def _ids_of(self) -> Callable[[list[str]], tuple[np.ndarray, np.ndarray]]:
        if self.described:
            return PlainEncoder(self.described, self.parses_specials).encode
        slow = load_tokenizer(self.name) if self.vocabulary else None
        options = {"add_special_tokens": False, "split_special_tokens": not self.parses_specials, "verbose": False}

        def ids_of(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
            rows = [text.encode() for text in texts] if slow is None else slow(texts, **options)["input_ids"]
            ids = np.frombuffer(b"".join(rows), np.uint8) if slow is None else np.concatenate(rows)
            return ids, np.cumsum([0, *map(len, rows)])

        return ids_of

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        return spellings_of(self.specials)

    def encode(self, documents: Documents) -> Encoded:
        ids, bounds = self._ids_of(documents.texts) if documents.starts else self._continuing(*documents.texts)
        before = self.start_ids if documents.starts else ()
        after = (self.eos_id,) if documents.ends else ()
        places = np.stack([bounds[:-1]] * len(before) + [bounds[1:]] * len(after) or [bounds[:0]], axis=1).ravel()
        marks = np.tile(np.array([*before, *after], self.dtype), len(documents.texts))
        starts = bounds[:-1] + np.arange(len(documents.texts)) * (len(before) + len(after))
        spelled = len(self._spellings.findall("\0".join(documents.texts))) if self.specials else 0
        return Encoded(np.insert(ids.astype(self.dtype), places, marks), starts, spelled)

    def _continuing(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        both, [_, length, _] = self._ids_of([_CONTEXT, _CONTEXT + text])
        if not np.array_equal(both[:length], both[length : 2 * length]):
            return self._ids_of([text])
        return both[2 * length :], np.array([0, len(both) - 2 * length])


def describe_tokenizer(name: str, marking: Marking) -> Tokenizer:
    if name == "bytes":
        return _of_bytes(marking)
    if "transformers" in sys.modules or "torch" in sys.modules:
        return _pretrained(name, marking)
    # transformers imports torch if it can find it, which takes longer than packing a hundred megabytes.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _hide_torch) as apart:
        return apart.submit(_pretrained, name, marking).result()


def _hide_torch() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def _of_bytes(marking: Marking) -> Tokenizer:
    # NUL does not occur in text, so it can end documents while the ids still fit in one byte.
    eos_id = marking.eos_id or 0
    if not 0 <= eos_id < 256:
        raise DataError(f"--eos-id {eos_id} is not a byte. Give one from 0 to 255.")
    if marking.bos or marking.parses_specials:
        raise DataError("Bytes have no special tokens. Give a --tokenizer, or drop --bos and --parse-specials.")
    return Tokenizer("bytes", 256, eos_id)


def _pretrained(name: str, marking: Marking) -> Tokenizer:
    loaded = load_tokenizer(name)
    vocabulary = tokens_in_order(loaded.get_vocab())
    # Some vocabularies leave ids out.
    vocab_size = max(len(loaded), len(vocabulary))
    eos_id = next((end for end in (marking.eos_id, loaded.eos_token_id, loaded.sep_token_id) if end is not None), -1)
    if not 0 <= eos_id < vocab_size:
        raise DataError(f"Documents need an end token of {name}. Give --eos-id, below {vocab_size}.")
    start_ids = () if marking.bos is False else _start_ids(name, loaded, is_asked_for=bool(marking.bos))
    if loaded.is_fast:
        loaded.backend_tokenizer.no_padding()
        loaded.backend_tokenizer.no_truncation()
    return Tokenizer(
        name,
        vocab_size,
        eos_id,
        start_ids,
        # GPT-2 gives both roles to one token.
        unknown_id=None if loaded.unk_token_id == eos_id else loaded.unk_token_id,
        specials=special_tokens(loaded),
        parses_specials=bool(marking.parses_specials),
        vocabulary=json.dumps(vocabulary).encode(),
        described=loaded.backend_tokenizer.to_str() if loaded.is_fast else "",
    )


def _start_ids(name: str, loaded: Any, is_asked_for: bool) -> tuple[int, ...]:
    """Returns the ids that the tokenizer itself puts before a text, or else its start token if asked for."""
    encoded = loaded("a", return_special_tokens_mask=True)
    own = tuple(encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)])
    if own or not is_asked_for:
        return own
    if loaded.bos_token_id is None:
        raise DataError(f"{name} has no start token. Leave out --bos.")
    return (loaded.bos_token_id,)
