"""Arrays on disk, read by rows or by windows, and joined across files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from numpy.lib.stride_tricks import sliding_window_view

from loaderspec._errors import DataError
from loaderspec.specs._batch.buffers import empty


def map_file(path: Path, least_size: int = 0) -> np.ndarray:
    """A file's bytes. Arrow's mappings, unlike `mmap`'s, hold no file descriptor open."""
    with pyarrow.memory_map(str(path)) as file:
        if file.size() < least_size:
            raise DataError(
                f"{path} is truncated: it has {file.size()} bytes and needs {least_size}. Copy or write it again."
            )
        return np.frombuffer(file.read_buffer(), np.uint8)


class StoredArray:
    """An array in one file. `dtype` is in this machine's byte order, whatever the file's."""

    # Rows that can only be decoded together.
    block_rows = 1

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.path, self.shape, self.stored_dtype = path, shape, dtype
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def span(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def take(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return np.stack([self.span(start, start + length) for start in starts.tolist()])


class MappedArray(StoredArray):
    """Contiguous, uncompressed data, gathered straight from the page cache."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> None:
        super().__init__(path, shape, dtype)
        self.offset = offset
        self._views: dict[int, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_views": {}}

    def _view(self, window: int = 0) -> np.ndarray:
        view = self._views.get(window)
        if view is None:
            if window:
                view = sliding_window_view(self._view(), window)
            else:
                end = self.offset + self.shape[0] * self.row_bytes
                view = map_file(self.path, end)[self.offset : end].view(self.stored_dtype).reshape(self.shape)
            self._views[window] = view
        return view

    def span(self, start: int, stop: int) -> np.ndarray:
        return self._view()[start:stop]

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self._view()[rows]

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return self._view(length)[starts]


class JoinedArray:
    """Arrays of several files, end to end along the first axis."""

    def __init__(self, parts: Sequence[StoredArray], name: str) -> None:
        first = parts[0]
        for part in parts:
            if part.shape[1:] != first.shape[1:] or part.dtype != first.dtype:
                raise DataError(
                    f"Files disagree on {name}: {first.path} holds {first.dtype} of shape {first.shape}, but "
                    f"{part.path} holds {part.dtype} of shape {part.shape}. Only the first axis may differ; "
                    "leave one out or rewrite it."
                )
        self.parts, self.dtype, self.row_bytes = list(parts), first.dtype, first.row_bytes
        self.bounds = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = (int(self.bounds[-1]), *first.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def locate(self, row: int, unit: str = "row") -> str:
        part = int(self.bounds.searchsorted(row, "right")) - 1
        return f"{self.parts[part].path}, {unit} {row - self.bounds[part]}"

    def take(self, rows: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1:
            return self.parts[0].take(rows).astype(self.dtype, copy=False)
        out = empty((len(rows), *self.shape[1:]), self.dtype)
        for part, slots in group_by(self.bounds.searchsorted(rows, "right") - 1):
            out[slots] = self.parts[part].take(rows[slots] - self.bounds[part])
        return out

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`length` elements from each of `starts`. A window may cross from one file into the next."""
        out = empty((len(starts), length), self.dtype)
        parts = self.bounds.searchsorted(starts, "right") - 1
        local = starts - self.bounds[parts]
        parts[starts + length > self.bounds[parts + 1]] = -1
        for part, slots in group_by(parts):
            if part >= 0:
                out[slots] = self.parts[part].windows(local[slots], length)
            else:
                out[slots] = [self.span(start, start + length) for start in starts[slots].tolist()]
        return out

    def span(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        while start < stop:
            part = int(self.bounds.searchsorted(start, "right")) - 1
            base, end = int(self.bounds[part]), min(stop, int(self.bounds[part + 1]))
            pieces.append(self.parts[part].span(start - base, end - base))
            start = end
        return np.concatenate(pieces)

    def block_bounds(self) -> np.ndarray:
        """The first row of every block, and the end."""
        starts = [np.arange(base, base + part.shape[0], part.block_rows) for base, part in zip(self.bounds, self.parts)]
        return np.concatenate([*starts, self.bounds[-1:]])


def group_by(labels: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct label with the slots that hold it."""
    if not len(labels):
        return []
    order = labels.argsort(kind="stable")
    ordered = labels[order]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    return [(label, order[a:b]) for label, a, b in zip(ordered[cuts[:-1]].tolist(), cuts, cuts[1:])]
