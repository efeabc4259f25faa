"""Keeps a row's text as text where it spells one of the chat template's control tokens.

Such a spelling gets a mark within it, so that neither the template nor the tokenizer knows it. The tokenizer then
takes the mark out again, before it cuts the text into ordinary tokens.
"""

import re
from collections.abc import Mapping
from typing import Any

from loaderspec._answer_ends import any_of
from loaderspec._errors import DataError
from loaderspec.datasets._chat.conversation import END_OF_THINKING, THINK, Conversation, Message

# The mark has only letters and digits, so that a template's filters do not change it.
MARK = "zq4k7w1x9j"
# Special tokens that are controls even if a template does not spell them: it may put a role's together from parts, and
# a tokenizer names only one of those that end a text.
_ROLE = re.compile("system|user|assistant")
_ROLE_OR_END = re.compile(rf"{_ROLE.pattern}|tool|(end|begin|start)_?of_?text|\beo[stm](\b|_)")
_DEEPEST = 64


class Controls:
    """The control tokens: the added ones that a template writes, and the tokenizer's own for start, end and padding.

    Other special tokens may have been added for the data to spell, and count only with `all_specials`.
    """

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], all_specials: bool) -> None:
        templates = tokenizer.chat_template or ""
        source = " ".join(templates.values()) if isinstance(templates, dict) else templates
        named = [token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)]
        written = " ".join([source, *named, *map(str, variables.values())])
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}

        def is_control(token: str) -> bool:
            if added[token]:
                return all_specials or token in written or bool(_ROLE_OR_END.search(token))
            # An added word or space is no control, wherever it stands.
            return token in written and not token.strip().isalnum()

        self.tokens = [token for token in added if token.strip() and is_control(token)]
        self.pattern = any_of(self.tokens)
        plain = [token for token in self.tokens if not (added[token] or all_specials or _ROLE.search(token))]
        # Tags such as `<tool_call>`, which are no special tokens, and which data spells around its calls and results.
        self._tag_pairs = [(tag, end) for tag in plain if tag != THINK and (end := f"</{tag[1:]}") in plain]
        self.other_specials = any_of(token for token in added.keys() - self.tokens if added[token])
        # A template that knows these cuts an answer at them, whether or not they are tokens.
        tags = [THINK, END_OF_THINKING] if END_OF_THINKING in source else []
        self._spellings = any_of([*self.tokens, *tags])
        self._starts = re.compile(f"(?={self._spellings.pattern}).", re.DOTALL)

    def as_text(self, text: str) -> str:
        """Puts the mark after the first character of each spelling. Most texts have none, which is quicker to find."""
        return self._starts.sub(lambda first: first[0] + MARK, text) if self._spellings.search(text) else text

    def in_conversation(self, conversation: Conversation) -> Conversation:
        """Marks every spelling in a conversation, except the tags around reasoning, calls and their results."""
        return conversation._replace(
            messages=list(map(self._in_message, conversation.messages)),
            tools=self._in_value(conversation.tools),
            documents=self._in_value(conversation.documents),
            variables=self._in_value(conversation.variables),
        )

    def _in_message(self, message: Message) -> Message:
        content = self._in_answer(message.content) if message.is_answer else self.as_text(message.content)
        for pair in self._tag_pairs if message.role != "user" else ():
            for tag in pair if all(tag in message.content for tag in pair) else ():
                content = content.replace(self.as_text(tag), tag)
        return message._replace(
            content=content,
            reasoning=self.as_text(message.reasoning),
            calls=self._in_value(message.calls),
            extras=self._in_value(message.extras),
        )

    def _in_answer(self, content: str) -> str:
        thought, tag, reply = content.partition(END_OF_THINKING)
        before, opening, inner = thought.partition(THINK)
        if tag and opening and not before.strip():
            return before + opening + self.as_text(inner) + tag + self.as_text(reply)
        # Where the prompt opens the reasoning, a model's answer only closes it.
        if tag and not opening and (thought.endswith("\n") or reply.startswith("\n")):
            return self.as_text(thought) + tag + self.as_text(reply)
        return self.as_text(content)

    def _in_value(self, value: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise DataError(f"this is nested over {_DEEPEST} deep. Correct or remove the row")
        if isinstance(value, Mapping):
            return {self._in_value(key): self._in_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._in_value(item, depth + 1) for item in value]
        return self.as_text(value) if isinstance(value, str) else value
