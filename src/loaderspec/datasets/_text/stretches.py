"""Cutting long text where tokenizers split it anyway. They need a hundred bytes of memory for each that they take."""

import re
from collections.abc import Iterator

STRETCH_CHARACTERS = 1 << 19
_SPACE = re.compile(r"(?<=[^\W_]) (?=[^\W_])")


def stretches_of(text: str) -> Iterator[str]:
    """It is cut only before a space between two words, so that its tokens stay the same."""
    start = 0
    while len(text) - start > STRETCH_CHARACTERS and (space := _SPACE.search(text, start + STRETCH_CHARACTERS // 2)):
        yield text[start : space.start()]
        start = space.start()
    yield text[start:]
