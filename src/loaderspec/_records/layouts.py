"""Finding a delimited file's separator, header and quoting."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from loaderspec._errors import DataError, listing
from loaderspec._records.csv_parser import CUT, NUMBER, QuoteError, cells_of, marked_row
from loaderspec._records.delimited import ColumnKey, Layout, TextOptions, match_column
from loaderspec._records.doubtful_rows import are_names, has_word_above_values, may_be_header, sign_of_data
from loaderspec._storage import File, read_lines, read_pieces

_LINES_SEARCHED = 100
# A quote that stays open for longer is a stray one.
_MOST_LINES_IN_A_ROW = 10_000
# Text is full of these, so they are never taken for the separator unasked.
_RARE_SEPARATORS = ("::", " ", ":", "^", "~", "¦", "\x01", "\x1f")


class _Row(NamedTuple):
    """A row's first line and the line after its last, both counted from 0, and its stripped cells."""

    start: int
    stop: int
    cells: list[str]


_EMPTY_ROW = _Row(0, 1, [""])


def find_layout(file: File, wanted: Sequence[ColumnKey], options: TextOptions) -> Layout:
    """Finds from the first lines whatever the options leave open. The names in `wanted` mark the header."""
    lines = _first_lines(file, options)
    if not any(map(str.strip, lines)):
        raise DataError(f"{file} is empty. Remove it, or write it again.")
    names = [column for column in wanted if isinstance(column, str)]
    headless = bool(wanted) and not names if options.header is None else not options.header
    separators = [options.separator] if options.separator else ",\t;|" if file.suffix == ".csv" else "\t,;|"
    candidates = [_candidate(lines, separator, names, headless, options.quoting) for separator in separators]
    layout = max(candidates, key=lambda candidate: candidate[0])[1]
    if layout.width == 1 and not any(match_column(name, layout.names or ()) for name in names):
        _refuse_other_separator(file, lines, layout, options)
    if headless and options.header is None:
        layout = _with_evident_header(file, lines, layout, options)
    _refuse_unclosed_header(file, lines, layout)
    return layout._replace(quoted=_is_quoted(file, layout, options))


def _refuse_unclosed_header(file: File, lines: list[str], layout: Layout) -> None:
    """Refuses a header that spans lines only because of a stray quote, and so would swallow rows."""
    if layout.data_start > layout.table_start + 1:
        try:
            marked_row(lines[layout.table_start], lines[layout.table_start + 1 :], layout.separator, quoted=True)
        except QuoteError as error:
            raise error.at(file, layout.table_start + 1) from None


def _first_lines(file: File, options: TextOptions) -> list[str]:
    return list(islice(read_lines(file, options.encoding), _LINES_SEARCHED))


def _with_evident_header(file: File, lines: list[str], layout: Layout, options: TextOptions) -> Layout:
    """Returns the layout with a header if the file plainly has one, though its columns were asked for by number."""
    rows = _rows(lines, layout.separator, quoted=options.quoting is not False) or [_EMPTY_ROW]
    # A title would otherwise hide the header below it.
    for at, stop, first in rows[0], _first_below_titles(rows, layout.width):
        below = [row.cells for row in rows if row.start > at and len(row.cells) == layout.width]
        if len(first) != layout.width or not below:
            continue
        is_unlike = has_word_above_values(first, below)
        if is_unlike and are_names(first) and not sign_of_data(first, below):
            return layout._replace(names=first, table_start=at, data_start=stop)
        if is_unlike or may_be_header(first, below):
            raise DataError(
                f"{file}, line {at + 1} ({listing(first, 5):.100}) may be a header, though the columns are given by "
                "number. Set header to true if it names the columns, or to false to read it as a row."
            )
    return layout


def refuse_uncertain_header(file: File, layout: Layout, options: TextOptions) -> None:
    """Refuses a header that may be data or a title. Call it when no option or column name has confirmed the header."""
    header, rows = layout.names or [], _rows(_first_lines(file, options), layout.separator, layout.quoted)
    below = [row.cells for row in rows if row.start >= layout.data_start]
    if sign := sign_of_data(header, below):
        raise DataError(
            f"{file}: the first row ({listing(header, 5):.100}) may be data and no header, since {sign}. Set header to "
            "true if it names the columns, or to false to read it as a row."
        )
    rivals = _partly_named([row for row in rows if row.start < layout.table_start], layout.width)
    if rivals and not has_word_above_values(header, below) and not any(map(NUMBER.fullmatch, header)):
        raise DataError(
            f"{file}: either line {rivals[-1].start + 1} or line {layout.table_start + 1} could be the header. List "
            "the columns to read, or remove the lines above the header."
        )


def _is_quoted(file: File, layout: Layout, options: TextOptions) -> bool:
    if options.quoting is not None:
        return options.quoting
    if layout.separator != "\t":
        return True
    if not any('"' in piece for piece in read_pieces(file, options.encoding)):
        return False
    table = islice(read_lines(file, options.encoding), layout.table_start, None)
    return _quotes_are_syntax(table, layout.width, has_header=layout.names is not None)


