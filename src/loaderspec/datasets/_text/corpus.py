"""Writing text as a token corpus in HDF5."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import h5py
import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec._storage import File, Folder, cached, in_parallel
from loaderspec.datasets._text.documents import Text
from loaderspec.datasets._text.tokenizers import Encoder, load_tokenizer, special_spellings
from loaderspec.datasets._text.unknown import sample_of, warn_of_unknown_tokens
from loaderspec.specs._runtime import usable_cores

CORPUS_VERSION = 1
_BATCH_CHARACTERS = 1 << 20
_COPIED_TOKENS = 1 << 22


class CorpusSize(NamedTuple):
    documents: int
    tokens: int
    vocab_size: int


class Marking(NamedTuple):
    """How special tokens come into a corpus. With `bos` None there is no start token, and perhaps a warning."""

    eos_id: int | None = None
    bos: bool | None = None
    parses_specials: bool = False


class _Bytes:
    name, vocab_size, unknown_id, bos_id = "bytes", 256, None, None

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
        self.vocab_size, self._parses_specials = len(self.tokenizer), marking.parses_specials
        ends = [marking.eos_id, self.tokenizer.eos_token_id, self.tokenizer.sep_token_id]
        self.eos_id = next((end for end in ends if end is not None), -1)
        if not 0 <= self.eos_id < self.vocab_size:
            raise DataError(f"Documents need an end token of {name}. Give --eos-id, below {self.vocab_size}.")
        # GPT-2 gives both roles to one token.
        self.unknown_id = None if self.tokenizer.unk_token_id == self.eos_id else self.tokenizer.unk_token_id
        self.bos_id = self._start_token(marking.bos)
        self.spellings = special_spellings(self.tokenizer)
        self._backend = None
        if self.tokenizer.is_fast:
            encoder = Encoder(self.tokenizer)
            self._backend = encoder.backend() if marking.parses_specials else encoder.backend_without_specials()

    def _start_token(self, is_wanted: bool | None) -> int | None:
        start = self.tokenizer.bos_token_id
        if is_wanted and start is None:
            raise DataError(f"{self.name} has no start token. Leave out --bos.")
        if is_wanted is None and self.tokenizer("a")["input_ids"][:1] == [start]:
            warn(
                f"{self.name} starts every text with {self.tokenizer.bos_token}, which its models expect, and these "
                "documents go without. Pass --bos to add it, or --no-bos to confirm."
            )
        return start if is_wanted else None

    def encode(self, texts: list[str]) -> list[Any]:
        if self._backend is not None:
            return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        options = {"add_special_tokens": False, "split_special_tokens": not self._parses_specials, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"]


def _batched(texts: Iterable[Text]) -> Iterator[list[Text]]:
    batch, size = [], 0
    for text in texts:
        if text.text:
            batch.append(text)
            size += len(text.text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(encoder: _Bytes | _Pretrained, dtype: np.dtype, batch: list[Text]) -> tuple[np.ndarray, int, int]:
    """The ids, the documents that end among them, and the spellings of special tokens that stayed text."""
    start, parts = [] if encoder.bos_id is None else [encoder.bos_id], []
    for text, ids in zip(batch, encoder.encode([text.text for text in batch])):
        parts += [start * text.starts_document, ids, [encoder.eos_id] * text.ends_document]
    spelled = 0 if isinstance(encoder, _Bytes) else sum(len(encoder.spellings.findall(text.text)) for text in batch)
    documents = sum(text.ends_document for text in batch)
    return np.concatenate([np.asarray(part, dtype) for part in parts]), documents, spelled


def write_corpus(
    texts: Iterable[Text], output: File, tokenizer: str = "bytes", marking: Marking | None = None
) -> CorpusSize:
    """Write `texts` as one contiguous array `data`, with an end token after each document."""
    marking = marking or Marking()
    encoder = _Bytes(marking) if tokenizer == "bytes" else _Pretrained(tokenizer, marking)
    dtype = np.min_scalar_type(encoder.vocab_size - 1)
    documents = tokens = spelled = 0
    # A contiguous array needs its length first, so the ids wait in a nameless file.
    with output.written_atomically() as temporary, output.parent.scratch_file() as spool:
        # Tokenizers share out a batch's texts among the cores, but a long document is a batch by itself.
        for ids, ended, found in in_parallel(partial(_encoded, encoder, dtype), _batched(texts), usable_cores() + 1):
            spool.write(ids.data)
            tokens, documents, spelled = tokens + len(ids), documents + ended, spelled + found
        if spelled and not marking.parses_specials:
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
            warn_of_unknown_tokens(str(output), sample_of(data), encoder.unknown_id, remedy)
            file.attrs.update(
                loaderspec_corpus_version=CORPUS_VERSION,
                tokenizer=encoder.name,
                vocab_size=encoder.vocab_size,
                eos_id=encoder.eos_id,
            )
            if encoder.bos_id is not None:
                file.attrs["bos_id"] = encoder.bos_id
    return CorpusSize(documents, tokens, encoder.vocab_size)


def pydoc_corpus() -> File:
    """The language reference that ships with Python, packed on first use."""
    from pydoc_data.topics import topics

    # Some topics repeat others' paragraphs, which would leak training text into a held-out split.
    seen: set[str] = set()
    texts = []
    for name in sorted(topics):
        fresh = [part for part in topics[name].split("\n\n") if part not in seen]
        seen.update(fresh)
        texts.append("\n\n".join(fresh))

    def build(folder: Folder) -> None:
        write_corpus(map(Text, texts), folder.file("pydoc.h5"))

    return cached("pydoc", [CORPUS_VERSION, texts], build).file("pydoc.h5").pinned()
