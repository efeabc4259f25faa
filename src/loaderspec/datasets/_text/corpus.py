"""Writing text as a token corpus in HDF5."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import h5py
import numpy as np
from tqdm import tqdm

from loaderspec._errors import DataError, suggest
from loaderspec._formats import JSON_SUFFIXES, PARQUET_SUFFIXES
from loaderspec._storage import File, Folder, cached, parse_json, read_lines, read_pieces, with_compression
from loaderspec.datasets._text.tokenizers import load_tokenizer
from loaderspec.datasets._text.unknown import sample_of, warn_of_unknown_tokens

CORPUS_VERSION = 1
TEXT_SUFFIXES = with_compression(".txt", ".md", *JSON_SUFFIXES)
_BATCH_CHARACTERS = 1 << 20
_COPIED_TOKENS = 1 << 22


class Text(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    ends_document: bool = True


class CorpusSize(NamedTuple):
    documents: int
    tokens: int
    vocab_size: int


class _Bytes:
    # NUL does not occur in text, so it can end documents while the ids still fit in one byte.
    name, vocab_size, eos_id, unknown_id = "bytes", 256, 0, None

    def encode(self, texts: list[str]) -> list[Any]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class _Pretrained:
    def __init__(self, name: str, eos_id: int | None) -> None:
        self.name, self.tokenizer = name, load_tokenizer(name)
        self.vocab_size = len(self.tokenizer)
        ends = [eos_id, self.tokenizer.eos_token_id, self.tokenizer.sep_token_id]
        self.eos_id = next((end for end in ends if end is not None), -1)
        if not 0 <= self.eos_id < self.vocab_size:
            raise DataError(f"Documents need an end token of {name}. Give --eos-id, below {self.vocab_size}.")
        # GPT-2 gives both roles to one token.
        self.unknown_id = None if self.tokenizer.unk_token_id == self.eos_id else self.tokenizer.unk_token_id

    def encode(self, texts: list[str]) -> list[Any]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def read_documents(files: Sequence[File], text_key: str, encoding: str) -> Iterator[Text]:
    """A text file is one document; so is each line of JSON Lines."""
    total = sum(file.size for file in files)
    with tqdm(total=total, unit="B", unit_scale=True, desc="Packing") as bar:
        for file in files:
            if file.suffix in PARQUET_SUFFIXES:
                raise DataError(f"{file} is Parquet, which pack does not read. Save its text as JSON Lines.")
            if file.suffix in JSON_SUFFIXES:
                yield from _json_documents(file, read_lines(file, encoding, bar.update), text_key)
            else:
                yield from _stretches(read_pieces(file, encoding, bar.update))


def _json_documents(file: File, lines: Iterable[str], key: str) -> Iterator[Text]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        record = parse_json(line, place)
        if not isinstance(record, dict):
            raise DataError(f'{place}: expected an object such as {{"{key}": "..."}}. Write one a line.')
        if key not in record:
            raise DataError(f"{place}: there is no key {key!r}. {suggest(key, record)} Set it with --text-key.")
        if not isinstance(record[key], str):
            raise DataError(f"{place}: {key!r} is {record[key]!r:.40}, not text. Correct or remove the line.")
        try:
            record[key].encode()
        except UnicodeError:
            raise DataError(f"{place}: {key!r} holds half of a surrogate pair. Correct or remove the line.") from None
        yield Text(record[key])


def _stretches(pieces: Iterable[str]) -> Iterator[Text]:
    """Cut a long document before a space between two letters, where tokenizers split anyway."""
    held = ""
    for piece in pieces:
        if len(held) >= _BATCH_CHARACTERS // 2:
            spaces = (at for at in range(len(held) - 2, 0, -1) if held[at] == " ")
            cut = next((at for at in spaces if held[at - 1].isalpha() and held[at + 1].isalpha()), len(held))
            yield Text(held[:cut], ends_document=False)
            held = held[cut:]
        held += piece
    yield Text(held)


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


def write_corpus(
    texts: Iterable[Text], output: File, tokenizer: str = "bytes", eos_id: int | None = None
) -> CorpusSize:
    """Write `texts` as one contiguous array `data`, with an end token after each document."""
    encoder = _Bytes() if tokenizer == "bytes" else _Pretrained(tokenizer, eos_id)
    if tokenizer == "bytes" and eos_id is not None:
        if not 0 <= eos_id < 256:
            raise DataError(f"--eos-id {eos_id} is not a byte. Give one from 0 to 255.")
        encoder.eos_id = eos_id
    dtype = np.min_scalar_type(encoder.vocab_size - 1)
    documents = tokens = 0
    # A contiguous array needs its length first, so the ids wait in a nameless file.
    with output.written_atomically() as temporary, output.parent.scratch_file() as spool:
        for batch in _batched(texts):
            ends = ([encoder.eos_id] * text.ends_document for text in batch)
            parts = chain.from_iterable(zip(encoder.encode([text.text for text in batch]), ends))
            tokens += spool.write(np.concatenate([np.asarray(part, dtype) for part in parts]).data) // dtype.itemsize
            documents += sum(text.ends_document for text in batch)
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
