"""Reusing memory for batches, since faulting in fresh pages costs more than filling them does.

A slab is shared memory that a worker stacks a batch into. It is used anew once both processes have let go of that.
"""

import math
import os
import weakref
from collections import deque
from typing import Any

import numpy as np
import pyarrow
import torch
from numpy.typing import DTypeLike

_SMALLEST_BYTES = 32 << 10
# A shared tensor holds a file descriptor for as long as it lives, and takes longer to hand over than this does to copy.
LARGEST_COPIED_BYTES = 128 << 10
# A slab begins with a header, which counts the batches that the trainer's process has let go of.
_HEADER_BYTES = 64
_MOST_SLABS = 64


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Does what `np.empty` does, with Arrow's allocator, which keeps freed pages for a while where malloc does not."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_BYTES or dtype.kind not in "biuf":
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pyarrow.allocate_buffer(size))


def converted(values: Any, dtype: DTypeLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    out = empty(values.shape if shape is None else shape, dtype)
    out[...] = values
    return out


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an independent copy that costs nothing until either tensor is changed in place."""
    return getattr(tensor, "_lazy_clone", tensor.clone)()


class _Slab:
    def __init__(self, size: int) -> None:
        self.memory = torch.zeros(_HEADER_BYTES + size, dtype=torch.uint8, device="cpu").share_memory_()
        self.size, self.times_sent = size, 0
        self._lease: weakref.ref[np.ndarray] | None = None

    @property
    def is_free(self) -> bool:
        is_held_here = self._lease is not None and self._lease() is not None
        return not is_held_here and _times_returned(self.memory)[0] == self.times_sent

    def leased(self, size: int) -> torch.Tensor:
        self._lease = weakref.ref(lease := _body(self.memory, size))
        return torch.from_numpy(lease)


_slabs: deque[_Slab] = deque(maxlen=_MOST_SLABS)
os.register_at_fork(after_in_child=_slabs.clear)


def empty_on_slab(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size, free = torch.Size(shape).numel() * dtype.itemsize, [slab for slab in _slabs if slab.is_free]
    slab = min((slab for slab in free if slab.size >= size), key=lambda slab: slab.size, default=None)
    if slab is None:
        for outgrown in free:
            _slabs.remove(outgrown)
        _slabs.append(slab := _Slab(size))
    return slab.leased(size).view(dtype).view(shape)


def reduce_if_on_slab(storage: torch.UntypedStorage) -> Any:
    """Pickles storage that lies on a slab by reference. The slab stays taken until the unpickled one is freed."""
    for slab in _slabs:
        if storage.data_ptr() == slab.memory.data_ptr() + _HEADER_BYTES:
            slab.times_sent += 1
            return _borrowed, (slab.memory, storage.nbytes())
    return NotImplemented


def _borrowed(memory: torch.Tensor, size: int) -> torch.UntypedStorage:
    lease = _body(memory, size)
    weakref.finalize(lease, _give_back, memory, os.getpid()).atexit = False
    return torch.from_numpy(lease).untyped_storage()


def _give_back(memory: torch.Tensor, borrower: int) -> None:
    # A process that is forked from the trainer frees its own copy of the batch.
    if os.getpid() == borrower:
        _times_returned(memory)[0] += 1


def _times_returned(memory: torch.Tensor) -> np.ndarray:
    return memory.numpy()[:8].view(np.int64)


def _body(memory: torch.Tensor, size: int) -> np.ndarray:
    return memory.numpy()[_HEADER_BYTES : _HEADER_BYTES + size]
