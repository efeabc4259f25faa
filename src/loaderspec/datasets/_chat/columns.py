"""The usual names of a row's columns, and the rules for columns that rule a row out or repeat one another."""

from collections.abc import Sequence
from typing import Any

from loaderspec._errors import DataError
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


def leaving_out(name: str) -> str:
    """Returns the words with which an error tells users how to ignore a column."""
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
    """Returns the first of these columns that the row has, and refuses another that says something else.

    The error ends with `remedy`, in which OTHER stands for that other column's name.
    """
    names = [name for name in names if name not in row.renamed.values()]
    filled = row.filled(names)
    for other in (other for other in filled[1:] if not repeats(row.get(filled[0]), row.get(other))):
        raise DataError(f"it has both {filled[0]!r} and {other!r}, and they differ. {remedy.replace('OTHER', other)}")
    return next(iter(filled or row.present(names)), None)


def repeats(whole: Any, part: Any) -> bool:
    """Whether the words of `part` are all within `whole`, however they are spaced. Either is text or messages."""
    return _squeezed(part) in _squeezed(whole)


def _squeezed(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return "".join(map(_squeezed, value.values() if isinstance(value, dict) else value))
    return "".join(str(value.content if isinstance(value, Message) else value).split())
