"""The options of text files, and the rows of CSV, TSV and other delimited text whose layout is known."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, check_choice, check_count, listing, refuse_idle_options, suggest
from loaderspec._records.arrow import PARQUET_SUFFIXES
from loaderspec._records.csv_parser import CUT, QuoteError, marked_row, parse_marked_rows, parse_standard_lines
from loaderspec._storage import File, Progress, in_parallel, read_line_blocks

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A column's name, or its number from 0.
ColumnKey = str | int
# Is given a bad record's file, unit, number and error. If it raises nothing, the record is skipped.
Forgive = Callable[[File, str, int, DataError], None]
_BLOCKS_AT_ONCE = 2
_RAGGED = "rows with too many or too few cells were skipped"


def forgive_nothing(file: File, unit: str, number: int, error: DataError) -> None:
    raise error


@dataclass(frozen=True)
class TextOptions:
    """The options of every spec that reads text files, which are checked here once.

    Attributes:
        encoding: The encoding of a file that has no byte-order mark.
        max_ragged_rows: How many rows with too many or too few cells may be skipped. None allows none, and keeps
            errors from suggesting the option where users cannot set it.
        header: Whether the first row names the columns. With None, the columns that are asked for decide.
        separator: What stands between cells. A space means any run of spaces and tabs. None finds it from the file.
        quoting: Whether a double quote encloses a cell, or else is text. None finds that from the file.
        totals: "auto" skips rows of totals and refuses those in doubt, "skip" skips both, and "keep" neither. None acts
            as "auto", and keeps errors from suggesting the option.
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
    """Whether this can be a separator. Words and patterns, such as "tab" or pandas' "\\s+", cannot."""
    return isinstance(given, str) and bool(given) and not any(char.isalnum() or char in '"\r\n' for char in given)


PLAIN_UTF8 = TextOptions()


class Layout(NamedTuple):
    """How a delimited file is laid out.

    Attributes:
        names: The header's cells, or None if there is no header.
        table_start: The line on which the header, or else the first row, begins. Lines count from 0.
        data_start: The first line below the header.
        width: The number of cells in a row.
        quoted: Whether double quotes enclose cells, or else are text.
    """

    separator: str
    names: list[str] | None
    table_start: int
    data_start: int
    width: int
    quoted: bool = True

    @property
    def names_or_numbers(self) -> list[str]:
        return self.names or [str(index) for index in range(self.width)]


class DelimitedRows(NamedTuple):
    """Some rows of a delimited file: the line on which each begins, counted from 1, and their cells as text."""

    lines: Sequence[int]
    cells: pa.RecordBatch

    def place(self, file: File, row: int) -> str:
        return f"{file}, line {self.lines[row]}"

    def without(self, rows: np.ndarray) -> "DelimitedRows":
        """Returns this block less the rows at these positions."""
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.lines)), rows)
        return DelimitedRows(np.take(self.lines, kept).tolist(), self.cells.take(kept))


