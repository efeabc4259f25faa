"""A dataset's rows of joined arrays, in either order and wherever their files lie."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from loaderspec._formats.arrays import JoinedArray
from loaderspec._formats.blocks import HeldBlocks, Ordering, rows_per_block
from loaderspec._formats.hdf5 import fetch_headers, hdf5_blocks
from loaderspec._storage import File, fingerprint_files, mirror, name_files
from loaderspec.specs._batch import empty
from loaderspec.specs._contract import Fetch
from loaderspec.specs._order import Blocks, group_by


class ArrayRows:
    """Row i of an array is its element i; or with a `stride`, `length` elements from i times that."""

    def __init__(
        self,
        files: Sequence[File],
        arrays: Mapping[str, JoinedArray],
        ordering: Ordering,
        stride: int = 0,
        length: int = 1,
    ) -> None:
        self.files, self.arrays, self._ordering = list(files), dict(arrays), ordering
        self._is_windows, self._stride, self._length = stride > 0, max(1, stride), length
        self._elements = len(next(iter(arrays.values())))
        row_bytes = self._stride * sum(array.row_bytes for array in arrays.values())
        rows = -(-self._elements // self._stride)
        # Whole chunks, as far as the first file tells.
        chunk = -(-max(array.parts[0].block_rows for array in arrays.values()) // self._stride)
        self._block_rows = -(-int(rows_per_block(row_bytes, rows * row_bytes)) // chunk) * chunk
        self._bounds = np.append(np.arange(0, rows, self._block_rows), rows)
        for array in arrays.values():
            array.cold.reads_around = ordering.is_by_blocks
        self._held: HeldBlocks[dict[str, np.ndarray]] | None = None
        if not all(file.is_at_hand for file in files):
            held = HeldBlocks(self._load, np.diff(self._bounds) * row_bytes)
            self._held = held.in_window(ordering.blocks(self._bounds).window, name_files(files))

    def _load(self, blocks: list[int]) -> list[dict[str, np.ndarray]]:
        starts = [block * self._block_rows * self._stride for block in blocks]
        length = (self._block_rows - 1) * self._stride + self._length
        bounds = [(start, min(self._elements, start + length)) for start in starts]
        by_array = [array.span_of_each(bounds) for array in self.arrays.values()]
        return [dict(zip(self.arrays, spans)) for spans in zip(*by_array)]

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        array = self.arrays[name]
        if self._held is None:
            return array.windows(rows * self._stride, self._length) if self._is_windows else array.take(rows)
        out = empty((len(rows), *((self._length,) if self._is_windows else array.shape[1:])), array.dtype)
        blocks, within = np.divmod(rows, self._block_rows)
        for block, slots in group_by(blocks):
            data = self._held[block][name]
            out[slots] = (self._as_windows(data) if self._is_windows else data)[within[slots]]
        return out

    def _as_windows(self, data: np.ndarray) -> np.ndarray:
        shape = (len(data) - self._length) // self._stride + 1, self._length
        return np.ndarray(shape, data.dtype, data, strides=(self._stride * data.itemsize, data.itemsize))

    @property
    def is_fetched(self) -> bool:
        return self._held is not None

    @property
    def is_mapped(self) -> bool:
        return all(array.is_mapped for array in self.arrays.values())

    def fetches(self, rows: np.ndarray) -> Iterator[Fetch]:
        return iter(()) if self._held is None else self._held.fetches(rows // self._block_rows)

    def blocks(self, kept: Sequence[range]) -> Blocks | None:
        """For a dataset of the `kept` rows."""
        if self._ordering.is_by_blocks:
            return self._ordering.blocks(self._bounds).within(kept)
        starts = [range(part.start * self._stride, part.stop * self._stride, self._stride) for part in kept]
        return hdf5_blocks(list(self.arrays.values()), starts)

    def fingerprint(self) -> str:
        return fingerprint_files(self.files, is_spread=self._ordering.is_by_blocks)


def bring_to_hand(files: Sequence[File], ordering: Ordering) -> None:
    """Before arrays are opened: all of each remote file for a full shuffle, or else its header."""
    if ordering.is_by_blocks:
        fetch_headers(files)
    else:
        mirror(files, name_files(files))
