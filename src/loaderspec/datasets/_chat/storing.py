"""Labels rows once and keeps the result in the cache. Only a bounded amount of text is in memory at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError
from loaderspec._records import Record, RecordReader
from loaderspec._storage import File
from loaderspec._tokenizers import batched
from loaderspec.datasets._chat.cells import Row
from loaderspec.datasets._chat.controls import MARK
from loaderspec.datasets._chat.conversation import Completion, Conversation
from loaderspec.datasets._chat.dataset import Examples
from loaderspec.datasets._chat.labelling import LABELLING_VERSION, Labelled, Labeller, Written
from loaderspec.datasets._chat.sources import ChatFiles
from loaderspec.datasets._filling import Block, Found, InTasks
from loaderspec.datasets._store import Store, places_of
from loaderspec.specs._batch import Ragged
from loaderspec.specs._contract import REFERENCE

_CHARACTERS_AT_ONCE, _TOKENS_AT_ONCE = 1 << 19, 1 << 18
# If fewer rows than this spell a control token, they probably just mention it, and no warning is given.
_MANY_ROWS = 16
_STAYS_TEXT = "rows spell a control token, which stays text (set parse_specials=True if the token is meant)"
_IS_TOKEN = (
    "rows spell a special token that the chat template does not use, which is read as that token (set parse_specials "
    "to True if it is meant, or to False to keep it as text)"
)
_REASONS_UNASKED = (
    "rows have reasoning, though the chat template's prompt says that there is none (turn it on in template_options, "
    "where most templates call it enable_thinking)"
)

# Gives a row's conversation, or its two for a pair.
Read = Callable[[Row], list[Conversation | Completion]]


class _Example(NamedTuple):
    """One row of the dataset, with a side for each answer of a pair, and the record that it is made of."""

    record: Record
    written: Sequence[Written]
    labelled: Sequence[Labelled] = ()


def stored_examples(
    source: ChatFiles, read: Read, sides: Sequence[str], labeller: Labeller, options: object
) -> Examples:
    """Returns the source's rows as a dataset, and labels them first unless they are in the cache.

    `sides` are the prefixes of `input_ids` and `labels`. `options` must hold all that affects what `read` gives.
    """

    def written(file: File, reader: RecordReader, own: range | None) -> Iterator[_Example]:
        for record in source.records(file, reader, own):
            with _naming(record):
                for texts in _written(read(source.row_of(record)), labeller, reader.notes):
                    yield _Example(record._replace(cells=None), texts)

    def fill(own: range | None, reader: RecordReader, facts: dict[str, Any]) -> Iterator[Block]:
        for number, file, *_ in reader.parts:
            kept = _with_targets(_labelled(written(file, reader, own), labeller), labeller, reader.notes)
            for block in batched(kept, lambda example: len(example.labelled[0].ids), _TOKENS_AT_ONCE):
                columns = places_of(block[0].record.unit, (example.record.number for example in block), number, facts)
                for side, labelled in zip(sides, zip(*(example.labelled for example in block))):
                    columns |= by_column(labelled, side, labeller)
                yield columns

    key = [LABELLING_VERSION, labeller.key, labeller.parse_specials, source.shard_inputs(), source.renamed, sides]
    in_tasks = InTasks(partial(source.shares, fill), _without_idle_notes)
    return Examples(
        Store(source.files, ["chat", *key, options], in_tasks, source.reading), sides, labeller, source.facts
    )


def _without_idle_notes(blocks: Iterator[Block], found: Found) -> Iterator[Block]:
    yield from blocks
    if found.notes[_STAYS_TEXT] < _MANY_ROWS:
        del found.notes[_STAYS_TEXT]


@contextmanager
def _naming(record: Record) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{record.place}: {error}{'' if str(error).endswith('?') else '.'}") from error.__cause__


def _written(
    sides: list[Conversation | Completion], labeller: Labeller, notes: Counter[str]
) -> Iterator[list[Written]]:
    notes[_REASONS_UNASKED] += labeller.train_on is not None and any(
        isinstance(side, Conversation)
        and any(message.has_reasoning for message in side.messages)
        and labeller.writer_for(side).forbids_reasoning
        for side in sides
    )
    if len(sides) == 1:
        yield from ([example] for example in labeller.write(sides[0]))
        return
    each = [list(islice(labeller.write(side), 2)) for side in sides]
    if any(len(examples) > 1 for examples in each):
        raise DataError(
            "a side of this pair has several answers, and the chat template rewrites the earlier ones, so they cannot "
            "be scored as one text. Keep one answer on each side, or give another chat_template"
        )
    yield [examples[0] for examples in each]


def _labelled(examples: Iterable[_Example], labeller: Labeller) -> Iterator[_Example]:
    def characters(example: _Example) -> int:
        return sum(len(piece) for side in example.written for piece in side.pieces)

    for batch in batched(examples, characters, _CHARACTERS_AT_ONCE):
        texts = [side.pieces for example in batch for side in example.written]
        ids = iter(labeller.pieces.ids(texts, from_end=labeller.train_on is None))
        for example in batch:
            with _naming(example.record):
                labelled = [labeller.label(side, next(ids)) for side in example.written]
            yield example._replace(labelled=labelled)


def _with_targets(examples: Iterable[_Example], labeller: Labeller, notes: Counter[str]) -> Iterator[_Example]:
    """Yields the examples that have something to learn, and counts in `notes` the rows that were cut or skipped."""
    for _, of_row in groupby(examples, lambda example: example.record.number):
        remarks: set[str] = set()
        is_kept = is_truncated = False
        for example in of_row:
            first, *others = example.labelled
            is_cut = any(side.is_truncated for side in example.labelled)
            # Answers that differ only past the cut leave nothing to prefer.
            are_alike = is_cut and any(np.array_equal(first.ids, other.ids) for other in others)
            if labeller.train_on is None or (all(side.has_target for side in example.labelled) and not are_alike):
                is_kept = True
                yield example._replace(written=())
            is_truncated |= is_cut
            remarks.update(_notes_on_spellings(example, labeller))
        notes.update(remarks)
        notes[f"rows were truncated to {labeller.limit} tokens"] += is_truncated
        notes["rows had no target" + " within that length" * is_truncated + " and were skipped"] += not is_kept


def _notes_on_spellings(example: _Example, labeller: Labeller) -> Iterator[str]:
    for piece in (piece for side in example.written for piece in side.pieces):
        if MARK in piece:
            yield _STAYS_TEXT
        if labeller.parse_specials is None and labeller.controls.other_specials.search(piece):
            yield _IS_TOKEN


def by_column(examples: Sequence[Labelled], side: str, labeller: Labeller) -> dict[str, Ragged]:
    """Returns one side of some examples as the columns that `Examples` reads."""
    columns = {f"{side}input_ids": [item.ids for item in examples], f"{side}labels": [item.labels for item in examples]}
    if labeller.train_on is None:
        columns[REFERENCE] = [np.frombuffer(item.reference.encode(), np.uint8) for item in examples]
    return {
        name: Ragged.from_lengths(np.concatenate(rows), np.array(list(map(len, rows))))
        for name, rows in columns.items()
    }
