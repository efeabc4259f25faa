"""Turns a conversation, or plain text and its completion, into ids with a label on each token that carries loss."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError, check_choice, check_count
from loaderspec._records import has_surrogate
from loaderspec._storage import Memo
from loaderspec._tokenizers import special_spellings
from loaderspec.datasets._chat.answers import Answers, Example, examples_of
from loaderspec.datasets._chat.controls import MARK, Controls
from loaderspec.datasets._chat.conversation import Completion, Conversation
from loaderspec.datasets._chat.templates import Template, read_template
from loaderspec.datasets._chat.tokenising import PieceTokenizer
from loaderspec.datasets._text import Encoder
from loaderspec.specs._batch import IGNORED
from loaderspec.specs._contract import digest

# Goes up whenever the same rows and options would give other ids or labels.
LABELLING_VERSION = 2
_TEMPLATES_KEPT = 64


class Written(NamedTuple):
    """An example as pieces of text, each of which carries loss or not.

    Attributes:
        is_plain: Whether it was joined without a template, and so still needs the tokenizer's start token.
        reference: For a prompt that is to be answered, the answer that its row has.
    """

    pieces: Sequence[str]
    are_taught: Sequence[bool]
    is_plain: bool = False
    reference: str = ""


class Labelled(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    is_truncated: bool
    reference: str = ""

    @property
    def has_target(self) -> bool:
        """Whether any token but the first has a label, since nothing comes before that one to predict it from."""
        return bool((self.labels[1:] != IGNORED).any())


class Labeller:
    """Makes ids and labels in three steps: `write` for each row, `pieces.ids` for many at once, and then `label`.

    Its arguments are those of `chat.spec`. With `train_on=None` it keeps only the prompts.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_seq_len: int,
        train_on: str | None,
        chat_template: str | os.PathLike[str] | None,
        template_options: Mapping[str, Any] | None = None,
        parse_specials: bool | None = None,
    ) -> None:
        check_choice("parse_specials", parse_specials, (None, True, False))
        self.encoder, self.limit = Encoder(tokenizer), check_count("max_seq_len", max_seq_len, least=2)
        if self.encoder.source is None:
            raise DataError(f"{self.encoder.name} is only a vocabulary. Give the model's Hugging Face tokenizer.")
        self.train_on, self.parse_specials = train_on, parse_specials
        self._variables = dict(template_options or {})
        if chat_template is not None:
            # The model carries this copy into its checkpoints, and so is later asked the way that it was taught.
            self.encoder.source = copy.deepcopy(self.encoder.source)
            self.encoder.source.chat_template = read_template(chat_template)
        self.tokenizer: Any = self.encoder.source
        self.controls = Controls(self.tokenizer, self._variables, all_specials=self.parse_specials is False)
        self._specials = special_spellings(self.tokenizer)
        self.pieces = PieceTokenizer(self.encoder, self.controls, self.limit)
        self._writers = Memo(_TEMPLATES_KEPT)

    @property
    def key(self) -> str:
        """A hash of the tokenizer, the template and the options. Saved states hold it, so its form is fixed."""
        template = [self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self._variables]
        return digest([1, self.encoder.key, template, self.limit, self.train_on])

    def writer_for(self, conversation: Conversation) -> Answers:
        """Returns the writer for a conversation, whose tools and variables may call for a template of their own."""
        kind = bool(conversation.tools), json.dumps(conversation.variables, default=str)
        return self._writers.get(kind, lambda: self._new_writer(*kind))

    def _new_writer(self, has_tools: bool, variables: str) -> Answers:
        return Answers(Template(self.tokenizer, self._variables | json.loads(variables), has_tools))

    def write(self, given: Conversation | Completion) -> Iterator[Written]:
        """Yields a row's examples. There is always one, even if it teaches nothing."""
        for written in [self._plain(given)] if isinstance(given, Completion) else self._templated(given):
            if has_surrogate("".join([*written.pieces, written.reference])):
                raise DataError("this holds half of a surrogate pair, as a cut emoji leaves. Correct or remove it")
            yield written

    def _plain(self, given: Completion) -> Written:
        if (end := self.tokenizer.eos_token) is None and self.train_on and given.response:
            raise DataError("a response must end in an end token, and the tokenizer has none. Set its eos_token")
        texts = [given.prompt, given.response.removesuffix(end or "")]
        # A prompt that opens with a control token has been through a template already.
        if not (self.controls.pattern.match(given.prompt) if self.parse_specials is None else self.parse_specials):
            texts = list(map(self.controls.as_text, texts))
        if self.train_on is None:
            return Written(texts[:1], [False], is_plain=True, reference=given.response)
        return Written([*texts, end if given.response else ""], [self.train_on == "all", True, True], is_plain=True)

    def _templated(self, conversation: Conversation) -> Iterator[Written]:
        conversation = conversation if self.parse_specials else self.controls.in_conversation(conversation)
        if not conversation.messages:
            yield Written([""], [False])
            return
        writer = self.writer_for(conversation)
        conversation = writer.template.adapted(conversation)
        writer.template.check_shows_all(conversation)
        if self.train_on is None:
            yield self._prompt(conversation, writer)
        elif self.train_on == "all":
            yield from self._all_taught(conversation, writer)
        else:
            yield from self._answers_taught(conversation, writer)

    def _prompt(self, conversation: Conversation, writer: Answers) -> Written:
        if not conversation.messages[-1].is_answer:
            return Written([writer.template.text(conversation, asks_for_answer=True)], [False])
        context, answer, _ = writer.exchange(conversation, len(conversation.messages) - 1)
        return Written([context], [False], reference=self._specials.sub("", answer).replace(MARK, ""))

    def _answers_taught(self, conversation: Conversation, writer: Answers) -> Iterator[Written]:
        messages = conversation.messages
        _refuse_flagged_questions(conversation, True, "Take the flag off, or set train_on='all'")
        answers = conversation.answers()[-1:] if self.train_on == "last" else conversation.answers()
        answers = [at for at in answers if at >= conversation.prompt_length and messages[at].is_taught is not False]
        for example in self._examples(conversation, answers, writer):
            yield Written([*example.texts, example.surplus], [False, True] * len(example.answers) + [False])

    def _all_taught(self, conversation: Conversation, writer: Answers) -> Iterator[Written]:
        """Yields a last example in which all carries loss, after any for reasoning that the template later drops."""
        messages, answers = conversation.messages, conversation.answers()
        _refuse_flagged_questions(conversation, False, "Take the flag off, or set train_on='assistant'")
        flagged = {at for at in answers if messages[at].is_taught is False}
        apart = [at for at in answers if at in flagged or messages[at].has_reasoning or at == answers[-1]]
        for example in self._examples(conversation, apart, writer):
            is_last = example.answers[-1:] == apart[-1:]
            if not is_last and flagged.intersection(example.answers):
                raise DataError(
                    "an answer is flagged to carry no loss, but the chat template rewrites it, so train_on='all' "
                    "cannot leave it out. Set train_on='assistant'"
                )
            are_taught = chain.from_iterable((is_last, at not in flagged) for at in example.answers)
            yield Written([*example.texts, example.surplus], [*are_taught, is_last])

    def _examples(self, conversation: Conversation, answers: list[int], writer: Answers) -> Iterator[Example]:
        """Yields examples until one is too long to teach anything. The last has any messages that follow its answer."""
        if not answers:
            yield Example([], [], writer.template.text(conversation))
        for example in examples_of(conversation, answers, writer):
            if example.answers[-1] == answers[-1] < len(conversation.messages) - 1:
                whole, taught = writer.template.text(conversation), "".join(example.texts)
                example = example._replace(surplus=whole[len(taught) :]) if whole.startswith(taught) else example
            yield example
            # A template may shorten the turns before a new question, but it never does so again.
            follows_question = conversation.messages[example.answers[0] - 1].role == "user"
            if follows_question and example.answers[-1] != answers[-1] and self.pieces.fills_limit(example.texts[0]):
                return

    def label(self, written: Written, ids_by_piece: list[list[int]]) -> Labelled:
        self.pieces.check_stays_text(written.pieces, ids_by_piece)
        first, *others = ids_by_piece
        if written.is_plain and first[: len(self.encoder.start_ids)] != self.encoder.start_ids:
            first = self.encoder.start_ids + first
        ids = np.array([*first, *chain.from_iterable(others)], np.int32)
        if self.train_on is None and not len(ids):
            raise DataError("there is no prompt to answer. Correct or remove the row")
        is_taught = np.repeat(written.are_taught, [len(first), *map(len, others)])
        kept = slice(self.limit) if self.train_on else slice(-self.limit, None)
        return Labelled(ids[kept], np.where(is_taught, ids, IGNORED)[kept], len(ids) > self.limit, written.reference)


def _refuse_flagged_questions(conversation: Conversation, flag: bool, remedy: str) -> None:
    """Refuses this loss flag on a turn that is no answer, since such turns cannot be found in a template's text."""
    for number, message in enumerate(conversation.messages, 1):
        if message.is_taught is flag and not message.is_answer:
            raise DataError(
                f"message {number} is no answer, but is flagged to carry {'' if flag else 'no '}loss. {remedy}"
            )
