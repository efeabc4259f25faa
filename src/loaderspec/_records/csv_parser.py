"""Parses delimited text with Arrow, and knows how its cells spell numbers and missing values.

Standard CSV goes to Arrow as it is. Anything else is first rewritten as *marked rows*: one string for each row, with
`CUT` between its cells and its quotes still in place. That covers what Arrow cannot be told to do:

- It takes one ASCII character as the separator, and so neither `::` nor a run of spaces.
- It ends a line at a lone CR, and does not see the quotes in `a, "b"`. Version 24 misses a separator after a NUL.
- It accepts `"a"b` and a quote that is never closed, and does not say on which line a row begins.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from loaderspec._errors import DataError
from loaderspec._storage import LONGEST_LINE, File

# No decoded text holds this surrogate, so it cannot be confused with a cell's own characters.
CUT = "\udc1f"
_STANDARD_SEPARATORS = (",", "\t", ";", "|")
# A quoted cell, which lacks its closing quote if it goes on in the next line.
_QUOTED = r'("[^"]*+(?:""[^"]*+)*+"?)'
_QUOTED_CELL, _QUOTED_CELL_AFTER_SPACES = re.compile(CUT + _QUOTED), re.compile(f"{CUT} *+{_QUOTED}")

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
# In a column of numbers or times these stand for no value, in any letter case. In a column of text they are words.
# Fingerprints record whether a column has one of the marks, which is why those are listed apart.
NULL_MARKS = ("?", "\\n", "<na>", "nat", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!")
NULLS = ("", "na", "n/a", "#n/a", "null", "none", "nan", *NULL_MARKS)
# From here on a float would round a whole number.
_LEAST_LONG_NUMBER = 10**15
_ZERO, _NINE, _MINUS = b"09-"


class QuoteError(ValueError):
    """A quoted cell is not closed properly."""

    def at(self, file: File, line: int) -> DataError:
        """Returns the error for users, given the line on which the row begins."""
        return DataError(
            f"{file}, line {line}: a quoted cell is not closed properly ({self}). Close it, and double the quotes "
            "inside it. If quotes are only text in this file, set quoting to false."
        )


def parse_standard_lines(lines: Sequence[str], separator: str, quoted: bool, width: int) -> pa.RecordBatch | None:
    """Parses lines that are each a row of standard CSV with `width` cells. Returns None if any line is not."""
    if separator not in _STANDARD_SEPARATORS:
        return None
    data = ("\n".join(lines) + "\n").encode()
    if b"\r" in data or b"\0" in data or (quoted and b'"' in data and not _has_standard_quotes(data, separator)):
        return None
    try:
        return _parse(data, width, delimiter=separator, quote_char=quoted and '"')
    except pa.ArrowInvalid:
        return None


def _has_standard_quotes(data: bytes, separator: str) -> bool:
    """Whether each quoted cell closes on its own line, and no cell of such a line begins with a space."""
    cell = rf'(?:"(?:[^"\n]|"")*"|[^ "\n{separator}][^\n{separator}]*)?'
    line = rf'[^"\n]*|{cell}(?:[{separator}]{cell})*'
    return pc.match_substring_regex(data, rf"^(?:(?:{line})\n)*$").as_py()


def marked_row(first: str, following: Iterable[str], separator: str, quoted: bool, strict: bool = True) -> str:
    """Returns the row that begins on the line `first`, with `CUT` between its cells.

    Args:
        following: The lines after it, of which it takes as many as a quoted cell runs through.
        strict: Whether a badly closed quote raises `QuoteError`, or is left for Arrow to make the best of.
    """
    if quoted and '"' in first:
        row = _with_quoted_cells(chain([first], following), separator, strict)
    else:
        row = _marked_line(first, separator)
    return CUT.join(filter(None, row.split(CUT))) if separator == " " else row


def _marked_line(line: str, separator: str) -> str:
    return (line.replace("\t", " ").strip(" ") if separator == " " else line).replace(separator, CUT)


def _with_quoted_cells(lines: Iterable[str], separator: str, strict: bool) -> str:
    """Marks the separators that stand outside quotes, up to the first line that ends outside them."""
    # Spaces before a quote are padding, except between tabs.
    pattern = _QUOTED_CELL if separator == "\t" else _QUOTED_CELL_AFTER_SPACES
    marked, size, opening = [], 0, CUT
    for line in lines:
        # The odd parts are quoted cells, and the even ones are whatever lies between those.
        parts = pattern.split(opening + _marked_line(line, separator))
        if strict and any(part and not part.startswith(CUT) for part in parts[2::2]):
            raise QuoteError(f"'{separator}' expected after '\"'")
        parts[1::2] = [CUT + cell.replace(CUT, separator) for cell in parts[1::2]]
        marked.append("".join(parts).removeprefix(opening))
        if len(parts) == 1 or parts[-2].count('"') % 2 == 0:
            return "\n".join(marked)
        # The next line begins inside quotes, so it is read as if it had opened them itself.
        size, opening = size + len(line) + 1, CUT + '"'
        if strict and size > LONGEST_LINE:
            raise QuoteError(f"field larger than field limit ({LONGEST_LINE})")
    if strict:
        raise QuoteError("unexpected end of data")
    return "\n".join(marked) + '"'


def parse_marked_rows(rows: Sequence[str], quoted: bool, width: int) -> pa.RecordBatch:
    """Parses marked rows that each have `width` cells."""
    text = "\n".join(rows) + "\n"
    for special in "\\,\r\0":
        text = text.replace(special, "\\" + special)
    data = text.replace(CUT, ",").encode()
    return _parse(data, width, quote_char=quoted and '"', escape_char="\\", newlines_in_values=True)


def cells_of(rows: Sequence[str], quoted: bool) -> list[list[str]]:
    """Parses marked rows of any widths, by giving Arrow all their cells as one column."""
    by_row = [row.split(CUT) for row in rows]
    cells = iter(parse_marked_rows(list(chain.from_iterable(by_row)), quoted, width=1)[0].to_pylist())
    return [list(islice(cells, len(row))) for row in by_row]


def _parse(data: bytes, width: int, **syntax: object) -> pa.RecordBatch:
    """Gives every column as text. Arrow's own guess at types would turn the code 007 into 7."""
    # Arrow drops one byte-order mark, which must not be the first cell's own.
    data, names = "\ufeff".encode() + data, list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(ignore_empty_lines=False, **syntax),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    return table.combine_chunks().to_batches()[0]


