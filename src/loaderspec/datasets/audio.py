"""Clips of sound in WAV, FLAC, Ogg or MP3, with their classes or their transcripts."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from loaderspec import extend
from loaderspec.datasets._audio import NO_TRANSCRIPT, Clips, Columns, open_source
from loaderspec.extend import DataError, DataloaderSpec, Paths

__all__ = ["spec"]

_READING = "encoding", "header", "separator", "quoting"


@extend.compared_on_resume(
    but=("tokenizer", "max_seconds", "root", "suffix", "keep_empty_text", "label_names", "order", "labelled", *_READING)
)
def spec(
    path: Paths,
    *,
    sample_rate: int,
    audio_col: str | int = "audio",
    text_col: str | int | None = None,
    label_col: str | int | None = None,
    tokenizer: Any = None,
    max_seconds: float | None = None,
    root: str | os.PathLike[str] | None = None,
    suffix: str = "",
    start_col: str | int | bool | None = None,
    end_col: str | int | None = None,
    duration_col: str | int | None = None,
    keep_empty_text: bool = False,
    label_names: Sequence[str] | str | os.PathLike[str] | None = None,
    order: Literal["full", "blocks"] | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `audio`, mono float32 that is padded with zeros, its `lengths` in samples, and any `labels` or `text`.

    Args:
        path: A manifest in CSV, TSV, JSON or Parquet; a folder for each class; or MDS, tars or Parquet that hold clips.
        sample_rate: The rate that every clip is resampled to.
        audio_col: The column of paths or of bytes. By default a manifest's is found by the usual names, and a tar's by
            its suffix.
        text_col, tokenizer: The column of transcripts, which come as `text`. With a Hugging Face tokenizer, its name,
            or a mapping of `name` and settings such as `language`, they come as `labels` that are padded with -100.
        keep_empty_text: Whether an empty transcript means that nothing is said. Otherwise it is refused as missing.
        label_col, label_names: The column of classes, which come as `labels`, and their names in order.
        max_seconds: Batch clips of like length, up to so many seconds with padding, and at most the batch size.
        root, suffix: The folder from which a manifest's paths lead, by default its own, and what to add to each.
        start_col, end_col, duration_col: A manifest's columns, in seconds, if a row is a part of its file.
        order: For MDS, tars and Parquet, as in `mds.spec`.
        encoding, header, separator, quoting: How a manifest in text is read, as in `tabular.spec`.
        labelled: False, for predicting, reads neither labels nor transcripts.
    """
    rate = extend.check_count("sample_rate", sample_rate)
    extend.refuse_idle_options(
        "without text_col",
        tokenizer=tokenizer is not None and text_col is None,
        keep_empty_text=keep_empty_text and text_col is None,
    )
    if tokenizer is not None and label_col is not None:
        raise DataError("Both label_col and a tokenizer would give `labels`. Leave one out.")
    if max_seconds is not None and not max_seconds > 0:
        raise DataError(f"max_seconds is {max_seconds}. Give the seconds of sound that a batch may have, such as 120.")
    of_labels = (text_col, label_col) if labelled else (None, None)
    columns = Columns(audio_col, *of_labels, start_col, end_col, duration_col)
    source = open_source(
        path, columns, root, suffix, extend.TextOptions(encoding, None, header, separator, quoting), order
    )
    dataset = Clips(source, rate, extend.load_tokenizer(tokenizer), label_names, max_seconds, labelled)
    dataset.transcripts = text_col if isinstance(text_col, str) else None
    dataset.keeps_empty_text = keep_empty_text
    if source.first_without_text is not None and not keep_empty_text:
        raise DataError(f"{source.first_without_text}: {NO_TRANSCRIPT}.")
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)
