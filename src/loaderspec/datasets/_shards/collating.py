"""Collates rows that are dicts by column into a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaderspec._errors import listing
from loaderspec._formats import KEY
from loaderspec.specs._batch import Batch, RowList, Sample, StackingError, stack


@dataclass(frozen=True)
class ColumnCollate:
    """Stacks numbers and arrays. The columns that `is_listed` names, such as JSON, stay one item a row."""

    is_listed: Callable[[str], bool]

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        first = samples[0]
        if not isinstance(first, Mapping):
            return stack(samples)
        for other in (sample for sample in samples if sample.keys() != first.keys()):
            raise StackingError(
                f"{_described(first)}, but {_described(other)}. Choose shared fields with columns, or make the "
                "transform return the same ones for each row."
            )
        return {name: self._field(name, [sample[name] for sample in samples]) for name in first}

    def _field(self, name: str, cells: list[Any]) -> Any:
        if self.is_listed(name) and not all(map(torch.is_tensor, cells)):
            return RowList(cells)
        shapes = sorted({tuple(cell.shape) for cell in cells if torch.is_tensor(cell) and cell.ndim == 3})
        if len(shapes) > 1:
            raise StackingError(
                f"Rows differ in the shape of {name!r}: {shapes[0]} and {shapes[1]}. For pictures, set crop_size; "
                "or else a collate_fn that pads or lists them."
            )
        dtypes = sorted({str(cell.dtype) for cell in cells if torch.is_tensor(cell) and cell.ndim == 3})
        if len(dtypes) > 1 and {"torch.uint8", "torch.uint16"} & set(dtypes):
            raise StackingError(
                f"Rows differ in the type of {name!r}: {listing(dtypes)}, whose values have other scales. For "
                "pictures, set crop_size; or else convert them in a transform."
            )
        return stack(cells, name)


def _described(sample: Mapping[str, Any]) -> str:
    return f"{repr(sample[KEY]) if KEY in sample else 'a row'} has {listing(sample)}"


def with_tensors(value: Any, from_picture: Callable[[Image.Image], torch.Tensor]) -> Any:
    if isinstance(value, Image.Image):
        return from_picture(value)
    # torch takes an array of these, but not a list.
    if isinstance(value, np.uint64):
        return np.asarray(value)
    if type(value) is dict:
        return {name: with_tensors(part, from_picture) for name, part in value.items()}
    return type(value)(with_tensors(part, from_picture) for part in value) if type(value) in (list, tuple) else value


class OneOf(frozenset[str]):
    """Tests whether a column is one of these. Unlike a closure, it can be pickled and compared."""

    __call__ = frozenset.__contains__
