"""Recognises a packed corpus's tokenizer by its vocabulary and not by its name."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from typing import Any

from loaderspec._corpus import MANIFEST, VOCABULARY, VOCABULARY_FILE
from loaderspec._errors import DataError, warn
from loaderspec._formats import open_hdf5
from loaderspec._storage import File, read_json
from loaderspec._tokenizers import load_tokenizer, tokens_in_order


class CorpusTokenizer:
    """The tokenizer of a file or a manifest. `hash` is None for bytes, and where only a name is recorded."""

    def __init__(self, file: File, attributes: Mapping[str, Any]) -> None:
        self.file, self.name, self.size = file, str(attributes["tokenizer"]), int(attributes["vocab_size"])
        self.hash: str | None = attributes.get("vocabulary_sha256")
        self.is_bytes = self.name == "bytes"
        # Whether one token both starts and ends each document.
        self.starts_with_end = bool(attributes.get("bos_id") == attributes["eos_id"])

    @cached_property
    def _named(self) -> Any:
        """The tokenizer that the recorded name loads now, which may not be the one that packed the file, or None."""
        with suppress(DataError, ImportError):
            return None if self.is_bytes else load_tokenizer(self.name)
        return None

    @cached_property
    def vocabulary(self) -> tuple[str | None, ...] | None:
        """Each id's token, or None if the file does not record them and the named tokenizer does not fit."""
        if self.hash is not None and self.file.name == MANIFEST:
            return tuple(read_json(self.file.sibling(VOCABULARY_FILE)))
        if self.hash is not None:
            with open_hdf5(self.file) as opened:
                return tuple(json.loads(opened[VOCABULARY][:].tobytes()))
        is_likely = self._named is not None and len(self._named) == self.size
        return tokens_in_order(self._named.get_vocab()) if is_likely else None

    @cached_property
    def source(self) -> Any:
        """The tokenizer that packed the file, or None if its name no longer loads one with that vocabulary."""
        is_same = self._named is not None and tokens_in_order(self._named.get_vocab()) == self.vocabulary
        return self._named if is_same else None

    def meanings(self) -> dict[str, Any]:
        if self.is_bytes:
            return {"kind of token": "bytes"}
        known = {"tokenizer": self.name} if self.vocabulary is None else {"vocabulary": self.vocabulary}
        return {"kind of token": "pieces", **known}

    def decode(self, ids: Any) -> str | None:
        if self.is_bytes:
            return bytes(ids.tolist()).decode(errors="replace")
        return None if self.source is None else self.source.decode(ids.tolist())


def common_tokenizer(of_files: Sequence[CorpusTokenizer]) -> CorpusTokenizer:
    """Returns the tokenizer that packed all of a corpus's files, and refuses files that had different ones."""
    distinct = {item.hash or item.name: item for item in of_files}.values()
    # The others are compared with one that records its vocabulary, if there is any.
    first, *others = sorted(distinct, key=lambda item: item.hash is None)
    for other in others:
        if first.is_bytes or other.is_bytes:
            difference = "only one of them is of bytes"
        elif first.vocabulary is None or other.vocabulary is None:
            warn(
                f"{first.file} was packed with {first.name} and {other.file} with {other.name}. Whether those are one "
                "tokenizer cannot be told, since one is no longer there. Pack again to record its vocabulary."
            )
            continue
        else:
            pairs = enumerate(zip_longest(first.vocabulary, other.vocabulary))
            difference = next((f"id {at} is {one!r} and {two!r}" for at, (one, two) in pairs if one != two), "")
        if difference:
            raise DataError(
                f"{first.file} and {other.file} were packed with different tokenizers, {first.name} and {other.name}: "
                f"{difference}. Pack both with one, or read them with separate specs."
            )
    return first
