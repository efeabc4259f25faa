"""The names, dtypes and shapes of a batch's fields."""

from collections.abc import Collection
from typing import Any, NamedTuple

from loaderspec.specs._batch.trees import ARRAYS, is_plain_list, leaves


class Field(NamedTuple):
    """None in `shape` marks an axis whose length varies, as the batch axis does."""

    dtype: Any
    shape: tuple[int | None, ...]


def schema_of(batch: Any, padded: Collection[str] = ()) -> dict[str, Field]:
    schema = {}
    for name, leaf in leaves(batch):
        if isinstance(leaf, ARRAYS):
            varying = min(leaf.ndim, 2 if name in padded else 1)
            schema[name] = Field(leaf.dtype, (None,) * varying + tuple(leaf.shape[varying:]))
        elif is_plain_list(leaf) and leaf:
            schema[name] = Field(type(leaf[0]), (None,))
        elif leaf is not None:
            schema[name] = Field(type(leaf), ())
    return schema
