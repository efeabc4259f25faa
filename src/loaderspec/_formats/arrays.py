"""Arrays on disk, read by rows or by windows, and joined across files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from loaderspec._errors import DataError
from loaderspec._formats.budget import may_keep_mapping
from loaderspec._formats.shards import Shard, Shards
from loaderspec._storage import (
    ColdReads,
    File,
    Range,
    Spans,
    ask_for,
    fetched_together,
    in_parallel,
    read_only_what_is_used,
)
from loaderspec.specs._batch import empty
from loaderspec.specs._order import group_by, part_of


class StoredArray(Shard):
    """An array in one file. `dtype` is in this machine's byte order, whatever the file's."""

    # How many rows can only be decoded together.
    block_rows = 1
    # What the file says of how to read its numbers.
    attributes: Mapping[str, Any] = {}
    # The names of its axes, and the shape of the chunks that are each decoded whole, if it has such.
    dimensions: tuple[str, ...] | None = None
    chunks: tuple[int, ...] | None = None
    # Whether it has `span` and `take`. Any other is read through a `Grid`.
    takes_rows = False

    def __init__(self, file: File, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(file, shape[0])
        self.shape, self.stored_dtype = shape, dtype
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def block_starts(self) -> np.ndarray:
        return np.arange(0, self.rows, self.block_rows)

    def span(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def take(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def whole(self) -> np.ndarray | None:
        """Returns all of it, if it can be mapped."""
        return None

    def box(self, slices: tuple[slice, ...]) -> np.ndarray:
        return cast(np.ndarray, self.whole())[slices]

    def box_of(self, index: tuple[int, ...]) -> tuple[slice, ...]:
        """Returns where the chunk with this index lies."""
        return tuple(slice(at * size, (at + 1) * size) for at, size in zip(index, self.chunks or ()))

    def chunk(self, index: tuple[int, ...]) -> np.ndarray:
        """Returns a chunk's values. One at an edge may reach beyond it."""
        return self.box(self.box_of(index))

    def boxes(self, rows: np.ndarray, corners: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """Returns a box of this size from each of these rows, which starts at that row's corner."""
        raise NotImplementedError

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return np.stack([self.span(start, start + length) for start in starts.tolist()])

    def cold_windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Does what `windows` does, in the way that is quickest if the bytes are not in the page cache."""
        return self.windows(starts, length)

    def spans(self, starts: np.ndarray, length: int) -> Iterator[Spans]:
        """Yields the mapped bytes that hold `length` rows from each of `starts`."""
        return iter(())


class MappedArray(StoredArray):
    """Contiguous, uncompressed data, gathered straight from the page cache."""

    takes_rows = True

    def __init__(self, file: File, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> None:
        super().__init__(file, shape, dtype)
        self.offset, self.end, self._path = offset, offset + self.rows * self.row_bytes, ""
        self._views: dict[int, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_views": {}, "_path": ""}

    def _byte_of(self, row: Any) -> Any:
        return self.offset + row * self.row_bytes

    @property
    def _local_path(self) -> str:
        self._path = self._path or self.file.mirror_path()
        return self._path

    def range_of(self, start: int, stop: int) -> Range:
        return Range(self.file, self._byte_of(start), self._byte_of(stop))

    def as_rows(self, data: np.ndarray) -> np.ndarray:
        return data.view(self.stored_dtype).reshape(len(data) // max(1, self.row_bytes), *self.shape[1:])

    def _view(self, window: int = 0) -> np.ndarray:
        # Every read checks this, since touching the mapping of a file that was cut short would kill the process.
        self.file.check_unchanged()
        view = self._views.get(window)
        if view is None:
            if window:
                view = sliding_window_view(self._view(), window)
            else:
                view = self.as_rows(read_only_what_is_used(self.file.mapped(self.end)[self.offset : self.end]))
            if may_keep_mapping(self):
                self._views[window] = view
        return view

    def span(self, start: int, stop: int) -> np.ndarray:
        if not self.file.is_at_hand:
            return self.as_rows(self.range_of(start, stop).fetched())
        rows = self._view()[start:stop]
        ask_for(self._local_path, [self._byte_of(start)], [self._byte_of(stop)])
        return rows if self._views else rows.copy()

    def spans(self, starts: np.ndarray, length: int) -> Iterator[Spans]:
        yield self._local_path, self._byte_of(starts), self._byte_of(starts + length)

    def whole(self) -> np.ndarray:
        return self._view()

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self._view()[rows]

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return self._view(length)[starts]

    def cold_windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        if self.file.is_remote:
            return self.windows(starts, length)
        return self.file.read_rows(self._byte_of(starts), length * self.row_bytes).view(self.stored_dtype)


class JoinedArray(Shards[StoredArray]):
    """Arrays of several files, end to end along the first axis. If it `widens`, int16 may meet int32, and so on."""

    def __init__(self, parts: Sequence[StoredArray], name: str, widens: bool = False) -> None:
        first = parts[0]
        for part in parts:
            is_widened = widens and part.dtype.kind == first.dtype.kind and first.dtype.kind in "iufSU"
            if part.shape[1:] != first.shape[1:] or not (part.dtype == first.dtype or is_widened):
                raise DataError(
                    f"Files disagree on {name}: {first.file} holds {first.dtype} of shape {first.shape}, but "
                    f"{part.file} holds {part.dtype} of shape {part.shape}. Only the first axis may differ; "
                    "leave one out or rewrite it."
                )
        super().__init__(parts)
        widest = max(parts, key=lambda part: part.row_bytes)
        self.dtype, self.row_bytes = widest.dtype, widest.row_bytes
        self.shape = (int(self.bounds[-1]), *first.shape[1:])
        self.cold, self.is_mapped = ColdReads(), all(isinstance(part, MappedArray) for part in parts)

    def _spans(self, starts: np.ndarray, length: int) -> Iterator[Spans]:
        for part, slots in group_by(part_of(self.bounds, starts)):
            yield from self.parts[part].spans(starts[slots] - self.bounds[part], length)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.cold(lambda: self._spans(rows, 1), lambda: self._take(rows))

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Returns `length` elements from each of `starts`. A window may cross from one file into the next."""
        return self.cold(lambda: self._spans(starts, length), lambda: self._windows(starts, length))

    def _take(self, rows: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1:
            return self.parts[0].take(rows).astype(self.dtype, copy=False)
        out = empty((len(rows), *self.shape[1:]), self.dtype)
        for part, slots in group_by(part_of(self.bounds, rows)):
            out[slots] = self.parts[part].take(rows[slots] - self.bounds[part])
        return out

    def _windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        out = empty((len(starts), length), self.dtype)
        parts = part_of(self.bounds, starts)
        local = starts - self.bounds[parts]
        parts[starts + length > self.bounds[parts + 1]] = -1
        is_cold = self.cold.is_cold and not self.cold.reads_around
        for part, slots in group_by(parts):
            if part >= 0:
                shard = self.parts[part]
                out[slots] = (shard.cold_windows if is_cold else shard.windows)(local[slots], length)
            else:
                out[slots] = [self.span(start, start + length) for start in starts[slots].tolist()]
        return out

    def span(self, start: int, stop: int) -> np.ndarray:
        return self._joined([part.span(first, last) for part, first, last in self._cut(start, stop)])

    def span_of_each(self, bounds: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Returns the `span` for each start and stop, fetching all of them side by side."""
        if not self.is_mapped:
            return list(in_parallel(lambda pair: self.span(*pair), bounds))
        cuts = cast(list[list[tuple[MappedArray, int, int]]], [list(self._cut(*pair)) for pair in bounds])
        data = iter(fetched_together([part.range_of(first, last) for cut in cuts for part, first, last in cut]))
        return [self._joined([part.as_rows(next(data)) for part, _, _ in cut]) for cut in cuts]

    def _cut(self, start: int, stop: int) -> Iterator[tuple[StoredArray, int, int]]:
        """Yields each part that holds some of a span, with the start and the stop within that part."""
        while start < stop:
            part, within = self.find(start)
            count = min(stop - start, part.rows - within)
            yield part, within, within + count
            start += count

    def _joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        return (
            pieces[0].astype(self.dtype, copy=False) if len(pieces) == 1 else np.concatenate(pieces, dtype=self.dtype)
        )
