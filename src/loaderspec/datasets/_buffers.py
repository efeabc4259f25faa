"""Output arrays that reuse memory. Faulting in fresh pages costs more than filling a batch does."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

_SMALLEST_BYTES = 64 << 10
_MOST_IDLE_BYTES = 128 << 20
# Idle buffers by the bit length of their size. A deque's append and pop are atomic, so threads need no lock.
_IDLE: dict[int, deque[np.ndarray]] = {}


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`. The memory is used again once the array and every view and tensor of it are gone."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST_BYTES <= size <= _MOST_IDLE_BYTES or dtype.kind not in "biuf":
        return np.empty(shape, dtype)
    bits = (size - 1).bit_length()
    try:
        buffer = _IDLE[bits].pop()
    except (KeyError, IndexError):
        buffer = np.empty(1 << bits, np.uint8)
    # Going through a memoryview makes `lease`, not `buffer`, the base that all views hold.
    lease = np.frombuffer(buffer.data, dtype, size // dtype.itemsize)
    weakref.finalize(lease, _give_back, bits, buffer).atexit = False
    return lease.reshape(shape)


def _give_back(bits: int, buffer: np.ndarray) -> None:
    if sum(len(idle) << size for size, idle in list(_IDLE.items())) + len(buffer) > _MOST_IDLE_BYTES:
        # Make room at the cost of other sizes, which may never be asked for again.
        for size in set(_IDLE) - {bits}:
            _IDLE.pop(size, None)
    idle = _IDLE.setdefault(bits, deque())
    if len(idle) << bits < _MOST_IDLE_BYTES:
        idle.append(buffer)


def converted(values: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A copy of `values` as `dtype`, broadcast to `shape`."""
    out = empty(values.shape if shape is None else shape, dtype)
    out[...] = values
    return out


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """An independent copy that costs nothing until either is changed, as Composer changes labels."""
    return getattr(tensor, "_lazy_clone", tensor.clone)()
