"""Texts that belong together, such as a question and its answer, for training a sentence encoder."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, listing
from loaderspec._records import TABLE_SUFFIXES, RecordReader, TextOptions, match_column
from loaderspec._storage import File, Paths, find_split_files
from loaderspec.datasets._filling import InTasks, shares_of_files
from loaderspec.datasets._store import Store, places_of
from loaderspec.datasets._text import Encoder, Sentences, StoredText, tensors
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Ragged, Sample
from loaderspec.specs._contract import compared_on_resume
from loaderspec.specs._order import Lengths, Rows

__all__ = ["spec"]

_SIDES = ("anchor_", "positive_", "negative_")
_ANCHORS = ("anchor", "query", "question")
_POSITIVES = ("positive", "answer", "passage", "document")
_NEGATIVE = "negative"
# A file with one of these columns may also hold pairs that do not belong together.
_JUDGEMENTS = ("label", "labels", "score", "gold_label", "is_duplicate", "similarity", "relevance")


@compared_on_resume(but=("tokenizer", "text_cols", "max_seq_len", "do_lower"))
def spec(
    path: Paths,
    *,
    tokenizer: Any,
    text_cols: Sequence[str | int] | None = None,
    max_seq_len: int | None = None,
    do_lower: bool | None = None,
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
    """Batches of a tokenizer's model inputs for each text by itself, as `anchor_…`, `positive_…` and any `negative_…`.

    Args:
        path, tokenizer, do_lower: The tables and how their text is tokenised, as in `classification.spec`.
        text_cols: The anchor's column, the positive's, and perhaps a negative's. They are found under the usual names,
            or if the file has only two. A row in which one of them is empty is skipped.
        max_seq_len: Each text's most tokens, by default the tokenizer's limit.
        bucket, max_tokens: They batch rows by length, as in `translation.spec`.
        encoding, max_ragged_rows, header, separator, quoting: How text files are read, as in `tabular.spec`.
    """
    files = find_split_files(path, TABLE_SUFFIXES)
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    reading.refuse_unless_delimited(files)
    columns = _text_columns(files[0], reading) if text_cols is None else text_cols
    if isinstance(columns, (str, int)) or len(columns) not in (2, 3):
        raise DataError(f"text_cols must name two columns, or three with a negative, not {columns!r}.")
    encoder = Encoder(tokenizer, do_lower)
    sides = [Sentences(encoder, column, max_seq_len, side) for side, column in zip(_SIDES, columns)]

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        for number, block in (
            (part.number, block) for part in reader.parts for block in reader.blocks([part.file], columns)
        ):
            texts = list(map(block.texts, range(len(sides))))
            kept = list(map(all, zip(*texts)))
            reader.notes["rows with an empty text were skipped"] += kept.count(False)
            if any(kept):
                encoded = places_of(block.unit, compress(block.numbers, kept), number, facts)
                for side, column in zip(sides, texts):
                    encoded |= side.encode([list(compress(column, kept))], reader.notes, facts)
                yield encoded

    in_tasks = InTasks(lambda _: shares_of_files(files, reading, fill))
    store = Store(files, ["pairs", [side.options for side in sides]], in_tasks, reading)
    encoder.check_suits(store.place, store["anchor_input_ids"].values)
    return _Pairs(store, sides).as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)


def _text_columns(file: File, reading: TextOptions) -> Sequence[str | int]:
    names = RecordReader(reading).column_names(file, [*_ANCHORS, *_POSITIVES])
    anchors, positives, negatives, judgements = (
        [name for name in usual if match_column(name, names)]
        for usual in (_ANCHORS, _POSITIVES, [_NEGATIVE], _JUDGEMENTS)
    )
    if judgements:
        raise DataError(
            f"{file} has a column {judgements[0]!r}, so not every row may be a pair that belongs together. Keep only "
            "those that do, and set text_cols."
        )
    if len(anchors) == len(positives) == 1:
        return [*anchors, *positives, *negatives]
    if len(names) == 2 and not negatives:
        return names
    found = f"has the columns {listing(names)}, which is no layout that is known" if names else "names no columns"
    raise DataError(f"{file} {found}. Set text_cols to those of the anchor and the positive, by name or number.")


class _Pairs(StoredText):
    encoder: Encoder

    def __init__(self, store: Store, sides: list[Sentences]) -> None:
        self.store, self.sides, self.encoder = store, sides, sides[0].encoder
        self.groups = [side.group for side in sides]

    def row_lengths(self) -> Lengths:
        return Lengths(np.max([self.store[f"{side.prefix}input_ids"].lengths for side in self.sides], axis=0))

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        return tensors(
            {name: cells for side in self.sides for name, cells in side.read(self.store, rows.indices).items()}
        )

    def decode(self, sample: Sample) -> str:
        return " ↔ ".join(self.encoder.decode(sample[f"{side.prefix}input_ids"]) for side in self.sides)

    def fingerprint(self) -> dict[str, Any]:
        return {"content": self.store.content, "tokenizing": [side.options for side in self.sides]} | self.store.marks
