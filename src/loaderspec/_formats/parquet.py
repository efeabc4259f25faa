"""Parquet files, read a row group at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loaderspec._errors import DataError
from loaderspec._formats.shards import Shard
from loaderspec._storage import File
from loaderspec.specs._order import part_of

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_TAIL_BYTES, _PAGE_BYTES = 4 << 10, 1 << 20
# Columns this near each other are fetched in one request.
_LARGEST_GAP_BYTES = 16 << 10


@contextmanager
def decoding(file: File, fault: Callable[[], str]) -> Iterator[None]:
    """Blames the file's bytes for Arrow's errors, unless they have another cause."""
    try:
        with file.reading():
            yield
    except (DataError, MemoryError):
        raise
    except (OSError, pa.ArrowException) as error:
        file.check_unchanged()
        raise DataError(f"{fault()} ({str(error).strip()}). Write it again, or leave it out.") from error


def open_parquet(file: File, ranges: Sequence[tuple[int, int]] = (), **options: Any) -> pq.ParquetFile:
    """`ranges` are the bytes that will be read, if that is known."""
    with decoding(file, lambda: f"{file} is truncated or is not Parquet"):
        return pq.ParquetFile(file.random_access(_PAGE_BYTES, ranges), **{"pre_buffer": False, **options})


def _footer_alone(file: File) -> pq.ParquetFile:
    """Arrow would fetch much more than a small footer."""
    tail = file.fetched(max(0, file.size - _TAIL_BYTES), file.size).tobytes()
    if tail.endswith(b"PAR1") and (needed := int.from_bytes(tail[-8:-4], "little") + 8) > len(tail):
        tail = file.fetched(max(0, file.size - needed), file.size).tobytes()
    with decoding(file, lambda: f"{file} is truncated or is not Parquet"):
        return pq.ParquetFile(pa.BufferReader(b"PAR1" + tail))


class ParquetShard(Shard):
    """Its blocks are the row groups."""

    def __init__(self, file: File) -> None:
        with open_parquet(file) if file.is_at_hand else _footer_alone(file) as opened:
            self.footer, self.schema = opened.metadata, opened.schema_arrow
        # From the row groups, since some writers leave the footer's total at 0.
        sizes = [self.footer.row_group(group).num_rows for group in range(self.footer.num_row_groups)]
        self._bounds = np.cumsum([0, *sizes])
        super().__init__(file, int(self._bounds[-1]))

    def block_starts(self) -> np.ndarray:
        return np.unique(self._bounds)[:-1]

    def locate(self, row: int, unit: str) -> str:
        group = part_of(self._bounds, row)
        return f"{self.file}, row group {group}, {unit} {row - self._bounds[group]}"

    def ranges(self, row: int, columns: Sequence[str]) -> list[tuple[int, int]]:
        """The bytes that `take_block` must fetch."""
        if self.file.is_at_hand:
            return []
        group, ranges = self.footer.row_group(int(part_of(self._bounds, row))), []
        for chunk in map(group.column, range(group.num_columns)):
            if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
                start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
                ranges.append((start, start + chunk.total_compressed_size))
        merged = sorted(ranges)[:1]
        for start, stop in sorted(ranges)[1:]:
            is_near = start - merged[-1][1] <= _LARGEST_GAP_BYTES
            merged[-1:] = [(merged[-1][0], stop)] if is_near else [merged[-1], (start, stop)]
        return merged

    def bytes_of(self, columns: Sequence[str]) -> int:
        """The size of these columns' values, each of 4 bytes if it is stored so, and else of 8."""
        schema = self.footer.schema
        leaves = [
            (at, 4 if schema.column(at).physical_type in ("INT32", "FLOAT", "BOOLEAN") else 8)
            for path, at in self._leaves.items()
            if path in columns or any(path.startswith(f"{name}.") for name in columns)
        ]
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        return sum(group.column(at).num_values * width for group in groups for at, width in leaves)

    def take_block(self, row: int, columns: Sequence[str]) -> pa.Table:
        """The row group that holds `row`."""
        group = int(part_of(self._bounds, row))
        rows = self._bounds[group + 1] - self._bounds[group]
        with (
            decoding(self.file, lambda: f"{self.file}: row group {group} is corrupt"),
            open_parquet(
                self.file, self.ranges(row, columns), metadata=self.footer, page_checksum_verification=True
            ) as file,
        ):
            table = file.read_row_group(group, columns, use_threads=False)
            if len(table) != rows:
                raise OSError(f"it holds {len(table)} rows, not {rows}")
        return table

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        return dict(zip(self.schema.names, self.schema.types))

    @cached_property
    def _leaves(self) -> dict[str, int]:
        return {self.footer.schema.column(at).path: at for at in range(self.footer.num_columns)}

    def has_nulls(self, name: str) -> bool:
        """As far as the statistics tell."""
        if name not in self._leaves or pa.types.is_null(self.types[name]):
            return name in self._leaves and self.rows > 0
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        statistics = (group.column(self._leaves[name]).statistics for group in groups)
        return any(found is not None and found.null_count for found in statistics)
