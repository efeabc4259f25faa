"""How bytes become rows. A format knows nothing of what the rows are for."""

from loaderspec._formats.arrays import JoinedArray, MappedArray, StoredArray
from loaderspec._formats.arrow import ArrowColumn, is_list, is_number, is_text, list_offsets
from loaderspec._formats.cell_types import as_parquet
from loaderspec._formats.delimited import DELIMITED_SUFFIXES, PLAIN_UTF8, ColumnKey, TextOptions, match_column
from loaderspec._formats.hdf5 import HDF5_SUFFIXES, Hdf5Reader, hdf5_blocks, open_hdf5
from loaderspec._formats.parquet import PARQUET_SUFFIXES, ParquetShard
from loaderspec._formats.records import BLOCK_ROWS, JSON_SUFFIXES, TABLE_SUFFIXES, RecordReader, Records
from loaderspec._formats.schemas import common_schema, common_type, essence
from loaderspec._formats.shards import Shards

__all__ = [
    "ArrowColumn",
    "BLOCK_ROWS",
    "ColumnKey",
    "DELIMITED_SUFFIXES",
    "HDF5_SUFFIXES",
    "Hdf5Reader",
    "JSON_SUFFIXES",
    "JoinedArray",
    "MappedArray",
    "PARQUET_SUFFIXES",
    "PLAIN_UTF8",
    "ParquetShard",
    "RecordReader",
    "Records",
    "Shards",
    "StoredArray",
    "TABLE_SUFFIXES",
    "TextOptions",
    "as_parquet",
    "common_schema",
    "common_type",
    "essence",
    "hdf5_blocks",
    "is_list",
    "is_number",
    "is_text",
    "list_offsets",
    "match_column",
    "open_hdf5",
]
