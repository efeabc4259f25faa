"""Making output arrays that reuse memory, since faulting in fresh pages costs more than filling a batch does."""

import math
from typing import Any

import numpy as np
import pyarrow
import torch
from numpy.typing import DTypeLike

_SMALLEST_BYTES = 32 << 10


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Does what `np.empty` does, with Arrow's allocator, which keeps freed pages for a while where malloc does not."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_BYTES or dtype.kind not in "biuf":
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pyarrow.allocate_buffer(size))


def converted(values: Any, dtype: DTypeLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns a copy of `values` as `dtype`, broadcast to `shape`."""
    out = empty(values.shape if shape is None else shape, dtype)
    out[...] = values
    return out


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an independent copy that costs nothing until either tensor is changed in place."""
    return getattr(tensor, "_lazy_clone", tensor.clone)()
