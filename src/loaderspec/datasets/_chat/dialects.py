"""Reads a row as a conversation, or as plain text and its completion. Each row may be of another dialect."""

import re
from typing import Any, NamedTuple

from loaderspec._errors import DataError, listing
from loaderspec._records import ColumnKey
from loaderspec.datasets._chat import columns
from loaderspec.datasets._chat.cells import Row, from_text, is_blank, object_of, objects_of, parsed, text_of
from loaderspec.datasets._chat.columns import leaving_out, only_of, repeats
from loaderspec.datasets._chat.conversation import Completion, Conversation, Message
from loaderspec.datasets._chat.messages import REASONING_KEYS, is_message, messages_of, tools_of

_FOR_TWO_PROMPTS = "Join them with optional_cols={'input': 'OTHER'}, or name one in prompt_col and set as_chat=True"
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

# The content of a prompt or a response.
Said = str | list[Message]


class DialectOptions(NamedTuple):
    """The options of a spec that say how its rows are read. A column that is None is found by its usual names."""

    messages_col: ColumnKey | None = None
    prompt_col: ColumnKey | None = None
    as_chat: bool | None = None
    has_template: bool = True

    def is_chat(self, is_formatted: bool) -> bool:
        """Whether a prompt and a response go through the template. By default one that may be formatted does not."""
        return self.has_template and not is_formatted if self.as_chat is None else self.as_chat


class Request(NamedTuple):
    """The part of a row that a model is given: its prompt or its messages.

    Attributes:
        row: The row, with the keys that stand beside its messages as columns too.
        is_whole: Whether the prompt is a whole conversation, whose own answers are to be learned.
    """

    row: Row
    prompt: Said
    is_chat: bool
    is_whole: bool = False

    @property
    def messages(self) -> list[Message]:
        return [Message("user", self.prompt)] if isinstance(self.prompt, str) else self.prompt

    def without_answer(self, answer: Said) -> "Request":
        """Returns this request less its last message, if that merely repeats `answer`."""
        last = self.messages[-1:]
        is_twice = self.is_whole and last and last[0].is_answer and repeats(last, answer) and repeats(answer, last)
        return self._replace(prompt=self.messages[:-1]) if is_twice else self


def read_chat(
    row: Row, options: DialectOptions, response_col: ColumnKey | None, is_to_answer: bool
) -> Conversation | Completion:
    """Reads a row for `chat.spec`. With `is_to_answer` it is for generating, and needs no response."""
    if not is_to_answer:
        columns.refuse_bad_example(row)
    asked = request_in(row, options)
    is_answered = asked is not None and asked.is_whole and all(item.is_answer for item in asked.messages[-1:])
    if response_col is None and not is_answered:
        response_col = only_of(row, columns.RESPONSES, "Name the one to read in response_col")
    if response_col is not None and (row.find(response_col) or not is_to_answer):
        return _with_response(asked, row, response_col, options)
    if asked is None or not (is_answered or is_to_answer or (asked.is_whole and not row.filled(["chosen"]))):
        raise DataError(_without_usual_columns(row, asked))
    return answered(asked, "")


def _with_response(
    asked: Request | None, row: Row, column: ColumnKey, options: DialectOptions
) -> Conversation | Completion:
    cell = row.required(column)
    response = said_in(cell, row, column, options)
    if isinstance(response, list) and response and not response[0].is_answer:
        # The response is a conversation. Either the prompt is part of it, or the model is being asked to write it.
        if asked is None or repeats(response, asked.messages):
            return answered(Request(row, response, True, is_whole=True), "")
        if not isinstance(cell, str):
            raise DataError(f"its {column!r} is a whole conversation, but not of its prompt. Name it in messages_col")
        response = cell
    if asked is None:
        raise DataError(_without_usual_columns(row, asked))
    return answered(asked.without_answer(response), response)


def _without_usual_columns(row: Row, asked: Request | None) -> str:
    if row.present(["chosen"]):
        has_prompt = asked is not None or isinstance(row.get("chosen"), list)
        to_teach = ", or teach the better with response_col='chosen'" * has_prompt
        return f"this is a pair of answers. Read it with preference.spec{to_teach}"
    return (
        f"there is no column 'messages', nor a prompt and a response of the usual names. The columns are: "
        f"{listing(row.cells)}. Name one in messages_col, or two in prompt_col and response_col"
    )


def said_in(cell: Any, row: Row, column: ColumnKey, options: DialectOptions, is_side: bool = False) -> Said:
    """Reads a cell that holds text, or messages in any form.

    Text is taken for messages if it is the JSON of a list of them. A side of a pair may also be a single one.
    """
    if isinstance(cell, list) or (isinstance(cell, dict) and cell.keys() & {"role", "from"}):
        return messages_of(cell, repr(column))
    if isinstance(cell, str) and options.as_chat is not False:
        value = from_text(cell)
        items = value if isinstance(value, list) else [value] * is_side
        if items and all(map(is_message, items)):
            return messages_of(value, repr(column))
        if value is None and row.is_delimited and _LIKE_MESSAGES.match(cell):
            parsed(cell, f"the messages of {column!r}")
    return text_of(cell, repr(column))


