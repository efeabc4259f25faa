"""Parquet files, read a row group at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loaderspec._errors import DataError
from loaderspec._formats.shards import Shard
from loaderspec._storage import File
from loaderspec.specs._order import part_of

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def open_parquet(file: File, **options: Any) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(file.local_path(), **options)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{file} is truncated or is not Parquet: {error} Write it again, or leave it out.") from error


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
        try:
            with open_parquet(
                self.file, metadata=self.footer, page_checksum_verification=True, pre_buffer=False
            ) as file:
                table = file.read_row_group(group, columns, use_threads=False)
            if len(table) != rows:
                raise OSError(f"it holds {len(table)} rows, not {rows}")
        except (OSError, pa.ArrowException) as error:
            raise DataError(
                f"{self.file}: row group {group} is corrupt ({str(error).strip()}). Write the file again."
            ) from error
        return table

    def has_nulls(self, name: str) -> bool:
        """As far as the statistics tell."""
        footer = self.footer
        places = [at for at in range(footer.num_columns) if footer.schema.column(at).path == name]
        groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
        statistics = [group.column(at).statistics for at in places for group in groups]
        return any(found is not None and found.null_count for found in statistics)
