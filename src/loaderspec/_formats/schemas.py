"""Finds one type for a column that several Parquet files store in different ways."""

from collections.abc import Sequence

import pyarrow as pa

from loaderspec._errors import DataError
from loaderspec._formats.arrow import is_list, is_text
from loaderspec._formats.parquet import ParquetShard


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
