"""What the operations on specs share: their sources and fields, a value for every row, and mixing streams."""

from loaderspec.datasets._operations.mixed_stream import MixedStream
from loaderspec.datasets._operations.values import (
    MOST_ROWS,
    as_array,
    check_not_too_many,
    row_classes,
    row_values,
    shared,
)
from loaderspec.datasets._operations.wrapping import (
    check_specs,
    common_field,
    inherited_fields,
    source_of,
    sources_of,
    spec_over,
)
