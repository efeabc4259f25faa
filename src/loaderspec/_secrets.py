"""Keeping passwords, keys and control characters out of all that is written or shown."""

import re
from collections.abc import Callable
from typing import Any

_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook|(api|access|account|private|sas)[_-]?key|(^|[_-])(token|pwd)$",
    re.IGNORECASE,
)
# These keys only look secret: they name a tokenizer's special tokens, or the file that a secret is kept in.
_HARMLESS_KEY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|special|per)_token$|_(file|path)$")
# This finds the password or the signature in a URL, and the password in a connection string.
_SECRET_IN_TEXT = re.compile(
    r"://[^/@:\s]*:([^/@\s]+)@|[?&][\w-]*(?:sig|signature|token|key)=([^&\s]+)"
    r"|(?:password|pwd|secret|accountkey)=([^;&\s]+)",
    re.IGNORECASE,
)
# These are all control characters but the tab and the newline, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A shorter secret would be found in ordinary words and numbers. It is still hidden beneath its own key.
_SHORTEST_SOUGHT = 6
HIDDEN = "(hidden)"

# For each known secret, the text that is shown in its place.
_known: dict[str, str] = {}


def note_secret(value: object, instead: str = HIDDEN) -> None:
    """Makes `shown` print `instead` wherever this value appears, from now on."""
    if len(text := str(value)) >= _SHORTEST_SOUGHT:
        for spelling in text, repr(text)[1:-1]:
            _known.setdefault(spelling, instead)


def note_secrets_in(config: Any) -> None:
    """Notes a config's secrets: the values of keys that name one, and the passwords and signatures in URLs."""

    def note(value: Any, is_secret: bool) -> Any:
        in_text = _SECRET_IN_TEXT.findall(value) if isinstance(value, str) else ()
        for secret in [value] if is_secret else map("".join, in_text):
            note_secret(secret)
        return value

    _over_values(note, config)


def without_secrets(config: Any, replace: Callable[[Any], Any] = lambda value: HIDDEN) -> Any:
    """Returns a copy of a config in which each value that is or holds a secret has been replaced."""

    def replaced(value: Any, is_secret: bool) -> Any:
        holds_one = isinstance(value, str) and (_SECRET_IN_TEXT.search(value) or any(item in value for item in _known))
        return replace(value) if is_secret or holds_one else value

    return _over_values(replaced, config)


def _over_values(function: Callable[[Any, bool], Any], node: Any, is_secret: bool = False) -> Any:
    """Returns a copy of a config with `function(value, whether a key above it names a secret)` for each value."""
    if isinstance(node, dict):
        return {key: _over_values(function, item, is_secret or _names_a_secret(key)) for key, item in node.items()}
    if isinstance(node, (list, tuple)):
        return [_over_values(function, item, is_secret) for item in node]
    return function(node, is_secret and node not in (None, "") and not isinstance(node, bool))


def _names_a_secret(key: object) -> bool:
    return bool(_SECRET_KEY.search(str(key))) and not _HARMLESS_KEY.search(str(key))


def shown(text: str) -> str:
    """Makes text safe for a terminal or a log: hides known secrets, and spells out control characters."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, _known[secret])
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
