"""Conversations, or prompts with their responses, for fine-tuning a causal model."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from loaderspec._errors import DataError, check_choice, listing, refuse_idle_options
from loaderspec._formats import TABLE_SUFFIXES, RecordReader, TextOptions, match_column
from loaderspec._storage import File, Paths, find_split_files
from loaderspec.datasets import packed
from loaderspec.datasets._chat import Columns, Examples, Labeller, read_conversation, read_response, store_examples
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]


@compared_on_resume(but=("tokenizer", "chat_template"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    max_seq_len: int,
    messages_col: str | int = "messages",
    prompt_col: str | int | None = None,
    response_col: str | int | None = None,
    train_on: Literal["assistant", "last", "all"] = "assistant",
    pack: bool = False,
    as_chat: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    template_options: Mapping[str, Any] | None = None,
    prompts_only: bool = False,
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
        tokenizer: A Hugging Face tokenizer or its name.
        max_seq_len: A longer row loses its end. Rows that are left with no target are skipped. Both are counted.
        messages_col: Lists of OpenAI's `role` and `content`, or of ShareGPT's `from` and `value`, whose column
            `conversations` is found too. They go through the tokenizer's chat template.
        prompt_col, response_col: In place of messages. Two texts are tokenised apart, joined, and end in EOS.
            A file without messages is searched for `prompt`, and `response` or `completion`.
        train_on: Every turn of the assistant's, only the last, or all tokens.
        pack: Several examples to a row, as `packed.spec` gives them.
        as_chat: A prompt and its response become a user's and an assistant's turn, and go through the template.
        chat_template: Jinja text or its file, in place of the tokenizer's.
        template_options: Variables for the template, such as `enable_thinking`.
        prompts_only: For generating: every row up to where its last answer would begin, and no labels.
        header, separator, quoting: For CSV and TSV files. They overrule what is found, as in `tabular.spec`.
    """
    check_choice("train_on", train_on, ("assistant", "last", "all"))
    if pack and prompts_only:
        raise DataError("Packed prompts cannot be answered. Give pack or prompts_only, not both.")
    if (prompt_col is None) != (response_col is None) and not (prompts_only and response_col is None):
        raise DataError("A prompt needs its response. Give both prompt_col and response_col, or neither.")
    refuse_idle_options("with pack=True", bucket=pack and bucket, max_tokens=pack and max_tokens is not None)
    refuse_idle_options("with prompt_col", messages_col=messages_col != "messages" and prompt_col is not None)
    files = find_split_files(path, TABLE_SUFFIXES)
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    reading.refuse_unless_delimited(files)
    if prompt_col is None and messages_col == "messages":
        messages_col, prompt_col, response_col = _known_columns(files[0], reading, prompts_only)
    refuse_idle_options("without prompt_col", as_chat=as_chat and prompt_col is None)
    labeller = Labeller(tokenizer, max_seq_len, None if prompts_only else train_on, chat_template, template_options)
    if prompt_col is None:
        columns, read = Columns([messages_col], []), partial(read_conversation)
    else:
        columns = Columns([prompt_col] if prompts_only or response_col is None else [prompt_col, response_col], [])
        read = partial(read_response, as_chat=as_chat)
    store = store_examples(files, reading, columns, read, [""], labeller, [prompt_col is None, as_chat])
    examples = Examples(store, [""], labeller, bucket, max_tokens).as_spec(shuffle=shuffle, drop_last=drop_last)
    return packed.spec(examples, max_seq_len=max_seq_len) if pack else examples


def _known_columns(file: File, reading: TextOptions, prompts_only: bool) -> tuple[str, str | None, str | None]:
    """The file's `messages_col`, `prompt_col` and `response_col`."""
    known = ["messages", "conversations", "prompt", "response", "completion"]
    names = RecordReader(reading).column_names(file, known)
    found = [name for name in known if match_column(name, names)]
    if not names or found[:1] in (["messages"], ["conversations"]):
        return next(iter(found), "messages"), None, None
    if found[:1] == ["prompt"] and (prompts_only or len(found) == 2):
        return "messages", "prompt", found[-1]
    raise DataError(
        f"{file} has no column 'messages'. Its columns are: {listing(names)}. Name one in messages_col, or two in "
        "prompt_col and response_col."
    )
