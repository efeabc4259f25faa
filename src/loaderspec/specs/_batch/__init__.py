"""Batches as nested containers: counting, slicing, joining and padding them."""

from loaderspec.specs._batch.buffers import converted, copy_on_write, empty
from loaderspec.specs._batch.joining import collate_ragged, join_batches
from loaderspec.specs._batch.padding import IGNORED, Group, PadCollate, PaddedFields, group, named_fields
from loaderspec.specs._batch.ragged import Ragged, offsets_of, ragged_places
from loaderspec.specs._batch.schema import Field, schema_of
from loaderspec.specs._batch.trees import (
    ARRAYS,
    Batch,
    Sample,
    children,
    count_rows,
    even_bounds,
    is_plain_list,
    leaves,
    map_tensors,
    ragged_pairs,
    rebuild,
    row_of,
    slice_rows,
    split_at,
    split_batch,
)

__all__ = [
    "ARRAYS",
    "Batch",
    "Field",
    "Group",
    "IGNORED",
    "PadCollate",
    "PaddedFields",
    "Ragged",
    "Sample",
    "children",
    "collate_ragged",
    "converted",
    "copy_on_write",
    "count_rows",
    "empty",
    "even_bounds",
    "group",
    "is_plain_list",
    "join_batches",
    "leaves",
    "map_tensors",
    "named_fields",
    "offsets_of",
    "ragged_pairs",
    "ragged_places",
    "rebuild",
    "row_of",
    "schema_of",
    "slice_rows",
    "split_at",
    "split_batch",
]
