"""The records of JSON Lines, and of a JSON document that holds a list of them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from loaderspec._errors import DataError
from loaderspec._records.delimited import ColumnKey, Forgive, match_column
from loaderspec._storage import (
    UNDECODED,
    File,
    Progress,
    Span,
    not_decodable,
    parse_json,
    read_line_blocks,
    read_pieces,
)

BLOCK_ROWS = 8192
_LARGEST_JSON = 1 << 30


class JsonBlock(NamedTuple):
    """Some records, each with its number from 1. `unit` is what those count: "line" or "record"."""

    unit: str
    numbers: Sequence[int]
    records: list[Any]


class JsonReader:
    """Reads a file, or a `span` of its lines. Afterwards `lines` is how many lines it has read."""

    def __init__(
        self, file: File, encoding: str, progress: Progress | None, span: Span | None, forgive: Forgive
    ) -> None:
        self._file, self._encoding, self._progress, self._span, self._forgive = file, encoding, progress, span, forgive
        self.lines = 0

    def blocks(self, columns: Sequence[ColumnKey]) -> Iterator[JsonBlock]:
        """The wanted `columns` decide whether a document that is one object is a record, or wraps a list of them."""
        blocks = read_line_blocks(self._file, self._encoding, self._progress, self._span, is_strict=False)
        first: list[list[str]] = []
        while len(opening := list(islice(filter(None, map(str.strip, chain(*first))), 2))) < 2:
            if (block := next(blocks, None)) is None:
                break
            first.append(block)
        if self._span is not None or are_lines(self._file, opening):
            for block in chain(first, blocks):
                for start in range(0, len(block), BLOCK_ROWS):
                    yield self._parsed(block[start : start + BLOCK_ROWS])
            return
        del first, opening
        records, start = iter(_records_in(self._document(), columns)), 1
        while some := bounded(records, lambda record: len(str(record))):
            yield JsonBlock("record", range(start, start + len(some)), some)
            start += len(some)

    def _parsed(self, lines: list[str]) -> JsonBlock:
        first = 1 + self.lines + (self._span.lines_before if self._span else 0)
        self.lines += len(lines)
        with suppress(ValueError, RecursionError):
            if not any(UNDECODED in line for line in lines):
                return JsonBlock("line", range(first, first + len(lines)), list(map(json.loads, lines)))
        sound = {}
        for number, line in enumerate(lines, first):
            try:
                if UNDECODED in line:
                    raise not_decodable(self._file, number, self._encoding)
                if line.strip():
                    sound[number] = parse_json(line, f"{self._file}, line {number}")
            except DataError as error:
                self._forgive(self._file, "line", number, error)
        return JsonBlock("line", list(sound), list(sound.values()))

    def _document(self) -> Any:
        pieces, size = [], 0
        for piece in read_pieces(self._file, self._encoding):
            pieces.append(piece)
            if (size := size + len(piece)) > _LARGEST_JSON:
                raise DataError(f"{self._file} is one JSON document of over 1 GiB. Write it as JSON Lines.")
        return parse_json("".join(pieces), str(self._file))


def are_lines(file: File, opening: list[str]) -> bool:
    """Whether a file is JSON Lines. Its first two lines decide, since people give either suffix to either kind."""
    if not opening:
        return True
    if opening[0].startswith("["):
        return len(opening) > 1 and opening[0].endswith("]") and opening[1].startswith("[")
    return file.suffix != ".json" or (opening[0].startswith("{") and opening[0].endswith("}") and len(opening) > 1)


def bounded(rows: Iterator[Any], size_of: Callable[[Any], int]) -> list[Any]:
    """Takes the next block from `rows`: many short rows, or fewer long ones. Only one row in 16 is measured."""
    block: list[Any] = []
    size = 0
    while len(block) < BLOCK_ROWS and size < 1 << 20 and (more := list(islice(rows, 16))):
        block += more
        size += 16 * size_of(more[0])
    return block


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
