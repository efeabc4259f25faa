"""The usual names of a row's columns, and the rules for columns that rule a row out or repeat one another."""

from collections.abc import Mapping, Sequence
from typing import Any

from loaderspec._errors import DataError, check_choice
from loaderspec._formats import ColumnKey
from loaderspec.datasets._chat.cells import Row, truth_of
from loaderspec.datasets._chat.conversation import Message
from loaderspec.datasets._chat.messages import MEDIA_KEYS, REASONING_KEYS

# Where a row has several of a kind, the first is read.
MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "inputs", "user")
RESPONSES = ("response", "completion", "output", "solution", "answer", "targets", "target", "assistant")
CHOSEN = ("chosen", "preferred_output", "chosen_messages", "chosen_response", "response_chosen")
REJECTED = ("rejected", "non_preferred_output", "rejected_messages", "rejected_response", "response_rejected")
SYSTEM = ("system", "system_prompt", "system_message")
INPUTS = ("input", "context")
TOOLS = ("tools", "functions")
FOR_A_TEMPLATE = (*SYSTEM, *TOOLS, "history", "documents", "chat_template_kwargs", *REASONING_KEYS)
_VERDICTS = ("label", "kto_tag", "train")
OPTIONAL = (*FOR_A_TEMPLATE, *INPUTS, *_VERDICTS, "weight", *MEDIA_KEYS)


def checked_optional_cols(given: Mapping[str, ColumnKey | None] | None) -> dict[str, ColumnKey | None]:
    if not isinstance(given, Mapping | None):
        raise DataError(
            f"optional_cols maps usual names to yours or to None, such as {{'label': None}}, not {given!r}."
        )
    for name in given or ():
        check_choice("A key of optional_cols", name, OPTIONAL)
    return dict(given or {})


def leaving_out(name: str) -> str:
    """The remedy for a column that is in the way."""
    return f"leave it out with optional_cols={{{name!r}: None}}"


def refuse_bad_example(row: Row) -> None:
    bad = [name for name in row.filled(_VERDICTS) if truth_of(row.get(name)) is False or str(row.get(name)) == "-1"]
    for name in [*bad, *(name for name in row.filled(["weight"]) if not truth_of(row.get(name)))]:
        raise DataError(
            f"its {name!r} is {row.get(name)!r}, which marks an answer that is not to be learned in full. Remove such "
            f"rows, or if the column means something else, {leaving_out(name)}"
        )


def refuse_media(row: Row) -> None:
    for name in (name for name in row.filled(MEDIA_KEYS) if row.get(name) != "[]"):
        raise DataError(f"it has {name!r}, and only text is read. Remove such rows, or {leaving_out(name)}")


def only_of(row: Row, names: Sequence[str], remedy: str) -> str | None:
    """The first of these columns that the row has. It must hold the words of any other, which `remedy` is told."""
    names = [name for name in names if name not in row.renamed.values()]
    filled = row.filled(names)
    for other in (other for other in filled[1:] if not repeats(row.get(filled[0]), row.get(other))):
        raise DataError(f"it has both {filled[0]!r} and {other!r}, and they differ. {remedy.replace('OTHER', other)}")
    return next(iter(filled or row.present(names)), None)


def repeats(whole: Any, part: Any) -> bool:
    """Whether some text or some messages already hold the words of others, however those are spaced."""
    return _squeezed(part) in _squeezed(whole)


def _squeezed(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return "".join(map(_squeezed, value.values() if isinstance(value, dict) else value))
    return "".join(str(value.content if isinstance(value, Message) else value).split())
