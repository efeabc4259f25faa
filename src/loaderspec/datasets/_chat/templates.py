"""A chat template: a conversation as text, and where in that text the assistant's turns lie."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from loaderspec._errors import DataError, import_extra, warn
from loaderspec._storage import File, read_pieces
from loaderspec.datasets._chat.examples import Conversation
from loaderspec.datasets._chat.messages import Message

# Where a stretch of text starts and stops.
Span = tuple[int, int]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Stand-ins for what is said, which no template or conversation holds.
_QUESTION, _ANSWER = "q7f3e9c1a5", "a2d8b6f4e0"
_ADVICE = "Mark the answers in it with {% generation %} tags, or give another chat_template"


def read_template(given: str | os.PathLike[str]) -> str:
    """A template's text, or its file."""
    if isinstance(given, str) and re.search(r"\{[{%]", given):
        return given
    if not File(given).exists():
        raise DataError(f"chat_template {str(given)!r} is neither a file nor Jinja text. Give one of those.")
    return "".join(read_pieces(File(given)))


class Template:
    """Its errors leave the row's place to the caller."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, {**tokenizer.special_tokens_map, **options}
        self._render = import_extra("transformers.utils.chat_template_utils", "text").render_jinja_template
        self._shown: set[tuple[str, bool]] = set()
        self._shows_tools: bool | None = None
        if "strftime_now" in str(tokenizer.chat_template) and "date_string" not in options:
            warn(
                "The chat template writes today's date, so the same file gives other ids on another day. Fix the date "
                'in template_options, where most templates call it date_string, as in "26 Jul 2024".'
            )

    def render(self, conversation: Conversation, asks_for_answer: bool = False) -> tuple[str, list[Span] | None]:
        """What `apply_chat_template` gives, and the spans of its generation tags, if the template has any."""
        if not self._tokenizer.chat_template:
            raise DataError(
                "messages need a chat template, and the tokenizer has none. Use that of the model's instruction-tuned "
                "version, or give chat_template"
            )
        tools = conversation.tools or None
        try:
            template = self._tokenizer.get_chat_template(tools=tools)
            has_tags = "endgeneration" in template and bool(_GENERATION_TAG.search(template))
            (text,), spans = self._render(
                [conversation.messages],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask=has_tags,
                add_generation_prompt=asks_for_answer,
                **self._variables,
            )
        except Exception as error:
            raise DataError(
                f"the chat template fails here ({error}). Correct the row, or give another chat_template"
            ) from error
        return text, spans[0] if has_tags else None

    def _text(self, conversation: Conversation, messages: list[Message], asks_for_answer: bool = False) -> str:
        return self.render(conversation._replace(messages=messages), asks_for_answer)[0]

    def check_shows_all(self, conversation: Conversation) -> None:
        """Many templates pass over a role that they do not know. Each kind of message is tried once."""
        messages = [{"content": "", **message} for message in conversation.messages]
        for at, message in enumerate(messages):
            calls = next((key for key in ("tool_calls", "function_call") if message.get(key)), None)
            if (kind := (calls or message["role"], at == 0)) in self._shown:
                continue
            other = {key: value for key, value in message.items() if key != calls} | {
                "content": "" if calls else _ANSWER
            }
            own = message | {"content": ""} if calls else message
            texts = {self._text(conversation, [*messages[:at], item, *messages[at + 1 :]]) for item in (own, other)}
            if len(texts) == 1:
                what = f"message {at + 1}'s {calls}" if calls else f"message {at + 1}, of the role {message['role']}"
                raise DataError(f"the chat template leaves out {what}. Give a chat_template that has it, or remove it")
            self._shown.add(kind)

    def shows_tools(self, conversation: Conversation) -> bool:
        """Tried on the first conversation that has any."""
        if self._shows_tools is None:
            self._shows_tools = self.render(conversation)[0] != self.render(conversation._replace(tools=[]))[0]
        return self._shows_tools

    def spans(self, conversation: Conversation, text: str, turns: Sequence[int], up_to: int) -> Iterator[Span]:
        """Of those assistant's turns that start before `up_to`: from after the header, to just after the end token."""
        messages = conversation.messages
        for turn in turns:
            is_last = turn == len(messages) - 1
            through = (text if is_last else self._text(conversation, messages[: turn + 1])).removesuffix(self._closing)
            before = next((start for start in self._openings(conversation, turn) if through.startswith(start)), None)
            if before is None or not text.startswith(through):
                last = "" if turn == turns[-1] else ', or set train_on="last"'
                raise DataError(
                    f"the chat template cannot be cut into turns: it writes the first {turn + 1} messages differently "
                    f"as the conversation goes on. {_ADVICE}{last}"
                )
            if len(before) >= up_to:
                return
            yield len(before), len(through)

    def _openings(self, conversation: Conversation, turn: int) -> Iterator[str]:
        """What may come before a turn's own text."""
        earlier = conversation.messages[:turn]
        if earlier and self._has_generation_prompt:
            yield self._text(conversation, earlier, asks_for_answer=True)
        before, found, _ = self._text(conversation, [*earlier, _said("assistant", _ANSWER)]).partition(_ANSWER)
        if found:
            yield before

    @cached_property
    def _has_generation_prompt(self) -> bool:
        asked = Conversation([_said("user", _QUESTION)], [])
        return self.render(asked, asks_for_answer=True) != self.render(asked)

    @cached_property
    def _closing(self) -> str:
        """What follows an answer's end token, such as a line break. A model has stopped by then."""
        text, _ = self.render(Conversation([_said("user", _QUESTION), _said("assistant", _ANSWER)], []))
        before, found, tail = text.partition(_ANSWER)
        if not found or _QUESTION not in before or _QUESTION in tail:
            raise DataError(
                f"the chat template cannot be cut into turns: it does not write a question, then its answer. {_ADVICE}"
            )
        tokens = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in tail]
        if not tokens:
            warn("The chat template ends an answer with no special token, so the model will not learn to stop.")
            return ""
        first = min(tokens, key=lambda token: (tail.index(token), -len(token)))
        return tail.partition(first)[2]


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}