def match_column(wanted: ColumnKey, names: Sequence[str]) -> list[int]:
    """Returns the positions of the columns with exactly that name, or else with it apart from case and spaces."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if name.strip().lower() == str(wanted).strip().lower()]


def column_index(place: object, wanted: ColumnKey, names: Sequence[str]) -> int:
    """Returns the position of one column, and refuses a name that is missing or repeated. Errors begin with `place`."""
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


def read_blocks(
    file: File,
    layout: Layout,
    options: TextOptions,
    progress: Progress | None,
    notes: Counter[str],
    forgive: Forgive,
) -> Iterator[DelimitedRows]:
    """Yields a file's rows, many at a time, less blank rows and repeats of the header.

    Titles and ragged rows that it skips are counted in `notes`. Those past the limit go to `forgive`.
    """
    blocks = _lines_below_header(read_line_blocks(file, options.encoding, progress), layout, notes)
    for block in _BlockParser(file, layout, options, notes, forgive, blocks):
        block = block.without(_blank_rows(block.cells))
        block = block.without(_repeated_headers(block.cells, layout))
        if block.lines:
            yield block


def _lines_below_header(blocks: Iterator[list[str]], layout: Layout, notes: Counter[str]) -> Iterator[list[str]]:
    start = 0
    for lines in blocks:
        if titles := sum(bool(line.strip()) for line in lines[: max(0, layout.table_start - start)]):
            notes["lines above the header were skipped"] += titles
        if below := lines[max(0, layout.data_start - start) :]:
            yield below
        start += len(lines)


class _BlockParser:
    """Parses blocks of lines. Threads take those of standard CSV, and any other is checked here line by line."""

    def __init__(
        self,
        file: File,
        layout: Layout,
        options: TextOptions,
        notes: Counter[str],
        forgive: Forgive,
        blocks: Iterator[list[str]],
    ) -> None:
        self._forgive = forgive
        self.file, self.layout, self.options, self.notes = file, layout, options, notes
        self._blocks = in_parallel(self._with_standard_cells, blocks, _BLOCKS_AT_ONCE)
        self._waiting: deque[str] = deque()
        self._lines_read = layout.data_start

    def _with_standard_cells(self, lines: list[str]) -> tuple[list[str], pa.RecordBatch | None]:
        return lines, parse_standard_lines(lines, self.layout.separator, self.layout.quoted, self.layout.width)

    def __iter__(self) -> Iterator[DelimitedRows]:
        for lines, cells in self._blocks:
            if cells is None:
                self._waiting.extend(lines)
            else:
                yield DelimitedRows(range(self._lines_read + 1, self._lines_read + 1 + len(lines)), cells)
                self._lines_read += len(lines)
            while self._waiting:
                if rows := dict(self._marked_rows()):
                    yield DelimitedRows(
                        list(rows), parse_marked_rows(list(rows.values()), self.layout.quoted, self.layout.width)
                    )

    def _lines(self) -> Iterator[str]:
        """Yields the waiting lines, and then those of later blocks, into which a quoted cell may run."""
        while True:
            while self._waiting:
                self._lines_read += 1
                yield self._waiting.popleft()
            if (block := next(self._blocks, None)) is None:
                return
            self._waiting.extend(block[0])

    def _marked_rows(self) -> Iterator[tuple[int, str]]:
        """Yields the line number and the marked text of each row that begins in the waiting lines."""
        separator, width = self.layout.separator, self.layout.width
        lines, stop = self._lines(), self._lines_read + len(self._waiting)
        while self._lines_read < stop:
            line, number = next(lines), self._lines_read
            try:
                row = marked_row(line, lines, separator, self.layout.quoted)
            except QuoteError as error:
                raise error.at(self.file, number) from None
            if (found := row.count(CUT) + 1) == width:
                yield number, row
            elif _lacks_or_adds_nothing(cells := row.split(CUT), self.layout):
                yield number, CUT.join((cells + [""] * width)[:width])
            else:
                fault = f"expected {width} cells separated by {separator!r}, found {found} in {line!r:.60}"
                if error_of_row := _count_ragged_row(
                    self.file, number, fault, self.options.max_ragged_rows, self.notes
                ):
                    self._forgive(self.file, "line", number, error_of_row)


def _lacks_or_adds_nothing(cells: list[str], layout: Layout) -> bool:
    """Whether a row of the wrong width is blank, or differs from the header only by separators at the end of either."""

    def is_blank(cell: str) -> bool:
        return not (cell[1:-1] if layout.quoted and cell.startswith('"') else cell).strip()

    if len(cells) > layout.width:
        return all(map(is_blank, cells[layout.width :]))
    return (layout.names is not None and not any(layout.names[len(cells) :])) or all(map(is_blank, cells))


def _blank_rows(cells: pa.RecordBatch) -> np.ndarray:
    begin_blank = pc.or_(pc.equal(cells[0], ""), pc.utf8_is_space(cells[0]))
    return _rows_that_hold(cells, [""] * cells.num_columns, np.flatnonzero(begin_blank))


def _repeated_headers(cells: pa.RecordBatch, layout: Layout) -> np.ndarray:
    # In a single column, the header's word may well be a value too.
    if layout.names is None or layout.width == 1:
        return np.arange(0)
    return _rows_that_hold(cells, layout.names, np.flatnonzero(pc.equal(cells[0], layout.names[0])))


def _rows_that_hold(cells: pa.RecordBatch, texts: Sequence[str], rows: np.ndarray) -> np.ndarray:
    """Returns those of `rows` whose cells are these texts, apart from spaces around them."""
    for column, text in zip(cells.columns, texts):
        if len(rows):
            rows = rows[np.asarray(pc.equal(pc.utf8_trim_whitespace(column.take(rows)), text))]
    return rows


def _count_ragged_row(file: File, line: int, fault: str, most: int | None, notes: Counter[str]) -> DataError | None:
    """Counts a row that is skipped, and returns its error if no more may be."""
    note = next((note for note in notes if note.startswith(_RAGGED)), f"{_RAGGED}, from {file.name}, line {line} on")
    notes[note] += 1
    if notes[note] <= (most or 0):
        return None
    way_out = "" if most is None else f" To skip such rows, raise max_ragged_rows, which is {most}."
    remedy = "Mend the row, or quote a cell that holds the separator or a line break."
    return DataError(f"{file}, line {line}: {fault}. {remedy}{way_out}")
