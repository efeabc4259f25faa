"""Finding the token with which a chat template ends an answer. Training teaches it, and generation stops at it."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class AnswerEnd(NamedTuple):
    """How an answer ends.

    Attributes:
        token: The token at which the model stops.
        surplus: What the template writes after that token, such as a line break.
        lacking: What must be added to the template's text for a last answer to end in that token.
    """

    token: str
    surplus: str = ""
    lacking: str = ""


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of these texts, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def answer_end(after_last: str, before_next: str, added_tokens: Iterable[str]) -> AnswerEnd | None:
    """Finds how an answer ends, given the template's text after a last answer and after one that is followed."""
    tokens = any_of(token for token in added_tokens if token.strip() and token in after_last + before_next)
    if found := list(tokens.finditer(after_last)):
        only_tokens_follow = not tokens.sub("", after_last[found[0].start() :]).strip()
        # Some templates end every turn with two tokens. Others have a second one only at the very end.
        end = found[-1] if only_tokens_follow and before_next.startswith(after_last.rstrip()) else found[0]
        return AnswerEnd(end[0], surplus=after_last[end.end() :])
    # Without a token of its own, an answer ends by opening the next message, as GLM's do.
    following = before_next.removeprefix(after_last)
    opening = tokens.search(following)
    if opening is None or following[: opening.start()].strip():
        return None
    return AnswerEnd(opening[0], lacking=following[: opening.end()])
