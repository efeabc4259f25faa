"""Runs a chat template: gives it each message in a form that it can write, and checks that it leaves none out."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import cached_property
from itertools import product
from typing import Any

from loaderspec._errors import DataError, import_extra
from loaderspec._storage import File, read_pieces
from loaderspec.datasets._chat.conversation import END_OF_THINKING, THINK, Conversation, Message
from loaderspec.datasets._chat.messages import REASONING_KEYS, TEMPLATES_OWN_KEYS

# Stand-ins that no template or conversation holds. Where they appear in its text shows what a template does.
QUESTION, ANSWER, REASON, ARGUMENT = "q7f3e9c1a5", "a2d8b6f4e0", "r5c1b8e3d7", "v9e4a7d2c6"
ASKING = Message("user", QUESTION)
CALL: dict[str, Any] = {
    "id": "c4b9e2f7a",
    "type": "function",
    "function": {"name": ANSWER, "arguments": {"key": ARGUMENT}},
}

# The day that templates are told it is, unless `date_string` says another.
_TODAY = date(2024, 7, 26)
_DATE_CODES = ["%%", *(f"%{code}" for code in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"), "%-d", "%-m"]
_RESERVED = {"messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt"}


def read_template(given: str | os.PathLike[str]) -> str:
    """Returns a template's text, given either that text or its file."""
    if isinstance(given, str) and re.search(r"\{[{%]", given):
        return given
    if not File(given).exists():
        raise DataError(f"chat_template {str(given)!r} is neither a file nor Jinja text. Give one of those.")
    return "".join(read_pieces(File(given)))


def _with_clock_stopped(source: str, date_string: Any) -> str:
    """Puts a `strftime_now` of our own before the template, or the same file would give other ids on another day."""
    if "strftime_now" not in source:
        return source
    day = _TODAY if date_string is None or "date_string" in source else None
    for form in "%d %b %Y", "%Y-%m-%d":
        with suppress(ValueError):
            day = datetime.strptime(str(date_string), form).date()
    if day is None:
        raise DataError(f"date_string is {date_string!r}. Give one such as '26 Jul 2024' or '2024-07-26'")
    filled_in = "".join(f"|replace({code!r}, {day.strftime(code)!r})" for code in _DATE_CODES)
    return f"{{% macro strftime_now(form) %}}{{{{ form{filled_in} }}}}{{% endmacro %}}\n{source}"


