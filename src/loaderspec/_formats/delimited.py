"""CSV and TSV: finding the header and the separator, then reading every row."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, NamedTuple

from loaderspec._errors import DataError, check_count, listing, refuse_idle_options, suggest
from loaderspec._formats.quoting import quotes_are_syntax
from loaderspec._storage import LONGEST_LINE, File, Progress, read_line_blocks, read_lines, read_pieces

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
# A column's name, or its number from 0.
ColumnKey = str | int
_HEADER_SEARCH_LINES = 100
# The csv module takes a lone CR for a line break. No decoded text holds this surrogate, so it can stand in.
_CR = "\udc0d"
_RAGGED = "rows with too many or too few cells were skipped"


@dataclass(frozen=True)
class TextOptions:
    """How to read text files.

    Attributes:
        max_ragged_rows: Rows with too many or too few cells to skip. None where users have no such option.
        header: Whether the first row names the columns. None leaves that to the columns that are asked for.
        separator: What stands between cells. None finds it from the file.
        quoting: Whether a double quote encloses a cell, or else is text. None finds that from the file.
    """

    encoding: str = "utf-8"
    max_ragged_rows: int | None = None
    header: bool | None = None
    separator: str | None = None
    quoting: bool | None = None

    def __post_init__(self) -> None:
        check_count("max_ragged_rows", self.max_ragged_rows or 0, least=0)
        if not isinstance(self.header, bool | None):
            raise DataError(
                f"header says whether the first row names the columns. Give true or false, not {self.header!r}."
            )

    def refuse_unless_delimited(self, files: Sequence[File]) -> None:
        if not any(file.suffix in DELIMITED_SUFFIXES for file in files):
            refuse_idle_options(
                "without CSV or TSV files", header=self.header is not None, max_ragged_rows=self.max_ragged_rows
            )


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


def _cells(line: str, separator: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line.replace("\r", " ")], delimiter=separator, skipinitialspace=True), [])
    ]


def find_layout(file: File, wanted: Sequence[ColumnKey], options: TextOptions) -> Layout:
    encoding = options.encoding
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    lines = list(islice(read_lines(file, encoding), _HEADER_SEARCH_LINES))
    if not any(map(str.strip, lines)):
        raise DataError(f"{file} is empty. Remove it, or write it again.")
    names = [column for column in wanted if isinstance(column, str)]
    headless = bool(wanted) and not names if options.header is None else not options.header
    separators = ",\t;|" if file.suffix == ".csv" else "\t,;|"
    candidates = [_candidate(lines, separator, names, headless) for separator in separators]
    layout = max(candidates, key=lambda candidate: candidate[0])[1]
    if layout.separator != "\t":
        return layout
    if not any('"' in piece for piece in read_pieces(file, encoding)):
        return layout._replace(quoted=False)
    table = islice(read_lines(file, encoding), max(0, layout.skip - 1), None)
    return layout._replace(quoted=quotes_are_syntax(table, layout.width, has_header=layout.names is not None))


def _candidate(lines: list[str], separator: str, names: list[str], headless: bool) -> tuple[tuple[float, ...], Layout]:
    """The layout under one separator, and how well it fits."""
    rows = [(at, _cells(line, separator)) for at, line in enumerate(lines) if line.strip(f" \t{separator}")]
    if separator == "\t" and headless:
        rows = [(at, lines[at].split("\t")) for at, _ in rows]
    rows = [(at, cells) for at, cells in rows if not re.fullmatch(r'"?sep=.?"?', lines[at])] or [(0, [""])]
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda count: (widths[count], count))
    evenness = widths[width] / len(rows) if width > 1 else 0.5 * (separator in ",\t")
    if headless:
        return (evenness,), Layout(separator, None, rows[0][0], width)
    named = [row for row in rows if names and all(match_column(name, row[1]) for name in names)]
    # A title has one cell, or is filled out with empty ones; unnamed index columns leave the first ones empty.
    filled = max(sum(map(bool, cells)) for _, cells in rows[:20])
    least = min(filled, max(2, min(width, filled) - 1))
    full = [row for row in rows if sum(map(bool, row[1])) >= least or _lacks_only_index_names(row[1], width)]
    at, header = (named or full or rows)[0]
    if not named and len(header) == 1 == width:
        evenness /= 2
    return (bool(named), len(header) > 1, evenness), Layout(separator, header, at + 1, len(header))


def _lacks_only_index_names(cells: list[str], width: int) -> bool:
    is_named = list(map(bool, cells))
    return len(cells) == width and is_named[-1] and is_named == sorted(is_named)


def read_blocks(
    file: File, layout: Layout, options: TextOptions, progress: Progress | None, notes: Counter[str], split: Split
) -> Iterator[tuple[Sequence[int], Sequence[Sequence[str]]]]:
    """Many rows at a time: their line numbers, and their cells by column."""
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
        if (columns := split(block, layout)) is not None:
            yield range(number, number + len(block)), columns
            number += len(block)
            continue
        waiting.extend(block)
        if records := list(_records(file, layout, lines, number + len(block), options, notes)):
            numbers, rows = zip(*records)
            yield numbers, list(zip(*rows))


def regular_columns(lines: list[str], layout: Layout) -> list[list[str]] | None:
    """The cells of lines that need no second look, split without a Python step for each."""
    separator, width = layout.separator, layout.width
    text = separator.join(lines)
    if (layout.quoted and '"' in text) or set(map(str.count, lines, repeat(separator))) != {width - 1}:
        return None
    cells = text.split(separator)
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
        cells = _quoted_cells(file, number, line, lines, separator) if quoted and '"' in line else line.split(separator)
        if len(cells) != width or not cells[0].strip():
            if not "".join(cells).strip():
                notes["blank rows were skipped"] += 1
                continue
            # Separators at the end of a row, or of the header, hold nothing.
            missing = "".join((names or ["?"] * width)[len(cells) :])
            if missing or "".join(cells[width:]).strip():
                fault = f"expected {width} cells separated by {separator!r}, found {len(cells)}"
                _skip_ragged_row(file, number, fault, options.max_ragged_rows, notes)
                continue
            cells = (cells + [""] * width)[:width]
        if cells[0] == first_name and [cell.strip() for cell in cells] == names:
            notes["repeated headers were skipped"] += 1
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


def _quoted_cells(file: File, number: int, line: str, lines: Iterator[tuple[int, str]], separator: str) -> list[str]:
    def record() -> Iterator[str]:
        yield line.replace("\r", _CR) + "\n"
        for _, following in lines:
            yield following.replace("\r", _CR) + "\n"

    try:
        cells = next(csv.reader(record(), delimiter=separator, strict=True, skipinitialspace=separator != "\t"))
    except csv.Error as error:
        raise DataError(
            f"{file}, line {number}: a quoted cell is not closed properly ({error}). Close it, and double the quotes "
            "inside it."
        ) from None
    return [cell.replace(_CR, "\r") for cell in cells]
