"""A table's first and last rows, which may not be what their place suggests."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from loaderspec._errors import DataError, listing
from loaderspec._formats.delimited import Layout, TextOptions, read_blocks, regular_columns
from loaderspec._storage import File

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_WHOLE = re.compile(r"[-+]?\d{1,18}")
_NAME = re.compile(r"([^\W\d]\w*)?")
_ROWS_COMPARED = 100
_TOTALS = re.compile(r"((grand|sub) ?)?(totals?|sum):?", re.IGNORECASE)


def doubt_of_header(file: File, names: Sequence[str]) -> str | None:
    """A warning if the names could be a row of data. If they very likely are, an error."""
    numbers = [name for name in names if NUMBER.fullmatch(name)]
    if not numbers:
        return None
    doubt = (
        f"the first row ({listing(names, 5)}) has numbers, so it may be data and no header. Set header to true if it "
        "names the columns, or to false to read it as a row"
    )
    whole = [int(name) for name in numbers if _WHOLE.fullmatch(name)]
    # Such as pandas' 0, 1, 2, or years.
    is_a_series = len(whole) == len(numbers) and whole == list(range(whole[0], whole[0] + len(whole)))
    if not is_a_series and (len(numbers) == len(names) or len(set(numbers)) < len(numbers)):
        raise DataError(f"{file}: {doubt}.")
    return doubt


def begins_like_a_header(columns: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is all single words, as most others are not, and none comes again in its column."""
    first, *others = ([cell.strip() for cell in row] for row in islice(zip(*columns), _ROWS_COMPARED))
    alike = [row for row in others if all(map(_NAME.fullmatch, row))]
    comes_again = any(name and name == cell for row in others for name, cell in zip(first, row))
    return all(map(_NAME.fullmatch, first)) and 2 * len(alike) < len(others) and not comes_again


def doubt_of_nameless_columns(file: File, layout: Layout, options: TextOptions) -> str | None:
    """Those at the front are an index, and empty ones are spacing. Judged by the first rows."""
    header = layout.names_or_numbers
    if not (nameless := [at for at, name in enumerate(header) if not name and any(header[:at])]):
        return None
    for _, columns in islice(read_blocks(file, layout, options, None, Counter(), regular_columns), 1):
        for at in nameless:
            if any(cell.strip() for cell in columns[at]):
                return f"column {at + 1} holds data but has no name, and is passed over. To read it, give it one"
    return None


def doubt_of_last_row(cells: Sequence[str], place: str) -> str | None:
    first = next(filter(None, map(str.strip, cells)), "")
    if _TOTALS.fullmatch(first):
        return f"{place} begins with {first!r}, and is read as data. If it holds totals, remove it"
    return None