def request_in(row: Row, options: DialectOptions) -> Request | None:
    """Finds what a row asks: in the column that the options name, or else in one of the usual names."""
    columns.refuse_media(row)
    if options.messages_col is not None:
        return _whole(row, options.messages_col, row.required(options.messages_col))
    if options.prompt_col is not None:
        return _prompted(row, options.prompt_col, row.required(options.prompt_col), options, is_formatted=True)
    for name in row.filled(columns.MESSAGES):
        if name in columns.MESSAGES[:2] or isinstance(said_in(row.get(name), row, name, DialectOptions()), list):
            return _whole(row, name, row.get(name))
    is_alpaca = len(row.filled(["instruction", "output"])) == 2
    # Beside Alpaca's columns, `prompt` is their formatted copy.
    names = [name for name in columns.PROMPTS if name != "prompt" or not is_alpaca]
    found = only_of(row, names, _FOR_TWO_PROMPTS) if row.filled(names) or not row.filled(["input"]) else "input"
    if found is not None:
        return _prompted(row, found, row.get(found), options, is_formatted=found == "prompt")
    return Request(row, [], True, is_whole=True) if row.present(columns.MESSAGES[:2]) else None


def _whole(row: Row, column: ColumnKey, cell: Any) -> Request:
    row, messages = row.beside(column), messages_of(cell)
    for name in (name for name in row.filled(columns.INPUTS) if isinstance(row.get(name), str)):
        if not repeats(messages, row.get(name)):
            raise DataError(f"its {name!r} is not in its messages. Put it there, or {leaving_out(name)}")
    return Request(row, messages, True, is_whole=True)


def _prompted(row: Row, column: ColumnKey, cell: Any, options: DialectOptions, is_formatted: bool) -> Request:
    # OpenAI's pairs keep their messages and tools in an object.
    if row.filled([inner := f"{column}.messages"]):
        column, cell = inner, row.get(inner)
    folded = str(column).lower()
    row, prompt = row.beside(column), said_in(cell, row, column, options)
    for name in (name for name in row.filled(columns.INPUTS) if name != folded):
        if is_formatted and folded not in columns.PROMPTS[1:] and repeats(prompt, row.get(name)):
            continue
        if not isinstance(prompt, str) or isinstance(row.get(name), (list, dict)):
            raise DataError(f"its {name!r} cannot be joined to its prompt. Put it there, or {leaving_out(name)}")
        prompt = "\n".join(filter(None, [prompt, text_of(row.get(name), repr(name))]))
    return Request(row, prompt, options.is_chat(is_formatted))


def answered(asked: Request, response: Said) -> Conversation | Completion:
    """Joins what a row asks, an answer, and the row's optional columns."""
    row, prompt = asked.row, asked.prompt
    if isinstance(prompt, str) and isinstance(response, str) and not asked.is_chat:
        for name in (name for name in row.filled(columns.FOR_A_TEMPLATE) if row.get(name) not in ("[]", "{}")):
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
        tools=[tool for name in row.filled(columns.TOOLS) for tool in tools_of(row.get(name), repr(name))],
        documents=objects_of(row.get("documents"), "'documents'"),
        variables=object_of(row.get("chat_template_kwargs"), "'chat_template_kwargs'"),
        prompt_length=(len(messages) - len(answers)) * is_all_prompt,
    )


def _system(row: Row, opening: list[Message]) -> list[Message]:
    """Returns the system prompt, from the messages' own opening or from a column, as a list of one or none."""
    for name in row.filled(columns.SYSTEM):
        text = text_of(row.get(name), repr(name))
        if opening and not repeats(opening, text):
            raise DataError(
                f"its {name!r} is a second system prompt, unlike the first. Keep one, or {leaving_out(name)}"
            )
        opening = opening or [Message("system", text)]
    return opening


def _history(row: Row) -> list[Message]:
    """Reads the earlier turns from the column `history`, which has messages or pairs of a question and its answer."""
    if is_blank(history := parsed(row.get("history"), "'history'")):
        return []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        return messages_of(history, "'history' as pairs of a question and its answer, or")
    return [
        Message(role, text_of(text, "'history'")) for pair in history for role, text in zip(("user", "assistant"), pair)
    ]


def _with_reasoning(row: Row, answers: list[Message]) -> list[Message]:
    """Adds to the last answer any reasoning that the row has in a column of its own."""
    for name in row.filled(REASONING_KEYS) if answers else ():
        text = text_of(row.get(name), repr(name))
        if not repeats(answers[-1].reasoning + answers[-1].content, text):
            answers = [*answers[:-1], answers[-1]._replace(reasoning=answers[-1].reasoning + text)]
    return answers
