"""The rows of a path: of tables in any format, of a saved Hugging Face dataset, or of MDS."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from loaderspec._errors import DataError, check_choice
from loaderspec._formats import find_indexes
from loaderspec._records import TABLE_SUFFIXES, ColumnKey, Part, Record, RecordReader, TextOptions
from loaderspec._storage import File, Inputs, Paths, find_split_files
from loaderspec._tasks import Workers
from loaderspec.datasets import mds
from loaderspec.datasets._chat.cells import Row
from loaderspec.datasets._chat.columns import CHOSEN, MESSAGES, OPTIONAL, PROMPTS, REJECTED, RESPONSES
from loaderspec.datasets._chat.messages import is_message
from loaderspec.datasets._filling import LEAST_PART_BYTES, Block, Share, shares_of_files, shares_of_rows
from loaderspec.datasets._hub import Wanted, is_saved_dataset, open_hub_dataset
from loaderspec.specs._order import Rows

_MDS_ROWS_AT_ONCE = 256
# Limits on the tasks that read one file from its top. Each holds all of a JSON document in memory.
_MOST_READERS, _MOST_BYTES_READ_AT_ONCE = 16, 2 << 30


class ChatFiles:
    """Finds the files of a chat spec's path, and reads their rows one by one.

    The `named` columns are read beside those of the usual names. `renamed` is the spec's `optional_cols`.
    """

    def __init__(
        self,
        path: Paths,
        wanted: Wanted,
        reading: TextOptions,
        named: Sequence[ColumnKey | None],
        renamed: Mapping[str, ColumnKey | None] | None,
    ) -> None:
        if not isinstance(renamed, Mapping | None):
            example = "{'label': None}"
            raise DataError(f"optional_cols maps usual names to yours or to None, such as {example}, not {renamed!r}.")
        self.reading, self.renamed = reading, dict(renamed or {})
        for name in self.renamed:
            check_choice("A key of optional_cols", name, OPTIONAL)
        self.named = [column for column in named if column is not None]
        self._shards: dict[File, Any] = {}
        if is_saved_dataset(path):
            # Its folder may also hold what `map` has cached, which is no part of it.
            saved = open_hub_dataset(path, wanted, None, False, (), reading)
            self.files = [File(entry["filename"]).pinned() for entry in saved.cache_files]
        elif indexes := find_indexes(path):
            self.files, self._shards = indexes, {index: mds.spec(str(index)).dataset for index in indexes}
        else:
            self.files = find_split_files(path, TABLE_SUFFIXES)
        reading.refuse_unless_delimited(self.files)

    @property
    def facts(self) -> dict[str, Any]:
        """Fingerprints of any MDS shards, whose `files` are only indexes and so do not identify the rows."""
        return {"shards": [shards.fingerprint() for shards in self._shards.values()]} if self._shards else {}

    def shard_inputs(self) -> list[Inputs]:
        return [shards.stored_in.identity() for shards in self._shards.values()]

    def shares(
        self, fill: Callable[[range | None, RecordReader, dict[str, Any]], Iterable[Block]], workers: Workers
    ) -> list[Share]:
        """Shares out the files. `fill` is given the records that are its own, by position, or None for all."""
        if self._shards:
            return [
                share._replace(parts=[Part(number, index, share.size)])
                for number, (index, shards) in enumerate(self._shards.items())
                for share in shares_of_rows(len(shards), fill)
            ]
        shares = shares_of_files(self.files, self.reading, partial(fill, None))
        if len(shares) >= (wanted := workers.cores if workers.is_one_machine else _MOST_READERS):
            return shares
        total = sum(share.size for share in shares)
        return [
            each for share in shares for each in self._by_records(share, fill, -(-wanted * share.size // (total or 1)))
        ]

    def _by_records(self, share: Share, fill: Callable[..., Iterable[Block]], wanted: int) -> list[Share]:
        """Shares out a file that cannot be cut. Each task reads it from the top, which is quick beside labelling."""
        part = share.parts[0]
        count = min(wanted, _MOST_READERS, part.size // LEAST_PART_BYTES, _MOST_BYTES_READ_AT_ONCE // (part.size or 1))
        if count < 2 or part.cut or len(share.parts) > 1:
            return [share]
        records = sum(1 for _ in self.records(part.file, RecordReader(self.reading), None))
        bounds = [records * at // count for at in range(count)] + [sys.maxsize]
        return [Share(partial(fill, range(*each)), part.size // count, share.parts) for each in pairwise(bounds)]

    def records(self, file: File, reader: RecordReader, own: range | None) -> Iterator[Record]:
        if (shards := self._shards.get(file)) is not None:
            own = own or range(0)
            return (Record(file, "row", number, row) for number, row in zip(own, plain_rows(shards, own)))
        if own is not None:
            # Only the last task reads to the end, and so only its notes on skipped lines count.
            whole = reader if own.stop == sys.maxsize else RecordReader(self.reading, parts=reader.parts)
            return islice(self.records(file, whole, None), own.start, own.stop)
        usual = [*MESSAGES, *PROMPTS, "input", *RESPONSES, *CHOSEN, *REJECTED]
        others = [*OPTIONAL, *(column for column in self.renamed.values() if column is not None)]
        return _with_bare_messages(reader.records(file, self.named, usual, others), [*usual, *self.named])

    def row_of(self, record: Record) -> Row:
        cells = {"messages": record.cells} if isinstance(record.cells, list) else record.cells
        if not isinstance(cells, dict):
            raise DataError(f"expected an object, not {cells!r:.60}. Write one for each row")
        if cells and all(isinstance(cell, dict) and "0" in cell for cell in cells.values()):
            raise DataError("this is a table by columns, as pandas writes JSON. Write it with orient='records'")
        return Row(cells, self.renamed, self.reading.is_delimited(record.file))


def _with_bare_messages(records: Iterator[Record], columns: Collection[ColumnKey]) -> Iterator[Record]:
    """Yields the records, but as one conversation if they are the bare messages of a JSON document."""
    first = list(islice(records, 1))
    is_bare = first and first[0].unit == "record" and is_message(first[0].cells)
    if is_bare and not any(name in first[0].cells for name in columns):
        yield first[0]._replace(cells=[record.cells for record in chain(first, records)])
    else:
        yield from chain(first, records)


def plain_rows(shards: Any, rows: range) -> Iterator[dict[str, Any]]:
    """Yields some rows of an MDS dataset, with lists in place of arrays."""
    for start in rows[::_MDS_ROWS_AT_ONCE]:
        for row in shards.samples(Rows.keyed_by_index(np.arange(start, min(start + _MDS_ROWS_AT_ONCE, rows.stop)))):
            yield {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
