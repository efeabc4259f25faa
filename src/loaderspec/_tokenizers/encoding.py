"""Turns texts into ids, with fastokens for the kinds of tokenizer on which it gives exactly the reference's.

Fast libraries agree with the reference, `tokenizers`, on ordinary text, and several do not on odd Unicode. So a kind is
listed here only if tests/_tokenizers/test_encoding.py, which tries every character, finds no difference.
"""

import json
import re
from contextlib import suppress
from importlib import metadata
from itertools import chain
from typing import Any

import numpy as np

from loaderspec._errors import import_extra

# Each release of either library has its own Unicode tables.
TESTED_RELEASES = {"fastokens": "0.3.5", "tokenizers": "0.23."}
_ENDING, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = _ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_BEFORE, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS_BY_CASE = f"{_BEFORE}{_UPPER}*{_LOWER}+{_ENDING}?|{_BEFORE}{_UPPER}+{_LOWER}*{_ENDING}?"
# The patterns at which byte-level tokenizers split text, other than GPT-2's, which needs none.
PATTERNS = {
    "Llama 3": _LLAMA_3,
    "Qwen": _LLAMA_3.replace(r"\p{N}{1,3}", r"\p{N}"),
    "gpt-oss": _WORDS_BY_CASE + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
}
# SmolLM2's and StarCoder's two steps, single digits and then GPT-2's pattern, as one, which is five times as quick.
_DIGITS_APART = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
# All on which the two libraries differ. The reference takes "ſ" for an "s" in `_ENDING`, and under `_DIGITS_APART` it
# knows of one space fewer and of some digits more. A text that has any of these is left to it.
_LONG_S, _OTHERWISE_CLASSED = "'ſ", re.compile("[\u180e\U00011de0-\U00011de9\U00016ff4-\U00016ff6]")


class PlainEncoder:
    """Encodes texts as the tokenizer that is `described` in JSON does, but adds no special token.

    Args:
        parses_specials: Whether text that spells a special token becomes that token.

    Attributes:
        is_fast: Whether it uses fastokens.
    """

    def __init__(self, described: str, parses_specials: bool) -> None:
        self._parses_specials = parses_specials
        exact = _for_fastokens(json.loads(described)) if _has_tested_releases() else None
        self.is_fast = exact is not None
        self._has_digits_apart = exact is not None and _split_at(_DIGITS_APART) in exact["pre_tokenizer"].get(
            "pretokenizers", ()
        )
        self._described, self._reference = described, None
        self._fast: Any = exact and import_extra("fastokens", "text").Tokenizer.from_json_str(json.dumps(exact))

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns all the texts' ids, end to end, and where each text's start and the last one's end."""
        if self._fast is None:
            return self._by_the_reference(texts)
        # It refuses a byte that the vocabulary lacks, as SmolLM2's does some control characters.
        with suppress(ValueError):
            if not any(map(self._is_doubtful, texts)):
                ids, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=not self._parses_specials)
                return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")
        if len(texts) == 1:
            return self._by_the_reference(texts)
        (first, bounds), (second, later) = self.encode(texts[: len(texts) // 2]), self.encode(texts[len(texts) // 2 :])
        return np.concatenate([first, second]), np.concatenate([bounds, later[1:] + len(first)])

    def _by_the_reference(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        if self._reference is None:
            loaded = import_extra("tokenizers", "text").Tokenizer.from_str(self._described)
            self._reference = loaded if self._parses_specials else keeping_specials_as_text(loaded)
        rows = [row.ids for row in self._reference.encode_batch_fast(texts, add_special_tokens=False)]
        offsets = np.cumsum([0, *map(len, rows)])
        return np.fromiter(chain.from_iterable(rows), np.uint32, offsets[-1]), offsets

    def _is_doubtful(self, text: str) -> bool:
        return not text.isascii() and (
            _LONG_S in text or (self._has_digits_apart and bool(_OTHERWISE_CLASSED.search(text)))
        )


def keeping_specials_as_text(backend: Any) -> Any:
    """Changes a `tokenizers.Tokenizer`, so that text which spells a special token, such as "[MASK]", stays text."""
    if type(backend.model).__name__ == "Unigram":
        # Unigram also matches special tokens as ordinary pieces. Renamed with a space, they can match no word.
        described = json.loads(backend.to_str())
        specials = {token["content"]: token for token in described["added_tokens"] if token["special"]}
        for piece in described["model"]["vocab"]:
            if piece[0] in specials:
                specials[piece[0]]["content"] = piece[0] = f"the special {piece[0]}"
        backend = type(backend).from_str(json.dumps(described))
    backend.encode_special_tokens = True
    return backend


def _has_tested_releases() -> bool:
    with suppress(metadata.PackageNotFoundError):
        return all(metadata.version(name).startswith(release) for name, release in TESTED_RELEASES.items())
    return False


def _for_fastokens(described: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the tokenizer as fastokens is to load it, or None if it is of no tested kind."""
    model, added = described["model"], described["added_tokens"]
    unusual = "dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "unk_token"
    if model["type"] != "BPE" or any(map(model.get, unusual)):
        return None
    if described["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return None
    if any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added):
        return None
    first = described["pre_tokenizer"] or {}
    *splits, last = first.get("pretokenizers") or [first]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    if last["use_regex"] and splits == [{"type": "Digits", "individual_digits": True}]:
        splits, last = [_split_at(_DIGITS_APART)], last | {"use_regex": False}
    elif splits not in ([[]] if last["use_regex"] else [[_split_at(pattern)] for pattern in PATTERNS.values()]):
        return None
    steps = {"type": "Sequence", "pretokenizers": [*splits, last]} if splits else last
    return described | {"pre_tokenizer": steps, "post_processor": None, "decoder": None}


def _split_at(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
