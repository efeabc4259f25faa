"""A chosen and a rejected answer to each prompt, for DPO and its like."""

import os
from collections.abc import Mapping
from typing import Any

from loaderspec._errors import refuse_idle_options
from loaderspec._records import TextOptions
from loaderspec._storage import Paths
from loaderspec.datasets._chat import ChatFiles, DialectOptions, Labeller, PairOptions, read_pair, stored_examples
from loaderspec.datasets._hub import Wanted
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

_SIDES = ["chosen_", "rejected_"]


@compared_on_resume(but=("tokenizer", "chat_template", "train"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    max_seq_len: int,
    prompt_col: str | int | None = "prompt",
    chosen_col: str | int = "chosen",
    rejected_col: str | int = "rejected",
    optional_cols: Mapping[str, str | int | None] | None = None,
    prompt_end: str | None = None,
    as_chat: bool | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_options: Mapping[str, Any] | None = None,
    parse_specials: bool | None = None,
    train: bool = True,
    bucket: bool = False,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    max_ragged_rows: int = 0,
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `input_ids`, `attention_mask` and `labels`, each as `chosen_…` and `rejected_…`. A row is one pair.

    Only the answers have labels. Rows are read as by `chat.spec`, which describes the arguments that are not listed.

    Args:
        prompt_col, chosen_col, rejected_col: The names or numbers of columns that do not have the usual names.
            `prompt_col=None` says that both answers begin with the prompt.
        prompt_end: The prompt's last words, where both answers are texts that begin with it. Transcripts of `Human:`
            and `Assistant:` need none, and "" says that there is no prompt.
    """
    refuse_idle_options("with prompt_col", prompt_end=prompt_end is not None and prompt_col not in ("prompt", None))
    usual = {"prompt": prompt_col, "chosen": chosen_col, "rejected": rejected_col}
    prompt, chosen, rejected = (None if column == name else column for name, column in usual.items())
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    files = ChatFiles(path, Wanted(None, train), reading, [prompt, chosen, rejected], optional_cols)
    labeller = Labeller(tokenizer, max_seq_len, "assistant", chat_template, template_options, parse_specials)
    dialect = DialectOptions(None, prompt, as_chat, has_template=bool(labeller.tokenizer.chat_template))
    pair = PairOptions(chosen, rejected, prompt_col is not None and prompt_end is None, prompt_end)
    examples = stored_examples(files, lambda row: read_pair(row, dialect, pair), _SIDES, labeller, [dialect, pair])
    # None is recorded as False. Where they give different rows, the hash of the ids tells them apart.
    examples.options = {"as_chat": bool(as_chat)}
    return examples.as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)
