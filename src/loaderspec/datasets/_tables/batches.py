"""The form of a table's batches: columns as tensors and back, and their schema."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from loaderspec._formats import Column
from loaderspec.specs._batch import Field, Ragged, ragged_pairs


class Schema(dict[str, Field]):
    """Columns by name. A list of varying length has a second None in its shape."""

    @property
    def column_names(self) -> list[str]:
        return list(self)

    def select_by_name(self, names: str | Iterable[str]) -> "Schema":
        return Schema({name: self[name] for name in ([names] if isinstance(names, str) else names)})

    def without(self, names: str | Iterable[str]) -> "Schema":
        return self.select_by_name(
            [name for name in self if name not in ([names] if isinstance(names, str) else names)]
        )


def to_tensors(columns: Mapping[str, Column]) -> dict[str, torch.Tensor]:
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        arrays |= (
            {f"{name}__values": column.values, f"{name}__offsets": column.offsets}
            if isinstance(column, Ragged)
            else {name: column}
        )
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def to_columns(tensors: Mapping[str, Any]) -> dict[str, Column]:
    arrays: dict[str, Any] = {
        name: np.asarray(value.cpu() if torch.is_tensor(value) else value) for name, value in tensors.items()
    }
    for offsets, values in ragged_pairs(arrays).items():
        arrays[values.removesuffix("__values")] = Ragged(arrays.pop(values), arrays.pop(offsets))
    return arrays


def schema_of_columns(columns: Mapping[str, Column]) -> Schema:
    schema = Schema()
    for name, column in columns.items():
        values, varying = (column.values, (None, None)) if isinstance(column, Ragged) else (column, (None,))
        schema[name] = Field(torch.from_numpy(np.empty(0, values.dtype)).dtype, (*varying, *values.shape[1:]))
    return schema
