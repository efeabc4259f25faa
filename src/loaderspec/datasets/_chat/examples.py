"""What a table's row asks and answers: a conversation, or plain text and its completion."""

import os
import re
from typing import Any, NamedTuple

from loaderspec._errors import DataError
from loaderspec.datasets._chat.messages import Message, as_list, messages_of

_LISTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_LAST_WORD = re.compile(r"\S*\s?")


class Conversation(NamedTuple):
    """The messages before `first_answer` are a prompt, whoever speaks them."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    first_answer: int = 0


class Completion(NamedTuple):
    prompt: str
    response: str


Example = Conversation | Completion


class Columns(NamedTuple):
    """Those that a row must have, and those that it may. Any row may also have `system` and `tools`."""

    required: list[str | int]
    optional: list[str]


class Row(NamedTuple):
    """The cells of its `Columns`, in their order, and the two that go with any conversation."""

    cells: list[Any]
    system: Any
    tools: Any
    is_delimited: bool


def read_conversation(row: Row) -> list[Example]:
    return [_conversation(row, messages_of(row.cells[0]))]


def read_response(row: Row, as_chat: bool) -> list[Example]:
    """From a prompt and, unless only prompts are read, its response."""
    prompt, response, *_ = [*(_text_or_messages(cell, row) for cell in row.cells), ""]
    return [_answered(row, prompt, response, as_chat)]


def read_pair(row: Row, as_chat: bool, has_prompts: bool) -> list[Example]:
    """From the chosen and the rejected answer, and the prompt if it has a column."""
    chosen, rejected, prompt, *_ = [*(_text_or_messages(cell, row) for cell in row.cells), ""]
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen and chosen[0]["role"] != "assistant":
        # Whole conversations, which a prompt's column would only repeat.
        shared = min(len(os.path.commonprefix([list(map(repr, chosen)), list(map(repr, rejected))])), len(chosen) - 1)
        if not shared and rejected:
            raise DataError("chosen and rejected begin differently, so they answer no one prompt. Correct the row")
        return [_answered(row, side[:shared], side[shared:], as_chat) for side in (chosen, rejected)]
    if not has_prompts and isinstance(chosen, str) and isinstance(rejected, str):
        prompt = _shared_words(chosen, rejected)
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    elif not has_prompts or row.cells[2] is None:
        raise DataError("there is no prompt. Name its column in prompt_col, or give None if both answers begin with it")
    as_chat = as_chat or isinstance(chosen, list) or isinstance(rejected, list)
    return [_answered(row, prompt, answer, as_chat) for answer in (chosen, rejected)]


def _shared_words(first: str, second: str) -> str:
    shared = os.path.commonprefix([first, second])
    last_word = _LAST_WORD.match(shared[::-1])
    return shared[: len(shared) - (last_word.end() if last_word else 0)]


def _text_or_messages(cell: Any, row: Row) -> str | list[Message]:
    if isinstance(cell, dict) and cell.keys() & {"role", "from"}:
        return messages_of([cell])
    if isinstance(cell, list) or (row.is_delimited and isinstance(cell, str) and _LISTED_MESSAGES.match(cell)):
        return messages_of(cell)
    return _text(cell)


def _text(cell: Any) -> str:
    if isinstance(cell, (bytes, list, dict)):
        raise DataError(f"expected text, not {cell!r:.60}. Correct the row, or the column's name")
    return "" if cell is None or cell != cell else str(cell)


def _answered(row: Row, prompt: str | list[Message], response: str | list[Message], as_chat: bool) -> Example:
    if isinstance(prompt, str) and isinstance(response, str) and not as_chat:
        return Completion(prompt, response)
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    answers = response if isinstance(response, list) else [{"role": "assistant", "content": response}] * bool(response)
    return _conversation(row, asked + answers, first_answer=len(asked))


def _conversation(row: Row, messages: list[Message], first_answer: int = 0) -> Conversation:
    system = _text(row.system)
    opening = [{"role": "system", "content": system}] if system and messages and messages[0]["role"] != "system" else []
    return Conversation(opening + messages, as_list(row.tools, "tools"), first_answer + len(opening))
