"""A chosen and a rejected answer to each prompt, for DPO and its like."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from loaderspec._formats import TABLE_SUFFIXES, TextOptions
from loaderspec._storage import Paths, find_split_files
from loaderspec.datasets._chat import Columns, Examples, Labeller, read_pair, store_examples
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

_SIDES = ["chosen_", "rejected_"]


@compared_on_resume(but=("tokenizer", "chat_template"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    max_seq_len: int,
    prompt_col: str | None = "prompt",
    chosen_col: str | int = "chosen",
    rejected_col: str | int = "rejected",
    as_chat: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    template_options: Mapping[str, Any] | None = None,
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

    Cells hold text or messages, which are read as `chat.spec` reads them. Only the answers have labels.

    Args:
        prompt_col: With None, the prompt is the words that both texts begin with. Whole conversations need none.
        as_chat: Texts become a user's and an assistant's turn, and go through the chat template.
        header, separator, quoting: For CSV and TSV files. They overrule what is found, as in `tabular.spec`.
    """
    files = find_split_files(path, TABLE_SUFFIXES)
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    reading.refuse_unless_delimited(files)
    labeller = Labeller(tokenizer, max_seq_len, "assistant", chat_template, template_options)
    columns = Columns([chosen_col, rejected_col], [] if prompt_col is None else [prompt_col])
    read = partial(read_pair, as_chat=as_chat, has_prompts=prompt_col is not None)
    store = store_examples(files, reading, columns, read, _SIDES, labeller, as_chat)
    return Examples(store, _SIDES, labeller, bucket, max_tokens).as_spec(shuffle=shuffle, drop_last=drop_last)
