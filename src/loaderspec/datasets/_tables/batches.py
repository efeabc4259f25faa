"""The form of a table's batches: columns as tensors and back, their schema, and collating samples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from loaderspec.datasets._tables.columns import Column, Lists
from loaderspec.specs._batch.schema import Field
from loaderspec.specs._batch.trees import ragged_pairs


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


def collate_rows(samples: Sequence[Any]) -> tuple[Any, Any]:
    """A sample's list is `name__values` alone."""

    def collate(rows: Sequence[Any]) -> Any:
        if not isinstance(rows[0], dict):
            return None if rows[0] is None else default_collate(list(rows))
        batch = {}
        for name in rows[0]:
            cells = [row[name] for row in rows]
            batch[name] = torch.cat(cells) if name.endswith("__values") else default_collate(cells)
            if name.endswith("__values"):
                batch[name.removesuffix("values") + "offsets"] = torch.tensor([0, *map(len, cells)]).cumsum(0)
        return batch

    return collate([sample[0] for sample in samples]), collate([sample[1] for sample in samples])


def to_tensors(columns: Mapping[str, Column]) -> dict[str, torch.Tensor]:
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        arrays |= (
            {f"{name}__values": column.values, f"{name}__offsets": column.offsets}
            if isinstance(column, Lists)
            else {name: column}
        )
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def to_columns(tensors: Mapping[str, Any]) -> dict[str, Column]:
    arrays: dict[str, Any] = {
        name: np.asarray(value.cpu() if torch.is_tensor(value) else value) for name, value in tensors.items()
    }
    for offsets, values in ragged_pairs(arrays).items():
        arrays[values.removesuffix("__values")] = Lists(arrays.pop(values), arrays.pop(offsets))
    return arrays


def schema_of_columns(columns: Mapping[str, Column]) -> Schema:
    schema = Schema()
    for name, column in columns.items():
        values, varying = (column.values, (None, None)) if isinstance(column, Lists) else (column, (None,))
        schema[name] = Field(torch.from_numpy(np.empty(0, values.dtype)).dtype, (*varying, *values.shape[1:]))
    return schema
