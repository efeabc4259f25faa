"""Examples as ids, with a label on each token that carries loss."""

import copy
import os
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError, check_choice, check_count
from loaderspec.datasets._chat.examples import Completion, Conversation, Example
from loaderspec.datasets._chat.templates import Span, Template, read_template
from loaderspec.datasets._text import Encoder, special_spellings
from loaderspec.specs._batch import IGNORED
from loaderspec.specs._contract import digest

# Goes up whenever the same rows and options would give other ids or labels.
_LABELLING_VERSION = 1


class Written(NamedTuple):
    """An example as text: one for a conversation, and two for a prompt and its response."""

    example: Example
    texts: list[str]
    tagged: list[Span] | None = None


class Labelled(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    is_truncated: bool

    @property
    def has_target(self) -> bool:
        """Nothing comes before a first token to predict it from."""
        return bool((self.labels[1:] != IGNORED).any())


class Labeller:
    """`write`, then `tokenise` many at once, then `label`. With `train_on=None` it keeps only the prompts."""

    def __init__(
        self,
        tokenizer: Any,
        max_seq_len: int,
        train_on: str | None,
        chat_template: str | os.PathLike[str] | None,
        template_options: Mapping[str, Any] | None,
    ) -> None:
        self.encoder, self.limit = Encoder(tokenizer), check_count("max_seq_len", max_seq_len, least=2)
        if self.encoder.source is None:
            raise DataError(f"{self.encoder.name} is only a vocabulary. Give the model's Hugging Face tokenizer.")
        self.train_on, self._options = train_on, dict(template_options or {})
        if train_on is not None:
            check_choice("train_on", train_on, ("assistant", "last", "all"))
        if chat_template is not None:
            # The model carries this copy into its checkpoints, and so is later asked the way that it was taught.
            self.encoder.source = copy.deepcopy(self.encoder.source)
            self.encoder.source.chat_template = read_template(chat_template)
        self.tokenizer: Any = self.encoder.source
        self.template = Template(self.tokenizer, self._options)
        self._backend, self._special_tokens = self.encoder.backend(), special_spellings(self.tokenizer)

    @property
    def key(self) -> str:
        template = [self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self._options]
        return digest([_LABELLING_VERSION, self.encoder.key, template, self.limit, self.train_on])

    def write(self, example: Example) -> Written:
        if isinstance(example, Completion):
            written = Written(example, list(example))
        elif messages := example.messages if self.train_on else _asked(example):
            example = example._replace(messages=messages)
            self.template.check_shows_all(example)
            text, tagged = self.template.render(example, asks_for_answer=self.train_on is None)
            written = Written(example, [text], tagged)
        else:
            written = Written(example, [""], [])
        try:
            "".join(written.texts).encode()
        except UnicodeError:
            raise DataError(
                "this holds half of a surrogate pair, as a cut emoji leaves. Correct or remove it"
            ) from None
        return written

    def tokenise(self, written: Sequence[Written]) -> list[list[Any]]:
        """The `tokenizers.Encoding` of each text of each."""
        texts = [text for item in written for text in item.texts]
        encodings = iter(self._backend.encode_batch(texts, add_special_tokens=False))
        return [[next(encodings) for _ in item.texts] for item in written]

    def label(self, written: Written, encodings: list[Any]) -> Labelled:
        if isinstance(written.example, Completion):
            ids, targets = self._completed(*(encoding.ids for encoding in encodings))
        else:
            ids = encodings[0].ids
            targets = (
                self._targets(written.example, written, encodings[0]) if self.train_on in ("assistant", "last") else []
            )
        if self.train_on is None and not ids:
            raise DataError("there is no prompt to answer. Correct or remove the row")
        kept = np.array(ids[: self.limit] if self.train_on else ids[-self.limit :], np.int32)
        labels = np.full_like(kept, IGNORED)
        for start, stop in [(0, len(kept))] if self.train_on == "all" else targets:
            labels[start:stop] = kept[start:stop]
        return Labelled(kept, labels, len(ids) > self.limit)

    def spells_special_token(self, example: Example) -> bool:
        texts = example if isinstance(example, Completion) else [item.get("content") for item in example.messages]
        return any(self._special_tokens.search(text) for text in texts if isinstance(text, str))

    def _completed(self, prompt: list[int], response: list[int]) -> tuple[list[int], list[Span]]:
        prompt = prompt if prompt[: len(self._start)] == self._start else self._start + prompt
        if not response or self.train_on is None:
            return prompt, []
        if (end := self.tokenizer.eos_token_id) is None:
            raise DataError("a response must end in an end token, and the tokenizer has none. Set its eos_token")
        ids = prompt + response + [end] * (response[-1] != end)
        return ids, [(len(prompt), len(ids))]

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before any text."""
        encoding = self._backend.encode("a")
        return encoding.ids[: len(list(takewhile(bool, encoding.special_tokens_mask)))]

    def _targets(self, conversation: Conversation, written: Written, encoding: Any) -> list[Span]:
        """The tokens that overlap the chosen turns."""
        tokens, chars = range(min(len(encoding), self.limit)), encoding.token_to_chars
        spans = self._spans(conversation, written, up_to=chars(tokens[-1])[1]) if tokens else []
        return [
            (
                bisect_right(tokens, start, key=lambda at: chars(at)[1]),
                bisect_left(tokens, stop, key=lambda at: chars(at)[0]),
            )
            for start, stop in spans
            if start < stop
        ]

    def _spans(self, conversation: Conversation, written: Written, up_to: int) -> list[Span]:
        messages, tagged = conversation.messages, written.tagged
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        turns = answers[-1:] if self.train_on == "last" else answers
        turns = [at for at in turns if at >= conversation.first_answer and messages[at].get("weight", 1)]
        if tagged is not None and turns == answers:
            return tagged
        if tagged is not None and len(tagged) == len(answers):
            return [span for at, span in zip(answers, tagged) if at in turns]
        spans = list(self.template.spans(conversation, written.texts[0], turns, up_to))
        return spans if tagged is None else [tag for tag in tagged if any(a < tag[1] and tag[0] < b for a, b in spans)]


def _asked(conversation: Conversation) -> list[dict[str, Any]]:
    """Without the answer, if the row has one."""
    messages = list(conversation.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages
