"""One reader for the records of TSV, CSV, JSON, JSON Lines, Parquet and plain lines, compressed or not."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from loaderspec._errors import DataError
from loaderspec._formats.delimited import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PLAIN_UTF8,
    ColumnKey,
    Split,
    TextOptions,
    column_index,
    match_column,
    read_blocks,
    regular_columns,
)
from loaderspec._formats.layouts import find_layout
from loaderspec._formats.parquet import PARQUET_SUFFIXES, decoding, open_parquet
from loaderspec._formats.totals import without_totals
from loaderspec._storage import File, Progress, parse_json, read_lines, read_pieces, with_compression

TABLE_SUFFIXES = with_compression(*DELIMITED_SUFFIXES, *JSON_SUFFIXES) + PARQUET_SUFFIXES
BLOCK_ROWS = 8192
_PARQUET_BLOCK_BYTES = 4 << 20
_LARGEST_JSON = 1 << 30
_RECORDS_FOR_NAMES = 16
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Records(NamedTuple):
    """Some rows, by column, with where each came from."""

    file: File
    unit: str
    numbers: Sequence[int]
    columns: list[Sequence[Any]]

    def place(self, row: int) -> str:
        return f"{self.file}, {self.unit} {self.numbers[row]}"

    def texts(self, column: int) -> list[str]:
        """A column's cells as stripped text. Only a real null is empty: `NA` and `None` are words."""
        texts = self._stripped(column)
        if self.file.suffix in JSON_SUFFIXES and _SURROGATE.search("".join(texts)):
            row = next(row for row, text in enumerate(texts) if _SURROGATE.search(text))
            raise DataError(
                f"{self.place(row)}: this holds half of a surrogate pair, as a cut emoji leaves. Correct or remove it."
            )
        return texts

    def _stripped(self, column: int) -> list[str]:
        cells = self.columns[column]
        try:
            texts = [cell.strip() for cell in cells]
        except AttributeError:
            texts = []
        if texts and isinstance(texts[0], str):
            return texts
        for row, cell in enumerate(cells):
            if isinstance(cell, (dict, list, bytes)):
                raise DataError(f"{self.place(row)}: expected text, not {cell!r:.60}. Name a column of text.")
        return ["" if cell is None or cell != cell else str(cell).strip() for cell in cells]


