"""One reader for tables in TSV, CSV, JSON, JSON Lines, Parquet and plain lines, gzipped or not."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from loaderspec._errors import DataError
from loaderspec._formats.delimited import Column, column_index, find_layout, read_blocks
from loaderspec._storage.text import Progress, format_suffix, parse_json, read_lines, read_pieces

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
BLOCK_ROWS = 8192
_LARGEST_JSON = 1 << 30


def with_gzip(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + gz for suffix in suffixes for gz in ("", ".gz"))


TABLE_SUFFIXES = with_gzip(*DELIMITED_SUFFIXES, *JSON_SUFFIXES) + PARQUET_SUFFIXES


class Block(NamedTuple):
    """Some rows, by column, with where each came from."""

    path: Path
    unit: str
    numbers: Sequence[int]
    columns: list[Sequence[Any]]

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.numbers[row]}"

    def texts(self, column: int) -> list[str]:
        """A column's cells as stripped text. Only a real null is empty: `NA` and `None` are words."""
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


class TableReader:
    """Counts in `notes` whatever it passes over."""

    def __init__(self, encoding: str = "utf-8", progress: Progress | None = None) -> None:
        self.encoding, self.progress = encoding, progress
        self.notes: Counter[str] = Counter()

    def column_names(self, path: Path, hints: Sequence[Column] = ()) -> list[str]:
        """`hints` are names that would mark the header."""
        if format_suffix(path) in PARQUET_SUFFIXES:
            return open_parquet(path).schema_arrow.names
        if format_suffix(path) in JSON_SUFFIXES:
            return next((list(record) for _, _, record in TableReader(self.encoding)._json_records(path)), [])
        return find_layout(path, hints, self.encoding).names or []

    def blocks(self, files: Sequence[Path], columns: Sequence[Column]) -> Iterator[Block]:
        for path in files:
            suffix = format_suffix(path)
            read = (
                self._parquet
                if suffix in PARQUET_SUFFIXES
                else self._json
                if suffix in JSON_SUFFIXES
                else self._delimited
            )
            yield from read(path, columns)

    def lines(self, files: Sequence[Path]) -> Iterator[Block]:
        for path in files:
            lines, start = read_lines(path, self.encoding, self.progress), 1
            while block := _bounded(lines, len):
                yield Block(path, "line", range(start, start + len(block)), [block])
                start += len(block)

    def documents(self, files: Sequence[Path], column: str) -> Iterator[list[str]]:
        """The lines of text files and one column of tables, less the blank ones."""
        for path in files:
            is_table = path.name.lower().endswith(TABLE_SUFFIXES)
            for block in self.blocks([path], [column]) if is_table else self.lines([path]):
                texts = [text for text in block.texts(0) if text]
                self.notes["blank rows were skipped"] += len(block.numbers) - len(texts)
                if texts:
                    yield texts

    def _delimited(self, path: Path, columns: Sequence[Column]) -> Iterator[Block]:
        layout = find_layout(path, columns, self.encoding)
        names = layout.names or [str(index) for index in range(layout.width)]
        indices = [column_index(path, column, names) for column in columns] or range(layout.width)
        for numbers, by_column in read_blocks(path, layout, self.encoding, self.progress, self.notes):
            yield Block(path, "line", numbers, [by_column[index] for index in indices])

    def _parquet(self, path: Path, columns: Sequence[Column]) -> Iterator[Block]:
        file, start = open_parquet(path), 0
        names = file.schema_arrow.names
        nested = [column not in names and "." in str(column) for column in columns]
        keys = [str(column).split(".") if is_nested else [column] for column, is_nested in zip(columns, nested)]
        tops = [names[column_index(path, key[0], names)] for key in keys]
        try:
            for batch in file.iter_batches(BLOCK_ROWS, columns=list(dict.fromkeys(tops))):
                cells = [
                    [_look_up(cell, key[1:], str(path)) for cell in batch[top].to_pylist()]
                    for top, key in zip(tops, keys)
                ]
                yield Block(path, "row", range(start, start + len(batch)), list(cells))
                start += len(batch)
        except (OSError, pyarrow.ArrowException) as error:
            raise DataError(f"{path} is corrupt after row {start}: {error}. Write it again.") from error
        if self.progress:
            self.progress(path.stat().st_size)

    def _json(self, path: Path, columns: Sequence[Column]) -> Iterator[Block]:
        records = self._json_records(path)
        while block := _bounded(
            records, lambda record: sum(len(cell) for cell in record[2].values() if type(cell) is str)
        ):
            cells: list[Sequence[Any]] = [
                [
                    record[column]
                    if column in record
                    else _look_up(record, str(column).split("."), f"{path}, {unit} {at}")
                    for unit, at, record in block
                ]
                for column in columns
            ]
            yield Block(path, block[0][0], [at for _, at, _ in block], cells)

    def _json_records(self, path: Path) -> Iterator[tuple[str, int, dict[Any, Any]]]:
        lines = (
            (at, line) for at, line in enumerate(read_lines(path, self.encoding, self.progress), 1) if line.strip()
        )
        opening = list(islice(lines, 1))
        first = opening[0][1].strip() if opening else "{}"
        records: Iterator[tuple[str, int, Any]]
        if first.startswith("{") and (first.endswith("}") or format_suffix(path) != ".json"):
            records = (("line", at, parse_json(line, f"{path}, line {at}")) for at, line in chain(opening, lines))
        else:
            records = (("record", at, record) for at, record in enumerate(self._json_document(path), 1))
        for unit, at, record in records:
            if not isinstance(record, dict):
                raise DataError(f"{path}, {unit} {at}: expected an object, not {record!r:.60}. Write one for each row.")
            yield unit, at, record

    def _json_document(self, path: Path) -> list[Any]:
        pieces, size = [], 0
        for piece in read_pieces(path, self.encoding):
            pieces.append(piece)
            if (size := size + len(piece)) > _LARGEST_JSON:
                raise DataError(f"{path} is one JSON document of over 1 GiB. Write it as JSON Lines.")
        document = parse_json("".join(pieces), str(path))
        if isinstance(document, dict) and len(lists := [v for v in document.values() if isinstance(v, list)]) == 1:
            return lists[0]
        return document if isinstance(document, list) else [document]


def _bounded(rows: Iterator[Any], size_of: Any) -> list[Any]:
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
        record = record[names[column_index(Path(place), key, names)]]
    return record


def open_parquet(path: Path, **options: Any) -> Any:
    try:
        return pyarrow.parquet.ParquetFile(path, **options)
    except (OSError, pyarrow.ArrowException) as error:
        raise DataError(f"{path} is truncated or is not Parquet: {error} Write it again, or leave it out.") from error
