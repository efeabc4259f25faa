"""Arrow's CSV parser and casts, for the lines and cells that it is known to read as we do."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from loaderspec._formats.delimited import Layout, regular_columns

# From here on a float would round a whole number.
_LEAST_LONG_NUMBER = 10**15
_ZERO, _NINE, _MINUS = b"09-"


def split_by_arrow(lines: list[str], layout: Layout) -> Sequence[pa.Array | list[str]] | None:
    """As `regular_columns`, but for spaces around cells. It also takes well-formed quotes, and empty first cells."""
    if len(layout.separator.encode()) > 1:
        return regular_columns(lines, layout)
    text = "\n".join(lines)
    data, has_quotes = f"{text}\n".encode(), layout.quoted and '"' in text
    # Arrow takes a lone CR for a line break, and drops a byte-order mark.
    if "\r" in text or text.startswith("\ufeff") or (has_quotes and not _is_well_quoted(data, layout.separator)):
        return regular_columns(lines, layout)
    names = list(map(str, range(layout.width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator, quote_char='"' if has_quotes else False, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    has_header = layout.names is not None and pc.index(columns[0], layout.names[0]).as_py() >= 0
    return None if len(table) != len(lines) or has_header or _has_blank_row(columns) else columns


def _is_well_quoted(lines: bytes, separator: str) -> bool:
    """Whether quotes only enclose whole cells, on one line, and are doubled inside them. Each line ends in LF."""
    data, edges = np.frombuffer(lines, np.uint8), list(f'{separator}\n"'.encode())
    quotes, line_ends = np.flatnonzero(data == ord('"')), np.flatnonzero(data == ord("\n"))
    if (quotes.searchsorted(line_ends) % 2).any():
        return False
    # A doubled quote closes and opens again. Before the first byte comes the last, which is an LF.
    return bool(np.isin(data[quotes[::2] - 1], edges).all() and np.isin(data[quotes[1::2] + 1], edges).all())


def _has_blank_row(columns: list[pa.Array]) -> bool:
    rows = np.arange(len(columns[0]))
    for column in columns:
        if not len(rows := rows[np.asarray(pc.equal(pc.utf8_trim_whitespace(column.take(rows)), ""))]):
            return False
    return True


def plain_numbers(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """None unless each cell is null, or a short number that begins as numbers do and codes such as 007 do not."""
    present = cells.drop_null() if cells.null_count else cells
    if not len(present):
        return cells.cast(kind)
    offsets = np.frombuffer(present.buffers()[1], np.int32)[present.offset :][: len(present) + 1]
    if not (offsets[1:] > offsets[:-1]).all():
        return None
    data, ends = np.frombuffer(present.buffers()[2], np.uint8), offsets[1:]
    starts = offsets[:-1].astype(np.int64)
    starts += data.take(starts) == _MINUS
    first, second = data.take(starts, mode="clip"), data.take(starts + 1, mode="clip")
    goes_on_after_zero = (first == _ZERO) & (starts + 1 < ends) & (second != ord("."))
    if ((first < _ZERO) | (first > _NINE) | goes_on_after_zero).any():
        return None
    try:
        numbers = cells.cast(kind)
    except pa.ArrowInvalid:
        return None
    return numbers if all(abs(end) < _LEAST_LONG_NUMBER for end in pc.min_max(numbers).as_py().values()) else None
