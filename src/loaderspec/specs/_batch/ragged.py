"""Storing and gathering rows of different lengths, as one array of values and one of offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from loaderspec.specs._batch.row_sizes import RowSizes, with_sizes


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Returns where each run starts when runs of `lengths` are laid end to end, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ragged_places(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices that gather runs of `lengths` from `starts`, and the runs' offsets in the result."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]), offsets


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of which row i is `values[offsets[i] : offsets[i + 1]]`. Offsets start at 0. Both may be mapped files."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]], dtype: DTypeLike = np.int32) -> "Ragged":
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, int(offsets[-1])), offsets)

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> "Ragged":
        return cls(values, offsets_of(lengths))

    @classmethod
    def joined(cls, stretches: Sequence[tuple["Ragged", int, int]]) -> "Ragged":
        """Copies rows `start` to `stop` of each `(rows, start, stop)`, and lays them end to end."""
        values, offsets, total = [], [np.zeros(1, np.int64)], 0
        for part, start, stop in stretches:
            first, last = part.offsets[start], part.offsets[stop]
            values.append(part.values[first:last])
            offsets.append(part.offsets[start + 1 : stop + 1] + (total - first))
            total += last - first
        return cls(np.concatenate(values), np.concatenate(offsets))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self.offsets.take(rows)
        return starts, self.offsets[1:].take(rows) - starts

    def take(self, rows: np.ndarray) -> "Ragged":
        places, offsets = ragged_places(*self.bounds(rows))
        return Ragged(self.values.take(places, axis=0), offsets)

    def take_long(self, rows: np.ndarray) -> "Ragged":
        """Does what `take` does, but faster for long rows: Arrow copies a row at once, and NumPy value by value."""
        _, cuts, data = self._as_bytes.take(rows).buffers()
        offsets = np.frombuffer(cuts, np.int64, len(rows) + 1) // self.values.itemsize
        return Ragged(np.frombuffer(data, self.values.dtype, offsets[-1]), offsets)

    @cached_property
    def _as_bytes(self) -> pyarrow.Array:
        buffers = map(pyarrow.py_buffer, (self.offsets.astype(np.int64) * self.values.itemsize, self.values))
        return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(self), [None, *buffers])

    def padded(self, pad: float, width: int | None = None, dtype: DTypeLike = np.int64) -> np.ndarray:
        """Returns all the rows as one array, padded on the right to `width` or else to the longest row."""
        lengths = self.lengths
        used = np.arange(lengths.max() if width is None else width) < lengths[:, None]
        out = np.full(used.shape, pad, dtype)
        out[used] = self.values
        return out

    def take_padded(
        self, rows: np.ndarray, pad: float, width: int | None = None, dtype: DTypeLike = np.int64, left: bool = False
    ) -> np.ndarray:
        """Returns some rows as one padded array, in a single gather."""
        starts, lengths = self.bounds(rows)
        width = int(lengths.max()) if width is None else width
        out = self._windows(starts + lengths - width if left else starts, width).astype(dtype)
        if lengths.min() < width:
            beyond = np.arange(width) >= lengths[:, None]
            out[beyond[:, ::-1] if left else beyond] = pad
        return out

    def _windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Returns `width` values from each start, even where they run on into the next rows."""
        if not len(self.values):
            return np.zeros((len(starts), width), self.values.dtype)
        if starts.min() >= 0 and starts.max() + width <= len(self.values):
            return sliding_window_view(self.values, width)[starts]
        return self.values.take(starts[:, None] + np.arange(width), mode="clip")

    def padded_batches(
        self, sizes: Sequence[int], pad: float, dtype: DTypeLike = np.int64, left: bool = False
    ) -> list[torch.Tensor]:
        """Cuts the rows into batches of `sizes` rows, each padded to its own longest row and with its row sizes."""
        lengths, firsts = self.lengths, np.cumsum(sizes) - sizes
        widths = np.maximum.reduceat(lengths, firsts)
        row_widths = np.repeat(widths, sizes)
        ends = np.cumsum(row_widths)
        starts = ends - row_widths
        out = np.full(ends[-1], pad, dtype)
        shifts = (ends - lengths if left else starts) - self.offsets[:-1]
        out[np.repeat(shifts, lengths) + np.arange(self.offsets[-1])] = self.values
        batches, each = [], lengths.tolist()
        for first, start, rows, width in zip(firsts.tolist(), starts[firsts].tolist(), sizes, widths.tolist()):
            cells = torch.from_numpy(out[start : start + rows * width].reshape(rows, width))
            batches.append(with_sizes(cells, RowSizes((each[first : first + rows],), pad, left)))
        return batches
