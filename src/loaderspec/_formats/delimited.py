"""Reading the rows of CSV, TSV and other delimited text, once their layout is known."""

import csv
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from loaderspec._errors import DataError, check_choice, check_count, listing, refuse_idle_options, suggest
from loaderspec._formats.parquet import PARQUET_SUFFIXES
from loaderspec._storage import File, Progress, read_line_blocks

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A column's name, or its number from 0.
ColumnKey = str | int
# The csv module takes a lone CR for a line break, and knows no separator of several characters. No decoded text holds
# these surrogates, so they can stand in.
_CR, _LONG_SEPARATOR = "\udc0d", "\udc1f"
_RAGGED = "rows with too many or too few cells were skipped"


@dataclass(frozen=True)
class TextOptions:
    """How to read text files.

    Attributes:
        max_ragged_rows: Rows with too many or too few cells to skip. None where users have no such option.
        header: Whether the first row names the columns. None leaves that to the columns that are asked for.
        separator: What stands between cells. A space means any run of spaces and tabs. None finds it from the file.
        quoting: Whether a double quote encloses a cell, or else is text. None finds that from the file.
        totals: "auto" skips rows of totals and refuses those in doubt, "skip" skips both, and "keep" neither. None is
            "auto" where users have no such option.
    """

    encoding: str = "utf-8"
    max_ragged_rows: int | None = None
    header: bool | None = None
    separator: str | None = None
    quoting: bool | None = None
    totals: str | None = None

    def __post_init__(self) -> None:
        check_count("max_ragged_rows", self.max_ragged_rows or 0, least=0)
        check_choice("totals", "auto" if self.totals is None else self.totals, ("auto", "skip", "keep"))
        if not isinstance(self.header, bool | None):
            raise DataError(
                f"header says whether the first row names the columns. Give true or false, not {self.header!r}."
            )
        if not isinstance(self.quoting, bool | None):
            raise DataError(f"quoting says whether quotes enclose cells. Give true or false, not {self.quoting!r}.")
        # A shell and YAML's single quotes both leave the backslash as it stands.
        if self.separator == r"\t":
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and not _can_separate(self.separator):
            raise DataError(
                f"separator must be the very characters between cells, such as ';', '\\t' or '::', not "
                f"{self.separator!r}. For any run of spaces, give ' '."
            )

    def is_delimited(self, file: File) -> bool:
        """Whether a file is delimited text: by its suffix, or because it is plain text and a separator is given."""
        if self.separator is None:
            return file.suffix in DELIMITED_SUFFIXES
        return file.suffix not in (*JSON_SUFFIXES, *PARQUET_SUFFIXES, ".arrow")

    def refuse_unless_delimited(self, files: Sequence[File], reason: str = "without CSV or TSV files") -> None:
        """Refuses the options that only delimited text has a use for, if none of the files is such."""
        if not any(map(self.is_delimited, files)):
            refuse_idle_options(
                reason,
                separator=self.separator,
                quoting=self.quoting is not None,
                header=self.header is not None,
                max_ragged_rows=self.max_ragged_rows,
                totals=self.totals not in (None, "auto"),
            )


def _can_separate(given: object) -> bool:
    """A word or a pattern, such as "tab" or pandas' "\\s+", would be looked for as it is spelled."""
    return isinstance(given, str) and bool(given) and not any(char.isalnum() or char in '"\r\n' for char in given)


PLAIN_UTF8 = TextOptions()


class Layout(NamedTuple):
    separator: str
    # The header's cells (None without one), the lines up to and including it, and the cells in a row.
    names: list[str] | None
    skip: int
    width: int
    quoted: bool = True

    @property
    def names_or_numbers(self) -> list[str]:
        return self.names or [str(index) for index in range(self.width)]


# Some rows' line numbers, and their cells by column.
Block = tuple[Sequence[int], Sequence[Any]]
# Lines as their cells by column, or None if some need a second look.
Split = Callable[[list[str], Layout], Sequence[Any] | None]


