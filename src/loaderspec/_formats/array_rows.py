"""Reads a dataset's rows from joined arrays, in either order and wherever their files lie."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from loaderspec._formats.arrays import JoinedArray
from loaderspec._formats.blocks import MappedBlocks, Ordering, rows_per_block
from loaderspec._formats.hdf5 import bounds_of_large_chunks
from loaderspec._storage import File, Paths, find_files, fingerprint_files, name_files, natural
from loaderspec.specs._batch import empty
from loaderspec.specs._order import Plan


class ArrayRows(MappedBlocks[dict[str, np.ndarray]]):
    """Row i is each array's element i. With a `stride`, it is the `length` elements from i * `stride` on."""

    def __init__(
        self,
        files: Sequence[File],
        arrays: Mapping[str, JoinedArray],
        ordering: Ordering,
        stride: int = 0,
        length: int = 1,
        files_as_text: Sequence[File] | None = None,
    ) -> None:
        self.files, self.arrays, self.ordering = list(files), dict(arrays), ordering
        self.files_as_text, self.first = files_as_text, next(iter(arrays.values()))
        self._is_windows, self._stride, self._length = stride > 0, max(1, stride), length
        row_bytes = self._stride * sum(array.row_bytes for array in arrays.values())
        rows = -(-len(self.first) // self._stride)
        # A block is made of whole chunks, whose size is taken from the first file.
        chunk = -(-max(array.parts[0].block_rows for array in arrays.values()) // self._stride)
        self._block_rows = -(-int(rows_per_block(row_bytes, rows * row_bytes)) // chunk) * chunk
        bounds = np.append(np.arange(0, rows, self._block_rows), rows)
        for array in arrays.values():
            array.cold.reads_around = ordering.is_by_blocks
        self.is_mapped = all(array.is_mapped for array in arrays.values())
        # Arrays that are at hand are gathered from where they lie.
        cached_for = None if all(file.is_at_hand for file in files) else name_files(files)
        super().__init__(bounds, np.diff(bounds) * row_bytes, self._fetch, ordering.blocks(bounds).window, cached_for)

    def _fetch(self, blocks: list[int]) -> list[dict[str, np.ndarray]]:
        starts = [block * self._block_rows * self._stride for block in blocks]
        length = (self._block_rows - 1) * self._stride + self._length
        bounds = [(start, min(len(self.first), start + length)) for start in starts]
        by_array = [array.span_of_each(bounds) for array in self.arrays.values()]
        return [dict(zip(self.arrays, spans)) for spans in zip(*by_array)]

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        array = self.arrays[name]
        if not self.is_fetched:
            return array.windows(rows * self._stride, self._length) if self._is_windows else array.take(rows)
        out = empty((len(rows), *((self._length,) if self._is_windows else array.shape[1:])), array.dtype)
        for block, slots, within in self.parts(rows):
            out[slots] = (self._as_windows(block[name]) if self._is_windows else block[name])[within]
        return out

    def _as_windows(self, data: np.ndarray) -> np.ndarray:
        shape = (len(data) - self._length) // self._stride + 1, self._length
        return np.ndarray(shape, data.dtype, data, strides=(self._stride * data.itemsize, data.itemsize))

    def plan(self, kept: Sequence[range]) -> Plan:
        """Plans a dataset of the `kept` rows. By default only large compressed chunks are shuffled in blocks."""
        plan = Plan(sum(map(len, kept)))
        if self.ordering.is_by_blocks:
            return replace(plan, blocks=self.ordering.blocks(self.bounds).within(kept))
        starts = [range(part.start * self._stride, part.stop * self._stride, self._stride) for part in kept]
        bounds = bounds_of_large_chunks(list(self.arrays.values()), starts)
        chunks = None if bounds is None else self.ordering.blocks(bounds, "group")
        return replace(plan, blocks=chunks) if self.ordering.is_default else replace(plan, unused_blocks=chunks)

    def records(self) -> np.ndarray | None:
        """Numbers the rows as if the files were sorted as text. A `split` deals by this, so it is a stored format."""
        if self.files_as_text is None:
            return None
        sizes = dict(zip(self.files, np.diff(self.first.bounds).tolist()))
        firsts = dict(zip(self.files_as_text, accumulate(map(sizes.__getitem__, self.files_as_text), initial=0)))
        return np.concatenate([firsts[file] + np.arange(rows) for file, rows in sizes.items()])

    def locate(self, row: int) -> str:
        return self.first.locate(row * self._stride, "token" if self._stride > 1 else "row")

    def fingerprint(self) -> str:
        return fingerprint_files(self.files, is_spread=self.ordering.is_by_blocks)


def find_array_files(path: Paths, *suffix_groups: tuple[str, ...]) -> tuple[list[File], list[File] | None]:
    """Returns the files in the order of their numbers, and sorted as text, or None if that order is the same."""
    files = find_files(path, *suffix_groups, key=natural)
    as_text = files if files == sorted(files, key=str) else find_files(path, *suffix_groups, key=str)
    return files, None if as_text == files else as_text
