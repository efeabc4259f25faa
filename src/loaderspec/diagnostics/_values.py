"""Any field of a batch in a form that can be compared: dense, sparse or nested tensors, arrays, or users' objects."""

import re
from collections.abc import Set
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from loaderspec.specs._batch import ARRAYS, children, is_dense
from loaderspec.specs._contract import digest

# An object's attributes may lead on to a whole dataset, or back to the object.
_DEEPEST_OBJECT = 3


def as_array(value: Any) -> np.ndarray:
    """An array with the same rows. Where NumPy cannot hold a row's values, the row is a hash of them."""
    if not torch.is_tensor(value):
        array = np.asarray(value)
        if not array.dtype.hasobject:
            return array
        return np.array(list(map(hash_of, array.ravel())), "U16").reshape(array.shape)
    value = value.detach().cpu()
    if value.is_nested:
        return np.array(list(map(hash_of, value.unbind())), "U16")
    return _dense(value) if is_dense(value) else _sparse_rows(value)


def _dense(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    try:
        return tensor.numpy(force=True)
    except TypeError:
        # NumPy lacks bfloat16 and the narrower types.
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy()


def _sparse_rows(tensor: torch.Tensor) -> np.ndarray:
    """Never made dense, which a wide tensor might not fit in memory as. Zeros that are stored count as absent."""
    tensor = tensor.to_sparse_coo().coalesce()
    if not tensor.sparse_dim():
        return _dense(tensor.to_dense())
    places, values = tensor.indices().numpy(), _dense(tensor.values())
    is_set = values.any(axis=tuple(range(1, values.ndim)))
    places, values = places[:, is_set], values[is_set]
    starts = places[0].searchsorted(np.arange(len(tensor) + 1))
    return np.array([digest([places[1:, a:b], values[a:b]]) for a, b in zip(starts, starts[1:])], "U16")


def hash_of(value: Any) -> str:
    """Equal for values that hold the same, NaN included, in any process."""
    return digest(_content(value, _DEEPEST_OBJECT))


def _content(value: Any, depth: int) -> Any:
    if isinstance(value, ARRAYS):
        return as_array(value)
    if value is None or isinstance(value, (str, bytes, int, float, np.generic)):
        return value
    if (parts := children(value)) is not None:
        return {key: _content(part, depth) for key, part in parts.items()}
    if isinstance(value, Set):
        return sorted(digest(_content(item, depth)) for item in value)
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        with suppress(Exception):
            return as_array(value)
    if type(value).__repr__ is not object.__repr__ and not hasattr(value, "__dict__"):
        return re.sub(r" at 0x\w+", "", repr(value))
    with suppress(Exception):
        return [type(value).__name__, _content(value.__getstate__(), depth - 1) if depth else None]
    return type(value).__name__