def match_column(wanted: ColumnKey, names: Sequence[str]) -> list[int]:
    """The columns of that name: exactly, or else apart from case and spaces."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if name.strip().lower() == str(wanted).strip().lower()]


def column_index(place: object, wanted: ColumnKey, names: Sequence[str]) -> int:
    found = [wanted] if isinstance(wanted, int) and 0 <= wanted < len(names) else match_column(wanted, names)
    if not found:
        if isinstance(wanted, int):
            hint = f"Give a number from 0 to {len(names) - 1}."
        elif not (hint := suggest(wanted, names)).startswith("Did"):
            hint = "Name one of those; without a header, give numbers from 0."
        raise DataError(f"{place} has no column {wanted!r}. Its columns are: {listing(names)}. {hint}")
    if len(found) > 1:
        raise DataError(f"{place} has {len(found)} columns named {wanted!r}. Rename all but one.")
    return found[0]


def cells_of(lines: Iterable[str], separator: str, quoted: bool, strict: bool = True) -> list[str]:
    """The cells of the row that begins with the first of `lines`. A quoted cell may take in those that follow."""
    lines = iter(lines)
    if separator == " ":
        lines = (line.replace("\t", " ").strip(" ") for line in lines)
    first = next(lines)
    if not quoted or '"' not in first:
        return list(filter(None, first.split(" "))) or [""] if separator == " " else first.split(separator)
    delimiter = separator if len(separator) == 1 else _LONG_SEPARATOR
    record = (line.replace("\r", _CR).replace(separator, delimiter) + "\n" for line in chain([first], lines))
    cells = next(csv.reader(record, delimiter=delimiter, strict=strict, skipinitialspace=separator != "\t"))
    return [cell.replace(_CR, "\r").replace(delimiter, separator) for cell in cells]


def read_blocks(
    file: File, layout: Layout, options: TextOptions, progress: Progress | None, notes: Counter[str], split: Split
) -> Iterator[Block]:
    """Yields many rows at a time. Blank rows and repeated headers hold nothing, and are passed over."""
    blocks, number = read_line_blocks(file, options.encoding, progress), 1
    waiting: deque[str] = deque()

    def following() -> Iterator[tuple[int, str]]:
        nonlocal number
        while True:
            waiting.extend(() if waiting else next(blocks, ()))
            if not waiting:
                return
            number += 1
            yield number - 1, waiting.popleft()

    lines = following()
    if titles := sum(bool(line.strip()) for _, line in islice(lines, layout.skip)) - (layout.names is not None):
        notes["lines above the header were skipped"] += titles
    while block := list(waiting) or next(blocks, []):
        waiting.clear()
        if (columns := _split_quickly(block, layout, split)) is not None:
            yield range(number, number + len(block)), columns
            number += len(block)
            continue
        waiting.extend(block)
        if records := list(_records(file, layout, lines, number + len(block), options, notes)):
            numbers, rows = zip(*records)
            yield numbers, list(zip(*rows))


def _split_quickly(lines: list[str], layout: Layout, split: Split) -> Sequence[Any] | None:
    if layout.separator != " ":
        return split(lines, layout)
    if layout.quoted and any('"' in line for line in lines):
        return None
    return split([" ".join(filter(None, line.replace("\t", " ").split(" "))) for line in lines], layout)


def regular_columns(lines: list[str], layout: Layout) -> list[list[str]] | None:
    """The cells of lines that need no second look, split without a Python step for each."""
    separator, width = layout.separator, layout.width
    text = "\n".join(lines)
    if (layout.quoted and '"' in text) or set(map(str.count, lines, repeat(separator))) != {width - 1}:
        return None
    cells = text.replace(separator, "\n").split("\n")
    columns = [cells[index::width] for index in range(width)]
    has_header = layout.names is not None and layout.names[0] in columns[0]
    return None if has_header or not all(map(str.strip, columns[0])) else columns


def _records(
    file: File, layout: Layout, lines: Iterator[tuple[int, str]], stop: int, options: TextOptions, notes: Counter[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells, up to line `stop` or the first row after it."""
    separator, width, names, quoted = layout.separator, layout.width, layout.names, layout.quoted
    first_name, number = names[0] if names and width > 1 else None, 0
    while number + 1 < stop and (found := next(lines, None)) is not None:
        number, line = found
        is_plain = separator != " " and not (quoted and '"' in line)
        cells = line.split(separator) if is_plain else _row_from(file, number, line, lines, layout)
        if len(cells) != width or not cells[0].strip():
            if not "".join(cells).strip():
                continue
            # Separators at the end of a row, or of the header, hold nothing.
            missing = "".join((names or ["?"] * width)[len(cells) :])
            if missing or "".join(cells[width:]).strip():
                fault = f"expected {width} cells separated by {separator!r}, found {len(cells)} in {line!r:.60}"
                _skip_ragged_row(file, number, fault, options.max_ragged_rows, notes)
                continue
            cells = (cells + [""] * width)[:width]
        if cells[0] == first_name and [cell.strip() for cell in cells] == names:
            continue
        yield number, cells


def _skip_ragged_row(file: File, line: int, fault: str, most: int | None, notes: Counter[str]) -> None:
    note = next((note for note in notes if note.startswith(_RAGGED)), f"{_RAGGED}, from {file.name}, line {line} on")
    notes[note] += 1
    if notes[note] > (most or 0):
        way_out = "" if most is None else f" To skip such rows, raise max_ragged_rows, which is {most}."
        raise DataError(
            f"{file}, line {line}: {fault}. Mend the row, or quote a cell that holds the separator or a line break."
            + way_out
        )


def _row_from(file: File, number: int, line: str, lines: Iterator[tuple[int, str]], layout: Layout) -> list[str]:
    try:
        return cells_of(chain([line], (following for _, following in lines)), layout.separator, layout.quoted)
    except csv.Error as error:
        raise DataError(
            f"{file}, line {number}: a quoted cell is not closed properly ({error}). Close it, and double the quotes "
            "inside it. If quotes are only text in this file, set quoting to false."
        ) from None
