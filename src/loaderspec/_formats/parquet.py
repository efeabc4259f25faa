"""Reads Parquet files a row group at a time, and finds one type for a column that several store differently."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loaderspec._errors import DataError
from loaderspec._formats.shards import Shard
from loaderspec._records import decoding, is_list, is_text, open_parquet
from loaderspec._storage import File
from loaderspec.specs._order import part_of

_TAIL_BYTES = 4 << 10
# Columns this near each other are fetched in one request.
_LARGEST_GAP_BYTES = 16 << 10


def _footer_alone(file: File) -> pq.ParquetFile:
    """Opens only a remote file's footer. Arrow itself would fetch much more than a small one."""
    tail = file.fetched(max(0, file.size - _TAIL_BYTES), file.size).tobytes()
    if tail.endswith(b"PAR1") and (needed := int.from_bytes(tail[-8:-4], "little") + 8) > len(tail):
        tail = file.fetched(max(0, file.size - needed), file.size).tobytes()
    with decoding(file, lambda: f"{file} is truncated or is not Parquet"):
        return pq.ParquetFile(pa.BufferReader(b"PAR1" + tail))


class ParquetShard(Shard):
    """One Parquet file, whose blocks are its row groups."""

    def __init__(self, file: File) -> None:
        with open_parquet(file) if file.is_at_hand else _footer_alone(file) as opened:
            self.footer, self.schema = opened.metadata, opened.schema_arrow
        # The row groups are added up, since some writers leave the footer's total at 0.
        sizes = [self.footer.row_group(group).num_rows for group in range(self.footer.num_row_groups)]
        self._bounds = np.cumsum([0, *sizes])
        super().__init__(file, int(self._bounds[-1]))

    def block_starts(self) -> np.ndarray:
        return np.unique(self._bounds)[:-1]

    def locate(self, row: int, unit: str) -> str:
        group = part_of(self._bounds, row)
        return f"{self.file}, row group {group}, {unit} {row - self._bounds[group]}"

    def ranges(self, row: int, columns: Sequence[str]) -> list[tuple[int, int]]:
        """Returns the start and the stop of each run of bytes that `take_block` must fetch."""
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
        """Returns the size of these columns, at 4 bytes for a value that is stored in no more, and else at 8."""
        schema = self.footer.schema
        leaves = [
            (at, 4 if schema.column(at).physical_type in ("INT32", "FLOAT", "BOOLEAN") else 8)
            for path, at in self._leaves.items()
            if path in columns or any(path.startswith(f"{name}.") for name in columns)
        ]
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        return sum(group.column(at).num_values * width for group in groups for at, width in leaves)

    def take_block(self, row: int, columns: Sequence[str]) -> pa.Table:
        """Reads these columns of the row group that holds `row`."""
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
        """Whether the footer's statistics show nulls in a column."""
        if name not in self._leaves or pa.types.is_null(self.types[name]):
            return name in self._leaves and self.rows > 0
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        statistics = (group.column(self._leaves[name]).statistics for group in groups)
        return any(found is not None and found.null_count for found in statistics)


def essence(kind: pa.DataType) -> pa.DataType:
    """Returns a type less what differs between writers of the same data: dictionaries, offsets' width and time zone."""
    if pa.types.is_dictionary(kind):
        return essence(kind.value_type)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(essence(kind.value_type), kind.list_size)
    if is_list(kind):
        return pa.large_list(essence(kind.value_type))
    if pa.types.is_timestamp(kind) and kind.tz:
        # Its ticks are the same in every zone.
        return pa.timestamp(kind.unit, "UTC")
    return pa.large_string() if is_text(kind) else kind


def common_type(shards: Sequence[ParquetShard], name: str) -> pa.DataType:
    """Returns the column's type in the first shard, unless another's is wider. A column of only nulls fits any type."""
    if lacking := [shard for shard in shards if name not in shard.types]:
        raise _disagreement(name, next(shard for shard in shards if name in shard.types), lacking[0])
    widest, kind = shards[0], shards[0].types[name]
    for shard in shards[1:]:
        kinds = [essence(kind), essence(shard.types[name])]
        if any(map(pa.types.is_timestamp, kinds)):
            kinds = [pa.timestamp("ms") if pa.types.is_date(each) else each for each in kinds]
        pair = [pa.schema([(name, each)]) for each in kinds]
        try:
            [wider] = pa.unify_schemas(pair, promote_options="permissive").types
        except pa.ArrowException:
            raise _disagreement(name, widest, shard) from None
        if wider != essence(kind):
            widest, kind = shard, wider
    return kind


def common_schema(shards: Sequence[ParquetShard]) -> pa.Schema:
    return pa.schema([(name, common_type(shards, name)) for name in shards[0].types])


def _disagreement(name: str, *shards: ParquetShard) -> DataError:
    first, second = (f"{shard.types.get(name, 'absent')} in {shard.file}" for shard in shards)
    return DataError(
        f"Schemas disagree on column {name!r}: {first}, but {second}. Rewrite one, or leave it out of columns."
    )
