"""Cuts a template's text into what a model sees before an answer, and what it must then write.

A conversation becomes the fewest examples that put each answer after the very text that a model would see before it.
Answers share an example for as long as the template only appends. Where it rewrites earlier turns, the next begins.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from loaderspec._answer_ends import AnswerEnd, answer_end
from loaderspec._errors import DataError
from loaderspec.datasets._chat.conversation import END_OF_THINKING, THINK, Conversation, Message
from loaderspec.datasets._chat.templates import ANSWER, ASKING, CALL, QUESTION, REASON, Template

_OPEN_REASONING = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$")
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]]*$")
_ANSWERING, _CALLING = Message("assistant", ANSWER), Message("assistant", calls=[CALL])
# How many answers are written from one abridged copy of a long conversation.
_ANSWERS_AT_ONCE = 8


class Exchange(NamedTuple):
    """The text before an answer, the answer with its end token, and what the template adds after that token."""

    context: str
    answer: str
    surplus: str


class Answers:
    """Writes answers with one template.

    The context is always the template's own prompt for generating. The answer is what the template adds to that
    prompt. Where it writes a finished answer otherwise than a model would, the answer is put together here.
    """

    def __init__(self, template: Template) -> None:
        self.template = template

    def exchange(self, conversation: Conversation, at: int) -> Exchange:
        message = conversation.messages[at]
        whole = self.template.text(conversation.up_to(at + 1))
        context = (
            self.template.text(conversation.up_to(at), asks_for_answer=True) if at else self._opening(conversation)
        )
        answer = whole[len(context) :]
        if not (whole.startswith(context) and self._has_its_reasoning(context, answer, message)):
            answer = self._put_together(context, message)
        end = self._end_of_call if message.calls else self._end
        surplus = end.surplus if answer.endswith(end.surplus) else ""
        return Exchange(context, answer.removesuffix(surplus) + end.lacking, surplus)

    def _opening(self, conversation: Conversation) -> str:
        """Returns the context of an answer that comes first, which a template cannot write without any message."""
        before_words = self.template.text(conversation.with_messages([_ANSWERING])).partition(ANSWER)[0]
        return (
            before_words.removesuffix(self._alone(_ANSWERING).partition(ANSWER)[0]) + self._prompt[len(self._header) :]
        )

    def _has_its_reasoning(self, context: str, answer: str, message: Message) -> bool:
        opening, closing = (tag.strip() for tag in self._tags)
        if self._is_reasoning(context) and (closing not in answer or answer.lstrip().startswith(opening)):
            return False
        if message.reasoning and not self._writes_reasoning[bool(message.calls)]:
            return False
        keeps_tags = END_OF_THINKING in answer or END_OF_THINKING not in message.content
        return keeps_tags and message.has_reasoning_in(answer)

    def _is_reasoning(self, context: str) -> bool:
        """Whether a prompt ends with the tag that opens the answer's reasoning."""
        opening = self._tags[0].strip()
        return bool(opening) and context[-len(opening) - 8 :].rstrip().endswith(opening)

    def _put_together(self, context: str, message: Message) -> str:
        (opening, closing), (thought, reply) = self._tags, message.thought_and_reply()
        thought = (opening + message.reasoning + closing if message.reasoning else "") + thought
        rest = self._alone(message._replace(content=reply, reasoning=""))
        no_reasoning = re.match(rf"\s*({re.escape(opening.strip())})?\s*{re.escape(closing.strip())}\s*", rest)
        if not thought:
            return closing + rest if self._is_reasoning(context) and not no_reasoning else rest
        if self._is_reasoning(context):
            space_in_prompt = context[len(context.rstrip()) :]
            thought = thought.lstrip().removeprefix(opening.strip()).removeprefix(space_in_prompt)
        if no_reasoning:
            return thought + rest[no_reasoning.end() :]
        space = self._alone(_ANSWERING).partition(ANSWER)[0]
        # A space that the template puts before any answer stays first.
        return space + thought + rest.removeprefix(space) if space.isspace() else thought + rest

    def _alone(self, message: Message) -> str:
        """Returns what the template writes for an answer after its header, when it follows a stand-in question."""
        text = self.template.text(Conversation([ASKING, message])).partition(QUESTION)[2]
        return text[len(_shared_start(self._header, text)) :]

    @cached_property
    def _prompt(self) -> str:
        """The text that the template puts between a question's words and the model's first token."""
        return self.template.trial(asks_for_answer=True).partition(QUESTION)[2]

    @cached_property
    def _header(self) -> str:
        """The start of `_prompt` that also stands before a finished answer."""
        return _shared_start(self._prompt, self.template.trial(_ANSWERING).partition(QUESTION)[2])

    @cached_property
    def _writes_reasoning(self) -> dict[bool, bool]:
        """Whether the template writes an answer's `reasoning` field, keyed by whether the answer has tool calls."""
        return {
            bool(item.calls): REASON in self.template.trial(item._replace(reasoning=REASON))
            for item in (_ANSWERING, _CALLING)
        }

    @cached_property
    def _tags(self) -> tuple[str, str]:
        """The texts that open and close an answer's reasoning."""
        if opened := _OPEN_REASONING.search(self._prompt):
            return opened[0], f"\n</{opened[1]}>\n\n"
        for message in _ANSWERING, _CALLING:
            plain = self.template.trial(message).partition(QUESTION)[2].removeprefix(self._header)
            before, found, after = (
                self.template.trial(message._replace(reasoning=REASON)).partition(QUESTION)[2].partition(REASON)
            )
            if found and before.startswith(self._header) and after.endswith(plain) and after != plain:
                return before.removeprefix(self._header), after.removesuffix(plain)
        return f"{THINK}\n", f"\n{END_OF_THINKING}\n\n"

    @cached_property
    def forbids_reasoning(self) -> bool:
        """Whether the prompt closes the reasoning before the answer begins, as it does with thinking turned off."""
        opening, closing = (tag.strip() for tag in self._tags)
        prompt = self._prompt.rstrip()
        return prompt.endswith(END_OF_THINKING) or (opening in prompt and prompt.endswith(closing))

    @cached_property
    def _end(self) -> AnswerEnd:
        before, found, after = self.template.trial(_ANSWERING).partition(ANSWER)
        if not found or QUESTION not in before or QUESTION in after:
            raise DataError(
                "the chat template cannot be cut into turns: it does not write a question, then its answer. Give "
                "another chat_template"
            )
        before_next = self.template.trial(_ANSWERING, ASKING).partition(ANSWER)[2].partition(QUESTION)[0]
        tokenizer = self.template.tokenizer
        if end := answer_end(after, before_next, tokenizer.get_added_vocab()):
            return end
        if tokenizer.eos_token is None:
            raise DataError(
                "the chat template ends an answer with no token, and the tokenizer has none. Set its eos_token"
            )
        return AnswerEnd(tokenizer.eos_token, lacking=tokenizer.eos_token)

    @cached_property
    def _end_of_call(self) -> AnswerEnd:
        """How a tool call ends. If an answer ends by opening the next message, a call ends by opening its result."""
        if not self._end.lacking:
            return self._end
        called = self.template.trial(_CALLING)
        answered = self.template.trial(_CALLING, Message("tool", REASON, extras={"tool_call_id": CALL["id"]}))
        found = answered.startswith(called) and answer_end(
            "", answered[len(called) :], self.template.tokenizer.get_added_vocab()
        )
        return found or self._end


