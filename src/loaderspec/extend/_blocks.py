"""A dataset for any file format that stores its rows in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from loaderspec._errors import DataError, NotTheRowsFaultError
from loaderspec._formats import Columns, DecodedBlocks, Ordering
from loaderspec._storage import File, Paths, Range, find_files, fingerprint_files, for_each_file, name_files, natural
from loaderspec.specs._batch import RowList, offsets_of
from loaderspec.specs._contract import Dataset, Traits
from loaderspec.specs._order import Rows, part_of


class Block(NamedTuple):
    """Rows of one file that are fetched and decoded together.

    Attributes:
        rows: Their number.
        start, stop: Their bytes in the file.
        header: Anything else that `decode` needs to know, such as the file's dtype.
    """

    rows: int
    start: int
    stop: int
    header: Any = None


class BlockFormat(ABC):
    """Says where a file's blocks lie, and what they hold. Both methods may run on several threads at once."""

    # The endings of the files to take from a folder, such as (".rec",).
    suffixes: tuple[str, ...]

    @abstractmethod
    def blocks(self, file: File) -> Iterable[Block]:
        """Lists a file's blocks in the order of their rows. It should read only a header or an index."""

    @abstractmethod
    def decode(self, data: bytes, block: Block) -> Mapping[str, Any]:
        """Makes the columns of a block of its bytes.

        Returns:
            By name, an array of numbers with the rows along its first axis, or else a list of one item a row.
        """


class BlockDataset(Dataset):
    """The rows of files of a `BlockFormat`. A batch is a dict by column, with a tensor for each array.

    Args:
        path: A file, folder, glob, URL or list of them.
        format: How to read each file.
        order: "full" shuffles all rows together, and holds them all in memory. That is the default up to 256 MiB.
            "blocks" shuffles `window` blocks together, so that each machine fetches only its share.
        window: 16 by default.
    """

    stored_in: "_FormatReader"
    is_random = False

    def __init__(
        self,
        path: Paths,
        format: BlockFormat,
        *,
        order: Literal["full", "blocks"] | None = None,
        window: int | None = None,
    ) -> None:
        self.options = {name: value for name, value in vars(format).items() if isinstance(value, (int, float))}
        self.stored_in = _FormatReader(find_files(path, format.suffixes, key=natural), format, Ordering(order, window))

    def __len__(self) -> int:
        return int(self.stored_in.bounds[-1])

    def read(self, rows: Rows) -> dict[str, Any]:
        columns = ((name, np.asarray(column)) for name, column in self.stored_in.gather(rows).items())
        # A block keeps its own objects, which whoever gets the batch may edit.
        return {name: RowList(deepcopy(own)) if own.dtype.hasobject else torch.from_numpy(own) for name, own in columns}

    @property
    def traits(self) -> Traits:
        return Traits(plan=self.stored_in.plan)

    def file_bounds(self) -> np.ndarray:
        return self.stored_in.file_bounds()

    def begin_pass(self) -> None:
        for file in () if self.stored_in.ordering.is_by_blocks else self.stored_in.files:
            file.check_unchanged()

    def fingerprint(self) -> dict[str, Any]:
        return {"content": fingerprint_files(self.stored_in.files, is_spread=self.stored_in.ordering.is_by_blocks)}


class _FormatReader(DecodedBlocks):
    """Runs a format, and checks all that it returns."""

    def __init__(self, files: Sequence[File], format: BlockFormat, ordering: Ordering) -> None:
        self.files, self._format = files, format
        self._layout: dict[str, str] | None = None
        # Each block that has rows, with its file and its number there.
        self._listed = [item for listed in for_each_file(self._blocks_of, files) for item in listed if item[2].rows]
        if not self._listed:
            raise DataError(f"{name_files(files)} holds no rows. Check the path.")
        rows, starts, stops = np.array([block[:3] for _, _, block in self._listed]).T
        ranges_of = None if all(file.is_at_hand for file in files) else self._ranges
        super().__init__(offsets_of(rows), self._decoded, ranges_of, ordering, int((stops - starts).sum()))

    def locate(self, row: int) -> str:
        at = int(part_of(self.bounds, row))
        file, number, _ = self._listed[at]
        return f"{file}, block {number}, row {row - self.bounds[at]}"

    def file_bounds(self) -> np.ndarray:
        is_new = [True, *(one[0] != two[0] for one, two in pairwise(self._listed))]
        return self.bounds[:-1][is_new]

    def _blocks_of(self, file: File) -> list[tuple[File, int, Block]]:
        try:
            blocks = [Block(*block) for block in self._format.blocks(file)]
        except Exception as error:
            raise DataError(f"{file} cannot be cut into blocks: {error!r}. Check the file and the format.") from error
        for rows, start, stop, _ in blocks:
            if rows < 0 or not 0 <= start <= stop <= file.size:
                raise DataError(
                    f"{file} has {file.size} bytes, but lists {rows} rows in bytes {start} to {stop}. It may be "
                    "truncated: copy it again, or check the format."
                )
        if any(one.header is two.header is None and one.start <= two.start < one.stop for one, two in pairwise(blocks)):
            raise DataError(f"{file}: the format lists blocks that overlap, and so repeat rows. Check their starts.")
        return [(file, number, block) for number, block in enumerate(blocks)]

    def _ranges(self, at: int) -> list[Range]:
        file, _, block = self._listed[at]
        return [Range(file, int(block.start), int(block.stop))]

    def _decoded(self, at: int) -> Columns:
        (file, number, block), [wanted] = self._listed[at], self._ranges(at)
        data, place = wanted.fetched().tobytes(), f"{file}, block {number}"
        try:
            columns = {name: _as_array(cells) for name, cells in self._format.decode(data, block).items()}
        except Exception as error:
            raise DataError(f"{place} cannot be decoded: {error!r}") from error
        if (counts := {len(cells) for cells in columns.values()}) != {block.rows}:
            raise DataError(f"{place} is listed with {block.rows} rows, but decodes to {sorted(counts)}")
        layout = {name: f"{cells.dtype}{list(cells.shape[1:])}" for name, cells in columns.items()}
        self._layout = self._layout or layout
        if layout != self._layout:
            raise NotTheRowsFaultError(
                f"{place} has the columns {layout}, but another block has {self._layout}. Decode all alike."
            )
        return dict(columns)


def _as_array(cells: Any) -> np.ndarray:
    """Copies numbers in this machine's byte order, and anything else as one object a row."""
    if np.ma.is_masked(cells):
        raise ValueError("a masked array would lose its mask, so fill it")
    cells = cells.numpy() if torch.is_tensor(cells) else cells
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biufc":
        return np.array(cells, cells.dtype.newbyteorder("="))
    return np.fromiter(cells.tolist() if isinstance(cells, np.ndarray) else cells, object, len(cells))
