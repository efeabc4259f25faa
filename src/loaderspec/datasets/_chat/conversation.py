"""The two forms that every dialect is read into: a conversation, or a plain text and its completion."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

THINK, END_OF_THINKING = "<think>", "</think>"


class Message(NamedTuple):
    """One turn of a conversation.

    Attributes:
        reasoning: An answer's reasoning, if the row has it in a field of its own. Otherwise `content` may open with it.
        calls: Tool calls, each with a `function` that has a `name` and any `arguments` as an object.
        is_taught: False for an answer that is flagged to carry no loss. True for any turn that is flagged to carry it.
        extras: Any other keys, such as `tool_call_id`, which go to the template as they are.
    """

    role: str
    content: str = ""
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()
    is_taught: bool | None = None
    extras: Mapping[str, Any] = {}

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant"

    @property
    def said(self) -> tuple[object, ...]:
        """The parts by which two messages are compared: all but the loss flag and the extra keys."""
        return self.role, self.content, self.reasoning, self.calls

    @property
    def has_reasoning(self) -> bool:
        return self.is_answer and (bool(self.reasoning) or END_OF_THINKING in self.content)

    def thought_and_reply(self) -> tuple[str, str]:
        """Cuts the content after its reasoning, which keeps its tags and the blank lines that follow them."""
        if not self.is_answer or END_OF_THINKING not in self.content:
            return "", self.content
        reply = self.content.rpartition(END_OF_THINKING)[2].lstrip("\n")
        return self.content[: len(self.content) - len(reply)], reply

    @property
    def reasoning_in_tags(self) -> str:
        """The reasoning that the content opens with, less its tags."""
        return self.thought_and_reply()[0].strip().removeprefix(THINK).removesuffix(END_OF_THINKING).strip()

    def has_reasoning_in(self, text: str) -> bool:
        return self.reasoning.strip() in text and self.reasoning_in_tags in text


class Conversation(NamedTuple):
    """Messages, and what else a chat template is given with them.

    Attributes:
        variables: The row's own variables for the template, such as `enable_thinking`.
        prompt_length: How many messages at the start are the prompt, and carry no loss even if they are answers.
    """

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    documents: Sequence[dict[str, Any]] = ()
    variables: Mapping[str, Any] = {}
    prompt_length: int = 0

    def with_messages(self, messages: Sequence[Message]) -> "Conversation":
        return self._replace(messages=messages)

    def up_to(self, stop: int) -> "Conversation":
        return self.with_messages(self.messages[:stop])

    def answers(self) -> list[int]:
        """Returns the positions of the assistant's messages."""
        return [at for at, message in enumerate(self.messages) if message.is_answer]


class Completion(NamedTuple):
    """Two texts that are joined as they are, without a template."""

    prompt: str
    response: str
