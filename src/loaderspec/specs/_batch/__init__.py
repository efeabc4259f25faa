"""Counting, slicing, joining and padding batches, which are nested containers of arrays."""

from loaderspec.specs._batch.buffers import LARGEST_COPIED_BYTES, converted, copy_on_write, empty, reduce_if_on_slab
from loaderspec.specs._batch.documents import (
    TOKEN_FIELD_ROLES,
    Documents,
    PackedRows,
    as_mask,
    count_labels,
    count_packed_tokens,
    count_shifted_labels,
    cut_into_documents,
    document_of,
    documents_of,
    holds_several_documents,
    is_tokenizers_extra,
)
from loaderspec.specs._batch.joining import collate_ragged, join_batches
from loaderspec.specs._batch.padding import IGNORED, Group, LengthsField, PaddedFields, group, named_fields
from loaderspec.specs._batch.ragged import Ragged, offsets_of, ragged_places
from loaderspec.specs._batch.row_lists import (
    BatchFunction,
    RowListFinder,
    RowLists,
    marked,
    row_lists_of,
    unmarked,
    unmarked_unless_misread,
)
from loaderspec.specs._batch.row_sizes import RowSizes, is_dense, is_not_by_row, reduce_with_sizes, sizes_of, with_sizes
from loaderspec.specs._batch.schema import Field, schema_of
from loaderspec.specs._batch.stacking import (
    PadCollate,
    StackingError,
    check_pad,
    in_our_worker,
    note_sizes,
    pad_alike,
    pad_rows,
    stack,
)
from loaderspec.specs._batch.trees import (
    ARRAYS,
    ROW_LISTS,
    Batch,
    RowList,
    Sample,
    children,
    copied,
    count_rows,
    even_bounds,
    first_axis,
    is_plain_list,
    leaves,
    map_fields,
    map_leaves,
    map_tensors,
    ragged_pairs,
    rebuild,
    row_of,
    rows_if_clear,
    shape_of,
    slice_rows,
    split_at,
    split_batch,
)
