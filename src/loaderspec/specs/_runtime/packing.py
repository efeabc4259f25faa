"""How a result travels from a worker: large tensors in shared memory, and all else through the pipe."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from loaderspec.specs._batch import LARGEST_COPIED_BYTES, reduce_if_on_slab, reduce_with_sizes


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        is_on_host = type(value) is torch.UntypedStorage and value.device.type == "cpu"
        if not is_on_host:
            return reduce_with_sizes(value)
        if value.nbytes() > LARGEST_COPIED_BYTES:
            return reduce_if_on_slab(value)
        return _storage_of, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy().tobytes(),)


def _storage_of(data: bytes) -> torch.UntypedStorage:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    return (tensor.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8)) if data else tensor).untyped_storage()


class Packed:
    """A result that is pickled at once. A queue would do that on a thread, where a failure hangs the trainer."""

    def __init__(self, result: Any) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(result)
        self.payload = buffer.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled on arrival even if it is then dropped, which is what frees its shared memory.
        return pickle.loads, (self.payload,)
