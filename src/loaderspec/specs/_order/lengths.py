"""Orders that put rows of similar length in a batch, so that little of it is padding."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from loaderspec._errors import DataError
from loaderspec.specs._order.base import Order, OrderRequest
from loaderspec.specs._order.hashing import draw
from loaderspec.specs._order.permutation import permutation

# Wider windows pad less, but leave a row fewer different neighbours.
_WINDOW_BATCHES = 256
_MOST_WINDOW_ROWS = 1 << 20


class Lengths(NamedTuple):
    """Each row's length, and what to sort by, which must grow with the length."""

    lengths: np.ndarray
    sort_keys: np.ndarray


def length_order(rows: Lengths, max_tokens: int | None, request: OrderRequest) -> Order:
    if max_tokens is not None and request.mode != "source":
        return _BudgetOrder(rows, max_tokens, request)
    if request.shuffle and request.mode != "source":
        return _BucketOrder(rows.sort_keys, request)
    return Order(len(rows.lengths), request)


@lru_cache(maxsize=1024)
def _interleave(size: int) -> np.ndarray:
    """Spreads a sorted batch so that any contiguous slice has short and long rows alike."""
    return np.argsort(np.arange(size) * 40503 % 65536, kind="stable")


class _BucketOrder(Order):
    """Sorts within a window of the shuffled order, cuts it into batches, and shuffles those."""

    def __init__(self, sort_keys: np.ndarray, request: OrderRequest) -> None:
        super().__init__(len(sort_keys), request)
        self.sort_keys, size = sort_keys, request.batch_size
        self.window_rows = size * max(1, min(_WINDOW_BATCHES, _MOST_WINDOW_ROWS // size))
        self._window = lru_cache(maxsize=2)(self._arrange)

    @property
    def name(self) -> str:
        return f"bucketed at a batch size of {self.request.batch_size}"

    def _arrange(self, epoch: int, window: int) -> np.ndarray:
        start, size = window * self.window_rows, self.request.batch_size
        rows = super().rows_at(epoch, np.arange(start, min(start + self.window_rows, self.size)))
        # The short last batch is left unsorted, so that drop_last does not always lose the longest rows.
        whole = rows[: len(rows) // size * size]
        batches = whole[self.sort_keys[whole].argsort(kind="stable")].reshape(-1, size)
        whole[:] = batches[permutation(len(batches), self.key("batches", epoch, window))][:, _interleave(size)].ravel()
        return rows

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        windows, places = np.divmod(positions, self.window_rows)
        rows = np.empty(len(positions), np.int64)
        for window in np.unique(windows).tolist():
            chosen = windows == window
            rows[chosen] = self._window(epoch, window)[places[chosen]]
        return rows


class _BudgetOrder(Order):
    """Cuts the sorted lengths once, so every epoch has the same steps; ties and the batches' order are reshuffled."""

    def __init__(self, rows: Lengths, max_tokens: int, request: OrderRequest) -> None:
        super().__init__(len(rows.lengths), request)
        if self.size and rows.lengths.max() > max_tokens:
            raise DataError(
                f"Row {rows.lengths.argmax()} has {rows.lengths.max()} tokens, more than max_tokens={max_tokens}. "
                "Raise that, or lower max_seq_len."
            )
        self.sort_keys, self.max_tokens = rows.sort_keys, max_tokens
        lengths = np.sort(rows.lengths) if request.shuffle else rows.lengths
        cuts = [0]
        while cuts[-1] < self.size:
            most = min(request.batch_size, max_tokens // max(1, int(lengths[cuts[-1]])))
            widths = np.maximum.accumulate(lengths[cuts[-1] : cuts[-1] + most])
            cuts.append(cuts[-1] + int(np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= max_tokens)))
        self.cuts = np.array(cuts)
        self._epoch = lru_cache(maxsize=1)(self._arrange)

    @property
    def name(self) -> str:
        return f"{super().name} by tokens at {self.max_tokens} tokens and {self.request.batch_size} rows a batch"

    @property
    def steps(self) -> int:
        return len(self.cuts) - 1

    def _arrange(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's rows, and the position of each step."""
        if not self.request.shuffle:
            return np.arange(self.size), self.cuts
        rows = np.lexsort((draw(self.key("ties", epoch), np.arange(self.size)), self.sort_keys))
        visits = permutation(self.steps, self.key("batches", epoch))
        sizes = np.diff(self.cuts)[visits]
        places = [start + _interleave(size) for start, size in zip(self.cuts[visits].tolist(), sizes.tolist())]
        return rows[np.concatenate(places)], np.concatenate([[0], np.cumsum(sizes)])

    def start_of(self, epoch: int, step: int) -> int:
        return int(self._epoch(epoch)[1][step])

    def step_at(self, epoch: int, start: int) -> int:
        return int(self._epoch(epoch)[1].searchsorted(start))

    def stop_of(self, epoch: int, start: int) -> int | None:
        starts = self._epoch(epoch)[1]
        return int(starts[starts.searchsorted(start, "right")]) if start < self.size else None

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._epoch(epoch)[0][positions]