def bytes_of(cells: pa.Array) -> np.ndarray:
    """Returns a view of the cells' text, end to end. One look at it is far quicker than one at each cell."""
    _, offsets, data = cells.buffers()
    first, last = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return np.frombuffer(data, np.uint8)[first:last]


def plain_numbers(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Casts text to numbers without a regular expression, or returns None if any cell needs a closer look.

    Each cell must be null, or a number below 10^15 that begins with a digit or a minus, and is no code such as 007.
    """
    present = cells.drop_null() if cells.null_count else cells
    if not len(present):
        return cells.cast(kind)
    offsets = np.frombuffer(present.buffers()[1], np.int32)[present.offset :][: len(present) + 1]
    if not (offsets[1:] > offsets[:-1]).all():
        return None
    data, ends = np.frombuffer(present.buffers()[2], np.uint8), offsets[1:]
    starts = offsets[:-1].astype(np.int64)
    if (is_negative := (first := data.take(starts)) == _MINUS).any():
        starts += is_negative
        first = data.take(starts, mode="clip")
    starts += 1
    goes_on_after_zero = (first == _ZERO) & (starts < ends) & (data.take(starts, mode="clip") != ord("."))
    if ((first < _ZERO) | (first > _NINE) | goes_on_after_zero).any():
        return None
    try:
        numbers = cells.cast(kind)
    except pa.ArrowInvalid:
        return None
    values = numbers.drop_null().to_numpy()
    return numbers if values.min() > -_LEAST_LONG_NUMBER and values.max() < _LEAST_LONG_NUMBER else None
