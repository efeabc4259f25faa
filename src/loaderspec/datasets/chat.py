"""Conversations, or prompts with their responses, for fine-tuning a causal model."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from loaderspec._errors import DataError, check_choice, refuse_idle_options
from loaderspec._records import TextOptions
from loaderspec._storage import Paths
from loaderspec.datasets import packed
from loaderspec.datasets._chat import ChatFiles, DialectOptions, Labeller, read_chat, stored_examples
from loaderspec.datasets._hub import Wanted
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]


@compared_on_resume(but=("tokenizer", "chat_template", "train"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    max_seq_len: int,
    messages_col: str | int = "messages",
    prompt_col: str | int | None = None,
    response_col: str | int | None = None,
    optional_cols: Mapping[str, str | int | None] | None = None,
    train_on: Literal["assistant", "last", "all"] = "assistant",
    pack: bool = False,
    as_chat: bool | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_options: Mapping[str, Any] | None = None,
    parse_specials: bool | None = None,
    prompts_only: bool = False,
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
    """Batches of `input_ids`, `attention_mask` and `labels`, which are -100 outside the turns that are trained on.

    Args:
        path: Tables of any format, a saved Hugging Face dataset, or MDS. Each row may be of another dialect.
        tokenizer: A Hugging Face tokenizer or its name.
        max_seq_len: A longer row loses its end. Rows that are left with no target are skipped. Both are counted.
        messages_col, prompt_col, response_col: The names or numbers of columns that do not have the usual names.
        optional_cols: Maps the usual name of another column, such as `system` or `label`, to its name in your data, or
            to None to ignore that column.
        train_on: The tokens that carry loss: those of every assistant's turn, of only the last, or all.
        pack: Whether to put several examples in each row, as `packed.spec` does.
        as_chat: Whether a prompt and its response go through the template, or are joined as they are and end in EOS.
            By default they go through it, unless the prompt's column is called `prompt` or is named in `prompt_col`.
        chat_template: Jinja text or its file, in place of the tokenizer's.
        template_options: Variables for the template, such as `enable_thinking`.
        parse_specials: True reads text that spells a control token as that token, and False as text. By default it is
            text, unless it is in a plain prompt that opens with such a token, or in that prompt's response.
        prompts_only: True, for generating, gives every row up to where its last answer would begin, and no labels.
        train: False takes the held-out split of a saved dataset that has several.
        bucket, max_tokens: They batch rows by length, as in `translation.spec`.
        encoding, max_ragged_rows, header, separator, quoting: How text files are read, as in `tabular.spec`.
    """
    check_choice("train_on", train_on, ("assistant", "last", "all"))
    if pack and prompts_only:
        raise DataError("Packed prompts cannot be answered. Give pack or prompts_only, not both.")
    refuse_idle_options("with pack=True", bucket=pack and bucket, max_tokens=pack and max_tokens is not None)
    refuse_idle_options("with prompt_col", messages_col=messages_col != "messages" and prompt_col is not None)
    named = None if messages_col == "messages" else messages_col
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    wanted = Wanted(None, train, labelled=not prompts_only)
    files = ChatFiles(path, wanted, reading, [named, prompt_col, response_col], optional_cols)
    taught = None if prompts_only else train_on
    labeller = Labeller(tokenizer, max_seq_len, taught, chat_template, template_options, parse_specials)
    dialect = DialectOptions(named, prompt_col, as_chat, has_template=bool(labeller.tokenizer.chat_template))
    read = partial(read_chat, options=dialect, response_col=response_col, is_to_answer=prompts_only)
    examples = stored_examples(files, lambda row: [read(row)], [""], labeller, [dialect, response_col])
    unpacked = examples.as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)
    made = packed.spec(unpacked, max_seq_len=max_seq_len) if pack else unpacked
    # None is recorded as False. Where they give different rows, the hash of the ids tells them apart.
    made.dataset.options = {**made.dataset.options, "as_chat": bool(as_chat)}
    return made
