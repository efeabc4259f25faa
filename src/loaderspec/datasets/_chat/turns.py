"""LLM Foundry's labelling: each turn's prompt and response are tokenised apart, and then joined."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError, check_choice, listing
from loaderspec.datasets._chat.conversation import Conversation, Message
from loaderspec.datasets._chat.labelling import Labelled, Labeller
from loaderspec.datasets._chat.messages import messages_of
from loaderspec.specs._batch import IGNORED

CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# A prompt's ids, and its response's.
Turn = tuple[list[int], list[int]]


def _stored_tokens(row: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns a tokenised row's ids and labels, less padding, and whether it has a label for each id.

    If it has not, the ids are a prompt and the labels its response, as Foundry stores them.
    """

    def array(cell: Any) -> np.ndarray:
        return np.frombuffer(cell, np.int64) if isinstance(cell, bytes) else np.array(cell, np.int64)

    ids, labels = array(row["input_ids"]), array(row["labels"])
    are_aligned = ids.shape == labels.shape and bool(((labels == ids) | (labels == IGNORED)).all())
    if row.get("attention_mask") is not None and len(is_real := array(row["attention_mask"]) != 0) == len(ids):
        ids, labels = ids[is_real], labels[is_real] if are_aligned else labels
    return ids, labels, are_aligned


def stored_example(row: Mapping[str, Any], labeller: Labeller) -> Labelled | None:
    """Returns the row as it is stored if it already has a label for each of its ids, and otherwise None."""
    if "turns" in row or not {"input_ids", "labels"} <= row.keys():
        return None
    ids, labels, are_aligned = _stored_tokens(row)
    if not are_aligned:
        return None
    limit = labeller.limit
    return Labelled(ids[:limit].astype(np.int32), labels[:limit].astype(np.int32), len(ids) > limit)


def turns_of(row: Mapping[str, Any], labeller: Labeller, targets: "Targets") -> list[Turn]:
    """Returns a row's tokenised turns. For predicting, the last response may be empty."""
    if labeller.train_on is None and not isinstance(row.get("response") or row.get("completion"), str):
        row = {**row, "response": ""}
    tokenizer, response = labeller.tokenizer, next((name for name in ("response", "completion") if name in row), None)
    if "turns" in row:
        return [(list(turn["input_ids"]), list(turn["labels"])) for turn in row["turns"]]
    if {"input_ids", "labels"} <= row.keys():
        ids, labels, are_aligned = _stored_tokens(row)
        if are_aligned and labeller.train_on is None:
            # The prompt ends where the last run of labels begins.
            starts = np.flatnonzero(np.diff(labels != IGNORED, prepend=True) & (labels != IGNORED))
            ids = ids[: starts[-1]] if len(starts) else ids
        return [(list(ids), list(labels[labels != IGNORED]))]
    if "messages" in row:
        texts = _texts_of(messages_of(row["messages"]), labeller, targets)
        return [_tokenised(tokenizer, *turn, with_specials=False) for turn in texts]
    if "prompt" not in row or response is None:
        raise DataError(f"it has {listing(row)}, not messages, or a prompt and a response. Give a preprocessing_fn")
    if not isinstance(row["prompt"], str) or not isinstance(row[response], str):
        raise DataError(f"its prompt or its {response} is not text. Correct or remove the row")
    prompt, answer = _tokenised(tokenizer, row["prompt"], row[response], with_specials=True)
    return [(prompt, answer[prompt[:1] == answer[:1] == [tokenizer.bos_token_id] :])]


def prompt_of(turns: list[Turn], labeller: Labeller) -> Labelled:
    """Returns all before the last response, with that response as the reference. A long prompt loses its start."""
    limit, reference = labeller.limit, labeller.tokenizer.decode(turns[-1][1], skip_special_tokens=True)
    ids = [token for part in [part for turn in turns for part in turn][:-1] for token in part]
    kept = np.array(ids[-limit:], np.int32)
    return Labelled(kept, np.full_like(kept, IGNORED), len(ids) > limit, reference)


