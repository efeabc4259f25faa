"""Judges whether a table's first row is a header or data, by comparing it with the rows below it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from loaderspec._records.csv_parser import NULLS

# A number, an amount or a time, however it is written: digits, and no letter but an exponent's or ISO 8601's.
_VALUE = re.compile(r"\W*\d[\d\W]*([eET][\d\W]+)?Z?")
_WORD = re.compile(r"([^\W\d]\w*)?")
_SHORT_NAME = re.compile(r"([\w#][\w#/().-]*( [\w#/().-]+){0,2}(?<!\.))?")
_USUAL_NAME = re.compile(
    r"(?<![a-z])(text|label|class|category|src|tgt|source|target|sentence|input|output|prompt|response|question|answer"
    r"|review|sentiment|english|german|french|spanish|chinese)s?(?![a-z])|^(id|en|de|fr|es|zh|ja|ru)$",
    re.IGNORECASE,
)
_YEARS = range(1800, 2200)

Row = Sequence[str]


def _columns(first: Row, below: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Pairs each cell of the first row with the filled cells below it, leaving out rows that repeat the first."""
    others = [row for row in below if len(row) == len(first) and row != first]
    return [(name, [row[at] for row in others if not _is_null(row[at])]) for at, name in enumerate(first)]


def _is_null(cell: str) -> bool:
    return cell.lower() in NULLS


def _mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return 2 * sum(map(bool, map(test, cells))) > len(cells)


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 3 or cell.endswith((".", "!", "?", "。"))


def are_names(row: Row) -> bool:
    """Whether each cell is empty, or a few words such as name a column."""
    return all(map(_SHORT_NAME.fullmatch, row))


def has_word_above_values(first: Row, below: Sequence[Row]) -> bool:
    """Whether the first row has a word in a column that otherwise holds numbers or times, as a header does."""
    return any(
        any(map(str.isalpha, name))
        and not (_is_null(name) or _VALUE.fullmatch(name) or name in cells)
        and _mostly(_VALUE.fullmatch, cells)
        for name, cells in _columns(first, below)
    )


def sign_of_data(first: Row, below: Sequence[Row]) -> str | None:
    """Returns a clause for an error that says why the first row looks like data, or None if it does not."""
    columns = _columns(first, below)
    values = [(name, cells) for name, cells in columns if _VALUE.fullmatch(name)]
    if values and not _counts_columns(values, len(first)):
        return f"{values[0][0]!r} is a value"
    if values or has_word_above_values(first, below):
        return None
    if first in below and not all(map(_USUAL_NAME.search, first)):
        return "it comes again"
    for name, cells in columns:
        if name in cells and not _USUAL_NAME.fullmatch(name):
            return f"{name!r:.40} comes again in its column"
        if _is_sentence(name) and _mostly(_is_sentence, cells):
            return f"{name!r:.40} is a sentence like those below it"
    return None


def _counts_columns(values: list[tuple[str, list[str]]], width: int) -> bool:
    """Whether these names are pandas' 0, 1, 2 or a run of years, above cells that are plainly something else."""
    if not all(name.isdecimal() and len(name) < 9 for name, _ in values):
        return False
    numbers, below = [int(name) for name, _ in values], [cell for _, cells in values for cell in cells]
    if any(second != first + 1 for first, second in pairwise(numbers)):
        return False
    if numbers[0] == 0:
        whole_rows_below = all(cell.lstrip("-").isdecimal() for cell in below)
        goes_on = [cells[:1] for _, cells in values] == [[str(len(numbers) + number)] for number in numbers]
        return len(numbers) >= max(2, width - 1) and (not whole_rows_below or (len(numbers) > 4 and not goes_on))
    years_below = _mostly(lambda cell: cell.isdecimal() and len(cell) == 4 and int(cell) in _YEARS, below)
    return 1 < len(numbers) < width and numbers[0] in _YEARS and bool(below) and not years_below


def may_be_header(first: Row, below: Sequence[Row]) -> bool:
    """Whether the first row is made of names, and is unlike the rows below it."""
    if not are_names(first):
        return False
    if all(map(_USUAL_NAME.search, filter(None, first))):
        return not any(name in cells for name, cells in _columns(first, below))
    if sign_of_data(first, below):
        return False
    are_words = [all(map(_WORD.fullmatch, row)) for row in below]
    if all(map(_WORD.fullmatch, first)) and 2 * sum(are_words) < len(are_words):
        return True
    return any(name and _holds_classes(cells) for name, cells in _columns(first, below))


def _holds_classes(cells: Sequence[str]) -> bool:
    """Whether nearly every value occurs more than once, as in a column of class labels."""
    return 20 * list(Counter(cells).values()).count(1) < len(cells)
