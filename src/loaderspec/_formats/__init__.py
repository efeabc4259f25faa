"""How bytes become rows. A format knows nothing of what the rows are for."""

from loaderspec._formats.array_files import ArrayFiles
from loaderspec._formats.array_rows import ArrayRows, find_array_files
from loaderspec._formats.arrays import JoinedArray, MappedArray, StoredArray
from loaderspec._formats.arrow import ArrowColumn, list_offsets
from loaderspec._formats.blocks import SHUFFLED_FULLY_UP_TO, Ordering, rows_read_together
from loaderspec._formats.budget import room_ahead_unheld
from loaderspec._formats.columns import Column, Columns, take
from loaderspec._formats.conventions import Coding, decoded
from loaderspec._formats.decoded_blocks import DecodedBlocks
from loaderspec._formats.hdf5 import HDF5_SUFFIXES, Hdf5Reader, bring_to_hand, open_hdf5
from loaderspec._formats.mds import MdsRows
from loaderspec._formats.mds_index import find_indexes
from loaderspec._formats.mds_values import (
    IMAGE_ENCODINGS,
    RowLayout,
    array_of,
    decoder_of,
    refusal_of_pickles,
)
from loaderspec._formats.megatron import megatron_index_of, open_megatron
from loaderspec._formats.parquet import ParquetShard, common_schema, common_type, essence
from loaderspec._formats.pictures import Picture, has_unnamed_band, read_picture, turn_of, upright, upright_size
from loaderspec._formats.shards import Shards
from loaderspec._formats.tar import KEY, TAR_SUFFIXES, TarRows