def _shared_start(prompt: str, text: str) -> str:
    """Returns the start that a prompt and a text have in common, less any half of a tag at its end."""
    shared = os.path.commonprefix([prompt, text])
    return shared if shared == prompt else _UNFINISHED_TAG.sub("", shared)


class Example(NamedTuple):
    """Text in which some of a conversation's answers are taught.

    Attributes:
        answers: The places of those answers among the messages.
        texts: For each of them, the text since the answer before, and then its own.
        surplus: What the template writes after the last one.
    """

    answers: list[int]
    texts: list[str]
    surplus: str


def examples_of(conversation: Conversation, answers: Sequence[int], writer: Answers) -> Iterator[Example]:
    """Yields the examples that teach the answers at these positions.

    Writing a whole conversation for each answer takes quadratic time, so long ones are abridged. Each example is then
    compared with the unabridged text, and is made again from that if it differs.
    """
    unabridged = set(answers[:_ANSWERS_AT_ONCE])
    for example in _examples(conversation, answers, writer, _ANSWERS_AT_ONCE):
        if example.answers[-1] in unabridged:
            yield example
            continue
        first, last = (writer.exchange(conversation, at) for at in (example.answers[0], example.answers[-1]))
        texts = [first.context, *example.texts[1:]]
        if "".join(texts) == last.context + last.answer:
            yield example._replace(texts=texts)
        else:
            yield from _examples(conversation, example.answers, writer, len(example.answers))


def _examples(conversation: Conversation, answers: Sequence[int], writer: Answers, at_once: int) -> Iterator[Example]:
    messages, example = conversation.messages, None
    opening = next((at for at in conversation.answers() if at and messages[at - 1].role == "user"), len(messages))
    for start in range(0, len(answers), at_once):
        # The abridged copy leaves out the turns between the first question and the answer that precedes these.
        stop = answers[start : start + at_once][-1] + 1
        omitted = max(0, answers[start - 1] - opening) if start else 0
        abridged = conversation.with_messages([*messages[: min(opening, stop)], *messages[opening + omitted : stop]])
        so_far = "".join(writer.exchange(abridged, answers[start - 1] - omitted)[:2]) if start else ""
        for at in answers[start : start + at_once]:
            context, answer, surplus = writer.exchange(abridged, at - omitted)
            if example is None or not context.startswith(so_far):
                yield from [example] if example else []
                example, so_far = Example([], [], surplus), ""
            example.answers.append(at)
            example.texts.extend([context[len(so_far) :], answer])
            example, so_far = example._replace(surplus=surplus), context + answer
    yield from [example] if example else []
