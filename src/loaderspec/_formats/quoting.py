"""Judges whether the quotes in a TSV file are syntax or text.

Corpora write a quotation mark as it stands, while pandas and spreadsheets wrap some cells in quotes. So quotes are
syntax only if the whole file is quoted as those writers do it, and something shows that a writer did.
"""

from collections.abc import Iterator
from itertools import islice

from loaderspec._formats.csv_parser import CUT, QuoteError, marked_row

# A quote that stays open for longer is a stray one.
_MOST_LINES_IN_A_ROW = 10_000


def quotes_are_syntax(lines: Iterator[str], width: int, has_header: bool) -> bool:
    """Whether quotes enclose cells in these lines, which begin with any header. A row has `width` cells."""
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
