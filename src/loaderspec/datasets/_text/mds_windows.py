"""Cutting the rows of MDS into windows, and finding their lengths with as little reading as will do."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loaderspec._errors import NotTheRowsFaultError
from loaderspec._formats import MdsRows, ShardSizes, rows_read_together
from loaderspec._progress import progress_bar
from loaderspec._storage import File, Folder, cached
from loaderspec.datasets._text.mds_columns import TokenColumns
from loaderspec.specs._batch import offsets_of
from loaderspec.specs._order import part_of

# Of more data, the index is believed where it shows rows that are all alike. Each read then checks its rows.
_ALWAYS_MEASURED_BYTES = 64 << 20


class Windows:
    """Numbers the windows of `width` tokens, row after row. `lengths` is each row's, or one for all of them."""

    def __init__(self, lengths: np.ndarray, width: int) -> None:
        counts = np.maximum(1, -(-lengths // width))
        self._each = int(counts[0])
        self._firsts = None if (counts == self._each).all() else offsets_of(counts)

    def before(self, rows: Any) -> Any:
        """The number of each row's first window."""
        return rows * self._each if self._firsts is None else self._firsts[rows]

    def find(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row that each lies in, and its number within that row."""
        if self._firsts is None:
            return np.divmod(windows, self._each)
        rows = part_of(self._firsts, windows)
        return rows, windows - self._firsts[rows]


def length_of(cells: np.ndarray) -> int:
    """Up to a row's last token that is not padding."""
    return int(np.flatnonzero(cells["is_real"]).max(initial=-1)) + 1


def row_lengths(columns: TokenColumns, indexes: Sequence[File], width: int) -> np.ndarray:
    """Each row's length, or one for all. For a row that fits in `width`, it may be any number that does."""
    sizes, is_padded = ShardSizes(indexes), "attention_mask" in columns.roles.values()
    is_exact = sizes.have_one_layout and columns.is_length_known_by_size
    common = sizes.common() if sizes.total > _ALWAYS_MEASURED_BYTES else None
    if common is not None or columns.tokens.size is not None:
        if is_exact:
            lengths = columns.most_tokens(np.array([common or 0]))
        else:
            lengths = np.array([len(columns.ids(columns.rows.take(np.zeros(1, np.int64))[0]))])
        if lengths[0] <= width or not is_padded:
            return lengths
    files = sizes.files()

    def measure(folder: Folder) -> None:
        row_bytes = sizes.each(files) if sizes.have_one_layout else None
        lengths = np.full(len(columns.rows), width + 1) if row_bytes is None else columns.most_tokens(row_bytes)
        if row_bytes is None or is_padded or not is_exact:
            for numbers, rows in rows_in_turn(columns.rows, np.flatnonzero(lengths > width), "Measuring rows"):
                lengths[numbers] = [_measured(columns, row) for row in rows]
        with folder.file("lengths.npy").create() as stream:
            np.save(stream, lengths[:1] if (lengths == lengths[0]).all() or lengths.max() <= width else lengths)

    key = [[file.identity for file in (*indexes, *files)], str(columns.dtype), columns.roles, width]
    return np.load(io.BytesIO(cached("lengths", key, measure).file("lengths.npy").read()))


def _measured(columns: TokenColumns, row: Any) -> int:
    """A damaged row counts as one window, so that it is named, or replaced, when it comes to be read."""
    try:
        return length_of(columns.cells(row, 0)) if "attention_mask" in columns.roles.values() else len(columns.ids(row))
    except NotTheRowsFaultError:
        raise
    except (ValueError, LookupError):
        return 0


def rows_in_turn(rows: MdsRows, numbers: np.ndarray, task: str) -> Iterator[tuple[np.ndarray, Any]]:
    """Some of the `numbers` at a time, with those rows' bytes."""
    step = max(1, rows_read_together(rows.mean_row_bytes, rows.is_fetched))
    with progress_bar(task, total=len(numbers), unit="row", delay=2) as bar:
        for start in range(0, len(numbers), step):
            yield (some := numbers[start : start + step]), rows.take(some)
            bar.update(len(some))
