"""Tokenised text for causal language models: a flat corpus, rows of tokens in MDS, or Cerebras' ready-made samples."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from loaderspec._corpus import is_shard, pydoc_corpus, refuse_unfinished
from loaderspec._errors import DataError, MissingFileError, check_choice, refuse_idle_options
from loaderspec._formats import HDF5_SUFFIXES, Ordering, bring_to_hand, find_indexes
from loaderspec._storage import File, Folder, Location, Paths, entries_of, find_files
from loaderspec.datasets._text import (
    Asked,
    Corpus,
    Samples,
    is_bare,
    open_mds_tokens,
    open_token_files,
    with_megatron_suffix,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = ["spec"]

_NAMED_AS_MARKS = re.compile(r"(?<![a-z])(label|mask)s?(?![a-z])", re.I)


@compared_on_resume(
    but=("tokenizer", "max_seq_len", "data_subset", "num_samples", "sort_files", "window", "check_hashes", "fields")
)
def spec(
    path: Paths,
    *,
    max_seq_len: int | None = None,
    truncate: bool = False,
    features: Literal["huggingface", "cerebras"] = "huggingface",
    document_mask: bool = False,
    eos_id: int | None = None,
    data_subset: str | None = None,
    num_samples: int | None = None,
    use_vsl: bool = False,
    dtype: str | None = None,
    tokenizer: Any = None,
    fields: Mapping[str, str | None] | None = None,
    sort_files: bool | Literal["parts"] = True,
    order: Literal["full", "blocks"] | None = None,
    window: int | None = None,
    check_hashes: bool = True,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `input_ids`, `attention_mask` and `labels`.

    Args:
        path: A file, folder, glob or list of HDF5, `.npy` or `.bin` files; a Megatron prefix; or folders of MDS.
            A folder from `loaderspec pack` is one corpus. "builtin:pydoc" is a small sample text.
        max_seq_len: The length of a corpus's windows. Samples have their own. A longer row of MDS gives several
            windows, and a shorter one is padded.
        truncate: Keep only the first `max_seq_len` tokens of each row of MDS, as LLM Foundry does.
        features: "huggingface" gives int64, labels that the model shifts, -100 where there is no loss, and a padding
            mask. "cerebras" gives int32, shifted labels, and the loss mask as `attention_mask`.
        document_mask: Give the packed form, so that documents do not see each other: `position_ids` that restart
            after each `eos_id`, and no `attention_mask`.
        eos_id: The token that ends a document. A corpus from `loaderspec pack` knows its own.
        data_subset: Fractions of the rows to keep, such as "0.0-0.2,0.5-0.7".
        num_samples: Rows in an epoch: a part of the order, or the data several times over.
        use_vsl: Also give packed samples' `attention_span` and `position_ids`.
        dtype: The type of a `.bin` file's tokens. Defaults to uint16; for bytes in MDS, to int64.
        tokenizer: For MDS. It tokenises a `text` column, if there is one; and its pad token carries no loss.
        fields: What the fields that are stored beside the tokens are, where their names do not say: "labels",
            "loss_mask", "attention_mask" or "position_ids". None leaves one out.
        sort_files: Sort all paths together as plain text, or with "parts" folder by folder, as Cerebras does. False
            keeps a list's own order.
        order: "blocks" shuffles `window` blocks together, so that each machine reads only its share. By default it is
            "full", unless the data is over 256 MiB of MDS.
        check_hashes: As in `mds.spec`.
    """
    check_choice("features", features, ("huggingface", "cerebras"))
    asked = Asked(
        max_seq_len=max_seq_len,
        features=features,
        data_subset=data_subset,
        num_samples=num_samples,
        use_vsl=use_vsl,
        ordering=Ordering(order, window),
        document_mask=document_mask,
        eos_id=eos_id,
        dtype=dtype,
        fields=fields or {},
        truncate=truncate,
    )
    refuse_idle_options("without document_mask", eos_id=eos_id is not None and not document_mask)
    is_built_in = path == "builtin:pydoc"
    entries = [] if is_built_in else entries_of(path)
    if indexes := find_indexes(entries):
        refuse_idle_options("to MDS, whose index gives the order", sort_files=sort_files == "parts")
        return open_mds_tokens(indexes, asked, tokenizer, check_hashes).as_spec(shuffle=shuffle, drop_last=drop_last)
    files = _sorted([pydoc_corpus()] if is_built_in else _token_files(entries), sort_files)
    refuse_idle_options(
        "to files other than MDS", check_hashes=not check_hashes, tokenizer=tokenizer is not None, truncate=truncate
    )
    refuse_idle_options("to files that know their type", dtype=dtype and not any(map(is_bare, files)))
    asked = asked._replace(ordering=asked.ordering.decided())
    # A shard's header is in its manifest.
    bring_to_hand([file for file in files if not (asked.ordering.is_by_blocks and is_shard(file.name))], asked.ordering)
    arrays, facts = open_token_files(files, dtype, asked.fields)
    dataset = (Corpus if len(arrays[""].shape) == 1 else Samples)(arrays, facts, asked)
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


def _token_files(entries: list[Location]) -> list[File]:
    try:
        files = find_files(list(map(with_megatron_suffix, entries)), HDF5_SUFFIXES, (".npy", ".bin"))
    except MissingFileError:
        # A corpus may not yet have a single shard.
        for folder in filter(lambda folder: folder.exists(), map(Folder, entries)):
            refuse_unfinished(folder)
        raise
    # A glob takes both files of Megatron's pairs.
    indexes = {f"{str(file)[:-4]}.idx" for file in files if file.suffix == ".bin"}
    files = [file for file in files if str(file) not in indexes]
    named = {File(entry).name for entry in entries}
    marks = [file for file in files if _NAMED_AS_MARKS.search(file.name) and file.name not in named]
    if 0 < len(marks) < len(files):
        raise DataError(
            f"{marks[0]} is named as labels or a mask, but would be read as more tokens. To honour it, store it beside "
            "`data` in HDF5, or as a column of MDS; or else list the files of tokens."
        )
    return files


def _sorted(files: list[File], how: bool | str) -> list[File]:
    if isinstance(how, str):
        check_choice("sort_files", how, ("parts",))
        return sorted(files, key=lambda file: file.parts_below(None) or ())
    return sorted(files, key=str) if how else files
