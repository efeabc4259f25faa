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


def open_parquet(file: File, **options: Any) -> pq.ParquetFile:
    with decoding(file, lambda: f"{file} is truncated or is not Parquet"):
        return pq.ParquetFile(file.local_path(), **options)


class ParquetShard(Shard):
    """Its blocks are the row groups."""

    def __init__(self, file: File) -> None:
        with open_parquet(file) as opened:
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

    def take_block(self, row: int, columns: Sequence[str]) -> pa.Table:
        """The row group that holds `row`."""
        group = int(part_of(self._bounds, row))
        rows = self._bounds[group + 1] - self._bounds[group]
        with (
            decoding(self.file, lambda: f"{self.file}: row group {group} is corrupt"),
            open_parquet(self.file, metadata=self.footer, page_checksum_verification=True, pre_buffer=False) as file,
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