class Template:
    """A tokenizer's chat template with its variables. Callers put the row's file and line before its errors."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], has_tools: bool = False) -> None:
        if not tokenizer.chat_template:
            raise DataError(
                "messages need a chat template, and the tokenizer has none. Use that of the model's instruction-tuned "
                "version, or give chat_template"
            )
        for name in _RESERVED & variables.keys():
            raise DataError(f"{name!r} cannot be set as a variable of the chat template. Leave it out")
        source = tokenizer.get_chat_template(tools=[CALL] if has_tools else None)
        self.tokenizer, self._source = tokenizer, _with_clock_stopped(source, variables.get("date_string"))
        self._variables = {**tokenizer.special_tokens_map, **variables}
        self._render = import_extra("transformers.utils.chat_template_utils", "text").render_jinja_template
        self._kinds_shown: set[object] = set()

    def text(self, conversation: Conversation, asks_for_answer: bool = False) -> str:
        """Returns the text that the tokenizer's `apply_chat_template` would give."""
        return self._text(list(map(self._spelled, conversation.messages)), conversation, asks_for_answer)

    def trial(self, *messages: Message, asks_for_answer: bool = False) -> str:
        """Returns the text of a stand-in question followed by these messages, or "" if the template refuses them."""
        return self._trial(*map(self._spelled, [ASKING, *messages]), asks_for_answer=asks_for_answer)

    def _text(self, messages: list[dict[str, Any]], given: Conversation, asks_for_answer: bool) -> str:
        try:
            texts, _ = self._render(
                [messages],
                tools=given.tools or None,
                documents=given.documents or None,
                chat_template=self._source,
                add_generation_prompt=asks_for_answer,
                **self._variables,
            )
        except Exception as error:
            raise DataError(
                f"the chat template fails here ({error}). Correct the row, or give another chat_template"
            ) from error
        return texts[0]

    def _trial(self, *messages: dict[str, Any], asks_for_answer: bool = False) -> str:
        with suppress(DataError):
            return self._text(list(messages), Conversation([]), asks_for_answer)
        return ""

    def _spelled(self, message: Message) -> dict[str, Any]:
        spelled = {"role": message.role, "content": self._content(message.content), **message.extras}
        if message.reasoning:
            spelled |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.calls:
            no_content, takes_objects = self._form_of_calls
            spelled["tool_calls"] = [self._spelled_call(call, takes_objects) for call in message.calls]
            spelled |= {} if message.content else {"content": no_content}
        return spelled

    def _spelled_call(self, call: dict[str, Any], takes_objects: bool) -> dict[str, Any]:
        if not takes_objects:
            return _with_arguments(call, json.dumps(call["function"].get("arguments", {}), ensure_ascii=False))
        return _with_arguments(call, {}) if "arguments" not in call["function"] and self._needs_arguments else call

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._takes_only_parts else text

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template drops content that is not a list of parts, as those of many vision models do."""
        forms = QUESTION, [{"type": "text", "text": QUESTION}]
        return [QUESTION in self._trial({"role": "user", "content": form}) for form in forms] == [False, True]

    @cached_property
    def _form_of_calls(self) -> tuple[Any, bool]:
        """What the template wants for empty content beside a call, and whether it wants arguments as objects."""
        for takes_objects, no_content in product([True, False], [self._content(""), None]):
            call = self._spelled_call(CALL, takes_objects)
            text = self._trial(
                self._spelled(ASKING), {"role": "assistant", "content": no_content, "tool_calls": [call]}
            )
            # An object that is merely printed has Python's quotes, and is no JSON.
            if ARGUMENT in text and "{'key'" not in text:
                return no_content, takes_objects
        return self._content(""), True

    @cached_property
    def _needs_arguments(self) -> bool:
        call = CALL | {"function": {"name": ANSWER}}
        return not self._trial(self._spelled(ASKING), {"role": "assistant", "content": "", "tool_calls": [call]})

    def adapted(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with a developer's role and any reasoning in the form that this template knows."""
        return conversation.with_messages(list(map(self._adapted, conversation.messages)))

    def _adapted(self, message: Message) -> Message:
        if message.role == "developer" and not self._knows_developer:
            return message._replace(role="system")
        thought, reply = message.thought_and_reply()
        if not thought or not self._takes_reasoning_only_apart:
            return message
        both = dict.fromkeys(filter(None, [message.reasoning, message.reasoning_in_tags]))
        return message._replace(content=reply, reasoning="\n".join(both))

    @cached_property
    def _knows_developer(self) -> bool:
        return ANSWER in self._trial(*map(self._spelled, [Message("developer", ANSWER), ASKING]))

    @cached_property
    def _takes_reasoning_only_apart(self) -> bool:
        """Whether the template writes a message's `reasoning` field, but takes reasoning tags in content for text."""
        apart = (Message("assistant", ANSWER, REASON), Message("assistant", "", REASON, [CALL]))
        if not any(REASON in self.trial(message) for message in apart):
            return False
        within = f"{THINK}\n{REASON}\n{END_OF_THINKING}\n\n{ANSWER}"
        plain, tagged = (self.trial(answer := Message("assistant", text), ASKING, answer) for text in (ANSWER, within))
        return tagged == plain.replace(ANSWER, within)

    def check_shows_all(self, conversation: Conversation) -> None:
        """Refuses a message, tools or documents that the template would silently drop. Each kind is tried once."""
        messages = conversation.messages
        for at, message in enumerate(messages):
            before = messages[at - 1].role if at else None
            has_arguments = any(call["function"].get("arguments") for call in message.calls[-1:])
            keys = tuple(key for key in TEMPLATES_OWN_KEYS if message.extras.get(key))
            kind = before, message.role, bool(message.content), min(len(message.calls), 2), has_arguments, keys
            if kind not in self._kinds_shown:
                self._check_shows_message(conversation, at, keys)
                self._kinds_shown.add(kind)
        if conversation.tools and "tools" not in self._kinds_shown:
            self._check_shows("tools", conversation, conversation._replace(tools=()))
        if conversation.documents and "documents" not in self._kinds_shown:
            self._check_shows("documents", conversation, conversation._replace(documents=()))

    def _check_shows(self, name: str, conversation: Conversation, without: Conversation) -> None:
        stop = next(filter(None, conversation.answers()), len(conversation.messages))
        shown, hidden = (self.text(each.up_to(stop), asks_for_answer=True) for each in (conversation, without))
        if shown == hidden:
            raise DataError(
                f"the chat template leaves out this row's {name}. Give a chat_template that writes them, or leave them "
                f"out with optional_cols={{{name!r}: None}}"
            )
        self._kinds_shown.add(name)

    def _check_shows_message(self, conversation: Conversation, at: int, keys: Sequence[str]) -> None:
        messages, message = conversation.messages, conversation.messages[at]
        stop = next((later for later in conversation.answers() if later >= at), len(messages))

        def text_with(other: Message) -> str:
            changed = conversation.with_messages([*messages[:at], other, *messages[at + 1 : stop]])
            return self.text(changed, asks_for_answer=not message.is_answer)

        variants = {key: message._replace(extras={k: v for k, v in message.extras.items() if k != key}) for key in keys}
        if message.content:
            variants["content"] = message._replace(content=ANSWER)
        for call in message.calls[-1:]:
            # If changing the call's arguments, or else its name, changes no text, the template drops the call.
            other = {"arguments": {"key": ARGUMENT}} if call["function"].get("arguments") else {"name": ANSWER}
            changed_call = call | {"function": call["function"] | other}
            variants["tool_calls"] = message._replace(calls=[*message.calls[:-1], changed_call])
        for name in (name for name, variant in variants.items() if text_with(variant) == text_with(message)):
            what = f", of the role {message.role}" if name == "content" and not message.calls else f"'s {name}"
            raise DataError(
                f"the chat template leaves out message {at + 1}{what}. Give a chat_template that has it, or remove it"
            )


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}
