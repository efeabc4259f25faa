"""Whether the quotes in a TSV file are syntax or text.

Corpora write a quotation mark as it stands, while pandas and spreadsheets wrap some cells in quotes. So quotes are
syntax only if the whole file is quoted as those writers do it, and something shows that a writer did.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_OPENS_A_CELL = re.compile(r'(^|\t)"')
# A quote that stays open for longer is a stray one.
_MOST_LINES_IN_A_ROW = 10_000


@dataclass
class _Evidence:
    # The header is quoted, or a quoted cell holds what only quoting can carry.
    needs_quotes: bool = False
    has_rows_of_several_lines: bool = False
    # Taken as a row, some line would have too many or too few cells.
    has_uneven_lines: bool = False
    has_quoted_commas: bool = False
    has_bare_commas: bool = False

    def shows_a_writer(self) -> bool:
        if self.needs_quotes:
            return True
        if self.has_rows_of_several_lines:
            # If each line is a whole row too, that is a quotation over two rows.
            return self.has_uneven_lines
        # Spreadsheets quote every cell that has a comma.
        return self.has_quoted_commas and not self.has_bare_commas


def quotes_are_syntax(lines: Iterator[str], width: int, has_header: bool) -> bool:
    """`lines` begin with the header, if there is one. A row has `width` cells."""
    seen = _Evidence()
    for number, line in enumerate(lines):
        seen.has_uneven_lines |= bool(line.strip()) and line.count("\t") != width - 1
        if '"' not in line:
            seen.has_bare_commas |= "," in line
            continue
        if (row := _whole_row(line, lines)) is None or (cells := _quoted_and_bare("\n".join(row))) is None:
            return False
        quoted, bare = cells
        seen.needs_quotes |= (has_header and number == 0) or any(map(_needs_quotes, quoted))
        seen.has_rows_of_several_lines |= len(row) > 1
        seen.has_uneven_lines |= any(following.count("\t") != width - 1 for following in row[1:])
        seen.has_quoted_commas |= any("," in cell for cell in quoted)
        seen.has_bare_commas |= any("," in cell for cell in bare)
    return seen.shows_a_writer()


def _whole_row(line: str, lines: Iterator[str]) -> list[str] | None:
    """`line` and those that an open quote takes in. None if that quote opens no cell, or is never closed."""
    row, quotes = [line], line.count('"')
    if quotes % 2 and not _OPENS_A_CELL.search(line):
        return None
    while quotes % 2:
        following = next(lines, None)
        if following is None or len(row) > _MOST_LINES_IN_A_ROW + 1:
            return None
        row.append(following)
        quotes += following.count('"')
    return row


def _quoted_and_bare(row: str) -> tuple[list[str], list[str]] | None:
    """The insides of a row's quoted cells, and its other cells. None if a quote stands amid a cell's text."""
    cells = _QUOTED_CELL.sub("\0", row).split("\t")
    if any("\0" in cell and cell != "\0" for cell in cells):
        return None
    return [cell[1:-1] for cell in _QUOTED_CELL.findall(row)], [cell for cell in cells if cell != "\0"]


def _needs_quotes(inside: str) -> bool:
    """Over several lines, tabs prove nothing: they may separate the cells of rows that a quotation runs through."""
    return '"' in inside or ("\n" not in inside and ("\t" in inside or "\r" in inside))