def _tokenised(tokenizer: Any, prompt: str, response: str, with_specials: bool) -> Turn:
    found = tokenizer(prompt, text_target=response, add_special_tokens=with_specials, verbose=False)
    return found["input_ids"], found["labels"]


def _texts_of(messages: list[Message], labeller: Labeller, targets: "Targets") -> list[tuple[str, str]]:
    if labeller.train_on is None and not any(message.is_answer for message in messages[-1:]):
        messages = [*messages, Message("assistant")]
    if len(messages) < 2 or not messages[-1].is_answer:
        raise DataError("a conversation must end with the assistant's answer. Correct or remove the row")
    conversation = Conversation(messages)
    template = labeller.writer_for(conversation).template
    template.check_shows_all(conversation)
    texts, before = [], ""
    for at in conversation.answers():
        asked = template.text(conversation.up_to(at), asks_for_answer=True)
        answered, message = template.text(conversation.up_to(at + 1)), messages[at]
        if not (asked.startswith(before) and answered.startswith(asked)):
            raise DataError("the chat template cannot be cut into turns: it rewrites earlier ones. Use chat.spec")
        texts.append((asked[len(before) :], answered[len(asked) :]))
        before = answered
        if labeller.train_on and (targets.every_response or at == len(messages) - 1):
            _check_is_taught_whole(message, at, texts[-1][1])
    return texts


def _check_is_taught_whole(message: Message, at: int, text: str) -> None:
    if message.is_taught is False:
        raise DataError(
            f"message {at + 1} is flagged to carry no loss, which Foundry's loader cannot do. Use chat.spec"
        )
    if not message.has_reasoning_in(text):
        raise DataError(f"the chat template leaves out message {at + 1}'s reasoning. Use chat.spec, which keeps it")


class Targets(NamedTuple):
    """Says which parts of a conversation carry loss. A prompt does if it has at least `shortest_prompt` tokens."""

    shortest_prompt: float
    every_response: bool
    encoder_decoder: bool

    @classmethod
    def of(cls, prompts: str, responses: str, encoder_decoder: bool) -> "Targets":
        prompts, responses = prompts.lower(), responses.lower()
        check_choice("target_responses", responses, ("last", "all"))
        length = re.fullmatch(r"length>=(\d+)", prompts)
        if not length and prompts not in ("none", "all"):
            raise DataError(f"target_prompts is {prompts!r}. Give none, all, or one such as length>=50.")
        if encoder_decoder and (prompts, responses) != ("none", "last"):
            raise DataError("An encoder-decoder learns only the last response. Leave out the target options.")
        return cls(
            int(length[1]) if length else {"none": np.inf, "all": 0}[prompts], responses == "all", encoder_decoder
        )

    def joined(self, turns: list[Turn], end: int, limit: int) -> Labelled:
        *earlier, (prompt, response) = turns
        response = response + [end] * (response[-1] != end)
        if self.encoder_decoder:
            sides = [[token for turn in earlier for part in turn for token in part] + prompt, response]
            cut = (side if len(side) <= limit else [*side[: limit - 1], end] for side in sides)
            ids, labels = (np.array(side, np.int32) for side in cut)
            return Labelled(ids, labels, max(map(len, sides)) > limit)
        parts = []
        for at, (asked, answer) in enumerate([*earlier, (prompt, response)]):
            parts += [(asked, len(asked) >= self.shortest_prompt), (answer, self.every_response or at == len(earlier))]
        ids = np.concatenate([part for part, _ in parts]).astype(np.int32)
        labels = np.where(
            np.repeat([is_target for _, is_target in parts], [len(part) for part, _ in parts]), ids, IGNORED
        )
        return Labelled(ids[:limit], labels[:limit], len(ids) > limit)
