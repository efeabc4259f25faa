"""Lets a word be found in a vocabulary file whichever Unicode form the two are written in."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal
from unicodedata import is_normalized, normalize

from loaderspec.datasets._store import mark
from loaderspec.datasets._text.tokenizers import Encoder

_Form = Literal["NFC", "NFD"]
_FORMS: tuple[_Form, _Form] = ("NFC", "NFD")


class Respeller:
    """Rewrites text in the form that a vocabulary file uses: "é" may be one character, or an "e" and an accent.

    `is_split` says that the text is already split into pieces, and so is looked up as it stands.
    """

    def __init__(self, encoder: Encoder, is_split: bool = False) -> None:
        self.vocabulary = encoder.vocabulary
        # A tokenizer has its own rule, and lower-casing WordPiece takes the accents off either form.
        self.is_needed = encoder.is_file and (is_split or not encoder.do_lower)

    def __call__(self, texts: Sequence[str], facts: dict[str, Any]) -> Sequence[str]:
        """Returns the texts in the vocabulary's form, and records in a store's `facts` if that changed any."""
        if not self.is_needed or all(map(str.isascii, texts)):
            return texts
        respelt = [normalize(self._form, text) for text in texts]
        if self._exceptions:
            respelt = [self._pattern.sub(lambda word: self._exceptions[word[0]], text) for text in respelt]
        if respelt != list(texts):
            mark(facts, "unicode", "either form")
        return respelt

    @cached_property
    def _form(self) -> _Form:
        """The form that most of the vocabulary has."""
        return max(_FORMS, key=lambda form: sum(is_normalized(form, token) for token in self.vocabulary))

    @cached_property
    def _exceptions(self) -> dict[str, str]:
        """The vocabulary's spelling of each word that it has only in another form."""
        spellings = {normalize(self._form, token): token for token in self.vocabulary}
        return {word: token for word, token in spellings.items() if word not in self.vocabulary}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        words = "|".join(map(re.escape, sorted(self._exceptions, key=len, reverse=True)))
        return re.compile(rf"(?<!\w)(?:{words})(?!\w)")
