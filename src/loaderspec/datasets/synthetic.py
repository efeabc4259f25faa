"""Random inputs and labels, for measuring a model or a trainer without any files."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from loaderspec._errors import DataError, check_choice, check_count
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Dataset, Traits
from loaderspec.specs._order import Rows, below, draw, make_key, uniform

__all__ = ["spec"]

_LARGEST_POOL_BYTES = 256 << 20


def spec(
    size: int,
    shape: int | Sequence[int],
    *,
    num_classes: int = 2,
    data_type: Literal["gaussian", "separable"] = "gaussian",
    label_type: Literal["classification_int", "classification_one_hot", "random_int"] = "classification_int",
    label_shape: Sequence[int] = (1,),
    num_unique: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Returns a spec of `(x, y)`: float32 inputs, and labels. A row depends only on `seed` and its index.

    Args:
        size, shape: The number of rows, and the shape of each input.
        data_type: "gaussian" is standard normal. "separable" shifts that by -3 for class 0, +3 for class 1 and so on.
        label_type: A label is a class, its one-hot floats, or integers of `label_shape` below `num_classes`.
        num_unique: Repeat this many rows, which are then made once and kept.
        seed: The seed of the data. The order follows the Loader's seed.
    """
    check_choice("data_type", data_type, ("gaussian", "separable"))
    check_choice("label_type", label_type, ("classification_int", "classification_one_hot", "random_int"))
    if data_type == "separable" and label_type == "random_int":
        raise DataError("Separable data needs one class a row. Use another label_type.")
    dataset = _Synthetic(
        size=check_count("size", size),
        shape=[check_count("shape", axis) for axis in ([shape] if isinstance(shape, int) else shape)],
        num_classes=check_count("num_classes", num_classes),
        data_type=data_type,
        label_type=label_type,
        label_shape=[check_count("label_shape", axis) for axis in label_shape],
        num_unique=None if num_unique is None else check_count("num_unique", num_unique),
        seed=seed,
    )
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last)


class _Synthetic(Dataset):
    def __init__(self, **recipe: Any) -> None:
        self.recipe = recipe
        self.unique = min(recipe["num_unique"] or recipe["size"], recipe["size"])
        self.pooled = recipe["num_unique"] and 4 * self.unique * math.prod(recipe["shape"]) <= _LARGEST_POOL_BYTES
        self._pool: list[np.ndarray] | None = None

    def __len__(self) -> int:
        return self.recipe["size"]

    def _make(self, indices: np.ndarray) -> list[np.ndarray]:
        recipe, count = self.recipe, len(indices)
        keys = draw(make_key("synthetic", recipe["seed"]), indices)[:, None]
        elements = np.arange(math.prod(recipe["shape"]))
        # Box and Muller's transform makes a normal number of two uniform ones.
        radius = np.sqrt(-2 * np.log1p(-uniform(keys, 2 * elements)))
        inputs = radius * np.cos(2 * np.pi * uniform(keys, 2 * elements + 1))
        label_shape = recipe["label_shape"] if recipe["label_type"] == "random_int" else []
        labels = below(~keys, np.arange(math.prod(label_shape)), recipe["num_classes"])
        if recipe["data_type"] == "separable":
            inputs += 6 * labels - 3
        labels = labels.reshape(count, *label_shape)
        if recipe["label_type"] == "classification_one_hot":
            labels = (labels[:, None] == np.arange(recipe["num_classes"])).astype(np.float32)
        return [inputs.astype(np.float32).reshape(count, *recipe["shape"]), labels]

    def read(self, rows: Rows) -> tuple[torch.Tensor, ...]:
        indices = rows.indices % self.unique
        if self.pooled and self._pool is None:
            self._pool = self._make(np.arange(self.unique))
        arrays = self._make(indices) if self._pool is None else [array[indices] for array in self._pool]
        return tuple(map(torch.from_numpy, arrays))

    def fingerprint(self) -> dict[str, Any]:
        return self.recipe

    @property
    def traits(self) -> Traits:
        recipe = self.recipe
        return Traits(model_options=lambda: {"num_classes": recipe["num_classes"], "input_shape": recipe["shape"]})
