"""Finding a delimited file's separator, header and quoting."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice

from loaderspec._errors import DataError, listing
from loaderspec._formats.delimited import ColumnKey, Layout, TextOptions, cells_of, match_column
from loaderspec._formats.doubtful_rows import NUMBER, are_names, has_word_above_values, may_be_header, sign_of_data
from loaderspec._formats.quoting import quotes_are_syntax
from loaderspec._storage import LONGEST_LINE, File, read_lines, read_pieces

_LINES_SEARCHED = 100
# Text is full of these, so they are never taken for the separator unasked.
_RARE_SEPARATORS = ("::", " ", ":", "^", "~", "¦", "\x01", "\x1f")

# A line's number from 0, and its stripped cells.
_Row = tuple[int, list[str]]


def find_layout(file: File, wanted: Sequence[ColumnKey], options: TextOptions) -> Layout:
    """Finds from the first lines whatever the options leave open. The names in `wanted` mark the header."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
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
    return layout._replace(quoted=_is_quoted(file, layout, options))


def _first_lines(file: File, options: TextOptions) -> list[str]:
    return list(islice(read_lines(file, options.encoding), _LINES_SEARCHED))


def _with_evident_header(file: File, lines: list[str], layout: Layout, options: TextOptions) -> Layout:
    """Numbered columns stand for a file without a header, but people also number those of a file that has one."""
    rows = _rows(lines, layout.separator, quoted=options.quoting is not False) or [(0, [""])]
    # A title would otherwise hide the header below it.
    for at, first in rows[0], _first_below_titles(rows, layout.width):
        below = [cells for line, cells in rows if line > at and len(cells) == layout.width]
        if len(first) != layout.width or not below:
            continue
        is_unlike = has_word_above_values(first, below)
        if is_unlike and are_names(first) and not sign_of_data(first, below):
            return layout._replace(names=first, skip=at + 1)
        if is_unlike or may_be_header(first, below):
            raise DataError(
                f"{file}, line {at + 1} ({listing(first, 5):.100}) may be a header, though the columns are given by "
                "number. Set header to true if it names the columns, or to false to read it as a row."
            )
    return layout


def refuse_uncertain_header(file: File, layout: Layout, options: TextOptions) -> None:
    """For a header that neither an option nor the name of a column has confirmed."""
    header, rows = layout.names or [], _rows(_first_lines(file, options), layout.separator, layout.quoted)
    below = [cells for at, cells in rows if at >= layout.skip]
    if sign := sign_of_data(header, below):
        raise DataError(
            f"{file}: the first row ({listing(header, 5):.100}) may be data and no header, since {sign}. Set header to "
            "true if it names the columns, or to false to read it as a row."
        )
    rivals = _partly_named([row for row in rows if row[0] < layout.skip - 1], layout.width)
    if rivals and not has_word_above_values(header, below) and not any(map(NUMBER.fullmatch, header)):
        raise DataError(
            f"{file}: either line {rivals[-1][0] + 1} or line {layout.skip} could be the header. List the columns to "
            "read, or remove the lines above the header."
        )


def _is_quoted(file: File, layout: Layout, options: TextOptions) -> bool:
    if options.quoting is not None:
        return options.quoting
    if layout.separator != "\t":
        return True
    if not any('"' in piece for piece in read_pieces(file, options.encoding)):
        return False
    table = islice(read_lines(file, options.encoding), max(0, layout.skip - 1), None)
    return quotes_are_syntax(table, layout.width, has_header=layout.names is not None)


def _rows(lines: list[str], separator: str, quoted: bool) -> list[_Row]:
    """The rows that hold anything, by their first lines, less Excel's line that names the separator."""
    numbered, rows = enumerate(lines), []
    for at, line in numbered:
        if line.strip(f" \t{separator}") and not re.fullmatch(r'"?sep=.?"?', line):
            # A quoted cell may go on in the next lines. Between tabs, a quote is too often mere text to go by.
            following = () if separator == "\t" else (later for _, later in numbered)
            rows.append(
                (at, [cell.strip() for cell in cells_of(chain([line], following), separator, quoted, strict=False)])
            )
    return rows


def _candidate(
    lines: list[str], separator: str, names: list[str], headless: bool, quoting: bool | None
) -> tuple[tuple[float, ...], Layout]:
    """How well one separator fits, and the layout under it."""
    quoted = not (separator == "\t" and headless) if quoting is None else quoting
    rows = _rows(lines, separator, quoted) or [(0, [""])]
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda count: (widths[count], count))
    evenness = widths[width] / len(rows) if width > 1 else 0.5 * (separator in ",\t")
    if headless:
        return (evenness,), Layout(separator, None, rows[0][0], width)
    named = [row for row in rows if names and all(match_column(name, row[1]) for name in names)]
    at, header = named[0] if named else _first_below_titles(rows, width)
    if not named and len(header) == 1 == width:
        evenness /= 2
    return (bool(named), len(header) > 1, evenness), Layout(separator, header, at + 1, len(header))


def _first_below_titles(rows: list[_Row], width: int) -> _Row:
    """A title has one cell, or is filled out with empty ones. Unnamed index columns leave the first ones empty."""
    filled = max(sum(map(bool, cells)) for _, cells in rows[:20])
    least = min(filled, max(2, min(width, filled) - 1))
    full = [row for row in rows if sum(map(bool, row[1])) >= least or _lacks_only_index_names(row[1], width)]
    at, first = (full or rows)[0]
    # A header that leaves several columns unnamed looks like a title too, but has data right below it.
    above = _partly_named([row for row in rows if row[0] < at], width)
    is_data = above and sign_of_data(first, [cells for line, cells in rows if line > at])
    return above[-1] if is_data else (at, first)


def _partly_named(rows: list[_Row], width: int) -> list[_Row]:
    return [row for row in rows if len(row[1]) == width and sum(map(bool, row[1])) > 1]


def _lacks_only_index_names(cells: list[str], width: int) -> bool:
    is_named = list(map(bool, cells))
    return len(cells) == width and is_named[-1] and is_named == sorted(is_named)


def _refuse_other_separator(file: File, lines: list[str], layout: Layout, options: TextOptions) -> None:
    """Refuses to read as one column what another separator cuts into the same number of cells in every line."""
    if options.separator:
        return
    for separator in _RARE_SEPARATORS:
        rows = [cells for _, cells in _rows(lines[max(0, layout.skip - 1) :], separator, quoted=True)]
        if len(rows) < 2 or len(set(map(len, rows))) > 1 or len(rows[0]) == 1:
            continue
        # Without a header to go by, these could be short sentences or addresses.
        if layout.names or separator not in (" ", ":") or any(map(NUMBER.fullmatch, rows[0])):
            raise DataError(
                f"{file} has no comma, tab, semicolon or bar between its cells, but {separator!r} cuts each line into "
                f"{len(rows[0])}. Set separator to {separator!r}, or to ',' if it is one column."
            )
