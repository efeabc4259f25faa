"""Keeping passwords, keys and control characters out of all that is written or shown."""

import re
from collections.abc import Callable
from typing import Any

_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook|(api|access|account|private|sas)[_-]?key|(^|[_-])(token|pwd)$",
    re.IGNORECASE,
)
# A tokenizer's settings, and where a secret is kept rather than what it is.
_HARMLESS_KEY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|special|per)_token$|_(file|path)$")
# A URL's login or signature, or a connection string's password.
_SECRET_IN_TEXT = re.compile(
    r"://[^/@:\s]*:([^/@\s]+)@|[?&][\w-]*(?:sig|signature|token|key)=([^&\s]+)"
    r"|(?:password|pwd|secret|accountkey)=([^;&\s]+)",
    re.IGNORECASE,
)
# All but the tab and the newline, and the marks that reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A shorter secret would be found in ordinary words and numbers. It is still hidden beneath its own key.
_SHORTEST_SOUGHT = 6
HIDDEN = "(hidden)"

# What is shown in place of each secret.
_known: dict[str, str] = {}


def note_secret(value: object, instead: str = HIDDEN) -> None:
    """From now on, `shown` hides it."""
    if len(text := str(value)) >= _SHORTEST_SOUGHT:
        for spelling in text, repr(text)[1:-1]:
            _known.setdefault(spelling, instead)


def note_secrets_in(config: Any) -> None:
    """Notes the values of its keys that name a secret, and the logins and signatures in its URLs."""

    def note(value: Any, is_secret: bool) -> Any:
        in_text = _SECRET_IN_TEXT.findall(value) if isinstance(value, str) else ()
        for secret in [value] if is_secret else map("".join, in_text):
            note_secret(secret)
        return value

    _over_values(note, config)


def without_secrets(config: Any, replace: Callable[[Any], Any] = lambda value: HIDDEN) -> Any:
    """A copy in which each value that is or holds a secret has been replaced."""

    def replaced(value: Any, is_secret: bool) -> Any:
        holds_one = isinstance(value, str) and (_SECRET_IN_TEXT.search(value) or any(item in value for item in _known))
        return replace(value) if is_secret or holds_one else value

    return _over_values(replaced, config)


def _over_values(function: Callable[[Any, bool], Any], node: Any, is_secret: bool = False) -> Any:
    if isinstance(node, dict):
        return {key: _over_values(function, item, is_secret or _names_a_secret(key)) for key, item in node.items()}
    if isinstance(node, (list, tuple)):
        return [_over_values(function, item, is_secret) for item in node]
    return function(node, is_secret and node not in (None, "") and not isinstance(node, bool))


def _names_a_secret(key: object) -> bool:
    return bool(_SECRET_KEY.search(str(key))) and not _HARMLESS_KEY.search(str(key))


def shown(text: str) -> str:
    """For a terminal or a log: known secrets are hidden, and control characters are spelled out."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, _known[secret])
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