class RecordReader:
    """Counts in `notes` whatever it passes over that could have been data."""

    def __init__(
        self, options: TextOptions = PLAIN_UTF8, progress: Progress | None = None, split: Split = regular_columns
    ) -> None:
        self.options, self.encoding, self.progress, self.split = options, options.encoding, progress, split
        self.notes: Counter[str] = Counter()

    def column_names(self, file: File, hints: Sequence[ColumnKey] = ()) -> list[str]:
        """`hints` are names that would mark the header."""
        if file.suffix in PARQUET_SUFFIXES:
            return open_parquet(file).schema_arrow.names
        if file.suffix in JSON_SUFFIXES:
            # The first record may be the one that lacks a key.
            records = islice(self._json_records(file, progress=None), _RECORDS_FOR_NAMES)
            return list(dict.fromkeys(name for _, _, record in records for name in record))
        return find_layout(file, hints, self.options).names or []

    def blocks(
        self, files: Sequence[File], columns: Sequence[ColumnKey], optional: Sequence[str] = ()
    ) -> Iterator[Records]:
        """The `optional` columns follow the others, and are None wherever they are absent."""
        for file in files:
            if file.suffix in JSON_SUFFIXES:
                yield from self._json(file, columns, optional)
                continue
            names = self.column_names(file, columns) if optional else []
            present = [name for name in optional if match_column(name, names)]
            read = self._parquet if file.suffix in PARQUET_SUFFIXES else self._delimited
            for block in read(file, [*columns, *present]):
                found = {name: block.columns.pop() for name in reversed(present)}
                block.columns.extend(found.get(name, [None] * len(block.numbers)) for name in optional)
                yield block

    def lines(self, files: Sequence[File]) -> Iterator[Records]:
        for file in files:
            lines, start = read_lines(file, self.encoding, self.progress), 1
            while block := _bounded(lines, len):
                yield Records(file, "line", range(start, start + len(block)), [block])
                start += len(block)

    def _delimited(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        layout = find_layout(file, columns, self.options)
        indices = [column_index(file, column, layout.names_or_numbers) for column in columns] or range(layout.width)
        read = partial(read_blocks, file, layout, self.options, split=self.split)
        blocks = read(self.progress, self.notes)
        for numbers, by_column in without_totals(file, layout, self.options, blocks, lambda: read(None, Counter())):
            yield Records(file, "line", numbers, [by_column[index] for index in indices])

    def _parquet(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        opened, start = open_parquet(file), 0
        names = opened.schema_arrow.names
        nested = [column not in names and "." in str(column) for column in columns]
        keys = [str(column).split(".") if is_nested else [column] for column, is_nested in zip(columns, nested)]
        tops = [names[column_index(file, key[0], names)] for key in keys]
        with decoding(file, lambda: f"{file} is corrupt after row {start}"):
            rows = min(BLOCK_ROWS, 1 + _PARQUET_BLOCK_BYTES * opened.metadata.num_rows // file.size)
            for batch in opened.iter_batches(rows, columns=list(dict.fromkeys(tops)), use_threads=file.is_at_hand):
                cells = [
                    [_look_up(cell, key[1:], str(file)) for cell in batch[top].to_pylist()]
                    for top, key in zip(tops, keys)
                ]
                yield Records(file, "row", range(start, start + len(batch)), list(cells))
                start += len(batch)
                if self.progress:
                    self.progress(file.size * len(batch) // opened.metadata.num_rows)

    def _json(self, file: File, columns: Sequence[ColumnKey], optional: Sequence[str]) -> Iterator[Records]:
        records = self._json_records(file, self.progress)
        while block := _bounded(records, lambda record: len(str(record[2]))):
            cells: list[Sequence[Any]] = [
                [
                    record[column]
                    if column in record
                    else _look_up(record, str(column).split("."), f"{file}, {unit} {at}")
                    for unit, at, record in block
                ]
                for column in columns
            ]
            cells += [[record.get(name) for _, _, record in block] for name in optional]
            yield Records(file, block[0][0], [at for _, at, _ in block], cells)

    def _json_records(self, file: File, progress: Progress | None) -> Iterator[tuple[str, int, dict[Any, Any]]]:
        lines = ((at, line) for at, line in enumerate(read_lines(file, self.encoding, progress), 1) if line.strip())
        opening = list(islice(lines, 1))
        first = opening[0][1].strip() if opening else "{}"
        records: Iterator[tuple[str, int, Any]]
        if first.startswith("{") and (first.endswith("}") or file.suffix != ".json"):
            records = (("line", at, parse_json(line, f"{file}, line {at}")) for at, line in chain(opening, lines))
        else:
            records = (("record", at, record) for at, record in enumerate(self._json_document(file), 1))
        for unit, at, record in records:
            if not isinstance(record, dict):
                raise DataError(f"{file}, {unit} {at}: expected an object, not {record!r:.60}. Write one for each row.")
            yield unit, at, record

    def _json_document(self, file: File) -> list[Any]:
        pieces, size = [], 0
        for piece in read_pieces(file, self.encoding):
            pieces.append(piece)
            if (size := size + len(piece)) > _LARGEST_JSON:
                raise DataError(f"{file} is one JSON document of over 1 GiB. Write it as JSON Lines.")
        document = parse_json("".join(pieces), str(file))
        if isinstance(document, dict) and len(lists := [v for v in document.values() if isinstance(v, list)]) == 1:
            return lists[0]
        return document if isinstance(document, list) else [document]


def _bounded(rows: Iterator[Any], size_of: Callable[[Any], int]) -> list[Any]:
    """The next block: many short rows, or fewer long ones. One row in 16 is measured."""
    block: list[Any] = []
    size = 0
    while len(block) < BLOCK_ROWS and size < 1 << 20 and (more := list(islice(rows, 16))):
        block += more
        size += 16 * size_of(more[0])
    return block


def _look_up(record: Any, keys: Sequence[Any], place: str) -> Any:
    for key in keys:
        if record is None:
            return None
        names = list(record) if isinstance(record, dict) else []
        record = record[names[column_index(place, key, names)]]
    return record
