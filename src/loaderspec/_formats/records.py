"""One reader for the records of TSV, CSV, JSON, JSON Lines, Parquet and plain lines, compressed or not."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from loaderspec._errors import DataError
from loaderspec._formats.arrow import plain_values
from loaderspec._formats.delimited import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PLAIN_UTF8,
    ColumnKey,
    TextOptions,
    column_index,
    match_column,
)
from loaderspec._formats.layouts import find_layout
from loaderspec._formats.parquet import PARQUET_SUFFIXES, decoding, open_parquet
from loaderspec._formats.totals import data_rows
from loaderspec._storage import File, Progress, parse_json, read_lines, read_pieces, with_compression

TABLE_SUFFIXES = with_compression(*DELIMITED_SUFFIXES, *JSON_SUFFIXES) + PARQUET_SUFFIXES
BLOCK_ROWS = 8192
_PARQUET_BLOCK_BYTES = 4 << 20
_RECORDS_FOR_NAMES = 16
_LARGEST_JSON = 1 << 30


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
    """Reads the rows of files in any of these formats. It counts in `notes` what it skips that may be data."""

    def __init__(self, options: TextOptions = PLAIN_UTF8, progress: Progress | None = None) -> None:
        self.options, self.encoding, self.progress = options, options.encoding, progress
        self.notes: Counter[str] = Counter()

    def column_names(self, file: File, hints: Sequence[ColumnKey] = ()) -> list[str]:
        """Returns a file's column names. In delimited text, a row that has all of `hints` is taken for the header."""
        if file.suffix in PARQUET_SUFFIXES:
            return open_parquet(file).schema_arrow.names
        if file.suffix in JSON_SUFFIXES:
            # The first record may be the one that lacks a key.
            records = islice(self._json_objects(file, hints, progress=None), _RECORDS_FOR_NAMES)
            return list(dict.fromkeys(name for _, _, record in records for name in record))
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
            records = _json_records(file, [*named, *usual], self.encoding, self.progress)
            return (Record(file, *record) for record in records)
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
        for block in data_rows(file, layout, self.options, self.progress, self.notes):
            for number, cells in zip(block.lines, zip(*map(_python_texts, block.cells.columns))):
                yield Record(file, "line", number, dict(zip(keys, cells)))

    def _arrow_records(self, file: File, wanted: Sequence[ColumnKey]) -> Iterator[Record]:
        number = 0
        with decoding(file, lambda: f"{file} is corrupt after row {number}"):
            if file.suffix in PARQUET_SUFFIXES:
                opened = open_parquet(file)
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
            lines, start = read_lines(file, self.encoding, self.progress), 1
            while block := _bounded(lines, len):
                yield Records(file, "line", range(start, start + len(block)), [block])
                start += len(block)

    def _delimited(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        layout = find_layout(file, columns, self.options)
        indices = [column_index(file, column, layout.names_or_numbers) for column in columns] or range(layout.width)
        for lines, cells in data_rows(file, layout, self.options, self.progress, self.notes):
            yield Records(file, "line", lines, [_python_texts(cells[index]) for index in indices])

    def _parquet(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        opened, start = open_parquet(file), 0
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

    def _parquet_batches(self, file: File, opened: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        rows = min(BLOCK_ROWS, 1 + _PARQUET_BLOCK_BYTES * opened.metadata.num_rows // file.size)
        for batch in opened.iter_batches(rows, columns=columns, use_threads=file.is_at_hand):
            yield batch
            if self.progress:
                self.progress(file.size * len(batch) // opened.metadata.num_rows)

    def _json(self, file: File, columns: Sequence[ColumnKey]) -> Iterator[Records]:
        records = self._json_objects(file, columns, self.progress)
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
            yield Records(file, block[0][0], [at for _, at, _ in block], cells)

    def _json_objects(
        self, file: File, columns: Sequence[ColumnKey], progress: Progress | None
    ) -> Iterator[tuple[str, int, dict[Any, Any]]]:
        for unit, at, record in _json_records(file, columns, self.encoding, progress):
            if not isinstance(record, dict):
                raise DataError(f"{file}, {unit} {at}: expected an object, not {record!r:.60}. Write one for each row.")
            yield unit, at, record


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


def _bounded(rows: Iterator[Any], size_of: Callable[[Any], int]) -> list[Any]:
    """Takes the next block from `rows`: many short rows, or fewer long ones. Only one row in 16 is measured."""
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


def _json_records(
    file: File, columns: Sequence[ColumnKey], encoding: str, progress: Progress | None
) -> Iterator[tuple[str, int, Any]]:
    """Yields each record as its unit ("line" or "record"), its number from 1, and its value.

    The wanted `columns` decide whether a document that is one object is a record itself, or wraps a list of them.
    """
    lines = ((at, line) for at, line in enumerate(read_lines(file, encoding, progress), 1) if line.strip())
    opening = list(islice(lines, 2))
    if _are_lines(file, [line.strip() for _, line in opening]):
        return (("line", at, parse_json(line, f"{file}, line {at}")) for at, line in chain(opening, lines))
    return (("record", at, record) for at, record in enumerate(_records_in(_document(file, encoding), columns), 1))


def _are_lines(file: File, opening: list[str]) -> bool:
    """Whether a file is JSON Lines. Its first two lines decide, since people give either suffix to either kind."""
    if not opening:
        return True
    if opening[0].startswith("["):
        return len(opening) > 1 and opening[0].endswith("]") and opening[1].startswith("[")
    return opening[0].startswith("{") and (file.suffix != ".json" or (opening[0].endswith("}") and len(opening) > 1))


def _document(file: File, encoding: str) -> Any:
    pieces, size = [], 0
    for piece in read_pieces(file, encoding):
        pieces.append(piece)
        if (size := size + len(piece)) > _LARGEST_JSON:
            raise DataError(f"{file} is one JSON document of over 1 GiB. Write it as JSON Lines.")
    return parse_json("".join(pieces), str(file))


def _records_in(document: Any, columns: Sequence[ColumnKey]) -> list[Any]:
    """Returns a document's records. An object with one list wraps them, unless only the object has a wanted column."""

    def has_column(value: Any) -> bool:
        names = list(value) if isinstance(value, dict) else []
        return any(match_column(column, names) or match_column(str(column).split(".")[0], names) for column in columns)

    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) != 1 or (has_column(document) and not any(map(has_column, lists[0][:1]))):
        return [document]
    return lists[0]