def _quotes_are_syntax(lines: Iterator[str], width: int, has_header: bool) -> bool:
    """Whether quotes enclose cells in these lines of a TSV, which begin with any header. A row has `width` cells.

    Corpora write a quotation mark as it stands, while pandas and spreadsheets wrap some cells in quotes. So quotes are
    syntax only if the whole file is quoted as those writers do it, and something shows that a writer did.
    """
    needs_quotes = spans_lines = has_uneven_lines = has_quoted_commas = has_bare_commas = False
    for number, line in enumerate(lines):
        has_uneven_lines |= bool(line.strip()) and line.count("\t") != width - 1
        if '"' not in line:
            has_bare_commas |= "," in line
            continue
        try:
            cells = marked_row(line, islice(lines, _MOST_LINES_IN_A_ROW + 1), "\t", quoted=True).split(CUT)
        except QuoteError:
            return False
        quoted = [cell[1:-1] for cell in cells if cell.startswith('"')]
        bare = "".join(cell for cell in cells if not cell.startswith('"'))
        if '"' in bare:
            return False
        later_lines = "\t".join(cells).split("\n")[1:]
        needs_quotes |= (has_header and number == 0) or any(map(_needs_quotes, quoted))
        spans_lines |= bool(later_lines)
        has_uneven_lines |= any(later.count("\t") != width - 1 for later in later_lines)
        has_quoted_commas |= any("," in cell for cell in quoted)
        has_bare_commas |= "," in bare
    if needs_quotes:
        return True
    if spans_lines:
        # If every line has a row's number of cells, the quotes more likely mark a quotation across rows.
        return has_uneven_lines
    # Spreadsheets quote every cell that has a comma.
    return has_quoted_commas and not has_bare_commas


def _needs_quotes(inside: str) -> bool:
    """Whether a cell holds what only quoting can carry. A tab in a cell of several lines may be a true separator."""
    return '"' in inside or ("\n" not in inside and ("\t" in inside or "\r" in inside))


def _rows(lines: list[str], separator: str, quoted: bool) -> list[_Row]:
    """Parses the rows that hold anything, less Excel's line that names the separator."""
    numbered, marked = enumerate(lines), {}
    for at, line in numbered:
        if line.strip(f" \t{separator}") and not re.fullmatch(r'"?sep=.?"?', line):
            # A quoted cell may go on in the next lines. Between tabs, a quote is too often mere text to go by.
            following = () if separator == "\t" else (later for _, later in numbered)
            marked[at] = marked_row(line, following, separator, quoted, strict=False)
    return [
        _Row(at, at + 1 + row.count("\n"), [cell.strip() for cell in cells])
        for (at, row), cells in zip(marked.items(), cells_of(list(marked.values()), quoted))
    ]


def _candidate(
    lines: list[str], separator: str, names: list[str], headless: bool, quoting: bool | None
) -> tuple[tuple[float, ...], Layout]:
    """Returns a score for how well this separator fits, where higher is better, and the layout that it gives."""
    quoted = not (separator == "\t" and headless) if quoting is None else quoting
    rows = _rows(lines, separator, quoted) or [_EMPTY_ROW]
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda count: (widths[count], count))
    evenness = widths[width] / len(rows) if width > 1 else 0.5 * (separator in ",\t")
    if headless:
        return (evenness,), Layout(separator, None, rows[0].start, rows[0].start, width)
    named = [row for row in rows if names and all(match_column(name, row.cells) for name in names)]
    start, stop, header = named[0] if named else _first_below_titles(rows, width)
    if not named and len(header) == 1 == width:
        evenness /= 2
    return (bool(named), len(header) > 1, evenness), Layout(separator, header, start, stop, len(header))


def _first_below_titles(rows: list[_Row], width: int) -> _Row:
    """Returns the first row that is no title. A title fills few cells, whereas a header lacks only an index's name."""
    filled = max(sum(map(bool, row.cells)) for row in rows[:20])
    least = min(filled, max(2, min(width, filled) - 1))
    full = [row for row in rows if sum(map(bool, row.cells)) >= least or _lacks_only_index_names(row.cells, width)]
    first = (full or rows)[0]
    # A header that leaves several columns unnamed looks like a title too, but has data right below it.
    above = _partly_named([row for row in rows if row.start < first.start], width)
    is_data = above and sign_of_data(first.cells, [row.cells for row in rows if row.start > first.start])
    return above[-1] if is_data else first


def _partly_named(rows: list[_Row], width: int) -> list[_Row]:
    return [row for row in rows if len(row.cells) == width and sum(map(bool, row.cells)) > 1]


def _lacks_only_index_names(cells: list[str], width: int) -> bool:
    is_named = list(map(bool, cells))
    return len(cells) == width and is_named[-1] and is_named == sorted(is_named)


def _refuse_other_separator(file: File, lines: list[str], layout: Layout, options: TextOptions) -> None:
    """Refuses to read as one column what another separator cuts into the same number of cells in every line."""
    if options.separator:
        return
    for separator in _RARE_SEPARATORS:
        rows = [row.cells for row in _rows(lines[layout.table_start :], separator, quoted=True)]
        if len(rows) < 2 or len(set(map(len, rows))) > 1 or len(rows[0]) == 1:
            continue
        # Without a header to go by, these could be short sentences or addresses.
        if layout.names or separator not in (" ", ":") or any(map(NUMBER.fullmatch, rows[0])):
            raise DataError(
                f"{file} has no comma, tab, semicolon or bar between its cells, but {separator!r} cuts each line into "
                f"{len(rows[0])}. Set separator to {separator!r}, or to ',' if it is one column."
            )
