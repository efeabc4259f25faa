"""Writes text as a token corpus in HDF5."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import h5py
import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec._storage import File, Folder, cached, in_parallel
from loaderspec.datasets._text.corpus_tokenizer import record_vocabulary
from loaderspec.datasets._text.documents import Text
from loaderspec.datasets._text.tokenizers import (
    Encoder,
    batched,
    load_tokenizer,
    refuse_unknown_tokens,
    special_spellings,
)
from loaderspec.specs._runtime import usable_cores

CORPUS_VERSION = 1
_BATCH_CHARACTERS = 1 << 20
_COPIED_TOKENS = 1 << 22
# A text that spells special tokens fewer times than this probably just mentions them.
_FEW_SPELLINGS = 10


class CorpusSize(NamedTuple):
    documents: int
    tokens: int
    vocab_size: int


class Marking(NamedTuple):
    """The options of `pack` for special tokens. For any that is None, the tokenizer or the text decides."""

    eos_id: int | None = None
    bos: bool | None = None
    parses_specials: bool | None = None


class _Bytes:
    name, vocab_size, unknown_id, start_ids = "bytes", 256, None, ()

    def __init__(self, marking: Marking) -> None:
        # NUL does not occur in text, so it can end documents while the ids still fit in one byte.
        self.eos_id = marking.eos_id or 0
        if not 0 <= self.eos_id < 256:
            raise DataError(f"--eos-id {self.eos_id} is not a byte. Give one from 0 to 255.")
        if marking.bos or marking.parses_specials:
            raise DataError("Bytes have no special tokens. Give a --tokenizer, or drop --bos and --parse-specials.")

    def encode(self, texts: list[str]) -> list[Any]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class _Pretrained:
    def __init__(self, name: str, marking: Marking) -> None:
        self.name, self.tokenizer = name, load_tokenizer(name)
        self.vocabulary, self._parses_specials = self.tokenizer.get_vocab(), marking.parses_specials
        # Some vocabularies leave ids out.
        self.vocab_size = max(len(self.tokenizer), max(self.vocabulary.values()) + 1)
        ends = [marking.eos_id, self.tokenizer.eos_token_id, self.tokenizer.sep_token_id]
        self.eos_id = next((end for end in ends if end is not None), -1)
        if not 0 <= self.eos_id < self.vocab_size:
            raise DataError(f"Documents need an end token of {name}. Give --eos-id, below {self.vocab_size}.")
        # GPT-2 gives both roles to one token.
        self.unknown_id = None if self.tokenizer.unk_token_id == self.eos_id else self.tokenizer.unk_token_id
        self.start_ids = () if marking.bos is False else self._start_ids(is_asked_for=bool(marking.bos))
        self.spellings = special_spellings(self.tokenizer)
        self._backend = None
        if self.tokenizer.is_fast:
            encoder = Encoder(self.tokenizer)
            self._backend = encoder.backend() if marking.parses_specials else encoder.backend_without_specials()

    def _start_ids(self, is_asked_for: bool) -> tuple[int, ...]:
        """Returns the ids that the tokenizer itself puts before a text, or else its start token if asked for."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        own = tuple(encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)])
        if own or not is_asked_for:
            return own
        if self.tokenizer.bos_token_id is None:
            raise DataError(f"{self.name} has no start token. Leave out --bos.")
        return (self.tokenizer.bos_token_id,)

    def encode(self, texts: list[str]) -> list[Any]:
        if self._backend is not None:
            return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        options = {"add_special_tokens": False, "split_special_tokens": not self._parses_specials, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"]


def _encoded(encoder: _Bytes | _Pretrained, dtype: np.dtype, batch: list[Text]) -> tuple[np.ndarray, int, int]:
    """Returns a batch's ids, how many documents end in it, and how often its text spells a special token."""
    start, parts = list(encoder.start_ids), []
    for text, ids in zip(batch, encoder.encode([text.text for text in batch])):
        parts += [start * text.starts_document, ids, [encoder.eos_id] * text.ends_document]
    spelled = 0 if isinstance(encoder, _Bytes) else sum(len(encoder.spellings.findall(text.text)) for text in batch)
    documents = sum(text.ends_document for text in batch)
    return np.concatenate([np.asarray(part, dtype) for part in parts]), documents, spelled


def write_corpus(texts: Iterable[Text], output: File, tokenizer: str, marking: Marking) -> CorpusSize:
    """Writes `texts` as one contiguous array `data`, with an end token after each document."""
    encoder = _Bytes(marking) if tokenizer == "bytes" else _Pretrained(tokenizer, marking)
    dtype = np.min_scalar_type(encoder.vocab_size - 1)
    batches = batched((text for text in texts if text.text), lambda text: len(text.text), _BATCH_CHARACTERS)
    documents = tokens = spelled = 0
    # A contiguous array needs its length first, so the ids wait in a nameless file.
    with output.written_atomically() as temporary, output.parent.scratch_file() as spool:
        # Tokenizers share out a batch's texts among the cores, but a long document is a batch by itself.
        for ids, ended, found in in_parallel(partial(_encoded, encoder, dtype), batches, usable_cores() + 1):
            spool.write(ids.data)
            tokens, documents, spelled = tokens + len(ids), documents + ended, spelled + found
            if marking.parses_specials is None and spelled >= max(_FEW_SPELLINGS, documents):
                raise DataError(
                    f"The text spells a special token {spelled} times in its first {max(1, documents)} documents. If "
                    "those are meant as the tokens themselves, pass --parse-specials; if as text, --no-parse-specials."
                )
        if spelled and marking.parses_specials is None:
            warn(
                f"The text spells a special token {spelled} times, and those stay text. If they are meant as the "
                "tokens themselves, pass --parse-specials."
            )
        if not tokens:
            raise DataError("The input holds no text, so there is nothing to pack. Check the files.")
        spool.seek(0)
        with h5py.File(temporary.local_path(), "w") as file:
            data = file.create_dataset("data", (tokens,), dtype, track_times=False)
            for start in range(0, tokens, _COPIED_TOKENS):
                data[start : start + _COPIED_TOKENS] = np.frombuffer(spool.read(_COPIED_TOKENS * dtype.itemsize), dtype)
            remedy = "Use a --tokenizer for this text's language"
            refuse_unknown_tokens(str(output), data, encoder.unknown_id, remedy)
            file.attrs.update(
                loaderspec_corpus_version=CORPUS_VERSION,
                tokenizer=encoder.name,
                vocab_size=encoder.vocab_size,
                eos_id=encoder.eos_id,
            )
            if encoder.start_ids:
                file.attrs["bos_id"] = encoder.start_ids[0]
            if isinstance(encoder, _Pretrained):
                record_vocabulary(file, encoder.vocabulary)
    return CorpusSize(documents, tokens, encoder.vocab_size)


def pydoc_corpus() -> File:
    """Returns a corpus of the language reference that ships with Python, and packs it on first use."""
    from pydoc_data.topics import topics

    # Some topics repeat others' paragraphs, which would leak training text into a held-out split.
    seen: set[str] = set()
    texts = []
    for name in sorted(topics):
        fresh = [part for part in topics[name].split("\n\n") if part not in seen]
        seen.update(fresh)
        texts.append("\n\n".join(fresh))

    def build(folder: Folder) -> None:
        write_corpus(map(Text, texts), folder.file("pydoc.h5"), "bytes", Marking())

    return cached("pydoc", [CORPUS_VERSION, texts], build).file("pydoc.h5").pinned()
