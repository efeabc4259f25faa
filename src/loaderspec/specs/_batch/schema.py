"""Describing the names, dtypes and shapes of a batch's fields."""

from typing import Any, NamedTuple

from loaderspec.specs._batch.padding import PaddedFields
from loaderspec.specs._batch.trees import ARRAYS, ROW_LISTS, children, is_plain_list, leaves, shape_of


class Field(NamedTuple):
    """A field's dtype and shape. None in `shape` marks an axis whose length varies, as the batch axis does."""

    dtype: Any
    shape: tuple[int | None, ...]


def schema_of(batch: Any, padding: PaddedFields, name: str = "") -> dict[str, Field]:
    if isinstance(batch, ARRAYS):
        varying, shape = (0, *padding.axes_of(name, batch.ndim)), shape_of(batch)
        return {name: Field(batch.dtype, tuple(None if at in varying else size for at, size in enumerate(shape)))}
    if isinstance(batch, ROW_LISTS):
        return {inner: _field_of_each_row(leaf) for row in batch[:1] for inner, leaf in leaves(row, name)}
    if is_plain_list(batch) and batch:
        return {name: Field(type(batch[0]), (None,))}
    if (parts := children(batch)) is None or is_plain_list(batch):
        return {} if batch is None else {name: Field(type(batch), ())}
    inner_schemas = (schema_of(part, padding, f"{name}.{key}" if name else str(key)) for key, part in parts.items())
    return {inner: field for schema in inner_schemas for inner, field in schema.items()}


def _field_of_each_row(leaf: Any) -> Field:
    """Describes a value in a list of one item a row. Since the rows are not stacked, every axis may vary."""
    return Field(leaf.dtype, (None,) * (1 + leaf.ndim)) if isinstance(leaf, ARRAYS) else Field(type(leaf), (None,))
