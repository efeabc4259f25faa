"""Reading a row of any dialect as a conversation, or as plain text and its completion. Each row may have its own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loaderspec._errors import DataError, check_choice, listing
from loaderspec._formats import ColumnKey
from loaderspec.datasets._chat.cells import Row, from_text, is_blank, object_of, objects_of, parsed, text_of, truth_of
from loaderspec.datasets._chat.conversation import Completion, Conversation, Message
from loaderspec.datasets._chat.messages import MEDIA_KEYS, REASONING_KEYS, is_message, messages_of, tools_of

# The usual names of each kind of column. Where a row has several, the first is read.
MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "inputs", "input", "user")
RESPONSES = ("response", "completion", "output", "solution", "answer", "targets", "target", "assistant")
_SYSTEM = ("system", "system_prompt", "system_message")
_INPUTS = ("input", "context")
_TOOLS = ("tools", "functions")
_VERDICTS = ("label", "kto_tag", "weight", "train")
_FOR_A_TEMPLATE = (*_SYSTEM, *_TOOLS, "history", "documents", "chat_template_kwargs", *REASONING_KEYS)
OPTIONAL = (*_FOR_A_TEMPLATE, *_INPUTS, *_VERDICTS, *MEDIA_KEYS)

_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

# A cell that asks or answers.
Said = str | list[Message]


class Options(NamedTuple):
    """What a spec's options say of its rows. A column that is None is found by its usual names.

    Attributes:
        has_template: Whether there is a chat template, which a question and its answer then go through by default.
    """

    messages_col: ColumnKey | None = None
    prompt_col: ColumnKey | None = None
    as_chat: bool | None = None
    has_template: bool = True

    def is_chat(self, is_formatted: bool) -> bool:
        """Whether two texts are turns. A prompt that may already be formatted is by default left as it is."""
        return self.has_template and not is_formatted if self.as_chat is None else self.as_chat


class Asked(NamedTuple):
    """What a row asks.

    Attributes:
        row: The row, with the keys that stand beside its messages as columns too.
        is_whole: The prompt is a column of messages, whose answers are there to be learned.
    """

    row: Row
    prompt: Said
    is_chat: bool
    is_whole: bool = False

    @property
    def messages(self) -> list[Message]:
        return [Message("user", self.prompt)] if isinstance(self.prompt, str) else self.prompt


def checked_optional_cols(given: Mapping[str, ColumnKey | None] | None) -> dict[str, ColumnKey | None]:
    if not isinstance(given, Mapping | None):
        raise DataError(
            f"optional_cols maps usual names to yours or to None, such as {{'label': None}}, not {given!r}."
        )
    for name in given or ():
        check_choice("A key of optional_cols", name, OPTIONAL)
    return dict(given or {})


def leaving_out(name: str) -> str:
    return f"leave it out with optional_cols={{{name!r}: None}}"


def read_chat(
    row: Row, options: Options, response_col: ColumnKey | None, is_to_answer: bool
) -> Conversation | Completion:
    """Reads a row for `chat`. One that `is_to_answer` is not trained on, and needs no response."""
    if not is_to_answer:
        _refuse_bad_example(row)
    if (asked := asked_in(row, options)) is None:
        raise DataError(_without_usual_columns(row))
    if response_col is not None and (row.present([str(response_col)]) or not is_to_answer):
        return answered(asked, _response(row.required(response_col), row, response_col))
    if asked.is_whole and all(message.is_answer for message in asked.messages[-1:]):
        return answered(asked, [])
    if (name := _only_of(row, RESPONSES, "response_col")) is not None:
        return answered(asked, _response(row.get(name), row, name))
    if is_to_answer or (asked.is_whole and not row.filled(["chosen"])):
        return answered(asked, "")
    raise DataError(_without_usual_columns(row))


def _without_usual_columns(row: Row) -> str:
    if row.present(["chosen"]):
        return "this is a pair of answers. Read it with preference.spec, or teach the better with response_col='chosen'"
    return (
        f"there is no column 'messages', nor a prompt and a response of the usual names. The columns are: "
        f"{listing(row.cells)}. Name one in messages_col, or two in prompt_col and response_col"
    )


def _refuse_bad_example(row: Row) -> None:
    for name in (name for name in row.filled(_VERDICTS) if truth_of(row.get(name)) is False):
        raise DataError(
            f"its {name!r} is {row.get(name)!r}, which marks an answer that is not to be learned. Remove such rows, or "
            f"if the column means something else, {leaving_out(name)}"
        )


def refuse_media(row: Row) -> None:
    for name in (name for name in row.filled(MEDIA_KEYS) if row.get(name) != "[]"):
        raise DataError(f"it has {name!r}, and only text is read. Remove such rows, or {leaving_out(name)}")


def said_in(cell: Any, row: Row, column: ColumnKey) -> Said:
    """A cell that holds text, or messages in any form."""
    value = from_text(cell) if isinstance(cell, str) else cell
    items = value if isinstance(value, list) else [value]
    if isinstance(cell, list) or (items and all(map(is_message, items))):
        return messages_of(value, repr(column))
    if value is None and row.is_delimited and _LIKE_MESSAGES.match(str(cell)):
        parsed(cell, f"the messages of {column!r}")
    return text_of(cell, repr(column))


def _response(cell: Any, row: Row, column: ColumnKey) -> Said:
    said = said_in(cell, row, column)
    # An answer may be the JSON of a whole conversation, as when a model is asked to write one.
    return cell if isinstance(cell, str) and isinstance(said, list) and not said[0].is_answer else said


def _only_of(row: Row, names: Sequence[str], option: str) -> str | None:
    """The first of these columns that the row has. Any other must be a part of it, or a longer form."""
    filled = row.filled(names)
    for other in filled[1:]:
        first, second = row.get(filled[0]), row.get(other)
        if not (repeats(first, second) or repeats(second, first)):
            raise DataError(
                f"it has both {filled[0]!r} and {other!r}, and they differ. Name the one to read in {option}"
            )
    return next(iter(filled or row.present(names)), None)


def _squeezed(value: Any) -> str:
    """The words of a cell or a message without the spaces between them, for telling whether one repeats another."""
    if isinstance(value, (list, dict)):
        return "".join(map(_squeezed, value.values() if isinstance(value, dict) else value))
    return "".join(str(value.content if isinstance(value, Message) else value).split())


def repeats(whole: Any, part: Any) -> bool:
    """Whether some text or some messages already hold the words of others."""
    return _squeezed(part) in _squeezed(whole)


def asked_in(row: Row, options: Options) -> Asked | None:
    """Finds what a row asks: in the column that the options name, or else in one of the usual names."""
    refuse_media(row)
    if options.messages_col is not None:
        return _whole(row, options.messages_col, row.required(options.messages_col))
    if options.prompt_col is not None:
        return _prompted(row, options.prompt_col, row.required(options.prompt_col), options.is_chat(is_formatted=True))
    for name in row.filled(MESSAGES):
        if name in MESSAGES[:2] or isinstance(said_in(row.get(name), row, name), list):
            return _whole(row, name, row.get(name))
    names = [name for name in PROMPTS if name not in _INPUTS]
    if row.filled(["instruction"]) and row.filled(["output"]):
        # Beside Alpaca's columns, `prompt` is their formatted copy.
        names.sort(key=lambda name: name != "instruction")
    found = _only_of(row, names, "prompt_col")
    if row.filled(["input"]) and not row.filled(names):
        found = "input"
    if found is not None:
        return _prompted(row, found, row.get(found), options.is_chat(is_formatted=found == "prompt"))
    return Asked(row, [], True, is_whole=True) if row.present(MESSAGES[:2]) else None


def _whole(row: Row, column: ColumnKey, cell: Any) -> Asked:
    row, messages = row.beside(column), messages_of(cell)
    for name in (name for name in row.filled(_INPUTS) if isinstance(row.get(name), str)):
        if not repeats(messages, row.get(name)):
            raise DataError(f"its {name!r} is not in its messages. Put it there, or {leaving_out(name)}")
    return Asked(row, messages, True, is_whole=True)


def _prompted(row: Row, column: ColumnKey, cell: Any, is_chat: bool) -> Asked:
    # OpenAI's pairs keep their messages and tools in an object.
    if row.filled([inner := f"{column}.messages"]):
        column, cell = inner, row.get(inner)
    folded = str(column).lower()
    row, prompt = row.beside(column), said_in(cell, row, column)
    for name in (name for name in row.filled(_INPUTS) if name != folded):
        if folded != "instruction" and repeats(prompt, row.get(name)):
            continue
        if not isinstance(prompt, str) or isinstance(row.get(name), (list, dict)):
            raise DataError(f"its {name!r} cannot be joined to its prompt. Put it there, or {leaving_out(name)}")
        prompt = "\n".join(filter(None, [prompt, text_of(row.get(name), repr(name))]))
    return Asked(row, prompt, is_chat)


def answered(asked: Asked, response: Said) -> Conversation | Completion:
    """Joins what a row asks, an answer, and the row's optional columns."""
    row, prompt = asked.row, asked.prompt
    if isinstance(prompt, str) and isinstance(response, str) and not asked.is_chat:
        for name in (name for name in row.filled(_FOR_A_TEMPLATE) if row.get(name) not in ("[]", "{}")):
            raise DataError(
                f"plain text has no place for its {name!r}. Set as_chat=True, with a chat_template if the tokenizer "
                f"has none; or {leaving_out(name)}"
            )
        return Completion(prompt, response)
    questions = asked.messages
    answers = [Message("assistant", response)] * bool(response) if isinstance(response, str) else response
    opening = [message for message in questions[:1] if message.role in ("system", "developer")]
    earlier = [*_system(row, opening), *_history(row)]
    messages = [*earlier, *questions[len(opening) :], *_with_reasoning(row, answers)]
    is_all_prompt = isinstance(prompt, list) and not asked.is_whole
    return Conversation(
        messages,
        tools=[tool for name in row.filled(_TOOLS) for tool in tools_of(row.get(name), repr(name))],
        documents=objects_of(row.get("documents"), "'documents'"),
        variables=object_of(row.get("chat_template_kwargs"), "'chat_template_kwargs'"),
        prompt_length=(len(messages) - len(answers)) * is_all_prompt,
    )


def _system(row: Row, opening: list[Message]) -> list[Message]:
    """The system prompt, from the messages' own opening or from a column."""
    for name in row.filled(_SYSTEM):
        text = text_of(row.get(name), repr(name))
        if opening and not repeats(opening, text):
            raise DataError(
                f"its {name!r} is a second system prompt, unlike the first. Keep one, or {leaving_out(name)}"
            )
        opening = opening or [Message("system", text)]
    return opening


def _history(row: Row) -> list[Message]:
    """The earlier turns, as messages or as pairs of a question and its answer."""
    if is_blank(history := parsed(row.get("history"), "'history'")):
        return []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        return messages_of(history, "'history' as pairs of a question and its answer, or")
    return [
        Message(role, text_of(text, "'history'")) for pair in history for role, text in zip(("user", "assistant"), pair)
    ]


def _with_reasoning(row: Row, answers: list[Message]) -> list[Message]:
    """Gives the answer the reasoning that has a column of its own."""
    for name in row.filled(REASONING_KEYS) if answers else ():
        text = text_of(row.get(name), repr(name))
        if not repeats(answers[-1].reasoning + answers[-1].content, text):
            answers = [*answers[:-1], answers[-1]._replace(reasoning=answers[-1].reasoning + text)]
    return answers
