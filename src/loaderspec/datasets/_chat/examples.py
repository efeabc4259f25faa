"""Cuts a conversation into the fewest examples that put each answer after the very text a model would see before it.

Answers share an example for as long as the template only appends. Where it rewrites earlier turns, the next begins.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loaderspec.datasets._chat.answers import Answers
from loaderspec.datasets._chat.conversation import Conversation

# How many answers are written from one abridged copy of a long conversation.
_ANSWERS_AT_ONCE = 8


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
