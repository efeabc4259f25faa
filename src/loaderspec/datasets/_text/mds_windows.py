"""Cuts the rows of MDS into windows, and finds their lengths with as little reading as will do."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from loaderspec._errors import NotTheRowsFaultError
from loaderspec._formats import MdsRows, rows_read_together
from loaderspec._progress import progress_bar
from loaderspec._storage import Folder, cached
from loaderspec.datasets._text.mds_columns import TokenColumns
from loaderspec.datasets._text.token_marks import padding_cells
from loaderspec.datasets._text.token_rows import Asked, Tokens
from loaderspec.specs._batch import offsets_of
from loaderspec.specs._contract import Fetch
from loaderspec.specs._order import Plan, part_of

# Larger data is not measured if its index shows rows that are all alike. Each read then checks its rows.
_ALWAYS_MEASURED_BYTES = 64 << 20


class _Windows:
    """Numbers the windows of `width` tokens, row after row. `lengths` is each row's, or one for all of them."""

    def __init__(self, lengths: np.ndarray, width: int) -> None:
        counts = np.maximum(1, -(-lengths // width))
        self._each = int(counts[0])
        self._firsts = None if (counts == self._each).all() else offsets_of(counts)

    def before(self, rows: Any) -> Any:
        """Returns the number of each row's first window."""
        return rows * self._each if self._firsts is None else self._firsts[rows]

    def find(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row that each window lies in, and its number within that row."""
        if self._firsts is None:
            return np.divmod(windows, self._each)
        rows = part_of(self._firsts, windows)
        return rows, windows - self._firsts[rows]


class MdsWindows(Tokens):
    """Stored rows of these `lengths`, each cut into windows of `width` tokens. `kept` counts the stored rows."""

    most_threads = 1
    # Many tokenizers have no pad token of their own, and are given their end token for one.
    pad_is_also_text = False

    def __init__(self, rows: MdsRows, facts: dict[str, Any], asked: Asked, lengths: np.ndarray, width: int) -> None:
        super().__init__(rows.place, facts, asked, len(rows), width)
        self.rows, self.windows, self.pad_id = rows, _Windows(lengths, width), facts.get("pad_id") or 0
        starts, stops = self.windows.before(np.array(self.kept.to_json())).T
        self._bounds = offsets_of(stops - starts)
        self._shifts = starts - self._bounds[:-1]
        self.stored_in = rows
        self.options = {"order": rows.ordering.order}

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices + self._shifts[part_of(self._bounds, indices)]

    def _cut(self, rows: Iterable[np.ndarray], within: np.ndarray) -> np.ndarray:
        """Returns one padded window of each row of cells. `within` has each window's number in its row."""
        windows = padding_cells((len(within), self.length), self.pad_id)
        for window, cells, start in zip(windows, rows, (within * self.length).tolist()):
            window[: max(0, len(cells) - start)] = cells[start : start + self.length]
        return windows

    def fetches(self, indices: np.ndarray) -> Iterable[Fetch]:
        return self.rows.fetches(self.windows.find(self.stored_rows(indices))[0]) if self.is_fetched else ()

    def _plan_of_rows(self) -> Plan:
        if (blocks := self.rows.blocks) is None:
            return Plan(len(self))
        kept = [range(self.windows.before(part.start), self.windows.before(part.stop)) for part in self.kept.ranges]
        return Plan(len(self), blocks=blocks._replace(bounds=self.windows.before(blocks.bounds)).within(kept))

    def fingerprint(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"content": self.rows.fingerprint, **super().fingerprint()}
        if (windows := int(self.windows.before(len(self.rows)))) > len(self.rows):
            facts["windows"] = windows
        if self.encoder:
            facts["tokenizing"] = [self.encoder.key, self.facts["pad_id"]]
        return {**facts, "pad token": "is also text"} if self.pad_is_also_text else facts

    def locate(self, index: int) -> str:
        [row], [window] = self.windows.find(self.stored_rows(np.array([index])))
        return self.rows.locate(int(row)) + (f", from token {window * self.length}" if window else "")


def length_of(cells: np.ndarray) -> int:
    """Returns a row's length up to its last token that is not padding."""
    return int(np.flatnonzero(cells["is_real"]).max(initial=-1)) + 1


def row_lengths(columns: TokenColumns, width: int) -> np.ndarray:
    """Returns each row's length, or one for all. A row that fits in `width` may be given any length that fits."""
    stored, is_padded = columns.rows, "attention_mask" in columns.roles.values()
    is_exact = stored.has_one_layout and columns.is_length_known_by_size
    common = stored.common_row_size() if stored.mean_row_bytes * len(stored) > _ALWAYS_MEASURED_BYTES else None
    if common is not None or columns.tokens.size is not None:
        lengths = columns.most_tokens(np.array([common or 0])) if is_exact else np.array([columns.first_length()])
        if lengths[0] <= width or not is_padded:
            return lengths

    def measure(folder: Folder) -> None:
        row_bytes = stored.row_sizes() if stored.has_one_layout else None
        lengths = np.full(len(columns.rows), width + 1) if row_bytes is None else columns.most_tokens(row_bytes)
        if row_bytes is None or is_padded or not is_exact:
            long = np.flatnonzero(lengths > width)
            with progress_bar("Measuring rows", total=len(long), unit="row", delay=2) as bar:
                for numbers, rows in rows_in_turn(columns.rows, long):
                    lengths[numbers] = [_measured(columns, row) for row in rows]
                    bar.update(len(numbers))
        with folder.file("lengths.npy").create() as stream:
            np.save(stream, lengths[:1] if (lengths == lengths[0]).all() or lengths.max() <= width else lengths)

    key = [stored.identity(), str(columns.dtype), columns.roles, width]
    return np.load(io.BytesIO(cached("lengths", key, measure).file("lengths.npy").read()))


def _measured(columns: TokenColumns, row: Any) -> int:
    """Returns a row's length. A damaged row counts as one window, so that it is named or replaced when it is read."""
    try:
        return length_of(columns.cells(row, 0)) if "attention_mask" in columns.roles.values() else len(columns.ids(row))
    except NotTheRowsFaultError:
        raise
    except (ValueError, LookupError):
        return 0


def rows_in_turn(rows: MdsRows, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
    """Yields some of the `numbers` at a time, with those rows' bytes."""
    step = max(1, rows_read_together(rows.mean_row_bytes, rows.is_fetched))
    for start in range(0, len(numbers), step):
        yield (some := numbers[start : start + step]), rows.take(some)
