"""One reader for the records of TSV, CSV, JSON, JSON Lines, Parquet and plain lines, compressed or not."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from loaderspec._errors import DataError, suggest
from loaderspec._records.arrow import PARQUET_SUFFIXES, decoding, open_parquet, plain_values
from loaderspec._records.delimited import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PLAIN_UTF8,
    ColumnKey,
    Forgive,
    TextOptions,
    column_index,
    forgive_nothing,
    match_column,
)
from loaderspec._records.json_records import BLOCK_ROWS, JsonBlock, JsonReader, bounded
from loaderspec._records.layouts import find_layout
from loaderspec._records.parts import Part
from loaderspec._records.totals import data_rows
from loaderspec._storage import File, Progress, read_line_blocks, with_compression

TABLE_SUFFIXES = with_compression(*DELIMITED_SUFFIXES, *JSON_SUFFIXES) + PARQUET_SUFFIXES
_PARQUET_BLOCK_BYTES = 4 << 20
_RECORDS_FOR_NAMES = 16


class Record(NamedTuple):
    """One row, and where it came from.

    Attributes:
        unit: What `number` counts: "line", "row" or "record".
        cells: A dict by column name, or in JSON whatever value stands there.
    """

    file: File
    unit: str
    number: int
    cells: Any

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Records(NamedTuple):
    """Some rows, column by column, with each row's number in its file. `unit` is what those numbers count."""

    file: File
    unit: str
    numbers: Sequence[int]
    columns: list[Sequence[Any]]

    def place(self, row: int) -> str:
        return f"{self.file}, {self.unit} {self.numbers[row]}"

    def texts(self, column: int) -> list[str]:
        """Returns a column's cells as stripped text. Only a real null becomes empty: `NA` and `None` stay words."""
        texts = self._stripped(column)
        if self.file.suffix in JSON_SUFFIXES and has_surrogate("".join(texts)):
            row = next(row for row, text in enumerate(texts) if has_surrogate(text))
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
    """Reads the rows of files in any of these formats.

    Args:
        parts: A task's share of the files. Of a file that is cut, only its part is read.
        forgive: Decides what becomes of a line that cannot be parsed, or that lacks a column.

    Attributes:
        notes: Counts what it has skipped that may be data.
        lines_in_part: How many lines a part of a file has had, by which the numbers in later parts fall short.
    """

    def __init__(
        self,
        options: TextOptions = PLAIN_UTF8,
        progress: Progress | None = None,
        parts: Sequence[Part] = (),
        forgive: Forgive = forgive_nothing,
    ) -> None:
        self.options, self.encoding, self.progress, self._forgive = options, options.encoding, progress, forgive
        self.parts, self._cut = parts, {part.file: part for part in parts if part.cut}
        self.notes: Counter[str] = Counter()
        self.lines_in_part = 0

    def column_names(self, file: File, hints: Sequence[ColumnKey] = ()) -> list[str]:
        """Returns a file's column names. In delimited text, a row that has all of `hints` is taken for the header."""
        if file.suffix in PARQUET_SUFFIXES:
            return open_parquet(file).schema_arrow.names
        if file.suffix in JSON_SUFFIXES:
            # The first record may be the one that lacks a key.
            blocks = JsonReader(file, self.encoding, None, None, self._forgive).blocks(hints)
            records = ((block.unit, *found) for block in blocks for found in zip(block.numbers, block.records))
            objects = (record for unit, number, record in records if self._is_object(file, unit, number, record))
            return list(dict.fromkeys(chain.from_iterable(islice(objects, _RECORDS_FOR_NAMES))))
        return find_layout(file, hints, self.options).names or []

    def blocks(self, files: Sequence[File], columns: Sequence[ColumnKey]) -> Iterator[Records]:
        """Yields these columns of the files' rows, many rows at a time."""
        for file in files:
            if file.suffix in JSON_SUFFIXES:
                yield from self._json(file, columns)
            else:
                yield from (self._parquet if file.suffix in PARQUET_SUFFIXES else self._delimited)(file, columns)

    def records(
        self, file: File, named: Sequence[ColumnKey], usual: Sequence[str], optional: Sequence[ColumnKey]
    ) -> Iterator[Record]:
        """Yields whole rows one by one, for data whose columns may differ from row to row. It also reads Arrow streams.

        Args:
            named: The columns that the file must have.
            usual: Columns that it may have, and by which a row is known in JSON.
            optional: Others to read. Parquet and Arrow give None for any column that is not among the three.
        """
        if file.suffix in JSON_SUFFIXES:
            blocks = self._json_blocks(file, [*named, *usual])
            return (Record(file, block.unit, *found) for block in blocks for found in zip(block.numbers, block.records))
        if file.suffix in (*PARQUET_SUFFIXES, ".arrow"):
            return self._arrow_records(file, [*named, *usual, *optional])
        return self._delimited_records(file, named, [*named, *usual, *optional])

    def _delimited_records(
        self, file: File, named: Sequence[ColumnKey], wanted: Sequence[ColumnKey]
    ) -> Iterator[Record]:
        layout = find_layout(file, named, self.options)
        names = layout.names_or_numbers
        _positions(file, wanted, names)
        # A column keeps its number, even if it has no name or another's.
        keys = [name if name and name not in names[:at] else f"column {at}" for at, name in enumerate(names)]
        for block in data_rows(file, layout, self.options, self.progress, self.notes, self._forgive):
            for number, cells in zip(block.lines, zip(*map(_python_texts, block.cells.columns))):
                yield Record(file, "line", number, dict(zip(keys, cells)))

    def _arrow_records(self, file: File, wanted: Sequence[ColumnKey]) -> Iterator[Record]:
        number = 0
        with decoding(file, lambda: f"{file} is corrupt after row {number}"):
            if file.suffix in PARQUET_SUFFIXES:
                opened = open_parquet(file)
                number = self._first_row(file, opened)
                names = opened.schema_arrow.names
                batches = self._parquet_batches(file, opened, [names[at] for at in _positions(file, wanted, names)])
            else:
                stream = pa.ipc.open_stream(pa.memory_map(file.local_path()))
                names = stream.schema.names
                batches = (batch.select(_positions(file, wanted, names)) for batch in stream)
            for batch in batches:
                columns = {name: plain_values(batch[name]) for name in batch.schema.names}
                for row in range(len(batch)):
                    yield Record(
                        file, "row", number, {name: columns[name][row] if name in columns else None for name in names}
                    )
                    number += 1

    def lines(self, files: Sequence[File]) -> Iterator[Records]:
        """Yields the lines of plain text files, many at a time, as one column."""
        for file in files:
            span = self._cut[file].span() if file in self._cut else None
            lines = chain.from_iterable(read_line_blocks(file, self.encoding, self.progress, span))
            start = 1 + (span.lines_before if span else 0)
            while block := bounded(lines, len):
                yield Records(file, "line", range(start, start + len(block)), [block])
                start += len(block)
                self.lines_in_part += len(block) if span else 0

    def _delimited(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        layout = find_layout(file, columns, self.options)
        indices = [column_index(file, column, layout.names_or_numbers) for column in columns] or range(layout.width)
        for lines, cells in data_rows(file, layout, self.options, self.progress, self.notes, self._forgive):
            yield Records(file, "line", lines, [_python_texts(cells[index]) for index in indices])

    def _parquet(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        opened = open_parquet(file)
        start = self._first_row(file, opened)
        names = opened.schema_arrow.names
        nested = [column not in names and "." in str(column) for column in columns]
        keys = [str(column).split(".") if is_nested else [column] for column, is_nested in zip(columns, nested)]
        tops = [names[column_index(file, key[0], names)] for key in keys]
        with decoding(file, lambda: f"{file} is corrupt after row {start}"):
            for batch in self._parquet_batches(file, opened, list(dict.fromkeys(tops))):
                cells = [
                    [_look_up(cell, key[1:], str(file)) for cell in batch[top].to_pylist()]
                    for top, key in zip(tops, keys)
                ]
                yield Records(file, "row", range(start, start + len(batch)), list(cells))
                start += len(batch)

    def _first_row(self, file: File, opened: Any) -> int:
        groups_before = range(self._cut[file].start if file in self._cut else 0)
        return sum(opened.metadata.row_group(group).num_rows for group in groups_before)

    def _parquet_batches(self, file: File, opened: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        rows = min(BLOCK_ROWS, 1 + _PARQUET_BLOCK_BYTES * opened.metadata.num_rows // file.size)
        groups = range(self._cut[file].start, self._cut[file].stop) if file in self._cut else None
        # A forked worker has none of Arrow's threads.
        for batch in opened.iter_batches(rows, groups, columns, use_threads=file.is_at_hand and not self.parts):
            yield batch
            if self.progress:
                self.progress(file.size * len(batch) // max(1, opened.metadata.num_rows))

    def _json_blocks(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[JsonBlock]:
        span = self._cut[file].span() if file in self._cut else None
        reader = JsonReader(file, self.encoding, self.progress, span, self._forgive)
        yield from reader.blocks(columns)
        self.lines_in_part = reader.lines if span else 0

    def _json(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        for block in self._json_blocks(file, columns):
            if (found := self._cells(file, block, columns)).numbers:
                yield found

    def _cells(self, file: File, block: JsonBlock, columns: Sequence[ColumnKey]) -> Records:
        with suppress(KeyError):
            if set(map(type, block.records)) == {dict}:
                return Records(
                    file, block.unit, block.numbers, [[row[key] for row in block.records] for key in columns]
                )
        rows = {}
        for number, record in zip(block.numbers, block.records):
            if not self._is_object(file, block.unit, number, record):
                continue
            place = f"{file}, {block.unit} {number}"
            try:
                rows[number] = [
                    record[key] if key in record else _look_up(record, str(key).split("."), place) for key in columns
                ]
            except DataError as error:
                self._forgive(file, block.unit, number, error)
        return Records(file, block.unit, list(rows), list(map(list, zip(*rows.values()))))

    def _is_object(self, file: File, unit: str, number: int, record: Any) -> bool:
        if not isinstance(record, dict):
            fault = f"{file}, {unit} {number}: expected an object, not {record!r:.60}. Write one for each row."
            self._forgive(file, unit, number, DataError(fault))
        return isinstance(record, dict)


def has_surrogate(text: str) -> bool:
    """Whether text holds half of a surrogate pair, which JSON can spell but no tokenizer can take."""
    try:
        return not (text.isascii() or text.encode())
    except UnicodeError:
        return True


def _python_texts(column: pa.Array) -> list[str]:
    # Going through NumPy is quicker than `to_pylist`.
    return column.to_numpy(zero_copy_only=False).tolist()


def _positions(file: File, wanted: Sequence[ColumnKey], names: Sequence[str]) -> list[int]:
    """Returns the positions of those wanted columns that the file has. A column `a.b` also selects `a`."""
    keys = [key for column in wanted for key in (column, str(column).split(".")[0])]
    found = [key for key in keys if (key < len(names) if isinstance(key, int) else match_column(key, names))]
    return sorted({column_index(file, key, names) for key in found})


def _look_up(record: Any, keys: Sequence[Any], place: str) -> Any:
    for key in keys:
        if record is None:
            return None
        names = list(record) if isinstance(record, dict) else []
        if not match_column(key, names) and isinstance(key, str):
            raise DataError(f"{place} has no column {key!r}. {suggest(key, names)}")
        record = record[names[column_index(place, key, names)]]
    return record
