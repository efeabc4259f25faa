"""Reads a row of any dialect as a prompt with a chosen and a rejected answer."""

import os
import re
from typing import NamedTuple

from loaderspec._errors import DataError, listing
from loaderspec._records import ColumnKey
from loaderspec.datasets._chat.cells import Row
from loaderspec.datasets._chat.columns import CHOSEN, REJECTED, leaving_out, refuse_media, repeats
from loaderspec.datasets._chat.conversation import Completion, Conversation, Message
from loaderspec.datasets._chat.dialects import DialectOptions, Request, Said, answered, request_in, said_in
from loaderspec.datasets._chat.messages import REASONING_KEYS

# Anthropic's transcripts name the speaker before each turn.
_SPEAKER, _BEFORE_ANSWER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?"), "\n\nAssistant:"


class PairOptions(NamedTuple):
    """The options of `preference.spec` that say where the answers are. Without `has_prompts`, they hold the prompt."""

    chosen_col: ColumnKey | None
    rejected_col: ColumnKey | None
    has_prompts: bool
    prompt_end: str | None


def read_pair(row: Row, options: DialectOptions, pair: PairOptions) -> list[Conversation | Completion]:
    """Returns the prompt with the chosen answer, and the prompt with the rejected one."""
    refuse_media(row)
    for name in row.filled(REASONING_KEYS):
        raise DataError(f"its {name!r} may belong to either answer. Put it in that one, or {leaving_out(name)}")
    chosen = _side(row, pair.chosen_col, CHOSEN, "chosen_col", options)
    rejected = _side(row, pair.rejected_col, REJECTED, "rejected_col", options)
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen and not chosen[0].is_answer:
        asked, answers = _cut_conversations(row, chosen, rejected)
        if pair.has_prompts:
            _refuse_other_prompt(row, str(options.prompt_col or "prompt"), asked.prompt)
    elif pair.has_prompts and (found := _prompt_in(row, options, chosen)) is not None:
        asked, answers = found, [chosen, rejected]
    elif isinstance(chosen, str) and isinstance(rejected, str):
        asked, answers = _cut_texts(row, chosen, rejected, options.is_chat(not pair.has_prompts), pair.prompt_end)
    else:
        raise DataError("there is no prompt. Name its column in prompt_col")
    asked = asked._replace(is_chat=asked.is_chat or isinstance(chosen, list) or isinstance(rejected, list))
    return [_with_prompt_unscored(answered(asked, answer), answer) for answer in answers]


def _side(row: Row, column: ColumnKey | None, usual: tuple[str, ...], option: str, options: DialectOptions) -> Said:
    column = next(iter(row.filled(usual) or row.present(usual)), None) if column is None else column
    if column is None:
        raise DataError(f"there is no column {usual[0]!r}. The columns are: {listing(row.cells)}. Name one in {option}")
    return said_in(row.required(column), row, column, options, is_side=True)


def _prompt_in(row: Row, options: DialectOptions, chosen: Said) -> Request | None:
    if (asked := request_in(row, options)) is None or not asked.is_whole:
        return asked
    _refuse_other_prompt(row, "prompt", asked.prompt)
    # Many files' `messages` end with the chosen answer.
    return asked.without_answer(chosen)


def _with_prompt_unscored(side: Conversation | Completion, answer: Said) -> Conversation | Completion:
    """Marks all before `answer` as the prompt. Earlier answers are the same on both sides, and so are not scored."""
    if isinstance(side, Completion):
        return side
    return side._replace(prompt_length=len(side.messages) - (len(answer) if isinstance(answer, list) else bool(answer)))


def _cut_conversations(row: Row, chosen: list[Message], rejected: list[Message]) -> tuple[Request, list[Said]]:
    """Cuts two whole conversations into a prompt, which is the messages that they share, and two answers."""
    alike = [one.said == two.said for one, two in zip(chosen, rejected)]
    shared = min([*alike, False].index(False), len(chosen) - 1)
    if rejected and not (shared and all(side[shared].is_answer for side in (chosen, rejected) if shared < len(side))):
        raise DataError("chosen and rejected ask different things, so they answer no one prompt. Correct the row")
    return Request(row, chosen[:shared], is_chat=True), [chosen[shared:], rejected[shared:]]


def _refuse_other_prompt(row: Row, column: str, shared: Said) -> None:
    prompt = said_in(row.get(column), row, column, DialectOptions())
    if not all(repeats(shared, part) for part in ([prompt] if isinstance(prompt, str) else prompt)):
        raise DataError(
            f"its {column!r} is not in its conversation. Name the column to read in prompt_col, or give None if chosen "
            "and rejected hold all"
        )


def _cut_texts(
    row: Row, chosen: str, rejected: str, is_chat: bool, prompt_end: str | None
) -> tuple[Request, list[Said]]:
    """Cuts two texts after their prompt. Their common start will not do, since both answers may begin alike."""
    shared = os.path.commonprefix([chosen, rejected])
    if prompt_end is None and _SPEAKER.match(shared) and _BEFORE_ANSWER in shared and is_chat:
        return _cut_conversations(row, _turns(chosen), _turns(rejected))
    end = _BEFORE_ANSWER if prompt_end is None else prompt_end
    if end not in shared or (is_chat and not end):
        raise DataError(
            "there is no prompt, and where it ends within the two texts cannot be known. Name its column in "
            "prompt_col, or give its last words in prompt_end"
        )
    cut = shared.rindex(end) + len(end) if end else 0
    return Request(row, chosen[:cut], is_chat), [chosen[cut:], rejected[cut:]]


def _turns(transcript: str) -> list[Message]:
    _, *parts = _SPEAKER.split(transcript)
    return [
        Message("user" if speaker == "Human" else "assistant", text) for speaker, text in zip(parts[::2], parts[1::2])
    ]
