"""What the operations on specs share: their sources and fields, a value for every row, and their places in time."""

from loaderspec._operations.neighbours import ROW_NUMBER, Places, row_places, row_times
from loaderspec._operations.values import (
    MOST_ROWS,
    Selector,
    as_array,
    check_not_too_many,
    row_classes,
    row_values,
    shared,
    shared_copy,
)
from loaderspec._operations.wrapping import (
    check_specs,
    common_field,
    inherited_fields,
    source_of,
    sources_of,
    spec_over,
)
